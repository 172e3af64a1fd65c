"""Lower bounds on many candidates' times and activations, from the prices of a few micro-batch sizes.

From two sequences on, a larger micro-batch never takes more time or memory for each sequence. So a candidate
is priced at the next larger of a few sizes and scaled down, and thousands of candidates share one price.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from autopar.cost.candidates import Candidates
from autopar.cost.compute.layers import OP_ITEMS, layer_costs
from autopar.cost.part_costs import least_padded
from autopar.cost.terms import Pricer, take
from autopar.plan.residency import pipeline_runs
from autopar.search.grid import Grid

# One sequence has a price of its own, because it can do without copies that a larger micro-batch needs.
_PRICED_SIZES = (1, 4)


@dataclass(frozen=True)
class _PerSequence:
    """For each candidate, on an average rank of its pipeline."""

    time_s: np.ndarray
    undeferred_s: np.ndarray  # The part of that time which no schedule can put off.
    kept_bytes: np.ndarray


class QuickBounds:
    def __init__(self, grid: Grid, pricer: Pricer) -> None:
        self.grid, self.pricer, self.batch = grid, pricer, grid.workload.global_batch_size
        largest = min(max(grid.values("micro_batch_size")), self.batch)
        self._sizes = np.array([*(size for size in _PRICED_SIZES if size < largest), largest])
        self._least_waits = cache(self._find_least_waits)

    def of_families_s(self) -> np.ndarray:
        """For each family, its layers' work spread evenly over the ranks."""
        grid = self.grid
        columns = grid.family_candidates(np.arange(len(grid.first_of_family)), without="micro_batch_size")
        rows_each, least_s = self.batch // columns["dp_size"], np.full(len(grid.first_of_family), np.inf)
        both = {name: np.tile(column, 2) for name, column in columns.items()}
        both["micro_batch_size"] = np.append(np.ones_like(rows_each), np.minimum(rows_each, self._sizes[-1]))
        time_s = self._per_sequence(Candidates.of(both)).time_s * np.tile(rows_each, 2)
        np.minimum.at(least_s, both["family"], time_s)
        return least_s

    def of_candidates(self, candidates: Candidates) -> tuple[np.ndarray, np.ndarray]:
        """Each one's step with the least pipeline bubble, and the activations of one micro-batch."""
        each, size = self._per_sequence(candidates), candidates.micro_batch_size[:, 0]
        runs = pipeline_runs(candidates, self.batch)[:, 0]
        micro_batches = self.batch // (candidates.dp_size[:, 0] * size * runs)
        pairs, place = np.unique(
            candidates.pp_size[:, 0] * (self.batch + 1) + micro_batches, return_inverse=True
        )
        waits = [self._least_waits(*divmod(pair, self.batch + 1)) for pair in pairs.tolist()]
        undeferred, deferred = np.array(waits).reshape(-1, 2)[place].T
        bubble_s = undeferred * each.undeferred_s + deferred * (each.time_s - each.undeferred_s)
        return (micro_batches * each.time_s + np.maximum(bubble_s, 0)) * size * runs, each.kept_bytes * size

    def _per_sequence(self, candidates: Candidates) -> _PerSequence:
        sizes = self._sizes[np.searchsorted(self._sizes, candidates.micro_batch_size)]
        priced = Candidates({**candidates.columns, "micro_batch_size": sizes}, len(candidates))
        costs, place = least_padded(self.pricer, layer_costs, priced)
        undeferred_s = sum(costs.micro_items_s[name][..., 0] for name in OP_ITEMS) - costs.weight_grad_s
        figures = costs.micro_s.min(2), undeferred_s, costs.activation_bytes.min(2)
        ways = (sizes * candidates.pp_size)[:, 0]
        return _PerSequence(*(take(figure @ self.pricer.parts.totals, place) / ways for figure in figures))

    def _find_least_waits(self, pp_size: int, micro_batches: int) -> tuple[float, float]:
        """For how many of an average rank's micro-batches the pipeline idles, under the best schedules.

        As in `Schedule.fill_shares`, the second figure is of the weight gradients, and may be below zero.
        """
        schedules, least = self.grid.schedules(pp_size), np.full(2, float(pp_size))
        for may_defer in (False, True):
            shares = np.array(schedules.fill_shares(micro_batches, may_defer))
            waits = (pp_size - 1) * shares - schedules.spared_waits(micro_batches, may_defer) * shares.clip(0)
            least = np.minimum(least, waits.min(1, initial=np.inf))
        return least[0], least[1]
