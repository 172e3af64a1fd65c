"""The cheapest recomputation that makes each rank fit: a small knapsack, solved for many ranks at once.

A micro-batch stays in a rank's earlier stages longer than in its later ones, so the earliest layers of a type
always save the most. They take the policy that saves the most, so only each policy's count is open.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autopar.cost.pipeline import Pipeline
from autopar.search.solver.lp_relaxation import KnapsackBounds, fractional_s, hull_steps

# These count partial choices.
_PRUNE_ABOVE = 2_000
_THIN_ABOVE = 200
_MOST_KEPT = 200_000


@dataclass(frozen=True)
class Recomputed:
    extra_s: np.ndarray  # [row], for each micro-batch; infinite where nothing fits.
    counts: np.ndarray  # [row, type, policy]
    is_exact: bool = True


@dataclass(frozen=True)
class _Partial:
    """Choices for some of the types and policies."""

    problem: np.ndarray
    extra_s: np.ndarray
    excess_bytes: np.ndarray  # [choice, moment]
    counts: np.ndarray

    def take(self, rows: np.ndarray) -> "_Partial":
        return _Partial(*(column[rows] for column in vars(self).values()))


class Recomputer:
    """For ranks whose `counts` recompute nothing. `policies` indexes those allowed besides `none`."""

    def __init__(self, pipeline: Pipeline, limit_bytes: float, policies: tuple[int, ...]) -> None:
        self.pipeline, self.limit_bytes, self.policies = pipeline, limit_bytes, policies
        costs, self.types = pipeline.costs, pipeline.parts.layer_types
        sizes, times_s = (
            figure[pipeline.candidate, : self.types] for figure in (costs.activation_bytes, costs.micro_s)
        )
        # [type, policy]: the bytes that one layer saves, and the seconds that it costs.
        self.saves, self.costs_s = sizes[:, :1] - sizes, times_s - times_s[:, :1]

    def by_saving(self, layer_type: int) -> list[int]:
        """The policies that save anything on this type, in the order in which its layers take them."""
        saves = self.saves[layer_type].tolist()
        return sorted(
            (policy for policy in self.policies if saves[policy] > 0), key=lambda policy: -saves[policy]
        )

    def _starting_bytes(self, held: np.ndarray) -> np.ndarray:
        """[row, policy], for `none` and then each allowed one."""
        return self.pipeline.starting_bytes_by_policy(held, [0, *self.policies])

    def lower_bound_s(self, rank: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """On the `extra_s` of `cheapest`, and much quicker."""
        pipeline, held = self.pipeline, counts.sum((1, 3))
        room, by_moment = (
            self.limit_bytes - pipeline.lasting_bytes(held),
            pipeline.activation_bytes(rank, counts),
        )
        excess = (by_moment.max(1) - room)[:, None] + self._starting_bytes(held)
        wanted = np.where(excess[:, 0] > 0, excess[:, 1:].min(1) if self.policies else excess[:, 0], 0)
        steps = hull_steps(self.saves, self.costs_s, dict.fromkeys(range(self.types), self.policies))
        alive = pipeline.in_flight[rank, by_moment.argmax(1)]
        least_s = fractional_s(steps, counts[:, :, : self.types, 0], alive, wanted)
        return np.where(pipeline.final_bytes(held) <= room, least_s, np.inf)

    def cheapest(self, rank: np.ndarray, counts: np.ndarray) -> Recomputed:
        pipeline, held, layers = self.pipeline, counts.sum((1, 3)), counts[:, :, : self.types, 0]
        room, starting = self.limit_bytes - pipeline.lasting_bytes(held), self._starting_bytes(held)
        excess = pipeline.activation_bytes(rank, counts) - room[:, None]
        can_end = pipeline.final_bytes(held) <= room
        fits = can_end & (excess.max(1) + starting[:, 0] <= 0)
        result = Recomputed(np.where(fits, 0.0, np.inf), np.zeros((len(rank), *self.saves.shape), int))
        # Backward's scratch space is that of the most demanding policy in use. Each in turn is taken to
        # be that one, which gives a problem of its own that allows only the less demanding ones beside it.
        row = np.repeat(np.flatnonzero(can_end & ~fits), len(self.policies))
        scratch = np.maximum(
            starting[row, 0], starting[row, 1 + np.arange(len(row)) % max(len(self.policies), 1)]
        )
        is_allowed = np.zeros((len(row), self.saves.shape[1]), bool)
        is_allowed[:, list(self.policies)] = starting[row, 1:] <= scratch[:, None]
        most_saved = layers[row] @ (self.saves * is_allowed[:, None]).max(2)[..., None]
        excess = excess[row] + scratch[:, None]
        is_open = (excess <= (pipeline.in_flight[rank[row]] @ most_saved)[..., 0]).all(1)
        if not is_open.any():
            return result
        row = row[is_open]
        knapsack = _Knapsack(self, rank[row], layers[row], is_allowed[is_open], excess[is_open])
        found = knapsack.solve()
        order = np.lexsort((found.extra_s, row[found.problem]))
        owners, first = np.unique(row[found.problem][order], return_index=True)
        result.extra_s[owners], result.counts[owners] = (
            found.extra_s[order[first]],
            found.counts[order[first]],
        )
        return Recomputed(result.extra_s, result.counts, knapsack.is_exact)


class _Knapsack:
    """Branch and bound over the count of each type and policy. The last count follows from the others."""

    def __init__(
        self,
        given: Recomputer,
        rank: np.ndarray,
        layers: np.ndarray,
        is_allowed: np.ndarray,
        excess_bytes: np.ndarray,
    ) -> None:
        """`layers` is [problem, i, type], and `is_allowed` [problem, policy]."""
        self.saves, self.costs_s, self.is_allowed = given.saves, given.costs_s, is_allowed
        self.totals, self.excess_bytes, self.is_exact = layers.sum(1).astype(int), excess_bytes, True
        types = np.argsort(self.totals.max(0), kind="stable").tolist()
        self.decisions = [
            (layer_type, policy) for layer_type in types for policy in given.by_saving(layer_type)
        ]
        self.alive = []  # By type, [problem, n, moment]: the copies in flight of its first n layers.
        for layer_type in range(layers.shape[2]):
            held = layers[:, None, :, layer_type]
            first = np.arange(self.totals[:, layer_type].max() + 1)[:, None]
            taken = np.clip(first - (held.cumsum(2) - held), 0, held)
            self.alive.append(taken @ given.pipeline.in_flight[rank].transpose(0, 2, 1))

    def solve(self) -> _Partial:
        problems = len(self.totals)
        counts = np.zeros((problems, *self.saves.shape), np.int16)
        choices = _Partial(np.arange(problems), np.zeros(problems), self.excess_bytes, counts)
        for place, (layer_type, policy) in enumerate(self.decisions[:-1], 1):
            branched, count = _branch(choices, self._most(choices, layer_type, policy))
            choices = self._pruned(self._with(branched, count, layer_type, policy), self.decisions[place:])
            if self.decisions[place][0] != layer_type:
                choices = self._thinned(choices)
            choices = self._capped(choices)
        for last in self.decisions[-1:]:
            choices = self._with(choices, self._fewest(choices, *last), *last)
        return choices.take(choices.excess_bytes.max(1) <= 0)

    def _most(self, choices: _Partial, layer_type: int, policy: int) -> np.ndarray:
        """A choice that already fits takes no more."""
        left = self.totals[choices.problem, layer_type] - choices.counts[:, layer_type].sum(1)
        return left * self.is_allowed[choices.problem, policy] * (choices.excess_bytes.max(1) > 0)

    def _saving(
        self, choices: _Partial, taken: np.ndarray, count: np.ndarray, layer_type: int, policy: int
    ) -> np.ndarray:
        alive = self.alive[layer_type]
        return (alive[choices.problem, taken + count] - alive[choices.problem, taken]) * self.saves[
            layer_type, policy
        ]

    def _with(self, choices: _Partial, count: np.ndarray, layer_type: int, policy: int) -> _Partial:
        saved = self._saving(choices, choices.counts[:, layer_type].sum(1), count, layer_type, policy)
        choices.counts[:, layer_type, policy] = count
        extra_s = choices.extra_s + count * self.costs_s[layer_type, policy]
        return _Partial(choices.problem, extra_s, choices.excess_bytes - saved, choices.counts)

    def _fewest(self, choices: _Partial, layer_type: int, policy: int) -> np.ndarray:
        """That make each choice fit, by bisection; or all that it has left."""
        low, high = np.zeros(len(choices.problem), int), self._most(choices, layer_type, policy)
        taken = choices.counts[:, layer_type].sum(1)
        for _ in range(int(high.max(initial=0)).bit_length()):
            middle = (low + high) // 2
            suffices = (choices.excess_bytes <= self._saving(choices, taken, middle, layer_type, policy)).all(
                1
            )
            low, high = (
                np.where(suffices, low, np.minimum(middle + 1, high)),
                np.where(suffices, middle, high),
            )
        return high

    @cached_property
    def _bounds(self) -> KnapsackBounds:
        return KnapsackBounds(self.saves, self.costs_s, self.alive)

    @cached_property
    def _upper_s(self) -> np.ndarray:
        upper_s = np.full(len(self.totals), np.inf)
        for allowed in np.unique(self.is_allowed, axis=0):
            greedy_s = self._bounds.upper_s(self.excess_bytes, self.totals, np.flatnonzero(allowed).tolist())
            upper_s = np.where((self.is_allowed >= allowed).all(1), np.minimum(upper_s, greedy_s), upper_s)
        return upper_s * (1 + 1e-9)

    def _pruned(self, choices: _Partial, left: list[tuple[int, int]]) -> _Partial:
        """Drops the choices that the remaining decisions cannot complete as cheaply as the greedy one."""
        if len(choices.problem) <= _PRUNE_ABOVE:
            return choices
        policies = {
            layer_type: [policy for own, policy in left if own == layer_type] for layer_type, _ in left
        }
        least_s = choices.extra_s + self._bounds.lower_s(choices.problem, choices.excess_bytes, policies)
        return choices.take(np.flatnonzero(least_s <= self._upper_s[choices.problem]))

    def _thinned(self, choices: _Partial) -> _Partial:
        """Drops choices that cost more than another and save no more. That is exact for one moment only."""
        has_one_moment = choices.excess_bytes.shape[1] == 1
        if len(choices.problem) <= (_THIN_ABOVE if has_one_moment else _MOST_KEPT):
            return choices
        self.is_exact &= has_one_moment
        excess = choices.excess_bytes.max(1)
        order = np.lexsort((excess, choices.extra_s, choices.problem))
        # Each problem's values lie wholly below the one before's, so one running minimum serves all.
        level = np.unique(excess, return_inverse=True)[1][order] - choices.problem[order] * len(order)
        return choices.take(order[np.append(True, level[1:] < np.minimum.accumulate(level)[:-1])])

    def _capped(self, choices: _Partial) -> _Partial:
        """Keeps an even sample of too many choices, with each problem's last, which saves the most."""
        count = len(choices.problem)
        if count <= _MOST_KEPT:
            return choices
        self.is_exact = False
        is_last = np.append(np.diff(choices.problem) > 0, True)
        return choices.take(is_last | (np.arange(count) % (count // _MOST_KEPT + 1) == 0))


def _branch(choices: _Partial, most: np.ndarray) -> tuple[_Partial, np.ndarray]:
    """Each choice once for every count from 0 to its `most`."""
    rows = np.repeat(np.arange(len(most)), most + 1)
    return choices.take(rows), np.arange(len(rows)) - np.repeat((most + 1).cumsum() - most - 1, most + 1)
