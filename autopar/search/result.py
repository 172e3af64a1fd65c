"""What a search returns."""

from dataclasses import dataclass
from typing import Any

from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.cost.estimate import Estimate, price
from autopar.errors import InputError
from autopar.plan.plan import stated_choices
from autopar.plan.rules import job_key
from autopar.search.frontier import Found, Frontier
from autopar.search.space import Space


@dataclass(frozen=True, kw_only=True)
class RankedPlan:
    job: Job  # resolved: every plan key holds one value
    estimate: Estimate

    def to_dict(self) -> dict[str, Any]:
        return {"job": self.job.to_dict(), "estimate": self.estimate.to_dict()}


@dataclass(frozen=True, kw_only=True)
class SearchResult:
    study: str
    trials: int  # finished, in all runs of the study
    plans_priced: int  # by this run
    optimal: bool  # no untried trial can enter `plans`
    gap: float | None  # by what share an untried trial might beat the best; None before any plan fits
    plans: list[RankedPlan]  # best first
    baseline: RankedPlan | None  # the best plain FSDP plan, where one fits

    def to_dict(self) -> dict[str, Any]:
        nested = {
            "plans": [plan.to_dict() for plan in self.plans],
            "baseline": self.baseline and self.baseline.to_dict(),
        }
        return vars(self) | nested


def ranked(found: Found, job: Job) -> RankedPlan:
    workload = found.candidate.branch.workload
    # A stated value that has no effect in this plan, such as a schedule without a pipeline, stays as stated.
    fixed = {job_key(key): stated[0] for key, stated in stated_choices(job).items() if len(stated) == 1}
    kept = {key: value for key, value in fixed.items() if isinstance(value, int | str)}
    resolved = with_values(workload.job, found.plan.job_values() | kept)
    return RankedPlan(job=resolved, estimate=price(workload, workload.hardware, found.plan))


def plain_fsdp(job: Job) -> RankedPlan | None:
    """Fully sharded over every device, with its best micro-batch and recomputation."""
    choices = dict.fromkeys(("tp_size", "cp_size", "ep_size", "pp_size"), (1,))
    choices |= {"zero_stage": (3,), "dp_shard_size": (job.cluster.devices,)}
    free = with_values(job, dict.fromkeys(map(job_key, stated_choices(job))))
    try:
        frontier = Frontier(free, Space(choices, (job.cluster.nodes,), ()), 1)
    except InputError:
        return None
    for candidate in frontier.untried():
        frontier.record(candidate, candidate.solve())
    return ranked(frontier.best()[0], free) if frontier.found else None
