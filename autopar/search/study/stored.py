"""The ranked plans that a study already holds."""

import math
from dataclasses import replace
from itertools import takewhile

from autopar.config.job import Job
from autopar.errors import InputError, NoPlanFitsError, suggest
from autopar.plan.workload import workload_of
from autopar.search.result import RankedPlan
from autopar.search.risk import safest_frontier
from autopar.search.space.space import space_of
from autopar.search.study.family import Family, base_name
from autopar.search.study.learning import Learned, learn
from autopar.search.study.ledger import DisplacedError, Ledger
from autopar.search.study.measurements import MeasuredPlan, plan_key
from autopar.search.study.problem import default_name
from autopar.search.study.running import DEFAULT_TOP, offered, search
from autopar.search.study.storage import database_errors, open_storage, quiet_optuna


class StoredStudy:
    """The job's own study is started if there is none; one that the user names must exist."""

    def __init__(self, job: Job, study: str | None, storage: str | None, top: int = DEFAULT_TOP) -> None:
        self.job, self._study, self._storage = job, study, storage
        space, workload = space_of(job), workload_of(job)
        self.name = base_name(study or default_name(workload))
        with quiet_optuna(), database_errors(storage):
            opened = open_storage(storage, self.name)
            names = {base_name(known.study_name) for known in opened.get_all_studies()}
            if study and self.name not in names:
                hint = f"{suggest(study, names)} Otherwise, s" if names else "s"
                raise InputError(
                    f"there is no study {study!r}; {hint}tart it with `autopar search JOB --study NAME`"
                )
            self.learned = learn(workload, Family(opened, self.name))
            size = max(top, DEFAULT_TOP) + len(self.learned.failed)
            self.frontier = safest_frontier(self.learned.job, space, size)
            try:
                ledger = Ledger(opened, self.name, self.frontier)
            except DisplacedError as displaced:
                self.name, self.frontier = displaced.archive, self.frontier.with_chance(self.frontier.chance)
                ledger = Ledger(open_storage(storage, self.name), self.name, self.frontier)
        self.measurements, self._has_waiting = ledger.measurements, ledger.has_waiting

    def measured(self) -> list[MeasuredPlan]:
        """The fastest first, and failures last. Each is priced as the job stands, without the study's fit."""
        with database_errors(self._storage):
            return self.measurements.within(self.frontier, self.learned.undone)

    def priced(self, count: int) -> list[RankedPlan]:
        """The best by estimate. The study is finished first, since it may have been searched in part."""
        frontier = self.frontier
        plans = [] if frontier.next_by_bound() or self._has_waiting else offered(frontier, self.learned)
        if len(plans) < count:
            top = max(count, frontier.shortlist.size - len(self.learned.failed))
            return search(self.job, study=self._study, storage=self._storage, top=top).plans
        self.learned.announce()
        return [plan for _, plan in plans[:count]]


def stored_plan(job: Job, study: str | None, storage: str | None, rank: int) -> RankedPlan:
    """Plans that ran rank by measured time, ahead of all others that are not clearly faster.

    The others rank by estimate, and one that failed never does.
    """
    stored = StoredStudy(job, study, storage, rank)
    ran = [_repriced(plan, stored.learned) for plan in stored.measured() if plan.has_run_within_limit]
    with database_errors(storage):
        known = stored.measurements.by_key()
    try:
        priced = stored.priced(rank + len(known) - len(stored.learned.failed))
    except NoPlanFitsError:
        if not ran:  # A plan that ran stands, whatever the estimates say.
            raise
        priced = []
    others = [plan for plan in priced if not known or plan_key(plan.job) not in known]
    faster = list(takewhile(lambda plan: ran and _is_clearly_faster(plan, ran[0]), others))
    plans = [*faster, *ran, *others[len(faster) :]]
    if not plans:
        raise NoPlanFitsError(
            f"every plan of the study {stored.name} failed or was over the memory limit when it was "
            "measured; `autopar measure` shows why, and with --retry runs the failed ones again"
        )
    if len(plans) < rank:
        raise InputError(f"--rank is {rank}, but only {len(plans)} plans fit; choose from 1 to {len(plans)}")
    return plans[rank - 1]


def _repriced(plan: MeasuredPlan, learned: Learned) -> MeasuredPlan:
    job, estimate = learned.for_plan_that_ran(plan.job)
    return replace(plan, job=job, estimate=estimate)


def _is_clearly_faster(plan: RankedPlan, ran: MeasuredPlan) -> bool:
    """Even at the slow end of its range. `train` records any plan, so one that ran need not be a good one."""
    return plan.estimate.step_time_range_s[1] < min(
        ran.estimate.step_time_s, ran.measurement.step_time_s or math.inf
    )
