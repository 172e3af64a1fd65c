"""What the options that a search was not allowed would gain.

Nothing is searched again. The listed plans are priced with each such option, all in one batch, and at most
one of them is solved again within its layout. Each gain is thus that of a real plan which fits, and a search
that is allowed the option finds at least as much.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from autopar.config.choices import is_stated
from autopar.cost.placed import Placed
from autopar.cost.uncertainty.memory import fits_with
from autopar.errors import InputError
from autopar.options import Option, registered_options
from autopar.plan.plan import Plan
from autopar.plan.rules import broken_by, domain, rules_of
from autopar.search.branch import Branch
from autopar.search.grid import Grid
from autopar.search.shortlist import Found
from autopar.search.solver.solver import Solver

_LEAST_GAIN = 0.005  # Of the step time or the peak. Less is not worth a line.
_PLANS_PRICED = 5
# An option may make room for less recomputation or a larger micro-batch, or may need another schedule
# or sequence parallelism. So all the ordinary choices within a layout are made again.
_SOLVED_AGAIN = tuple(
    each.name for each in registered_options() if each.level != "layout" and not each.opt_in
)
# Some options need sharded states. The zero stage is freed only for those, as each stage is another layout.
_SOLVED_IF_ILLEGAL = (*_SOLVED_AGAIN, "zero_stage")


@dataclass(frozen=True, eq=False)
class Variant:
    """A plan that uses these withheld options, and its price."""

    options: tuple[Option, ...]
    branch: Branch
    plan: Plan
    step_time_s: float
    peak_memory_gib: float
    fits: bool = True


def faster_variants(listed: Sequence[Found]) -> list[Variant]:
    """Plans that beat the first of `listed`, fastest first: one for each option, and one for several."""
    if not listed:
        return []
    options = withheld_options(listed[0].layout.branch)
    starts = [
        Variant((), found.layout.branch, found.plan, found.step_time_s, found.peak_memory_gib)
        for found in listed[:_PLANS_PRICED]
    ]
    priced = _repriced(starts, options)
    singles = filter(None, (_fastest_with(option, starts, priced) for option in options))
    found = sorted(singles, key=lambda variant: variant.step_time_s)
    if not found:
        return []
    # Gains do not add up, and some options are legal only beside another, so they are also tried in turn.
    together = found[0]
    for option in list(dict.fromkeys([*(variant.options[0] for variant in found), *options]))[1:]:
        together = _fastest_with(option, [together], _repriced([together], [option])) or together
    return list(dict.fromkeys([together, *found]))


def making_it_fit(branch: Branch, plan: Plan, peak_memory_gib: float) -> list[tuple[Option, ...]]:
    """The withheld options that each make this plan fit, or else one set of them that does so together."""
    # Some options need zero stage 1. Over one rank it holds what stage 0 does, so the peak is no higher.
    sharded = plan.changed(zero_stage=max(plan.zero_stage, 1))
    is_allowed = 1 in (branch.space.choices.get("zero_stage") or domain(branch.workload, "zero_stage"))
    if is_allowed and not any(broken_by(rule, vars(sharded)) for rule in rules_of(branch.workload)):
        plan = sharded
    options, start = withheld_options(branch), Variant((), branch, plan, 0.0, peak_memory_gib, fits=False)
    while True:
        variants = _repriced([start], [option for option in options if option not in start.options])[start]
        if fitting := list(dict.fromkeys(variant.options for variant in variants if variant.fits)):
            return fitting[:1] if start.options else fitting
        leanest = min(variants, key=lambda variant: variant.peak_memory_gib, default=start)
        if leanest.peak_memory_gib >= start.peak_memory_gib * (1 - _LEAST_GAIN):
            return []
        start = leanest


def withheld_options(branch: Branch) -> list[Option]:
    """The opt-in options that the engine has, and that neither the job nor its search space allows."""
    workload, choices = branch.workload, branch.space.choices
    return [
        option
        for option in registered_options()
        if option.opt_in
        and not is_stated(workload.job, option)
        and len(choices.get(option.name, ())) == 1 < len(domain(workload, option.name))
    ]


def _repriced(starts: Sequence[Variant], options: Sequence[Option]) -> dict[Variant, list[Variant]]:
    """Each of these plans with each other value of each option, and with nothing else changed."""
    found: dict[Variant, list[Variant]] = {start: [] for start in starts}
    for branch in dict.fromkeys(start.branch for start in starts):
        changed = [
            (start, option, start.plan.changed(**{option.name: value}))
            for start in starts
            if start.branch is branch
            for option in options
            for value in _other_values(start, option)
        ]
        prices = Placed.each_of(branch.pricer, [plan for *_, plan in changed])
        for (start, option, plan), placed in zip(changed, prices, strict=True):
            figures = placed.step_time_s, placed.peak_memory_gib, fits_with(placed, branch.chance)
            found[start].append(Variant((*start.options, option), branch, plan, *figures))
    return found


def _other_values(start: Variant, option: Option, free: Sequence[str] = ()) -> list[Any]:
    """Those that break no rule. A rule that reads one of the `free` options is left to the solver."""
    name, workload, plan = option.name, start.branch.workload, start.plan
    if not option.is_active_in(plan):
        return []
    rules = [rule for rule in rules_of(workload) if name in rule.keys and set(free).isdisjoint(rule.keys)]
    others = (value for value in domain(workload, name) if value != getattr(plan, name))
    return [value for value in others if not any(broken_by(r, vars(plan) | {name: value}) for r in rules)]


def _fastest_with(
    option: Option, starts: Sequence[Variant], priced: dict[Variant, list[Variant]]
) -> Variant | None:
    """None unless it beats the first of `starts`."""
    best, cutoff_s, unsettled = None, starts[0].step_time_s * (1 - _LEAST_GAIN), {}
    for start in starts:
        own = [variant for variant in priced[start] if variant.options[-1] is option]
        for variant in own:
            if variant.fits and variant.step_time_s < cutoff_s:
                best, cutoff_s = variant, variant.step_time_s
        # Pricing alone misses a gain where the option moves the memory, or is illegal as the plan stands.
        moves_memory = (abs(each.peak_memory_gib / start.peak_memory_gib - 1) > _LEAST_GAIN for each in own)
        if any(moves_memory) or (not own and _other_values(start, option, _SOLVED_IF_ILLEGAL)):
            unsettled[start] = min((each.step_time_s for each in own), default=start.step_time_s)
    solved = _solved(min(unsettled, key=unsettled.__getitem__), option, cutoff_s) if unsettled else None
    return solved or best


def _solved(start: Variant, option: Option, cutoff_s: float) -> Variant | None:
    """The best plan of the layout with another value of the option, if it beats the cutoff."""
    branch, best = start.branch, None
    free = _SOLVED_AGAIN if _other_values(start, option, _SOLVED_AGAIN) else _SOLVED_IF_ILLEGAL
    choices = {name: (value,) for name, value in vars(start.plan).items() if name not in free}
    choices[option.name] = tuple(_other_values(start, option, free))
    try:
        solver = Solver(Grid(branch.workload, branch.space.choices | choices), branch.pricer, branch.chance)
        _, owners = solver.grid.candidates(np.arange(len(solver.grid)))
        for layout in np.unique(owners).tolist():  # Those that have a candidate.
            solution = solver.solve(layout, cutoff_s=cutoff_s)
            if solution.plan:
                cutoff_s = solution.step_time_s
                best = Variant(
                    (*start.options, option), branch, solution.plan, cutoff_s, solution.peak_memory_gib
                )
    except InputError:  # No plan of this layout may have another value.
        return None
    return best
