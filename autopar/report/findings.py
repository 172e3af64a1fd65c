"""All that a study has found, gathered for its report."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.plan.plan import Plan
from autopar.search.changes import totals_of
from autopar.search.frontier import Found
from autopar.search.measurements import MeasuredPlan
from autopar.search.result import RankedPlan, plain_fsdp, ranked
from autopar.search.sizing import settle
from autopar.search.storage import IN_MEMORY
from autopar.search.stored import StoredStudy, stored_plan


@dataclass(frozen=True)
class Trial:
    plan: Plan
    step_time_s: float
    peak_memory_gib: float


@dataclass(frozen=True, kw_only=True)
class Findings:
    job: Job
    study: str
    winner: RankedPlan  # the one that `apply` writes
    best: list[RankedPlan]  # by estimate
    baseline: RankedPlan | None
    is_proven: bool
    trials: list[Trial]
    unfit_trials: int  # layouts in which no plan fits, and so without a time
    measured: list[MeasuredPlan]


def findings_of(job: Job, study: str | None, storage: str | None) -> Findings:
    winner = stored_plan(job, study, storage, 1)
    if job.accelerator.offload is None and winner.job.accelerator.offload:  # the search's last resort
        job = with_values(job, {"accelerator.offload": True})
    stored = StoredStudy(job, study, storage)
    frontier = stored.frontier
    if storage == IN_MEMORY:  # which kept nothing of the search above
        settle(frontier)
    return Findings(
        job=job,
        study=stored.name,
        winner=winner,
        best=[ranked(found, job) for found in frontier.best()],
        baseline=plain_fsdp(job),
        is_proven=frontier.next_by_bound() is None and frontier.is_exact,
        trials=list(_trials(frontier.found)),
        unfit_trials=frontier.tried - len(frontier.found),
        measured=stored.measured(),
    )


def _trials(found: list[Found]) -> Iterator[Trial]:
    """A study stores no memory, so it is priced here."""
    by_branch = sorted(found, key=lambda one: one.candidate.branch.prefix)
    for branch, group in groupby(by_branch, key=lambda one: one.candidate.branch):
        plans = [one.plan for one in group]
        for plan, totals in zip(plans, totals_of(branch.workload, plans, branch.ops), strict=True):
            yield Trial(plan, totals.step_time_s, totals.peak_memory_gib)
