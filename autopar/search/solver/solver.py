"""The best plan within any one layout."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autopar.cost.layering import Layering
from autopar.cost.pipeline import Pipeline, Pipelines
from autopar.cost.placed import Placed
from autopar.cost.terms import Pricer
from autopar.options.recompute import NONE
from autopar.plan.plan import Plan
from autopar.plan.schedules import Schedule, even_split
from autopar.search.grid import Grid
from autopar.search.solver import enumeration
from autopar.search.solver.knapsack import Recomputer
from autopar.search.solver.layout_bounds import LayoutBounds, Priced
from autopar.search.solver.splits import candidate_splits, lists_every_split
from autopar.search.solver.stages import TOLERANCE, LeadingSolver, StageSolver, Staging
from autopar.search.space.by_layer import Recomputation, Splits

_LEANEST_TRIED = 3


@dataclass(frozen=True)
class Solution:
    plan: Plan | None  # None when nothing fits.
    step_time_s: float = np.inf
    peak_memory_gib: float = np.inf
    plans_priced: int = 0
    is_exact: bool = True


class Solver:
    """`pricer` must have every policy of the grid. A plan's chance of fitting must be at least `chance`."""

    def __init__(self, grid: Grid, pricer: Pricer, chance: float) -> None:
        self.grid, self.pricer, self.by_layer = grid, pricer, grid.by_layer
        self.bounds = LayoutBounds(grid, pricer, chance)
        self.limit_bytes = self.bounds.limit_bytes
        self._types = tuple(pricer.parts.of_layer.tolist())
        self._layerings = {each: self._layering(each) for each in self.by_layer.recomputations}

    def solve(self, layout: int, *, prices_all: bool = False, cutoff_s: float = np.inf) -> Solution:
        """Finds only a plan that beats `cutoff_s`. `prices_all` also enumerates all, past any bound."""
        priced = self.bounds.priced(layout, None if prices_all else cutoff_s)
        solution = self.best_of(priced, cutoff_s)
        return self._with_all_listed(solution, priced) if prices_all else solution

    def best_of(self, priced: Priced, cutoff_s: float, *, takes_any: bool = False) -> Solution:
        """Tries the choices from the lowest bound up. With `takes_any`, any that beats the cutoff does."""
        best, tried = None, []
        for bound_s, recomputation, candidate, schedule in priced.by_bound(cutoff_s):
            for solver in (
                self.stage_solvers(priced, recomputation, candidate, schedule) if bound_s < cutoff_s else ()
            ):
                tried.append((solver, bound_s if solver.has_unlisted_splits else np.inf))
                if staging := solver.among_listed(cutoff_s):
                    best, cutoff_s = (
                        (solver.pipeline, staging),
                        staging.step_time_s * (1 - TOLERANCE) * (not takes_any),
                    )
        # The search over all splits is the dearest, so it comes last, under the lowest cutoff.
        for solver, bound_s in tried:
            if bound_s < cutoff_s and (staging := solver.among_all(cutoff_s)):
                best, cutoff_s = (
                    (solver.pipeline, staging),
                    staging.step_time_s * (1 - TOLERANCE) * (not takes_any),
                )
        return replace(
            self._solution(priced, best[0].candidate, best[0].schedule, best[1]) if best else Solution(None),
            plans_priced=sum(solver.plans_priced for solver, _ in tried),
            is_exact=all(solver.is_exact for solver, _ in tried),
        )

    def _layering(self, recomputation: Recomputation) -> Layering:
        indexes = self.pricer.policy_indexes
        policies = indexes(recomputation.by_layer) if recomputation.by_layer else (0,) * len(self._types)
        (leading,) = indexes([recomputation.leading or NONE.name])
        return Layering(self._types, policies, len(self.pricer.policies), leading=leading)

    def stage_solvers(
        self, priced: Priced, recomputation: Recomputation, candidate: int, schedule: Schedule
    ) -> Iterator[StageSolver]:
        """One solver, unless rules over the policies or the split leave none, or several."""
        pricer, by_layer = self.pricer, self.by_layer
        values = _values(priced, candidate, schedule) if by_layer.has_rules else {}
        is_free, names = (
            not (recomputation.by_layer or recomputation.leading),
            by_layer.names_in(recomputation),
        )
        allowed = [name for name in names if by_layer.allows(values, [name])]
        if is_free and NONE.name not in allowed:
            # The knapsack starts from `none`, so without it the layers can only take one policy each time.
            for solver in (
                s
                for name in allowed
                for s in self.stage_solvers(priced, by_layer.uniform(name), candidate, schedule)
            ):
                solver.is_exact &= len(allowed) == 1
                yield solver
            return
        splits, is_exact = self._splits(values, recomputation, allowed, schedule)
        if splits == () or not (is_free or len(allowed) == len(names)):
            return
        pipeline = Pipeline(
            priced.costs, candidate, schedule, pricer.parts, pricer.profile, recomputation.may_defer
        )
        others = tuple(index for index in pricer.policy_indexes(allowed) if index)
        solver = (LeadingSolver if recomputation.leading else StageSolver)(
            pipeline,
            self.limit_bytes,
            self._layerings.get(recomputation) or self._layering(recomputation),
            splits,
            Recomputer(pipeline, self.limit_bytes, others) if is_free else None,
        )
        solver.is_exact = is_exact
        yield solver

    def _splits(
        self, values: dict[str, Any], recomputation: Recomputation, policies: list[str], schedule: Schedule
    ) -> tuple[Splits | None, bool]:
        """The splits to try, or None for all; and whether no legal one is left out."""
        by_layer, stated = self.by_layer, self.by_layer.stated_splits(schedule.stages)
        if not by_layer.limits_split(recomputation):
            return stated, True
        listed = stated or candidate_splits(len(self._types), schedule)
        legal = (
            s for s in listed if by_layer.suits(recomputation, s) and by_layer.allows(values, policies, s)
        )
        kept = tuple(legal)
        # A free recomputation keeps only the splits that suit all of its policies, though some would do.
        may_miss = len(policies) > 1 and not recomputation.by_layer and len(kept) < len(listed)
        return kept, not may_miss and (bool(stated) or lists_every_split(len(self._types), schedule.stages))

    def _solution(self, priced: Priced, candidate: int, schedule: Schedule, staging: Staging) -> Solution:
        names = tuple(self.pricer.policies[index].name for index in staging.policies)
        plan = Plan(**_values(priced, candidate, schedule), pp_split=staging.split, recompute=names)
        placed = Placed(self.pricer, plan, priced.estimated_costs, candidate)
        return Solution(plan, placed.step_time_s, placed.peak_memory_gib)

    def _with_all_listed(self, solution: Solution, priced: Priced) -> Solution:
        """Only the enumerated plans are counted, since the solver's own may be among them."""
        pricer, count = self.pricer, 0
        is_legal = self.grid.is_schedulable(priced.candidates, priced.schedules)
        is_legal &= priced.costs.host_bytes[:, None] <= self.bounds.host_limit_bytes
        for option in np.flatnonzero(is_legal.any(0)).tolist():
            schedule, rows = priced.schedules.at(option), np.flatnonzero(is_legal[:, option])
            for recomputation, found in self.enumerated(
                Pipelines(priced.costs, rows, schedule, pricer.parts, pricer.profile)
            ):
                count += found.count
                if found.staging.step_time_s < solution.step_time_s * (1 - 2 * TOLERANCE):
                    faster = self._solution(priced, found.candidate, schedule, found.staging)
                    plan = faster.plan
                    assert plan
                    is_allowed = self.by_layer.allows(vars(plan), plan.recompute, plan.pp_split)
                    if is_allowed and self.by_layer.suits(recomputation, plan.pp_split):
                        solution = replace(faster, is_exact=solution.is_exact)
        return replace(solution, plans_priced=count)

    def enumerated(self, pipelines: Pipelines) -> Iterator[tuple[Recomputation, enumeration.Fastest]]:
        stated = self.by_layer.stated_splits(pipelines.schedule.stages)
        for each, layering in self._layerings.items():
            given = replace(pipelines, may_defer=each.may_defer), self.limit_bytes, layering, stated
            if each.by_layer:
                yield each, enumeration.as_stated(*given)
            elif each.leading:
                yield from ((each, found) for found in enumeration.by_leading_layers(*given))
            else:
                policies = filter(None, self.pricer.policy_indexes(self.by_layer.policies))
                yield from ((each, enumeration.by_first_of_each_type(*given, policy)) for policy in policies)

    def leanest(self, layout: int) -> Solution:
        """The plan of the layout that is likely to need the least memory, whether or not it fits."""
        by_layer, found = self.by_layer, []
        fixed = [each for each in by_layer.recomputations if each.by_layer and not each.only_deferring]
        fixed = fixed or [by_layer.uniform(name) for name in by_layer.policies]
        priced, sizes = self.bounds.with_sizes(layout, fixed)
        for flat in np.argsort(sizes, axis=None, kind="stable")[
            : min(_LEANEST_TRIED, np.isfinite(sizes).sum())
        ]:
            index, candidate, option = map(int, np.unravel_index(flat, sizes.shape))
            schedule, policies = priced.schedules.at(option), self._layering(fixed[index]).policies
            for split in by_layer.stated_splits(schedule.stages) or [
                even_split(len(policies), schedule.stages)
            ]:
                found.append(self._solution(priced, candidate, schedule, Staging(np.inf, split, policies)))
        return min(found, key=lambda solution: solution.peak_memory_gib)


def _values(priced: Priced, candidate: int, schedule: Schedule) -> dict[str, Any]:
    own = {"pp_schedule": schedule.name, "pp_virtual_stages": schedule.virtual_stages}
    return priced.candidates.row(candidate) | own
