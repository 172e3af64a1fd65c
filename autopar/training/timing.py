"""A run's step time and peak memory, as they are passed on to its study."""

from typing import Protocol

from autopar.config.job import Job
from autopar.training.feedback import StepRecord, warn

_TIMED_STEPS = 20  # A run is reported after this many, since it may be killed at any time.


class Recorder(Protocol):
    def record_steps(self, job: Job, times_s: list[float], peak_gib: float) -> None:
        """Begins to record a run that is going well, and returns at once."""

    def wait(self) -> None:
        """Waits a bounded time for what was begun."""


class Timing:
    def __init__(self, job: Job, recorder: Recorder | None) -> None:
        self._job, self._recorder = job, recorder
        self._times_s: list[float] = []
        self._peak_gib = 0.0
        self._reported: tuple[int, float] = (0, 0.0)

    def withhold(self, reason: str) -> None:
        if self._recorder:
            warn(f"this run's speed is not recorded in the study {self._job.search.study}: {reason}")
        self._recorder = None

    def add(self, record: StepRecord) -> None:
        self._peak_gib = max(self._peak_gib, record.peak_memory_gib)
        if not record.slowed:
            self._times_s.append(record.step_time_s)
            if len(self._times_s) == _TIMED_STEPS:
                self._report()

    def finish(self) -> None:
        """Reports a short run, or a long one again if that now says more."""
        steps, peak_gib = self._reported
        if self._times_s and (len(self._times_s) > 2 * steps or self._peak_gib > peak_gib):
            self._report()
        if self._recorder:
            self._recorder.wait()

    def _report(self) -> None:
        self._reported = len(self._times_s), self._peak_gib
        if self._recorder:
            self._recorder.record_steps(self._job, self._times_s, self._peak_gib)
