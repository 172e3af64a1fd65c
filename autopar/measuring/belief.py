"""What is believed of some plans' true step times, and what a run of each would teach about the winner."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autopar.config.job import Job
from autopar.cost.calibration.fitting import prices_under, time_priors
from autopar.cost.calibration.least_squares import factors_of
from autopar.cost.terms import Pricer
from autopar.cost.uncertainty.evidence import NORMAL
from autopar.hardware.calibration import with_factors
from autopar.plan.resolving import plan_of
from autopar.plan.workload import workload_of
from autopar.search.result import RankedPlan

# The standard deviation of the part of a plan's error that no factor explains, and no other run reveals.
OWN_SPREAD = 0.03
_NUDGE = 0.25  # In standard deviations of a prior. It is large enough to reach a wait that is nearly hidden.


@dataclass(frozen=True)
class Belief:
    """For each plan that has not run, a normal distribution of the logarithm of its step time."""

    means: np.ndarray
    variances: np.ndarray
    chances: np.ndarray  # Of fitting.
    best: float  # The logarithm of the best time that was measured.

    @classmethod
    def of(cls, plans: Sequence[RankedPlan], timed: Sequence[tuple[Job, float]]) -> "Belief":
        """`timed` has the jobs that ran, under the same calibration as `plans`, each with its step time."""
        rows = [
            log_time_and_slopes(job) for job in (*(plan.job for plan in plans), *(job for job, _ in timed))
        ]
        chances = np.array([plan.estimate.fit_probability for plan in plans])
        prices, slopes = (np.array(column) for column in zip(*rows, strict=True))
        return cls.given(prices, slopes, chances, np.log([time_s for _, time_s in timed]))

    @classmethod
    def given(cls, prices: np.ndarray, slopes: np.ndarray, chances: np.ndarray, seen: np.ndarray) -> "Belief":
        """The first rows are of the plans that have `chances`, and the others of the runs that were `seen`.

        Plans err together as far as their prices lean on the same uncertain factors.
        """
        count = len(chances)
        prior = slopes @ slopes.T + OWN_SPREAD**2 * np.eye(len(prices))
        weights = np.linalg.solve(prior[count:, count:], prior[count:, :count]).T
        means = prices[:count] + weights @ (seen - prices[count:])
        variances = np.diag(prior[:count, :count] - weights @ prior[count:, :count])
        return cls(means, variances, chances, float(seen.min()))

    def gains(self) -> np.ndarray:
        """The share of the step time that a run of each plan is expected to save.

        This is the knowledge gradient where only a plan that has run can be recommended, and so it equals
        the expected improvement on the best run. A plan that runs out of memory saves nothing.
        """
        spreads = np.sqrt(self.variances)
        scores = (self.best - self.means) / spreads
        improvements = [score * NORMAL.cdf(score) + NORMAL.pdf(score) for score in scores.tolist()]
        return self.chances * spreads * np.array(improvements)


def log_time_and_slopes(job: Job) -> tuple[float, np.ndarray]:
    """The logarithm of the plan's price, and its change for one standard deviation of each factor's prior."""
    workload = workload_of(job)
    plan, priors = plan_of(workload), time_priors(workload.hardware)
    steps = _NUDGE * np.eye(len(priors))
    trials = np.vstack([np.zeros(len(priors)), steps, -steps])
    factors = factors_of(priors, trials)
    pricer = Pricer(workload, plan.recompute, with_factors(workload.hardware, factors))
    found = np.log(prices_under(pricer, plan, len(trials), of_memory=False))
    raised, lowered = np.split(found[1:], 2)
    return float(found[0]), (raised - lowered) / (2 * _NUDGE)
