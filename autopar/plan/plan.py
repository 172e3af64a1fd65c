"""One legal plan: how a job's keys resolve to it, and how it is written back."""

from dataclasses import asdict, dataclass
from itertools import groupby
from math import prod
from typing import Any

from autopar.config.choices import PlanChoices, candidates, layer_range
from autopar.config.job import Job
from autopar.errors import InputError
from autopar.plan.rules import DEGREES, divisors, explain, job_key, rules_of
from autopar.plan.schedules import SINGLE_STAGE, Schedule, even_split
from autopar.plan.workload import Workload

PLAN_KEYS = (*PlanChoices.model_fields, "micro_batch_size")


@dataclass(frozen=True)
class Plan:
    dp_size: int
    dp_shard_size: int
    zero_stage: int
    tp_size: int
    cp_size: int
    cp_method: str
    ep_size: int
    pp_size: int
    pp_schedule: str
    pp_virtual_stages: int
    pp_split: tuple[int, ...]  # layers in each stage
    sequence_parallel: bool
    loss_parallel: bool
    recompute: tuple[str, ...]  # for each layer
    micro_batch_size: int

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.pp_schedule, self.pp_size, self.pp_virtual_stages)

    @property
    def devices(self) -> int:
        return self.dp_size * self.tp_size * self.cp_size * self.pp_size

    def micro_batches(self, global_batch_size: int) -> int:
        return global_batch_size // (self.dp_size * self.micro_batch_size)

    def layers_in(self, stage: int) -> range:
        start = sum(self.pp_split[:stage])
        return range(start, start + self.pp_split[stage])

    def describe(self) -> str:
        degrees = {axis: getattr(self, f"{axis}_size") for axis in ("dp", "tp", "cp", "ep", "pp")}
        words = [f"{axis} {size}" for axis, size in degrees.items() if size > 1] or ["one device"]
        return ", ".join(
            [*words, f"micro-batch {self.micro_batch_size}", f"recompute {self.describe_recompute()}"]
        )

    def describe_recompute(self) -> str:
        if len(set(self.recompute)) == 1:
            return self.recompute[0]
        return " + ".join(
            f"{self.recompute.count(m)} {m}" for m in ("full", "selective") if m in self.recompute
        )

    def job_values(self) -> dict[str, Any]:
        """By dotted job key."""
        written = {"pp_split": {"layers": list(self.pp_split)}, "recompute": _as_ranges(self.recompute)}
        return {job_key(key): value for key, value in (asdict(self) | written).items()}


def stated_choices(job: Job) -> dict[str, tuple[Any, ...]]:
    """The candidates of each plan key that the job does not leave free."""
    values = {
        key: getattr(job.training if key == "micro_batch_size" else job.accelerator, key) for key in PLAN_KEYS
    }
    return {key: stated for key, value in values.items() if (stated := candidates(value))}


def plan_of(workload: Workload) -> Plan:
    """The job's own plan, with the plain default for each free key."""
    job = workload.job
    for key in (*PLAN_KEYS, "offload"):
        if isinstance(getattr(job.training if key == "micro_batch_size" else job.accelerator, key), tuple):
            raise InputError(
                f"{job_key(key)} is a list of candidates, which only `autopar search` takes; "
                f"state one value, for example with --set {job_key(key)}=auto"
            )
    return resolve(workload, {key: stated[0] for key, stated in stated_choices(job).items()})


def resolve(workload: Workload, stated: dict[str, Any]) -> Plan:
    ones = dict.fromkeys(("tp_size", "cp_size", "ep_size", "pp_size", "micro_batch_size"), 1)
    values: dict[str, Any] = ones | stated
    _check(workload, values)
    values["dp_size"] = dp_size = _dp_size(workload, values)
    if "dp_size" not in stated and workload.global_batch_size % dp_size:
        raise InputError(
            f"accelerator.dp_size is {dp_size}, from the devices that remain, but dp must divide "
            f"training.global_batch_size {workload.global_batch_size}. Change the batch, state a tp_size, "
            "cp_size or pp_size, or let `autopar search` choose."
        )
    values.setdefault(
        "zero_stage", 3 if workload.engine.shards_master_weights or values["pp_size"] == 1 else 1
    )
    values.setdefault("dp_shard_size", values["dp_size"] if values["zero_stage"] else 1)
    for key, preferred in (
        ("cp_method", workload.engine.cp_methods),
        ("sequence_parallel", (True, False)),
        ("loss_parallel", (True, False)),
    ):
        legal = (value for value in preferred if _allows(workload, values, key, value))
        values.setdefault(key, next(legal, preferred[0]))
    if values["tp_size"] == 1:
        values |= {"sequence_parallel": False, "loss_parallel": False}
    _default_schedule(values)
    _check(workload, values)
    stages = values["pp_size"] * values["pp_virtual_stages"]
    split = values.get("pp_split")
    if split is not None and (fault := split_fault(workload, split.layers, stages)):
        raise InputError(fault)
    values["pp_split"] = split.layers if split else even_split(len(workload.graph.layers), stages)
    values["recompute"] = modes_by_layer(workload, values.get("recompute", "none"))
    return Plan(**values)


def _dp_size(workload: Workload, values: dict[str, Any]) -> int:
    devices = workload.hardware.devices
    others = prod(values[key] for key in DEGREES[1:])
    dp_size = values.get("dp_size", max(devices // others, 1))
    if dp_size * others == devices:
        return dp_size
    shown = " x ".join(f"{key} {values[key]}" for key in DEGREES if key in values)
    if "dp_size" in values:
        way_out = (
            f"set accelerator.dp_size to {devices // others}" if devices % others == 0 else "change a degree"
        )
        raise InputError(
            f"accelerator: {shown} is {dp_size * others}, but the cluster has {devices} devices; {way_out}"
        )
    raise InputError(
        f"accelerator: {shown} is {others}, which does not divide the cluster's {devices} devices; "
        f"the product must be one of {', '.join(map(str, divisors(devices)))}"
    )


def _default_schedule(values: dict[str, Any]) -> None:
    if values["pp_size"] == 1:
        values |= {"pp_schedule": "1f1b", "pp_virtual_stages": 1}
        return
    if split := values.get("pp_split"):
        values.setdefault("pp_virtual_stages", max(len(split.layers) // values["pp_size"], 1))
    values.setdefault(
        "pp_schedule", "1f1b" if values.get("pp_virtual_stages", 1) == 1 else "interleaved_1f1b"
    )
    values.setdefault("pp_virtual_stages", 1 if values["pp_schedule"] in SINGLE_STAGE else 2)


def _allows(workload: Workload, values: dict[str, Any], key: str, value: Any) -> bool:
    return all(rule.holds(values | {key: value}) for rule in rules_of(workload) if key in rule.keys)


def _check(workload: Workload, values: dict[str, Any]) -> None:
    for rule in rules_of(workload):
        if all(key in values for key in rule.keys) and not rule.holds(values):
            raise InputError(explain(workload, rule, values))


def split_fault(workload: Workload, sizes: tuple[int, ...], stages: int) -> str | None:
    layers = len(workload.graph.layers)
    if sum(sizes) != layers:
        fault = f"they add up to {sum(sizes)}, and the model has {layers} layers"
    elif len(sizes) != stages:
        fault = f"pp_size x pp_virtual_stages is {stages}, and each stage needs one entry"
    elif 0 in sizes[1:-1]:
        fault = "only the first and last stage may hold no layer"
    else:
        return None
    return f"accelerator.pp_split has layers {list(sizes)}, but {fault}; correct it or write auto"


def modes_by_layer(workload: Workload, recompute: str | dict[str, str]) -> tuple[str, ...]:
    layers = len(workload.graph.layers)
    if isinstance(recompute, str):
        return (recompute,) * layers
    modes = ["none"] * layers
    for text, mode in recompute.items():
        chosen = layer_range(text)
        if chosen[-1] >= layers:
            raise InputError(
                f'accelerator.recompute names layers "{text}", but the model\'s layers are 0-{layers - 1}'
            )
        modes[chosen.start : chosen.stop] = [mode] * len(chosen)
    return tuple(modes)


def _as_ranges(modes: tuple[str, ...]) -> str | dict[str, str]:
    if len(set(modes)) == 1:
        return modes[0]
    ranges, start = {}, 0
    for mode, run in groupby(modes):
        stop = start + len(list(run))
        if mode != "none":
            ranges[f"{start}-{stop - 1}" if stop - start > 1 else str(start)] = mode
        start = stop
    return ranges
