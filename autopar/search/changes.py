"""The plans one key away from a job's own, each priced in full."""

import json
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from autopar.config.choices import RECOMPUTE_MODES
from autopar.config.loading import with_values
from autopar.cost.estimate import Estimate, allocator_slack, counts_of, pipeline_of, tensor_limit_bytes
from autopar.cost.ops import OpCosts
from autopar.cost.points import Points
from autopar.cost.ranks import step_s
from autopar.cost.units import unit_costs
from autopar.errors import InputError
from autopar.hardware.figures import GIB
from autopar.modules.entries import stated_conditions
from autopar.plan.plan import PLAN_KEYS, Plan, resolve, stated_choices
from autopar.plan.rules import DEGREES, domain, job_key
from autopar.plan.workload import Workload
from autopar.search.grid import Grid
from autopar.search.solver import Solver

MOST_CHANGES = 5
_PRICED_AT_ONCE = 512
_LEAST_GAIN = 0.005  # of the step time or the peak; less is not worth a line
_NEIGHBOURS = 3  # of a count, the legal values tried on either side
# Stated keys that cannot always keep their value when this one changes.
_FOLLOWERS = {
    **dict.fromkeys(("tp_size", "cp_size"), ("dp_size", "dp_shard_size")),
    "pp_size": ("dp_size", "dp_shard_size", "pp_split"),
    "pp_schedule": ("pp_virtual_stages", "pp_split"),
    "pp_virtual_stages": ("pp_schedule", "pp_split"),
    "zero_stage": ("dp_shard_size",),
}


class Totals(NamedTuple):
    step_time_s: float
    peak_memory_gib: float
    fits: bool


@dataclass(frozen=True)
class Change:
    key: str  # dotted, as in the job
    value: Any
    freed: tuple[str, ...]  # stated keys that must follow it
    estimate: Totals

    @property
    def sets(self) -> list[str]:
        """As `--set` takes them."""
        value = self.value if isinstance(self.value, str) else json.dumps(self.value)
        return [f"{self.key}={value}", *(f"{key}=auto" for key in self.freed)]

    def describe(self) -> str:
        return " ".join(f"--set {shlex.quote(text)}" for text in self.sets)

    def to_dict(self) -> dict[str, Any]:
        return {"key": self.key, "value": self.value, "set": self.sets} | self.estimate._asdict()


def totals_of(workload: Workload, plans: Sequence[Plan], ops: OpCosts) -> Iterator[Totals]:
    """What `price` gives for each plan, without the breakdowns and so for many at a time."""
    hardware, gib_per_byte = workload.hardware, (1 + allocator_slack(workload)) / GIB
    for start in range(0, len(plans), _PRICED_AT_ONCE):
        batch = plans[start : start + _PRICED_AT_ONCE]
        columns = {field.name: [getattr(plan, field.name) for plan in batch] for field in fields(Points)}
        units = unit_costs(workload, hardware, Points.of(columns), ops)
        for point, plan in enumerate(batch):
            pipeline, counts = pipeline_of(workload, plan, units, point), counts_of(workload, plan)
            peak_bytes = float(pipeline.tensor_bytes(np.arange(len(counts)), counts).max())
            has_host_room = bool(units.host_bytes[point] <= hardware.host_memory_bytes)
            fits = peak_bytes <= tensor_limit_bytes(workload, hardware) and has_host_room
            yield Totals(float(step_s(*pipeline.times_s(counts))), peak_bytes * gib_per_byte, fits)


def best_changes(workload: Workload, plan: Plan, own: Estimate) -> list[Change]:
    """Each key's best value: the fastest that fit, or where none fits, those that save the most memory."""
    changes = list(_changes(workload, plan))
    fitting = [change for change in changes if change.estimate.fits]
    if own.fits or fitting:
        limit_s = own.step_time_s * (1 - _LEAST_GAIN) if own.fits else float("inf")
        helpful = [change for change in fitting if change.estimate.step_time_s < limit_s]
        helpful.sort(key=lambda change: change.estimate.step_time_s)
    else:
        limit_gib = own.peak_memory_gib * (1 - _LEAST_GAIN)
        helpful = [change for change in changes if change.estimate.peak_memory_gib < limit_gib]
        helpful.sort(key=lambda change: change.estimate.peak_memory_gib)
    by_key: dict[str, Change] = {}
    for change in helpful:
        by_key.setdefault(change.key, change)
    return list(by_key.values())[:MOST_CHANGES]


def _changes(workload: Workload, plan: Plan) -> Iterator[Change]:
    stated = {key: values[0] for key, values in stated_choices(workload.job).items()}
    ops = OpCosts(workload, workload.hardware)
    rivals: dict[Plan, tuple[str, Any, tuple[str, ...]]] = {}
    for key in PLAN_KEYS:
        for value in _rivals(workload, plan, key, ops):
            if (found := _resolved(workload, plan, stated, key, value)) and found[0] not in (plan, *rivals):
                rivals[found[0]] = job_key(key), value, tuple(map(job_key, found[1]))
    for edit, totals in zip(rivals.values(), totals_of(workload, list(rivals), ops), strict=True):
        yield Change(*edit, totals)


def _rivals(workload: Workload, plan: Plan, key: str, ops: OpCosts) -> list[Any]:
    is_inert = (key.startswith("pp_") and key != "pp_size" and plan.pp_size == 1) or (
        key == "cp_method" and plan.cp_size == 1
    )
    if key == "dp_size" or is_inert:
        return []
    if key in ("recompute", "pp_split"):
        return [*(RECOMPUTE_MODES if key == "recompute" else ()), *_solved(workload, plan, key, ops)]
    own, values = getattr(plan, key), domain(workload, key)
    if not key.endswith(("_size", "_stages")):
        return [value for value in values if value != own]
    if key in DEGREES:
        values = [value for value in values if plan.dp_size * own % value == 0]
    lower, higher = [value for value in values if value < own], [value for value in values if value > own]
    return list(dict.fromkeys([*lower[:1], *lower[-_NEIGHBOURS:], *higher[:_NEIGHBOURS]]))


def _solved(workload: Workload, plan: Plan, key: str, ops: OpCosts) -> list[Any]:
    """A key with a value for each layer has too many to list, so the search's solver chooses one."""
    choices = stated_choices(with_values(workload.job, plan.job_values() | {job_key(key): None}))
    try:
        solver = Solver(Grid(workload, choices), workload.hardware, ops)
        best = solver.solve(0).plan if len(solver.grid) else None
    except InputError:
        return []
    return [best.job_values()[job_key(key)]] if best else []


def _resolved(
    workload: Workload, plan: Plan, stated: dict[str, Any], key: str, value: Any
) -> tuple[Plan, list[str]] | None:
    """The plan that the job gives with this value, and the stated keys that had to be freed for it."""
    followers = [name for name in _FOLLOWERS.get(key, ()) if name in stated]
    # States that were sharded over all of dp stay so.
    is_fully_sharded = key in DEGREES and plan.zero_stage > 0 and plan.dp_shard_size == plan.dp_size
    keepable = [name for name in followers if not (name == "dp_shard_size" and is_fully_sharded)]
    job = (
        with_values(workload.job, {job_key(key): value}) if workload.conditions or key == "pp_split" else None
    )
    if job and stated_conditions(job) != stated_conditions(workload.job):
        return None  # other overrides come into force, and so another graph
    values = stated | {key: stated_choices(job)[key][0] if job else value}

    def attempt(freed: list[str]) -> Plan | None:
        try:
            return resolve(workload, {name: own for name, own in values.items() if name not in freed})
        except InputError:
            return None

    found = attempt(followers)
    if found is None:
        return None
    for name in keepable:
        fewer = [other for other in followers if other != name]
        if kept := attempt(fewer):
            found, followers = kept, fewer
    return found, followers
