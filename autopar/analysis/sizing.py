"""How many nodes a job needs, what more of them buy, and which option is cheapest. Nothing is stored."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any

from autopar.analysis import node_counts
from autopar.analysis.goodput import RESTART_MINUTES, Checkpointing, Reliability, checkpoint_bytes
from autopar.config.choices import stated_choices
from autopar.config.job import Job
from autopar.config.loading import as_job, with_values
from autopar.cost.assumptions import warn_of_assumptions
from autopar.data.epochs import steps_of
from autopar.errors import AutoparWarning, InputError, NoPlanFitsError
from autopar.hardware.catalog import catalog_name, hardware_of
from autopar.plan.rules import job_key
from autopar.plan.workload import workload_of
from autopar.search.advice import unusable_axes
from autopar.search.frontier import Frontier
from autopar.search.grid import NoLegalPlanError
from autopar.search.result import RankedPlan, ranked
from autopar.search.shortlist import Found
from autopar.search.space.space import space_of

_MOST_VARIANTS = 64  # Combinations of a device, a batch, a sequence length and a precision.
_SECONDS_PER_DAY, _HOURS_PER_DAY = 86_400, 24
_FOLLOWING = ("accelerator.dp_size", "accelerator.dp_shard_size")
_OF_FLOAT8 = ("training.fp8_recipe", "training.dtypes.fp8_weights")
# What a job states of its own device, and not of the network or the hosts.
_OF_THE_DEVICE = (
    "memory_gib",
    "tflops",
    "fp8_tflops",
    "fp32_tflops",
    "memory_gb_per_s",
    "intra_node_gb_per_s",
    "nvlink_domain",
    "profile",
    "calibration",
)
NO_FIT = "no plan fits"
UNSAFE = "no plan reaches search.min_fit_probability"


@dataclass(frozen=True, kw_only=True)
class Size:
    """The best plan that uses all of these nodes, or the reason that there is none."""

    device: str
    global_batch_size: int
    seq_len: int
    precision: str
    nodes: int
    devices: int
    plan: RankedPlan | None = None
    reason: str | None = None
    scaling_efficiency: float | None = None  # Tokens/s a device, over that of its variant's first row.
    checkpointing: Checkpointing | None = None  # With it, the figures below include failures and checkpoints.
    days: float | None = None
    device_hours: float | None = None
    cost: float | None = None
    meets_deadline: bool | None = None

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "fits": bool(self.plan),
            "tokens_per_s": self.plan and self.plan.estimate.tokens_per_s,
            "useful_tokens_per_s": self.plan and self.plan.estimate.useful_tokens_per_s,
            "plan": self.plan and self.plan.to_dict(),
            "checkpointing": self.checkpointing and vars(self.checkpointing),
        }


@dataclass(frozen=True, kw_only=True)
class Sizing:
    tokens: float
    deadline_days: float | None
    reliability: Reliability | None
    fewest_nodes: dict[str, int | None]  # By device, under any of the batches, lengths and precisions.
    fixed_keys: list[str]  # The keys of the plan that the job states.
    sizes: list[Size]
    cheapest: Size | None  # None where no row meets the deadline, or where several devices lack prices.

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "reliability": self.reliability and vars(self.reliability),
            "sizes": [size.to_dict() for size in self.sizes],
            "cheapest": self.cheapest and self.cheapest.to_dict(),
        }


@dataclass(frozen=True, kw_only=True)
class _Budget:
    tokens: float
    prices: Mapping[str, float | None]
    deadline_days: float | None
    reliability: Reliability | None

    def filled(self, row: Size, found: Found) -> Size:
        """The row with its plan, and with what the whole run takes."""
        plan, checkpointing = ranked(found), None
        seconds, step_time_s = self.tokens / plan.estimate.useful_tokens_per_s, plan.estimate.step_time_s
        if self.reliability:
            size_bytes = checkpoint_bytes(found.layout.branch.workload, found.plan)
            steps = seconds / step_time_s
            checkpointing = self.reliability.checkpointing(size_bytes, row.devices, step_time_s, steps)
            seconds /= checkpointing.goodput
        days, price = seconds / _SECONDS_PER_DAY, self.prices[row.device]
        device_hours = days * _HOURS_PER_DAY * row.devices
        return replace(
            row,
            plan=plan,
            checkpointing=checkpointing,
            days=days,
            device_hours=device_hours,
            cost=None if price is None else price * device_hours,
            meets_deadline=None if self.deadline_days is None else days <= self.deadline_days,
        )

    @property
    def can_compare(self) -> bool:
        """Device-hours stand in for the cost only among rows of one device."""
        return len(self.prices) == 1 or None not in self.prices.values()


def size(
    job: Job,
    *,
    nodes: Sequence[int] = (),
    devices: Sequence[str] = (),
    batches: Sequence[int | str] = (),
    seq_lens: Sequence[int | str] = (),
    precisions: Sequence[str] = (),
    tokens: float | None = None,
    prices: Mapping[str | None, float] | float | None = None,
    deadline_days: float | None = None,
    mtbf_hours: float | None = None,
    restart_minutes: float | None = None,
    storage_gb_per_s: float | None = None,
    progress: Callable[[str], None] = lambda text: None,
) -> Sizing:
    """Search each combination of the lists for its best plan, and name the cheapest that meets the deadline.

    An empty list stands for the job's own value. `prices` are of a device-hour: one for all devices, or one
    by device, with that of the others under None. `mtbf_hours` is the mean time between failures of one
    device. With it, each row has its goodput and its best checkpoint interval.
    """
    job = as_job(job)
    _check_figures(tokens=tokens, deadline_days=deadline_days, mtbf_hours=mtbf_hours)
    warn_of_assumptions(workload_of(job))
    job = with_values(job, dict.fromkeys(_FOLLOWING))
    jobs = {_device_name(device): _on_device(job, device) for device in devices or [job.cluster.device]}
    variants = _variants(list(jobs.values()), batches, seq_lens, precisions)
    budget = _Budget(
        tokens=tokens or _tokens_trained(job),
        prices=_prices_by_device(prices, list(jobs)),
        deadline_days=deadline_days,
        reliability=_reliability(mtbf_hours, restart_minutes, storage_gb_per_s),
    )
    if deadline_days and not budget.can_compare:
        unpriced = ", ".join(device for device, price in budget.prices.items() if price is None)
        raise InputError(f"--deadline compares the devices by their cost; give a --price for {unpriced}")
    fewest_nodes: dict[str, int | None] = dict.fromkeys(jobs)
    sizes: list[Size] = []
    refusals = []
    for variant in variants:
        try:
            fewest, rows = _sized(variant, nodes, budget, progress)
        except InputError as refusal:  # Such as fp8 on one device of the list that lacks it.
            refusals.append(refusal)
            fewest, rows = None, [replace(_empty_row(variant), reason=str(refusal))]
        device = rows[0].device
        fewest_nodes[device] = min(filter(None, (fewest, fewest_nodes[device])), default=None)
        sizes += rows
    if len(refusals) == len(variants):
        raise refusals[0]
    fixed_keys = [job_key(key) for key in stated_choices(job)]
    if not any(fewest_nodes.values()):
        raise _no_fit_error(job, sizes, fixed_keys)
    timely = [row for row in sizes if row.plan and row.meets_deadline is not False and budget.can_compare]
    return Sizing(
        tokens=budget.tokens,
        deadline_days=deadline_days,
        reliability=budget.reliability,
        fewest_nodes=fewest_nodes,
        fixed_keys=fixed_keys,
        sizes=sizes,
        cheapest=min(timely, key=lambda row: (row.cost or 0, row.device_hours, row.days), default=None),
    )


def _check_figures(**figures: float | None) -> None:
    for name, value in figures.items():
        if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
            raise InputError(f"{name} is {value!r}, but it must be a number above 0")


def _reliability(
    mtbf_hours: float | None, restart_minutes: float | None, storage_gb_per_s: float | None
) -> Reliability | None:
    _check_figures(restart_minutes=restart_minutes or None, storage_gb_per_s=storage_gb_per_s)
    if mtbf_hours is not None:
        restart = RESTART_MINUTES if restart_minutes is None else restart_minutes
        return Reliability(mtbf_hours=mtbf_hours, restart_minutes=restart, storage_gb_per_s=storage_gb_per_s)
    if restart_minutes is not None or storage_gb_per_s is not None:
        raise InputError("--restart and --storage-rate count only with failures; add --mtbf, such as 50000h")
    return None


def _prices_by_device(
    prices: Mapping[str | None, float] | float | None, devices: list[str]
) -> dict[str, float | None]:
    given: Mapping[str | None, float | None] = prices if isinstance(prices, Mapping) else {None: prices}
    by_name = {device and _device_name(device): price for device, price in given.items()}
    if unknown := [device for device in by_name if device and device not in devices]:
        raise InputError(f"--price names {unknown[0]}, which is not sized; choose from {', '.join(devices)}")
    for price in by_name.values():
        _check_figures(price=price or None)
    return {device: by_name.get(device, by_name.get(None)) for device in devices}


def _variants(
    jobs: list[Job], batches: Sequence[int | str], seq_lens: Sequence[int | str], precisions: Sequence[str]
) -> list[Job]:
    """Each job under each combination of the lists. The job's own schema reads their values."""
    lists = {"global_batch_size": batches, "seq_len": seq_lens, "precision": precisions}
    lists = {name: values for name, values in lists.items() if values}
    if (count := len(jobs) * math.prod(map(len, lists.values()))) > _MOST_VARIANTS:
        raise InputError(
            f"--devices, --batches, --seq-lens and --precisions make {count:,} combinations, "
            f"over the limit of {_MOST_VARIANTS}; list fewer of them"
        )
    variants = [
        with_values(job, {f"training.{name}": value for name, value in zip(lists, values, strict=True)})
        for job in jobs
        for values in product(*lists.values())
    ]
    if precisions:  # The job's float8 options would leave the other precisions without a legal plan.
        variants = [
            each if each.training.precision == "fp8" else with_values(each, dict.fromkeys(_OF_FLOAT8))
            for each in variants
        ]
    return list({_empty_row(variant): variant for variant in variants}.values())


def _tokens_trained(job: Job) -> float:
    """The tokens of the whole run, without padding. A sample's count of the rows is good enough here."""
    workload = workload_of(job)
    sequences = workload.lengths and workload.lengths.sequences
    return float(steps_of(job, round(sequences) if sequences else None) * workload.tokens_per_step)


def _device_name(device: str) -> str:
    return catalog_name(device) or device


def _on_device(job: Job, device: str) -> Job:
    if _device_name(device) == _device_name(job.cluster.device):
        return job
    stated = [f"cluster.{key}" for key in _OF_THE_DEVICE if getattr(job.cluster, key) is not None]
    changed = with_values(job, {"cluster.device": device, **dict.fromkeys(stated)})
    hardware_of(changed.cluster)  # refuses an unknown device before any search
    if stated:
        message = f"{device} is priced without {', '.join(stated)}, stated for {job.cluster.device}"
        warnings.warn(message, AutoparWarning, stacklevel=3)
    return changed


def _empty_row(job: Job) -> Size:
    return Size(
        device=_device_name(job.cluster.device),
        global_batch_size=job.training.global_batch_size,
        seq_len=job.training.seq_len,
        precision=job.training.precision,
        nodes=job.cluster.nodes,
        devices=job.cluster.devices,
    )


def _sized(
    job: Job, nodes: Sequence[int], budget: _Budget, progress: Callable[[str], None]
) -> tuple[int | None, list[Size]]:
    """The fewest nodes on which one variant fits, and its rows."""
    best_on = _planner(job, budget, progress)

    def days_on(count: int) -> float | None:
        return best_on(count).days

    fewest = node_counts.fewest_fitting(days_on, job, nodes)
    counts = list(nodes or node_counts.default_counts(job, fewest))
    if budget.deadline_days and not nodes:
        counts += node_counts.counts_near_deadline(days_on, job, counts, budget.deadline_days)
    rows = [best_on(count) for count in sorted(set(counts))]
    rates = {row.nodes: row.plan.estimate.tokens_per_s / row.devices for row in rows if row.plan}
    scaling = {count: rate / rates[min(rates)] for count, rate in rates.items()}
    return fewest, [replace(row, scaling_efficiency=scaling.get(row.nodes)) for row in rows]


def _planner(job: Job, budget: _Budget, progress: Callable[[str], None]) -> Callable[[int], Size]:
    # Offloading fits nearly any job on one node, however slowly, so it counts only where the job asks for it.
    space = space_of(job)
    space = replace(space, choices={"offload": (False,)} | space.choices)

    @cache
    def best_on(nodes: int) -> Size:
        sized = with_values(job, {"cluster.nodes": nodes})
        row = _empty_row(sized)
        progress(f"Searching {nodes:,} x {job.cluster.devices_per_node} {row.device}")
        try:
            frontier = Frontier(sized, replace(space, node_counts=(nodes,), fallback_node_counts=()), 1)
        except NoLegalPlanError as refusal:
            return replace(row, reason=str(refusal))
        if best := frontier.settle():
            return budget.filled(row, best[0])
        is_risky = frontier.chance > 0 and frontier.with_chance(0.0).has_plan()
        return replace(row, reason=UNSAFE if is_risky else NO_FIT)

    return best_on


def _no_fit_error(job: Job, sizes: list[Size], fixed_keys: list[str]) -> NoPlanFitsError:
    ways = [f"set {', '.join(fixed_keys)} to auto"] * bool(fixed_keys)
    ways += ["lower training.seq_len", "name a device with more memory in --devices"]
    refusal = next((f" On {row.nodes} nodes, {row.reason}" for row in sizes if row.reason != NO_FIT), "")
    return NoPlanFitsError(
        f"no plan fits on 1 to {node_counts.COUNTED_NODES} nodes, nor on any power of two of them up to "
        f"{node_counts.MOST_DEVICES:,} devices. To fit, {', or '.join(ways)}.{refusal}"
        f"{unusable_axes(workload_of(job))}"
    )
