"""Running a study until its answer is proven, or its budget is spent."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from optuna.samplers import BaseSampler

from autopar.config.job import Job
from autopar.config.loading import as_job
from autopar.cost.assumptions import warn_of_assumptions
from autopar.errors import InputError, NoPlanFitsError
from autopar.plan.workload import workload_of
from autopar.search.advice import no_fit_error
from autopar.search.branch import Layout
from autopar.search.frontier import Frontier, IsTaken
from autopar.search.result import RankedPlan, SearchResult, opt_in_gains, plain_fsdp, ranked, unsupported_axes
from autopar.search.risk import riskier_plan, safest_frontier
from autopar.search.shortlist import Found
from autopar.search.space.space import space_of
from autopar.search.study.family import Family, base_name
from autopar.search.study.learning import Learned, learn
from autopar.search.study.ledger import MOST_DEATHS, DisplacedError, Ledger
from autopar.search.study.problem import default_name
from autopar.search.study.samplers import sampler_source
from autopar.search.study.storage import database_errors, open_storage, quiet_optuna

DEFAULT_TOP = 5
UNGUIDED_TRIALS = 200  # The default budget of the samplers that cannot aim at a proof.
_PATIENCE_S = 5.0  # For another worker's last trials, before they are solved here too.
Progress = Callable[[int, float | None, float | None], None]


class SearchInterrupted(KeyboardInterrupt):
    """Ctrl-C, with what the search had found by then."""

    def __init__(self, result: SearchResult) -> None:
        self.result = result


def search(
    job: Job,
    *,
    study: str | None = None,
    storage: str | None = None,
    trials: int | None = None,
    top: int = DEFAULT_TOP,
    sampler: str | BaseSampler = "bound",
    exhaustive: bool = False,
    progress: Progress | None = None,
) -> SearchResult:
    """Start or resume the job's study, and return its best plans.

    `storage` is a database URL, a journal file, a folder of journals (by default `studies`), or
    `memory`. `trials` is the total, earlier runs included. `sampler` is `bound`, `tpe`, `random` or any
    Optuna sampler. `progress(trials, best_s, bound_s)` is called as trials finish. Raises `NoPlanFitsError`
    when it is proven that nothing fits. If the study has measured runs, plans are priced with a calibration
    that is fitted to them, which each plan's job then holds, and no plan that failed is listed.
    """
    for flag, value in (("--trials", trials), ("--top", top)):
        if value is not None and value < 1:
            raise InputError(f"{flag} is {value}, but it must be at least 1")
    if study == "":
        raise InputError("--study is empty; give a name, or leave it out")
    job, guide, location = as_job(job), sampler_source(sampler), None if storage is None else str(storage)
    space, workload = space_of(job), workload_of(job)
    name, priced = base_name(study or default_name(workload)), 0
    budget = UNGUIDED_TRIALS if trials is None and guide and not exhaustive else trials
    with quiet_optuna(), database_errors(location):
        opened, ledger = open_storage(location, name), None
        learned = learn(workload, Family(opened, name))
        frontier = safest_frontier(learned.job, space, top + len(learned.failed))
        warn_of_assumptions(frontier.workload)
        learned.announce()
        while ledger is None:
            try:
                ledger = Ledger(opened, name, frontier, guide)
                with ledger.watched():
                    for count, bound_s in _trials(ledger, budget, exhaustive):
                        priced += count
                        if progress:
                            best_s = next((found.step_time_s for found in frontier.best()), None)
                            progress(ledger.finished, best_s, bound_s)
            except DisplacedError as displaced:
                name, frontier, ledger = displaced.archive, frontier.with_chance(frontier.chance), None
                opened = open_storage(location, name)
            except KeyboardInterrupt:
                if ledger is None:
                    raise
                with suppress(KeyError):  # The last trial may have been stored, but not yet read back.
                    ledger.sync()
                result = _result(ledger, learned, top, priced, frontier.lowest_bound_s())
                raise SearchInterrupted(result) from None
    is_open = frontier.next_by_bound() is not None
    if not (is_open or frontier.best()):
        raise no_fit_error(learned.job, frontier)
    result = _result(ledger, learned, top, priced, frontier.lowest_bound_s() if is_open else None)
    if not (is_open or result.plans):
        raise NoPlanFitsError(
            f"every plan of the study {name} failed when it was measured; "
            "`autopar measure` shows why, and with --retry runs them again"
        )
    return result


def _result(ledger: Ledger, learned: Learned, top: int, priced: int, lowest_s: float | None) -> SearchResult:
    """`lowest_s` bounds the untried layouts. It is None once none of them can enter the list."""
    frontier, listed = ledger.frontier, offered(ledger.frontier, learned)[:top]
    best = [found for found, _ in listed]
    riskier = riskier_plan(frontier) if lowest_s is None else None

    def unless_failed(plan: RankedPlan | None) -> RankedPlan | None:
        return None if plan is None or learned.has_failed(plan.job) else plan

    return SearchResult(
        study=ledger.study.study_name,
        trials=ledger.finished,
        plans_priced=priced,
        optimal=lowest_s is None and frontier.is_exact,
        gap=None if not best else 0.0 if lowest_s is None else max(1 - lowest_s / best[0].step_time_s, 0.0),
        plans=[plan for _, plan in listed],
        min_fit_probability=min([frontier.chance, *(plan.estimate.fit_probability for _, plan in listed)]),
        riskier=unless_failed(ranked(riskier)) if riskier else None,
        baseline=unless_failed(plain_fsdp(frontier.workload.job, frontier.chance)),
        unsupported=unsupported_axes(frontier.workload),
        opt_in_gains=[gain for gain in opt_in_gains(best) if not learned.has_failed(gain.job)],
    )


def offered(frontier: Frontier, learned: Learned) -> list[tuple[Found, RankedPlan]]:
    """The frontier's best plans, without those that have failed."""
    listed = ((found, ranked(found)) for found in frontier.best())
    return [(found, plan) for found, plan in listed if not learned.has_failed(plan.job)]


def _trials(ledger: Ledger, budget: int | None, exhaustive: bool) -> Iterator[tuple[int, float | None]]:
    """Runs them. Gives each one's count of plans, and its bound where that says how near the end is."""
    frontier, idle_since = ledger.frontier, time.monotonic()
    unclaimed = (layout for layout in frontier.untried() if not ledger.is_taken(layout.key))

    def next_open(is_taken: IsTaken) -> Layout | None:
        if exhaustive:
            return next((layout for layout in frontier.untried() if not is_taken(layout.key)), None)
        return frontier.next_by_bound(is_taken)

    while ledger.has_waiting or budget is None or frontier.tried < budget:
        if ledger.guide and ledger.guide.is_exhausted:
            return
        layout = None
        if not ledger.has_waiting and (budget is None or frontier.tried + len(ledger.running) < budget):
            # After one pass of an exhaustive search, only what other workers have let go of is left.
            layout = (exhaustive and next(unclaimed, None)) or next_open(ledger.is_taken)
        if layout or ledger.has_waiting:
            finished = ledger.finished
            priced, idle_since = ledger.run(layout, budget, prices_all=exhaustive), time.monotonic()
            ledger.sync()
            if ledger.finished == finished:  # It gave way to another worker, which may have done the same.
                time.sleep(random.SystemRandom().uniform(0, 0.01))
            yield priced, layout.bound_s if layout and not exhaustive else None
            continue
        claimed = next_open(lambda key: ledger.deaths[key] >= MOST_DEATHS)
        if claimed is None:
            return
        if time.monotonic() - idle_since > _PATIENCE_S:
            frontier.record(claimed, claimed.solve(prices_all=exhaustive))
        else:
            time.sleep(0.02)
        ledger.sync()
