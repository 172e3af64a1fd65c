"""A job's own layout beside the winner of its study, part by part."""

import warnings
from dataclasses import asdict, dataclass
from typing import Any

from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.cost.estimate import Estimate, price
from autopar.errors import AutoparWarning, NoPlanFitsError
from autopar.plan.resolving import plan_of
from autopar.plan.workload import workload_of
from autopar.report.diagnosis import difference, spelled, with_same_parts
from autopar.report.terminal import say, show_table
from autopar.search.describing import describe_plan
from autopar.search.measurement import Measurement
from autopar.search.result import RankedPlan, without_plan
from autopar.search.study.measurements import plan_key
from autopar.search.study.stored import StoredStudy, stored_plan


@dataclass(frozen=True)
class Comparison:
    study: str
    own: RankedPlan
    winner: RankedPlan
    own_run: Measurement | None
    winner_run: Measurement | None

    @property
    def sentence(self) -> str:
        if plan_key(self.own.job) == plan_key(self.winner.job):
            return "Your plan is the winner."
        return difference(self.winner.estimate, self.own.estimate, "your plan")

    def to_dict(self) -> dict[str, Any]:
        own, winner = self.own.estimate, self.winner.estimate
        parts = {}
        for name in ("time_breakdown_s", "memory_breakdown_gib"):
            yours, theirs = with_same_parts(getattr(own, name), getattr(winner, name))
            parts[name] = {part: {"own": value, "winner": theirs[part]} for part, value in yours.items()}
        runs = {"own": self.own_run, "winner": self.winner_run}
        return {
            "study": self.study,
            "winner": self.winner.to_dict(),
            "speedup": own.step_time_s / winner.step_time_s,
            "sentence": self.sentence,
            **parts,
            "measured": {name: run and asdict(run) for name, run in runs.items()},
        }


def compare(job: Job, estimate: Estimate, study: str | None, storage: str | None) -> Comparison | None:
    """Compare the job's plan with its study's winner, after a full search with every option left free."""
    free = without_plan(job)
    try:
        winner = stored_plan(free, study, storage, 1)
    except NoPlanFitsError as error:
        warnings.warn(f"there is no winner to compare with: {error}", AutoparWarning, stacklevel=2)
        return None
    stored = StoredStudy(free, study, storage)
    runs = stored.measurements.by_key()
    if (calibration := winner.job.cluster.calibration) != job.cluster.calibration:
        # The study's runs have moved the winner's price, so they must move this one too.
        job = with_values(job, {"cluster.calibration": calibration})
        estimate = price(workload := workload_of(job), plan_of(workload))
    own = RankedPlan(job=job, estimate=estimate)
    return Comparison(stored.name, own, winner, runs.get(plan_key(job)), runs.get(plan_key(winner.job)))


def show_comparison(found: Comparison) -> None:
    own, winner = found.own.estimate, found.winner.estimate
    say(f"\nWinner of the study {found.study}: {describe_plan(found.winner.job)}")
    if idle := found.own.job.cluster.nodes - found.winner.job.cluster.nodes:
        say(f"It leaves {idle} of the {found.own.job.cluster.nodes} nodes idle.")
    say(found.sentence)
    for title, (yours, theirs) in (
        ("estimated seconds", with_same_parts(own.time_breakdown_s, winner.time_breakdown_s)),
        ("estimated GiB", with_same_parts(own.memory_breakdown_gib, winner.memory_breakdown_gib)),
    ):
        pairs = [
            (spelled(part), value, theirs[part]) for part, value in yours.items() if value or theirs[part]
        ]
        pairs.append(("total", sum(yours.values()), sum(theirs.values())))
        say()
        show_table(
            (title, ">yours", ">winner", ">difference"),
            ((part, f"{mine:.4g}", f"{best:.4g}", f"{best - mine:+.3g}") for part, mine, best in pairs),
        )
    say()
    for name, run in (("Your plan", found.own_run), ("The winner", found.winner_run)):
        say(f"{name} was measured: {run.describe()}" if run else f"{name} has not been measured.")
