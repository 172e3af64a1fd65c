"""Which of the plans that were found are worth listing, and how fast another must be to join them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from autopar.plan.plan import Plan
from autopar.search.branch import AXIS_KEYS, Branch, Layout
from autopar.search.grid import DEGREE_KEYS


@dataclass(frozen=True, eq=False)
class Found:
    """The best plan of a layout."""

    layout: Layout
    plan: Plan
    step_time_s: float
    peak_memory_gib: float

    @cached_property
    def order(self) -> tuple[Any, ...]:
        """Ties go to more nodes and then to lower degrees, in whatever order the trials ran."""
        nodes, *rest = self.layout.key
        return float(f"{self.step_time_s:.9e}"), -nodes, *rest

    @property
    def axis_set(self) -> int:
        return int(self.layout.branch.axis_sets[self.layout.row])

    @cached_property
    def degrees(self) -> tuple[int, ...]:
        return self.layout.branch.prefix[0], *(getattr(self.plan, key) for key in DEGREE_KEYS)


# What tells plans apart, from the most to the least. A level fills only the places still open.
_LEVELS: tuple[Callable[[Found], Hashable], ...] = (
    lambda found: found.axis_set,
    lambda found: found.degrees,
    id,
)
LEVELS = range(len(_LEVELS))


class Shortlist:
    """The best plan of each set of axes in use. Then that of each set of degrees, and of each layout."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.ceiling_s = np.inf  # No plan that is slower than this is wanted.
        self.found: list[Found] = []
        self._leaders: list[dict[Hashable, Found]] = [{} for _ in _LEVELS]
        self._picks: list[list[Found]] | None = None
        self._cutoffs_s: dict[tuple[int, Branch], Any] = {}

    def add(self, found: Found) -> None:
        self.found.append(found)
        for leaders, group_of in zip(self._leaders, _LEVELS, strict=True):
            leader = leaders.get(group_of(found))
            if leader is None or found.order < leader.order:
                leaders[group_of(found)] = found
        self._picks, self._cutoffs_s = None, {}

    def _listed_through(self, level: int) -> list[Found]:
        """The plans that the levels up to this one list, each level's in their order."""
        self._picks = self._picks or [[]]
        while len(self._picks) <= level + 1:
            listed, leaders = self._picks[-1], self._leaders[len(self._picks) - 1].values()
            others = (found for found in leaders if found not in listed) if len(listed) < self.size else ()
            self._picks.append([*listed, *sorted(others, key=lambda found: found.order)][: self.size])
        return self._picks[level + 1]

    def best(self) -> list[Found]:
        return sorted(self._listed_through(LEVELS[-1]), key=lambda found: found.order)

    def is_full_at(self, level: int) -> bool:
        return len(self._listed_through(level)) == self.size

    def slowest_s(self, level: int) -> float:
        """No plan that is slower than this can enter the list at this level."""
        return self._listed_through(level)[-1].step_time_s if self.is_full_at(level) else self.ceiling_s

    def cutoffs_s(self, level: int, branch: Branch) -> Any:
        """For each layout of the branch, the time that it must match to enter the list at this level."""
        if (level, branch) not in self._cutoffs_s:
            self._cutoffs_s[level, branch] = self._find_cutoffs_s(level, branch)
        return self._cutoffs_s[level, branch]

    def _find_cutoffs_s(self, level: int, branch: Branch) -> Any:
        slowest_s, leaders = self.slowest_s(level), self._leaders[level].values()
        if level == 0:
            by_set = np.full(1 << len(AXIS_KEYS), slowest_s)
            for found in leaders:
                by_set[found.axis_set] = min(found.step_time_s, slowest_s)
            return by_set[branch.axis_sets]
        if level == 1:
            by_degrees = np.full(len(branch), slowest_s)
            for found in (found for found in leaders if found.layout.branch is branch):
                by_degrees[branch.degree_groups[found.layout.row]] = min(found.step_time_s, slowest_s)
            return by_degrees[branch.degree_groups]
        return slowest_s
