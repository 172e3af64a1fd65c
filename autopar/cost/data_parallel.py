"""What data parallelism adds to a part's time: traffic that no work hides, and copies within the device."""

import numpy as np

from autopar.cost.points import Points
from autopar.cost.states import States
from autopar.cost.traffic import hidden_share
from autopar.hardware.collectives import Array
from autopar.hardware.figures import Hardware
from autopar.plan.residency import FP32, uses_fsdp
from autopar.plan.workload import Workload


def computes_with_copies(workload: Workload, points: Points) -> np.ndarray:
    """Whether ranks compute with a copy of the weights that they store."""
    engine, size = workload.engine, workload.graph.element_bytes
    is_managed = uses_fsdp(points, size, workload.offloads) | (not engine.skips_idle_fsdp)
    return np.where(engine.shards_master_weights, is_managed, points.zero_stage == 3)


def dp_times_s(
    workload: Workload,
    hardware: Hardware,
    points: Points,
    own: States,
    forward_s: Array,
    backward_s: Array,
    recompute_s: Array,
) -> tuple[np.ndarray, np.ndarray, Array]:
    """For each micro-batch; once a step; and of the first, what goes with the weight gradients."""
    engine, is_piped = workload.engine, points.pp_size > 1
    regathers = ((points.zero_stage == 3) | (workload.offloads & (points.zero_stage == 0))) & ~is_piped
    gathers_each = regathers | ((points.zero_stage == 2) & ~is_piped & engine.gathers_each_micro_batch)
    scatters_each = ((points.zero_stage >= 2) | workload.offloads) & ~is_piped
    hidden = hidden_share(hardware, engine.dp_overlap, hardware.efficiency.dp_exposure)

    def exposed(traffic_s: Array, beside_s: Array) -> Array:
        # What overlaps still takes processors and bandwidth from the work beside it.
        return traffic_s - hidden * np.minimum(traffic_s, beside_s)

    during_backward_s = regathers * own.gather_s + scatters_each * own.scatter_s
    by_mode_s = exposed(during_backward_s, backward_s + recompute_s.transpose(2, 0, 1)).transpose(1, 2, 0)
    micro_s = exposed(gathers_each * own.gather_s, forward_s)
    # torch's pipelines reduce a stage's gradients after its last backward, with nothing beside them.
    overlaps = ~(is_piped & engine.shards_master_weights)
    idle_s = overlaps * np.maximum(backward_s - during_backward_s, 0)
    step_s = exposed(~gathers_each * own.gather_s, overlaps * forward_s)
    step_s = step_s + exposed(~scatters_each * own.scatter_s + own.replicate_s, idle_s)
    sum_s = 0.0
    if engine.shards_master_weights:
        gather_s, reduce_s, sum_s = _copies_s(workload, hardware, points, own)
        micro_s = micro_s + (1 * gathers_each + regathers) * gather_s + ~is_piped * reduce_s + sum_s
        step_s = step_s + ~gathers_each * gather_s + is_piped * reduce_s
    return micro_s[..., None] + by_mode_s, step_s, sum_s


def _copies_s(workload: Workload, hardware: Hardware, points: Points, own: States) -> tuple[Array, ...]:
    """Out of a gather's buffer, into a reduction's, and onto the earlier micro-batches' gradients."""
    size, is_managed = workload.graph.element_bytes, computes_with_copies(workload, points)
    later_share = 1 - points.dp_size * points.micro_batch_size / workload.global_batch_size
    is_summed_whole = (points.pp_size > 1) | ~is_managed
    moved = (
        is_managed * 2 * own.whole_weight_bytes,
        is_managed * (size + FP32) * own.whole_gradients,
        later_share
        * np.where(is_summed_whole, (size + 2 * FP32) * own.whole_gradients, 3 * own.gradient_bytes),
    )
    return tuple(size_bytes / hardware.achieved_bytes_per_s for size_bytes in moved)
