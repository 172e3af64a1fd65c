"""What a search returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from autopar.config.choices import is_stated, stated_choices
from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.cost.estimate import Estimate, price
from autopar.errors import InputError
from autopar.options import option_named, registered_options
from autopar.plan.plan import Plan
from autopar.plan.ways_out import with_ways_out
from autopar.plan.workload import Workload
from autopar.search.branch import AXIS_KEYS
from autopar.search.frontier import Frontier
from autopar.search.opt_in import faster_variants
from autopar.search.shortlist import Found
from autopar.search.space.space import Space, default_choices

_RESTRICTING_OPTIONS = ("activation_offload", "cuda_graphs", "pp_micro_batches")


@dataclass(frozen=True, kw_only=True)
class RankedPlan:
    job: Job  # Every key of its plan holds one value.
    estimate: Estimate

    def to_dict(self) -> dict[str, Any]:
        return {"job": self.job.to_dict(), "estimate": self.estimate.to_dict()}


@dataclass(frozen=True, kw_only=True)
class OptInGain:
    """A plan that beats the winner by means of options that the search was not allowed."""

    values: dict[str, Any]  # Of those options, by their dotted keys.
    speedup: float  # Over the winner. A search that is allowed them gains at least this.
    step_time_s: float
    job: Job  # Resolved, with those values.

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"job": self.job.to_dict()}


@dataclass(frozen=True, kw_only=True)
class SearchResult:
    study: str
    trials: int  # Finished, in all runs of the study.
    plans_priced: int  # By this run.
    optimal: bool  # No untried layout can enter `plans`.
    gap: float | None  # The share by which an untried layout might beat the best; None before any plan fits.
    plans: list[RankedPlan]  # Best first.
    # The chance of fitting that `plans` have at least. It is below the job's where no plan is that safe.
    min_fit_probability: float
    riskier: RankedPlan | None  # The fastest that fits on the same nodes, if that is not as safe.
    baseline: RankedPlan | None  # The best plain FSDP plan, where one is as safe.
    unsupported: dict[str, str]  # The axes that the model rules out, each with the reason.
    opt_in_gains: list[OptInGain] = field(default_factory=list)  # The largest first.

    def to_dict(self) -> dict[str, Any]:
        nested = {
            "plans": [plan.to_dict() for plan in self.plans],
            "riskier": self.riskier and self.riskier.to_dict(),
            "baseline": self.baseline and self.baseline.to_dict(),
            "opt_in_gains": [gain.to_dict() for gain in self.opt_in_gains],
        }
        return vars(self) | nested


def ranked(found: Found) -> RankedPlan:
    workload = found.layout.branch.workload
    return RankedPlan(job=resolved_job(workload.job, found.plan), estimate=price(workload, found.plan))


def opt_in_gains(listed: Sequence[Found]) -> list[OptInGain]:
    """`listed` has the search's plans, best first."""
    return [
        OptInGain(
            values={option.key: getattr(variant.plan, option.name) for option in variant.options},
            speedup=listed[0].step_time_s / variant.step_time_s,
            step_time_s=variant.step_time_s,
            job=resolved_job(variant.branch.workload.job, variant.plan),
        )
        for variant in faster_variants(listed)
    ]


def resolved_job(job: Job, plan: Plan) -> Job:
    """The job with this plan. A value that the job fixes stays as it is, even where it has no effect."""
    values, stated = plan.job_values(), stated_choices(job)
    for option in (option for option in registered_options() if is_stated(job, option)):
        values.setdefault(option.key, option.plain)
        if len(stated.get(option.name, ())) == 1 and not option.is_active_in(plan):
            del values[option.key]
    return with_values(job, values)


def without_plan(job: Job) -> Job:
    """The job with every key free that the search decides unasked. A ban on offloading still holds.

    An opt-in option that rules out some plans stays allowed, but is no longer required.
    """
    freed: dict[str, Any] = {option.key: None for option in registered_options() if not option.opt_in}
    for option in map(option_named, _RESTRICTING_OPTIONS):
        stated = stated_choices(job).get(option.name)
        if stated and option.plain not in stated:
            freed[option.key] = [option.plain, *stated]
    if job.accelerator.offload is False:
        del freed["accelerator.offload"]
    return with_values(job, freed)


def plain_fsdp(job: Job, chance: float | None = None) -> RankedPlan | None:
    """Fully sharded over every device, with its best micro-batch and recomputation."""
    free = with_values(job, {option.key: None for option in registered_options() if option.is_essential})
    fixed = dict.fromkeys(AXIS_KEYS, (1,)) | {"zero_stage": (3,), "dp_shard_size": (job.cluster.devices,)}
    try:
        space = Space(default_choices(free) | fixed, (job.cluster.nodes,), ())
        found = Frontier(free, space, 1, chance).settle()
    except InputError:
        return None
    return ranked(found[0]) if found else None


def unsupported_axes(workload: Workload) -> dict[str, str]:
    """A model without experts needs no word about ep."""
    axes = ("dp", "tp", "cp", *["ep"] * any(block.experts for block in workload.graph.blocks), "pp")
    reasons = with_ways_out(workload.job, workload.graph, workload.unsupported)
    return {axis: reasons[axis] for axis in axes if axis in reasons}
