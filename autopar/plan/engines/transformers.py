"""Transformers' Trainer, and TRL on top of it, which accelerate runs on DDP or FSDP."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

from autopar.modules.families import CHUNKED_LOSS
from autopar.options import Rule
from autopar.options.execution import offloads_parameters
from autopar.options.recompute import FULL, NONE
from autopar.plan.engines.base import Engine
from autopar.plan.engines.shared_rules import frozen_formats, gradients_follow_master_weights
from autopar.plan.frozen import CODE_BYTES, DOUBLE_QUANTIZED_SCALE_BYTES, quantized_names

if TYPE_CHECKING:
    from autopar.plan.workload import Workload

# The families that Liger Kernel 0.8 patches. Trainer would run any other without it, and say nothing.
_LIGER_FAMILIES = """
    deepseek_v2 deepseek_v3 deepseek_v4 exaone4 falcon_h1 gemma gemma2 gemma3 gemma4 glm4 glm4v glm4v_moe
    gpt_oss granite hunyuan_v1_dense hunyuan_v1_moe internvl llama llama4 llava ministral mistral mixtral
    mllama nemotron olmo2 olmo3 paligemma phi3 pixtral qwen2 qwen2_vl qwen2_5_vl qwen3 qwen3_moe qwen3_next
    qwen3_5 qwen3_5_moe qwen3_vl qwen3_vl_moe smollm3 smolvlm
"""


class Transformers(Engine):
    """As of Transformers 5. The fused and the chunked loss are Liger's, and 8-bit states bitsandbytes'."""

    name = "transformers"
    supports: ClassVar = {
        "zero_stage": (0, 2, 3),
        "offload": (False, True),
        "compile": (False, True),
        "kernels": ("none", "liger"),
        "loss_kernel": ("plain", "fused", "chunked"),
        "master_weights": ("fp32", "none"),
        "gradients": ("fp32", "bf16"),
        "optimizer_states": ("fp32", "bf16", "int8"),
        "activation_offload": (0.0, 1.0),
    }
    policies = (NONE, FULL)
    recompute_pattern = "uniform"
    replacements = (CHUNKED_LOSS,)

    def rules(self, workload: "Workload") -> Iterator[Rule]:
        yield from trainer_rules(workload)
        yield frozen_formats(workload, "auto", "fp32", "nf4", "int4")
        yield Rule("there is no context parallelism", lambda cp_size: cp_size == 1)
        yield Rule(
            "only FSDP offloads, and it needs several devices",
            lambda offload, dp_shard_size: ~offloads_parameters(offload) | (dp_shard_size > 1),
        )
        yield gradients_follow_master_weights()
        yield Rule(
            "the moments are in the format of the trained weights, or in int8",
            lambda optimizer_states, master_weights: (
                (optimizer_states == "int8") | ((optimizer_states == "bf16") == (master_weights == "none"))
            ),
        )
        yield Rule(
            "activation_offload moves the layers' checkpoints; set accelerator.recompute to full",
            lambda activation_offload, recompute: (activation_offload == 0) | (recompute == FULL.name),
        )
        precision, optimizer = workload.job.training.precision, workload.job.optimizer.name
        yield Rule(
            "weights without an fp32 master need training.precision bf16",
            lambda master_weights: (master_weights == "fp32") | (precision == "bf16"),
        )
        yield Rule(
            "8-bit states need AdamW",
            lambda optimizer_states: (optimizer_states != "int8") | (optimizer == "adamw"),
        )
        if workload.job.training.dtypes.frozen_weights == "int4":
            yield Rule("FSDP cannot shard GPTQ's integer weights", lambda dp_shard_size: dp_shard_size == 1)
        yield Rule(
            "an 8-bit optimizer runs on the device, so its states cannot be offloaded",
            lambda optimizer_states, offload: (optimizer_states != "int8") | ~offloads_parameters(offload),
        )


def has_liger(workload: "Workload") -> bool:
    return workload.graph.model_type.removesuffix("_text") in _LIGER_FAMILIES.split()


def _is_too_large_to_load(workload: "Workload") -> bool:
    """Whether a base in nf4 overflows a device under Transformers, which quantizes all of it on each rank."""
    graph = workload.graph
    if workload.job.training.dtypes.frozen_weights != "nf4":
        return False
    packed, total = CODE_BYTES + DOUBLE_QUANTIZED_SCALE_BYTES, 0.0
    layers = (graph.layer_type(layer.kind) for layer in graph.layers_in_use)
    for layer_type in (graph.embedding, graph.head, *layers):
        quantized = quantized_names(layer_type)
        for each in (each for each in layer_type.parameters if each.tied_to is None):
            total += each.size * (packed if each.name in quantized else graph.element_bytes)
    return total > workload.hardware.usable_bytes


def trainer_rules(workload: "Workload") -> Iterator[Rule]:
    """Yield the rules of Trainer itself, which hold whether FSDP or DeepSpeed shards its states."""
    job = workload.job
    yield Rule("it has no float8; set training.precision to bf16", lambda: job.training.precision != "fp8")
    yield Rule("it has no Muon; set optimizer.name to adamw", lambda: job.optimizer.name != "muon")
    yield Rule("there is no tensor parallelism", lambda tp_size: tp_size == 1)
    yield Rule("there is no pipeline", lambda pp_size: pp_size == 1)
    yield Rule("there is no expert parallelism", lambda ep_size: ep_size == 1)
    has_stacked_experts = any(
        parameter.role == "expert" and len(parameter.shape) == 3
        for layer_type in workload.graph.layer_types
        for parameter in layer_type.parameters
    )
    yield Rule(
        "Transformers stacks this model's experts, and would leave them in 16 bits; "
        "set training.dtypes.frozen_weights to auto",
        lambda: not has_stacked_experts or job.training.dtypes.frozen_weights not in ("nf4", "int4"),
    )
    if _is_too_large_to_load(workload):
        reason = (
            "the 4-bit base is larger than one device, and each rank would load all of it there before it is "
            "sharded or offloaded; set engine to torch, which loads only a rank's part"
        )
        yield Rule(reason, lambda: job.cluster.devices == 1)
        yield Rule(reason, lambda offload: ~offloads_parameters(offload))
    if not has_liger(workload):
        lacked = f"Liger has no kernels for a {workload.graph.model_type} model"
        yield Rule(lacked, lambda kernels: kernels == "none")
        yield Rule(f"{lacked}, and so no fused loss", lambda loss_kernel: loss_kernel != "fused")
