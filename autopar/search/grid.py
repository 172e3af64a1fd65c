"""Every legal layout of a workload, and the points and schedules within each, as columns."""

from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any

import numpy as np

from autopar.cost.points import Points
from autopar.errors import InputError
from autopar.plan.plan import modes_by_layer, split_fault, stated_choices
from autopar.plan.rules import DEGREES, Rule, domain, explain, job_key, rules_of
from autopar.plan.schedules import Schedule
from autopar.plan.workload import Workload

# What one trial stands for. Layouts that agree in the first five are near-twins.
LAYOUT_KEYS = ("tp_size", "cp_size", "pp_size", "dp_size", "ep_size", "zero_stage", "dp_shard_size")
DEGREE_KEYS = LAYOUT_KEYS[:5]
_POINT_KEYS = ("cp_method", "sequence_parallel", "loss_parallel", "micro_batch_size")
_INERT_VALUES: dict[str, Any] = {
    "sequence_parallel": False,
    "loss_parallel": False,
    "pp_schedule": "1f1b",
    "pp_virtual_stages": 1,
}
MAX_ROWS = 4_000_000
Columns = dict[str, np.ndarray]


class NoLegalPlanError(InputError):
    """The stated values, or the cluster's size, leave nothing to search."""


class Grid:
    def __init__(self, workload: Workload, choices: Mapping[str, tuple[Any, ...]]) -> None:
        self.workload, self.choices = workload, choices
        self.schedules = cache(self._schedules)
        columns = {"layout": np.zeros(1, int)}
        for key in LAYOUT_KEYS:
            columns = self._joined(columns, key)
        self.layouts = _rows(columns, ~self._is_redundant(columns))
        self.layouts["layout"] = np.arange(len(self.layouts["layout"]))
        self._check_inner_choices()

    def __len__(self) -> int:
        return len(self.layouts["layout"])

    def values(self, key: str) -> list[Any]:
        return list(dict.fromkeys(self.choices.get(key) or domain(self.workload, key)))

    @cached_property
    def stacks(self) -> list[tuple[str, ...] | None]:
        """Each candidate's mode for every layer; a lone None when the solver is to choose them."""
        stated = self.choices.get("recompute")
        return [modes_by_layer(self.workload, recompute) for recompute in stated] if stated else [None]

    def splits(self, stages: int) -> tuple[tuple[int, ...], ...] | None:
        stated = self.choices.get("pp_split")
        return tuple(split.layers for split in stated if len(split.layers) == stages) if stated else None

    @cached_property
    def families(self) -> np.ndarray:
        """Equal for near-twins, which lie side by side."""
        degrees = np.column_stack([self.layouts[key] for key in DEGREE_KEYS])
        return np.append(0, (degrees[1:] != degrees[:-1]).any(1).cumsum())[: len(degrees)]

    @cached_property
    def _family_points(self) -> Columns:
        """Near-twins differ only in how they shard their states, so they share their points."""
        columns = _rows(self.layouts, np.append(True, np.diff(self.families) > 0))
        for key in _POINT_KEYS:
            columns = self._joined(columns, key)
        return columns | {"family": self.families[columns["layout"]]}

    def points(self, layouts: np.ndarray) -> tuple[Points, np.ndarray]:
        """Those of these layouts, and the layout of each."""
        shared, families = self._family_points, self.families[layouts]
        starts, stops = (np.searchsorted(shared["family"], families, side) for side in ("left", "right"))
        counts = stops - starts
        rows, owners = (
            np.repeat(stops - counts.cumsum(), counts) + np.arange(counts.sum()),
            np.repeat(layouts, counts),
        )
        columns = {key: shared[key][rows] for key in _POINT_KEYS} | {
            key: self.layouts[key][owners] for key in LAYOUT_KEYS
        }
        return Points.of(columns), owners

    def _schedules(self, pp_size: int) -> Schedule:
        """As rows of rivals."""
        columns = {"pp_size": np.array([pp_size])}
        try:
            for key in ("pp_schedule", "pp_virtual_stages"):
                columns = self._joined(columns, key)
        except NoLegalPlanError:
            return Schedule(np.zeros(0, str), pp_size, np.zeros(0, int))
        has_split = [self.splits(pp_size * count) != () for count in columns["pp_virtual_stages"]]
        return Schedule(columns["pp_schedule"][has_split], pp_size, columns["pp_virtual_stages"][has_split])

    def is_schedulable(self, points: Points, schedules: Schedule) -> np.ndarray:
        """[points, schedules]"""
        values = vars(points) | {"pp_schedule": schedules.name, "pp_virtual_stages": schedules.virtual_stages}
        is_legal = np.ones((len(points), len(schedules.name)), bool)
        for rule in rules_of(self.workload):
            if {"pp_schedule", "micro_batch_size"} <= set(rule.keys):
                is_legal &= rule.holds(values)
        return is_legal

    def refuse_schedules(self, points: Points) -> None:
        """Say why no point has a schedule."""
        columns = {name: column[:1000, 0] for name, column in vars(points).items()}
        for key in ("pp_schedule", "pp_virtual_stages"):
            columns = self._joined(columns, key)
        stages = int(columns["pp_size"][0] * columns["pp_virtual_stages"][0])
        raise NoLegalPlanError(split_fault(self.workload, self.choices["pp_split"][0].layers, stages))

    def _joined(self, columns: Columns, key: str) -> Columns:
        values, count = np.array(self.values(key)), len(next(iter(columns.values())))
        if count * len(values) > MAX_ROWS:
            raise InputError(
                f"the search space is over the limit of {MAX_ROWS:,} combinations; "
                f"narrow it with lists of candidates, for {job_key(key)} for example"
            )
        joined = {name: np.repeat(column, len(values)) for name, column in columns.items()}
        joined |= {key: np.tile(values, count), "parent": np.repeat(np.arange(count), len(values))}
        for rule in (*rules_of(self.workload), self._uses_every_device):
            if key in rule.keys and set(rule.keys) <= set(joined):
                holds = np.broadcast_to(rule.holds(joined), joined[key].shape)
                if not holds.any():
                    raise NoLegalPlanError(self._refusal(rule, joined))
                joined = _rows(joined, holds)
        parents = joined.pop("parent")
        return self._without_twins(joined, parents, key)

    @cached_property
    def _uses_every_device(self) -> Rule:
        devices = self.workload.hardware.devices
        return Rule(
            f"dp x tp x cp x pp must be the cluster's {devices} devices",
            lambda dp_size, tp_size, cp_size, pp_size: dp_size * tp_size * cp_size * pp_size == devices,
        )

    def _refusal(self, rule: Rule, columns: Columns) -> str:
        if rule is self._uses_every_device:
            legal = (f"{key} {_listed(np.unique(columns[key]))}" for key in DEGREES)
            return (
                f"accelerator: {rule.text}, which no product of the legal candidates is: {'; '.join(legal)}. "
                "Change one of them, training.global_batch_size or cluster.nodes."
            )
        stated = stated_choices(self.workload.job)
        blamed = next((key for key in rule.keys if key in stated), None)
        return explain(self.workload, rule, {key: column[0] for key, column in columns.items()}, blamed)

    def _without_twins(self, columns: Columns, parents: np.ndarray, key: str) -> Columns:
        """Keep one value of a key where it has no effect, or where one is never worse."""
        owner = {"cp_method": "cp_size", "sequence_parallel": "tp_size", "loss_parallel": "tp_size"}.get(key)
        if key not in ("pp_schedule", "pp_virtual_stages") and owner is None:
            return columns
        is_inert = columns[owner or "pp_size"] == 1
        is_first = np.append(True, np.diff(parents) != 0)
        columns = columns | {key: np.where(is_inert, _INERT_VALUES.get(key, columns[key]), columns[key])}
        has_winner = key == "loss_parallel" and key not in self.choices
        return _rows(columns, is_first | ~(is_inert | has_winner))

    def _is_redundant(self, layouts: Columns) -> np.ndarray:
        stages, stage = self.values("zero_stage"), layouts["zero_stage"]
        shards_nothing = (stage > 0) & (layouts["dp_shard_size"] * layouts["cp_size"] == 1)
        shards_nothing &= (layouts["ep_size"] == 1) | (layouts["ep_size"] == layouts["tp_size"])
        stays_gathered = (stage == 3) & (layouts["pp_size"] > 1)
        return (shards_nothing & (0 in stages)) | (stays_gathered & (2 in stages))

    def _check_inner_choices(self) -> None:
        """A value that is legal in no plan is an error, even where the search could avoid using it."""
        for key in ("cp_method", "pp_schedule"):
            known = domain(self.workload, key)
            if not set(self.values(key)) & set(known):
                raise InputError(
                    f"{job_key(key)} is {self.values(key)[0]}, which engine {self.workload.engine.name} "
                    f"does not run. Legal values: {', '.join(known)}."
                )
        for split in self.choices.get("pp_split", ()):
            if fault := split_fault(self.workload, split.layers, len(split.layers)):
                raise InputError(fault)


def _rows(columns: Columns, chosen: np.ndarray) -> Columns:
    return columns if chosen.all() else {name: column[chosen] for name, column in columns.items()}


def _listed(values: np.ndarray) -> str:
    return ", ".join(map(str, values[:12])) + ", ..." * (len(values) > 12)
