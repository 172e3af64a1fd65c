"""Fitting a few physical factors to measured runs, each held near its prior."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.cost.calibration.least_squares import Factors, Fit, Priors
from autopar.cost.placed import Placed
from autopar.cost.terms import Pricer
from autopar.cost.uncertainty.evidence import shipped_evidence
from autopar.cost.uncertainty.memory import PeakDistribution
from autopar.cost.uncertainty.time import device_gaps
from autopar.errors import AutoparWarning, InputError
from autopar.hardware.calibration import ATTENTION_RATES, RATES, Calibration, with_factors
from autopar.hardware.figures import GIB, Hardware
from autopar.plan.plan import Plan
from autopar.plan.resolving import plan_of
from autopar.plan.workload import Workload, workload_of

# Each unknown: the factors that it moves, and how far it may be expected to, in logarithms
# unless it is added. The first lets a single run move every rate together.
_TIME: Priors = {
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
_MEMORY: Priors = {
    ("activations", "logits", "states"): 0.15,
    ("activations",): 0.15,
    ("logits",): 0.5,
    ("states",): 0.1,
    ("fixed_gib",): 0.4,
    ("held_gathers",): 0.7,
}
_MOST_LIKELY_RATIO = 5
_MARGIN = 0.03  # by which a run that ran should fit, and one that did not should not
# Before any run is seen, plans on one cluster are taken to scatter around a fit with these spreads.
_TIME_SCATTER, _MEMORY_SCATTER = 0.05, 0.03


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
    time_errors, memory_errors = time.errors(timed), memory.errors(sized)
    return Calibration(
        device=device,
        engine=engine,
        factors=time.factors(time.best) | memory.factors(memory.best),
        runs=len(runs),
        time_spread=time.spread(timed, _TIME_SCATTER) if timed else None,
        memory_spread=memory.spread(sized, _MEMORY_SCATTER) if sized or np.any(memory.before) else None,
        time_error_before=time_errors.get("before"),
        time_error_after=time_errors.get("after"),
        memory_error_before=memory_errors.get("before"),
        memory_error_after=memory_errors.get("after"),
    )


def time_priors(hardware: Hardware) -> Priors:
    """Return the priors of the time's factors, which are wider for a device without measured runs."""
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
