"""The layouts of one variation of a job on one number of nodes. They are listed only if they may matter."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from autopar.cost.flops import model_flops
from autopar.cost.terms import Pricer
from autopar.hardware.calibration import ATTENTION_RATES
from autopar.hardware.collectives import Array
from autopar.plan.workload import Workload
from autopar.search.grid import DEGREE_KEYS, LAYOUT_KEYS, Grid, NoLegalPlanError
from autopar.search.solver.solver import Solution, Solver
from autopar.search.space.columns import group_numbers
from autopar.search.space.space import Space
from autopar.search.space.variations import Variation

Key = tuple[Any, ...]  # Names a layout: its nodes, its variation's number, and its values of LAYOUT_KEYS.
# Plans count as different where they differ in which of these axes they use. dp takes whatever is left.
AXIS_KEYS = ("tp_size", "cp_size", "ep_size", "pp_size")
# The grades of a layout's bound, from the cheapest to work out.
QUICK, BY_FAMILY, TIGHT = range(3)
_RAISED_AT_ONCE = {QUICK: 2048, BY_FAMILY: 256}


class Branch:
    def __init__(
        self, variation: Variation, workload: Workload, space: Space, pricer: Pricer, chance: float
    ) -> None:
        self.variation, self.workload, self.space, self.pricer = variation, workload, space, pricer
        self.chance = chance  # The least chance of fitting that a plan must have.
        self.prefix = (workload.hardware.nodes, variation.number)
        self.is_bounded, self.is_exact = False, True
        self.raised_grades: set[int] = set()
        self.solved: dict[int, Solution] = {}  # By `beats`, and waiting for their trials.
        # The cutoff that each layout's family, taken together, last beat.
        self._beaten_s: dict[int, float] = {}
        self.why_empty: NoLegalPlanError | None = None

    @cached_property
    def least_s(self) -> float:
        """The model's arithmetic at the device's best rate, which no layout can beat."""
        hardware, graph = self.workload.hardware, self.workload.graph
        efficiency = hardware.efficiency
        best_share = max(efficiency.matmul, *(getattr(efficiency, name) for name in ATTENTION_RATES))
        has_fp8 = any(op.matmul and op.matmul.number_format for each in graph.layer_types for op in each.ops)
        rate = max(
            max(hardware.flops_per_s, hardware.fp32_flops_per_s) * best_share,
            has_fp8 * (hardware.fp8_flops_per_s or 0) * efficiency.fp8_matmul,
        )
        return model_flops(self.pricer.workload) / (hardware.devices * rate)

    @cached_property
    def grid(self) -> Grid:
        return Grid(self.workload, self.space.choices)

    def with_chance(self, chance: float, trusts_host: bool = False) -> "Branch":
        """The same layouts, untried. They are not listed again if this branch has listed them."""
        pricer, hardware = self.pricer, self.pricer.hardware
        if trusts_host:
            pricer = pricer.on(replace(hardware, sure_host_bytes=hardware.host_memory_bytes))
        other = Branch(self.variation, self.workload, self.space, pricer, chance)
        if "grid" in vars(self):
            other.grid = self.grid
        return other

    @cached_property
    def solver(self) -> Solver | None:
        try:
            return Solver(self.grid, self.pricer, self.chance)
        except NoLegalPlanError as error:
            self.why_empty = error
            return None

    @cached_property
    def layouts(self) -> dict[str, np.ndarray]:
        return self.solver.grid.layouts if self.solver else dict.fromkeys(LAYOUT_KEYS, np.zeros(0, int))

    def __len__(self) -> int:
        return len(self.layouts["tp_size"])

    @property
    def is_legal(self) -> bool:
        return len(self.bounds_s) > 0 and self.why_empty is None

    @cached_property
    def axis_sets(self) -> np.ndarray:
        """Each layout's set of axes in use, with one bit for each."""
        return np.asarray(sum((self.layouts[key] > 1) << bit for bit, key in enumerate(AXIS_KEYS)))

    @cached_property
    def degree_groups(self) -> np.ndarray:
        """Equal for layouts with the same degrees."""
        return group_numbers(self.layouts, DEGREE_KEYS)

    @cached_property
    def is_settled(self) -> np.ndarray:
        return np.zeros(len(self), bool)

    @cached_property
    def bounds_s(self) -> np.ndarray:
        """On each layout's step time. They are quick ones until `raise_bounds` replaces them."""
        self.is_bounded = True
        try:
            return self.solver.bounds.quick_s() if self.solver else np.zeros(0)
        except NoLegalPlanError as error:
            self.why_empty = error
            return np.full(len(self), np.inf)

    @cached_property
    def grades(self) -> np.ndarray:
        """How far each layout's bound has been raised."""
        return np.where(np.isinf(self.bounds_s), TIGHT, QUICK).astype(np.int8)

    def raise_bounds(self, grade: int, is_wanted: Array = True, cutoffs_s: Array = np.inf) -> None:
        """Takes the lowest wanted bounds of this grade to the next. One that passes its cutoff may stay."""
        layouts = np.flatnonzero((self.grades == grade) & is_wanted & (self.bounds_s <= cutoffs_s))
        layouts = layouts[np.argsort(self.bounds_s[layouts], kind="stable")[: _RAISED_AT_ONCE[grade]]]
        if self.solver and len(layouts):
            bounds = self.solver.bounds
            raised = (bounds.by_family if grade == QUICK else bounds.tight)(layouts, cutoffs_s)
            self.bounds_s[layouts] = np.maximum(self.bounds_s[layouts], raised.time_s)
            self.grades[layouts] = np.where(np.isinf(raised.time_s), TIGHT, grade + ~raised.is_cut_off)
            self.raised_grades.add(grade)

    def tighten_all(self) -> None:
        for grade in (QUICK, BY_FAMILY):
            while (self.grades == grade).any():
                self.raise_bounds(grade)

    def beats(self, row: int, cutoffs_s: np.ndarray, is_open: np.ndarray) -> bool:
        """Whether the layout has a plan that is faster than its cutoff. If not, that is its new bound.

        The solver shows this much sooner than it finds a slow layout's best plan, so that needs no trial.
        Often it can show it for the other open layouts of the family in the same go.
        """
        solver, cutoff_s = self.solver, float(cutoffs_s[row])
        if row in self.solved or solver is None:
            return True
        family = np.flatnonzero(is_open & (solver.grid.families == solver.grid.families[row]))
        tight = np.flatnonzero(is_open & (self.grades == TIGHT))
        solver.bounds.price_ahead(family, tight[np.argsort(self.bounds_s[tight], kind="stable")], cutoffs_s)
        if len(family) > 1 and (row not in self._beaten_s or self._beaten_s[row] > cutoff_s):
            priced, alike = solver.bounds.dominating(row, family, cutoff_s)
            if priced and not self._has_plan(
                solver.best_of(priced, cutoff_s, takes_any=True), alike, cutoff_s
            ):
                return False
            self._beaten_s |= dict.fromkeys(alike.tolist(), cutoff_s)
        solution = solver.solve(row, cutoff_s=cutoff_s)
        if self._has_plan(solution, np.array([row]), cutoff_s):
            self.solved[row] = solution
        return row in self.solved

    def _has_plan(self, solution: Solution, rows: np.ndarray, cutoff_s: float) -> bool:
        if solution.plan is None:
            self.is_exact &= solution.is_exact
            self.bounds_s[rows] = np.maximum(self.bounds_s[rows], cutoff_s)
        return solution.plan is not None

    def find(self, values: Key) -> int | None:
        """The layout with these values of LAYOUT_KEYS."""
        rows = np.arange(len(self))
        for key, value in zip(LAYOUT_KEYS, values, strict=True):
            rows = rows[self.layouts[key][rows] == value]
        return int(rows[0]) if len(rows) else None


class Layout(NamedTuple):
    branch: Branch
    row: int

    @property
    def values(self) -> dict[str, Any]:
        return {key: self.branch.layouts[key].item(self.row) for key in LAYOUT_KEYS}

    @property
    def key(self) -> Key:
        return (*self.branch.prefix, *self.values.values())

    @property
    def bound_s(self) -> float:
        return float(self.branch.bounds_s[self.row])

    @property
    def solver(self) -> Solver:
        assert self.branch.solver
        return self.branch.solver

    def solve(self, *, prices_all: bool = False) -> Solution:
        known = None if prices_all else self.branch.solved.pop(self.row, None)
        return known or self.solver.solve(self.row, prices_all=prices_all)
