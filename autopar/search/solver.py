"""The layouts of one workload: a bound for each, and the best plan within any."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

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
from autopar.search.bounds import Bounds, Relaxation, commonest_kind
from autopar.search.grid import Grid
from autopar.search.occupancy import GROUPS, Occupancy, occupancy
from autopar.search.stages import TOLERANCE, StageSolver, Staging

_LAYOUTS_AT_ONCE = 512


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


class Solver:
    def __init__(self, grid: Grid, hardware: Hardware, ops: OpCosts) -> None:
        self.grid, self.workload, self.hardware = grid, grid.workload, hardware
        self.parts, self.ops = parts_of(self.workload), ops
        self.limit_bytes = tensor_limit_bytes(self.workload, hardware)
        self._is_main = tuple((self.parts.of_layer == commonest_kind(self.parts)).tolist())
        self._occupancies: dict[tuple[int, int], np.ndarray] = {}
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
        held = self._units(one_each).held_bytes @ self.parts.totals / grid.layouts["pp_size"]
        return np.where(held <= self.limit_bytes * (1 + TOLERANCE), by_family[grid.families], np.inf) * (
            1 - TOLERANCE
        )

    def layout_bounds(self, layouts: np.ndarray) -> Bounds:
        time_s, tensor_bytes = np.full((2, len(self.grid)), np.inf)
        by_pp = layouts[np.argsort(self.grid.layouts["pp_size"][layouts], kind="stable")]
        for start in range(0, len(by_pp), _LAYOUTS_AT_ONCE):
            points, owners = self.grid.points(by_pp[start : start + _LAYOUTS_AT_ONCE])
            units = self._units(points) if len(points) else None
            for rows in _by_pipeline_size(points):
                assert units
                found = self._bounds(points, units, rows, self._stacks)
                np.minimum.at(time_s, owners[rows], found.time_s.min((0, 2), initial=np.inf))
                np.minimum.at(tensor_bytes, owners[rows], found.tensor_bytes.min((0, 2), initial=np.inf))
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

    def solve(self, layout: int, *, prices_all: bool = False) -> Solution:
        """`prices_all` also prices each listed split under each uniform recomputation, past any bound."""
        points, _ = self.grid.points(np.array([layout]))
        units, rows = self._units(points), np.arange(len(points))
        found, schedules = (
            self._bounds(points, units, rows, self._stacks),
            self.grid.schedules(int(points.pp_size[0, 0])),
        )
        best, cutoff_s, priced, is_exact = None, np.inf, 0, True

        def attempt(stack: _Stack, point: int, option: int, only_listed: bool) -> None:
            nonlocal best, cutoff_s, priced, is_exact
            schedule = _picked(schedules, option)
            pipeline = Pipeline(units, point, schedule, self.parts, self.workload.engine, stack.may_defer)
            solver, stated = (
                StageSolver(pipeline, self.limit_bytes, stack.modes),
                self.grid.splits(schedule.stages),
            )
            if staging := (solver.price_listed if only_listed else solver.solve)(stated, cutoff_s):
                best, cutoff_s = (solver, staging), staging.step_time_s * (1 - TOLERANCE)
            priced, is_exact = priced + solver.plans_priced, is_exact and solver.is_exact

        for flat in np.argsort(found.time_s, axis=None, kind="stable"):
            if found.time_s.flat[flat] >= cutoff_s:
                break
            stack, point, option = map(int, np.unravel_index(flat, found.time_s.shape))
            attempt(self._stacks[stack], point, option, False)
        if prices_all:
            stacks = (
                [self._uniform(mode) for mode in RECOMPUTE_MODES]
                if self.grid.stacks == [None]
                else self._stacks
            )
            for point, option in np.argwhere(np.isfinite(found.time_s).any(0)).tolist():
                for uniform in stacks:
                    attempt(uniform, point, option, True)
        return Solution(
            best and _plan(points, *best), best[1].step_time_s if best else np.inf, priced, is_exact
        )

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
