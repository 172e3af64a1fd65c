"""Models, estimates and ranked plans, as the terminal shows them."""

import math
from typing import TYPE_CHECKING, Any

from autopar.config.job import Job
from autopar.cost.estimate import Estimate
from autopar.hardware.catalog import hardware_of
from autopar.hardware.figures import GIB
from autopar.plan.resolving import plan_of
from autopar.plan.workload import workload_of
from autopar.report.terminal import say, show_table
from autopar.search.advice import safe_fixes
from autopar.search.describing import (
    describe_difference,
    describe_kind,
    describe_plan,
    plan_details,
    shared_options,
)

if TYPE_CHECKING:
    from autopar.search.result import SearchResult


def show_model(summary: dict[str, Any]) -> None:
    say(f"{summary['architecture']} ({summary['model_type']}): {summary['parameters']:,} parameters\n")
    show_table(
        ("layer kind", ">count", ">parameters each"),
        (
            (
                layer["kind"] + " (only on megatron)" * (not layer["built"]),
                layer["count"],
                f"{layer['parameters_each']:,}",
            )
            for layer in summary["layers"]
        ),
    )
    say()
    show_table(("role", ">parameters"), ((role, f"{size:,}") for role, size in summary["roles"].items()))
    notes = [f"{name} is tied to {other}" for name, other in summary["tied"]]
    notes += [f"No {axis}: {reason}" for axis, reason in summary["unsupported"].items()]
    if notes:
        say("\n" + "\n".join(notes))


def show_estimate(job: Job, estimate: Estimate) -> None:
    workload = workload_of(job)
    plan, verdict = plan_of(workload), "fits" if estimate.fits else "DOES NOT FIT"
    say(f"Cluster: {workload.hardware.describe()}")
    say(f"Plan: {describe_plan(job)}")
    rate = estimate.useful_tokens_per_s
    say(f"Step: {estimate.step_time_s:.4g} s, {rate:,.0f} tokens/s, MFU {estimate.mfu:.1%}")
    say(
        f"Memory: {estimate.peak_memory_gib:.4g} of {estimate.usable_memory_gib:.1f} usable GiB: {verdict} "
        f"(chance of fitting: {describe_chance(estimate.fit_probability)})"
    )
    if estimate.host_memory_gib:
        say(f"Host memory: {describe_host_memory(job, estimate)}")
    (fastest_s, slowest_s), (least_gib, most_gib) = estimate.step_time_range_s, estimate.peak_memory_range_gib
    say(
        f"Likely range, on {estimate.basis} hardware figures: "
        f"{fastest_s:.3g} to {slowest_s:.3g} s, {least_gib:.3g} to {most_gib:.3g} GiB"
    )
    _show_thin_evidence(estimate, "The time's range is wide")
    if estimate.expert_imbalance:
        most = estimate.max_expert_imbalance
        limit = f"fits up to {most:.3g}x" if most else "does not fit even in balance"
        limit = "fits under any routing" if most == plan.ep_size else limit
        say(f"Experts: the busiest rank is priced at {estimate.expert_imbalance:.3g}x the mean load; {limit}")
    say()
    _show_breakdown("time", ">seconds", estimate.time_breakdown_s)
    say()
    _show_breakdown("memory", ">GiB", estimate.memory_breakdown_gib)
    if not estimate.memory_breakdown_gib["activations"]:
        say("The peak comes as backward ends, when the activations have been freed.")


def describe_chance(chance: float) -> str:
    """Write a chance as a percentage. It is rounded down, and never claims certainty."""
    return f"{min(math.floor(100 * chance + 1e-6), 99)}%"


def _show_thin_evidence(estimate: Estimate, lead: str) -> None:
    if estimate.thin_evidence:
        say(f"{lead}: {'; '.join(estimate.thin_evidence)}.")


def describe_host_memory(job: Job, estimate: Estimate) -> str:
    held_gib = hardware_of(job.cluster).host_memory_bytes / GIB
    basis = "" if job.cluster.host_memory_gib else " (assumed; state cluster.host_memory_gib)"
    return f"{estimate.host_memory_gib:.4g} GiB on each node, of {held_gib:.4g}{basis}"


def _show_breakdown(title: str, unit: str, items: dict[str, float]) -> None:
    total = sum(items.values())
    rows = (
        (name.replace("_", " "), f"{value:.3g}", f"{value / total:.0%}")
        for name, value in items.items()
        if value
    )
    show_table((title, unit, ">share"), rows)


def show_search(job: Job, result: "SearchResult", is_interrupted: bool = False) -> None:
    baseline = result.baseline.estimate.useful_tokens_per_s if result.baseline else None
    say(f"Cluster: {hardware_of(job.cluster).describe()}\n")
    if result.plans:
        _show_ranking(result, baseline)
        _show_risk(job, result)
    for axis, reason in result.unsupported.items():
        say(f"This model cannot use {axis}: {reason}")
    for rank, ranked in enumerate(result.plans, 1):
        if idle := job.cluster.nodes - ranked.job.cluster.nodes:
            say(f"Plan {rank} leaves {idle} of the {job.cluster.nodes} nodes idle.")
        if ranked.estimate.host_memory_gib:
            say(f"Plan {rank} offloads {describe_host_memory(ranked.job, ranked.estimate)}.")
    if result.plans and not baseline:
        say("Plain FSDP is not as likely to fit, or cannot divide this batch.")
    if result.opt_in_gains:
        say("These options may change the numbers or need more software. Allowing them gains at least:")
    for found in result.opt_in_gains:
        say(f"  {found.speedup - 1:>+6.1%}  {' '.join(f'--set {key}=auto' for key in found.values)}")
    trials = "1 trial" if result.trials == 1 else f"{result.trials:,} trials"
    say(f"Study {result.study}: {trials}. {_verdict(result, is_interrupted)}")


def _show_ranking(result: "SearchResult", baseline: float | None) -> None:
    """Show the table of plans, and how each differs from the first. `baseline` is plain FSDP's tokens/s."""
    rows = []
    plans = [plan_of(workload_of(ranked.job)) for ranked in result.plans]
    shared = shared_options(plans)
    for rank, (ranked, plan) in enumerate(zip(result.plans, plans, strict=True), 1):
        estimate = ranked.estimate
        degrees = (
            plan.dp_size,
            plan.tp_size,
            plan.cp_size,
            plan.ep_size,
            plan.pp_size,
            plan.micro_batch_size,
        )
        figures = (
            f"{estimate.useful_tokens_per_s:,.0f}",
            f"{estimate.mfu:.1%}",
            f"{estimate.peak_memory_gib:.1f}",
        )
        gain = f"{estimate.useful_tokens_per_s / baseline:.2f}x" if baseline else "-"
        rows.append(
            (
                rank,
                *degrees,
                plan_details(plan, ranked.job, shared),
                plan.describe_recompute(),
                *figures,
                describe_chance(estimate.fit_probability),
                gain,
            )
        )
    headers = (">#", ">dp", ">tp", ">cp", ">ep", ">pp", ">mbs", "options", "recompute")
    show_table((*headers, ">tokens/s", ">MFU", ">GiB", ">fits", ">vs FSDP"), rows)
    if shared:
        say(f"\nEvery plan also has {', '.join(shared.values())}.")
    first, *others = plans
    say(f"\nPlan 1 is {describe_kind(first)}.")
    for rank, plan in enumerate(others, 2):
        say(f"Plan {rank} {describe_difference(plan, first)}.")


def _show_risk(job: Job, result: "SearchResult") -> None:
    best = result.plans[0].estimate
    if best.fit_probability < job.search.min_fit_probability - 1e-9:
        say(
            f"No plan has the {job.search.min_fit_probability:.0%} chance of fitting that "
            "search.min_fit_probability asks for, so these are the likeliest."
        )
        if best.host_memory_gib * GIB > hardware_of(job.cluster).sure_host_bytes:
            say("  - If the host has room for the offload, state cluster.host_memory_gib and search again")
        for fix in safe_fixes(job):
            say(f"  - To be that safe, {fix}")
    if result.riskier:
        risky, plan = result.riskier.estimate, describe_plan(result.riskier.job)
        say(
            f"A riskier plan is {best.step_time_s / risky.step_time_s - 1:.1%} faster, and its chance "
            f"of fitting is {describe_chance(risky.fit_probability)}: {plan}. "
            "To rank such plans, --set search.min_fit_probability=0."
        )
    fastest_s, slowest_s = best.step_time_range_s
    _show_thin_evidence(best, f"Plan 1's step may take {fastest_s:.3g} to {slowest_s:.3g} s")


def _verdict(result: "SearchResult", is_interrupted: bool) -> str:
    if result.optimal:
        return "No untried plan can enter this list."
    if result.gap is None:
        return "No plan has fitted yet." if is_interrupted else "No plan has fitted yet; raise --trials."
    if result.gap == 0:
        return "No untried layout can beat the first plan, but the list is not proven."
    return f"Not proven: an untried plan may take up to {result.gap:.1%} less time than the best."
