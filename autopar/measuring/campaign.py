"""Running a study's best plans one at a time, with a new calibration and a new ranking after each."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.cost.calibration.fitting import Run, calibrate
from autopar.errors import InputError, NoPlanFitsError
from autopar.hardware.calibration import Calibration
from autopar.plan.workload import workload_of
from autopar.search.describing import describe_plan
from autopar.search.result import RankedPlan
from autopar.search.study.measurements import MeasuredPlan, Measurement, plan_key
from autopar.search.study.running import search
from autopar.search.study.storage import IN_MEMORY, database_errors
from autopar.search.study.stored import StoredStudy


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
    """Its only state is the study's measurements, so a campaign that was killed goes on as it would have."""
    if storage == IN_MEMORY:
        raise InputError("--storage memory would lose the measured runs; name a folder or a database")
    started, new_runs = time.monotonic(), 0
    stored = StoredStudy(job, study, storage)
    plans = stored.measured()
    retries = [plan.job for plan in plans if budget.retries and plan.measurement.status != "ok"]
    while True:
        calibration = _recalibrated(plans, calibration_path)
        ranking = (
            with_values(job, {"cluster.calibration": str(calibration_path.absolute())})
            if calibration
            else job
        )
        is_retry = bool(retries)
        due = retries.pop(0) if retries else _next_due(ranking, stored, storage, budget.top)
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
        measurement = run(due if lengths else with_values(due, {"data": {"packing": due.data.packing}}))
        measurement = replace(measurement, lengths=lengths.fingerprint if lengths else None)
        with database_errors(storage):
            stored.measurements.add(due, measurement)
        tell(f"  {measurement.describe()}")
        plans, new_runs = stored.measured(), new_runs + 1


def _recalibrated(plans: list[MeasuredPlan], path: Path) -> Calibration | None:
    """A crash or a hang says nothing about a price."""
    runs = [
        Run(
            job=with_values(found.as_run(plan.job), {"training.expert_imbalance": max(found.expert_skew, 1)})
            if found.expert_skew
            else found.as_run(plan.job),
            step_time_s=found.step_time_s,
            peak_memory_gib=found.peak_memory_gib,
            out_of_memory=found.status == "oom",
        )
        for plan in plans
        if (found := plan.measurement).status in ("ok", "oom")
    ]
    if not runs:
        return None
    calibration = calibrate(runs)
    calibration.save(path)
    return calibration


def _next_due(job: Job, stored: StoredStudy, storage: str | None, top: int) -> Job | None:
    """The best that has not run, among the `top` best that have not failed."""
    with database_errors(storage):
        known = stored.measurements.by_key()
    failed = {key for key, found in known.items() if found.status != "ok"}
    plans: list[RankedPlan]
    try:
        plans = search(job, study=stored.name, storage=storage, top=top + len(failed)).plans
    except NoPlanFitsError:
        if not known:
            raise
        return None
    best = [plan.job for plan in plans if plan_key(plan.job) not in failed][:top]
    return next((job for job in best if plan_key(job) not in known), None)
