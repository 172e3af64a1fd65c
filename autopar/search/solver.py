"""The layouts of one workload: a bound for each, and the best plan within any."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from autopar.config.choices import RECOMPUTE_MODES
from autopar.cost.estimate import tensor_limit_bytes
from autopar.cost.ops import OpCosts
from autopar.cost.parts import MODES, parts_of
from autopar.cost.points import Points
from autopar.cost.ranks import Pipeline, Pipelines
from autopar.cost.units import UnitCosts, unit_costs
from autopar.hardware.figures import Hardware
from autopar.plan.plan import Plan
from autopar.plan.schedules import Schedule, even_split
from autopar.search.bounds import Bounds, Relaxation, commonest_kind
from autopar.search.enumeration import enumerated
from autopar.search.grid import LAYOUT_KEYS, Grid
from autopar.search.occupancy import GROUPS, Occupancy, occupancy
from autopar.search.stages import TOLERANCE, StageSolver, Staging

_LAYOUTS_AT_ONCE = 512
_KEPT_OF_EACH_BATCH = 128  # layouts, whose prices then need not be worked out again to solve them


@dataclass(frozen=True)
class Solution:
    plan: Plan | None  # None when nothing fits
    step_time_s: float
    plans_priced: int = 0
    is_exact: bool = True


class _Stack(NamedTuple):
    modes: tuple[str, ...] | None  # for each layer; None where the solver chooses them
    only_deferring: bool = False  # under other schedules, another stack covers it

    @property
    def may_defer(self) -> bool:
        return self.modes is not None and set(self.modes) == {"none"}


class _Priced(NamedTuple):
    """One layout's points."""

    points: Points
    units: UnitCosts
    bounds_s: np.ndarray  # [stack, point, schedule]


class Solver:
    def __init__(self, grid: Grid, hardware: Hardware, ops: OpCosts) -> None:
        self.grid, self.workload, self.hardware = grid, grid.workload, hardware
        self.parts, self.ops = parts_of(self.workload), ops
        self.limit_bytes = tensor_limit_bytes(self.workload, hardware)
        self._is_main = tuple((self.parts.of_layer == commonest_kind(self.parts)).tolist())
        self._occupancies: dict[tuple[int, int], np.ndarray] = {}
        self._kept: dict[int, _Priced] = {}
        self._stacks = [_Stack(modes) for modes in grid.stacks]
        if grid.stacks == [None]:  # without recomputation, zero-bubble schedules have a formula of their own
            self._stacks.insert(0, self._uniform("none")._replace(only_deferring=True))

    def _uniform(self, mode: str) -> _Stack:
        return _Stack((mode,) * len(self.parts.of_layer))

    def _units(self, points: Points) -> UnitCosts:
        return unit_costs(self.workload, self.hardware, points, self.ops)

    def floors_s(self) -> np.ndarray:
        """Quick bounds for all layouts: their work, spread evenly, if their states can fit at all."""
        grid = self.grid
        points, owners = grid.points(np.unique(grid.families, return_index=True)[1])
        has_schedule = np.zeros(len(points), bool)
        for rows in _by_pipeline_size(points):
            schedules = grid.schedules(int(points.pp_size[rows[0], 0]))
            has_schedule[rows] = grid.is_schedulable(points.take(rows), schedules).any(1)
        if not has_schedule.any():
            grid.refuse_schedules(points)
        points, owners = points.take(has_schedule), owners[has_schedule]
        # Neither dp nor pp makes a micro-batch's own work any less.
        shapes, place = points.distinct(
            "micro_batch_size",
            "tp_size",
            "cp_size",
            "cp_method",
            "ep_size",
            "sequence_parallel",
            "loss_parallel",
        )
        items = self._units(replace(shapes, pp_size=np.ones_like(shapes.pp_size))).micro_items_s
        work_s = sum(item[..., 0] for name, item in items.items() if name != "dp") @ self.parts.totals
        share = self.workload.global_batch_size / (points.dp_size * points.micro_batch_size * points.pp_size)
        by_family = np.full(grid.families[-1] + 1, np.inf)
        np.minimum.at(by_family, grid.families[owners], work_s[place] * share[:, 0])
        # What a rank holds all through the step is the same at each of a layout's points.
        any_point = {
            "cp_method": "ulysses",
            "sequence_parallel": False,
            "loss_parallel": False,
            "micro_batch_size": 1,
        }
        one_each = Points.of(
            {key: np.full(len(grid), value) for key, value in any_point.items()} | grid.layouts
        )
        # Copies of the states and the pipeline's length add nothing to what one part holds.
        alike = replace(one_each, dp_size=one_each.dp_size > 1, pp_size=one_each.pp_size > 1)
        place = alike.distinct(*LAYOUT_KEYS)[1]
        unlike = one_each.take(np.unique(place, return_index=True)[1])
        held = (self._units(unlike).held_bytes @ self.parts.totals)[place] / grid.layouts["pp_size"]
        fits = held <= self.limit_bytes * (1 + TOLERANCE)
        return np.where(fits, by_family[grid.families], np.inf) * (1 - TOLERANCE)

    def layout_bounds(self, layouts: np.ndarray) -> Bounds:
        time_s, tensor_bytes = np.full((2, len(self.grid)), np.inf)
        by_pp = layouts[np.argsort(self.grid.layouts["pp_size"][layouts], kind="stable")]
        for start in range(0, len(by_pp), _LAYOUTS_AT_ONCE):
            batch = by_pp[start : start + _LAYOUTS_AT_ONCE]
            points, owners = self.grid.points(batch)
            if not len(points):
                continue
            units, by_pp_size = self._units(points), {}
            for rows in _by_pipeline_size(points):
                found = self._bounds(points, units, rows, self._stacks)
                np.minimum.at(time_s, owners[rows], found.time_s.min((0, 2), initial=np.inf))
                np.minimum.at(tensor_bytes, owners[rows], found.tensor_bytes.min((0, 2), initial=np.inf))
                by_pp_size[points.pp_size[rows[0], 0]] = rows, found.time_s
            lowest = batch[time_s[batch].argsort()[:_KEPT_OF_EACH_BATCH]]
            for layout in lowest[np.isfinite(time_s[lowest])].tolist() if len(batch) == len(by_pp) else ():
                rows, bounds_s = by_pp_size[self.grid.layouts["pp_size"][layout]]
                own = np.flatnonzero(owners[rows] == layout)
                self._kept[layout] = _Priced(
                    points.take(rows[own]), _totals(units, rows[own]), bounds_s[:, own]
                )
        return Bounds(time_s[layouts] * (1 - TOLERANCE), tensor_bytes[layouts])

    @cached_property
    def by_memory(self) -> np.ndarray:
        """The layouts that have a plan, from the one that may need the least memory."""
        sizes = self.layout_bounds(np.arange(len(self.grid))).tensor_bytes
        return np.argsort(sizes, kind="stable")[: np.isfinite(sizes).sum()]

    def _bounds(self, points: Points, units: UnitCosts, rows: np.ndarray, stacks: list[_Stack]) -> Bounds:
        """[stack, row, schedule]"""
        schedules = self.grid.schedules(int(points.pp_size[rows[0], 0]))
        is_legal = self.grid.is_schedulable(points.take(rows), schedules)
        counts, first, place = np.unique(units.micro_batches[rows], return_index=True, return_inverse=True)
        tables = np.array(
            [self._occupancy(schedules, int(m), is_legal[row]) for m, row in zip(counts, first, strict=True)]
        )[place]
        held = Occupancy(tables[..., :GROUPS], *np.moveaxis(tables[..., GROUPS:], -1, 0))
        relaxation = Relaxation(
            units, rows, schedules, held, self.parts, self.workload.engine, self.limit_bytes
        )
        time_s, tensor_bytes = np.full((2, len(stacks), *is_legal.shape), np.inf)
        has_host_room = units.host_bytes[rows, None] <= self.hardware.host_memory_bytes
        for index, stack in enumerate(stacks):
            applies = is_legal & (schedules.defers_weight_gradients | (not stack.only_deferring))
            if applies.any():
                modes = (
                    [RECOMPUTE_MODES.index(mode) for mode in set(stack.modes)]
                    if stack.modes
                    else [0, MODES - 1]
                )
                found = relaxation.bounds(min(modes), max(modes), stack.may_defer)
                time_s[index] = np.where(applies & has_host_room, found.time_s, np.inf)
                tensor_bytes[index] = np.where(applies, found.tensor_bytes, np.inf)
        return Bounds(time_s, tensor_bytes)

    def _occupancy(self, schedules: Schedule, micro_batches: int, is_legal: np.ndarray) -> np.ndarray:
        """[schedule, figure]"""
        key = schedules.ranks, micro_batches
        if key not in self._occupancies:
            table = self._occupancies[key] = np.ones((len(is_legal), GROUPS + len(Occupancy._fields) - 1))
            for option in np.flatnonzero(is_legal).tolist():
                schedule = _picked(schedules, option)
                alive, *rest = occupancy(
                    schedule, micro_batches, self._is_main, self.grid.splits(schedule.stages)
                )
                table[option] = *alive, *rest
        return self._occupancies[key]

    def _priced(self, layout: int) -> _Priced:
        if layout in self._kept:
            return self._kept.pop(layout)
        points, _ = self.grid.points(np.array([layout]))
        units = self._units(points)
        return _Priced(
            points, units, self._bounds(points, units, np.arange(len(points)), self._stacks).time_s
        )

    def _stage_solver(self, units: UnitCosts, stack: _Stack, point: int, schedule: Schedule) -> StageSolver:
        pipeline = Pipeline(units, point, schedule, self.parts, self.workload.engine, stack.may_defer)
        return StageSolver(pipeline, self.limit_bytes, stack.modes)

    def solve(self, layout: int, *, prices_all: bool = False) -> Solution:
        """`prices_all` also enumerates the layout's plans, past any bound."""
        points, units, bounds_s = self._priced(layout)
        schedules = self.grid.schedules(int(points.pp_size[0, 0]))
        best, cutoff_s, tried = None, np.inf, []
        # Rounded, so that equal bounds keep their order however they were summed.
        order = np.argsort(bounds_s.astype(np.float32), axis=None, kind="stable")[
            : np.isfinite(bounds_s).sum()
        ]
        for flat, bound_s in zip(order.tolist(), bounds_s.ravel()[order].tolist(), strict=True):
            if bound_s < cutoff_s:
                stack, point, option = map(int, np.unravel_index(flat, bounds_s.shape))
                solver = self._stage_solver(units, self._stacks[stack], point, _picked(schedules, option))
                stated = self.grid.splits(solver.pipeline.schedule.stages)
                tried.append((solver, bound_s if solver.has_unlisted_splits(stated) else np.inf))
                if staging := solver.among_listed(stated, cutoff_s):
                    best, cutoff_s = (solver, staging), staging.step_time_s * (1 - TOLERANCE)
        # The search over all splits is the dearest, so it comes last, under the lowest cutoff.
        for solver, bound_s in tried:
            if bound_s < cutoff_s and (staging := solver.among_all(cutoff_s)):
                best, cutoff_s = (solver, staging), staging.step_time_s * (1 - TOLERANCE)
        solution = Solution(
            best and _plan(points, *best),
            best[1].step_time_s if best else np.inf,
            sum(solver.plans_priced for solver, _ in tried),
            all(solver.is_exact for solver, _ in tried),
        )
        return self._with_all_listed(solution, points, units) if prices_all else solution

    def _with_all_listed(self, solution: Solution, points: Points, units: UnitCosts) -> Solution:
        """Only these are counted, since the solver's own plans may be among them."""
        schedules, count = self.grid.schedules(int(points.pp_size[0, 0])), 0
        is_legal = self.grid.is_schedulable(points, schedules)
        is_legal &= units.host_bytes[:, None] <= self.hardware.host_memory_bytes
        for option in np.flatnonzero(is_legal.any(0)).tolist():
            schedule, rows = _picked(schedules, option), np.flatnonzero(is_legal[:, option])
            pipelines = Pipelines(units, rows, schedule, self.parts, self.workload.engine)
            stated = self.grid.splits(schedule.stages)
            for found in enumerated(pipelines, self.limit_bytes, stated, self.grid.stacks):
                count += found.count
                if found.step_time_s < solution.step_time_s * (1 - 2 * TOLERANCE):
                    plan = _plan_at(points, found.point, schedule, found.split, found.modes)
                    solution = replace(solution, plan=plan, step_time_s=found.step_time_s)
        return replace(solution, plans_priced=count)

    def leanest(self, layout: int) -> Iterator[Plan]:
        """The layout's plans that are likely to need the least memory."""
        points, _ = self.grid.points(np.array([layout]))
        stacks = [self._uniform("full")] if self.grid.stacks == [None] else self._stacks
        found = self._bounds(points, self._units(points), np.arange(len(points)), stacks)
        for stack, sizes in zip(stacks, found.tensor_bytes, strict=True):
            for flat in np.argsort(sizes, axis=None, kind="stable")[: min(3, np.isfinite(sizes).sum())]:
                point, option = map(int, np.unravel_index(flat, sizes.shape))
                schedule, modes = (
                    _picked(self.grid.schedules(int(points.pp_size[0, 0])), option),
                    stack.modes or (),
                )
                for split in self.grid.splits(schedule.stages) or [even_split(len(modes), schedule.stages)]:
                    yield _plan_at(points, point, schedule, split, modes)


def _totals(units: UnitCosts, rows: np.ndarray) -> UnitCosts:
    """Of these points, with the items of each table added up."""
    summed = {
        "micro_items_s": units.micro_s,
        "step_items_s": units.step_s,
        "held_items_bytes": units.held_bytes,
    }
    figures: dict[str, Any] = {name: {"all": total[rows]} for name, total in summed.items()}
    rest = (field.name for field in fields(units) if field.name not in summed)
    return UnitCosts(**figures, **{name: getattr(units, name)[rows] for name in rest})


def _picked(rivals: Schedule, option: int) -> Schedule:
    return _schedule(str(rivals.name[option]), rivals.ranks, int(rivals.virtual_stages[option]))


_schedule = cache(Schedule)  # so that each works out its properties once


def _by_pipeline_size(points: Points) -> Iterator[np.ndarray]:
    return (np.flatnonzero(points.pp_size[:, 0] == size) for size in np.unique(points.pp_size))


def _plan(points: Points, solver: StageSolver, staging: Staging) -> Plan:
    pipeline = solver.pipeline
    return _plan_at(
        points, pipeline.point, pipeline.schedule, tuple(staging.split.tolist()), solver.modes(staging)
    )


def _plan_at(
    points: Points, point: int, schedule: Schedule, split: tuple[int, ...], modes: tuple[str, ...]
) -> Plan:
    return Plan(
        **points.row(point),
        pp_schedule=schedule.name,
        pp_virtual_stages=schedule.virtual_stages,
        pp_split=split,
        recompute=modes,
    )
