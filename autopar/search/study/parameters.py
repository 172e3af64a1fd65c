"""A layout as the parameters of an Optuna trial, and a plan as its attributes, under the job's own names."""

from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import Trial

from autopar.cost.flops import utilisation
from autopar.cost.placed import Placed
from autopar.cost.uncertainty.memory import PeakDistribution
from autopar.options import option_named, registered_options
from autopar.plan.plan import Plan
from autopar.plan.rules import domain
from autopar.search.branch import Branch, Layout
from autopar.search.frontier import Frontier
from autopar.search.grid import LAYOUT_KEYS

NODES = "nodes"
OVERRIDES = "overrides."  # Followed by the name of a group of the search space's overrides.
METRIC = "step_time_s"
SPACE_CONSTRAINT = "outside_search_space"  # 1 for an enqueued plan that the search could not have chosen.
MEMORY_CONSTRAINT = "memory_gib"  # By how much the plan's peak exceeds what a device can use.


def distributions_of(frontier: Frontier) -> dict[str, BaseDistribution]:
    workload, counts = frontier.workload, [branch.prefix[0] for branch in frontier.branches]
    found: dict[str, BaseDistribution] = {NODES: IntDistribution(min(counts), max(counts), log=True)}
    for name in LAYOUT_KEYS:
        values = _possible_values(frontier, name)
        if option_named(name).domain:
            most = max((value for value in values if value <= workload.hardware.devices), default=min(values))
            found[name] = IntDistribution(min(values), most, log=True)
        else:
            found[name] = CategoricalDistribution(list(dict.fromkeys(values)))
    for group in frontier.variations[0].labels:
        labels = dict.fromkeys(variation.labels[group] for variation in frontier.variations)
        found[OVERRIDES + group] = CategoricalDistribution(list(labels))
    return found


def _possible_values(frontier: Frontier, name: str) -> list[Any]:
    """Those of the space that the model allows. A range that no trial can use would mislead importances."""
    workloads = [variation.workload for variation in frontier.variations]
    if all(name.removesuffix("_size") in workload.unsupported for workload in workloads):
        return [1]
    allowed = [value for workload in workloads for value in domain(workload, name)]
    offered = list(frontier.space.choices.get(name) or allowed)
    return [value for value in offered if value in allowed] or offered


def branch_parameters(branch: Branch) -> dict[str, Any]:
    return {NODES: branch.prefix[0]} | {
        OVERRIDES + group: label for group, label in branch.variation.labels.items()
    }


def parameters_of(layout: Layout) -> dict[str, Any]:
    return branch_parameters(layout.branch) | layout.values


def held_by(
    distributions: dict[str, BaseDistribution], values: dict[str, Any]
) -> dict[str, BaseDistribution]:
    """Those of the distributions that hold their value."""
    return {
        name: each for name, each in distributions.items() if name in values and _holds(each, values[name])
    }


def _holds(distribution: BaseDistribution, value: Any) -> bool:
    if isinstance(distribution, IntDistribution):
        return bool(distribution.low <= value <= distribution.high)
    return isinstance(distribution, CategoricalDistribution) and value in distribution.choices


def suggest(trial: Trial, name: str, distribution: BaseDistribution) -> None:
    if isinstance(distribution, IntDistribution):
        trial.suggest_int(name, distribution.low, distribution.high, log=True)
    elif isinstance(distribution, CategoricalDistribution):
        trial.suggest_categorical(name, distribution.choices)


def distance(distribution: BaseDistribution, values: Any, wanted: Any) -> Any:
    """From 0 to 1, between a sampler's value and those of some layouts."""
    if isinstance(distribution, IntDistribution):
        return np.abs(np.log(values / wanted)) / np.log(distribution.high / distribution.low)
    return values != wanted


def attributes_of(branch: Branch, plan: Plan, step_time_s: float, peak_memory_gib: float) -> dict[str, Any]:
    """The choices that were solved within the layout, and the plan's figures."""
    workload, pricer = branch.workload, branch.pricer
    inner = (
        option for option in registered_options() if option.level != "layout" and option.is_active_in(plan)
    )
    stated = plan.stated() | {
        "recompute": plan.describe_recompute(),
        "pp_split": " ".join(map(str, plan.pp_split)),
    }
    return {option.name: stated[option.name] for option in inner if option.name in stated} | {
        "tokens_per_s": workload.global_batch_size * workload.seq_len / step_time_s,
        "useful_tokens_per_s": workload.tokens_per_step / step_time_s,
        "mfu": utilisation(workload, plan.devices, step_time_s),
        "peak_memory_gib": peak_memory_gib,
        "fit_probability": PeakDistribution.of(Placed.of(pricer, plan)).fit_probability,
    }
