"""A study's stored trials, as several workers share them."""

import os
import socket
import time
import uuid
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import optuna
from optuna.exceptions import UpdateFinishedTrialError
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState, create_trial

from autopar.config.choices import RECOMPUTE_MODES
from autopar.plan.plan import Plan
from autopar.search.frontier import TRIAL_KEYS, Candidate, Frontier, Key
from autopar.search.problem import STUDY_FORMAT_VERSION, check_same_problem, identity, model_label
from autopar.search.samplers import DISTRIBUTIONS, LayoutSampler
from autopar.search.solver import Solution

MOST_DEATHS = 3  # a layout that this many workers died on is given up
SILENCE_S = 120  # a trial takes well under a second, so a remote worker this silent is dead


class Ledger:
    def __init__(
        self, storage: BaseStorage, name: str, frontier: Frontier, sampler: LayoutSampler, pricing: str
    ) -> None:
        self.storage, self.frontier, self.pricing = storage, frontier, pricing
        self.study = optuna.create_study(
            storage=storage, study_name=name, sampler=sampler, direction="minimize", load_if_exists=True
        )
        self._study_id = storage.get_study_id_from_name(name)
        if stored := self.study.user_attrs.get("autopar"):
            check_same_problem(name, stored, frontier.workload)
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
        self._worker = {"host": socket.gethostname(), "pid": os.getpid(), "id": uuid.uuid4().hex[:8]}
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
            if trial.state == TrialState.COMPLETE:
                self.finished += 1
                if key and (candidate := self.frontier.locate(key)):
                    self.frontier.record(candidate, _solution(trial))
            elif trial.state == TrialState.FAIL and key:
                self.deaths[key] += not trial.user_attrs.get("released")
            elif trial.state == TrialState.RUNNING and claim:
                self._unfinished.append(trial.number)
                if _is_dead(claim):
                    dead.append(trial.number)
                elif key and claim["worker"] != self._worker:
                    self.running[trial.number] = key
        for number in dead:
            self._close(number, TrialState.FAIL)
        if dead:
            self.sync()  # so that the deaths count before the next proposal

    def is_taken(self, key: Key) -> bool:
        return key in self.running.values() or self.deaths[key] >= MOST_DEATHS

    def run(self, candidate: Candidate) -> int:
        """Claim the layout, solve it and store the result. Gives the number of plans priced."""
        template = create_trial(state=TrialState.RUNNING, user_attrs={"claim": self._claim(candidate)})
        trial = optuna.Trial(self.study, self.storage.create_new_trial(self._study_id, template))
        try:
            self.sync()
            # Of two claims made at once, the earlier trial's stands.
            is_beaten = any(
                number < trial.number and key == candidate.key for number, key in self.running.items()
            )
            if is_beaten or candidate.branch.is_settled[candidate.layout]:
                self._release(trial)
                return 0
            for name in TRIAL_KEYS:
                trial.suggest_int(name, 0, 2**40)
            solution = candidate.solve()
            with suppress(UpdateFinishedTrialError):  # another worker took this one for dead
                trial.set_user_attr("result", _stored(solution))
                self._close(trial.number, TrialState.COMPLETE, [solution.step_time_s])
            return solution.plans_priced
        except KeyboardInterrupt:
            self._release(trial)
            raise

    def add(self, candidate: Candidate, solution: Solution) -> None:
        """Store a layout that was solved without a claim."""
        trial = create_trial(
            params=dict(zip(TRIAL_KEYS, candidate.key, strict=True)),
            distributions=DISTRIBUTIONS,
            value=solution.step_time_s,
            user_attrs={"claim": self._claim(candidate), "result": _stored(solution)},
        )
        self.storage.create_new_trial(self._study_id, trial)

    def _claim(self, candidate: Candidate) -> dict[str, Any]:
        return {"layout": candidate.key, "pricing": self.pricing, "worker": self._worker, "time": time.time()}

    def _release(self, trial: optuna.Trial) -> None:
        with suppress(UpdateFinishedTrialError):
            trial.set_user_attr("released", True)
        self._close(trial.number, TrialState.FAIL)

    def _close(self, number: int, state: TrialState, values: list[float] | None = None) -> None:
        trial_id = self.storage.get_trial_id_from_study_id_trial_number(self._study_id, number)
        with suppress(UpdateFinishedTrialError):
            self.storage.set_trial_state_values(trial_id, state, values)


def _is_dead(claim: dict[str, Any]) -> bool:
    worker = claim["worker"]
    if worker["host"] != socket.gethostname():
        return time.time() - claim["time"] > SILENCE_S
    try:
        os.kill(worker["pid"], 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        return False
    with suppress(OSError):  # killed, but not yet reaped by its parent
        return Path(f"/proc/{worker['pid']}/stat").read_text().rpartition(") ")[2].startswith("Z")
    return False


def _stored(solution: Solution) -> dict[str, Any]:
    plan = solution.plan and asdict(solution.plan) | {
        "recompute": "".join(m[0] for m in solution.plan.recompute)
    }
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
