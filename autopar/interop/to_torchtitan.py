"""A Python module whose one function returns torchtitan's Trainer.Config."""

import textwrap
from typing import Any

from autopar.interop import torchtitan_helpers as helpers
from autopar.interop.decay import TORCHTITAN_PATTERNS, as_roles
from autopar.interop.from_torchtitan import SCHEDULES, flavors
from autopar.interop.python_source import Code, call
from autopar.interop.rope import beyond_torchtitan
from autopar.interop.shapes import base_config, shape_in
from autopar.interop.target import NO_CLIPPING, Export
from autopar.interop.torchtitan_launch import launch_of
from autopar.plan.optimizers import WSD_DECAY_SHARE

VERSION = "torchtitan 0.3.0"
ENGINE = "torchtitan"
OPTIONS: tuple[str, ...] = (
    *(
        "offload",
        "compile",
        "async_tp",
        "master_weights",
        "gradients",
        "optimizer_states",
        "loss_kernel",
        "fp8_recipe",
    ),
    *("ep_dispatcher", "pp_micro_batches"),
)
OTHER_ENGINES: tuple[str, ...] = ()
IMPLIED: dict[str, Any] = {}
TAKES_ROWS = False
WRITES_LAUNCH = True
SEARCH_SETTING = "engine=torchtitan"
_DTYPES = {"bf16": "bfloat16", "fp8": "bfloat16", "fp32": "float32"}
_CHECKPOINTING = {"none": "None", "selective": "SelectiveAC.Config()", "full": "FullAC.Config()"}
_DISPATCHERS = {"alltoall": "standard", "deepep": "deepep", "hybridep": "hybridep"}
# These change no weight's shape, or are handled apart.
_FREE = (
    "num_hidden_layers",
    "max_position_embeddings",
    "num_nextn_predict_layers",
    "rope_theta",
    "rope_parameters",
    "rms_norm_eps",
)
_LLAMA_SHAPE = (
    "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size "
    "tie_word_embeddings"
)


def check(export: Export) -> None:
    refuse_if = export.refuse_if
    if _flavor(export) is None and not _is_plain_llama(export):
        known = "; ".join(f"{family} {', '.join(sizes)}" for family, sizes in flavors().items())
        export.refusals.append(
            f"this {export.config.model_type} model; it takes any Llama without biases or dropout "
            f"whose heads x head_dim is its hidden size, and {known}"
        )
    else:
        export.refuse_rope(beyond_torchtitan(export.rope, export.config.model_type))
    refuse_if(
        export.balance_coefficient,
        "the routers' balance loss",
        "model.config_overrides.output_router_logits=false",
    )
    _check_decay(export)


def _check_decay(export: Export) -> None:
    export.refuse_if(
        as_roles(export.workload.graph, export.undecayed) is None,
        "optimizer.no_decay other than whole roles: its parameters have other names",
        "optimizer.no_decay='[norm,bias]'",
    )


def _has_extras(config: Any) -> bool:
    is_biased = config.model_type != "gpt_oss" and getattr(config, "attention_bias", False)
    extras = ("attention_dropout", "mlp_bias", "mlp_only_layers", "use_sliding_window")
    return is_biased or any(getattr(config, name, False) for name in extras) or config.hidden_act != "silu"


def _is_plain_llama(export: Export) -> bool:
    shape = export.shape
    is_llama = export.config.model_type == "llama" and not _has_extras(export.config)
    return is_llama and shape["head_dim"] * shape["num_attention_heads"] == shape["hidden_size"]


def _flavor(export: Export) -> tuple[str, str, int] | None:
    """The registered family and flavor of these shapes, and its own depth."""
    for family, sizes in flavors().items():
        for flavor, entry in sizes.items():
            if "preset" not in entry:
                continue
            config = base_config(entry["preset"])
            shape = shape_in(config) | {key: value for key, value in entry.items() if key != "preset"}
            if config.model_type != export.config.model_type or _has_extras(export.config):
                continue
            if getattr(config, "sliding_window", None) != getattr(export.config, "sliding_window", None):
                continue
            # Every layer of this family has experts, so its dense width is unused.
            free = (*_FREE, "intermediate_size") if config.model_type == "qwen3_moe" else _FREE
            if all(
                (export.shape[key] or 0) == (value or 0) for key, value in shape.items() if key not in free
            ):
                return family, flavor, shape["num_hidden_layers"]
    return None


def write(export: Export) -> str:
    job, plan = export.job, export.plan
    training, optimizer, graph = job.training, job.optimizer, export.workload.graph
    family, helper, model_spec = _model(export)
    rope = {key: value for key, value in export.rope.items() if key != "partial_rotary_factor"}
    model_spec = call(
        "_with_settings",
        model_spec=model_spec,
        rms_norm_eps=export.config.rms_norm_eps,
        max_seq_len=training.seq_len,
        rope_parameters=call("dict", **{"rope_type": "default"} | rope),
        router_bias_rate=_router_bias_rate(export),
    )
    # The fused loss is the compiled one. A chunk's loss is compiled along with the model.
    compiles_loss = plan.compile if graph.loss_chunks else plan.loss_kernel == "fused"
    compiled = ["model"] * plan.compile + ["loss"] * compiles_loss
    loss = call("CrossEntropyLoss.Config", global_vocab_size=graph.vocab_size)
    # One run of the pipeline takes a local batch. Without a pipeline, so does one forward pass.
    passes = plan.micro_batches_per_run(training.global_batch_size)
    launch = launch_of(export)
    config = call(
        "Trainer.Config",
        model_spec=model_spec,
        loss=call("ChunkedLossWrapper.Config", loss_fn=loss, num_chunks=graph.loss_chunks)
        if graph.loss_chunks
        else loss,
        training=call(
            "TrainingConfig",
            seq_len=training.seq_len,
            global_batch_size=training.global_batch_size,
            local_batch_size=plan.micro_batch_size * (passes if plan.pp_size > 1 else 1),
            dtype=_DTYPES[training.precision if plan.master_weights == "none" else "fp32"],
            mixed_precision_param=_DTYPES[training.precision],
            enable_cpu_offload=bool(plan.offload),
            disable_cuda_graphs=True,  # they were not priced, and work with neither pp nor ep
            steps=training.steps,
            max_norm=training.max_grad_norm or NO_CLIPPING,
        ),
        parallelism=_parallelism(export),
        activation_checkpoint=Code(_CHECKPOINTING[plan.recompute[0]]),
        compile=call(
            "CompileConfig",
            enable=bool(compiled),
            components=compiled or None,
            enable_async_tensor_parallel=plan.async_tp,
        ),
        optimizer=_optimizer(export),
        lr_scheduler=call(
            "LRSchedulersContainer.Config",
            warmup_steps=export.warmup_steps,
            decay_ratio={"constant": 0.0, "wsd": WSD_DECAY_SHARE}.get(optimizer.schedule),
            decay_type="cosine" if optimizer.schedule == "cosine" else "linear",
            min_lr_factor=optimizer.min_lr / optimizer.lr if optimizer.lr else 0.0,
        ),
        debug=call("DebugConfig", seed=training.seed, moe_force_load_balance=export.forces_balance or None),
        **launch.fields,
    )
    usage = (
        "Train with torchrun -m torchtitan.train --module THIS_MODULE --config plan. Run it again to resume."
    )
    header = export.header(VERSION, usage, *launch.missing)
    body = textwrap.indent(f"return {config}\n", "    ")
    preamble = helpers.IMPORTS.format(family=family) + helper + helpers.WITH_SETTINGS + launch.helpers
    if _may_leave_a_group_empty(export):
        preamble = f"import re\nfrom dataclasses import dataclass\n\n{preamble}{helpers.STAGE_OPTIMIZERS}"
    return f"{header}{preamble}\n\ndef plan() -> Trainer.Config:\n{body}"


def _router_bias_rate(export: Export) -> float | None:
    """torchtitan gives every router a balancing bias, which among these models only DeepSeek-V3 has."""
    if not export.shape["num_experts"]:
        return None
    return export.job.training.router_bias_rate if export.config.model_type == "deepseek_v3" else 0.0


def _may_leave_a_group_empty(export: Export) -> bool:
    """Only a stage with a norm and a linear is sure to have both spared and decayed parameters."""
    plan, roles = export.plan, as_roles(export.workload.graph, export.undecayed)
    return bool(roles) and plan.pp_size > 1 and ("norm" not in (roles or ()) or 0 in plan.pp_split[:-1])


def _optimizer(export: Export) -> Code:
    settings = {key: getattr(export.job.optimizer, key) for key in ("lr", "betas", "eps", "weight_decay")}
    roles = as_roles(export.workload.graph, export.undecayed)
    # Without master weights, the states are in bf16 already.
    has_bf16_states = export.plan.optimizer_states == "bf16" and export.plan.master_weights != "none"
    if not (roles or has_bf16_states):
        return call("default_adamw", **settings)
    spared = "|".join(f"(?:{TORCHTITAN_PATTERNS[role]})" for role in roles or ())
    groups = (
        call(
            "ParamGroupConfig", pattern=pattern, optimizer_name="AdamW", optimizer_kwargs=call("dict", **own)
        )
        for pattern, own in ((spared, settings | {"weight_decay": 0.0}), (".*", settings))
        if pattern
    )
    listed = textwrap.indent("".join(f"{group},\n" for group in groups), "    ")
    container = "StageOptimizers" if _may_leave_a_group_empty(export) else "OptimizersContainer"
    return call(
        f"{container}.Config",
        param_groups=Code(f"[\n{listed}]"),
        implementation="fused_opt_states_bf16" if has_bf16_states else None,
    )


def _model(export: Export) -> tuple[str, str, Code]:
    """The family, the source of the helper that builds the model, and its call."""
    converters = Code(f"[{_float8(export)}]") if export.job.training.precision == "fp8" else None
    if (found := _flavor(export)) is None:
        shape = {key: export.shape[key] for key in _LLAMA_SHAPE.split()}
        return "llama3", helpers.LLAMA, call("_llama", **shape, converters=converters)
    family, flavor, depth = found
    registered = call(
        "model_registry",
        flavor,
        # gpt-oss has variable-length attention by default, which does not run under cp.
        attn_backend="flex" if export.plan.cp_size > 1 else None,
        moe_comm_backend=_DISPATCHERS[export.plan.ep_dispatcher] if export.plan.ep_size > 1 else None,
        converters=converters,
    )
    if (layers := export.shape["num_hidden_layers"]) == depth:
        return family, "", registered
    return family, helpers.WITH_LAYERS, call("_with_layers", model_spec=registered, layers=layers)


def _float8(export: Export) -> Code:
    """Converts the layers' linears. As priced, the head, the routers and the experts stay in bf16."""
    compiles = export.plan.compile
    if export.plan.fp8_recipe == "mxfp8":
        converted = ["attention", "feed_forward", "shared_experts"]
        return call("MXFP8LinearConverter.Config", fqns=converted, model_compile_enabled=compiles)
    return call(
        "Float8LinearConverter.Config",
        recipe_name="rowwise",
        filter_fqns=["lm_head", "router.gate"],
        model_compile_enabled=compiles,
    )


def _parallelism(export: Export) -> Code:
    plan = export.plan
    parts = [[f"layers.{layer}" for layer in plan.layers_in(stage)] for stage in range(len(plan.pp_split))]
    parts[0].insert(0, "tok_embeddings")
    parts[-1] += ["norm", "lm_head"]
    pipeline = {
        "pipeline_parallel_schedule": SCHEDULES[plan.pp_schedule],
        "pipeline_parallel_microbatch_size": plan.micro_batch_size,
        "module_fqns_per_model_part": Code("[\n" + "".join(f"    {part},\n" for part in parts) + "]"),
    }
    return call(
        "ParallelismConfig",
        data_parallel_replicate_degree=plan.dp_size // plan.dp_shard_size,
        data_parallel_shard_degree=plan.dp_shard_size,
        fsdp_reshard_after_forward={2: "never", 3: "default"}.get(plan.zero_stage),
        tensor_parallel_degree=plan.tp_size,
        enable_sequence_parallel=plan.sequence_parallel,
        context_parallel_degree=plan.cp_size,
        expert_parallel_degree=plan.ep_size,
        pipeline_parallel_degree=plan.pp_size,
        **(pipeline if plan.pp_size > 1 else {}),
    )
