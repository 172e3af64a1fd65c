"""The price of each unit (a part under one recomputation mode) at each point. A plan adds them up."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autopar.cost.data_parallel import computes_with_copies, dp_times_s
from autopar.cost.offload import offloaded
from autopar.cost.ops import SHAPES_THE_WORK, OpCosts
from autopar.cost.parts import parts_of
from autopar.cost.points import Points
from autopar.cost.states import states
from autopar.cost.traffic import Traffic, contention_s, traffic
from autopar.cost.transients import own_transients
from autopar.cost.work import Work, redone_selectively
from autopar.graph.records import STREAM
from autopar.hardware.collectives import Array, Group
from autopar.hardware.figures import GIB, Hardware
from autopar.plan.residency import FP32, keeps_weights_gathered
from autopar.plan.sharding import work_ways
from autopar.plan.workload import Workload

Items = dict[str, np.ndarray]


@dataclass(frozen=True)
class UnitCosts:
    """Arrays are [points, parts, modes], or [points, parts] where the mode does not matter."""

    micro_items_s: Items  # for each micro-batch
    step_items_s: Items  # once a step
    forward_s: np.ndarray  # of the micro-batch's time, as is the next
    weight_grad_s: np.ndarray
    held_items_bytes: Items
    first_gradient_bytes: np.ndarray  # of the held gradients, those absent while activations peak
    activation_bytes: np.ndarray  # for each micro-batch in flight
    logit_bytes: np.ndarray  # [points]: the part of the head's activations that is logits
    # A rank needs the largest of each of these among its parts.
    gathered_bytes: np.ndarray
    backward_bytes: np.ndarray
    final_bytes: np.ndarray
    # [points]
    micro_batches: np.ndarray
    boundary_bytes: np.ndarray
    send_s: np.ndarray
    fixed_s: np.ndarray
    host_bytes: np.ndarray  # on each node

    @cached_property
    def micro_s(self) -> np.ndarray:
        return np.asarray(sum(self.micro_items_s.values()))

    @cached_property
    def step_s(self) -> np.ndarray:
        return np.sum(list(self.step_items_s.values()), axis=0)

    @cached_property
    def held_bytes(self) -> np.ndarray:
        return np.sum(list(self.held_items_bytes.values()), axis=0)


def unit_costs(
    workload: Workload, hardware: Hardware, points: Points, ops: OpCosts | None = None
) -> UnitCosts:
    """`hardware` is the workload's, or a calibration of it. Calls that share `ops` share its results."""
    parts, engine, size = parts_of(workload), workload.engine, workload.graph.element_bytes
    distinct, place = points.distinct(*SHAPES_THE_WORK, "cp_method")
    work = (ops or OpCosts(workload, hardware)).at(distinct)
    loss = work.pop("loss")
    links, total = traffic(workload, hardware, distinct, work), sum(work.values(), Work())
    items_s, forward_s, backward_s = _times(workload, hardware, work, total, links)
    micro_items_s = {name: item[place] for name, item in items_s.items()}
    contended_s = contention_s(workload, hardware, points)
    micro_items_s["tp"] = micro_items_s["tp"] + contended_s[..., None]
    boundary, activations = (
        figure[place] for figure in _activations(workload, hardware, distinct, total, links, loss)
    )

    own, host_bytes = offloaded(workload, hardware, states(workload, hardware, points))
    dp_micro_s, dp_step_s, summing_s = dp_times_s(
        workload, hardware, points, own, forward_s[place], backward_s[place], micro_items_s["recompute"]
    )
    micro_batches = workload.global_batch_size // (points.dp_size * points.micro_batch_size)
    stays, is_gathered = keeps_weights_gathered(points), computes_with_copies(workload, points)
    micro_items_s["launch"] = (
        micro_items_s["launch"] + 2 * hardware.efficiency.hooks_s * is_gathered[..., None]
    )
    accumulates = FP32 * own.whole_gradients * (is_gathered & (points.pp_size > 1))
    # A gradient is computed whole, then copied into the buffer that is reduced.
    transit = own.whole_gradients * (size + FP32 * (points.pp_size == 1)) * is_gathered
    transit = np.maximum(transit, own.largest_gradient * size)
    scratch = np.maximum(total.scratch_bytes[place] + transit, loss.scratch_bytes[place])
    # Backward rebuilds what recomputation dropped, one layer at a time.
    backward_bytes = scratch[..., None] + activations[..., :1] - activations
    # A tower's backward comes last, when the layers' activations are gone but its own are not.
    has_tower = bool(workload.graph.towers and workload.job.training.vision_tokens)
    is_embedding = np.arange(parts.count) == parts.embedding
    tower_bytes = has_tower * is_embedding * (total.scratch_bytes[place] + activations[..., 0])
    is_reduced_last = engine.shards_master_weights & (
        (micro_batches == 1) | (is_gathered & (points.pp_size > 1))
    )
    pipeline = Group.of(hardware, points.pp_size, points.dp_size * points.cp_size * points.tp_size)
    tied = any(parameter.tied_to and parameter.trainable for parameter in workload.graph.head.parameters)
    tied_s = tied * pipeline.send_s(own.gradient_bytes[:, parts.head, None])
    everyone = Group.of(hardware, np.full(1, hardware.devices), 1)
    footprint = hardware.footprint
    # The next part's weights are fetched while this one's are in use.
    gathered_bytes = 2 * own.whole_weight_bytes * (is_gathered & ~stays)
    final_bytes = transit
    if engine.name == "torch":
        scratches = {name: item.scratch_bytes[place] for name, item in (work | {"loss": loss}).items()}
        gathered_bytes, backward_bytes, final_bytes = own_transients(
            workload, points, own, activations, scratches, is_gathered
        )
    return UnitCosts(
        micro_items_s=micro_items_s | {"dp": dp_micro_s},
        step_items_s={"dp": dp_step_s, "optimizer": own.update_s},
        forward_s=forward_s[place] + contended_s / 2,
        weight_grad_s=total.weight_grad_s[place] + summing_s,
        held_items_bytes={
            "parameters": footprint.states * own.parameter_bytes,
            "gradients": footprint.states * (own.gradient_bytes + accumulates),
            "optimizer_states": footprint.states * own.optimizer_bytes,
            "gathered_weights": own.whole_weight_bytes * (is_gathered & stays),
        },
        first_gradient_bytes=footprint.states * own.gradient_bytes * is_reduced_last,
        activation_bytes=activations,
        logit_bytes=loss.kept_bytes[place, parts.head],
        gathered_bytes=gathered_bytes + footprint.fixed_gib * GIB,
        backward_bytes=backward_bytes * ~is_embedding[:, None],
        final_bytes=final_bytes + tower_bytes,
        micro_batches=micro_batches[:, 0],
        boundary_bytes=boundary[:, 0],
        send_s=pipeline.send_s(boundary)[:, 0],
        fixed_s=(tied_s + 2 * everyone.all_reduce_s(FP32) + hardware.efficiency.step_s)[:, 0],
        host_bytes=host_bytes,
    )


def _times(
    workload: Workload, hardware: Hardware, work: dict[str, Work], total: Work, links: dict[str, Traffic]
) -> tuple[Items, np.ndarray, np.ndarray]:
    """One micro-batch's items but for dp, and how long its forward and its backward take."""
    launch_s = hardware.efficiency.launch_s * workload.engine.launches_per_kernel
    forward_s = total.forward_s + sum(link.forward_s for link in links.values())
    backward_s = total.input_grad_s + total.weight_grad_s + sum(link.backward_s for link in links.values())
    # The host issues kernels ahead of the device, so it shows only where it is the slower.
    forward_wait_s = np.maximum(total.forward_kernels * launch_s - forward_s, 0) + hardware.efficiency.layer_s
    backward_wait_s = (
        np.maximum(total.backward_kernels * launch_s - backward_s, 0) + hardware.efficiency.layer_s
    )
    resent_s = forward_s - total.forward_s + forward_wait_s
    selective_s = np.minimum(
        total.selective_s + redone_selectively(workload) * resent_s, total.full_s + resent_s
    )
    recompute_s = _by_mode(workload, 0.0, selective_s, total.full_s + resent_s)
    items = {name: item.total_s[..., None] for name, item in work.items()}
    items["stragglers"] = (total.total_s * hardware.efficiency.straggling * np.log2(hardware.nodes))[
        ..., None
    ]
    items |= {"launch": (forward_wait_s + backward_wait_s)[..., None], "recompute": recompute_s}
    items |= {axis: (link.forward_s + link.backward_s)[..., None] for axis, link in links.items()}
    return items, forward_s + forward_wait_s, backward_s + backward_wait_s


def _activations(
    workload: Workload, hardware: Hardware, points: Points, total: Work, links: dict[str, Traffic], loss: Work
) -> tuple[np.ndarray, np.ndarray]:
    """One micro-batch's bytes between two layers, and those that each unit keeps for backward."""
    tokens = points.micro_batch_size * workload.seq_len / work_ways(points, None, STREAM)[0]
    boundary = tokens * workload.graph.hidden_size * workload.graph.element_bytes
    share, keeps = hardware.footprint.activations, redone_selectively(workload)
    gathered = sum(link.kept_bytes for link in links.values())
    kept = share * (total.kept_bytes + gathered) + loss.kept_bytes
    selective = share * (total.selective_bytes + keeps * boundary + (1 - keeps) * gathered)
    full = np.minimum(share * boundary, kept)
    return boundary, _by_mode(workload, kept, np.clip(selective, full, kept), full)


def _by_mode(workload: Workload, none: Array, selective: Array, full: Array) -> np.ndarray:
    """Only layers are recomputed."""
    parts = parts_of(workload)
    is_layer = np.arange(parts.count) < parts.layer_kinds
    return np.stack(np.broadcast_arrays(none, *(np.where(is_layer, x, none) for x in (selective, full))), -1)
