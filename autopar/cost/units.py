"""The price of each unit (a part under one recomputation mode) at each point. A plan adds them up."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from autopar.cost.elementwise import Elementwise, SavedTensors
from autopar.cost.mixing import Attentions, Scans
from autopar.cost.parts import MODES, parts_of
from autopar.cost.points import Points
from autopar.cost.products import Products
from autopar.cost.states import FP32, States, states
from autopar.cost.traffic import Traffic, traffic
from autopar.cost.work import Work, redone_selectively
from autopar.graph.records import LOGITS, STREAM
from autopar.hardware.catalog import Hardware
from autopar.hardware.collectives import Array, Group
from autopar.plan.sharding import work_ways
from autopar.plan.workload import Workload

_SHAPES_THE_WORK = ("micro_batch_size", "tp_size", "cp_size", "ep_size", "sequence_parallel", "loss_parallel")
LOSS_CHUNK_LOGITS = 1 << 24  # autopar's own loss upcasts this many at a time
COMPILED_LOSS_PASSES = 4
Items = dict[str, np.ndarray]


@dataclass(frozen=True)
class UnitCosts:
    """Arrays are [points, parts, modes], or [points, parts] where the mode does not matter."""

    micro_items_s: Items  # for each micro-batch
    step_items_s: Items  # once a step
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

    @cached_property
    def micro_s(self) -> np.ndarray:
        return np.sum(np.broadcast_arrays(*self.micro_items_s.values()), axis=0)

    @cached_property
    def step_s(self) -> np.ndarray:
        return np.sum(list(self.step_items_s.values()), axis=0)

    @cached_property
    def held_bytes(self) -> np.ndarray:
        return np.sum(list(self.held_items_bytes.values()), axis=0)


@lru_cache(maxsize=64)
def _tables(workload: Workload) -> tuple[Products, Attentions, Scans, Elementwise, SavedTensors]:
    return (
        Products(workload),
        Attentions(workload),
        Scans(workload),
        Elementwise(workload),
        SavedTensors(workload),
    )


def unit_costs(workload: Workload, hardware: Hardware, points: Points) -> UnitCosts:
    """`hardware` is the workload's, or a calibration of it."""
    parts, engine, graph = parts_of(workload), workload.engine, workload.graph
    is_layer = np.arange(parts.count) < parts.layer_kinds
    is_head = np.arange(parts.count) == parts.head
    work, links, loss = _work(workload, hardware, points)
    total = sum(work.values(), Work())
    micro_batches = workload.global_batch_size // (points.dp_size * points.micro_batch_size)

    def by_mode(none: Array, selective: Array, full: Array) -> np.ndarray:
        """Only layers are recomputed."""
        return np.stack(
            np.broadcast_arrays(none, *(np.where(is_layer, x, none) for x in (selective, full))), -1
        )

    launch_s = hardware.efficiency.launch_s
    forward_s = total.forward_s + sum(link.forward_s for link in links.values())
    backward_s = total.input_grad_s + total.weight_grad_s + sum(link.backward_s for link in links.values())
    # The host issues kernels ahead of the device, so it shows only where it is the slower.
    forward_wait_s = np.maximum(total.forward_kernels * launch_s - forward_s, 0)
    backward_wait_s = np.maximum(total.backward_kernels * launch_s - backward_s, 0)
    resent_s = forward_s - total.forward_s + forward_wait_s
    selective_s = np.minimum(
        total.selective_s + redone_selectively(workload) * resent_s, total.full_s + resent_s
    )
    recompute_s = by_mode(0.0, selective_s, total.full_s + resent_s)
    forward_s, backward_s = forward_s + forward_wait_s, backward_s + backward_wait_s

    own = states(workload, hardware, points)
    dp_micro_s, dp_step_s = _dp_exposed(workload, points, own, forward_s, backward_s, recompute_s)
    micro_items = {name: item.total_s[..., None] for name, item in work.items()}
    micro_items |= {"launch": (forward_wait_s + backward_wait_s)[..., None], "recompute": recompute_s}
    micro_items |= {axis: (link.forward_s + link.backward_s)[..., None] for axis, link in links.items()}

    stream_ways, _ = work_ways(points, None, STREAM)
    boundary = (
        points.micro_batch_size * workload.seq_len / stream_ways * graph.hidden_size * graph.element_bytes
    )
    kept = total.kept_bytes + sum(link.kept_bytes for link in links.values()) + is_head * loss.kept_bytes
    keeps = redone_selectively(workload)
    selective = total.selective_bytes + keeps * boundary + (1 - keeps) * links["cp"].kept_bytes
    full = np.minimum(boundary, kept)
    activations = by_mode(kept, np.clip(selective, full, kept), full)

    stays, is_gathered = _weights_stay(workload, points), _is_gathered(workload, points)
    accumulates = FP32 * own.whole_gradients * (is_gathered & (points.pp_size > 1))
    # A gradient is computed whole, then copied into the buffer that is reduced.
    transit = own.whole_gradients * (graph.element_bytes + FP32 * (points.pp_size == 1)) * is_gathered
    transit = np.maximum(transit, own.largest_gradient * graph.element_bytes)
    scratch = np.maximum(total.scratch_bytes + transit, is_head * loss.scratch_bytes)
    is_reduced_last = engine.shards_master_weights & ((micro_batches == 1) | (points.pp_size > 1))
    pipeline = Group.of(hardware, points.pp_size, points.dp_size * points.cp_size * points.tp_size)
    tied = any(parameter.tied_to and parameter.trainable for parameter in graph.head.parameters)
    tied_s = tied * 2 * pipeline.send_s(own.gradient_bytes[:, parts.head, None])
    everyone = Group.of(hardware, np.full(1, hardware.devices), 1)
    return UnitCosts(
        micro_items_s=micro_items | {"dp": dp_micro_s},
        step_items_s={"dp": dp_step_s, "optimizer": own.update_s},
        weight_grad_s=total.weight_grad_s,
        held_items_bytes={
            "parameters": own.parameter_bytes,
            "gradients": own.gradient_bytes + accumulates,
            "optimizer_states": own.optimizer_bytes,
            "gathered_weights": own.whole_weight_bytes * (is_gathered & stays),
        },
        first_gradient_bytes=own.gradient_bytes * is_reduced_last,
        activation_bytes=activations,
        logit_bytes=loss.kept_bytes[:, 0],
        # The next part's weights are fetched while this one's are in use.
        gathered_bytes=2 * own.whole_weight_bytes * (is_gathered & ~stays),
        backward_bytes=(scratch[..., None] + kept[..., None] - activations) * (is_layer | is_head)[:, None],
        final_bytes=transit,
        micro_batches=micro_batches[:, 0],
        boundary_bytes=boundary[:, 0],
        send_s=pipeline.send_s(boundary)[:, 0],
        fixed_s=(tied_s + 2 * everyone.all_reduce_s(FP32))[:, 0],
    )


def _work(
    workload: Workload, hardware: Hardware, points: Points
) -> tuple[dict[str, Work], dict[str, Traffic], Work]:
    distinct, place = points.distinct(*_SHAPES_THE_WORK, "cp_method")
    products, attentions, scans, elementwise, saved = (
        table.price(distinct, hardware) for table in _tables(workload)
    )
    loss = _loss(workload, hardware, distinct)
    parts = parts_of(workload)
    is_head = np.arange(parts.count) == parts.head
    timed_loss = Work(forward_s=loss.forward_s * is_head, input_grad_s=loss.input_grad_s * is_head)
    work = {
        "matmul": products,
        "attention": attentions + scans,
        "elementwise": elementwise + saved + timed_loss,
    }
    links = traffic(workload, hardware, distinct, work)
    return (
        {name: item.take(place) for name, item in work.items()},
        {axis: Traffic(*(figure[place] for figure in vars(link).values())) for axis, link in links.items()},
        Work(kept_bytes=loss.kept_bytes[place], scratch_bytes=loss.scratch_bytes[place]),
    )


def _loss(workload: Workload, hardware: Hardware, points: Points) -> Work:
    graph, engine = workload.graph, workload.engine
    tokens, width = work_ways(points, None, LOGITS)
    logits = points.micro_batch_size * workload.seq_len / tokens * graph.vocab_size / width
    heads = 1 + graph.mtp_layers * engine.builds_mtp
    is_compiled = workload.job.training.compile and engine.loss_scratch_bytes > 0
    passes = COMPILED_LOSS_PASSES if is_compiled else engine.loss_passes
    kept, scratch = (0, 0) if is_compiled else (engine.loss_kept_bytes, engine.loss_scratch_bytes)
    each_way_s = heads * logits * graph.element_bytes * passes / 2 / hardware.achieved_bytes_per_s
    return Work(
        forward_s=each_way_s,
        input_grad_s=each_way_s,
        kept_bytes=heads * logits * (graph.element_bytes + kept),
        scratch_bytes=logits * (graph.element_bytes + scratch) + FP32 * np.minimum(logits, LOSS_CHUNK_LOGITS),
    )


def _is_gathered(workload: Workload, points: Points) -> np.ndarray:
    """Whether ranks compute with a copy of the weights that they store."""
    return workload.engine.shards_master_weights | (points.zero_stage == 3)


def _weights_stay(workload: Workload, points: Points) -> np.ndarray:
    return (points.pp_size > 1) | (points.zero_stage == 2)


def _dp_exposed(
    workload: Workload, points: Points, own: States, forward_s: Array, backward_s: Array, recompute_s: Array
) -> tuple[np.ndarray, np.ndarray]:
    """The dp traffic that no work hides: for each micro-batch, and once a step."""
    engine, is_piped = workload.engine, points.pp_size > 1
    regathers = (points.zero_stage == 3) & ~is_piped
    gathers_each = regathers | ((points.zero_stage == 2) & ~is_piped & engine.gathers_each_micro_batch)
    scatters_each = (points.zero_stage >= 2) & ~is_piped

    def exposed(traffic_s: Array, beside_s: Array) -> Array:
        # What overlaps still takes processors and bandwidth from the work beside it.
        return traffic_s - engine.dp_overlap * np.minimum(traffic_s, beside_s)

    during_backward_s = regathers * own.gather_s + scatters_each * own.scatter_s
    micro_s = exposed(gathers_each * own.gather_s, forward_s)[..., None] + exposed(
        during_backward_s[..., None] + np.zeros(MODES), backward_s[..., None] + recompute_s
    )
    # torch's pipelines reduce a stage's gradients after its last backward, with nothing beside them.
    overlaps = ~(is_piped & engine.shards_master_weights)
    idle_s = overlaps * np.maximum(backward_s - during_backward_s, 0)
    step_s = exposed(~gathers_each * own.gather_s, overlaps * forward_s)
    return micro_s, step_s + exposed(~scatters_each * own.scatter_s + own.replicate_s, idle_s)
