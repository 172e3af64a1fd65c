"""The range of a step's time, which is wider where few published runs are like the plan."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from autopar.cost.uncertainty.evidence import NEAREST_ENGINE, Evidence, shipped_evidence
from autopar.cost.uncertainty.memory import RANGE_SCORE
from autopar.hardware.catalog import catalog_name, kernels_of
from autopar.hardware.figures import Hardware
from autopar.plan.plan import Plan
from autopar.plan.workload import Workload

# Each is a standard deviation of the time's logarithm, and they add as squares.
# Priced with the H100's constants, the published B200 runs took 1.29 to 1.55 times their estimates.
_BORROWED_DEVICE = 0.35
# These three are assumed: each gap adds about as much as a new source of runs does.
_UNMEASURED_DEVICE, _UNMEASURED_ENGINE, _UNMEASURED_FEATURE = 0.08, 0.12, 0.08


@dataclass(frozen=True)
class Gap:
    """One way in which the evidence is thin."""

    reason: str
    spread: float


def features_of(workload: Workload, plan: Plan) -> dict[str, float]:
    """What a plan asks of the cost model. A feature that a plan either has or lacks is 1 or 0."""
    training, has_experts = workload.job.training, any(block.experts for block in workload.graph.blocks)
    return {
        **{axis: getattr(plan, f"{axis}_size") for axis in ("tp", "cp", "pp", "ep")},
        "nodes": workload.hardware.nodes,
        "seq_len": workload.seq_len,
        "experts": int(has_experts),
        "experts without ep": int(has_experts and plan.ep_size == 1),
        "fp8": int(training.precision == "fp8"),
        "offload": int(bool(plan.offload)),
        "activation offload": int(plan.activation_offload > 0),
        "LoRA": int(bool(training.lora)),
    }


def gaps_of(workload: Workload, plan: Plan, hardware: Hardware, evidence: Evidence) -> Iterator[Gap]:
    engine = workload.engine.name
    if hardware.time_spread is None:
        yield from device_gaps(hardware, evidence)
        if engine not in evidence.reach:
            yield Gap(f"engine {engine} has no measured run", _UNMEASURED_ENGINE)
    nearest = engine if engine in evidence.reach else NEAREST_ENGINE.get(engine, engine)
    if hardware.is_cpu or nearest not in evidence.reach:
        return
    for name, value in features_of(workload, plan).items():
        if value > (most := evidence.reach[nearest][name]):
            feature = f"{name} above {most:,}" if most else name
            yield Gap(f"no published run of {nearest} has {feature}", _UNMEASURED_FEATURE)


def device_gaps(hardware: Hardware, evidence: Evidence) -> Iterator[Gap]:
    device = hardware.device
    if device in evidence.devices:
        return
    has_sibling = catalog_name(device) and kernels_of(device) in map(kernels_of, evidence.devices)
    if has_sibling or hardware.basis == "profiled":
        yield Gap(f"{device} has no measured run", _UNMEASURED_DEVICE)
    else:
        yield Gap(f"{device} has no measured run, and its efficiencies are borrowed", _BORROWED_DEVICE)


def time_range(
    workload: Workload, plan: Plan, hardware: Hardware, step_time_s: float, evidence: Evidence | None = None
) -> tuple[tuple[float, float], tuple[str, ...]]:
    """Where four in five runs should lie, and the reasons for which that is wider than usual."""
    evidence = evidence or shipped_evidence()
    gaps = list(gaps_of(workload, plan, hardware, evidence))
    spread = math.hypot(hardware.time_spread or evidence.time_spread, *(gap.spread for gap in gaps))
    factor = math.exp(RANGE_SCORE * spread)
    return (step_time_s / factor, step_time_s * factor), tuple(gap.reason for gap in gaps)
