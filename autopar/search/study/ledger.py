"""A study's trials, as several workers share them."""

import math
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from typing import Any

from optuna.exceptions import UpdateFinishedTrialError
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, Trial, TrialState

from autopar.errors import AutoparError, AutoparWarning, InputError
from autopar.hardware.figures import GIB
from autopar.search.branch import Key, Layout
from autopar.search.frontier import Frontier
from autopar.search.shortlist import Found
from autopar.search.solver.solver import Solution
from autopar.search.study import parameters, records
from autopar.search.study.enqueued import best_with
from autopar.search.study.family import ABOUT, FIXED, ORIGIN, Family, origin_of
from autopar.search.study.measurements import Measurements
from autopar.search.study.problem import about, pricing_key
from autopar.search.study.samplers import Guide, SamplerSource
from autopar.search.study.storage import exclusively
from autopar.search.study.workers import is_abandoned, is_dead, this_worker

# A layout that this many workers died on is given up. Fewer could be chance, under pre-emption.
MOST_DEATHS = 8
_TIE = 1e-8  # Times that differ by less than this share differ only by rounding.


class DisplacedError(Exception):
    """A search with another setting has taken the study's name. This one can go on in the `archive`."""

    def __init__(self, archive: str) -> None:
        self.archive = archive


class Ledger:
    def __init__(
        self, storage: BaseStorage, name: str, frontier: Frontier, sampler: SamplerSource | None = None
    ) -> None:
        self.storage, self.frontier, self.family = storage, frontier, Family(storage, name)
        self.pricing, self.guide = pricing_key(frontier), Guide(frontier, sampler) if sampler else None
        self._about, self._distributions = (
            about(frontier, self.pricing),
            parameters.distributions_of(frontier),
        )
        self._name, self._study_id = name, -1
        self.running: dict[int, Key] = {}  # Other workers' trials, by number.
        self.deaths: Counter[Key] = Counter()
        self.has_waiting = False  # Whether a user has enqueued a trial.
        self._worker, self._seen, self._unfinished = this_worker(), 0, list[int]()
        self._finished: set[str] = set()
        self._least_value = math.inf
        with self.watched():
            self.study = self.family.open_for(name, self._about)
            self._study_id = storage.get_study_id_from_name(name)
            self.measurements = Measurements(self.family, self._about, frontier.workload)
            self.sync()
            self._take_from_archives()
            self._enqueue_again()

    @property
    def finished(self) -> int:
        """Trials, under any setting."""
        return len(self._finished)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Explains the errors that come of a study being archived or deleted. Each storage has its own."""
        try:
            yield
        except AutoparError:
            raise
        except Exception as error:
            if self._is_ours() or (self._study_id < 0 and not isinstance(error, KeyError)):
                raise
            if self.family.members():
                raise DisplacedError(self.family.sibling(self._about["setting"])) from None
            raise AutoparError(
                f"the study {self.family.name!r} was deleted while in use; run this again"
            ) from None

    def _is_ours(self) -> bool:
        """The id alone does not tell, because SQLite gives a deleted study's id to the next one."""
        with suppress(KeyError):
            stored = self.storage.get_study_user_attrs(self._study_id).get(ABOUT, {})
            return bool(stored.get("setting") == self._about["setting"])
        return False

    def _check_ours(self) -> None:
        if not self._is_ours():
            raise KeyError(self._name)

    def _take_from_archives(self) -> None:
        """Layouts that were priced in the same way, under a space that has changed since."""
        archives = sorted(self.family.members().keys() - {self._name})
        for trial in (trial for name in archives for trial in self.family.trials(name)):
            if records.status_of(trial) != "trials":
                continue
            self._finished.add(origin_of(trial))
            key = records.claimed_key(trial, self.pricing)
            layout = self.frontier.locate(key) if key else None
            if layout and not layout.branch.is_settled[layout.row]:
                copy, solution = deepcopy(trial), records.solution_of(trial, self.frontier.workload)
                values = parameters.parameters_of(layout)
                copy.system_attrs[ORIGIN] = origin_of(trial)
                copy.distributions = parameters.held_by(self._distributions, values)
                copy.params = {name: values[name] for name in copy.distributions}
                copy.value = self._value(layout, solution) if solution.plan else trial.value
                self.study.add_trial(copy)
                self.sync()

    def _enqueue_again(self) -> None:
        """What a user has enqueued is priced under every setting, and again if its worker died."""
        requests = [
            (name, trial)
            for name in self.family.members()
            for trial in self.family.trials(name)
            if FIXED in trial.system_attrs
        ]
        done: list[dict[str, Any]] = []
        for _, trial in requests:
            fixed = trial.system_attrs[FIXED]
            same = [(name, other) for name, other in requests if other.system_attrs[FIXED] == fixed]
            states = [other.state for name, other in same if name == self._name]
            is_refused = any(records.REFUSED in other.system_attrs for _, other in same)
            is_lost = states.count(TrialState.FAIL) == len(states) < MOST_DEATHS
            if is_lost and not is_refused and fixed not in done:
                self.study.enqueue_trial(fixed, trial.system_attrs.get(records.NOTES, trial.user_attrs))
                self.has_waiting = True
                done.append(fixed)

    def sync(self) -> None:
        """Takes in what any worker has stored since the last call."""
        self._check_ours()
        trials = self.storage.get_all_trials(self._study_id, deepcopy=False)
        numbers, self._unfinished, self.running = [*self._unfinished, *range(self._seen, len(trials))], [], {}
        self._seen, self.has_waiting, dead = len(trials), False, []
        for trial in (trials[number] for number in numbers):
            claim, key = records.record_of(trial, records.CLAIM), records.claimed_key(trial, self.pricing)
            if trial.state == TrialState.COMPLETE and claim:
                self._take_in(trial, key)
            elif trial.state == TrialState.FAIL and key:
                self.deaths[key] += not records.record_of(trial, records.RELEASED)
            elif not trial.state.is_finished():
                self._unfinished.append(trial.number)
                self.has_waiting |= trial.state == TrialState.WAITING
                if trial.state == TrialState.RUNNING and (is_dead(claim) if claim else is_abandoned(trial)):
                    dead.append(trial)
                elif key and claim["worker"] != self._worker:
                    self.running[trial.number] = key
        for trial in dead:
            self._close(trial)
        if dead:
            self.sync()  # The deaths then count before the next layout is chosen.

    def _take_in(self, trial: FrozenTrial, key: Key | None) -> None:
        self._finished.add(origin_of(trial))
        if max(trial.constraints.values(), default=0) <= 0:
            self._least_value = min(self._least_value, trial.value or math.inf)
        if key and (layout := self.frontier.locate(key)):
            self.frontier.record(layout, records.solution_of(trial, self.frontier.workload))
            if self.guide:
                self.guide.learn(trial)

    def is_taken(self, key: Key) -> bool:
        return key in self.running.values() or self.deaths[key] >= MOST_DEATHS

    def run(self, layout: Layout | None, budget: int | None, *, prices_all: bool = False) -> int:
        """Runs an enqueued trial, else the sampler's choice, else `layout`. Gives the plans priced."""
        trial = self.study.ask()
        try:
            if FIXED in self._frozen(trial).system_attrs:
                return self._run_enqueued(trial)
            if self.guide and not prices_all:
                self._set(trial, records.ASKED, point := self.guide.ask())
                layout = self.guide.nearest(point, self.is_taken)
            if layout is None or not self._claims(trial, layout, budget):
                self._release(trial)
                return 0
            solution = layout.solve(prices_all=prices_all)
            self._tell(trial, layout, solution, is_whole_layout=True)
            return solution.plans_priced
        except UpdateFinishedTrialError:  # Another worker took this one for dead.
            return 0
        except (KeyboardInterrupt, InputError):
            self._release(trial)
            raise

    def _claims(self, trial: Trial, layout: Layout, budget: int | None) -> bool:
        """A worker that sees another's claim on its layout gives way. If both do, they choose again."""
        self._set(trial, records.CLAIM, records.new_claim(layout.key, self.pricing, self._worker))
        self.sync()
        is_spent = budget is not None and self.frontier.tried + len(self.running) >= budget
        return not (is_spent or layout.key in self.running.values() or layout.branch.is_settled[layout.row])

    def _run_enqueued(self, trial: Trial) -> int:
        self._set(trial, records.CLAIM, records.new_claim(None, self.pricing, self._worker))
        self._set(trial, records.NOTES, trial.user_attrs)
        try:
            found = best_with(self.frontier, self._frozen(trial).system_attrs[FIXED])
        except InputError as error:
            trial.set_user_attr("error", str(error))
            self._set(trial, records.REFUSED, True)
            self._set(trial, records.RELEASED, True)
            self.study.tell(trial, state=TrialState.FAIL)
            message = f"the enqueued trial {trial.number} cannot run: {error}"
            warnings.warn(message, AutoparWarning, stacklevel=2)
            return 0
        layout, solution = found.own_layout, found.solution
        if found.is_whole_layout:
            self._set(trial, records.CLAIM, records.new_claim(found.layout.key, self.pricing, self._worker))
        elif layout is None or solution.step_time_s < self._best_time_s(layout) * (1 - _TIE):
            trial.set_constraint(parameters.SPACE_CONSTRAINT, 1)
        self._tell(trial, found.layout, solution, is_whole_layout=found.is_whole_layout)
        return solution.plans_priced

    def _best_time_s(self, layout: Layout) -> float:
        """Tries the layout first if need be, so that a plan within it is never the study's best by itself."""
        solution = layout.solve()
        if not layout.branch.is_settled[layout.row]:
            trial = Trial(self.study, self.storage.create_new_trial(self._study_id))  # Past the queue.
            self._set(trial, records.CLAIM, records.new_claim(layout.key, self.pricing, self._worker))
            self._tell(trial, layout, solution, is_whole_layout=True)
        return solution.step_time_s

    def _tell(self, trial: Trial, layout: Layout, solution: Solution, *, is_whole_layout: bool) -> None:
        """A layout in which nothing fits shows its leanest plan, which violates the memory constraint."""
        shown = solution if solution.plan else layout.solver.leanest(layout.row)
        assert shown.plan
        workload, values = layout.branch.workload, parameters.parameters_of(layout)
        distributions = parameters.held_by(self._distributions, values)
        # Optuna has no place among the parameters for an enqueued value outside its range.
        attributes = {name: value for name, value in values.items() if name not in distributions}
        attributes |= parameters.attributes_of(
            layout.branch, shown.plan, shown.step_time_s, shown.peak_memory_gib
        )
        excess_gib = shown.peak_memory_gib - workload.hardware.usable_bytes / GIB
        with exclusively(self.storage):
            self._check_ours()
            trial_id, value = self._trial_id(trial.number), shown.step_time_s
            for name, each in distributions.items():
                self.storage.set_trial_param(trial_id, name, each.to_internal_repr(values[name]), each)
            for name, attribute in attributes.items():
                self.storage.set_trial_user_attr(trial_id, name, attribute)
            excess_gib = min(excess_gib, 0) if solution.plan else max(excess_gib, 1e-9)
            trial.set_constraint(parameters.MEMORY_CONSTRAINT, excess_gib)
            self._set(trial, records.RESULT, records.stored(solution))
            self.sync()
            if solution.plan and is_whole_layout:
                value = self._value(layout, solution)
            elif math.isclose(value, self._least_value, rel_tol=_TIE):
                value = math.nextafter(self._least_value, math.inf)
            self.study.tell(trial, value)

    def _value(self, layout: Layout, solution: Solution) -> float:
        """The step time. In a tie for first place, its last digit makes Optuna choose as autopar does."""
        assert solution.plan
        found, best = Found(layout, solution.plan, solution.step_time_s, 0), self.frontier.best()
        if not best or found.order < best[0].order:
            is_tied = math.isclose(found.step_time_s, self._least_value, rel_tol=_TIE)
            return (
                min(found.step_time_s, math.nextafter(self._least_value, 0)) if is_tied else found.step_time_s
            )
        return max(found.step_time_s, math.nextafter(self._least_value, math.inf))

    def _trial_id(self, number: int) -> int:
        return self.storage.get_trial_id_from_study_id_trial_number(self._study_id, number)

    def _frozen(self, trial: Trial) -> FrozenTrial:
        return self.storage.get_trial(self._trial_id(trial.number))

    def _set(self, trial: Trial, name: str, value: Any) -> None:
        self.storage.set_trial_system_attr(self._trial_id(trial.number), name, value)

    def _release(self, trial: Trial) -> None:
        with suppress(UpdateFinishedTrialError):
            self._set(trial, records.RELEASED, True)
        self._close(self._frozen(trial))

    def _close(self, trial: FrozenTrial) -> None:
        """Fails a trial that will not finish. One that a user had enqueued goes back into the queue."""
        with suppress(UpdateFinishedTrialError):
            self.storage.set_trial_state_values(self._trial_id(trial.number), TrialState.FAIL)
            if FIXED in trial.system_attrs:
                self._enqueue_again()
