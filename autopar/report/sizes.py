"""A sizing, as the terminal shows it."""

from collections.abc import Callable

from autopar.analysis.goodput import STORAGE_GB_PER_S_PER_DEVICE, Reliability
from autopar.analysis.sizing import NO_FIT, UNSAFE, Size, Sizing
from autopar.report.terminal import say, show_table
from autopar.search.describing import describe_plan

_Columns = dict[str, Callable[[Size], str]]
_VARIANT: _Columns = {
    ">batch": lambda size: f"{size.global_batch_size:,}",
    ">length": lambda size: f"{size.seq_len:,}",
    "precision": lambda size: size.precision,
}


def show_sizing(sizing: Sizing) -> None:
    varied = {name: cell for name, cell in _VARIANT.items() if len(set(map(cell, sizing.sizes))) > 1}
    columns = varied | _figure_columns(sizing) | {"best plan": _plan}
    for device, fewest in sizing.fewest_nodes.items():
        say(f"Fewest nodes of {device} that fit: {fewest or 'none was found'}\n")
        sizes = [size for size in sizing.sizes if size.device == device]
        show_table(columns, ([cell(size) for cell in columns.values()] for size in sizes))
        # A variant that is refused as a whole has one row, and the reason is more use than "no legal plan".
        for size in sizes:
            if (
                size.reason not in (None, NO_FIT, UNSAFE)
                and sum(_variant(each) == _variant(size) for each in sizes) == 1
            ):
                say(f"With {_variant(size)}: {size.reason}")
        say()
    _show_answer(sizing)
    if sizing.reliability:
        say(f"Estimates for {sizing.tokens:,.0f} tokens, {_assumptions(sizing.reliability)}")
    else:
        say(f"Estimates for {sizing.tokens:,.0f} tokens, without start-up, checkpoints or restarts.")
    say("Scaling is tokens/s for each device, against the first row that fits.")
    if varied:
        say("Another batch, length or precision also changes what the model learns; only cost is weighed.")
    if sizing.fixed_keys:
        say(f"Kept as the job states them: {', '.join(sizing.fixed_keys)}.")


def _figure_columns(sizing: Sizing) -> _Columns:
    columns: _Columns = {
        ">nodes": lambda size: f"{size.nodes:,}",
        ">devices": lambda size: f"{size.devices:,}",
        ">tokens/s": lambda size: f"{size.plan.estimate.useful_tokens_per_s:,.0f}" if size.plan else "-",
        ">scaling": lambda size: f"{size.scaling_efficiency:.0%}" if size.plan else "-",
    }
    if sizing.reliability:
        columns |= {
            ">goodput": lambda size: f"{size.checkpointing.goodput:.1%}" if size.checkpointing else "-",
            ">save every": lambda size: (
                f"{size.checkpointing.interval_steps:,}" if size.checkpointing else "-"
            ),
        }
    columns[">days"] = lambda size: _figure(size.days) + " (late)" * (size.meets_deadline is False)
    columns[">device-hours"] = lambda size: _figure(size.device_hours)
    if any(size.cost is not None for size in sizing.sizes):
        columns[">cost"] = lambda size: _figure(size.cost)
    return columns


def _plan(size: Size) -> str:
    if size.plan:
        return describe_plan(size.plan.job)
    return str(size.reason) if size.reason in (NO_FIT, UNSAFE) else "no legal plan uses them all"


def _show_answer(sizing: Sizing) -> None:
    best, deadline = sizing.cheapest, sizing.deadline_days
    if best is None:
        soonest = min((size for size in sizing.sizes if size.plan), key=lambda s: s.days or 0, default=None)
        if deadline:
            nearest = f" The soonest is {_option(soonest)}." if soonest else ""
            say(f"No row ends within {_figure(deadline)} days.{nearest}\n")
        return
    assert best.plan and best.days
    say(f"Cheapest{f' within {_figure(deadline)} days' if deadline else ''}: {_option(best)}.")
    estimate = best.plan.estimate
    least, most = (best.days * time_s / estimate.step_time_s for time_s in estimate.step_time_range_s)
    risk = ", so it may miss the deadline" if deadline and most > deadline else ""
    say(f"Its likely range is {_figure(least)} to {_figure(most)} days{risk}.")
    if saving := best.checkpointing:
        say(
            f"Set training.checkpoint_every to {saving.interval_steps}, which is every "
            f"{_figure(saving.interval_s / 60)} minutes. "
            f"A checkpoint of {_figure(saving.checkpoint_gib)} GiB takes {_figure(saving.write_s)} s, "
            f"and the run fails every {_figure(saving.cluster_mtbf_hours)} hours."
        )
    say()


def _variant(size: Size) -> str:
    return f"batch {size.global_batch_size:,}, length {size.seq_len:,}, {size.precision}"


def _option(size: Size) -> str:
    cost = "" if size.cost is None else f", cost {_figure(size.cost)}"
    return (
        f"{size.nodes:,} node{'s' * (size.nodes > 1)} of {size.device} at {_variant(size)} "
        f"({_figure(size.days)} days, {_figure(size.device_hours)} device-hours{cost})"
    )


def _assumptions(reliability: Reliability) -> str:
    rate = reliability.storage_gb_per_s
    assumed = f"{STORAGE_GB_PER_S_PER_DEVICE:.2f} GB/s for each device (assumed; state --storage-rate)"
    return (
        f"with a failure every {_figure(reliability.mtbf_hours)} device-hours, "
        f"{reliability.restart_minutes:.3g} minutes to restart, and storage of "
        f"{f'{rate:g} GB/s' if rate else assumed}.\n"
        "Goodput is the share of the time that goes to steps which are kept, saving every so many steps."
    )


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
