"""A study's stored trials, as several workers share them."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import fields
from typing import Any

import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState, create_trial

from autopar.config.choices import RECOMPUTE_MODES
from autopar.errors import InputError
from autopar.plan.plan import Plan
from autopar.search.frontier import Candidate, Frontier, Key
from autopar.search.problem import STUDY_FORMAT_VERSION, check_same_problem, identity, model_label
from autopar.search.samplers import LayoutSampler
from autopar.search.solver import Solution
from autopar.search.storage import MEASURED
from autopar.search.workers import is_dead, this_worker

# A layout that this many workers died on is given up. Fewer could be chance, under pre-emption.
MOST_DEATHS = 8


class Ledger:
    def __init__(
        self, storage: BaseStorage, name: str, frontier: Frontier, sampler: LayoutSampler, pricing: str
    ) -> None:
        self.storage, self.frontier, self.pricing, self._sampler = storage, frontier, pricing, sampler
        self.study = optuna.create_study(
            storage=storage, study_name=name, sampler=sampler, direction="minimize", load_if_exists=True
        )
        self._study_id = storage.get_study_id_from_name(name)
        has_trials = bool(storage.get_all_trials(self._study_id, deepcopy=False))
        if stored := self.study.user_attrs.get("autopar"):
            check_same_problem(name, stored, frontier.workload)
        elif has_trials:
            raise InputError(f"the study {name!r} is another program's; choose another --study name")
        else:
            workload = frontier.workload
            about = {
                "format": STUDY_FORMAT_VERSION,
                "identity": identity(workload),
                "model": model_label(workload),
            }
            self.study.set_user_attr("autopar", about)
        self.finished = 0
        self.running: dict[int, Key] = {}  # other workers' trials, by number
        self.deaths: Counter[Key] = Counter()
        self._worker = this_worker()
        self._seen = 0
        self._unfinished: list[int] = []
        self.sync()

    def sync(self) -> None:
        """Take in what any worker has stored since the last call."""
        trials = self.storage.get_all_trials(self._study_id, deepcopy=False)
        numbers, self._unfinished, self.running = [*self._unfinished, *range(self._seen, len(trials))], [], {}
        self._seen, dead = len(trials), []
        for trial in (trials[number] for number in numbers):
            claim = trial.user_attrs.get("claim")
            key = tuple(claim["layout"]) if claim and claim["pricing"] == self.pricing else None
            if trial.state == TrialState.COMPLETE and MEASURED not in trial.user_attrs:
                self.finished += 1
                if key and (candidate := self.frontier.locate(key)):
                    self.frontier.record(candidate, _solution(trial))
            elif trial.state == TrialState.FAIL and key:
                self.deaths[key] += not trial.user_attrs.get("released")
            elif trial.state == TrialState.RUNNING and claim:
                self._unfinished.append(trial.number)
                if is_dead(claim):
                    dead.append(trial.number)
                elif key and claim["worker"] != self._worker:
                    self.running[trial.number] = key
        for number in dead:
            self._close(number, TrialState.FAIL)
        if dead:
            self.sync()  # so that the deaths count before the next proposal

    def is_taken(self, key: Key) -> bool:
        return key in self.running.values() or self.deaths[key] >= MOST_DEATHS

    def run(self, candidate: Candidate, budget: int | None, *, prices_all: bool = False) -> int:
        """Claim the layout, solve it and store the result. Gives the number of plans priced."""
        template = create_trial(state=TrialState.RUNNING, user_attrs={"claim": self._claim(candidate)})
        self._sampler.proposal = candidate
        # Stored with the claim, since a write for each parameter would cost more than the solving.
        template.distributions = self._sampler.infer_relative_search_space(self.study, template)
        template.params = self._sampler.sample_relative(self.study, template, template.distributions)
        trial_id = self.storage.create_new_trial(self._study_id, template)
        number = self.storage.get_trial_number_from_id(trial_id)
        try:
            self.sync()
            # Of two claims made at once, for one layout or the budget's last place, the earlier stands.
            earlier = [key for other, key in self.running.items() if other < number]
            is_spent = budget is not None and self.frontier.tried + len(earlier) >= budget
            if is_spent or candidate.key in earlier or candidate.branch.is_settled[candidate.layout]:
                self._release(trial_id, number)
                return 0
            solution = candidate.solve(prices_all=prices_all)
            with suppress(UpdateFinishedTrialError):  # another worker took this one for dead
                self.storage.set_trial_user_attr(trial_id, "result", _stored(solution))
                self._close(number, TrialState.COMPLETE, [solution.step_time_s])
            return solution.plans_priced
        except KeyboardInterrupt:
            self._release(trial_id, number)
            raise

    def _claim(self, candidate: Candidate) -> dict[str, Any]:
        return {"layout": candidate.key, "pricing": self.pricing, "worker": self._worker, "time": time.time()}

    def _release(self, trial_id: int, number: int) -> None:
        with suppress(UpdateFinishedTrialError):
            self.storage.set_trial_user_attr(trial_id, "released", True)
        self._close(number, TrialState.FAIL)

    def _close(self, number: int, state: TrialState, values: list[float] | None = None) -> None:
        trial_id = self.storage.get_trial_id_from_study_id_trial_number(self._study_id, number)
        with suppress(UpdateFinishedTrialError):
            self.storage.set_trial_state_values(trial_id, state, values)


def _stored(solution: Solution) -> dict[str, Any]:
    found = solution.plan
    plan = found and {field.name: getattr(found, field.name) for field in fields(found)}
    if found and plan:
        plan["recompute"] = "".join(mode[0] for mode in found.recompute)
    return {"plan": plan, "exact": solution.is_exact}


def _solution(trial: FrozenTrial) -> Solution:
    result = trial.user_attrs["result"]
    plan = result["plan"]
    if plan is not None:
        modes = {mode[0]: mode for mode in RECOMPUTE_MODES}
        recompute = tuple(modes[letter] for letter in plan["recompute"])
        plan = Plan(**plan | {"pp_split": tuple(plan["pp_split"]), "recompute": recompute})
    assert trial.value is not None
    return Solution(plan, trial.value, is_exact=result["exact"])
