"""Engine torch: autopar's own runtime, which is built on FSDP2 and torch.distributed.pipelining."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from autopar.options import Rule
from autopar.options.checkpointed_modules import checkpoint_policies
from autopar.options.module_policies import modules_in
from autopar.options.parallelism import LOOPED, SINGLE_STAGE, V_SHAPED
from autopar.options.recompute import FULL, NONE, SELECTIVE_BY_OP
from autopar.plan.engines.async_tp import async_tp_rules
from autopar.plan.engines.base import Engine, micro_batches_of
from autopar.plan.engines.nf4 import nf4_rules
from autopar.plan.recomputing import module_rules, searched_modules
from autopar.plan.schedules import micro_batches_per_round
from autopar.plan.sharding import OVERLAPPED_EXPERT_GROUPS

if TYPE_CHECKING:
    from autopar.plan.workload import Workload

_FLAG = (False, True)


class Torch(Engine):
    name = "torch"
    supports: ClassVar = {
        "zero_stage": (0, 2, 3),
        "sequence_parallel": _FLAG,
        "loss_parallel": _FLAG,
        "cp_method": ("ulysses", "gather_kv"),
        "ep_overlap": _FLAG,
        "pp_schedule": (*SINGLE_STAGE, *LOOPED, *V_SHAPED),
        "offload": _FLAG,
        "compile": _FLAG,
        "async_tp": _FLAG,
        "loss_kernel": ("plain", "chunked"),
        "master_weights": ("fp32", "none"),
        "gradients": ("fp32", "bf16"),
        "optimizer_states": ("fp32", "bf16", "int8"),
    }
    policies = (NONE, SELECTIVE_BY_OP, FULL, *checkpoint_policies())
    replacements = None
    is_external = False

    def searched_policies(self, workload: "Workload") -> list[str]:
        whole = [policy.name for policy in self.policies if not modules_in(policy.name)]
        return whole + searched_modules(workload)

    def rules(self, workload: "Workload") -> Iterator[Rule]:
        yield from module_rules(workload)
        yield enough_micro_batches(workload)
        yield Rule(
            "FSDP2 stores gradients as it stores the weights, so they are in bf16 where there are no "
            "master weights; for that, set training.dtypes to {master_weights: none, gradients: bf16}",
            lambda gradients, master_weights: (gradients == "bf16") | (master_weights == "fp32"),
        )
        yield from async_tp_rules(workload)
        if (name := workload.job.optimizer.name) != "adamw":
            reason = f"only adamw runs in narrow formats, and optimizer.name is {name}"
            yield Rule(reason, lambda optimizer_states: optimizer_states == "fp32")
            yield Rule(reason, lambda master_weights: master_weights == "fp32")
        frozen = workload.job.training.dtypes.frozen_weights
        yield Rule(
            "int4 means a base that GPTQ has quantized, which it cannot load; "
            "set training.dtypes.frozen_weights to nf4, which quantizes a plain base",
            lambda: frozen != "int4",
        )
        if frozen == "nf4":
            yield from nf4_rules(workload)
        yield from _ep_overlap_rules(workload)


def _ep_overlap_rules(workload: "Workload") -> Iterator[Rule]:
    groups = OVERLAPPED_EXPERT_GROUPS
    experts = math.gcd(*(block.experts for block in workload.graph.blocks if block.kind == "moe"))
    yield Rule(
        f"ep_overlap runs a rank's experts in {groups} groups, "
        f"so {groups} x ep must divide the {experts} experts",
        lambda ep_overlap, ep_size: ~ep_overlap | (experts % (groups * ep_size) == 0),
    )
    yield Rule(
        "ep_overlap needs a schedule that does not defer weight gradients, such as 1f1b or interleaved_1f1b",
        lambda ep_overlap, pp_schedule: (
            ~ep_overlap | np.isin(pp_schedule, (*SINGLE_STAGE, "interleaved_1f1b"))
        ),
    )


def enough_micro_batches(workload: "Workload") -> Rule:
    """Require as many micro-batches as the schedules of torch.distributed.pipelining assert."""

    def test(
        pp_schedule: Any, pp_size: Any, micro_batch_size: Any, dp_size: Any, pp_micro_batches: Any
    ) -> Any:
        m = np.where(
            pp_micro_batches > 0, pp_micro_batches, micro_batches_of(workload, dp_size, micro_batch_size)
        )
        in_rounds = micro_batches_per_round(pp_size, m) * np.maximum(m // pp_size, 1) == m
        least = pp_size * ((pp_schedule == "1f1b") + 2 * (pp_schedule == "dualpipev"))
        return (pp_size == 1) | ((m >= least) & (~np.isin(pp_schedule, LOOPED) | in_rounds))

    return Rule(
        f"with m = {workload.global_batch_size} / (dp x micro_batch_size) micro-batches, 1f1b needs m >= pp, "
        "dualpipev m >= 2 x pp, and the interleaved schedules m divisible by m // pp",
        test,
    )
