"""The run in another trainer's log, after checking that the log is of the job."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import median

from autopar.config.job import Job
from autopar.config.loading import with_full_rows
from autopar.cost.calibration.fitting import Run
from autopar.cost.calibration.log_formats import (
    OUT_OF_MEMORY,
    Line,
    LogFormat,
    Peak,
    Step,
    capacity_gib,
    plain_text,
)
from autopar.errors import AutoparWarning, InputError
from autopar.hardware.figures import GIB
from autopar.options.recompute import NONE
from autopar.plan.plan import Plan
from autopar.plan.resolving import plan_of
from autopar.plan.workload import Workload, workload_of

_WARM_UP_REPORTS = 2  # Of each launch. They hold compilation and the first allocations.
_SAME_CAPACITY = 0.12  # Data sheets round a device's memory, and some state it in GB.


@dataclass
class _Launch:
    """One start of the trainer. A log that was appended to after restarts has several."""

    first_line: int
    settings: dict[str, int | str] = field(default_factory=dict)
    steps: dict[int, list[Step]] = field(default_factory=lambda: defaultdict(list))  # From every rank.
    peaks: list[Peak] = field(default_factory=list)
    paused_after: set[int] = field(default_factory=set)
    last_step: int = 0
    reports_before_error: int | None = None

    @property
    def has_begun(self) -> bool:
        return bool(self.steps) or self.reports_before_error is not None

    @property
    def spans_many_steps(self) -> bool:
        return self.last_step - min(self.steps, default=0) >= _WARM_UP_REPORTS

    @property
    def is_out_of_memory(self) -> bool:
        """A run that went on had caught the error. One more report may only have been written late."""
        return self.reports_before_error is not None and len(self.steps) <= self.reports_before_error + 1

    def steady_steps(self, warm_up_reports: int) -> list[list[Step]]:
        """The reports that hold neither the warm-up nor a checkpoint."""
        pairs = list(pairwise(sorted(self.steps)))[warm_up_reports - 1 :]
        return [self.steps[number] for before, number in pairs if before not in self.paused_after]


def logged_run(job: Job, text: str, path: Path, log_format: LogFormat | None) -> Run:
    """Read the run in a trainer's log. In a log of no known format, only running out of memory counts."""
    if log_format and job.engine != log_format.engine:
        raise InputError(
            f"{path} is a log of {log_format.engine}, but the job's engine is {job.engine}; "
            f"give the job that was trained, with engine: {log_format.engine}"
        )
    job = with_full_rows(job)  # These trainers fill every row.
    workload = workload_of(job)
    plan, text = plan_of(workload), plain_text(text)
    _check_capacity(workload, text, path)
    launches = _of_the_job(_launches(text, log_format), workload, plan, path)
    times_s = list(_times_s(launches, workload, plan, _WARM_UP_REPORTS))
    # A short log does with its second report, unless that is of the second step alone.
    if not times_s:
        times_s = list(_times_s([each for each in launches if each.spans_many_steps], workload, plan, 1))
    step_time_s = median(times_s) if times_s else None
    if launches and launches[-1].is_out_of_memory:
        return Run(job=job, step_time_s=step_time_s, out_of_memory=True)
    if step_time_s is None:
        raise InputError(
            f"{path} has no out-of-memory error, and no report of a step that is clear of the warm-up and "
            f"of checkpoints; train until it has printed {_WARM_UP_REPORTS + 1} reports or more"
        )
    peaks = [peak for launch in launches if not launch.is_out_of_memory for peak in launch.peaks]
    return Run(job=job, step_time_s=step_time_s, peak_memory_gib=_peak_gib(peaks, plan, path))


def _launches(text: str, log_format: LogFormat | None) -> list[_Launch]:
    launches = [_Launch(1)]
    for number, printed in enumerate(text.split("\n"), 1):
        line = log_format.read(printed) if log_format else Line()
        if line.settings and launches[-1].has_begun:
            launches.append(_Launch(number))
        launch = launches[-1]
        launch.settings |= line.settings
        launch.peaks += line.peaks
        for step in line.steps:
            launch.steps[step.number].append(step)
            launch.last_step = max(launch.last_step, step.number)
        if line.pauses:
            launch.paused_after.add(launch.last_step)
        if OUT_OF_MEMORY.search(printed):
            launch.reports_before_error = len(launch.steps)
    return [launch for launch in launches if launch.has_begun]


def _of_the_job(launches: list[_Launch], workload: Workload, plan: Plan, path: Path) -> list[_Launch]:
    """A log may hold earlier attempts with other settings. One that holds nothing else is refused."""
    causes = ["; ".join(_contradictions(launch, workload, plan)) for launch in launches]
    kept = [launch for launch, cause in zip(launches, causes, strict=True) if not cause]
    if launches and not kept:
        raise InputError(
            f"{path} is not of this job: {causes[-1]}. Give the plan that was trained, which "
            "`autopar import` writes from the trainer's settings, or correct the job with --set"
        )
    for launch, cause in zip(launches, causes, strict=True):
        if cause:
            _warn(f"{path}: the launch from line {launch.first_line} is left out, as {cause}")
    if kept and not any(launch.settings for launch in kept):
        _warn(f"{path} lacks the trainer's first lines, so nothing shows that it is of the job's plan")
    return kept


def _contradictions(launch: _Launch, workload: Workload, plan: Plan) -> Iterator[str]:
    batch, logged = workload.global_batch_size, dict(launch.settings)
    expected = vars(plan) | {
        "devices": plan.devices,
        "global_batch_size": batch,
        "seq_len": workload.seq_len,
        "tokens_per_step": batch * workload.seq_len,
        "recompute": "off" if set(plan.recompute) == {NONE.name} else "on",
        # In a pipeline, torchtitan's local batch is that of one run of the schedule.
        "local_batch_size": plan.micro_batch_size
        * (plan.micro_batches_per_run(batch) if plan.pp_size > 1 else 1),
    }
    sizes = {step.global_batch_size for steps in launch.steps.values() for step in steps} - {None}
    if sizes:  # While Megatron ramps its batch up, the reports of the job's size count.
        logged["global_batch_size"] = batch if batch in sizes else max(filter(None, sizes), default=0)
    for name, value in logged.items():
        if value != expected[name]:
            yield f"it has {name} {value}, and the job {expected[name]}"


def _check_capacity(workload: Workload, text: str, path: Path) -> None:
    logged_gib, gib = capacity_gib(text), workload.hardware.memory_bytes / GIB
    is_stated = workload.job.cluster.memory_gib is not None
    if logged_gib and not is_stated and not math.isclose(logged_gib, gib, rel_tol=_SAME_CAPACITY):
        raise InputError(
            f"{path} is of a device with {logged_gib:g} GiB, but {workload.hardware.device} has {gib:.3g}; "
            "correct cluster.device, or state cluster.memory_gib"
        )


def _times_s(launches: list[_Launch], workload: Workload, plan: Plan, warm_up: int) -> Iterator[float]:
    """Yield one step time for each steady report, however many ranks printed it."""
    tokens_per_device = workload.global_batch_size * workload.seq_len / plan.devices
    for steps in (steps for launch in launches for steps in launch.steady_steps(warm_up)):
        times_s = [
            step.time_s or tokens_per_device / (step.tokens_per_device_s or 1)
            for step in steps
            if (step.time_s or step.tokens_per_device_s)
            and step.global_batch_size in (None, workload.global_batch_size)
        ]
        if times_s:
            yield median(times_s)


def _peak_gib(peaks: list[Peak], plan: Plan, path: Path) -> float | None:
    """Return the peak, or None if the log may have missed it. Too low a figure would pass plans that fail."""
    # The optimizer's states are made as the first step ends, so only a later step holds them all through.
    steady = [peak for peak in peaks if peak.step > 1]
    ranks_per_stage = plan.devices // plan.pp_size  # In both trainers, pp is the outermost axis.
    stages = {peak.rank // ranks_per_stage for peak in steady if peak.rank is not None}
    most_ranks = max(Counter(peak.step for peak in steady if peak.rank is None).values(), default=0)
    if len(stages) >= plan.pp_size or most_ranks > plan.devices - ranks_per_stage:
        return max(peak.gib for peak in steady) or None
    if peaks:
        lack = "may not cover every pipeline stage" if steady else "are of the first step only"
        _warn(f"{path}: its memory reports {lack}, so its peak is not used")
    return None


def _warn(message: str) -> None:
    warnings.warn(message, AutoparWarning, stacklevel=4)
