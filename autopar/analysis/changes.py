"""The plans one key away from a job's own, each priced in full."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from autopar.config.choices import choices_of
from autopar.config.loading import with_values
from autopar.cost.estimate import Estimate
from autopar.cost.placed import Placed
from autopar.cost.terms import Pricer
from autopar.errors import InputError
from autopar.modules.entries import stated_conditions
from autopar.options import Option, registered_options
from autopar.plan.plan import Plan
from autopar.plan.resolving import broken_engine_rules, resolve
from autopar.plan.rules import BY_LAYER, DEGREES, domain, job_key
from autopar.plan.workload import Workload
from autopar.search.grid import Grid
from autopar.search.solver.solver import Solver

MOST_CHANGES = 5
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


def best_changes(workload: Workload, plan: Plan, own: Estimate) -> tuple[list[Change], list[Change]]:
    """Return the most helpful changes of ordinary options, and separately those of opt-in options."""
    opt_in_keys = {option.key for option in registered_options() if option.opt_in}
    changes = list(_changes(workload, plan))
    return (
        _most_helpful([change for change in changes if change.key not in opt_in_keys], own),
        _most_helpful([change for change in changes if change.key in opt_in_keys], own),
    )


def _most_helpful(changes: list[Change], own: Estimate) -> list[Change]:
    """Each key's best value: the fastest that fit, or where none fits, those that save the most memory."""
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
    stated = {key: values[0] for key, values in choices_of(workload.job).items()}
    pricer = Pricer(workload, (*domain(workload, "recompute"), *plan.recompute))
    broken = len(broken_engine_rules(workload, plan))
    others: dict[Plan, tuple[str, Any, tuple[str, ...]]] = {}
    for option in registered_options():
        for value in _other_values(workload, pricer, plan, option):
            found = _resolved(workload, plan, stated, option.name, value)
            if (
                found
                and found[0] not in (plan, *others)
                and len(broken_engine_rules(workload, found[0])) <= broken
            ):
                others[found[0]] = option.key, value, tuple(map(job_key, found[1]))
    for edit, placed in zip(others.values(), Placed.each_of(pricer, list(others)), strict=True):
        yield Change(*edit, Totals(placed.step_time_s, placed.peak_memory_gib, placed.fits))


def _other_values(workload: Workload, pricer: Pricer, plan: Plan, option: Option) -> list[Any]:
    name = option.name
    is_pointless = (name == "pp_split" and plan.pp_size == 1) or (
        name == "offload" and workload.hardware.is_cpu
    )
    if name == "dp_size" or is_pointless or not option.is_active_in(plan):
        return []
    if option.level == "layer":
        return [
            *(domain(workload, name) if name == "recompute" else ()),
            *_solved(workload, pricer, plan, option),
        ]
    own, values = getattr(plan, name), domain(workload, name)
    if not option.domain:
        return [value for value in values if value != own]
    if name in DEGREES:
        values = [value for value in values if plan.dp_size * own % value == 0]
    lower, higher = [value for value in values if value < own], [value for value in values if value > own]
    return list(dict.fromkeys([*lower[:1], *lower[-_NEIGHBOURS:], *higher[:_NEIGHBOURS]]))


def _solved(workload: Workload, pricer: Pricer, plan: Plan, option: Option) -> list[Any]:
    """Let the search's solver choose an option that has a value for each layer, and so too many to try."""
    fixed = {name: (value,) for name, value in vars(plan).items() if name not in BY_LAYER}
    choices = fixed | choices_of(with_values(workload.job, plan.job_values() | {option.key: None}))
    try:
        solver = Solver(Grid(workload, choices), pricer, workload.job.search.min_fit_probability)
        best = solver.solve(0).plan if len(solver.bounds.by_memory) else None
    except InputError:
        return []
    return [best.job_values()[option.key]] if best else []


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
    values = stated | {key: choices_of(job)[key][0] if job else value}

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
