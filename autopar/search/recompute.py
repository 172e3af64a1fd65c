"""The least recomputation that makes each rank fit: a small knapsack, solved for many ranks at once.

A micro-batch stays in a rank's earlier stages longer than in its later ones, so the earliest layers
of a kind always save the most. That leaves two counts for each kind: full, then selective.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autopar.cost.ranks import Pipeline
from autopar.search.ladder import FULL, SELECTIVE, Ladder, fractional_s, steps_of

# Counts of partial choices
_THIN_ABOVE = 200
_MOST_KEPT = 200_000
_PRUNE_ABOVE = 2_000


@dataclass(frozen=True)
class Recomputation:
    extra_s: np.ndarray  # [row], for each micro-batch; infinite where nothing fits
    counts: np.ndarray  # [row, kind, (full, selective)]
    is_exact: bool = True


@dataclass(frozen=True)
class _Partial:
    """Choices for the kinds so far."""

    problem: np.ndarray
    extra_s: np.ndarray
    excess_bytes: np.ndarray  # [choice, moment]
    counts: np.ndarray

    def take(self, rows: np.ndarray) -> "_Partial":
        return _Partial(*(column[rows] for column in vars(self).values()))


def _trade(pipeline: Pipeline) -> tuple[np.ndarray, np.ndarray]:
    """[kind, mode]: the bytes that one layer saves, and the seconds that it costs."""
    units, kinds = pipeline.units, pipeline.parts.layer_kinds
    sizes, times = units.activation_bytes[pipeline.point, :kinds], units.micro_s[pipeline.point, :kinds]
    return sizes[:, :1] - sizes, times - times[:, :1]


def recomputation_floor_s(
    pipeline: Pipeline, rank: np.ndarray, counts: np.ndarray, limit_bytes: float
) -> np.ndarray:
    """A quick lower bound on the `extra_s` of `least_recomputation`."""
    parts, kinds = counts.sum((1, 3)), pipeline.parts.layer_kinds
    room = limit_bytes - pipeline.lasting_bytes(parts)
    by_moment = pipeline.activation_bytes(rank, counts)
    as_is, once_recomputing = (
        by_moment.max(1) + pipeline.beside_activations_bytes(parts, mode) - room for mode in (0, SELECTIVE)
    )
    steps = steps_of(*_trade(pipeline), dict.fromkeys(range(kinds), FULL))
    alive = pipeline.in_flight[rank, by_moment.argmax(1)]
    floor_s = fractional_s(steps, counts[:, :, :kinds, 0], alive, (as_is > 0) * once_recomputing)
    return np.where(pipeline.final_bytes(parts) <= room, floor_s, np.inf)


def least_recomputation(
    pipeline: Pipeline, rank: np.ndarray, counts: np.ndarray, limit_bytes: float
) -> Recomputation:
    """`counts` are of ranks that recompute nothing."""
    parts, kinds = counts.sum((1, 3)), pipeline.parts.layer_kinds
    room = limit_bytes - pipeline.lasting_bytes(parts)
    excess = pipeline.activation_bytes(rank, counts) - room[:, None]
    can_end = pipeline.final_bytes(parts) <= room
    fits = can_end & (excess.max(1) + pipeline.beside_activations_bytes(parts, 0) <= 0)
    result = Recomputation(np.where(fits, 0.0, np.inf), np.zeros((len(rank), kinds, 2), int))
    sizes = pipeline.units.activation_bytes[pipeline.point]
    # The scratch space depends on the heaviest mode, so each gives a problem of its own.
    rows, modes, excesses = [], [], []
    for mode in (SELECTIVE, FULL):
        beside = pipeline.beside_activations_bytes(parts, mode)[:, None]
        saved = pipeline.in_flight[rank] @ (counts[..., 0] @ (sizes[:, 0] - sizes[:, mode]))[..., None]
        chosen = np.flatnonzero(can_end & ~fits & ((excess + beside - saved[..., 0]).max(1) <= 0))
        rows.append(chosen)
        modes.append(np.full(len(chosen), mode))
        excesses.append((excess + beside)[chosen])
    row = np.concatenate(rows)
    if not len(row):
        return result
    layers, allows_full = counts[row, :, :kinds, 0], np.concatenate(modes) == FULL
    knapsack = _Knapsack(pipeline, rank[row], layers, allows_full, np.concatenate(excesses))
    found = knapsack.solve()
    order = np.lexsort((found.extra_s, row[found.problem]))
    owners, first = np.unique(row[found.problem][order], return_index=True)
    result.extra_s[owners], result.counts[owners] = found.extra_s[order[first]], found.counts[order[first]]
    return Recomputation(result.extra_s, result.counts, knapsack.is_exact)


class _Knapsack:
    def __init__(
        self,
        pipeline: Pipeline,
        rank: np.ndarray,
        layers: np.ndarray,
        allows_full: np.ndarray,
        excess_bytes: np.ndarray,
    ) -> None:
        """`layers` is [problem, i, kind]."""
        self.saves, self.costs_s = _trade(pipeline)
        self.totals, self.allows_full = layers.sum(1).astype(int), allows_full
        self.excess_bytes, self.is_exact = excess_bytes, True
        # alive[kind][problem, n, moment]: copies in flight of the kind's first n layers
        self.alive = []
        for kind in range(layers.shape[2]):
            held = layers[:, None, :, kind]
            first = np.arange(self.totals[:, kind].max() + 1)[:, None]
            taken = np.clip(first - (held.cumsum(2) - held), 0, held)
            self.alive.append(taken @ pipeline.in_flight[rank].transpose(0, 2, 1))

    def solve(self) -> _Partial:
        problems, kinds = self.totals.shape
        choices = _Partial(
            np.arange(problems), np.zeros(problems), self.excess_bytes, np.zeros((problems, kinds, 2), int)
        )
        *earlier, last = np.argsort(self.totals.max(0), kind="stable").tolist()
        for place, kind in enumerate(earlier, 1):
            later = dict.fromkeys([*earlier[place:], last], FULL)
            choices = self._pruned(self._with_full(choices, kind), later | {kind: SELECTIVE})
            left = self.totals[choices.problem, kind] - choices.counts[:, kind, 0]
            choices = self._selective(*_branch(choices, left * (self.saves[kind, SELECTIVE] > 0)), kind)
            choices = self._thinned(self._pruned(choices, later))
        choices = self._pruned(self._with_full(choices, last), {last: SELECTIVE})
        choices = self._selective(choices, self._fewest_selective(choices, last), last)
        return choices.take(choices.excess_bytes.max(1) <= 0)

    @cached_property
    def _ladder(self) -> Ladder:
        return Ladder(self.saves, self.costs_s, self.alive)

    @cached_property
    def _ceiling_s(self) -> np.ndarray:
        selective_s, full_s = (
            self._ladder.greedy_s(self.excess_bytes, self.totals, mode) for mode in (SELECTIVE, FULL)
        )
        return np.where(self.allows_full, np.minimum(selective_s, full_s), selective_s) * (1 + 1e-9)

    def _pruned(self, choices: _Partial, heaviest: dict[int, int]) -> _Partial:
        """Drop the choices that these kinds and modes cannot complete as cheaply as the greedy one."""
        if len(choices.problem) <= _PRUNE_ABOVE:
            return choices
        least_s = choices.extra_s + self._ladder.least_s(choices.problem, choices.excess_bytes, heaviest)
        return choices.take(np.flatnonzero(least_s <= self._ceiling_s[choices.problem]))

    def _with_full(self, choices: _Partial, kind: int) -> _Partial:
        choices, full = _branch(choices, (self.totals[:, kind] * self.allows_full)[choices.problem])
        choices.counts[:, kind, 0] = full
        saved = self.alive[kind][choices.problem, full] * self.saves[kind, FULL]
        extra_s = choices.extra_s + full * self.costs_s[kind, FULL]
        return _Partial(choices.problem, extra_s, choices.excess_bytes - saved, choices.counts)

    def _selective_saving(self, choices: _Partial, count: np.ndarray, kind: int) -> np.ndarray:
        alive, full = self.alive[kind], choices.counts[:, kind, 0]
        return (alive[choices.problem, full + count] - alive[choices.problem, full]) * self.saves[
            kind, SELECTIVE
        ]

    def _selective(self, choices: _Partial, count: np.ndarray, kind: int) -> _Partial:
        choices.counts[:, kind, 1] = count
        excess = choices.excess_bytes - self._selective_saving(choices, count, kind)
        return _Partial(
            choices.problem, choices.extra_s + count * self.costs_s[kind, SELECTIVE], excess, choices.counts
        )

    def _fewest_selective(self, choices: _Partial, kind: int) -> np.ndarray:
        low = np.zeros(len(choices.problem), int)
        high = (self.totals[choices.problem, kind] - choices.counts[:, kind, 0]) * (
            self.saves[kind, SELECTIVE] > 0
        )
        for _ in range(int(high.max(initial=0)).bit_length()):
            middle = (low + high) // 2
            suffices = (choices.excess_bytes <= self._selective_saving(choices, middle, kind)).all(1)
            low, high = (
                np.where(suffices, low, np.minimum(middle + 1, high)),
                np.where(suffices, middle, high),
            )
        return high

    def _thinned(self, choices: _Partial) -> _Partial:
        """Drop the choices that cost more than another and save no more."""
        has_one_moment = choices.excess_bytes.shape[1] == 1
        if len(choices.problem) <= (_THIN_ABOVE if has_one_moment else _MOST_KEPT):
            return choices
        self.is_exact &= has_one_moment
        excess = choices.excess_bytes.max(1)
        order = np.lexsort((excess, choices.extra_s, choices.problem))
        # Each problem's values lie wholly below the one before's, so one running minimum serves all.
        level = np.unique(excess, return_inverse=True)[1][order] - choices.problem[order] * len(order)
        kept = order[np.append(True, level[1:] < np.minimum.accumulate(level)[:-1])]
        if len(kept) > _MOST_KEPT:
            self.is_exact = False
            is_last = np.append(np.diff(choices.problem[kept]) > 0, True)
            kept = kept[is_last | (np.arange(len(kept)) % (len(kept) // _MOST_KEPT + 1) == 0)]
        return choices.take(kept)


def _branch(choices: _Partial, most: np.ndarray) -> tuple[_Partial, np.ndarray]:
    """Each choice once for every count from 0 to its `most`."""
    rows = np.repeat(np.arange(len(most)), most + 1)
    return choices.take(rows), np.arange(len(rows)) - np.repeat((most + 1).cumsum() - most - 1, most + 1)
