"""The ranked plans that a study already holds."""

from contextlib import suppress

from autopar.config.job import Job
from autopar.errors import InputError, NoPlanFitsError, suggest
from autopar.search.result import RankedPlan, ranked
from autopar.search.risk import safest_frontier
from autopar.search.space.space import space_of
from autopar.search.study.family import base_name
from autopar.search.study.ledger import DisplacedError, Ledger
from autopar.search.study.measurements import MeasuredPlan, plan_key
from autopar.search.study.problem import default_name
from autopar.search.study.running import DEFAULT_TOP, search
from autopar.search.study.storage import database_errors, open_storage, quiet_optuna


class StoredStudy:
    """The job's own study is started if there is none; one that the user names must exist."""

    def __init__(self, job: Job, study: str | None, storage: str | None, top: int = DEFAULT_TOP) -> None:
        self.job, self._study, self._storage = job, study, storage
        self.frontier = safest_frontier(job, space_of(job), max(top, DEFAULT_TOP))
        self.name = base_name(study or default_name(self.frontier.workload))
        with quiet_optuna(), database_errors(storage):
            opened = open_storage(storage, self.name)
            names = {base_name(known.study_name) for known in opened.get_all_studies()}
            if study and self.name not in names:
                hint = f"{suggest(study, names)} Otherwise, s" if names else "s"
                raise InputError(
                    f"there is no study {study!r}; {hint}tart it with `autopar search JOB --study NAME`"
                )
            try:
                ledger = Ledger(opened, self.name, self.frontier)
            except DisplacedError as displaced:
                self.name, self.frontier = displaced.archive, self.frontier.with_chance(self.frontier.chance)
                ledger = Ledger(open_storage(storage, self.name), self.name, self.frontier)
        self.measurements, self._has_waiting = ledger.measurements, ledger.has_waiting

    def measured(self) -> list[MeasuredPlan]:
        """The fastest first, and failures last."""
        with database_errors(self._storage):
            return self.measurements.within(self.frontier)

    def priced(self, count: int) -> list[RankedPlan]:
        """The best by estimate. The study is finished first, since it may have been searched in part."""
        frontier = self.frontier
        if len(frontier.best()) < count or frontier.next_by_bound() or self._has_waiting:
            top = max(count, frontier.shortlist.size)
            return search(self.job, study=self._study, storage=self._storage, top=top).plans
        return [ranked(found) for found in frontier.best()[:count]]


def stored_plan(job: Job, study: str | None, storage: str | None, rank: int) -> RankedPlan:
    """Plans that ran rank first, by measured time, then the rest by estimate. One that failed never does."""
    stored = StoredStudy(job, study, storage, rank)
    plans: list[RankedPlan] = [plan for plan in stored.measured() if _ran_within_limit(plan)]
    with database_errors(storage):
        known = stored.measurements.by_key()
    if len(plans) < rank:
        priced = stored.priced(rank - len(plans) + len(known))
        plans += [plan for plan in priced if not known or plan_key(plan.job) not in known]
    else:
        with suppress(NoPlanFitsError):  # A plan that ran stands, whatever the estimates say.
            stored.priced(1)  # After a new calibration, this gives the study its winner again.
    if not plans and known:
        raise NoPlanFitsError(
            f"every plan of the study {stored.name} failed when it was measured; "
            "`autopar measure` shows why, and with --retry runs them again"
        )
    if len(plans) < rank:
        raise InputError(f"--rank is {rank}, but only {len(plans)} plans fit; choose from 1 to {len(plans)}")
    return plans[rank - 1]


def _ran_within_limit(plan: MeasuredPlan) -> bool:
    found = plan.measurement
    return found.status == "ok" and (found.peak_memory_gib or 0) <= plan.estimate.usable_memory_gib
