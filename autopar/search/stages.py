"""The best split and recomputation for one point under one schedule."""

from dataclasses import dataclass

import numpy as np

from autopar.config.choices import RECOMPUTE_MODES
from autopar.cost.parts import MODES
from autopar.cost.ranks import Pipeline, step_s, with_ends
from autopar.search.paths import Paths, paths_of
from autopar.search.recompute import Recomputation, least_recomputation, recomputation_floor_s
from autopar.search.splits import Splits, layer_units, lists_every_split, rank_rows

TOLERANCE = 1e-9  # relative; rounding differs with the order of a sum
_FEW_RIVALS = 4


@dataclass(frozen=True)
class Staging:
    step_time_s: float
    split: np.ndarray
    recomputed: np.ndarray  # [rank, kind, (full, selective)], beyond what the stack states


class StageSolver:
    def __init__(self, pipeline: Pipeline, limit_bytes: float, stack: tuple[str, ...] | None) -> None:
        """`stack` has each layer's mode; without it the solver chooses them."""
        self.pipeline, self.limit_bytes, self.stack = pipeline, limit_bytes, stack
        self.layer_units = layer_units(tuple(pipeline.parts.of_layer.tolist()), stack)
        self.plans_priced = 0
        self.is_exact = True

    def has_unlisted_splits(self, stated: Splits | None) -> bool:
        """Whether `among_all` has more to try than `among_listed`."""
        schedule = self.pipeline.schedule
        return not (
            stated or schedule.virtual_stages > 1 or lists_every_split(len(self.layer_units), schedule.stages)
        )

    def modes(self, staging: Staging) -> tuple[str, ...]:
        if self.stack:
            return self.stack
        schedule, left = self.pipeline.schedule, staging.recomputed.copy()
        rank_of_stage = schedule.rank_of_stage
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
        return *self._times_s(counts, extra_s), recomputed

    def _floors_s(self, rank: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Lower bounds on the times that `_fitted` gives."""
        if self.stack:
            return self.pipeline.times_s(counts)
        return self._times_s(counts, recomputation_floor_s(self.pipeline, rank, counts, self.limit_bytes))

    def _times_s(self, counts: np.ndarray, extra_s: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        fits = np.isfinite(extra_s)
        own_s, wait_s = self.pipeline.times_s(counts, np.where(fits, extra_s, 0))
        return np.where(fits, own_s, np.inf), wait_s

    def among_listed(self, stated: Splits | None, cutoff_s: float) -> Staging | None:
        """None unless a plan fits and is faster than `cutoff_s`."""
        rows = rank_rows(self.pipeline.schedule, self.layer_units, self.pipeline.parts.layer_kinds, stated)
        own_s, wait_s = self._floors_s(rows.rank, rows.counts)
        floors_s = step_s(own_s[rows.row_of], wait_s[rows.row_of])
        rivals = np.flatnonzero(floors_s < cutoff_s)
        if len(rivals) > _FEW_RIVALS:  # the most promising one's true time rules out most of the others
            first = rows.row_of[floors_s.argmin()]
            own_s, wait_s, _ = self._fitted(rows.rank, rows.counts, first)
            rivals = rivals[floors_s[rivals] <= step_s(own_s[first], wait_s[first]) * (1 + 2 * TOLERANCE)]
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

    def among_all(self, cutoff_s: float) -> Staging | None:
        """With one stage to a rank, a split is a path through the layers' boundaries."""
        pipeline, layers = self.pipeline, len(self.layer_units)
        schedule, kinds = pipeline.schedule, pipeline.parts.layer_kinds
        even = rank_rows(schedule, self.layer_units, kinds, None)
        least_wait_s = pipeline.times_s(even.counts[even.row_of[0]])[1].sum()
        longest = self._longest_stage(cutoff_s - least_wait_s)
        if longest * schedule.ranks < layers:
            return None
        paths = paths_of(self.layer_units, kinds, schedule.ranks, longest)
        rank = np.repeat(np.arange(schedule.ranks), len(paths.runs))
        counts = with_ends(schedule, rank, np.tile(paths.runs, (schedule.ranks, 1))[:, None])
        shape, own_limit_s = (schedule.ranks, len(paths.runs)), cutoff_s - least_wait_s
        wanted = np.flatnonzero((pipeline.times_s(counts)[0] < own_limit_s) & counts.any((1, 2, 3)))
        floors_s = np.full(len(rank), np.inf)
        floors_s[wanted] = self._floors_s(rank[wanted], counts[wanted])[0]
        if not paths.exists(floors_s.reshape(shape) < own_limit_s):
            return None
        own_s, wait_s, recomputed = (
            figure.reshape(*shape, *figure.shape[1:])
            for figure in self._fitted(rank, counts, np.flatnonzero(floors_s < own_limit_s))
        )
        return self._best_path(paths, own_s, wait_s, recomputed, cutoff_s, least_wait_s)

    def _best_path(
        self,
        paths: Paths,
        own_s: np.ndarray,
        wait_s: np.ndarray,
        recomputed: np.ndarray,
        cutoff_s: float,
        least_wait_s: float,
    ) -> Staging | None:
        """The most balanced split, then those that wait less at the price of a slower rank."""
        ranks, best = np.arange(len(own_s)), None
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
