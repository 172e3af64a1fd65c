"""Lower bounds on the step time and the memory of a grid's layouts, in three grades from the quickest."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, product

import numpy as np

from autopar.cost.candidates import Candidates, repeated
from autopar.cost.communication.stages import stage_costs
from autopar.cost.compute.layers import layer_costs
from autopar.cost.memory.allocator import allocator_slack, tensor_limit_bytes
from autopar.cost.memory.states import state_costs, states
from autopar.cost.model import costs_of
from autopar.cost.part_costs import TOTAL, Costs, total_costs
from autopar.cost.terms import Pricer, take
from autopar.cost.uncertainty.headroom import Headroom, host_limit_bytes
from autopar.hardware.collectives import Array
from autopar.plan.schedules import Schedule
from autopar.search.grid import LAYOUT_KEYS, Grid
from autopar.search.solver.bounds import Bounds, Relaxation
from autopar.search.solver.occupancy import from_rows, occupancy
from autopar.search.solver.quick_bounds import QuickBounds
from autopar.search.solver.stages import TOLERANCE
from autopar.search.space.by_layer import Recomputation

_LAYOUTS_AT_ONCE = 512
_CANDIDATES_AT_ONCE = 8192
_PRICED_AHEAD = 32
_LAYOUTS_KEPT = 256
# A plan's time never falls as one of the second figures grows. That is not so of the first.
_SAME_IN_A_GROUP = ("micro_s", "weight_grad_s", "send_s")
_LEAST_IN_A_GROUP = (
    *("activation_bytes", "gathered_bytes", "backward_bytes", "final_bytes", "boundary_bytes"),
    *("fixed_s", "host_bytes"),
)
# A layout, and the bytes of a mask of its candidates. None stands for all of them.
_Wanted = tuple[int, bytes | None]


@dataclass(frozen=True)
class Priced:
    """One layout's choices, with their costs and a lower bound on each one's step time."""

    candidates: Candidates
    costs: Costs  # With the headroom, so a plan must fit by these.
    estimated_costs: Costs
    recomputations: list[Recomputation]
    schedules: Schedule
    bounds_s: np.ndarray  # [recomputation, candidate, schedule]

    def by_bound(self, cutoff_s: float) -> Iterator[tuple[float, Recomputation, int, Schedule]]:
        """The choices that may fit and beat the cutoff."""
        bounds_s = self.bounds_s.ravel()
        order = np.flatnonzero(bounds_s < cutoff_s)
        # Rounding keeps equal bounds in their order, however they were summed.
        order = order[np.argsort(bounds_s[order].astype(np.float32), kind="stable")]
        places = (indexes.tolist() for indexes in np.unravel_index(order, self.bounds_s.shape))
        for bound_s, way, candidate, option in zip(bounds_s[order].tolist(), *places, strict=True):
            yield bound_s, self.recomputations[way], candidate, self.schedules.at(option)


@dataclass(frozen=True)
class Raised(Bounds):
    """Of candidates, or of layouts, which each have the least among their candidates'."""

    is_cut_off: np.ndarray  # Whether the time is of a candidate that kept its looser bound, past the cutoff.


class LayoutBounds:
    """Only plans with at least this chance of fitting count as fitting."""

    def __init__(self, grid: Grid, pricer: Pricer, chance: float) -> None:
        self.grid, self.pricer, self.headroom = grid, pricer, Headroom.for_chance(pricer, chance)
        reserve_bytes = self.headroom.reserve_bytes / (1 + allocator_slack(pricer))
        self.limit_bytes = tensor_limit_bytes(pricer) - reserve_bytes
        self.host_limit_bytes = host_limit_bytes(pricer, chance)
        self._types = tuple(pricer.parts.of_layer.tolist())
        self._quick = QuickBounds(grid, pricer)
        self._family_s: dict[int, np.ndarray] = {}  # By family, a bound for each of its candidates.
        self._priced: dict[_Wanted, tuple[Candidates, Costs]] = {}  # The latest that were needed.
        self._occupancy_rows: dict[int, dict[int, np.ndarray]] = defaultdict(dict)  # By pipeline size.

    def quick_s(self) -> np.ndarray:
        """For every layout, its layers' work spread evenly; infinite where its states alone do not fit."""
        grid = self.grid
        grid.check_has_plan()
        least_s = self._quick.of_families_s()
        may_fit = self.headroom.states * self._states[0] <= self.limit_bytes * (1 + TOLERANCE)
        return np.where(may_fit, least_s[grid.families], np.inf) * (1 - TOLERANCE)

    @cached_property
    def _states(self) -> tuple[np.ndarray, np.ndarray]:
        """The least that the states take: on each layout's average rank, and by family and part."""
        grid, pricer = self.grid, self.pricer
        by_layout, by_family = (
            np.full(len(grid), np.inf),
            np.full((len(grid.first_of_family), pricer.parts.count), np.inf),
        )
        open_keys = [name for name in state_costs.key if name not in LAYOUT_KEYS]
        for values in product(*map(grid.best_values, open_keys)):
            fixed = {
                name: repeated(np.array([value]), len(grid))
                for name, value in zip(open_keys, values, strict=True)
            }
            (costs, place), (own, _) = pricer.evaluate(
                [state_costs, states], Candidates.of(grid.layouts | fixed)
            )
            has_host_room = (costs.host_bytes[:, 0] <= self.host_limit_bytes)[place]
            held_bytes = (costs.held_bytes @ pricer.parts.totals)[place] / grid.layouts["pp_size"]
            by_layout = np.minimum(by_layout, np.where(has_host_room, held_bytes, np.inf))
            # The stored gradients may not exist yet while the activations peak.
            at_peak = (costs.held_bytes - pricer.hardware.footprint.states * own.gradient_bytes)[place]
            np.minimum.at(by_family, grid.families[has_host_room], at_peak[has_host_room])
        return by_layout, by_family

    def by_family(self, layouts: np.ndarray, cutoffs_s: Array = np.inf) -> Raised:
        """One bound for each family, as if dp cost no time and the states were at their smallest."""
        grid = self.grid

        def least_costs(candidates: Candidates, owners: np.ndarray) -> Costs:
            costs = total_costs(self.pricer, [layer_costs, stage_costs], candidates, itemised=False)
            return replace(costs, held_items_bytes={TOTAL: self._states[1][grid.families[owners]]})

        families, first, place = np.unique(grid.families[layouts], return_index=True, return_inverse=True)
        candidates, owners = grid.candidates(layouts[first])
        quick_s = self._unless_too_large_s(candidates, owners) if len(owners) else np.zeros(0)
        found = self._raised(candidates, owners, quick_s, cutoffs_s, least_costs)
        by_family = np.split(found.time_s, np.searchsorted(grid.families[owners], families[1:]))
        self._family_s |= zip(families.tolist(), by_family, strict=True)
        return self._least(found, owners, layouts[first][place])

    def tight(self, layouts: np.ndarray, cutoffs_s: Array = None) -> Raised:
        """Each layout's own bounds. With cutoffs, they start from those of `by_family`.

        Only without cutoffs is the memory of candidates that cannot fit bounded too.
        """
        candidates, owners = self.grid.candidates(layouts)
        known_s = np.zeros(len(owners))
        if cutoffs_s is not None:
            families = self.grid.families[layouts].tolist()
            known_s = np.concatenate([self._family_s[family] for family in families])
        found = self._raised(
            candidates,
            owners,
            known_s,
            np.inf if cutoffs_s is None else cutoffs_s,
            lambda some, _: costs_of(self.pricer, some),
        )
        return self._least(found, owners, layouts)

    def _least(self, found: Raised, owners: np.ndarray, layouts: np.ndarray) -> Raised:
        """From the candidates' bounds to these layouts'."""
        figures = found.time_s, found.tensor_bytes, np.where(found.is_cut_off, np.inf, found.time_s)
        least = np.full((len(figures), len(self.grid)), np.inf)
        for each, figure in zip(least, figures, strict=True):
            np.minimum.at(each, owners, figure)
        time_s, tensor_bytes, raised_s = least[:, layouts]
        return Raised(time_s, tensor_bytes, time_s < raised_s)

    def _raised(
        self,
        everything: Candidates,
        owners: np.ndarray,
        known_s: np.ndarray,
        cutoffs_s: Array,
        costs_for: Callable[[Candidates, np.ndarray], Costs],
    ) -> Raised:
        """Each candidate's bounds. One whose known bound is above its layout's cutoff keeps that."""
        time_s, tensor_bytes = known_s * (1 - TOLERANCE), np.full(len(owners), np.inf)
        is_wanted = np.isfinite(time_s) & (time_s <= np.broadcast_to(cutoffs_s, len(self.grid))[owners])
        wanted = np.flatnonzero(is_wanted)
        wanted = wanted[everything.pp_size[wanted, 0].argsort(kind="stable")]
        for start in range(0, len(wanted), _CANDIDATES_AT_ONCE):
            batch = wanted[start : start + _CANDIDATES_AT_ONCE]
            candidates = everything.take(batch)
            costs = costs_for(candidates, owners[batch])
            for pp_size, rows in candidates.by_value("pp_size"):
                priced, sizes = self._bounded(
                    pp_size, candidates.take(rows), take(costs, rows), self.grid.by_layer.recomputations
                )
                time_s[batch[rows]] = priced.bounds_s.min((0, 2), initial=np.inf) * (1 - TOLERANCE)
                tensor_bytes[batch[rows]] = sizes.min((0, 2), initial=np.inf)
        return Raised(time_s, tensor_bytes, ~is_wanted)

    def _unless_too_large_s(self, candidates: Candidates, owners: np.ndarray) -> np.ndarray:
        """Each candidate's quick bound, or infinity if its states and one micro-batch do not fit."""
        state_bytes = (self._states[1] @ self.pricer.parts.totals)[self.grid.families[owners]]
        state_bytes = self.headroom.states * state_bytes / candidates.pp_size[:, 0]
        least_scale = min(self.headroom.activations, self.headroom.routed, self.headroom.logits)
        room_bytes = (self.limit_bytes * (1 + TOLERANCE) - state_bytes) / least_scale
        time_s, kept_bytes = self._quick.of_candidates(candidates)
        return np.where(kept_bytes > room_bytes, np.inf, time_s)

    @cached_property
    def by_memory(self) -> np.ndarray:
        """The layouts that have a plan, starting with the one that may need the least memory."""
        chunks = np.array_split(np.arange(len(self.grid)), -(-len(self.grid) // _LAYOUTS_AT_ONCE))
        sizes = np.concatenate([self.tight(chunk).tensor_bytes for chunk in chunks])
        return np.argsort(sizes, kind="stable")[: np.isfinite(sizes).sum()]

    def priced(self, layout: int, cutoff_s: float | None = None) -> Priced:
        """The layout's choices. With a cutoff, candidates that are known not to beat it are left out."""
        return self.with_sizes(layout, self.grid.by_layer.recomputations, cutoff_s)[0]

    def with_sizes(
        self, layout: int, recomputations: list[Recomputation], cutoff_s: float | None = None
    ) -> tuple[Priced, np.ndarray]:
        """As `priced`, with a lower bound on each choice's memory."""
        ((candidates, costs),) = self._priced_together([self._wanted(layout, cutoff_s)])
        return self._bounded(self.grid.layouts["pp_size"].item(layout), candidates, costs, recomputations)

    def _wanted(self, layout: int, cutoff_s: float | None) -> _Wanted:
        bounds_s = self._family_s.get(self.grid.families.item(layout))
        return layout, None if cutoff_s is None or bounds_s is None else (bounds_s < cutoff_s).tobytes()

    def price_ahead(self, needed: np.ndarray, likely: np.ndarray, cutoffs_s: np.ndarray) -> None:
        """If some `needed` layout has yet to be priced, the first of the `likely` ones are priced with it."""
        now, later = (
            (self._wanted(row, cutoffs_s[row]) for row in rows.tolist()) for rows in (needed, likely)
        )
        if not self._priced.keys() >= set(wanted := list(now)):
            ahead = islice((each for each in later if each not in self._priced), _PRICED_AHEAD)
            self._priced_together(list(dict.fromkeys([*ahead, *wanted])))

    def _priced_together(self, wanted: list[_Wanted]) -> list[tuple[Candidates, Costs]]:
        """Pricing several layouts at once takes little longer than pricing one."""
        found = {each: self._priced.pop(each) for each in wanted if each in self._priced}
        if new := [each for each in wanted if each not in found]:
            candidates, owners = self.grid.candidates(np.array([layout for layout, _ in new]))
            is_wanted = np.ones(len(owners), bool)
            for layout, mask in new:
                if mask is not None:
                    is_wanted[owners == layout] = np.frombuffer(mask, bool)
            candidates, owners = candidates.take(np.flatnonzero(is_wanted)), owners[is_wanted]
            costs = costs_of(self.pricer, candidates)
            for layout, mask in new:
                own = np.flatnonzero(owners == layout)
                found[layout, mask] = candidates.take(own), take(costs, own)
        self._priced = dict([*self._priced.items(), *found.items()][-_LAYOUTS_KEPT:])
        return [found[each] for each in wanted]

    def dominating(
        self, layout: int, others: np.ndarray, cutoff_s: float
    ) -> tuple[Priced | None, np.ndarray]:
        """A made-up layout that is at least as good as several of this one's family, and which those are.

        They are the `others` whose micro-batches take just as long, as in a pipeline however the states are
        sharded. It has the least that any of them needs of memory, and of time once a step. It is None if
        there are not several.
        """
        (candidates, own), *family = self._priced_together(
            [self._wanted(row, cutoff_s) for row in dict.fromkeys([layout, *others.tolist()])]
        )
        alike = {layout: own} | {
            row: costs
            for row, (_, costs) in zip(others[others != layout].tolist(), family, strict=True)
            if all(np.array_equal(getattr(costs, name), getattr(own, name)) for name in _SAME_IN_A_GROUP)
        }
        if len(alike) == 1:
            return None, np.array([layout])

        def least(name: str) -> Array:
            return np.min([getattr(costs, name) for costs in alike.values()], axis=0)

        held_bytes = least("held_bytes")
        at_peak = np.min([costs.held_bytes - costs.first_gradient_bytes for costs in alike.values()], axis=0)
        costs = replace(
            own,
            step_items_s={TOTAL: least("step_s")},
            held_items_bytes={TOTAL: held_bytes},
            first_gradient_bytes=held_bytes - at_peak,
            **{name: least(name) for name in _LEAST_IN_A_GROUP},
        )
        pp_size = self.grid.layouts["pp_size"].item(layout)
        priced, _ = self._bounded(pp_size, candidates, costs, self.grid.by_layer.recomputations)
        return priced, np.array(list(alike))

    def _bounded(
        self, pp_size: int, candidates: Candidates, estimated: Costs, ways: list[Recomputation]
    ) -> tuple[Priced, np.ndarray]:
        """For candidates with this pipeline size, of which an engine's rules may leave none."""
        pricer, schedules = self.pricer, self.grid.schedules(pp_size)
        costs = self.headroom.added_to(pricer, estimated, candidates.ep_size)
        is_legal = self.grid.is_schedulable(candidates, schedules)
        time_s, tensor_bytes = np.full((2, len(ways), *is_legal.shape), np.inf)
        has_host_room = costs.host_bytes <= self.host_limit_bytes
        for only_deferring in {way.only_deferring for way in ways}:
            row, option = np.nonzero(is_legal & (schedules.defers_weight_gradients | (not only_deferring)))
            if not len(row):
                continue
            held = from_rows(self._occupancies(schedules, option, costs.micro_batches[row]))
            relaxation = Relaxation(
                costs, row, schedules.take(option), held, pricer.parts, pricer.profile, self.limit_bytes
            )
            for index, way in enumerate(ways):
                if way.only_deferring == only_deferring:
                    found = relaxation.bounds(
                        list(pricer.policy_indexes(self.grid.by_layer.names_in(way))), way.may_defer
                    )
                    is_allowed = self.grid.by_layer.may_use(candidates, way)[row]
                    time_s[index, row, option] = np.where(
                        is_allowed & has_host_room[row], found.time_s, np.inf
                    )
                    tensor_bytes[index, row, option] = np.where(is_allowed, found.tensor_bytes, np.inf)
        return Priced(candidates, costs, estimated, ways, schedules, time_s), tensor_bytes

    def _occupancies(self, schedules: Schedule, option: np.ndarray, micro_batches: np.ndarray) -> np.ndarray:
        """A row for each pair of a schedule and a number of micro-batches."""
        count, known = len(schedules.name), self._occupancy_rows[schedules.ranks]
        codes, place = np.unique(micro_batches * count + option, return_inverse=True)
        for code in (code for code in codes.tolist() if code not in known):
            schedule = schedules.at(code % count)
            stated = self.grid.by_layer.stated_splits(schedule.stages)
            known[code] = occupancy(schedule, code // count, self._types, stated)
        return np.array([known[code] for code in codes.tolist()])[place]
