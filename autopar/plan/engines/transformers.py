"""Transformers' Trainer, and TRL on top of it, which accelerate runs on DDP or FSDP."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

from autopar.modules.families import CHUNKED_LOSS
from autopar.options import Rule
from autopar.options.execution import offloads_parameters
from autopar.options.recompute import FULL, NONE
from autopar.plan.engines.base import Engine
from autopar.plan.engines.shared_rules import frozen_formats

if TYPE_CHECKING:
    from autopar.plan.workload import Workload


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
        yield Rule(
            "gradients are in bf16 exactly where there are no master weights; for that, set training.dtypes "
            "to {master_weights: none, gradients: bf16, optimizer_states: bf16}",
            lambda gradients, master_weights: (gradients == "bf16") == (master_weights == "none"),
        )
        yield Rule(
            "the moments are in the format of the trained weights, or in int8",
            lambda optimizer_states, master_weights: (
                (optimizer_states == "int8") | ((optimizer_states == "bf16") == (master_weights == "none"))
            ),
        )
        yield Rule(
            "an 8-bit optimizer runs on the device, so its states cannot be offloaded",
            lambda optimizer_states, offload: (optimizer_states != "int8") | ~offloads_parameters(offload),
        )


def trainer_rules(workload: "Workload") -> Iterator[Rule]:
    """What holds of the Trainer, whether FSDP or DeepSpeed shards its states."""
    job = workload.job
    yield Rule("it has no float8; set training.precision to bf16", lambda: job.training.precision != "fp8")
    yield Rule("it has no Muon; set optimizer.name to adamw", lambda: job.optimizer.name != "muon")
    yield Rule("there is no tensor parallelism", lambda tp_size: tp_size == 1)
    yield Rule("there is no pipeline", lambda pp_size: pp_size == 1)
    yield Rule("there is no expert parallelism", lambda ep_size: ep_size == 1)
