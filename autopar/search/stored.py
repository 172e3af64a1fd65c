"""The ranked plans that a study already holds."""

import warnings

from autopar.config.job import Job
from autopar.errors import AutoparWarning, InputError, suggest
from autopar.search.frontier import Frontier
from autopar.search.ledger import Ledger
from autopar.search.problem import default_name, pricing_key
from autopar.search.result import RankedPlan, ranked
from autopar.search.samplers import BoundOrderedSampler
from autopar.search.space import space_of
from autopar.search.storage import database_errors, open_storage
from autopar.search.study import DEFAULT_TOP, quiet_optuna, search


def stored_plan(job: Job, study: str | None, storage: str | None, rank: int) -> RankedPlan:
    """The job's own study is searched first if it holds no current plan of that rank."""
    space = space_of(job)
    frontier = Frontier(job, space, max(rank, DEFAULT_TOP))
    name = study or default_name(frontier.workload)
    with quiet_optuna(), database_errors(storage):
        opened = open_storage(storage, name)
        names = [known.study_name for known in opened.get_all_studies()]
        if study and study not in names:
            hint = f"{suggest(study, names)} Otherwise, s" if names else "s"
            raise InputError(
                f"there is no study {study!r}; {hint}tart it with `autopar search JOB --study NAME`"
            )
        Ledger(opened, name, frontier, BoundOrderedSampler(frontier), pricing_key(frontier.workload, space))
    best = frontier.best()
    if len(best) < rank:
        plans = search(job, study=study, storage=storage, top=frontier.top).plans
        if len(plans) < rank:
            raise InputError(
                f"--rank is {rank}, but only {len(plans)} plans fit; choose from 1 to {len(plans)}"
            )
        return plans[rank - 1]
    lowest = frontier.next_by_bound()
    if lowest and lowest.bound_s < best[rank - 1].step_time_s:
        message = f"the study {name} is unfinished, so a better plan may exist; `autopar search` resumes it"
        warnings.warn(message, AutoparWarning, stacklevel=2)
    return ranked(best[rank - 1], job)
