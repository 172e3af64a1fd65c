"""Why a plan costs what it does: its ranks' times, its bottleneck, and how it differs from another."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from autopar.analysis.changes import Change, best_changes
from autopar.config.job import Job
from autopar.cost.estimate import Estimate
from autopar.cost.placed import Placed
from autopar.cost.terms import Pricer
from autopar.hardware.figures import GIB
from autopar.models.spec import AXES
from autopar.plan.plan import Plan
from autopar.plan.resolving import plan_of
from autopar.plan.workload import Workload, workload_of
from autopar.report.placement import nodes_spanned

_NOTABLE_SHARE = 0.1  # of the step; below it, no overhead is called the bottleneck
_UNEVEN = 1.1  # the slowest rank's work over the mean
_OVERHEADS = {
    **{axis: f"{axis} traffic" for axis in AXES},
    "bubble": "the pipeline's bubble",
    "recompute": "recomputation",
    "offload": "activation traffic to and from the host",
    "stragglers": "waiting for slower nodes",
    "optimizer": "the optimizer's update",
}


@dataclass(frozen=True)
class Bottleneck:
    resource: str  # time, or memory for a plan that does not fit
    part: str  # a key of that breakdown
    sentence: str


@dataclass(frozen=True)
class Diagnosis:
    plan: Plan
    estimate: Estimate
    rank_times_s: list[dict[str, float]]  # each adds up to the step
    bottleneck: Bottleneck
    changes: list[Change]
    opt_in_changes: list[Change]  # These may change the numbers, or need more software.

    def to_dict(self) -> dict[str, Any]:
        tree = self.estimate.to_dict()
        for stage, times_s in zip(tree["stages"], self.rank_times_s, strict=True):
            stage["time_breakdown_s"] = times_s
        return tree | {
            "shortfall_gib": max(self.estimate.peak_memory_gib - self.estimate.usable_memory_gib, 0.0),
            "bottleneck": vars(self.bottleneck),
            "changes": [change.to_dict() for change in self.changes],
            "opt_in_changes": [change.to_dict() for change in self.opt_in_changes],
        }


def diagnose(job: Job, estimate: Estimate) -> Diagnosis:
    workload = workload_of(job)
    plan = plan_of(workload)
    return Diagnosis(
        plan,
        estimate,
        rank_times_s(workload, plan),
        bottleneck(workload, plan, estimate),
        *best_changes(workload, plan, estimate),
    )


def rank_times_s(workload: Workload, plan: Plan) -> list[dict[str, float]]:
    placed = Placed.of(Pricer(workload, plan.recompute), plan)
    return [placed.time_items_s(rank) for rank in range(plan.pp_size)]


def bottleneck(workload: Workload, plan: Plan, estimate: Estimate) -> Bottleneck:
    if not estimate.fits:
        return _shortage(workload, estimate)
    times_s, total_s = estimate.time_breakdown_s, estimate.step_time_s
    overheads_s = {name: value for name, value in times_s.items() if name in _OVERHEADS}
    part = max(overheads_s, key=overheads_s.__getitem__)
    share = times_s[part] / total_s
    if share >= _NOTABLE_SHARE:
        sentence = f"The bottleneck is {_OVERHEADS[part]}, {share:.0%} of the step"
        return Bottleneck("time", part, f"{sentence}{_cause(workload, plan, part)}.{_imbalance(estimate)}")
    work = max((name for name in times_s if name not in _OVERHEADS), key=times_s.__getitem__)
    sentence = (
        f"The bottleneck is the model's own computation, {1 - sum(overheads_s.values()) / total_s:.0%} of "
        f"the step; the largest overhead is {_OVERHEADS[part]}, at {share:.0%}.{_imbalance(estimate)}"
    )
    return Bottleneck("time", work, sentence)


def _cause(workload: Workload, plan: Plan, part: str) -> str:
    micro_batches = plan.micro_batches_per_run(workload.global_batch_size)
    counted = f"{micro_batches} micro-batch{'es' * (micro_batches > 1)}"
    if part == "bubble":
        return f": {plan.pp_schedule} fills and drains {plan.pp_size} ranks for only {counted}"
    if part not in AXES:
        return ""
    nodes = nodes_spanned(plan, workload.hardware.devices_per_node)[part]
    where = f"with groups that span {nodes} nodes" if nodes > 1 else "although its groups stay within a node"
    regathers = part == "dp" and plan.zero_stage == 3 and plan.pp_size == 1 and plan.dp_shard_size > 1
    return f", {where}" + f"; FSDP gathers the weights for each of {counted}" * (
        regathers and micro_batches > 1
    )


def _imbalance(estimate: Estimate) -> str:
    times_s = np.array([stage.micro_batch_s for stage in estimate.stages])
    ratio = times_s.max() / times_s.mean()
    return f" The others wait for pp rank {times_s.argmax()}, with {ratio:.2f}x the mean work." * bool(
        ratio >= _UNEVEN
    )


def _shortage(workload: Workload, estimate: Estimate) -> Bottleneck:
    short_gib = estimate.peak_memory_gib - estimate.usable_memory_gib
    if short_gib <= 0:
        sentence = (
            f"The bottleneck is host memory: offloading needs {estimate.host_memory_gib:.4g} GiB on each "
            f"node, which has {workload.hardware.host_memory_bytes / GIB:.4g}."
        )
        return Bottleneck("memory", "host", sentence)
    part, size_gib = max(estimate.memory_breakdown_gib.items(), key=lambda item: item[1])
    peaks_gib = [stage.peak_memory_gib for stage in estimate.stages]
    who = f"pp rank {peaks_gib.index(max(peaks_gib))}" if len(peaks_gib) > 1 else "each device"
    sentence = (
        f"The bottleneck is memory: {who} is {short_gib:.4g} GiB short, "
        f"and its largest part is {spelled(part)}, at {size_gib:.4g} GiB."
    )
    return Bottleneck("memory", part, sentence)


def difference(winner: Estimate, other: Estimate, name: str) -> str:
    """Where the winner gains on the plan called `name`, and where it pays for that."""
    own_s, other_s = with_same_parts(winner.time_breakdown_s, other.time_breakdown_s)
    gains_s = {part: value - own_s[part] for part, value in other_s.items()}
    notable = sorted(
        (part for part, gain_s in gains_s.items() if abs(gain_s) >= 0.005 * winner.step_time_s),
        key=lambda part: -abs(gains_s[part]),
    )
    clauses = [
        f"{verb} " + " and ".join(f"{abs(gains_s[part]):.3g} s {word} {named(part)}" for part in parts[:2])
        for verb, word, parts in (
            ("saves", "of", [part for part in notable if gains_s[part] > 0]),
            ("pays", "more for", [part for part in notable if gains_s[part] < 0]),
        )
        if parts
    ]
    ratio = other.step_time_s / winner.step_time_s
    speed = f"runs at {ratio:.2f}x the speed of" if abs(ratio - 1) >= 0.005 else "is within 0.5% of"
    unfit = ", which does not fit" * (not other.fits)
    return f"The winner {speed} {name}{unfit}" + f": it {', and '.join(clauses)}" * bool(clauses) + "."


def with_same_parts(*breakdowns: dict[str, float]) -> list[dict[str, float]]:
    """Some parts, such as `offload`, are listed only for a plan that has them. The others get a zero."""
    zeros = {part: 0.0 for breakdown in breakdowns for part in breakdown}
    return [zeros | breakdown for breakdown in breakdowns]


def named(part: str) -> str:
    return _OVERHEADS.get(part, spelled(part))


def spelled(part: str) -> str:
    return part.replace("_", " ")
