"""A trial that a user has enqueued: the best plan that has its values, with every other key filled in."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from autopar.config.choices import stated_choices
from autopar.config.loading import with_values
from autopar.errors import InputError, suggest
from autopar.options import registered_options
from autopar.search.branch import Layout
from autopar.search.frontier import Frontier
from autopar.search.grid import LAYOUT_KEYS
from autopar.search.solver.solver import Solution
from autopar.search.space.space import is_offered
from autopar.search.study.parameters import NODES, OVERRIDES, branch_parameters, distributions_of


@dataclass(frozen=True)
class Enqueued:
    layout: Layout
    solution: Solution  # Without a plan where nothing fits.
    own_layout: Layout | None  # The same layout in the job's own search, if that could have chosen the plan.
    is_whole_layout: bool  # Whether it is its layout's best plan, so that the search need not try that again.


def best_with(frontier: Frontier, fixed: Mapping[str, Any]) -> Enqueued:
    """`fixed` has parameters of the study, and any other options of the plan, by name or by dotted key."""
    keys = {spelling: option for option in registered_options() for spelling in (option.name, option.key)}
    known = [*keys, *distributions_of(frontier)]
    if unknown := [name for name in fixed if name not in known]:
        raise InputError(f"{unknown[0]} is no parameter; {suggest(unknown[0], known)}")
    options = {keys[name]: value for name, value in fixed.items() if name in keys}
    nodes = {"cluster.nodes": fixed[NODES]} if NODES in fixed else {}
    job = with_values(frontier.workload.job, nodes | {option.key: value for option, value in options.items()})
    choices = frontier.space.choices | stated_choices(job)
    space = replace(frontier.space, choices=choices)
    if nodes or any(option.name == "dp_size" for option in options):
        space = replace(space, node_counts=(job.cluster.nodes,), fallback_node_counts=())
    narrowed = Frontier(job, space, 1, frontier.chance)
    labels = {name: label for name, label in fixed.items() if name.startswith(OVERRIDES)}
    narrowed.branches = [
        branch
        for branch in narrowed.branches
        if labels.items() <= branch_parameters(branch).items() and branch.is_legal
    ]
    if not narrowed.branches:
        raise InputError(f"the search space has no legal plan with {labels}")
    if best := narrowed.settle():
        layout, solution = (
            best[0].layout,
            Solution(best[0].plan, best[0].step_time_s, best[0].peak_memory_gib),
        )
    else:
        branch = narrowed.branches[0]
        assert branch.solver
        layout, solution = Layout(branch, int(branch.solver.bounds.by_memory[0])), Solution(None)
    is_in_space = solution.plan is None or is_offered(frontier.workload, solution.plan, frontier.space)
    own = frontier.locate(layout.key) if is_in_space else None
    is_whole = own is not None and all(option.name in LAYOUT_KEYS for option in options)
    return Enqueued(layout, replace(solution, is_exact=narrowed.is_exact), own, is_whole)
