"""What a study's measured runs change about its next search: the prices, and the plans that are ruled out."""

import math
import warnings
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.cost.calibration.fitting import Run, calibrate
from autopar.cost.estimate import Estimate, price
from autopar.errors import AutoparWarning, InputError
from autopar.graph.cache import digest
from autopar.hardware.calibration import Calibration, stated_calibration
from autopar.hardware.figures import GIB
from autopar.plan.resolving import plan_of
from autopar.plan.workload import Workload, workload_of
from autopar.search.measurement import Measurement
from autopar.search.study.family import MEASURED_SUFFIX, Family
from autopar.search.study.measurements import job_with, latest_entries, plan_key
from autopar.search.study.problem import check_same_problem, identity, prices_of

FITTED = "autopar:fitted"  # The system attribute of NAME@measured that keeps the last fit, and its key.
_CALIBRATION, _MARGIN = "cluster.calibration", "cluster.memory_margin"
_MEMORY_FACTORS = ("states", "activations", "logits")
_SHRINK, _MOST_SHRINKS = 0.98, 60
_MOST_MARGIN = 0.99


class LearnedWarning(AutoparWarning):
    """Tells that a study's measured runs have changed its prices or its list."""


@dataclass(frozen=True)
class Learned:
    stated: Job  # As the user gave it.
    job: Job  # As the search prices it.
    calibration: Calibration | None = None  # Fitted to the study's runs.
    failed: frozenset[str] = field(default_factory=frozenset)  # The keys of the plans whose last run failed.
    note: str | None = None  # Tells the user how the runs have changed the search.

    def has_failed(self, job: Job) -> bool:
        return bool(self.failed) and plan_key(job) in self.failed

    def announce(self) -> None:
        if self.note:
            warnings.warn(self.note, LearnedWarning, stacklevel=3)

    def undone(self, job: Job) -> Job:
        """A job of the search, with the calibration and the margin that the user gave."""
        if self.job is self.stated:
            return job
        cluster = self.stated.to_dict()["cluster"]
        return with_values(job, {key: cluster.get(key.partition(".")[2]) for key in (_CALIBRATION, _MARGIN)})

    def for_plan_that_ran(self, job: Job) -> tuple[Job, Estimate]:
        """The plan under the search's calibration, eased until it fits, as the run has shown that it does."""
        job = with_values(job, {_CALIBRATION: self.job.cluster.calibration})
        found = _estimate(job)
        for _ in range(_MOST_SHRINKS):
            if found.peak_memory_gib <= found.usable_memory_gib or not job.cluster.calibration:
                break
            old = stated_calibration(job.cluster.calibration)
            eased = {name: _SHRINK * old.factors.get(name, 1.0) for name in _MEMORY_FACTORS}
            job = with_values(job, {_CALIBRATION: replace(old, factors=old.factors | eased).to_dict()})
            found = _estimate(job)
        return job, found


def learn(workload: Workload, family: Family) -> Learned:
    """Applies the study's runs to the workload's job. A calibration file that the job names stands."""
    job, entries = workload.job, latest_entries(family, workload)
    if not entries:
        return Learned(job, job)
    for member in filter(None, family.members().values()):
        check_same_problem(family.name, member, identity(workload))
    failed = frozenset(key for key, entry in entries.items() if entry["result"]["status"] != "ok")
    left_out = f"; {_counted(len(failed), 'plan')} that failed will not be offered" * bool(failed)
    if isinstance(job.cluster.calibration, str):
        lowered = _below_failures(workload, runs_of(job, entries))
        limit_gib = workload_of(lowered).hardware.usable_bytes / GIB
        limit = f"; as a plan ran out of memory, the limit is {limit_gib:.3g} GiB" * (lowered is not job)
        note = f"prices follow cluster.calibration, and without it would follow the runs of {family.name}"
        return Learned(job, lowered, None, failed, note + limit + left_out)
    calibration = _fitted(job, family, entries)
    if calibration is None:
        note = f"no run of {family.name} has given a measurement{left_out}"
        return Learned(job, job, None, failed, note)
    note = f"prices are calibrated to {_counted(calibration.runs, 'measured run')} of {family.name}{left_out}"
    return Learned(job, with_values(job, {_CALIBRATION: calibration.to_dict()}), calibration, failed, note)


def runs_of(job: Job, entries: dict[str, dict[str, Any]]) -> list[Run]:
    """Also those outside the job's present space. A crash or a hang says nothing about a price."""
    runs = []
    for entry in entries.values():
        found = Measurement(**entry["result"])
        if found.status not in ("ok", "oom"):
            continue
        skew = {"training.expert_imbalance": max(found.expert_skew, 1)} if found.expert_skew else {}
        with suppress(InputError):  # The rules have changed since, or the run has no figure.
            ran = found.as_run(job_with(job, entry["values"] | skew))
            plan_of(workload := workload_of(ran))
            # A run that failed may have stopped short of its peak, which then says less than the failure.
            peak_gib = found.peak_memory_gib
            is_short = (
                found.status == "oom" and (peak_gib or 0) * GIB * _SHRINK < workload.hardware.memory_bytes
            )
            runs.append(
                Run(
                    job=ran,
                    step_time_s=found.step_time_s,
                    peak_memory_gib=None if is_short else peak_gib,
                    out_of_memory=found.status == "oom",
                )
            )
    return runs


def _fitted(job: Job, family: Family, entries: dict[str, dict[str, Any]]) -> Calibration | None:
    """The fit is kept in the study, so that it is made once, and all workers price with the same figures."""
    job = with_values(job, {_CALIBRATION: None})
    key, storage = digest([prices_of(workload_of(job)), entries]), family.storage
    study_id = None
    with suppress(KeyError):  # The runs of format 1 lie elsewhere until the first search has copied them.
        study_id = storage.get_study_id_from_name(family.sibling(MEASURED_SUFFIX))
        kept = storage.get_study_system_attrs(study_id)[FITTED]
        if kept["key"] == key:
            return Calibration.from_dict(kept["calibration"])
    if not (runs := runs_of(job, entries)):
        return None
    calibration = Calibration(**_rounded(asdict(calibrate(runs))))
    if study_id is not None:
        storage.set_study_system_attr(study_id, FITTED, {"key": key, "calibration": calibration.to_dict()})
    return calibration


def _rounded(value: Any) -> Any:
    """To the digits that mean something, since plan files show them."""
    if isinstance(value, dict):
        return {name: _rounded(item) for name, item in value.items()}
    return float(f"{value:.5g}") if isinstance(value, float) else value


def _below_failures(workload: Workload, runs: list[Run]) -> Job:
    """The job with a margin so wide that no plan fits which is as large as one that ran out of memory."""
    job, hardware = workload.job, workload.hardware
    failures = (_estimate(run.job) for run in runs if run.out_of_memory)
    # The allocator's cache gives way under a lower limit, so only the tensors count.
    tensors_gib = (each.peak_memory_gib - each.memory_breakdown_gib["allocator_slack"] for each in failures)
    excess_bytes = hardware.usable_bytes - _SHRINK * GIB * min(tensors_gib, default=math.inf)
    if excess_bytes < 1:
        return job
    margin = hardware.memory_margin + excess_bytes / hardware.memory_bytes
    return with_values(job, {_MARGIN: min(margin, _MOST_MARGIN)})


def _estimate(job: Job) -> Estimate:
    workload = workload_of(job)
    return price(workload, plan_of(workload))


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
