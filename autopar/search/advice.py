"""When nothing fits: the nearest plan, its shortfall, and changes that were checked to help."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from autopar.config.choices import is_stated, stated_choices
from autopar.config.job import MAX_DEVICES, Job
from autopar.config.loading import with_values
from autopar.cost.estimate import Estimate, price
from autopar.errors import InputError, NoPlanFitsError
from autopar.hardware.figures import GIB
from autopar.options import option_named
from autopar.plan.engines import ENGINES
from autopar.plan.plan import Plan
from autopar.plan.rules import domain, job_key
from autopar.plan.workload import Workload
from autopar.search.branch import Branch
from autopar.search.frontier import Frontier
from autopar.search.opt_in import making_it_fit
from autopar.search.result import unsupported_axes
from autopar.search.space.space import space_of

_LAYOUTS_COMPARED = 12
_TRIALS_FOR_A_FIT = 30
_DOUBLINGS = 10
_AMPLE_HOST_GIB = 1 << 30
_CARDS_IN_A_MACHINE = (2, 4, 8)
_SUGGESTED_RANK = 16
_8_BIT_STATES = {"training.dtypes.optimizer_states": "int8"}
_4_BIT_BASE = {"training.dtypes.frozen_weights": "nf4"}


def no_fit_error(job: Job, frontier: Frontier) -> NoPlanFitsError:
    if shortage := _host_shortage(job, frontier.workload):
        return NoPlanFitsError(f"no plan fits. {shortage}" + _listed(_fixes(job)))
    branch = next(branch for branch in frontier.branches if branch.is_legal)
    plan, estimate = _leanest(branch)
    name, size = max(estimate.memory_breakdown_gib.items(), key=lambda item: item[1])
    fixes = [*_fixes(job), *_opt_in_fixes(branch, plan, estimate)]
    fixes = fixes or ["use devices with more memory, or a smaller model"]
    return NoPlanFitsError(
        f"no plan fits. The nearest ({plan.describe()}) needs {estimate.peak_memory_gib:.1f} GiB of the "
        f"{estimate.usable_memory_gib:.1f} GiB that a device can use: "
        f"{estimate.peak_memory_gib - estimate.usable_memory_gib:.3g} GiB short. "
        f"Its largest part is {name.replace('_', ' ')}, at {size:.1f} GiB. To fit, do one of these:"
        + _listed(fixes)
        + unusable_axes(frontier.workload)
    )


def _listed(fixes: Iterable[str]) -> str:
    return "".join(f"\n  - {fix}" for fix in fixes)


def _host_shortage(job: Job, workload: Workload) -> str | None:
    """The start of the message, where a plan would fit by offloading to a larger host."""
    if workload.hardware.is_cpu:
        return None
    allowed = stated_choices(job).get("offload") or domain(workload, "offload")
    ample = {"cluster.host_memory_gib": _AMPLE_HOST_GIB}
    found = (_any_fit(job, ample | {"accelerator.offload": value}) for value in allowed if value)
    needed_gib = min((estimate.host_memory_gib for estimate in found if estimate), default=0)
    held_gib = workload.hardware.host_memory_bytes / GIB
    if needed_gib <= held_gib:
        return None
    return (
        f"The cause is host memory: offloading needs {needed_gib:.1f} GiB on each node, and a node has "
        f"{held_gib:.4g}. To fit, do one of these:"
    ) + _listed(
        [f"use hosts with at least {math.ceil(needed_gib)} GiB, and state it in cluster.host_memory_gib"]
    )


def unusable_axes(workload: Workload) -> str:
    """Lines for the end of a message."""
    return "".join(
        f"\nThis model cannot use {axis}: {why}" for axis, why in unsupported_axes(workload).items()
    )


def _leanest(branch: Branch) -> tuple[Plan, Estimate]:
    assert branch.solver
    solutions = map(branch.solver.leanest, branch.solver.bounds.by_memory[:_LAYOUTS_COMPARED])
    plan = min(solutions, key=lambda solution: solution.peak_memory_gib).plan
    assert plan
    return plan, price(branch.workload, plan)


def _fixes(job: Job) -> Iterator[str]:
    stated = [job_key(name) for name in stated_choices(job) if not option_named(name).opt_in]
    freed = [key for key in stated if has_a_fit(job, {key: None})]
    yield from (f"set {key} to auto" for key in freed)
    if len(stated) > 1 and not freed and has_a_fit(job, dict.fromkeys(stated)):
        yield f"set all of {', '.join(stated)} to auto"
    free_dp = {key: None for key in stated if key.startswith("accelerator.dp_")}
    for key, counts in _larger_clusters(job).items():
        if count := next((count for count in counts if has_a_fit(job, free_dp | {key: count})), None):
            yield f"raise {key} to {count}" + ", and leave dp free" * bool(free_dp)
    for seq_len in (job.training.seq_len >> step for step in range(1, 5)):
        if seq_len and has_a_fit(job, {"training.seq_len": seq_len}):
            yield f"lower training.seq_len to {seq_len}"
            break
    yield from safe_fixes(job) or _fine_tuning_fixes(job, 0.0)


def safe_fixes(job: Job) -> list[str]:
    """The ways of fine-tuning in less memory under which a plan is as likely to fit as the job asks."""
    return list(_fine_tuning_fixes(job, job.search.min_fit_probability))


def _larger_clusters(job: Job) -> dict[str, list[int]]:
    """By key, the counts to try. A single machine may also get more cards."""
    nodes, cards = job.cluster.nodes, job.cluster.devices_per_node
    doubled = (nodes << step for step in range(1, _DOUBLINGS + 1))
    return {
        "cluster.devices_per_node": [more for more in _CARDS_IN_A_MACHINE if more > cards and nodes == 1],
        "cluster.nodes": [more for more in doubled if more * cards <= MAX_DEVICES],
    }


def _fine_tuning_fixes(job: Job, chance: float) -> Iterator[str]:
    """What users of one machine do to fit. Each changes what is trained, so no search does it unasked."""
    if job.cluster.nodes > 1:
        return
    training = job.training
    if not is_stated(job, option_named("optimizer_states")) and has_a_fit(job, _8_BIT_STATES, chance):
        yield "keep the optimizer's states in 8 bits: set training.dtypes.optimizer_states to int8"
    if ENGINES[job.engine].model_types is not None:  # No adapters can be exported for it.
        return
    lora = {} if training.lora else {"training.lora.rank": _SUGGESTED_RANK}
    stated = f"training.lora.rank to {_SUGGESTED_RANK}"
    if lora and has_a_fit(job, lora, chance):
        yield f"train adapters on a frozen base (LoRA): set {stated}"
    elif training.dtypes.frozen_weights in ("auto", "fp32") and has_a_fit(job, lora | _4_BIT_BASE, chance):
        keys = f"{stated} and " * bool(lora) + "training.dtypes.frozen_weights to nf4"
        yield f"train adapters on a 4-bit base (QLoRA): set {keys}"


def _opt_in_fixes(branch: Branch, plan: Plan, estimate: Estimate) -> Iterator[str]:
    for options in making_it_fit(branch, plan, estimate.peak_memory_gib):
        keys = "all of " * (len(options) > 1) + ", ".join(option.key for option in options)
        yield f"set {keys} to auto, which may change the numbers or need more software"


def has_a_fit(job: Job, changes: dict[str, Any], chance: float = 0.0) -> bool:
    return _any_fit(job, changes, chance) is not None


def _any_fit(job: Job, changes: dict[str, Any], chance: float = 0.0) -> Estimate | None:
    try:
        changed = with_values(job, changes)
        space = space_of(changed)
        frontier = Frontier(
            changed, replace(space, node_counts=space.node_counts[:1], fallback_node_counts=()), 1, chance
        )
    except InputError:
        return None
    for branch in frontier.branches:
        if branch.solver and np.isfinite(branch.bounds_s).any():
            for layout in branch.solver.bounds.by_memory[:_TRIALS_FOR_A_FIT]:
                if plan := branch.solver.solve(layout).plan:
                    return price(branch.workload, plan)
    return None
