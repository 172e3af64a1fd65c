"""The best split and recomputation for one point under one schedule."""

from dataclasses import dataclass

import numpy as np

from autopar.config.choices import RECOMPUTE_MODES
from autopar.cost.parts import MODES
from autopar.cost.ranks import Pipeline, step_s, with_ends
from autopar.search.recompute import Recomputation, least_recomputation
from autopar.search.splits import Splits, lists_every_split, rank_rows, runs_of

TOLERANCE = 1e-9  # relative; rounding differs with the order of a sum


@dataclass(frozen=True)
class Staging:
    step_time_s: float
    split: np.ndarray
    recomputed: np.ndarray  # [rank, kind, (full, selective)], beyond what the stack states


class StageSolver:
    def __init__(self, pipeline: Pipeline, limit_bytes: float, stack: tuple[str, ...] | None) -> None:
        """`stack` has each layer's mode; without it the solver chooses them."""
        self.pipeline, self.limit_bytes, self.stack = pipeline, limit_bytes, stack
        parts = pipeline.parts
        self.layer_units = tuple((parts.units(stack) if stack else parts.of_layer * MODES).tolist())
        self.plans_priced = 0
        self.is_exact = True

    def solve(self, stated: Splits | None, cutoff_s: float) -> Staging | None:
        """None unless a plan fits and is faster than `cutoff_s`."""
        schedule = self.pipeline.schedule
        best = self._among_listed(stated, cutoff_s)
        if stated or schedule.virtual_stages > 1 or lists_every_split(len(self.layer_units), schedule.stages):
            return best
        return self._among_all(best.step_time_s * (1 - TOLERANCE) if best else cutoff_s) or best

    def modes(self, staging: Staging) -> tuple[str, ...]:
        if self.stack:
            return self.stack
        schedule, left = self.pipeline.schedule, staging.recomputed.copy()
        rank_of_stage = np.argsort(schedule.stages_by_rank.ravel()) // schedule.virtual_stages
        modes = []
        for rank, kind in zip(
            np.repeat(rank_of_stage, staging.split), self.pipeline.parts.of_layer, strict=True
        ):
            slot = next((slot for slot in (0, 1) if left[rank, kind, slot]), 2)
            left[rank, kind, slot : slot + 1] -= 1
            modes.append(RECOMPUTE_MODES[2 - slot])
        return tuple(modes)

    def _fitted(self, rank: np.ndarray, counts: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each wanted row's two times once it fits (else its own is infinite), and what it recomputes."""
        pipeline = self.pipeline
        extra_s, recomputed = (
            np.full(len(rank), np.inf),
            np.zeros((len(rank), pipeline.parts.layer_kinds, 2), int),
        )
        if self.stack:
            fits = pipeline.tensor_bytes(rank[wanted], counts[wanted]) <= self.limit_bytes
            found = Recomputation(np.where(fits, 0.0, np.inf), recomputed[wanted])
        else:
            found = least_recomputation(pipeline, rank[wanted], counts[wanted], self.limit_bytes)
        self.is_exact &= found.is_exact
        extra_s[wanted], recomputed[wanted] = found.extra_s, found.counts
        fits = np.isfinite(extra_s)
        own_s, wait_s = pipeline.times_s(counts, np.where(fits, extra_s, 0))
        return np.where(fits, own_s, np.inf), wait_s, recomputed

    def _among_listed(self, stated: Splits | None, cutoff_s: float) -> Staging | None:
        rows = rank_rows(self.pipeline.schedule, self.layer_units, self.pipeline.parts.layer_kinds, stated)
        own_s, wait_s = self.pipeline.times_s(rows.counts)
        rivals = np.flatnonzero(step_s(own_s[rows.row_of], wait_s[rows.row_of]) < cutoff_s)
        if not len(rivals):
            return None
        self.plans_priced += len(rivals)
        row_of = rows.row_of[rivals]
        own_s, wait_s, recomputed = self._fitted(rows.rank, rows.counts, np.unique(row_of))
        times_s = step_s(own_s[row_of], wait_s[row_of])
        best = int(np.argmax(times_s <= times_s.min() * (1 + TOLERANCE)))
        if times_s[best] >= cutoff_s:
            return None
        return Staging(float(times_s[best]), rows.splits[rivals[best]], recomputed[row_of[best]])

    def _among_all(self, cutoff_s: float) -> Staging | None:
        """With one stage to a rank, a split is a path through the layers' boundaries."""
        pipeline, layers = self.pipeline, len(self.layer_units)
        schedule, kinds = pipeline.schedule, pipeline.parts.layer_kinds
        even = rank_rows(schedule, self.layer_units, kinds, None)
        least_wait_s = pipeline.times_s(even.counts[even.row_of[0]])[1].sum()
        longest = self._longest_stage(cutoff_s - least_wait_s)
        if longest * schedule.ranks < layers:
            return None
        runs = runs_of(self.layer_units, kinds, 1 << longest.bit_length())
        shortest = max(layers - longest * (schedule.ranks - 1), 0)
        ending_at = runs.ending_at[:, shortest : longest + 1]
        used = np.unique(ending_at)
        ending_at, used = np.searchsorted(used, ending_at), used[used < len(runs.layers)]
        rank = np.repeat(np.arange(schedule.ranks), len(used))
        counts = with_ends(schedule, rank, np.tile(runs.layers[used], (schedule.ranks, 1))[:, None])
        wanted = (pipeline.times_s(counts)[0] + least_wait_s < cutoff_s) & counts.any((1, 2, 3))
        own_s, wait_s, recomputed = (
            figure.reshape(schedule.ranks, len(used), *figure.shape[1:])
            for figure in self._fitted(rank, counts, np.flatnonzero(wanted))
        )
        own_s, wait_s = (np.column_stack([x, np.full(schedule.ranks, np.inf)]) for x in (own_s, wait_s))
        paths, ranks, best = _Paths(ending_at, shortest), np.arange(schedule.ranks), None
        # The most balanced split, then those that wait less at the price of a slower rank.
        floor_s = paths.cheapest(own_s, np.maximum)[0]
        ceiling_s, is_first = floor_s, True
        while floor_s <= ceiling_s < cutoff_s - least_wait_s:
            total_wait_s, split, chosen = paths.cheapest(np.where(own_s <= ceiling_s, wait_s, np.inf), np.add)
            slowest_s = own_s[ranks, chosen].max()
            self.plans_priced += 1
            if slowest_s + total_wait_s < cutoff_s:
                best = Staging(float(slowest_s + total_wait_s), split, recomputed[ranks, chosen])
                cutoff_s = best.step_time_s * (1 - TOLERANCE)
            ceiling_s = cutoff_s - least_wait_s if is_first else min(slowest_s, cutoff_s - total_wait_s)
            ceiling_s, is_first = ceiling_s * (1 - TOLERANCE), False
        return best

    def _longest_stage(self, own_limit_s: float) -> int:
        """No rank with more layers is fast enough, or fits."""
        pipeline = self.pipeline
        present = sorted(set(self.layer_units))
        alone = np.eye(pipeline.parts.count * MODES)[present].reshape(len(present), 1, -1, MODES)
        base_s = pipeline.times_s(0 * alone)[0][0]
        layer_s = (pipeline.times_s(alone)[0] - base_s).min()
        units, kinds = pipeline.units, pipeline.parts.layer_kinds
        layer_bytes = units.held_bytes[pipeline.point, :kinds].min()
        return int(
            min((own_limit_s - base_s) / layer_s, self.limit_bytes / layer_bytes, len(self.layer_units))
        )


class _Paths:
    def __init__(self, ending_at: np.ndarray, shortest: int) -> None:
        self.ending_at = ending_at
        self.lengths = shortest + np.arange(ending_at.shape[1])
        self.starts = np.maximum(np.arange(len(ending_at))[:, None] - self.lengths, 0)

    def cheapest(self, costs: np.ndarray, combine: np.ufunc) -> tuple[float, np.ndarray, np.ndarray]:
        """`costs` is [rank, run]. Gives the total, and each rank's length and run."""
        reached = np.full(len(self.ending_at), np.inf)
        reached[0] = 0
        tables = []
        for rank_costs in costs:
            tables.append(combine(reached[self.starts], rank_costs[self.ending_at]))
            reached = tables[-1].min(1)
        boundary, steps = len(reached) - 1, []
        for table in reversed(tables):
            choice = table[boundary].argmin()
            steps.append((self.lengths[choice], self.ending_at[boundary, choice]))
            boundary = self.starts[boundary, choice]
        lengths, runs = np.array(steps[::-1]).T
        return float(reached[-1]), lengths, runs
