"""Timed real runs, kept in a study as trials. They are keyed by their plan, so no new price outdates them."""

from dataclasses import asdict, dataclass
from typing import Any

from optuna.storages import BaseStorage
from optuna.trial import TrialState, create_trial

from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.cost.estimate import price
from autopar.errors import InputError
from autopar.graph.cache import digest
from autopar.plan.plan import Plan, modes_by_layer, plan_of
from autopar.plan.workload import Workload, workload_of
from autopar.search.frontier import Frontier
from autopar.search.result import RankedPlan
from autopar.search.space import Space
from autopar.search.storage import MEASURED

MEASUREMENT_FORMAT_VERSION = 1
# Plan keys that change nothing unless one of these degrees is above 1.
_NEEDS = {
    "cp_method": ("cp_size",),
    **dict.fromkeys(("pp_schedule", "pp_virtual_stages", "pp_split"), ("pp_size",)),
    **dict.fromkeys(("sequence_parallel", "loss_parallel"), ("tp_size",)),
    **dict.fromkeys(("zero_stage", "dp_shard_size"), ("dp_size", "cp_size", "ep_size")),
}


@dataclass(frozen=True, kw_only=True)
class Measurement:
    status: str  # ok, oom, crash or hang
    step_time_s: float | None = None
    peak_memory_gib: float | None = None
    expert_skew: float | None = None  # the busiest ep rank's tokens over an even share
    steps: int = 0
    reason: str | None = None  # of a failure

    def describe(self) -> str:
        if self.status != "ok":
            return f"{self.status}: {self.reason}"
        skew = f", expert skew {self.expert_skew:.2f}" if self.expert_skew else ""
        return f"{self.step_time_s:.4g} s a step, {self.peak_memory_gib:.4g} GiB{skew}"


@dataclass(frozen=True, kw_only=True)
class MeasuredPlan(RankedPlan):
    measurement: Measurement

    def describe(self) -> str:
        return describe(self.job)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"measured": asdict(self.measurement)}


def describe(job: Job) -> str:
    plan = plan_of(workload_of(job))
    notes = [plan.pp_schedule] * (plan.pp_size > 1) + [plan.cp_method] * (plan.cp_size > 1)
    return ", ".join([plan.describe(), *notes, *[f"zero {plan.zero_stage}"] * (plan.dp_size > 1)])


def plan_key(job: Job) -> str:
    """Of what a resolved job runs, beyond its study's identity."""
    plan = plan_of(workload_of(job))
    return digest(
        [{key: value for key, value in asdict(plan).items() if _matters(plan, key)}, _setting(job)]
    )[:16]


def _setting(job: Job) -> dict[str, Any]:
    return {
        "nodes": job.cluster.nodes,
        "plan_overrides": [entry.to_dict() for entry in job.plan_overrides],
        "offload": job.accelerator.offload is True,
        "compile": job.training.compile,
    }


def _matters(plan: Plan, key: str) -> bool:
    return key not in _NEEDS or any(getattr(plan, degree) > 1 for degree in _NEEDS[key])


class Measurements:
    """Of a study that exists. A plan's latest run stands."""

    def __init__(self, storage: BaseStorage, study: str) -> None:
        self._storage, self._study_id = storage, storage.get_study_id_from_name(study)

    def add(self, job: Job, measurement: Measurement) -> None:
        """In one write, so a kill leaves the whole run or nothing."""
        entry = {
            "format": MEASUREMENT_FORMAT_VERSION,
            "key": plan_key(job),
            "plan": plan_of(workload_of(job)).job_values(),
            "setting": _setting(job),
            "result": asdict(measurement),
        }
        state = TrialState.COMPLETE if measurement.status == "ok" else TrialState.FAIL
        value = measurement.step_time_s if measurement.status == "ok" else None
        self._storage.create_new_trial(
            self._study_id, create_trial(state=state, value=value, user_attrs={MEASURED: entry})
        )

    def _entries(self) -> dict[str, dict[str, Any]]:
        trials = self._storage.get_all_trials(self._study_id, deepcopy=False)
        entries = [trial.user_attrs[MEASURED] for trial in trials if MEASURED in trial.user_attrs]
        if any(entry["format"] > MEASUREMENT_FORMAT_VERSION for entry in entries):
            raise InputError("the study has runs that a later autopar measured; upgrade it")
        return {entry["key"]: entry for entry in entries}

    def by_key(self) -> dict[str, Measurement]:
        return {key: Measurement(**entry["result"]) for key, entry in self._entries().items()}

    def within(self, frontier: Frontier, space: Space) -> list[MeasuredPlan]:
        """Those that the job's present space offers: the fastest first, and failures last."""
        own, plans = frontier.workload.job, []
        jobs = [branch.workload.job for branch in frontier.branches]
        if own.accelerator.offload is None:  # a search falls back on it
            jobs += [with_values(job, {"accelerator.offload": True}) for job in jobs]
        for entry in self._entries().values():
            base = next((job for job in jobs if _setting(job) == entry["setting"]), None)
            if base is None:
                continue
            try:
                workload = workload_of(with_values(base, entry["plan"]))
                plan = plan_of(workload)
            except InputError:  # the rules have changed since
                continue
            if _is_offered(workload, plan, space):
                estimate = price(workload, workload.hardware, plan)
                plans.append(
                    MeasuredPlan(
                        job=workload.job, estimate=estimate, measurement=Measurement(**entry["result"])
                    )
                )
        return sorted(plans, key=lambda plan: plan.measurement.step_time_s or float("inf"))


def _is_offered(workload: Workload, plan: Plan, space: Space) -> bool:
    def offers(key: str, choices: tuple[Any, ...]) -> bool:
        if key == "pp_split":
            return any(split.layers == plan.pp_split for split in choices)
        if key == "recompute":  # layers may mix the modes of a list
            is_mixed = all(mode in choices for mode in plan.recompute)
            return is_mixed or any(modes_by_layer(workload, choice) == plan.recompute for choice in choices)
        return getattr(plan, key) in choices

    return all(offers(key, choices) for key, choices in space.choices.items() if _matters(plan, key))
