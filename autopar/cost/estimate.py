"""The price of one plan, itemised."""

import warnings
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from autopar.config.job import Job
from autopar.config.loading import as_job
from autopar.cost.assumptions import warn_of_assumptions
from autopar.cost.flops import utilisation
from autopar.cost.memory.allocator import reserved_bytes, tensor_limit_bytes
from autopar.cost.placed import Placed
from autopar.cost.terms import Pricer
from autopar.cost.uncertainty.memory import PeakDistribution
from autopar.cost.uncertainty.time import time_range
from autopar.errors import AutoparWarning, InputError
from autopar.hardware.calibration import Calibration
from autopar.hardware.catalog import hardware_of
from autopar.hardware.figures import GIB, Hardware
from autopar.plan.plan import Plan
from autopar.plan.resolving import broken_engine_rules, plan_of
from autopar.plan.workload import Workload, workload_of

_IMBALANCES_TRIED = 8


@dataclass(frozen=True, kw_only=True)
class RankEstimate:
    """One pipeline rank, with all of its stages."""

    layers: int
    micro_batch_s: float
    peak_memory_gib: float
    memory_breakdown_gib: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A plan's price. The breakdowns are of the slowest and of the fullest rank, and add up to the totals."""

    device: str  # The catalog's name for the device that was priced.
    step_time_s: float
    tokens_per_s: float  # As though every row had training.seq_len tokens.
    useful_tokens_per_s: (
        float  # Without padding. It equals tokens_per_s where the data's lengths are unknown.
    )
    epoch_hours: float | None  # For one pass over the data; None where its size is unknown.
    mfu: float
    peak_memory_gib: float
    fits: bool
    fit_probability: float  # The chance that a real run stays within the usable memory.
    usable_memory_gib: float
    host_memory_gib: float  # offloaded, on each node
    time_breakdown_s: dict[str, float]
    memory_breakdown_gib: dict[str, float]
    stages: tuple[RankEstimate, ...]
    basis: str  # of the hardware's figures: nominal, profiled or calibrated
    # Where four in five real runs should lie.
    step_time_range_s: tuple[float, float]
    peak_memory_range_gib: tuple[float, float]
    thin_evidence: tuple[str, ...]  # The reasons for which the time's range is wider than usual.
    # With ep: the busiest rank's tokens over the mean, as assumed and at most. ep_size is the worst possible.
    expert_imbalance: float | None
    max_expert_imbalance: float | None  # None too where even a balanced load does not fit
    # The engine's own rules that the plan breaks. It is priced all the same, since a fork may run it.
    broken_rules: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return {name: list(x) if isinstance(x, tuple) else x for name, x in asdict(self).items()}


def estimate(job: Job, calibration: Calibration | None = None) -> Estimate:
    """Price the job's plan, taking the plain default for each key that it leaves free."""
    job = as_job(job)
    workload = workload_of(job)
    if calibration is not None and not isinstance(calibration, Calibration):
        raise InputError("calibration must come from autopar.calibrate or autopar.Calibration.load")
    warn_of_assumptions(workload, calibration)
    hardware = hardware_of(job.cluster, calibration) if calibration else workload.hardware
    found = price(workload, plan_of(workload), hardware)
    for rule in found.broken_rules:
        warnings.warn(f"engine {job.engine} would not start this plan: {rule}", AutoparWarning, stacklevel=2)
    return found


def price(workload: Workload, plan: Plan, hardware: Hardware | None = None) -> Estimate:
    """`hardware` takes the place of the workload's own."""
    pricer = Pricer(workload, plan.recompute, hardware)
    assumed = float(min(workload.job.training.expert_imbalance, plan.ep_size))
    placed, most = (
        _with_max_imbalance(pricer, plan, assumed) if plan.ep_size > 1 else (Placed.of(pricer, plan), None)
    )
    hardware, stages, step_time_s = pricer.hardware, _ranks(placed), placed.step_time_s
    fullest = stages[int(placed.tensor_bytes.argmax())]
    sequences = workload.lengths.sequences if workload.lengths else None
    time_range_s, thin_evidence = time_range(workload, plan, hardware, step_time_s)
    peak = PeakDistribution.of(placed)
    return Estimate(
        device=hardware.device,
        step_time_s=step_time_s,
        tokens_per_s=workload.global_batch_size * workload.seq_len / step_time_s,
        useful_tokens_per_s=workload.tokens_per_step / step_time_s,
        epoch_hours=sequences and sequences / workload.global_batch_size * step_time_s / 3600,
        mfu=utilisation(workload, plan.devices, step_time_s),
        peak_memory_gib=fullest.peak_memory_gib,
        fits=placed.fits,
        fit_probability=peak.fit_probability,
        host_memory_gib=placed.host_bytes / GIB,
        usable_memory_gib=hardware.usable_bytes / GIB,
        time_breakdown_s=placed.time_items_s(int(placed.rank_times_s[0].argmax())),
        memory_breakdown_gib=fullest.memory_breakdown_gib,
        stages=stages,
        basis=hardware.basis,
        step_time_range_s=time_range_s,
        peak_memory_range_gib=peak.range_gib,
        thin_evidence=thin_evidence,
        expert_imbalance=assumed if plan.ep_size > 1 else None,
        max_expert_imbalance=most,
        broken_rules=tuple(broken_engine_rules(workload, plan)),
    )


def _ranks(placed: Placed) -> tuple[RankEstimate, ...]:
    items, layer_types = placed.memory_items_bytes(), placed.pricer.parts.layer_types
    runs = placed.costs.runs[placed.candidate]
    return tuple(
        RankEstimate(
            layers=int(counts[:, :layer_types].sum()),
            micro_batch_s=float((counts * placed.costs.micro_s[placed.candidate]).sum() / runs),
            peak_memory_gib=float(reserved_bytes(placed.pricer, placed.tensor_bytes[rank])) / GIB,
            memory_breakdown_gib={name: float(size[rank]) / GIB for name, size in items.items()},
        )
        for rank, counts in enumerate(placed.counts)
    )


def _with_max_imbalance(pricer: Pricer, plan: Plan, assumed: float) -> tuple[Placed, float | None]:
    """The plan under the assumed imbalance of its experts, and the largest imbalance under which it fits."""
    imbalances = np.append(assumed, np.geomspace(1, plan.ep_size, _IMBALANCES_TRIED))
    placed, order, limit = (
        Placed.assuming(pricer, plan, imbalances),
        imbalances.argsort(),
        tensor_limit_bytes(pricer),
    )
    peaks = np.array([placed[index].tensor_bytes.max() for index in order])
    # The peak is convex in the imbalance, so a line between two that were priced errs on the safe side.
    return placed[0], None if peaks[0] > limit else float(np.interp(limit, peaks, imbalances[order]))
