"""Start-up checks that several trainers have in common."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from autopar.modules.families import FLOAT8_ALIGNMENT
from autopar.options import Rule

if TYPE_CHECKING:
    from autopar.plan.workload import Workload


def frozen_formats(workload: "Workload", *formats: str) -> Rule:
    stated = workload.job.training.dtypes.frozen_weights
    return Rule(
        f"it cannot store frozen weights in {stated}; "
        f"set training.dtypes.frozen_weights to {' or '.join(formats)}",
        lambda: stated in formats,
    )


def gradients_follow_master_weights() -> Rule:
    return Rule(
        "gradients are in bf16 exactly where there are no master weights; for that, set training.dtypes "
        "to {master_weights: none, gradients: bf16, optimizer_states: bf16}",
        lambda gradients, master_weights: (gradients == "bf16") == (master_weights == "none"),
    )


def tp_splits_logits() -> Rule:
    return Rule("tp always splits the logits", lambda loss_parallel, tp_size: loss_parallel | (tp_size == 1))


def tp_overlap_needs_sp() -> Rule:
    return Rule(
        "async_tp needs sequence parallelism",
        lambda async_tp, sequence_parallel: ~async_tp | sequence_parallel,
    )


def dispatcher_suits_device(workload: "Workload") -> Rule:
    hardware = workload.hardware
    if hardware.architecture not in ("hopper", "blackwell"):
        return Rule(
            "DeepEP and HybridEP need Hopper or Blackwell", lambda ep_dispatcher: ep_dispatcher == "alltoall"
        )
    spans_nodes = hardware.nodes_per_domain > 1
    return Rule(
        "an NVLink domain that spans nodes takes hybridep, not deepep",
        lambda ep_dispatcher: (ep_dispatcher != "deepep") | (not spans_nodes),
    )


def float8_alignment(workload: "Workload") -> Iterator[Rule]:
    """Require float8 matrices to stay aligned once tp cuts them, since a kernel sees only a rank's shard."""
    widths = [
        op.matmul.inner if op.matmul.splits_inner else op.matmul.outer
        for layer_type in workload.graph.layer_types
        for op in layer_type.ops
        if op.matmul and op.matmul.number_format == "fp8" and op.sharding == "split"
    ]
    if common := int(np.gcd.reduce([0, *(width for width in widths if width % FLOAT8_ALIGNMENT == 0)])):
        yield Rule(
            f"in float8, each tp rank's part of a matrix must be a multiple of {FLOAT8_ALIGNMENT} wide",
            lambda tp_size: common % (FLOAT8_ALIGNMENT * tp_size) == 0,
        )
