"""What one timed run of a plan showed. It stands apart from the study, so that ranks need no Optuna."""

from dataclasses import dataclass

from autopar.config.job import Job
from autopar.config.loading import with_full_rows


@dataclass(frozen=True, kw_only=True)
class Measurement:
    status: str  # ok, oom, crash or hang.
    step_time_s: float | None = None
    peak_memory_gib: float | None = None
    expert_skew: float | None = None  # The busiest ep rank's tokens over an even share.
    steps: int = 0
    reason: str | None = None  # Of a failure.
    lengths: str | None = None  # The fingerprint of the rows' lengths; None if every row was full.

    def as_run(self, job: Job) -> Job:
        """The job whose price this can be compared with. Runs of full rows count for any data."""
        return job if self.lengths else with_full_rows(job)

    def describe(self) -> str:
        if self.status != "ok":
            return f"{self.status}: {self.reason}"
        figures = (
            self.step_time_s and f"{self.step_time_s:.4g} s a step",
            self.peak_memory_gib and f"{self.peak_memory_gib:.4g} GiB",
            self.expert_skew and f"expert skew {self.expert_skew:.2f}",
        )
        return ", ".join(str(figure) for figure in figures if figure)
