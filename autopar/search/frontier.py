"""What a search knows: the layouts tried, a bound for each of the rest, and so what is left to try."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.cost.estimate import model_flops
from autopar.cost.ops import OpCosts
from autopar.hardware.figures import Hardware
from autopar.plan.plan import Plan
from autopar.plan.workload import Workload, workload_of
from autopar.search.grid import DEGREE_KEYS, LAYOUT_KEYS, Grid, NoLegalPlanError
from autopar.search.solver import Solution, Solver
from autopar.search.space import Space
from autopar.search.variations import variations_of

TRIAL_KEYS = ("nodes", "overrides", *LAYOUT_KEYS)
_REFINED_AT_ONCE = 384
Key = tuple[int, ...]  # a trial's values for TRIAL_KEYS


class Branch:
    """The layouts of one variation on one number of nodes, listed and bounded only if they may matter."""

    def __init__(self, workload: Workload, space: Space, ops: OpCosts, number: int) -> None:
        self.workload, self.space, self.ops = workload, space, ops
        self.prefix = (workload.hardware.nodes, number)
        self.is_bounded = False
        self.refusal: NoLegalPlanError | None = None

    @cached_property
    def floor_s(self) -> float:
        return model_flops(self.workload) / (self.workload.hardware.devices * _best_rate(self.workload))

    @cached_property
    def solver(self) -> Solver | None:
        try:
            return Solver(Grid(self.workload, self.space.choices), self.workload.hardware, self.ops)
        except NoLegalPlanError as refusal:
            self.refusal = refusal
            return None

    @cached_property
    def table(self) -> np.ndarray:
        """[layout, LAYOUT_KEYS]"""
        if self.solver is None:
            return np.zeros((0, len(LAYOUT_KEYS)), int)
        return np.column_stack([self.solver.grid.layouts[key] for key in LAYOUT_KEYS])

    @cached_property
    def index_of(self) -> dict[Key, int]:
        return {(*self.prefix, *row): index for index, row in enumerate(self.table.tolist())}

    @cached_property
    def families(self) -> np.ndarray:
        """Equal for near-twins, which lie side by side."""
        return self.solver.grid.families if self.solver else np.zeros(0, int)

    @cached_property
    def family_best_s(self) -> np.ndarray:
        return np.full(len(self.table), np.inf)

    @cached_property
    def is_settled(self) -> np.ndarray:
        return np.zeros(len(self.table), bool)

    @cached_property
    def bounds_s(self) -> np.ndarray:
        """Quick ones at first, which `refine` replaces."""
        self.is_bounded = True
        try:
            return self.solver.floors_s() if self.solver else np.zeros(0)
        except NoLegalPlanError as refusal:
            self.refusal = refusal
            return np.full(len(self.table), np.inf)

    @cached_property
    def is_refined(self) -> np.ndarray:
        return np.isinf(self.bounds_s)

    def refine(self, most: int | None = None, ceiling_s: float = np.inf) -> None:
        """The lowest of the quick bounds."""
        layouts = np.flatnonzero(~self.is_refined & (self.bounds_s <= ceiling_s))
        layouts = layouts[np.argsort(self.bounds_s[layouts], kind="stable")[:most]]
        if self.solver and len(layouts):
            self.bounds_s[layouts] = np.maximum(
                self.bounds_s[layouts], self.solver.layout_bounds(layouts).time_s
            )
            self.is_refined[layouts] = True

    def key(self, layout: int) -> Key:
        return (*self.prefix, *self.table[layout].tolist())


def _best_rate(workload: Workload) -> float:
    hardware: Hardware = workload.hardware
    efficiency = hardware.efficiency
    rate = max(hardware.flops_per_s, hardware.fp32_flops_per_s) * max(
        efficiency.matmul, efficiency.attention, efficiency.tuned_attention
    )
    is_fp8 = any(op.product and op.product.number_format for kind in workload.graph.kinds for op in kind.ops)
    return max(rate, is_fp8 * (hardware.fp8_flops_per_s or 0) * efficiency.fp8_matmul)


class Candidate(NamedTuple):
    branch: Branch
    layout: int

    @property
    def key(self) -> Key:
        return self.branch.key(self.layout)

    @property
    def bound_s(self) -> float:
        return float(self.branch.bounds_s[self.layout])

    def solve(self, *, prices_all: bool = False) -> Solution:
        assert self.branch.solver
        return self.branch.solver.solve(self.layout, prices_all=prices_all)


@dataclass(frozen=True)
class Found:
    candidate: Candidate
    plan: Plan
    step_time_s: float

    @cached_property
    def order(self) -> tuple[Any, ...]:
        """Ties go to more nodes, then to lower degrees, whatever order the trials ran in."""
        nodes, *rest = self.candidate.key
        return float(f"{self.step_time_s:.9e}"), -nodes, *rest


class Frontier:
    def __init__(self, job: Job, space: Space, top: int) -> None:
        self.top = top
        self.workload = workload_of(job)
        self._variations = [
            (variation, OpCosts(variation.workload, variation.workload.hardware))
            for variation in variations_of(self.workload, space)
        ]
        self.branches = [branch for nodes in space.node_counts for branch in self._branches(space, nodes)]
        for nodes in space.fallback_node_counts:
            if any(self._is_legal(branch) for branch in self.branches):
                break
            self.branches += self._branches(space, nodes)
        if not any(self._is_legal(branch) for branch in self.branches):
            assert self.branches[0].refusal
            raise self.branches[0].refusal
        self.found: list[Found] = []
        self.tried = 0
        self.best_s: float | None = None
        self.is_exact = True
        self._leaders: dict[Key, Found] = {}
        self._threshold_s = np.inf

    def _branches(self, space: Space, nodes: int) -> Iterator[Branch]:
        for variation, ops in self._variations:
            workload = variation.workload
            if nodes != workload.hardware.nodes:
                job = with_values(workload.job, {"cluster.nodes": nodes})
                workload = replace(workload, job=job, hardware=replace(workload.hardware, nodes=nodes))
            yield Branch(workload, space, ops, variation.number)

    @staticmethod
    def _is_legal(branch: Branch) -> bool:
        return len(branch.bounds_s) > 0 and branch.refusal is None

    def locate(self, key: Key) -> Candidate | None:
        """None for a trial outside the present space."""
        branch = next(
            (branch for branch in self.branches if key[: len(branch.prefix)] == branch.prefix), None
        )
        layout = branch.index_of.get(key) if branch else None
        return None if branch is None or layout is None else Candidate(branch, layout)

    def record(self, candidate: Candidate, solution: Solution) -> None:
        branch, layout = candidate
        if branch.is_settled[layout]:
            return
        branch.is_settled[layout] = True
        self.tried += 1
        self.is_exact &= solution.is_exact
        if solution.plan is None:
            return
        found, family = Found(candidate, solution.plan, solution.step_time_s), int(branch.families[layout])
        self.found.append(found)
        self.best_s = min(found.step_time_s, self.best_s or np.inf)
        degrees = (branch.workload.hardware.nodes, *branch.table[layout, : len(DEGREE_KEYS)].tolist())
        leader = self._leaders.get(degrees)
        branch.family_best_s[family] = min(found.step_time_s, leader.step_time_s if leader else np.inf)
        if leader is None or found.order < leader.order:
            self._leaders[degrees] = found
            if found.step_time_s < self._threshold_s and len(self._leaders) >= self.top:
                self._threshold_s = sorted(best.step_time_s for best in self._leaders.values())[self.top - 1]

    def best(self) -> list[Found]:
        """The best of each family; near-twins only where there are too few families."""
        leaders = sorted(self._leaders.values(), key=lambda found: found.order)[: self.top]
        twins = sorted((found for found in self.found if found not in leaders), key=lambda found: found.order)
        return sorted(leaders + twins[: self.top - len(leaders)], key=lambda found: found.order)

    def next_by_bound(self, is_taken: Callable[[Key], bool] = lambda key: False) -> Candidate | None:
        """The untried layout with the lowest bound, among those that can still enter the top."""
        found = self._lowest(is_taken, self._threshold_s, skips_twins=True)
        if found is None and len(self._leaders) < self.top:
            best = self.best()
            found = self._lowest(is_taken, best[-1].step_time_s if len(best) == self.top else np.inf, False)
        return found

    def _lowest(
        self, is_taken: Callable[[Key], bool], ceiling_s: float, skips_twins: bool
    ) -> Candidate | None:
        while (found := self._lowest_so_far(is_taken, ceiling_s, skips_twins)) is not None:
            if found.branch.is_refined[found.layout]:
                break
            found.branch.refine(_REFINED_AT_ONCE, ceiling_s)
        return found

    def _lowest_so_far(
        self, is_taken: Callable[[Key], bool], ceiling_s: float, skips_twins: bool
    ) -> Candidate | None:
        lowest = None
        for branch in self.branches:
            if not branch.is_bounded and branch.floor_s > (lowest.bound_s if lowest else ceiling_s):
                continue
            is_open = ~branch.is_settled & (branch.bounds_s <= ceiling_s)
            if skips_twins:
                is_open &= branch.bounds_s <= branch.family_best_s[branch.families]
            bounds_s = np.where(is_open, branch.bounds_s, np.inf)
            while np.isfinite(bounds_s).any() and is_taken(branch.key(int(bounds_s.argmin()))):
                bounds_s[bounds_s.argmin()] = np.inf
            if bounds_s.min(initial=np.inf) < (lowest.bound_s if lowest else np.inf):
                lowest = Candidate(branch, int(bounds_s.argmin()))
        return lowest

    def untried(self) -> Iterator[Candidate]:
        """Every layout that may fit, whatever its bound."""
        for branch in self.branches:
            branch.refine()
            for layout in np.flatnonzero(np.isfinite(branch.bounds_s)).tolist():
                if not branch.is_settled[layout]:
                    yield Candidate(branch, layout)
