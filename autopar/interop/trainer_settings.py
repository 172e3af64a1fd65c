"""What the exports for Transformers' Trainer share, whether a script or axolotl starts it."""

import copy
import inspect
import re
import sys
from typing import Any

from autopar.config.loading import load_job
from autopar.cost.engines.deepspeed import REDUCE_BUCKET_SIZE
from autopar.graph.no_decay import named_parameters
from autopar.interop.fields import stated
from autopar.interop.run_settings import states_data
from autopar.interop.target import Export
from autopar.options.execution import offloads_parameters
from autopar.plan.workload import workload_of

OPTIONS = (
    *("offload", "compile", "kernels", "loss_kernel", "activation_offload"),
    *("master_weights", "gradients", "optimizer_states"),
)
# One 16-bit bucket of the default size is priced. With overlap_comm there are two, which may be in fp32.
_OVERLAPPED_BUCKET_SIZE = int(REDUCE_BUCKET_SIZE) // 4
_ADAPTER = ".lora_A.default.weight"


def check(export: Export) -> None:
    job, refuse_if = export.job, export.refuse_if
    quantized = getattr(export.config, "quantization_config", None) or {}
    refuse_if(
        job.training.dtypes.frozen_weights == "int4" and quantized.get("quant_method") != "gptq",
        "frozen weights in int4, which must come from a model that GPTQ has quantized",
        "training.dtypes.frozen_weights=nf4",
    )
    refuse_if(
        job.training.router_bias_rate and states_data(job) and not job.training.lora and _has_bias(export),
        "moving the routers' balancing bias, which Trainer leaves as it is",
        "training.router_bias_rate=0",
    )
    refuse_if(
        job.data.packing and not _keeps_documents_apart(export),
        "data.packing: in Transformers' code for this model, packed documents would see each other",
        "data.packing=false",
    )
    refuse_if(job.training.vision_tokens, "images: the rows hold only text", "training.vision_tokens=0")


def _keeps_documents_apart(export: Export) -> bool:
    """Whether packed documents cannot see each other. Attention's mask must follow the positions."""
    from autopar.parallel.blueprint import blueprint_of

    tree, sizes = export.job.to_dict(), {"seq_len": export.job.training.seq_len, "global_batch_size": 1}
    cluster = {"device": export.job.cluster.device, "devices_per_node": 1}
    plain = load_job({"model": tree["model"], "cluster": cluster, "training": sizes})
    if blueprint_of(workload_of(plain)).packing_refusal:
        return False
    source = inspect.getsource(sys.modules[type(_meta_model(export)).__module__])
    return bool(re.search(r'create_causal_mask\([^)]*position_ids=|"position_ids": \w*position_ids', source))


def _meta_model(export: Export) -> Any:
    import torch

    from autopar.models.build import build_transformers

    with torch.device("meta"):
        return build_transformers(copy.deepcopy(export.whole_config))


def _has_bias(export: Export) -> bool:
    """Whether a router has a balancing bias. It is a buffer, which the graph does not list."""
    if not export.shape["num_experts"]:
        return False
    from autopar.parallel.balance import BIAS_NAME

    return any(hasattr(module, BIAS_NAME) for module in _meta_model(export).modules())


def is_deepspeed(export: Export) -> bool:
    return export.job.engine == "deepspeed"


def is_fsdp(export: Export) -> bool:
    return not is_deepspeed(export) and export.plan.zero_stage > 0 and export.plan.dp_shard_size > 1


def accumulation_steps(export: Export) -> int:
    return export.job.training.global_batch_size // (export.plan.dp_size * export.plan.micro_batch_size)


def reducing_each_batch() -> dict[str, Any]:
    """By default, FSDP reduces only a step's last micro-batch, and until then holds whole gradients."""
    return {"gradient_accumulation_kwargs": {"sync_each_batch": True}}


def loss_kernel(export: Export) -> str:
    """A job may also ask for the chunked loss through `plan_overrides`."""
    return "chunked" if export.workload.graph.loss_chunks else export.plan.loss_kernel


def optimizer_name(export: Export) -> str:
    if export.job.optimizer.name == "sgd":
        return "sgd"
    if export.plan.optimizer_states != "int8":
        return "adamw_torch_fused"
    # bitsandbytes cannot update FSDP2's sharded tensors, and torchao can.
    return "adamw_torch_8bit" if is_fsdp(export) else "adamw_bnb_8bit"


def trained_names(export: Export) -> set[str]:
    parameters = named_parameters(export.workload.graph)
    return {name for name, each in parameters.items() if each.trainable and each.tied_to is None}


def lora_targets(export: Export) -> list[str]:
    """The adapted linears, as peft's `target_modules`. peft takes a name for the end of a module's path."""
    graph = export.workload.graph
    names = named_parameters(graph)
    paths = [name.removesuffix(_ADAPTER) for name in names if name.endswith(_ADAPTER)]
    leaves = list(dict.fromkeys(path.rpartition(".")[2] for path in paths))
    selected = {name for name in names if name.endswith(tuple(f".{leaf}.weight" for leaf in leaves))}
    # Towers and fused experts may have modules of the same names, which the job does not adapt.
    is_exact = len(selected) == len(paths) and not graph.towers and not export.shape["num_experts"]
    return leaves if is_exact else paths


def saved_modules(export: Export) -> tuple[list[str], bool]:
    """The paths of the modules that train in full beside the adapters, and whether two of them are tied."""
    trained = {name for name in trained_names(export) if ".lora_" not in name}
    parameters = named_parameters(export.workload.graph)
    names = [name for name, each in parameters.items() if (each.tied_to or name) in trained]
    return list(dict.fromkeys(name.rpartition(".")[0] for name in names)), len(names) > len(trained)


def deepspeed_config(export: Export) -> dict[str, Any]:
    """It names no optimizer or scheduler, so that DeepSpeed takes Trainer's, with their parameter groups."""
    plan, training = export.plan, export.job.training
    # On one device, stage 1 holds the same as stage 0, and can also sum the gradients in fp32.
    stage = max(plan.zero_stage, int(export.job.cluster.devices == 1))
    host = {"device": "cpu", "pin_memory": True}
    return stated(
        train_micro_batch_size_per_gpu=plan.micro_batch_size,
        gradient_accumulation_steps=accumulation_steps(export),
        gradient_clipping=training.max_grad_norm or 0.0,
        bf16={"enabled": training.precision == "bf16"},
        fp16={"enabled": training.precision == "fp16"},
        data_types={"grad_accum_dtype": "fp32"} if plan.gradients == "fp32" else None,
        zero_allow_untested_optimizer=True if export.job.optimizer.name == "sgd" else None,
        zero_optimization=stated(
            stage=stage,
            overlap_comm=True if stage else None,
            reduce_bucket_size=_OVERLAPPED_BUCKET_SIZE if stage else None,
            offload_optimizer=host if plan.offload else None,
            offload_param=dict(host) if offloads_parameters(plan.offload) else None,
            stage3_gather_16bit_weights_on_model_save=True if plan.zero_stage == 3 else None,
        ),
    )
