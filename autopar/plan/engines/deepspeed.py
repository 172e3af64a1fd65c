"""DeepSpeed's ZeRO, with offload and Ulysses, on the model code of Transformers."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

from autopar.modules.families import CHUNKED_LOSS
from autopar.options import Rule
from autopar.options.execution import offloads_only_optimizer, offloads_parameters
from autopar.options.recompute import FULL, NONE
from autopar.plan.engines.base import Engine, kv_heads_of
from autopar.plan.engines.shared_rules import frozen_formats
from autopar.plan.engines.transformers import trainer_rules

if TYPE_CHECKING:
    from autopar.plan.workload import Workload


class DeepSpeed(Engine):
    """Its weights are in the compute precision, and its optimizer keeps fp32 masters and moments."""

    name = "deepspeed"
    supports: ClassVar = {
        "zero_stage": (0, 1, 2, 3),
        "cp_method": ("ulysses",),
        "offload": (False, "optimizer", True),
        "kernels": ("none", "liger"),
        "loss_kernel": ("plain", "fused", "chunked"),
        "gradients": ("fp32", "bf16"),
    }
    policies = (NONE, FULL)
    recompute_pattern = "uniform"
    replacements = (CHUNKED_LOSS,)

    def rules(self, workload: "Workload") -> Iterator[Rule]:
        yield from trainer_rules(workload)
        yield frozen_formats(workload, "auto", "nf4")
        yield Rule(
            "offloading the optimizer needs zero_stage 1 or more",
            lambda offload, zero_stage: ~offloads_only_optimizer(offload) | (zero_stage > 0),
        )
        yield Rule(
            "offloading the parameters needs zero_stage 3",
            lambda offload, zero_stage: ~offloads_parameters(offload) | (zero_stage == 3),
        )
        yield Rule(
            "ZeRO shards over all dp ranks",
            lambda dp_shard_size, dp_size, zero_stage: (zero_stage == 0) | (dp_shard_size == dp_size),
        )
        yield Rule(
            "Ulysses needs sharded states", lambda zero_stage, cp_size: (zero_stage > 0) | (cp_size == 1)
        )
        job = workload.job
        yield Rule(
            "gradients in bf16 need a 16-bit training.precision",
            lambda gradients: (gradients == "fp32") | (job.training.precision != "fp32"),
        )
        if job.training.precision != "fp32" and job.cluster.devices > 1:
            yield Rule(
                "without ZeRO, gradients are summed in 16 bits; set training.dtypes.gradients to bf16",
                lambda gradients, zero_stage: (gradients == "bf16") | (zero_stage > 0),
            )
        if job.data.packing:
            yield Rule("Ulysses would let packed documents see each other", lambda cp_size: cp_size == 1)
        if job.model.attn_implementation == "eager":
            yield Rule("Ulysses has no eager attention", lambda cp_size: cp_size == 1)
        if kv_heads := kv_heads_of(workload):
            yield Rule(
                f"cp must divide the {kv_heads} KV heads, or be a multiple of them",
                lambda cp_size: (kv_heads % cp_size == 0) | (cp_size % kv_heads == 0),
            )
        if job.optimizer.name != "adamw":
            yield Rule(
                "only AdamW can be offloaded",
                lambda offload: ~(offloads_only_optimizer(offload) | offloads_parameters(offload)),
            )
