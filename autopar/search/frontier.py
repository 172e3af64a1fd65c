"""What a search knows: the layouts that it has tried, and a lower bound for each of the rest."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace

import numpy as np

from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.cost.terms import Pricer
from autopar.plan.workload import workload_of
from autopar.search.branch import TIGHT, Branch, Key, Layout
from autopar.search.shortlist import LEVELS, Found, Shortlist
from autopar.search.solver.solver import Solution
from autopar.search.space.by_layer import LayerChoices
from autopar.search.space.space import Space
from autopar.search.space.variations import variations_of

_TIE = 1e-8
# This many of the most promising layouts get a trial even if they cannot enter the list, so that a study has
# the winner's neighbours too.
_UNSCREENED_TRIALS = 24
# Until plans are found, no cutoff keeps hopeless candidates from being priced. So bounds are at first raised
# only up to this many times the lowest of the next grade, as the list's plans are seldom slower than that.
_REACH = 1.25
IsTaken = Callable[[Key], bool]


def _is_never_taken(key: Key) -> bool:
    return False


class Frontier:
    """`chance` is the least chance of fitting that a plan must have; by default, the job's own."""

    def __init__(self, job: Job, space: Space, top: int, chance: float | None = None) -> None:
        self.chance = job.search.min_fit_probability if chance is None else chance
        self.space, self.shortlist, self.workload = space, Shortlist(top), workload_of(job)
        policies = LayerChoices(self.workload, space.choices).policies
        self.variations = list(variations_of(self.workload, space))
        self._pricers = [Pricer(variation.workload, policies) for variation in self.variations]
        self.branches = [branch for nodes in space.node_counts for branch in self._branches(nodes)]
        for nodes in space.fallback_node_counts:
            if any(branch.is_legal for branch in self.branches):
                break
            self.branches += self._branches(nodes)
        if not any(branch.is_legal for branch in self.branches):
            assert self.branches[0].why_empty
            raise self.branches[0].why_empty
        self.tried = 0
        self._lowest_s: dict[tuple[int, Branch], float] = {}

    def with_chance(self, chance: float, top: int | None = None, *, trusts_host: bool = False) -> "Frontier":
        """A new search of the same space, which shares this one's layouts and prices.

        With `trusts_host`, the chance is of the devices alone, and an unknown host has its assumed memory.
        """
        other = copy(self)
        other.chance, other.shortlist = chance, Shortlist(top or self.shortlist.size)
        other.branches = [branch.with_chance(chance, trusts_host) for branch in self.branches]
        other.tried, other._lowest_s = 0, {}
        return other

    @property
    def is_exact(self) -> bool:
        """Whether the solver has covered every plan of each layout that it has looked at."""
        return all(branch.is_exact for branch in self.branches)

    def _branches(self, nodes: int) -> Iterator[Branch]:
        for variation, pricer in zip(self.variations, self._pricers, strict=True):
            workload = variation.workload
            if nodes != workload.hardware.nodes:
                job = with_values(workload.job, {"cluster.nodes": nodes})
                workload = replace(workload, job=job, hardware=replace(workload.hardware, nodes=nodes))
            yield Branch(variation, workload, self.space, pricer.on(workload.hardware), self.chance)

    def locate(self, key: Key) -> Layout | None:
        """None for a layout outside the present space."""
        branch = next((branch for branch in self.branches if key[:2] == branch.prefix), None)
        row = None if branch is None else branch.find(key[2:])
        return None if branch is None or row is None else Layout(branch, row)

    def record(self, layout: Layout, solution: Solution) -> None:
        if layout.branch.is_settled[layout.row]:
            return
        layout.branch.is_settled[layout.row] = True
        self.tried += 1
        layout.branch.is_exact &= solution.is_exact
        if solution.plan and solution.step_time_s <= self.shortlist.ceiling_s:
            self.shortlist.add(Found(layout, solution.plan, solution.step_time_s, solution.peak_memory_gib))

    def best(self) -> list[Found]:
        return self.shortlist.best()

    def settle(self) -> list[Found]:
        """Searches to the proof, without a study."""
        while layout := self.next_by_bound():
            self.record(layout, layout.solve())
        return self.best()

    def has_plan(self) -> bool:
        """Whether any plan fits. It stops at the first, and leaves finding the best to the trials."""
        empty: set[Key] = set()
        while layout := self.next_by_bound(empty.__contains__):
            solver = layout.solver
            solution = solver.best_of(solver.bounds.priced(layout.row, np.inf), np.inf, takes_any=True)
            if solution.plan:
                return True
            layout.branch.solved[layout.row] = solution
            empty.add(layout.key)
        return False

    def next_by_bound(self, is_taken: IsTaken = _is_never_taken) -> Layout | None:
        """The untried layout with the lowest bound, among those that can still enter the list."""
        for level in LEVELS:
            while (layout := self._lowest(level, is_taken)) and not self._holds_up(level, layout):
                pass
            if layout or self.shortlist.is_full_at(level):
                return layout
        return None

    def _holds_up(self, level: int, layout: Layout) -> bool:
        """Tries the next dearer way to raise the layout's bound, unless none is left."""
        branch = layout.branch
        # A plan that ties with a listed one may take its place, so the cutoffs leave room for ties.
        cutoffs_s = np.broadcast_to(self.shortlist.cutoffs_s(level, branch) * (1 + _TIE), len(branch))
        is_open, cutoff_s = self._is_open(level, branch), float(cutoffs_s[layout.row])
        if (grade := int(branch.grades[layout.row])) != TIGHT:
            if (is_unlimited := np.isinf(cutoffs_s)).any():
                cutoffs_s = np.where(is_unlimited, self._reach_s(level, grade, layout.bound_s), cutoffs_s)
            branch.raise_bounds(grade, is_open, cutoffs_s)
            return False
        # Where few kinds of plan fit, the list stays short, and screening rules out those that do not fit.
        is_screened = self.tried >= _UNSCREENED_TRIALS and bool(self.shortlist.found)
        return (
            (self.tried < _UNSCREENED_TRIALS and np.isinf(self.shortlist.ceiling_s))
            or (np.isinf(cutoff_s) and not is_screened)
            or branch.beats(layout.row, cutoffs_s, is_open)
        )

    def _reach_s(self, level: int, grade: int, lowest_s: float) -> float:
        """How far to raise bounds of this grade. It is infinite where none that was raised leaves hope."""
        bounded = [branch for branch in self.branches if branch.is_bounded]
        if not any(grade in branch.raised_grades for branch in bounded):
            return _REACH**2 * lowest_s
        raised = (each.bounds_s[self._is_open(level, each) & (each.grades > grade)] for each in bounded)
        return _REACH * max(min(bounds_s.min(initial=np.inf) for bounds_s in raised), lowest_s)

    def _is_open(self, level: int, branch: Branch) -> np.ndarray:
        return ~branch.is_settled & (branch.bounds_s <= self.shortlist.cutoffs_s(level, branch))

    def _lowest(self, level: int, is_taken: IsTaken) -> Layout | None:
        lowest, lowest_s, slowest_s = None, np.inf, self.shortlist.slowest_s(level)
        for branch in self.branches:
            # Bounds only rise and cutoffs only fall, so what was a branch's lowest stays a bound on it.
            known_s = self._lowest_s.get((level, branch), 0.0 if branch.is_bounded else branch.least_s)
            if known_s > slowest_s or known_s >= lowest_s:
                continue
            bounds_s = np.where(self._is_open(level, branch), branch.bounds_s, np.inf)
            self._lowest_s[level, branch] = bounds_s.min(initial=np.inf) if level == 0 else 0.0
            while bounds_s.min(initial=np.inf) < lowest_s:
                layout = Layout(branch, int(bounds_s.argmin()))
                if not is_taken(layout.key):
                    lowest, lowest_s = layout, layout.bound_s
                bounds_s[layout.row] = np.inf
        return lowest

    def lowest_bound_s(self) -> float:
        """Of all untried layouts, as the bounds stand."""
        bounds_s = (
            branch.bounds_s[~branch.is_settled].min(initial=np.inf) if branch.is_bounded else branch.least_s
            for branch in self.branches
        )
        return float(min(bounds_s))

    def untried_rows(self) -> Iterator[tuple[Branch, np.ndarray]]:
        """Every layout that may fit, whatever its bound."""
        for branch in self.branches:
            branch.tighten_all()
            yield branch, np.flatnonzero(np.isfinite(branch.bounds_s) & ~branch.is_settled)

    def untried(self) -> Iterator[Layout]:
        for branch, rows in self.untried_rows():
            yield from (Layout(branch, row) for row in rows.tolist() if not branch.is_settled[row])
