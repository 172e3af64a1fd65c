"""The model, plan, batch and optimizer sections of a HyperParallel training config."""

from typing import Any

from autopar.config.files import dump_yaml
from autopar.config.overrides import TARGET_KEY
from autopar.interop.fields import stated
from autopar.interop.target import GATHERED_COMMENT, Export
from autopar.models.source import TYPE_PREFIX, presets

VERSION = "HyperParallel at commit 5421c36"
ENGINE = "torch"
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_SCHEDULES = {"gpipe": "gpipe", "1f1b": "1f1b", "interleaved_1f1b": "1f1b"}
_OPTIMIZERS = {"adamw": "AdamW", "muon": "Muon"}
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
    export.refuse_overrides(takes_placements=True)
    refuse_if(
        plan.pp_schedule not in _SCHEDULES, f"the schedule {plan.pp_schedule}", "accelerator.pp_schedule=1f1b"
    )
    refuse_if(len(set(plan.recompute)) > 1, "recompute that differs by layer", "accelerator.recompute=full")
    refuse_if(
        plan.ep_size > 1 and family not in _EXPERT_COMPUTE,
        f"ep for a {family} model",
        "accelerator.ep_size=1",
    )
    refuse_if(job.training.precision == "fp8", "training.precision fp8", "training.precision=bf16")
    refuse_if(job.training.compile, "training.compile", "training.compile=false")
    refuse_if(job.accelerator.offload, "accelerator.offload", "accelerator.offload=false")
    refuse_if(
        job.optimizer.name not in _OPTIMIZERS, f"the optimizer {job.optimizer.name}", "optimizer.name=adamw"
    )
    refuse_if(job.optimizer.schedule == "wsd", "optimizer.schedule wsd", "optimizer.schedule=cosine")
    export.notes.append("HyperParallel is priced as engine torch, whose sharding is the nearest")
    name = str(job.model.pretrained_model_name_or_path)
    if name.lower() in presets() or name.startswith(TYPE_PREFIX):
        export.notes.append(f"only autopar knows the model {name!r}; put its folder or hub id in the export")


def write(export: Export) -> str:
    job, plan = export.job, export.plan
    is_sharded = plan.zero_stage > 0
    ranks = plan.dp_shard_size * plan.cp_size if is_sharded else 1
    pipeline = {
        "pp_schedule": _SCHEDULES[plan.pp_schedule],
        "pp_vpp": plan.pp_virtual_stages,
        "pp_layer_split": list(plan.pp_split),
        "pp_micro_batch_num": plan.micro_batches(job.training.global_batch_size),
    }
    flags = ("tp_size", "cp_size", "ep_size", "pp_size", "sequence_parallel", "loss_parallel")
    tree = stated(
        model=stated(
            _target_="hyper_parallel.models.HyperAutoModelForCausalLM.from_pretrained",
            pretrained_model_name_or_path=job.model.pretrained_model_name_or_path,
            config_overrides=job.model.config_overrides or None,
            torch_dtype=_DTYPES[job.training.precision],
            attn_implementation=job.model.attn_implementation,
        ),
        training={
            "global_batch_size": job.training.global_batch_size,
            "micro_batch_size": plan.micro_batch_size,
            "train_iters": job.training.steps,
            "max_grad_norm": job.training.max_grad_norm or 0.0,
            "seed": job.training.seed,
        },
        accelerator={key: getattr(plan, key) for key in flags} | (pipeline if plan.pp_size > 1 else {}),
        fsdp_config=stated(
            dp_shard_size=ranks,
            edp_shard_size=ranks * plan.tp_size // plan.ep_size if is_sharded and plan.ep_size > 1 else 1,
            # Under a pipeline, the plan keeps each stage gathered.
            reshard_after_forward=plan.zero_stage == 3 and plan.pp_size == 1 if is_sharded else None,
        ),
        activation_checkpoint={"mode": plan.recompute[0].replace("none", "off")},
        plan_overrides=_overrides(export) or None,
        dataset={"data_transform": {"max_seq_len": job.training.seq_len}},
        optimizer=_optimizer(export),
        lr_scheduler={
            TARGET_KEY: "hyper_parallel.components.optim.lr_scheduler.MultiLRScheduler",
            "lr_decay_style": job.optimizer.schedule,
            "lr_config": {"lr_warmup_steps": job.optimizer.warmup_steps, "min_lr": job.optimizer.min_lr},
        },
    )
    remarks = ["Add your dataset, dataloader and checkpoint settings."]
    remarks += [GATHERED_COMMENT] * (plan.zero_stage == 3 and plan.pp_size > 1)
    return export.header(VERSION, *remarks) + dump_yaml(tree)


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
    shared = {"lr": optimizer.lr, "weight_decay": optimizer.weight_decay}
    settings = {"adamw": shared | {"betas": list(optimizer.betas), "eps": optimizer.eps}}
    if optimizer.name == "muon":
        settings["muon"] = stated(**shared, momentum=optimizer.momentum)
    return {TARGET_KEY: f"hyper_parallel.components.optim.{_OPTIMIZERS[optimizer.name]}"} | {
        f"{kind}_config": {f"{kind}_{key}": value for key, value in own.items()}
        for kind, own in settings.items()
    }
