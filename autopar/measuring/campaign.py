"""Running a study's best plans one at a time, with a new calibration and a new ranking after each."""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autopar.config.job import Job
from autopar.config.loading import with_full_rows, with_values
from autopar.errors import InputError, NoPlanFitsError
from autopar.hardware.calibration import Calibration
from autopar.measuring.belief import Belief
from autopar.plan.workload import workload_of
from autopar.search.describing import describe_plan
from autopar.search.measurement import Measurement
from autopar.search.study.learning import LearnedWarning
from autopar.search.study.measurements import MeasuredPlan, plan_key
from autopar.search.study.running import search
from autopar.search.study.storage import IN_MEMORY, database_errors
from autopar.search.study.stored import StoredStudy

# The riskier plan is run only if that is expected to save this share of the step time.
_LEAST_GAIN = 0.002


@dataclass(frozen=True)
class Budget:
    top: int  # it ends once this many of the best plans have run
    runs: int  # earlier ones included
    minutes: float | None = None
    retries: bool = False  # the plans that had failed before


@dataclass(frozen=True, kw_only=True)
class Campaign:
    study: str
    plans: list[MeasuredPlan]  # the fastest first and failures last, each priced as the job stands
    new_runs: int
    is_complete: bool
    calibration: Calibration | None

    def to_dict(self) -> dict[str, Any]:
        return {
            "study": self.study,
            "runs": len(self.plans),
            "new_runs": self.new_runs,
            "complete": self.is_complete,
            "plans": [plan.to_dict() for plan in self.plans],
            "calibration": self.calibration and self.calibration.to_dict(),
        }


def measure(
    job: Job,
    run: Callable[[Job], Measurement],
    budget: Budget,
    calibration_path: Path,
    *,
    study: str | None = None,
    storage: str | None = None,
    tell: Callable[[str], None] = lambda text: None,
) -> Campaign:
    """Run the study's best plans within the budget.

    All state is in the study's measurements, so a campaign that was killed goes on as it would have.
    """
    if storage == IN_MEMORY:
        raise InputError("--storage memory would lose the measured runs; name a folder or a database")
    started, new_runs = time.monotonic(), 0
    stored = StoredStudy(job, study, storage)
    retries = [plan.job for plan in stored.measured() if budget.retries and plan.measurement.status != "ok"]
    while True:
        plans = stored.measured()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", LearnedWarning)  # The summary tells of the calibration.
            ranking = stored
            if isinstance(job.cluster.calibration, str) and _has_figures(plans):
                # The study's own runs take over from a calibration that the job names.
                ranking = StoredStudy(with_values(job, {"cluster.calibration": None}), study, storage)
            if calibration := ranking.learned.calibration:
                calibration.save(calibration_path)
            is_retry = bool(retries)
            due = retries.pop(0) if retries else _next_due(ranking, storage, budget.top)
        is_late = budget.minutes is not None and time.monotonic() - started > 60 * budget.minutes
        if due is None or is_late or (max(len(plans), new_runs) >= budget.runs and not is_retry):
            return Campaign(
                study=stored.name,
                plans=plans,
                new_runs=new_runs,
                is_complete=due is None,
                calibration=calibration,
            )
        tell(f"Running {describe_plan(due)}")
        # Where the data's lengths are unknown here, the price is of full rows, and so must the run be.
        lengths = workload_of(due).lengths
        measurement = run(due if lengths else with_full_rows(due))
        measurement = replace(measurement, lengths=lengths.fingerprint if lengths else None)
        with database_errors(storage):
            stored.measurements.add(due, measurement)
        tell(f"  {measurement.describe()}")
        stored, new_runs = StoredStudy(job, study, storage), new_runs + 1


def _has_figures(plans: list[MeasuredPlan]) -> bool:
    return any(plan.measurement.status in ("ok", "oom") for plan in plans)


def _next_due(stored: StoredStudy, storage: str | None, top: int) -> Job | None:
    """The run that teaches most, of the `top` best plans and the riskier one. None once no run is due."""
    with database_errors(storage):
        known = stored.measurements.by_key()
    try:
        result = search(stored.job, study=stored.name, storage=storage, top=top)
    except NoPlanFitsError:
        if not known:
            raise
        return None
    listed = [plan for plan in result.plans if plan_key(plan.job) not in known]
    riskier = [plan for plan in [result.riskier] if plan and plan_key(plan.job) not in known]
    ran = [plan for plan in stored.measured() if plan.has_run_within_limit and plan.measurement.step_time_s]
    if not (ran and listed + riskier):  # Until a plan has run, the likeliest winner is needed most.
        return next((plan.job for plan in listed + riskier), None)
    calibration = {"cluster.calibration": stored.learned.job.cluster.calibration}
    timed = [
        (with_values(plan.measurement.as_run(plan.job), calibration), plan.measurement.step_time_s or 0.0)
        for plan in ran
    ]
    gains = Belief.of(listed + riskier, timed).gains()
    if riskier and gains[-1] < _LEAST_GAIN:
        gains = gains[:-1]
    return (listed + riskier)[int(gains.argmax())].job if len(gains) else None
