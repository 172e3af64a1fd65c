"""Checking that a plan trains the same model, on a twin that is small enough to run here."""

import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from autopar.config.job import Job
from autopar.plan.plan import plan_of
from autopar.plan.workload import workload_of

TOLERANCE = 1e-4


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
    from autopar.parallel.blueprint import training_refusal

    workload = workload_of(job)
    plan_of(workload)
    if reason := training_refusal(workload):
        return Verification(ok=False, reason=reason)
    from autopar.training.comparison import compare
    from autopar.training.twin import CannotShrinkError, twin_of

    with tempfile.TemporaryDirectory(prefix="autopar-twin-") as folder:
        try:
            twin = twin_of(job, Path(folder))
        except CannotShrinkError as error:
            return Verification(ok=False, reason=str(error))
        errors = compare(twin.job)
    by_error = sorted(errors, key=errors.__getitem__, reverse=True)
    # A parameter says more about the cause than the loss or the norm does.
    mismatches = sorted((name for name in by_error if errors[name] > TOLERANCE), key=lambda name: " " in name)
    return Verification(
        ok=not mismatches,
        max_error=min(errors[by_error[0]], 1e30),
        worst=(mismatches or by_error)[0],
        mismatches=mismatches,
        gradients=len(errors) - 2,
        covered=twin.covered,
        not_covered=twin.not_covered,
    )
