"""Fitting a few physical factors to measured runs, each held near its prior."""

import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.cost.placed import Placed
from autopar.cost.terms import Pricer
from autopar.cost.uncertainty.evidence import shipped_evidence
from autopar.cost.uncertainty.memory import RANGE_SCORE, PeakDistribution
from autopar.cost.uncertainty.time import device_gaps
from autopar.errors import AutoparWarning, InputError
from autopar.hardware.calibration import ADDED, ATTENTION_RATES, RATES, Calibration, with_factors
from autopar.hardware.figures import GIB, Hardware
from autopar.plan.plan import Plan
from autopar.plan.resolving import plan_of
from autopar.plan.workload import Workload, workload_of

Factors = dict[str, np.ndarray]  # each a column, with a row for each trial fit

# Each unknown: the factors that it moves, and how far it may be expected to, in logarithms
# unless it is added. The first lets a single run move every rate together.
_TIME: dict[tuple[str, ...], float] = {
    RATES: 0.2,
    ("matmul", "fp8_matmul"): 0.1,
    ("fp8_matmul",): 0.15,
    ATTENTION_RATES: 0.35,
    ("memory",): 0.4,
    ("matmul_ramp",): 0.6,
    ("softmax_width",): 0.6,
    ("intra_node",): 0.3,
    ("inter_node",): 0.6,
    ("gather_share",): 1.0,  # Trainers differ most in how they gather and scatter sharded states.
    ("fabric_decay",): 0.1,
    ("launch_s", "kernel_s"): 1.0,
    ("collective_s",): 1.0,
    ("inter_node_latency_s", "intra_node_latency_s"): 1.5,
    ("contended_hop_s",): 3.0,
    ("layer_s",): 2.0,
    ("send_s",): 1.5,
    ("dispatch_s",): 0.8,
    ("count_stall",): 0.5,
    ("exposure",): 0.8,
    ("dp_exposure",): 1.0,
    ("straggling",): 0.04,
    ("step_s",): 1.0,
}
_MEMORY: dict[tuple[str, ...], float] = {
    ("activations", "logits", "states"): 0.15,
    ("activations",): 0.15,
    ("logits",): 0.5,
    ("states",): 0.1,
    ("fixed_gib",): 0.4,
    ("held_gathers",): 0.7,
}
_FIRST_NOISE, _LEAST_NOISE, _MOST_NOISE = 0.1, 0.015, 0.1  # of a measurement, relative
_STEPS, _NUDGE, _WIDE, _GOOD_FIT = 8, 1e-2, 2.0, 0.05
_MOST_LIKELY_RATIO = 5
_MARGIN = 0.03  # by which a run that ran should fit, and one that did not should not
# Before any run is seen, plans on one cluster are taken to scatter around a fit with these spreads.
_TIME_SCATTER, _MEMORY_SCATTER = 0.05, 0.03
# The further a fit has to move the estimates, the less the formulas describe this trainer. So this share of
# the move is added to the scatter.
_DISTRUST = 0.3
_PRIOR_RUNS = 2  # That belief counts as much as this many runs that were held out.


@dataclass(frozen=True, kw_only=True)
class Run:
    """A job with one plan, and what was measured of it."""

    job: Job
    step_time_s: float | None = None
    peak_memory_gib: float | None = None
    out_of_memory: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.job, Job):
            raise InputError(
                f"a Run's job must come from autopar.load_job, not be a {type(self.job).__name__}"
            )
        for name in ("step_time_s", "peak_memory_gib"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and 0 < value < float("inf")):
                raise InputError(f"a Run's {name} is {value!r}; expected a number above 0, or None")
        if self.step_time_s is None and self.peak_memory_gib is None and not self.out_of_memory:
            raise InputError("a Run needs step_time_s, peak_memory_gib or out_of_memory")


def calibrate(runs: Iterable[Run]) -> Calibration:
    """Fit the cost model to runs on one kind of device and one engine. One run already helps."""
    runs = list(runs)
    if not runs:
        raise InputError("calibrate needs at least one run")
    workloads = [workload_of(with_values(run.job, {"cluster.calibration": None})) for run in runs]
    setups = sorted({(workload.hardware.device, workload.engine.name) for workload in workloads})
    if len(setups) > 1:
        found = " and ".join(f"{engine} on {device}" for device, engine in setups)
        raise InputError(f"the runs are of {found}; calibrate each of those alone")
    plans = [plan_of(workload) for workload in workloads]
    device, engine = setups[0]
    limits_gib = list(map(_bounding_peak_gib, runs, workloads, plans))

    def priced(index: int, factors: Factors, of_memory: bool) -> np.ndarray:
        pricer = Pricer(
            workloads[index], plans[index].recompute, with_factors(workloads[index].hardware, factors)
        )
        return np.log(prices_under(pricer, plans[index], len(next(iter(factors.values()))), of_memory))

    def time_residual(index: int, factors: Factors) -> np.ndarray:
        return priced(index, factors, of_memory=False) - math.log(runs[index].step_time_s or 1)

    def memory_residual(index: int, factors: Factors) -> np.ndarray:
        run, found = runs[index], priced(index, factors, of_memory=True)
        if run.peak_memory_gib:
            return found - math.log(run.peak_memory_gib)
        # Unmeasured, a run still shows on which side of the limit it lay.
        over = found - math.log(limits_gib[index])
        return np.minimum(over, 0) if run.out_of_memory else np.maximum(over, 0)

    timed = [index for index, run in enumerate(runs) if run.step_time_s]
    sized = [index for index, run in enumerate(runs) if run.peak_memory_gib]
    # A share of the device is a natural scale for fixed bytes only where the device is the limit.
    smallest_gib = min((runs[index].peak_memory_gib or 0 for index in sized), default=80.0)
    spreads = _MEMORY | {("fixed_gib",): min(_MEMORY["fixed_gib",], smallest_gib / 10)}
    memory = Fit(spreads, memory_residual, list(range(len(runs))))
    time = Fit(time_priors(workloads[0].hardware), time_residual, timed)
    if timed and not workloads[0].hardware.is_cpu:
        _warn_if_implausible(math.exp(-np.median(time.before)))
    return Calibration(
        device=device,
        engine=engine,
        factors=time.factors(time.best) | memory.factors(memory.best),
        runs=len(runs),
        time_spread=time.spread(timed, _TIME_SCATTER) if timed else None,
        memory_spread=memory.spread(sized, _MEMORY_SCATTER) if sized or np.any(memory.before) else None,
        **{f"time_error_{when}": error for when, error in time.errors(timed).items()},
        **{f"memory_error_{when}": error for when, error in memory.errors(sized).items()},
    )


def time_priors(hardware: Hardware) -> dict[tuple[str, ...], float]:
    """A device without measured runs may lie further from its rates."""
    doubts = (gap.spread for gap in device_gaps(hardware, shipped_evidence()))
    return _TIME | {RATES: math.hypot(_TIME[RATES], *doubts)}


def _bounding_peak_gib(run: Run, workload: Workload, plan: Plan) -> float:
    """For a run without a measured peak: the least that it took if it failed, or else the most."""
    usable_gib = max(workload.hardware.usable_bytes / GIB, 1e-9)
    if not run.out_of_memory:
        return usable_gib / (1 + _MARGIN)
    # A plan that was expected to fit by a wide margin, and did not, probably missed by more than a little.
    peak = PeakDistribution.of(Placed.of(Pricer(workload, plan.recompute), plan))
    return max(peak.expected_if_too_large_gib() if peak.fit_probability else 0, usable_gib * (1 + _MARGIN))


def prices_under(pricer: Pricer, plan: Plan, fits: int, of_memory: bool) -> np.ndarray:
    """The step time, or the peak in GiB, on hardware whose figures may be columns with a row for each fit."""
    placed = Placed.assuming(pricer, plan, np.full(fits, pricer.workload.job.training.expert_imbalance))
    return np.array([each.peak_memory_gib if of_memory else each.step_time_s for each in placed])


def _warn_if_implausible(slowdown: float) -> None:
    if not 1 / _MOST_LIKELY_RATIO < slowdown < _MOST_LIKELY_RATIO:
        message = (
            f"the runs take {slowdown:.3g} times as long as estimated; check that step_time_s is in seconds, "
            "that tokens_per_s is of all devices together, and that the job states the runs' batch"
        )
        warnings.warn(message, AutoparWarning, stacklevel=3)


class Fit:
    """Robust least squares with Gaussian priors. The unknowns are in units of their priors' spreads."""

    def __init__(
        self,
        spreads: dict[tuple[str, ...], float],
        residual: Callable[[int, Factors], np.ndarray],
        rows: list[int],
    ) -> None:
        self.spreads, self.residual, self.rows = spreads, residual, rows
        self.best, self.noise = np.zeros(len(spreads)), _FIRST_NOISE
        self.before = self.found = self._residuals(self.best[None])[:, 0]
        self.slopes = np.zeros((len(rows), len(spreads)))
        self._unseen: dict[int, float] = {}
        if not np.any(self.found):
            return
        self._descend()
        # A wait that is too small to matter has no slope, so a poor fit starts again from large ones.
        is_wide = np.array(list(spreads.values())) >= _WIDE
        if is_wide.any() and self.noise > _GOOD_FIT:
            first = self.best, self.found, self.slopes
            self.best = np.where(is_wide, 1.3, self.best)
            self.found = self._residuals(self.best[None])[:, 0]
            self._descend()
            if self._loss(*first[:2]) < self._loss(self.best, self.found):
                self.best, self.found, self.slopes = first

    def _descend(self) -> None:
        for _ in range(_STEPS):
            if not self._improve():
                break

    def factors(self, unknowns: np.ndarray) -> dict[str, float]:
        factors = {name: float(column[0, 0]) for name, column in self.columns(unknowns[None]).items()}
        return {name: factor for name, factor in factors.items() if factor != (name not in ADDED)}

    def columns(self, trials: np.ndarray) -> Factors:
        """From `trials[trial, unknown]`."""
        shifts: Factors = {}
        for (names, spread), unknown in zip(self.spreads.items(), trials.T[..., None], strict=True):
            shifts |= {name: shifts.get(name, 0.0) + spread * unknown for name in names}
        return {name: shift if name in ADDED else np.exp(shift) for name, shift in shifts.items()}

    def _residuals(self, trials: np.ndarray) -> np.ndarray:
        """[row, trial]. Pricing many trials at once takes little longer than pricing one."""
        factors = self.columns(trials)
        return np.array([self.residual(row, factors) for row in self.rows]).reshape(-1, len(trials))

    def _loss(self, unknowns: np.ndarray, residuals: np.ndarray) -> float:
        return float(2 * np.sqrt(1 + (residuals / self.noise) ** 2).sum() + unknowns @ unknowns)

    def solution(self, kept: Any = slice(None)) -> np.ndarray:
        """Of the problem as it is near the present unknowns, on the rows that are `kept`."""
        slopes, found, unknowns = self.slopes[kept], self.found[kept], self.best
        for _ in range(8):
            weights = (
                1 + ((found + slopes @ (unknowns - self.best)) / self.noise) ** 2
            ) ** -0.5 / self.noise**2
            normal = slopes.T * weights @ slopes + np.eye(len(unknowns))
            unknowns = np.linalg.solve(normal, slopes.T * weights @ (slopes @ self.best - found))
        return unknowns

    def _improve(self) -> bool:
        nudged = self._residuals(self.best + _NUDGE * np.eye(len(self.best)))
        self.slopes = (nudged - self.found[:, None]) / _NUDGE
        # The runs' scatter is what the fit cannot predict of a run that it has not seen.
        unseen = [
            self.found[place]
            + self.slopes[place] @ (self.solution(np.arange(len(self.rows)) != place) - self.best)
            for place in range(len(self.rows))
        ]
        scatter = np.median(np.abs(unseen)) if len(unseen) > 2 else _LEAST_NOISE
        self.noise = float(np.clip(scatter, _LEAST_NOISE, _MOST_NOISE))
        step, loss = self.solution() - self.best, self._loss(self.best, self.found)
        trials = self.best + np.array([[1], [0.5], [0.2]]) * step
        tried = zip(trials, self._residuals(trials).T, strict=True)
        best, found = min(tried, key=lambda pair: self._loss(*pair))
        gain = loss - self._loss(best, found)
        if gain > 0:
            self.best, self.found = best, found
        return gain > 0.1

    def _held_out(self, scored: list[int]) -> np.ndarray:
        """The residual of each of these rows after a fit without it, which needs other rows."""
        for row in scored:
            if row not in self._unseen and len(scored) > 1:
                without = self.solution(np.array(self.rows) != row)
                self._unseen[row] = float(self.residual(row, self.columns(without[None]))[0])
        return np.array([self._unseen[row] for row in scored if row in self._unseen])

    def errors(self, scored: list[int]) -> dict[str, float | None]:
        """Medians before the fit, and after one without the run in question."""
        residuals = {"before": self.before[np.isin(self.rows, scored)], "after": self._held_out(scored)}
        return {
            when: float(np.median(np.abs(np.expm1(found)))) if len(found) else None
            for when, found in residuals.items()
        }

    def spread(self, scored: list[int], scatter: float) -> float:
        """The standard deviation to expect of a new run, from a prior and the errors on held-out runs."""
        moved = np.abs(self.found - self.before)
        prior = math.hypot(scatter, _DISTRUST * float(np.median(moved[moved > 0])) if moved.any() else 0.0)
        if len(scored) < 2:
            return prior
        before = self.before[np.isin(self.rows, scored)]
        # With about as many unknowns as runs, a fit without one run can land anywhere. The runs' scatter
        # around one common factor is then the better guide.
        around_one_factor = before - (before.sum() - before) / (len(before) - 1)
        # A quantile is taken since the ranges state one, and since one wild run would rule a mean square.
        seen = min(np.quantile(np.abs(errors), 0.8) for errors in (self._held_out(scored), around_one_factor))
        variance = _PRIOR_RUNS * prior**2 + len(scored) * (float(seen) / RANGE_SCORE) ** 2
        return math.sqrt(variance / (_PRIOR_RUNS + len(scored)))
