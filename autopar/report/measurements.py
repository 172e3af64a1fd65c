"""Profiles, calibrations, timed runs and dry runs, as the terminal shows them."""

from typing import TYPE_CHECKING

from autopar.hardware.calibration import Calibration
from autopar.hardware.profile import Profile
from autopar.report.terminal import say, show_table
from autopar.search.describing import describe_plan

if TYPE_CHECKING:
    from autopar.measuring.campaign import Campaign
    from autopar.measuring.dry_run import DryRun


def show_profile(profile: Profile) -> None:
    say(f"{profile.nodes} x {profile.devices_per_node} {profile.device}, {profile.software}\n")
    figures = (*profile.rates, *profile.overheads)
    show_table(("figure", ">value"), ((name, f"{value:.3g}") for name, value in figures if value is not None))
    errors = ", ".join(f"{name} {error:.0%}" for name, error in profile.fit_errors.items())
    say(f"\nMedian error of the formulas on the timings: {errors}")


def show_calibration(calibration: Calibration) -> None:
    runs = f"{calibration.runs} run{'s' * (calibration.runs != 1)}"
    say(f"Calibrated {calibration.engine} on {calibration.device} to {runs}.")
    for name, before, after in (
        ("step time", calibration.time_error_before, calibration.time_error_after),
        ("memory", calibration.memory_error_before, calibration.memory_error_after),
    ):
        if before is not None:
            held_out = (
                "one run cannot be cross-validated"
                if after is None
                else f"{after:.1%} after, cross-validated"
            )
            say(f"Median error of {name}: {before:.1%} before; {held_out}")
    for name, spread in (("step time", calibration.time_spread), ("memory", calibration.memory_spread)):
        if spread:
            say(f"A new plan's {name} is now expected within {spread:.0%}, as one standard deviation.")


def show_campaign(campaign: "Campaign") -> None:
    rows = [
        (
            describe_plan(plan.job),
            plan.measurement.status,
            _shown(plan.measurement.step_time_s),
            _shown(plan.estimate.step_time_s),
            _shown(plan.measurement.peak_memory_gib),
            _shown(plan.estimate.peak_memory_gib),
            _shown(plan.measurement.expert_skew),
        )
        for plan in campaign.plans
    ]
    if rows:
        show_table(("plan", "status", ">seconds", ">estimated", ">GiB", ">estimated", ">expert skew"), rows)
        say()
    verdict = (
        "The best plans have all run."
        if campaign.is_complete
        else "The budget ended before the best plans had all run."
    )
    say(f"Study {campaign.study}: {len(rows)} measured, {campaign.new_runs} of them now. {verdict}")
    if campaign.calibration:
        show_calibration(campaign.calibration)


def show_dry_run(found: "DryRun") -> None:
    say(
        f"\nDry run of rank {found.rank}: {found.peak_memory_gib:.4g} GiB of tensors at the peak; "
        f"estimated {found.estimated_memory_gib:.4g} GiB ({found.estimate_error:+.1%}).\n"
        "Both leave out the allocator's slack and any calibration, and take routing as balanced."
    )


def _shown(figure: float | None) -> str:
    return "-" if figure is None else f"{figure:.4g}"
