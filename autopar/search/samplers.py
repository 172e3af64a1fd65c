"""Optuna samplers that propose only legal layouts, and none twice."""

from collections.abc import Callable
from typing import Any

import numpy as np
import optuna
from optuna import Study
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.samplers import BaseSampler, TPESampler
from optuna.trial import FrozenTrial

from autopar.errors import InputError, suggest
from autopar.search.frontier import TRIAL_KEYS, Candidate, Frontier, Key

# Integers over a range that never needs to grow: Optuna cannot widen a categorical.
DISTRIBUTIONS: dict[str, BaseDistribution] = dict.fromkeys(TRIAL_KEYS, IntDistribution(0, 2**40))


class LayoutSampler(BaseSampler):
    """`propose` picks a whole layout before its trial is stored, and the trial's parameters follow it."""

    def __init__(self, frontier: Frontier) -> None:
        self.frontier = frontier
        self.proposal: Candidate | None = None

    def propose(self, study: Study, is_taken: Callable[[Key], bool]) -> Candidate | None:
        lowest = self.frontier.next_by_bound(is_taken)
        self.proposal = lowest and self._choose(study, lowest, is_taken)
        return self.proposal

    def _choose(self, study: Study, lowest: Candidate, is_taken: Callable[[Key], bool]) -> Candidate:
        raise NotImplementedError

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return DISTRIBUTIONS

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: Any) -> dict[str, Any]:
        assert self.proposal
        return dict(zip(TRIAL_KEYS, self.proposal.key, strict=True))

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: Any
    ) -> Any:
        return self.sample_relative(study, trial, None)[param_name]


class BoundOrderedSampler(LayoutSampler):
    def _choose(self, study: Study, lowest: Candidate, is_taken: Callable[[Key], bool]) -> Candidate:
        return lowest


class RandomLayoutSampler(LayoutSampler):
    def _choose(self, study: Study, lowest: Candidate, is_taken: Callable[[Key], bool]) -> Candidate:
        # Seeded by progress, so a resumed study goes on as an unbroken one would.
        rivals = [candidate for candidate in self.frontier.untried() if not is_taken(candidate.key)]
        return rivals[np.random.default_rng(self.frontier.tried).integers(len(rivals))]


class TpeLayoutSampler(LayoutSampler):
    """TPE names a value for each key; the nearest untried layout stands in for that point."""

    def _choose(self, study: Study, lowest: Candidate, is_taken: Callable[[Key], bool]) -> Candidate:
        rivals = [candidate for candidate in self.frontier.untried() if not is_taken(candidate.key)]
        tried = [found.candidate.key for found in self.frontier.found]
        keys = np.array([candidate.key for candidate in rivals] + tried)
        ranks = np.column_stack([np.unique(column, return_inverse=True)[1] for column in keys.T])
        space: dict[str, BaseDistribution] = {
            name: IntDistribution(0, int(most)) for name, most in zip(TRIAL_KEYS, ranks.max(0), strict=True)
        }
        model = optuna.create_study(sampler=TPESampler(seed=self.frontier.tried))
        model.add_trials(
            optuna.trial.create_trial(
                params=dict(zip(TRIAL_KEYS, row, strict=True)), distributions=space, value=found.step_time_s
            )
            for row, found in zip(ranks[len(rivals) :].tolist(), self.frontier.found, strict=True)
        )
        wanted = model.ask(space).params
        distance = ((ranks[: len(rivals)] - [wanted[name] for name in TRIAL_KEYS]) / (ranks.max(0) + 1)) ** 2
        return rivals[int(distance.sum(1).argmin())]


_SAMPLERS = {"bound": BoundOrderedSampler, "tpe": TpeLayoutSampler, "random": RandomLayoutSampler}


def sampler_named(name: str) -> type[LayoutSampler]:
    if name.lower() not in _SAMPLERS:
        raise InputError(f"--sampler {name!r} is unknown; {suggest(name.lower(), _SAMPLERS)}")
    return _SAMPLERS[name.lower()]
