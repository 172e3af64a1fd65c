"""Checking that a plan trains the same model, on a twin that is small enough to run here."""

import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.data.patches import with_images
from autopar.modules.entries import entries_in_force, replacement_of
from autopar.plan.resolving import plan_of
from autopar.plan.workload import workload_of

TOLERANCE = 1e-4
# Of a lossy variant against itself on one process: between what a flipped rounding and a dropped
# reduction do, as scripts/checks/lossy_errors.py measures them.
LOSSY_TOLERANCE = 0.2


@dataclass(frozen=True, kw_only=True)
class Verification:
    ok: bool
    max_error: float | None = None
    worst: str | None = None  # the parameter with that error
    mismatches: list[str] = field(default_factory=list)
    gradients: int = 0
    covered: list[str] = field(default_factory=list)
    not_covered: list[str] = field(default_factory=list)
    reason: str | None = None  # why it could not be checked

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def verify(job: Job) -> Verification:
    from autopar.parallel.blueprint import why_untrainable

    job = with_images(job)  # The twin has no data.
    workload = workload_of(job)
    plan_of(workload)
    if reason := why_untrainable(workload, in_own_loop=True):
        return Verification(ok=False, reason=reason)
    from autopar.verify.comparison import compare_all
    from autopar.verify.twin.building import CannotShrinkError, twin_of

    # The twin is in fp32, so the overrides that the job's precision implies are spelt out.
    entries = entries_in_force(job, workload.conditions)
    stated = {"plan_overrides": [entry.to_dict() | {"when": None} for entry in entries]}
    precision = {"training.precision": "bf16"} if job.training.precision == "fp8" else {}
    with tempfile.TemporaryDirectory(prefix="autopar-twin-") as folder:
        try:
            twin = twin_of(with_values(job, stated | precision), Path(folder))
        except CannotShrinkError as error:
            return Verification(ok=False, reason=str(error))
        exact = _without_lossy(twin.job)
        errors, *lossy = compare_all([twin.job] if exact is twin.job else [exact, twin.job])
    by_error = sorted(errors, key=errors.__getitem__, reverse=True)
    mismatches = [name for name in by_error if errors[name] > TOLERANCE]
    mismatches = mismatches or [name for found in lossy for name in found if found[name] > LOSSY_TOLERANCE]
    mismatches.sort(key=lambda name: " " in name)  # a parameter says more about the cause than the loss does
    notes = [
        f"the lossy variants against themselves on one process, to {max(found.values()):.1e} "
        f"(limit {LOSSY_TOLERANCE:g}); the figures above are without them"
        for found in lossy
    ]
    return Verification(
        ok=not mismatches,
        max_error=min(errors[by_error[0]], 1e30),
        worst=(mismatches or by_error)[0],
        mismatches=mismatches,
        gradients=len(errors) - 2,
        covered=twin.covered + notes,
        not_covered=twin.not_covered,
    )


def _without_lossy(job: Job) -> Job:
    is_lossy = [bool((found := replacement_of(job, entry)) and found.lossy) for entry in job.plan_overrides]
    entries = [
        entry.to_dict() | ({"replace_module": None} if lossy else {})
        for entry, lossy in zip(job.plan_overrides, is_lossy, strict=True)
    ]
    return with_values(job, {"plan_overrides": entries}) if any(is_lossy) else job
