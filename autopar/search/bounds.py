"""Lower bounds on the step time and memory of every plan at a point under a schedule.

They add up all ranks, as if any rank could lend its memory to another and recompute part of a layer.
"""

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from autopar.cost.parts import Parts
from autopar.cost.ranks import rank_times_s
from autopar.cost.units import UnitCosts
from autopar.hardware.collectives import Array
from autopar.plan.engines import Engine
from autopar.plan.schedules import Schedule
from autopar.search.occupancy import Occupancy, group_sizes

_ROUNDING_BYTES = 16


@dataclass(frozen=True)
class Bounds:
    time_s: np.ndarray  # infinite where nothing can fit
    tensor_bytes: np.ndarray


def commonest_kind(parts: Parts) -> int:
    return int(parts.totals[: parts.layer_kinds].argmax())


@dataclass(frozen=True)
class Relaxation:
    """Of some `rows` of `units`, under rival `schedules` of one size. Arrays are [rows, schedules]."""

    units: UnitCosts
    rows: np.ndarray
    schedules: Schedule
    occupancy: Occupancy
    parts: Parts
    engine: Engine
    limit_bytes: float

    @cached_property
    def _kind(self) -> int:
        return commonest_kind(self.parts)

    @cached_property
    def _most(self) -> float:
        """Layers of the commonest kind that some rank must hold."""
        return float(np.ceil(self.parts.totals[self._kind] / self.schedules.ranks))

    def bounds(self, lightest: int, heaviest: int, may_defer: bool) -> Bounds:
        """For layers whose recomputation lies between these modes."""
        units, rows, ranks, held = self.units, self.rows, self.schedules.ranks, self.occupancy
        sizes = units.activation_bytes[rows, self._kind]
        alive = held.alive @ group_sizes(int(self.parts.totals[self._kind]))
        others = self._other_bytes(lightest, heaviest)
        within_cap = np.maximum(others + alive * sizes[:, heaviest, None], self._at_end_bytes) / ranks
        layer_bytes = units.held_bytes[rows, self._kind, None]
        over_cap = np.where(
            np.isfinite(held.cap), layer_bytes * np.nan_to_num(held.cap + 1, posinf=0), np.inf
        )
        over_cap = np.maximum(over_cap, self._at_end_bytes / ranks)
        within_cap = np.maximum(within_cap, layer_bytes * self._most)
        limit_bytes = self.limit_bytes + _ROUNDING_BYTES
        excess = np.where(
            within_cap <= limit_bytes, others + alive * sizes[:, lightest, None] - ranks * limit_bytes, 0
        )
        even_s, crowded_s = self._times_s(
            lightest, may_defer, self._recompute_s(excess, lightest, heaviest) / ranks
        )
        time_s = np.minimum(
            np.where(within_cap <= limit_bytes, even_s, np.inf),
            np.where(over_cap <= limit_bytes, crowded_s, np.inf),
        )
        return Bounds(time_s, np.minimum(within_cap, over_cap))

    @cached_property
    def _lasting_bytes(self) -> np.ndarray:
        units, rows = self.units, self.rows
        each = units.micro_batches[rows, None] if self.engine.keeps_pipeline_buffers else 1
        buffers = 2 * (self.schedules.stages - 1) * each * units.boundary_bytes[rows, None]
        gathered = units.gathered_bytes[rows]
        gathered = np.maximum(
            gathered.max(1, keepdims=True), self.occupancy.holders * gathered[:, self._kind, None]
        )
        return units.held_bytes[rows] @ self.parts.totals[:, None] + buffers + gathered

    @cached_property
    def _at_end_bytes(self) -> np.ndarray:
        units, rows = self.units, self.rows
        return units.held_bytes[rows] @ self.parts.totals[:, None] + units.final_bytes[rows].max(
            1, keepdims=True
        )

    def _other_bytes(self, lightest: int, heaviest: int) -> np.ndarray:
        """On all ranks when backward starts, but for the commonest kind's activations."""
        units, rows, parts, held = self.units, self.rows, self.parts, self.occupancy
        scratch, sizes = units.backward_bytes[rows, :, lightest], units.activation_bytes[rows, :, heaviest]
        scratch = np.maximum(scratch.max(1, keepdims=True), held.holders * scratch[:, self._kind, None])
        rarer = np.where(np.arange(parts.count) == self._kind, 0, parts.totals)[: parts.layer_kinds]
        kept = (sizes[:, : parts.layer_kinds] @ rarer[:, None]) * self.schedules.fewest_in_flight(
            units.micro_batches[rows, None]
        )
        kept = kept + held.first * sizes[:, parts.embedding, None] + held.last * sizes[:, parts.head, None]
        if self.schedules.ranks > 1:
            kept = kept + held.total * self.engine.boundaries_in_flight * units.boundary_bytes[rows, None]
        return self._lasting_bytes + scratch + kept - units.first_gradient_bytes[rows] @ parts.totals[:, None]

    def _recompute_s(self, excess_bytes: np.ndarray, lightest: int, heaviest: int) -> np.ndarray:
        """Saving the excess by the cheapest bytes first, for one micro-batch on all ranks."""
        extra_s, (row, option) = np.zeros(excess_bytes.shape), np.nonzero(excess_bytes > 0)
        if lightest == heaviest or not len(row):
            return extra_s
        modes = self.rows[row, None], self._kind, [lightest, lightest + 1, heaviest]
        sizes, times_s = self.units.activation_bytes[modes], self.units.micro_s[modes]
        saves, costs_s = -np.diff(sizes), np.diff(times_s)
        # Where going on to the heaviest mode is the better buy, the two steps are one.
        is_one = (costs_s[:, 0] * saves[:, 1] > costs_s[:, 1] * saves[:, 0])[:, None]
        saves, costs_s = (np.where(is_one, step.sum(1, keepdims=True) / 2, step) for step in (saves, costs_s))
        each = self.occupancy.alive[row, option][:, None] * saves[..., None]
        s_per_byte = (costs_s[..., None] / np.maximum(each, 1)).reshape(len(row), -1)
        order = np.arange(len(row))[:, None], s_per_byte.argsort(1)
        offered = (each * group_sizes(int(self.parts.totals[self._kind]))).reshape(len(row), -1)[order]
        taken = np.clip(excess_bytes[row, option, None] - offered.cumsum(1) + offered, 0, offered)
        extra_s[row, option] = (taken * s_per_byte[order]).sum(1)
        return extra_s

    def _times_s(self, mode: int, may_defer: bool, recompute_s: Array) -> tuple[np.ndarray, np.ndarray]:
        """Of the splits within the occupancy's cap, and of those past it."""
        units, rows, parts, schedules = self.units, self.rows, self.parts, self.schedules
        ranks, m = schedules.ranks, units.micro_batches[rows, None]
        figures = units.micro_s[rows, :, mode], units.weight_grad_s[rows], units.step_s[rows]
        shares, fixed_s, send_s = (
            schedules.fill_shares(m, may_defer),
            units.fixed_s[rows, None],
            units.send_s[rows, None],
        )

        def times_s(counts: np.ndarray, extra_s: Array = 0.0) -> tuple[Array, Array]:
            micro_s, weight_s, once_s = (figure @ counts[:, None] for figure in figures)
            return rank_times_s(
                schedules, shares, self.engine, m, micro_s + extra_s, weight_s, once_s + fixed_s, send_s
            )

        main, head = np.eye(parts.count)[[self._kind, parts.head]]
        none_s = times_s(0 * main)[0]
        layer_s, most = times_s(main)[0] - none_s, self._most
        # Layers are whole: the head's rank takes what the others leave, unless one takes a layer more.
        left = max(parts.totals[self._kind] - most * (ranks - 1), 0)
        whole_s = np.clip(
            times_s(head + main * left)[0], none_s + most * layer_s, none_s + (most + 1) * layer_s
        )
        if parts.layer_kinds > 1:  # some rank takes this many layers, if only of the quickest kind
            quickest_s = reduce(
                np.minimum, (times_s(one)[0] for one in np.eye(parts.count)[: parts.layer_kinds])
            )
            whole_s = np.maximum(whole_s, none_s + -(-len(parts.of_layer) // ranks) * (quickest_s - none_s))
        (own_s, wait_s), (plain_s, plain_wait_s) = (
            times_s(parts.totals / ranks, extra) for extra in (recompute_s, 0.0)
        )
        spared_s = schedules.spared_waits(m, may_defer) * np.maximum(plain_wait_s, 0)  # on one rank
        even_s = np.maximum(own_s - spared_s / ranks, whole_s - spared_s)
        crowded_s = np.maximum(plain_s, none_s + (self.occupancy.cap + 1) * layer_s) - spared_s
        return even_s + ranks * wait_s, crowded_s + ranks * plain_wait_s
