"""Running a study until its answer is proven, or its budget is spent."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import optuna

from autopar.config.job import Job
from autopar.config.loading import as_job, with_values
from autopar.cost.assumptions import warn_of_assumptions
from autopar.errors import InputError
from autopar.search.advice import has_a_fit, no_fit_error
from autopar.search.frontier import Candidate, Frontier, Key
from autopar.search.ledger import MOST_DEATHS, Ledger
from autopar.search.problem import default_name, pricing_key
from autopar.search.result import SearchResult, plain_fsdp, ranked
from autopar.search.samplers import BoundOrderedSampler, LayoutSampler, sampler_named
from autopar.search.space import space_of
from autopar.search.storage import database_errors, open_storage

DEFAULT_TOP = 5
UNGUIDED_TRIALS = 200  # the default budget of the samplers that cannot aim at a proof
_PATIENCE_S = 5.0  # for another worker's last trials, before solving them here too
_OFFLOAD = {"accelerator.offload": True}  # slow, so left free it is only a last resort
Progress = Callable[[int, float | None, float | None], None]


def search(
    job: Job,
    *,
    study: str | None = None,
    storage: str | None = None,
    trials: int | None = None,
    top: int = DEFAULT_TOP,
    sampler: str = "bound",
    exhaustive: bool = False,
    progress: Progress | None = None,
) -> SearchResult:
    """Start or resume the job's study, and return its best plans.

    `storage` is a database URL, a journal file, a folder of journals (by default `studies`), or
    `memory`. `trials` is the total, earlier runs included. `progress(trials, best_s, bound_s)` is
    called as trials finish. Raises `NoPlanFitsError` when it is proven that nothing fits.
    """
    for name, value in (("--trials", trials), ("--top", top)):
        if value is not None and value < 1:
            raise InputError(f"{name} is {value}, but it must be at least 1")
    if study == "":
        raise InputError("--study is empty; give a name, or leave it out")
    job = as_job(job)
    sampler_class, space = sampler_named(sampler), space_of(job)
    frontier = Frontier(job, space, top)
    warn_of_assumptions(frontier.workload)
    name, location = study or default_name(frontier.workload), None if storage is None else str(storage)
    if trials is None and not exhaustive and sampler_class is not BoundOrderedSampler:
        trials = UNGUIDED_TRIALS
    with quiet_optuna(), database_errors(location):
        proposer = sampler_class(frontier)
        ledger = Ledger(
            open_storage(location, name), name, frontier, proposer, pricing_key(frontier.workload, space)
        )
        priced = 0
        for count, bound_s in _trials(ledger, proposer, trials, exhaustive):
            priced += count
            if progress:
                progress(ledger.finished, frontier.best_s, bound_s)
    best, lowest = frontier.best(), frontier.next_by_bound()
    if not best and lowest is None:
        if (
            job.accelerator.offload is None
            and not frontier.workload.hardware.is_cpu
            and has_a_fit(job, _OFFLOAD)
        ):
            return search(
                with_values(job, _OFFLOAD),
                study=study,
                storage=storage,
                trials=trials,
                top=top,
                sampler=sampler,
                exhaustive=exhaustive,
                progress=progress,
            )
        raise no_fit_error(job, frontier)
    return SearchResult(
        study=name,
        trials=ledger.finished,
        plans_priced=priced,
        optimal=lowest is None and frontier.is_exact,
        gap=None if not best else max(1 - lowest.bound_s / best[0].step_time_s, 0.0) if lowest else 0.0,
        plans=[ranked(found, job) for found in best],
        baseline=plain_fsdp(job),
    )


def _trials(
    ledger: Ledger, sampler: LayoutSampler, trials: int | None, exhaustive: bool
) -> Iterator[tuple[int, float | None]]:
    """Runs them. Gives each one's count of plans, and its bound where that says how near the end is."""
    frontier, idle_since = ledger.frontier, time.monotonic()
    unclaimed = (candidate for candidate in frontier.untried() if not ledger.is_taken(candidate.key))

    def next_open(is_taken: Callable[[Key], bool]) -> Candidate | None:
        if exhaustive:
            return next((candidate for candidate in frontier.untried() if not is_taken(candidate.key)), None)
        return frontier.next_by_bound(is_taken)

    def propose() -> Candidate | None:
        if exhaustive:  # after one pass, only what other workers let go of is left
            return next(unclaimed, None) or next_open(ledger.is_taken)
        return sampler.propose(ledger.study, ledger.is_taken)

    while trials is None or frontier.tried < trials:
        has_room = trials is None or frontier.tried + len(ledger.running) < trials
        if candidate := propose() if has_room else None:
            priced, idle_since = ledger.run(candidate, trials, prices_all=exhaustive), time.monotonic()
            ledger.sync()
            yield priced, None if exhaustive else candidate.bound_s
            continue
        claimed = next_open(lambda key: ledger.deaths[key] >= MOST_DEATHS)
        if claimed is None:
            return
        if time.monotonic() - idle_since > _PATIENCE_S:
            frontier.record(claimed, claimed.solve(prices_all=exhaustive))
        else:
            time.sleep(0.02)
        ledger.sync()


@contextmanager
def quiet_optuna() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)
