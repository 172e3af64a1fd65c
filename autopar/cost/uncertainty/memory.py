"""The distribution of one plan's true peak, and from it the chance that the plan fits."""

from dataclasses import dataclass

import numpy as np

from autopar.cost.memory.allocator import allocator_slack, reserved_bytes
from autopar.cost.pipeline import Pipelines
from autopar.cost.placed import Placed
from autopar.cost.terms import repeat_row
from autopar.cost.uncertainty.evidence import MOST_SCORE, NORMAL, score_of
from autopar.cost.uncertainty.headroom import UNKNOWN_HOST_CHANCE, Headroom, host_limit_bytes
from autopar.hardware.figures import GIB
from autopar.plan.residency import defers_weight_gradients

_SCORES = np.linspace(-MOST_SCORE, MOST_SCORE, 33)
RANGE_SCORE = score_of(0.9)  # Four in five runs lie within this many standard deviations.


def needed_bytes(placed: Placed, headroom: Headroom, count: int = 1) -> np.ndarray:
    """Return the bytes that the fullest rank needs, under each of the headroom's `count` sets of figures."""
    pricer, plan = placed.pricer, placed.plan
    costs = headroom.added_to(pricer, repeat_row(placed.costs, placed.candidate, count), plan.ep_size)
    given = plan.schedule, pricer.parts, pricer.profile, defers_weight_gradients(plan)
    tensors = Pipelines(costs, np.arange(count), *given).tensor_bytes(np.arange(plan.pp_size), placed.counts)
    return tensors.max(0) * (1 + allocator_slack(pricer)) + headroom.reserve_bytes


def fits_with(placed: Placed, chance: float) -> bool:
    """Whether the search would admit the plan under this least chance of fitting."""
    pricer = placed.pricer
    has_room = needed_bytes(placed, Headroom.for_chance(pricer, chance))[0] <= pricer.hardware.usable_bytes
    return bool(has_room) and placed.host_bytes <= host_limit_bytes(pricer, chance)


@dataclass(frozen=True)
class PeakDistribution:
    scores: np.ndarray  # Normal scores, in rising order.
    peaks_gib: np.ndarray  # The memory that is needed at each.
    range_gib: tuple[float, float]  # Where the allocator's peak lies in four of five runs.
    usable_gib: float
    host_chance: float  # That the host has room for what is offloaded.

    @classmethod
    def of(cls, placed: Placed) -> "PeakDistribution":
        pricer = placed.pricer
        # The search's own level is among them, so that a plan which it admits never shows a lower chance.
        asked = score_of(pricer.workload.job.search.min_fit_probability)
        scores = np.unique([*_SCORES, -RANGE_SCORE, RANGE_SCORE, asked])
        headroom = Headroom.at_score(pricer, scores)
        peaks = needed_bytes(placed, headroom, len(scores))
        tensors = (peaks - headroom.reserve_bytes) / (1 + allocator_slack(pricer))
        least, most = (reserved_bytes(pricer, tensors)[np.abs(scores) == RANGE_SCORE] / GIB).tolist()
        levels = (1.0, UNKNOWN_HOST_CHANCE)
        host_chance = next(
            (level for level in levels if placed.host_bytes <= host_limit_bytes(pricer, level)), 0.0
        )
        return cls(scores, peaks / GIB, (least, most), pricer.hardware.usable_bytes / GIB, host_chance)

    @property
    def fit_probability(self) -> float:
        if self.usable_gib < self.peaks_gib[0]:
            return 0.0
        return min(NORMAL.cdf(self._usable_score), self.host_chance)

    @property
    def _usable_score(self) -> float:
        return float(np.interp(self.usable_gib, self.peaks_gib, self.scores))

    def expected_if_too_large_gib(self) -> float:
        """The median peak of those runs of this plan that run out of memory."""
        score = score_of((1 + NORMAL.cdf(self._usable_score)) / 2)
        return max(float(np.interp(score, self.scores, self.peaks_gib)), self.usable_gib)
