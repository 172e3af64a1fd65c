"""Timed real runs, as trials of a study of their own. They are keyed by plan, so no price outdates them."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.cost.estimate import price
from autopar.errors import InputError
from autopar.graph.cache import digest
from autopar.options import registered_options
from autopar.plan.resolving import plan_of
from autopar.plan.workload import Workload, workload_of
from autopar.search.frontier import Frontier
from autopar.search.measurement import Measurement
from autopar.search.result import RankedPlan, resolved_job
from autopar.search.space.space import is_offered
from autopar.search.study.family import MEASURED_SUFFIX, ORIGIN, Family, origin_of
from autopar.search.study.parameters import NODES
from autopar.search.study.problem import run_settings
from autopar.search.study.records import MEASURED, record_of
from autopar.search.study.storage import quiet_optuna

MEASUREMENT_FORMAT_VERSION = 2


@dataclass(frozen=True, kw_only=True)
class MeasuredPlan(RankedPlan):
    measurement: Measurement

    @property
    def has_run_within_limit(self) -> bool:
        found = self.measurement
        return found.status == "ok" and (found.peak_memory_gib or 0) <= self.estimate.usable_memory_gib

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"measured": asdict(self.measurement)}


def plan_key(job: Job) -> str:
    """Equal for resolved jobs of one study that run the same."""
    return digest(_values_of(job))[:16]


def _values_of(job: Job) -> dict[str, Any]:
    return plan_of(workload_of(job)).job_values() | _beside_plan(job)


def _beside_plan(job: Job) -> dict[str, Any]:
    return {
        "cluster.nodes": job.cluster.nodes,
        "plan_overrides": [entry.to_dict() for entry in job.plan_overrides],
    }


def entries_of(family: Family) -> list[tuple[FrozenTrial, dict[str, Any]]]:
    """Every run, oldest first. Format 1 kept them among the layouts, and they are read from there too."""
    names = family.name, family.sibling("v1"), family.sibling(MEASURED_SUFFIX)
    trials = {
        origin_of(trial): trial
        for name in names
        for trial in family.trials(name)
        if record_of(trial, MEASURED)
    }
    return [(trial, _in_present_format(record_of(trial, MEASURED))) for trial in trials.values()]


def latest_entries(family: Family, workload: Workload) -> dict[str, dict[str, Any]]:
    """By plan key. A plan's latest run stands. Runs on other data, or with other settings, are left out."""
    lengths, settings = workload.lengths, run_settings(workload)
    return {
        digest(entry["values"])[:16]: entry
        for _, entry in entries_of(family)
        if entry["result"].get("lengths") in (None, lengths and lengths.fingerprint)
        and entry.get("settings", settings) == settings  # Format 1 did not record them.
    }


def job_with(job: Job, values: dict[str, Any]) -> Job:
    """The job with a stored run's plan in place of its own."""
    return with_values(job, {option.key: None for option in registered_options()} | values)


def _in_present_format(entry: dict[str, Any]) -> dict[str, Any]:
    if entry["format"] > MEASUREMENT_FORMAT_VERSION:
        raise InputError("the study has runs that a later autopar measured; upgrade it")
    if entry["format"] > 1:
        return entry
    setting, values = entry["setting"], dict(entry["plan"])
    values |= {"cluster.nodes": setting["nodes"], "plan_overrides": setting["plan_overrides"]}
    values |= {
        key: True for key in ("accelerator.offload", "training.compile") if setting[key.partition(".")[2]]
    }
    # Only engine torch could be measured, and this is its plain value.
    if values["accelerator.cp_size"] == 1:
        values["accelerator.cp_method"] = "ulysses"
    return {"format": MEASUREMENT_FORMAT_VERSION, "values": values, "result": entry["result"]}


def _trial_of(entry: dict[str, Any], identity: dict[str, Any], origin: str | None = None) -> FrozenTrial:
    """Each option that has one value for the whole model is a parameter."""
    values, result = entry["values"], entry["result"]
    params = {NODES: values["cluster.nodes"]}
    nodes, batch = identity["cluster.nodes"], identity["training.global_batch_size"]
    distributions: dict[str, BaseDistribution] = {NODES: IntDistribution(1, nodes, log=True)}
    for option in (option for option in registered_options() if option.level != "layer"):
        params[option.name] = value = values.get(option.key, option.plain)
        most = batch if option.name == "micro_batch_size" else nodes * identity["cluster.devices_per_node"]
        distributions[option.name] = (
            IntDistribution(1, max(most, value), log=True)
            if option.domain and option.plain == 1
            else CategoricalDistribution(list(dict.fromkeys([*option.values, value])))
        )
    is_timed = result["status"] == "ok" and result["step_time_s"] is not None
    return create_trial(
        state=TrialState.COMPLETE if is_timed else TrialState.FAIL,
        value=result["step_time_s"] if is_timed else None,
        params=params,
        distributions=distributions,
        user_attrs={"recompute": str(values["accelerator.recompute"])}
        | {k: v for k, v in result.items() if v is not None},
        system_attrs={MEASURED: entry} | ({ORIGIN: origin} if origin else {}),
    )


class Measurements:
    """Adds and reads the runs of one study."""

    def __init__(self, family: Family, about: dict[str, Any], workload: Workload) -> None:
        self._workload = workload
        self._family, self._name = family, family.sibling(MEASURED_SUFFIX)
        self._about = {key: value for key, value in about.items() if key != "setting"}
        if old := [
            (trial, entry) for trial, entry in entries_of(family) if MEASURED not in trial.system_attrs
        ]:
            migrated = (_trial_of(entry, about["identity"], origin_of(trial)) for trial, entry in old)
            family.add_missing(family.open(self._name, self._about), migrated)

    def add(self, job: Job, measurement: Measurement) -> None:
        """In one write, so a kill leaves the whole run or nothing."""
        entry = {
            "format": MEASUREMENT_FORMAT_VERSION,
            "values": _values_of(job),
            "settings": run_settings(workload_of(job)),
            "result": asdict(measurement),
        }
        with quiet_optuna():
            self._family.open(self._name, self._about).add_trial(_trial_of(entry, self._about["identity"]))

    def by_key(self) -> dict[str, Measurement]:
        entries = latest_entries(self._family, self._workload)
        return {key: Measurement(**entry["result"]) for key, entry in entries.items()}

    def within(self, frontier: Frontier, as_priced: Callable[[Job], Job]) -> list[MeasuredPlan]:
        """Those that the job's present space offers: the fastest first, and failures last.

        `as_priced` changes a job of the frontier into the one to price them with.
        """
        plans, jobs = [], [branch.workload.job for branch in frontier.branches]
        for entry in latest_entries(self._family, self._workload).values():
            values = entry["values"]
            base = next((job for job in jobs if _beside_plan(job).items() <= values.items()), None)
            if base is None:
                continue
            base = as_priced(base)
            try:
                workload = workload_of(job_with(base, values))
                plan = plan_of(workload)
            except InputError:  # The rules have changed since.
                continue
            if is_offered(workload, plan, frontier.space):
                found = Measurement(**entry["result"])
                workload = workload_of(found.as_run(workload.job))
                plans.append(
                    MeasuredPlan(
                        job=resolved_job(base, plan), estimate=price(workload, plan), measurement=found
                    )
                )
        return sorted(plans, key=lambda plan: plan.measurement.step_time_s or float("inf"))
