"""Checking that a plan trains the same model, on a twin that is small enough to run here."""

import tempfile
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.data.patches import with_images
from autopar.errors import InputError
from autopar.hardware.catalog import catalog_name
from autopar.modules.entries import entries_in_force, replacement_of
from autopar.plan.resolving import plan_of
from autopar.plan.workload import workload_of
from autopar.verify.rounding import BLUNT_LIMIT, GROSS_LIMIT, MARGIN, Judged
from autopar.verify.twin.plan import MOST_RANKS

TOLERANCE = 1e-4
# Of a lossy variant against itself on one process: between what a flipped rounding and a dropped
# reduction do, as scripts/checks/lossy_errors.py measures them.
LOSSY_TOLERANCE = 0.2
# The twin of a job whose device is outside the catalog is planned for this one. Kernels follow the real card.
_ANY_GPU = "h100-sxm-80gb"
_HUGE = 1e30  # JSON has no infinity.


@dataclass(frozen=True, kw_only=True)
class Verification:
    ok: bool
    max_error: float | None = None  # in fp32
    worst: str | None = None  # the parameter with that error, or the first mismatch
    mismatches: list[str] = field(default_factory=list)
    mismatch: str | None = None  # by how much they differ, and in which comparison
    gradients: int = 0
    covered: list[str] = field(default_factory=list)
    not_covered: list[str] = field(default_factory=list)
    reason: str | None = None  # why it could not be checked

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True, kw_only=True)
class Checks:
    """The twins to compare with one process. The first is exact, and a second is lossy or in 16 bits.

    A third is the second with every expert chosen.
    """

    jobs: list[Job]
    ranks: int
    tp_size: int
    covered: list[str]
    not_covered: list[str]


def verify(job: Job, device: str | None = None) -> Verification:
    """Verifies on local ranks. With a `device`, it runs there, and also as the job itself will."""
    available = require_device(device or "cpu")
    with tempfile.TemporaryDirectory(prefix="autopar-twin-") as folder:
        checks = checks_for(job, Path(folder), device, available)
        if isinstance(checks, Verification):
            return checks
        from autopar.verify.comparison import judge_all

        return verdict_of(checks, judge_all(checks.jobs, device))


def require_device(device: str) -> int:
    """Returns how many ranks this machine can hold on that kind of device."""
    if device == "cpu":
        return MOST_RANKS
    if device != "cuda":
        raise InputError(f"--device is {device!r}; choose cuda or cpu")
    import torch

    if not (count := torch.cuda.device_count()):
        raise InputError(
            "--device is cuda, but this machine has no GPU that PyTorch can use; "
            "run it on the cluster, or use --device cpu"
        )
    return count


def checks_for(job: Job, folder: Path, device: str | None, available: int) -> Checks | Verification:
    """Builds the twins under `folder`, for at most `available` ranks, or says why the plan is unverified."""
    from autopar.parallel.blueprint import why_untrainable

    job = with_images(job)  # The twin has no data.
    workload = workload_of(job)
    plan_of(workload)
    if reason := why_untrainable(workload, in_own_loop=True):
        return Verification(ok=False, reason=reason)
    from autopar.verify.twin.building import CannotShrinkError, Setting, twin_of, without_routing_ties

    # The twin is in fp32, so the overrides that the job's precision implies are spelt out.
    entries = entries_in_force(job, workload.conditions)
    stated = {"plan_overrides": [entry.to_dict() | {"when": None} for entry in entries]}
    precision = {"training.precision": "bf16"} if job.training.precision == "fp8" else {}
    job, is_fp32 = with_values(job, stated | precision), job.training.precision == "fp32"
    card = catalog_name(job.cluster.device)
    card = "cpu" if device != "cuda" else _ANY_GPU if card in (None, "cpu") else card
    setting = Setting(str(card), available, is_as_run=bool(device) and is_fp32)
    try:
        twin = last = twin_of(job, folder, setting)
        if (ranks := twin.job.cluster.devices) > available:
            return Verification(
                ok=False,
                reason=f"its twin needs {ranks} ranks with a device each, and has {available}; "
                "start this command with torchrun on more devices, or use --device cpu",
            )
        if device and not is_fp32:
            (folder / "as-run").mkdir()
            last = twin_of(job, folder / "as-run", replace(setting, is_as_run=True))
    except CannotShrinkError as error:
        return Verification(ok=False, reason=str(error))
    exact = _without_lossy(twin.job)
    also = [line for line in last.covered if line not in twin.covered]
    untied = None if last is twin else without_routing_ties(last.job)
    return Checks(
        jobs=[exact] if exact is last.job else [exact, last.job, *filter(None, [untied])],
        ranks=ranks,
        tp_size=plan_of(workload_of(exact)).tp_size,
        covered=twin.covered + [f"in {last.job.training.precision}: {line}" for line in also],
        not_covered=last.not_covered,
    )


def verdict_of(checks: Checks, judged: list[dict[str, Judged]]) -> Verification:
    exact, covered, not_covered = judged[0], list(checks.covered), list(checks.not_covered)
    precision = checks.jobs[-1].training.precision
    if len(judged) == 3:
        routed = {name: Judged(error, max(limit, GROSS_LIMIT)) for name, (error, limit) in judged[1].items()}
        judged = [exact, routed, judged[2]]
    found = judged[-1]
    if precision != "fp32":
        covered.append(
            f"{precision} arithmetic, with errors of up to {_by_share(found)[0][1].share:.0%} of their "
            f"limits. A limit is {MARGIN:g} times the plain {precision} model's own error, and typically "
            f"{median(each.limit for each in found.values()):.1e}"
            + ", with every expert chosen; the real routing only for gross faults"
            * (len(judged) == 3)
        )
        if blunt := [name for name in found if found[name].limit > BLUNT_LIMIT]:
            not_covered.append(
                f"{len(blunt)} of the gradients in {precision}, such as {blunt[0]}, which rounding alone "
                "moves too far to show a fault; they are checked in fp32"
            )
    elif found is not exact:
        covered.append(
            f"the lossy variants against themselves on one process, to {max(found.values()).error:.1e} "
            f"(limit {LOSSY_TOLERANCE:g}); the figures above are without them"
        )
    result = Verification(
        ok=True,
        max_error=min(max(exact.values()).error, _HUGE),
        worst=_by_share(exact)[0][0],
        gradients=len(exact) - 2,
        covered=covered,
        not_covered=not_covered,
    )
    for job, found in zip(checks.jobs, judged, strict=True):
        if over := [(name, each) for name, each in _by_share(found) if each.share > 1]:
            # A parameter says more about the cause than the loss does.
            names = sorted((name for name, _ in over), key=lambda name: " " in name)
            (error, limit), within = over[0][1], job.training.precision
            mismatch = f"in {within} by {error:.1e} at worst, over the limit of {limit:.2g}"
            return replace(result, ok=False, worst=names[0], mismatches=names, mismatch=mismatch)
    return result


def _by_share(found: dict[str, Judged]) -> list[tuple[str, Judged]]:
    return sorted(found.items(), key=lambda item: item[1].share, reverse=True)


def _without_lossy(job: Job) -> Job:
    is_lossy = [bool((found := replacement_of(job, entry)) and found.lossy) for entry in job.plan_overrides]
    entries = [
        entry.to_dict() | ({"replace_module": None} if lossy else {})
        for entry, lossy in zip(job.plan_overrides, is_lossy, strict=True)
    ]
    return with_values(job, {"plan_overrides": entries}) if any(is_lossy) else job
