"""Cost terms: formulas that each declare the options that they read.

A term is given only those options, so it cannot depend on another by mistake. Candidates that agree in
them are priced once. That is the only caching in the cost model, so no cache key is written by hand.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache, cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from autopar.cost.candidates import CANDIDATE_KEYS, Candidates
from autopar.cost.engines import CostProfile, profile_of
from autopar.cost.lengths import length_grid
from autopar.cost.parts import Parts, parts_of
from autopar.hardware.figures import Hardware
from autopar.options.policy import Policy
from autopar.options.recompute import NONE
from autopar.plan.workload import Workload

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Term(Generic[Result]):
    """`formula(pricer, candidates, *results)` also gets the result of each term that it `needs`.

    A result is an array, or a dataclass or mapping of results. Each array has a row for each candidate.
    """

    formula: Callable[..., Result]
    reads: tuple[str, ...]
    needs: tuple["Term[Any]", ...] = ()
    # For a dear term that the number of nodes does not change: a search then keeps its results throughout.
    is_kept: bool = False

    @cached_property
    def key(self) -> tuple[str, ...]:
        """Every option that its result depends on."""
        names = {*self.reads, *(name for term in self.needs for name in term.key)}
        if unknown := names - set(CANDIDATE_KEYS):
            raise ValueError(f"{self.formula.__name__} reads {', '.join(unknown)}, which no candidate has")
        return tuple(name for name in CANDIDATE_KEYS if name in names)


def term(
    *reads: str, needs: tuple[Term[Any], ...] = (), is_kept: bool = False
) -> Callable[[Callable[..., Result]], Term[Result]]:
    return lambda formula: Term(formula, reads, needs, is_kept)


class Pricer:
    """What every term is given, and what is kept between calls. `hardware` may be a calibrated one.

    Where the data's lengths are known, `by_length` has a pricer for each length of the `grid`, and this one
    prices rows as long as the longest.
    """

    def __init__(
        self,
        workload: Workload,
        policy_names: Iterable[str] = (),
        hardware: Hardware | None = None,
        profile: CostProfile | None = None,
    ) -> None:
        self.workload, self.hardware = workload.without_plan, hardware or workload.hardware
        self.grid = length_grid(self.workload)
        if self.grid:
            self.workload = self.grid.workloads[self.grid.longest]
        self.profile = profile or profile_of(workload.engine)
        self.parts: Parts = parts_of(self.workload)
        # The last axis of whatever depends on recomputation. The first policy is always `none`.
        self.policies: tuple[Policy, ...] = tuple(
            map(workload.engine.policy, dict.fromkeys((NONE.name, *policy_names)))
        )
        self._kept: dict[Term[Any], tuple[dict[tuple[Any, ...], int], Any]] = {}
        self.by_length: list[Pricer] = []
        self.by_length = [
            self._with(workload=each, parts=parts_of(each), grid=None, _kept={})
            for each in (self.grid.workloads if self.grid else ())
        ]

    def on(self, hardware: Hardware) -> "Pricer":
        """For another number of the same nodes."""
        return self._with(hardware=hardware, by_length=[each.on(hardware) for each in self.by_length])

    def _with(self, **changes: Any) -> "Pricer":
        other = object.__new__(Pricer)
        other.__dict__ |= self.__dict__ | changes
        return other

    def policy_indexes(self, names: Iterable[str]) -> tuple[int, ...]:
        places = {policy.name: index for index, policy in enumerate(self.policies)}
        return tuple(places[name] for name in names)

    def evaluate(self, terms: Sequence[Term[Any]], candidates: Candidates) -> list[tuple[Any, np.ndarray]]:
        """For each term, its result on the distinct candidates, and each candidate's row in that."""
        # Terms whose keys differ only in options with one value share their rows, and so their inputs.
        distinct, varying = cache(candidates.distinct), cache(candidates.varying)

        @cache
        def result_of(wanted: Term[Any]) -> tuple[Any, np.ndarray]:
            first, place = distinct(varying(wanted.key))
            if wanted.is_kept and candidates.expert_imbalance is None:
                result, rows = self._recall(wanted, candidates.take(first, wanted.key))
                return result, rows[place]
            inputs = (input_for(needed, varying(wanted.key)) for needed in wanted.needs)
            return wanted.formula(self, candidates.take(first, wanted.reads), *inputs), place

        @cache
        def input_for(needed: Term[Any], key: tuple[str, ...]) -> Any:
            result, rows = result_of(needed)
            has_same_rows = varying(needed.key) == key and not needed.is_kept
            return result if has_same_rows else take(result, rows[distinct(key)[0]])

        try:
            return list(map(result_of, terms))
        finally:  # These functions refer to each other, so their arrays would otherwise linger.
            result_of.cache_clear()
            input_for.cache_clear()
            distinct.cache_clear()

    def _recall(self, wanted: Term[Any], distinct: Candidates) -> tuple[Any, np.ndarray]:
        assert not wanted.needs
        rows, known = self._kept.get(wanted, ({}, None))
        keys = list(zip(*(column[:, 0].tolist() for column in distinct.columns.values()), strict=True))
        if new := [row for row, key in enumerate(keys) if key not in rows]:
            result = wanted.formula(self, distinct.take(np.array(new)))
            known = result if known is None else _each(lambda *arrays: np.concatenate(arrays), known, result)
            rows |= {keys[row]: place for place, row in enumerate(new, len(rows))}
            self._kept[wanted] = rows, known
        return known, np.array([rows[key] for key in keys], int)


def take(result: Result, rows: np.ndarray) -> Result:
    """These rows of a term's result. A figure that is the same for all candidates stays as it is."""
    return _each(lambda array: array.take(rows, 0) if len(array) > 1 or len(rows) == 0 else array, result)


def repeat_row(result: Result, row: int, count: int) -> Result:
    return _each(lambda array: array[row, None].repeat(count, 0), result)


def _each(change: Callable[..., np.ndarray], first: Any, *others: Any) -> Any:
    if isinstance(first, np.ndarray):
        return change(first, *others) if first.ndim else first
    if isinstance(first, Mapping):
        return {key: _each(change, value, *(other[key] for other in others)) for key, value in first.items()}
    if is_dataclass(first) and not isinstance(first, type):
        names = (field.name for field in fields(first))
        changed = {name: _each(change, *(getattr(each, name) for each in (first, *others))) for name in names}
        return replace(first, **changed)
    if not np.isscalar(first):  # Arrays within it would keep the rows of other candidates.
        raise TypeError(f"a cost term's result holds a {type(first).__name__}; use a dataclass or a mapping")
    return first
