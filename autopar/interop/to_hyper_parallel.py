"""The model, plan, batch and optimizer sections of a HyperParallel training config."""

from typing import Any

from autopar.config.files import dump_yaml
from autopar.config.overrides import TARGET_KEY
from autopar.interop.decay import as_keywords
from autopar.interop.fields import stated
from autopar.interop.target import NO_CLIPPING, Export
from autopar.models.source import TYPE_PREFIX, presets

VERSION = "HyperParallel at commit 1df8e00"
ENGINE = "torch"
OPTIONS: tuple[str, ...] = ()
OTHER_ENGINES: tuple[str, ...] = ()
IMPLIED: dict[str, Any] = {}
TAKES_ROWS = False
WRITES_LAUNCH = False
SEARCH_SETTING = "engine=torch --set search.space=hyper-parallel"
_DTYPES = {"bf16": "bfloat16", "fp32": "float32"}
# HyperParallel derives no cp or ep compute: the config must name it.
_WRAPPERS = {"gather_kv": "sdpa_hf_cp_wrapper", "ulysses": "sdpa_hf_ulysses_cp_wrapper"}
_RECIPES = "hyper_parallel.distributed.expert_parallel.recipes"
_EXPERT_COMPUTE = {
    "mixtral": f"{_RECIPES}.mixtral_ep_compute_fn",
    "qwen2_moe": f"{_RECIPES}.qwen2moe_ep_compute_fn",
    "deepseek_v3": f"{_RECIPES}.deepseekv3_ep_compute_fn",
    "qwen3_moe": "hyper_parallel.models.qwen3_moe.adapter.distributed.expert_parallel.qwen3moe_ep_compute_fn",
}


def check(export: Export) -> None:
    job, plan, refuse_if = export.job, export.plan, export.refuse_if
    family = export.workload.graph.model_type
    _check_model(export)
    _check_optimizer(export)
    export.refuse_overrides()
    refuse_if(
        any(entry.when == "sequence_parallel" for entry in job.plan_overrides),
        "plan_overrides with `when: sequence_parallel`",
        "plan_overrides=[]",
    )
    refuse_if(plan.pp_size > 1, "a pipeline: its trainer reads no schedule or split", "accelerator.pp_size=1")
    refuse_if(len(set(plan.recompute)) > 1, "recompute that differs by layer", "accelerator.recompute=full")
    refuse_if(
        plan.ep_size > 1 and family not in _EXPERT_COMPUTE,
        f"ep for a {family} model",
        "accelerator.ep_size=1",
    )
    precision = job.training.precision
    refuse_if(precision not in _DTYPES, f"training.precision {precision}", "training.precision=bf16")
    export.notes.append("HyperParallel is priced as engine torch, whose sharding is the nearest")


def _check_model(export: Export) -> None:
    """Its YAML can only name a folder or hub id, whose config and weights it loads as they are."""
    model, refuse_if = export.job.model, export.refuse_if
    refuse_if(
        model.config_overrides,
        "model.config_overrides: put them in the config.json of the model's folder",
        "model.config_overrides=null",
    )
    refuse_if(model.weights, "model.weights: it loads those in the model's own folder", "model.weights=null")
    refuse_if(
        model.revision, "model.revision: download that revision, and name its folder", "model.revision=null"
    )
    if export.balance_coefficient:
        export.refusals.append(
            "the routers' balance loss, which it pools over a micro-batch; "
            "turn output_router_logits off in the model's config.json"
        )
    name = str(model.pretrained_model_name_or_path)
    if name.lower() in presets() or name.startswith(TYPE_PREFIX):
        export.notes.append(
            f"only autopar knows the model {name!r}; put a folder or hub id in the export, "
            "from whose weights it will start"
        )


def _check_optimizer(export: Export) -> None:
    optimizer, refuse_if = export.job.optimizer, export.refuse_if
    refuse_if(optimizer.name == "sgd", "the optimizer sgd", "optimizer.name=adamw")
    refuse_if(optimizer.schedule == "wsd", "optimizer.schedule wsd", "optimizer.schedule=cosine")
    refuse_if(
        optimizer.schedule == "linear" and optimizer.min_lr,
        "a linear decay to min_lr: its own heads for 0 and stops early",
        "optimizer.min_lr=0",
    )
    refuse_if(
        as_keywords(export.workload.graph, export.undecayed) is None,
        "optimizer.no_decay that no parts of names select",
        "optimizer.no_decay='[norm,bias]'",
    )


def write(export: Export) -> str:
    job, plan, optimizer = export.job, export.plan, export.job.optimizer
    is_sharded = plan.zero_stage > 0
    ranks = plan.dp_shard_size * plan.cp_size if is_sharded else 1
    dtype = _DTYPES[job.training.precision]
    flags = ("tp_size", "cp_size", "ep_size", "pp_size", "sequence_parallel", "loss_parallel")
    tree = stated(
        model={
            TARGET_KEY: "hyper_parallel.models._transformers.HyperAutoModelForCausalLM.from_pretrained",
            "pretrained_model_name_or_path": job.model.pretrained_model_name_or_path,
            # FSDP casts the weights for each use, but is applied only where several ranks share them.
            "torch_dtype": "float32" if plan.dp_size * plan.cp_size > 1 else dtype,
            "attn_implementation": job.model.attn_implementation,
            "force_hf": True,  # Otherwise it may build a model of its own for the architecture.
        },
        training={
            "global_batch_size": job.training.global_batch_size,
            "micro_batch_size": plan.micro_batch_size,
            "train_iters": job.training.steps,
            "max_grad_norm": job.training.max_grad_norm or NO_CLIPPING,
            "seed": job.training.seed,
        },
        accelerator={key: getattr(plan, key) for key in flags},
        fsdp_config=stated(
            dp_shard_size=ranks,
            edp_shard_size=ranks * plan.tp_size // plan.ep_size if is_sharded and plan.ep_size > 1 else 1,
            reshard_after_forward=plan.zero_stage == 3 if is_sharded else None,
            mix_precision={"param_dtype": dtype, "reduce_dtype": "float32"},
        ),
        activation_checkpoint={"mode": plan.recompute[0].replace("none", "off")},
        plan_overrides=_overrides(export) or None,
        dataset={"data_transform": {"max_seq_len": job.training.seq_len}},
        optimizer=_optimizer(export),
        lr_scheduler={
            TARGET_KEY: "hyper_parallel.components.optim.lr_scheduler.MultiLRScheduler",
            "lr_decay_style": optimizer.schedule,
            # The floor is taken as a share of this `lr`, not of the optimizer's, and it divides by it.
            "lr_config": {
                "lr": optimizer.lr or 1.0,
                "lr_warmup_steps": export.warmup_steps,
                "min_lr": optimizer.min_lr,
            },
        },
    )
    return export.header(VERSION, "Add your dataset, dataloader and checkpoint settings.") + dump_yaml(tree)


def _overrides(export: Export) -> list[dict[str, Any]]:
    plan, graph = export.plan, export.workload.graph
    entries = [entry.to_dict() for entry in export.job.plan_overrides]

    def add(kind: str, when: str, **compute: Any) -> None:
        for path in sorted({block.path for block in graph.blocks if block.kind == kind}):
            entries.append({"match": f"*.{path}", "when": when, "region_dispatch": False} | compute)

    if plan.cp_size > 1:
        wrapper = f"hyper_parallel.distributed.context_parallel.wrappers.{_WRAPPERS[plan.cp_method]}"
        add("attention", "cp", inner_target="self", inner_wrapper={TARGET_KEY: wrapper})
    if plan.ep_size > 1:
        add("moe", "ep", local_compute_fn={TARGET_KEY: _EXPERT_COMPUTE[graph.model_type]})
    return entries


def _optimizer(export: Export) -> dict[str, Any]:
    optimizer = export.job.optimizer
    return {
        TARGET_KEY: "hyper_parallel.components.optim.AdamW",
        "fp32_main_params": True,
        # An empty list is stated too, since by default it spares norms and biases.
        "no_decay_params": as_keywords(export.workload.graph, export.undecayed),
        "adamw_config": {
            "adamw_lr": optimizer.lr,
            "adamw_weight_decay": optimizer.weight_decay,
            "adamw_betas": list(optimizer.betas),
            "adamw_eps": optimizer.eps,
        },
    }
