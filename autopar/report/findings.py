"""All that a study has found, gathered for its report."""

from dataclasses import dataclass

from autopar.analysis.tradeoff import leaner_plans
from autopar.config.job import Job
from autopar.search.result import RankedPlan, plain_fsdp
from autopar.search.shortlist import Found
from autopar.search.study.measurements import MeasuredPlan
from autopar.search.study.running import offered
from autopar.search.study.storage import IN_MEMORY
from autopar.search.study.stored import StoredStudy, stored_plan


@dataclass(frozen=True, kw_only=True)
class Findings:
    job: Job
    study: str
    winner: RankedPlan  # the one that `apply` writes
    best: list[RankedPlan]  # by estimate
    baseline: RankedPlan | None
    is_proven: bool
    trials: list[Found]
    leaner: list[Found]  # the fastest plans under lower memory limits
    unfit_trials: int  # layouts in which no plan fits, and so without a time
    measured: list[MeasuredPlan]


def findings_of(job: Job, study: str | None, storage: str | None) -> Findings:
    winner = stored_plan(job, study, storage, 1)
    stored = StoredStudy(job, study, storage)
    frontier = stored.frontier
    if storage == IN_MEMORY:  # which kept nothing of the search above
        frontier.settle()
    return Findings(
        job=job,
        study=stored.name,
        winner=winner,
        best=[plan for _, plan in offered(frontier, stored.learned)],
        baseline=plain_fsdp(stored.learned.job),
        is_proven=frontier.next_by_bound() is None and frontier.is_exact,
        trials=frontier.shortlist.found,
        leaner=leaner_plans(stored.learned.job, winner.estimate.peak_memory_gib),
        unfit_trials=frontier.tried - len(frontier.shortlist.found),
        measured=stored.measured(),
    )
