"""A launch script for Megatron-LM's pretrain_gpt.py."""

import math
from typing import Any

from autopar.interop.decay import spared_by_megatron
from autopar.interop.megatron_launch import Arguments, script
from autopar.interop.rope import beyond_megatron
from autopar.interop.target import Export
from autopar.options.module_policies import modules_in
from autopar.plan.optimizers import WSD_DECAY_SHARE
from autopar.plan.residency import offloaded_layers
from autopar.plan.sharding import ulysses_ranks

VERSION = "Megatron-LM 0.16"
ENGINE = "megatron"
OPTIONS: tuple[str, ...] = (
    *("async_tp", "gradients", "optimizer_states", "fp8_weights", "loss_kernel", "fp8_recipe", "dp_overlap"),
    *("ep_dispatcher", "ep_overlap", "permute_fusion", "etp_size", "cuda_graphs"),
    *("activation_offload", "offload"),
)
OTHER_ENGINES: tuple[str, ...] = ()
IMPLIED: dict[str, Any] = {}
TAKES_ROWS = False
WRITES_LAUNCH = True
SEARCH_SETTING = "engine=megatron"
_CP_COMM_TYPES = {"ring": "p2p", "gather_kv": "all_gather", "ulysses": "a2a", "hierarchical": "a2a+p2p"}


def check(export: Export) -> None:
    job, refuse_if = export.job, export.refuse_if
    _check_model(export)
    refuse_if(
        job.optimizer.weight_decay and export.undecayed != spared_by_megatron(export.workload.graph),
        f"weight decay with optimizer.no_decay {list(job.optimizer.no_decay)}: "
        "it always spares norms and biases, and nothing else",
        "optimizer.no_decay='[norm,bias]'",
    )
    refuse_if(
        export.warmup_steps == job.training.steps,
        "a warm-up as long as the whole run",
        f"optimizer.warmup_ratio=null --set optimizer.warmup_steps={job.training.steps - 1}",
    )


def _check_model(export: Export) -> None:
    config, family = export.config, export.config.model_type
    families = export.workload.engine.model_types or ()
    if family not in families:
        export.refusals.append(f"a {family} model; it takes {', '.join(families)}")
        return
    unusual = {
        "hidden_act": getattr(config, "hidden_act", "silu") != "silu",
        "attention_bias": getattr(config, "attention_bias", False) != getattr(config, "mlp_bias", False),
        "mlp_only_layers": getattr(config, "mlp_only_layers", None),
        "decoder_sparse_step": getattr(config, "decoder_sparse_step", 1) != 1,
        "use_sliding_window": getattr(config, "use_sliding_window", False),
        "router_jitter_noise": getattr(config, "router_jitter_noise", 0),
        "norm_topk_prob": family == "deepseek_v3" and not config.norm_topk_prob,
    }
    if family == "gpt2":
        unusual = {
            "activation_function": not config.activation_function.startswith("gelu"),
            "embd_pdrop": config.embd_pdrop != config.resid_pdrop,
            "scale_attn_weights": not config.scale_attn_weights,
            "scale_attn_by_inverse_layer_idx": config.scale_attn_by_inverse_layer_idx,
        }
    else:
        export.refuse_rope(beyond_megatron(export.rope, family))
    export.refusals += [
        f"the model's {name} {getattr(config, name, None)!r}" for name, is_so in unusual.items() if is_so
    ]


def write(export: Export) -> str:
    groups = {
        "MODEL_ARGS": _model(export) | _experts(export),
        "PARALLEL_ARGS": _layout(export) | _expert_traffic(export) | _recompute(export) | _offload(export),
        "PRECISION_ARGS": _precision(export) | _kernels(export),
        "TRAINING_ARGS": _training(export),
    }
    return script(export, VERSION, groups)


def _model(export: Export) -> Arguments:
    config, shape, family = export.config, export.shape, export.config.model_type
    is_grouped = shape["num_key_value_heads"] != shape["num_attention_heads"]
    arguments = {
        "num-layers": shape["num_hidden_layers"],
        "hidden-size": shape["hidden_size"],
        "ffn-hidden-size": shape["intermediate_size"] or 4 * shape["hidden_size"],
        "num-attention-heads": shape["num_attention_heads"],
        "group-query-attention": is_grouped,
        "num-query-groups": is_grouped and shape["num_key_value_heads"],
        "kv-channels": shape["v_head_dim"] or shape["head_dim"],
        "vocab-size": not export.job.data.synthetic and shape["vocab_size"],  # Synthetic data states its own.
        # Without this, the tokenizer's length would set the size of the embedding.
        "padded-vocab-size": math.ceil(shape["vocab_size"] / export.plan.tp_size) * export.plan.tp_size,
        "make-vocab-size-divisible-by": 1,
        "max-position-embeddings": max(shape["max_position_embeddings"], export.job.training.seq_len),
        "untie-embeddings-and-output-weights": not shape["tie_word_embeddings"],
        "init-method-std": config.initializer_range,
        "attention-backend": export.job.model.attn_implementation == "eager" and "unfused",
    }
    if family == "gpt2":
        return arguments | {
            "norm-epsilon": config.layer_norm_epsilon,
            "attention-dropout": config.attn_pdrop,
            "hidden-dropout": config.resid_pdrop,
        }
    rope = export.rope
    is_scaled, is_yarn = (rope.get("rope_type") == kind for kind in ("llama3", "yarn"))
    window = getattr(config, "sliding_window", None)
    arguments |= {
        "swiglu": True,
        "normalization": "RMSNorm",
        "norm-epsilon": config.rms_norm_eps,
        "position-embedding-type": "rope",
        "rotary-base": int(shape["rope_theta"]),
        "use-rope-scaling": is_scaled,
        "rope-scaling-factor": is_scaled and rope["factor"],
        "disable-bias-linear": not getattr(config, "mlp_bias", False),
        "add-qkv-bias": family == "qwen2",
        "qk-layernorm": family in ("qwen3", "qwen3_moe", "deepseek_v3"),
        "window-size": f"{window - 1},0" if window else None,
        "attention-dropout": config.attention_dropout or 0.0,
        "hidden-dropout": 0.0,
        "mtp-num-layers": export.workload.graph.mtp_layers or None,
    }
    if family == "deepseek_v3":
        arguments |= {
            "multi-latent-attention": True,
            "rope-type": "yarn" if is_yarn else "rope",
            "no-rope-fusion": not is_yarn,  # For latent attention, only YaRN has a fused kernel.
            "rotary-scaling-factor": is_yarn and rope["factor"],
            "mscale": rope.get("mscale"),
            "mscale-all-dim": rope.get("mscale_all_dim"),
            "q-lora-rank": shape["q_lora_rank"],
            "kv-lora-rank": shape["kv_lora_rank"],
            "qk-head-dim": shape["qk_nope_head_dim"],
            "qk-pos-emb-head-dim": shape["qk_rope_head_dim"],
            "v-head-dim": shape["v_head_dim"],
        }
    return arguments


def _experts(export: Export) -> Arguments:
    config, shape = export.config, export.shape
    if not shape["num_experts"]:
        return {}
    width = shape["moe_intermediate_size"] or shape["intermediate_size"]
    dense = min(shape["first_k_dense_replace"] or 0, shape["num_hidden_layers"])
    # Megatron adds up the layers' losses and divides each by the top k; autopar averages them.
    balance = (
        export.balance_coefficient * shape["num_experts_per_tok"] / max(shape["num_hidden_layers"] - dense, 1)
    )
    arguments = {
        "num-experts": shape["num_experts"],
        "moe-router-topk": shape["num_experts_per_tok"],
        "moe-ffn-hidden-size": width,
        "moe-shared-expert-intermediate-size": width * (shape["n_shared_experts"] or 0) or None,
        "moe-layer-freq": f"([0]*{dense}+[1]*{shape['num_hidden_layers'] - dense})" if dense else None,
        "moe-grouped-gemm": True,
        "moe-router-dtype": "fp32",  # DeepEP needs it, and many experts are unstable without it.
        "moe-router-force-load-balancing": export.forces_balance,
        "moe-router-load-balancing-type": "seq_aux_loss" if balance else "none",
        "moe-aux-loss-coeff": balance or None,
    }
    if config.model_type != "deepseek_v3":
        return arguments | {"moe-router-pre-softmax": not getattr(config, "norm_topk_prob", True)}
    return arguments | {
        "moe-router-score-function": "sigmoid",
        "moe-router-enable-expert-bias": True,
        "moe-router-bias-update-rate": export.job.training.router_bias_rate,
        "moe-router-num-groups": shape["n_group"],
        "moe-router-group-topk": shape["topk_group"],
        "moe-router-topk-scaling-factor": config.routed_scaling_factor,
    }


def _layout(export: Export) -> Arguments:
    plan, stage = export.plan, export.plan.zero_stage
    stages = "|".join(f"t*{size}" if size else "" for size in plan.pp_split)
    has_experts = bool(export.shape["num_experts"])
    return {
        "tensor-model-parallel-size": plan.tp_size,
        "sequence-parallel": plan.sequence_parallel,
        "tp-comm-overlap": plan.async_tp,
        "context-parallel-size": plan.cp_size,
        "cp-comm-type": plan.cp_size > 1 and _CP_COMM_TYPES[plan.cp_method],
        "hierarchical-context-parallel-sizes": plan.cp_method == "hierarchical" and _cp_levels(export),
        "expert-model-parallel-size": has_experts and plan.ep_size,
        "expert-tensor-parallel-size": has_experts and (plan.etp_size if plan.ep_size > 1 else plan.tp_size),
        "pipeline-model-parallel-size": plan.pp_size,
        "pipeline-model-parallel-layout": plan.pp_size > 1
        and f"E{stages}{'m' * export.workload.graph.mtp_layers}L",
        "use-distributed-optimizer": stage > 0,
        "num-distributed-optimizer-instances": stage > 0 and plan.dp_size // plan.dp_shard_size,
        "use-megatron-fsdp": stage > 1,
        "data-parallel-sharding-strategy": {2: "optim_grads", 3: "optim_grads_params"}.get(stage),
        "ckpt-format": stage > 1 and "fsdp_dtensor",
        "no-gradient-accumulation-fusion": stage > 1,
        "overlap-grad-reduce": plan.dp_overlap,
        "overlap-param-gather": plan.dp_overlap and stage > 0,
    }


def _cp_levels(export: Export) -> tuple[int, int]:
    """The ranks that exchange heads within a node, and the length of the ring across nodes."""
    plan = export.plan
    inner = int(
        ulysses_ranks(plan.cp_method, plan.cp_size, plan.tp_size, export.job.cluster.devices_per_node)
    )
    return inner, plan.cp_size // inner


def _expert_traffic(export: Export) -> Arguments:
    plan = export.plan
    if not export.shape["num_experts"]:
        return {}
    is_flex = plan.ep_dispatcher != "alltoall"
    return {
        "moe-token-dispatcher-type": "flex" if is_flex else "alltoall",
        "moe-flex-dispatcher-backend": is_flex and plan.ep_dispatcher,
        "moe-permute-fusion": plan.permute_fusion,
        "overlap-moe-expert-parallel-comm": plan.ep_overlap,
    }


def _offload(export: Export) -> Arguments:
    plan = export.plan
    return {
        "cpu-offloading-num-layers": int(offloaded_layers(plan, export.shape["num_hidden_layers"])) or None,
        "optimizer-cpu-offload": plan.offload == "optimizer",
    }


def _precision(export: Export) -> Arguments:
    plan, precision = export.plan, export.job.training.precision
    is_fp8, has_bf16_states = precision == "fp8", plan.optimizer_states == "bf16"
    return {
        "bf16": precision in ("bf16", "fp8"),
        "fp16": precision == "fp16",
        "fp8-format": is_fp8 and ("e4m3" if plan.fp8_recipe in ("blockwise", "mxfp8") else "hybrid"),
        "fp8-recipe": is_fp8 and plan.fp8_recipe.replace("default", "delayed"),
        "fp8-param-gather": plan.fp8_weights,
        # Without this, mxfp8 weights are gathered through a bf16 buffer of their own.
        "reuse-grad-buf-for-mxfp8-param-ag": plan.fp8_weights and plan.fp8_recipe == "mxfp8",
        "grad-reduce-in-bf16": plan.gradients == "bf16",
        "use-precision-aware-optimizer": has_bf16_states or plan.offload == "optimizer",
        "exp-avg-dtype": has_bf16_states and "bf16",
        "exp-avg-sq-dtype": has_bf16_states and "bf16",
    }


def _kernels(export: Export) -> Arguments:
    plan = export.plan
    arguments = {
        "cross-entropy-loss-fusion": True,
        "cross-entropy-fusion-impl": "te" if plan.loss_kernel == "fused" else "native",
    }
    if not plan.cuda_graphs:
        return arguments
    # The experts' token counts vary, so a graph stops at the router. Nor can it hold a recomputed router.
    if not export.shape["num_experts"]:
        scope: tuple[str, ...] = ("attn", "mlp")
    else:
        scope = (
            ("attn",) if "moe" in _recomputed_modules(export) else ("attn", "moe_router", "moe_preprocess")
        )
    return arguments | {
        "cuda-graph-impl": "transformer_engine",
        "cuda-graph-scope": scope,
        "te-rng-tracker": True,
    }


def _recomputed_modules(export: Export) -> tuple[str, ...]:
    """The modules of a selective policy, which Megatron applies to every layer."""
    return modules_in(export.plan.recompute[0].replace("selective", "core_attn"))


def _recompute(export: Export) -> Arguments:
    plan = export.plan
    if set(plan.recompute) == {"none"}:
        return {}
    if modules := _recomputed_modules(export):
        return {"recompute-granularity": "selective", "recompute-modules": modules}
    if set(plan.recompute) == {"full"}:
        return {"recompute-granularity": "full", "recompute-method": "uniform", "recompute-num-layers": 1}
    stages = len(plan.pp_split)
    count = max(
        [plan.recompute[layer] for layer in plan.layers_in(stage)].count("full") for stage in range(stages)
    )
    return {"recompute-granularity": "full", "recompute-method": "block", "recompute-num-layers": count}


def _training(export: Export) -> Arguments:
    training, optimizer = export.job.training, export.job.optimizer
    is_wsd = optimizer.schedule == "wsd"
    return {
        "seq-length": training.seq_len,
        "micro-batch-size": export.plan.micro_batch_size,
        "global-batch-size": training.global_batch_size,
        "train-iters": training.steps,
        "no-create-attention-mask-in-dataloader": export.job.model.attn_implementation != "eager",
        "seed": training.seed or None,  # Megatron refuses 0
        "clip-grad": training.max_grad_norm or 0.0,
        "optimizer": optimizer.name.replace("adamw", "adam"),
        "lr": optimizer.lr,
        "min-lr": optimizer.min_lr,
        "lr-decay-style": "WSD" if is_wsd else optimizer.schedule,
        "lr-wsd-decay-style": is_wsd and "linear",
        "lr-wsd-decay-iters": is_wsd
        and min(round(training.steps * WSD_DECAY_SHARE), training.steps - export.warmup_steps),
        "lr-warmup-iters": export.warmup_steps,
        "weight-decay": optimizer.weight_decay,
        "adam-beta1": optimizer.betas[0],
        "adam-beta2": optimizer.betas[1],
        "adam-eps": optimizer.eps,
        "sgd-momentum": optimizer.name == "sgd" and (optimizer.momentum or 0.0),
    }
