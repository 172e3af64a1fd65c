"""The layouts of one workload: a bound for each, and the best plan within any."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autopar.config.choices import RECOMPUTE_MODES
from autopar.cost.estimate import tensor_limit_bytes
from autopar.cost.ops import OpCosts
from autopar.cost.parts import MODES, parts_of
from autopar.cost.points import Points
from autopar.cost.ranks import Pipeline
from autopar.cost.units import UnitCosts, unit_costs
from autopar.hardware.figures import Hardware
from autopar.plan.plan import Plan
from autopar.plan.schedules import Schedule, even_split
from autopar.search.bounds import Bounds, bounds
from autopar.search.grid import Grid
from autopar.search.stages import TOLERANCE, StageSolver

_LAYOUTS_AT_ONCE = 1024


@dataclass(frozen=True)
class Solution:
    plan: Plan | None  # None when nothing fits
    step_time_s: float
    plans_priced: int = 0
    is_exact: bool = True


class Solver:
    def __init__(self, grid: Grid, hardware: Hardware, ops: OpCosts) -> None:
        self.grid, self.workload, self.hardware = grid, grid.workload, hardware
        self.parts, self.ops = parts_of(self.workload), ops
        self.limit_bytes = tensor_limit_bytes(self.workload, hardware)

    @cached_property
    def layout_bounds(self) -> Bounds:
        time_s, tensor_bytes = np.full((2, len(self.grid)), np.inf)
        by_pp = np.argsort(self.grid.layouts["pp_size"], kind="stable")
        for start in range(0, len(by_pp), _LAYOUTS_AT_ONCE):
            points, owners = self.grid.points(by_pp[start : start + _LAYOUTS_AT_ONCE])
            units = unit_costs(self.workload, self.hardware, points, self.ops)
            for pp_size in np.unique(points.pp_size).tolist():
                rows = np.flatnonzero(points.pp_size[:, 0] == pp_size)
                for stack in self.grid.stacks:
                    found = self._bounds(points, units, rows, stack)
                    np.minimum.at(time_s, owners[rows], found.time_s.min(1, initial=np.inf))
                    np.minimum.at(tensor_bytes, owners[rows], found.tensor_bytes.min(1, initial=np.inf))
        if np.isinf(tensor_bytes).all():
            self.grid.refuse_schedules()
        return Bounds(time_s * (1 - TOLERANCE), tensor_bytes)

    def _bounds(
        self, points: Points, units: UnitCosts, rows: np.ndarray, stack: tuple[str, ...] | None
    ) -> Bounds:
        schedules = self.grid.schedules(int(points.pp_size[rows[0], 0]))
        modes = [RECOMPUTE_MODES.index(mode) for mode in set(stack)] if stack else [0, MODES - 1]
        found = bounds(
            units,
            rows,
            schedules,
            self.parts,
            self.workload.engine,
            (min(modes), max(modes)),
            self.limit_bytes,
        )
        is_legal = self.grid.is_schedulable(points.take(rows), schedules)
        has_host_room = units.host_bytes[rows, None] <= self.hardware.host_memory_bytes
        return Bounds(
            np.where(is_legal & has_host_room, found.time_s, np.inf),
            np.where(is_legal, found.tensor_bytes, np.inf),
        )

    def solve(self, layout: int) -> Solution:
        points, _ = self.grid.points(np.array([layout]))
        units, rows = unit_costs(self.workload, self.hardware, points, self.ops), np.arange(len(points))
        stacks = self.grid.stacks
        floors_s = np.stack([self._bounds(points, units, rows, stack).time_s for stack in stacks])
        best, cutoff_s, priced, is_exact = None, np.inf, 0, True
        for flat in np.argsort(floors_s, axis=None, kind="stable"):
            if floors_s.flat[flat] >= cutoff_s:
                break
            stack, point, option = map(int, np.unravel_index(flat, floors_s.shape))
            schedule = self._schedule(points, option)
            stated = self.grid.splits(schedule.stages)
            for modes in self._stacks_under(schedule, stacks[stack]):
                may_defer = modes is not None and set(modes) == {"none"}
                pipeline = Pipeline(units, point, schedule, self.parts, self.workload.engine, may_defer)
                solver = StageSolver(pipeline, self.limit_bytes, modes)
                if staging := solver.solve(tuple(stated) if stated else None, cutoff_s):
                    best, cutoff_s = (solver, staging), staging.step_time_s * (1 - TOLERANCE)
                priced, is_exact = priced + solver.plans_priced, is_exact and solver.is_exact
        if best is None:
            return Solution(None, np.inf, priced, is_exact)
        solver, staging = best
        pipeline = solver.pipeline
        plan = _plan(
            points, pipeline.point, pipeline.schedule, tuple(staging.split.tolist()), solver.modes(staging)
        )
        return Solution(plan, staging.step_time_s, priced, is_exact)

    def _stacks_under(
        self, schedule: Schedule, stack: tuple[str, ...] | None
    ) -> list[tuple[str, ...] | None]:
        """Under a zero-bubble schedule, a plan without recomputation has a formula of its own."""
        if stack is None and schedule.defers_weight_gradients:
            return [("none",) * len(self.parts.of_layer), None]
        return [stack]

    def leanest(self, layout: int) -> list[Plan]:
        """The layout's plans that are likely to need the least memory."""
        points, _ = self.grid.points(np.array([layout]))
        units, layers = unit_costs(self.workload, self.hardware, points, self.ops), len(self.parts.of_layer)
        plans = []
        for stack in (stated or ("full",) * layers for stated in self.grid.stacks):
            sizes = self._bounds(points, units, np.arange(len(points)), stack).tensor_bytes
            for flat in np.argsort(sizes, axis=None, kind="stable")[: min(3, np.isfinite(sizes).sum())]:
                point, option = map(int, np.unravel_index(flat, sizes.shape))
                schedule = self._schedule(points, option)
                splits = self.grid.splits(schedule.stages) or [even_split(layers, schedule.stages)]
                plans += [_plan(points, point, schedule, split, stack) for split in splits]
        return plans

    def _schedule(self, points: Points, option: int) -> Schedule:
        rivals = self.grid.schedules(int(points.pp_size[0, 0]))
        return Schedule(str(rivals.name[option]), rivals.ranks, int(rivals.virtual_stages[option]))


def _plan(
    points: Points, point: int, schedule: Schedule, split: tuple[int, ...], modes: tuple[str, ...]
) -> Plan:
    return Plan(
        **points.row(point),
        pp_schedule=schedule.name,
        pp_virtual_stages=schedule.virtual_stages,
        pp_split=split,
        recompute=modes,
    )
