"""Stored studies, as the terminal shows them."""

import shlex
from typing import Any

from autopar.report.terminal import say, show_table


def show_studies(summaries: list[dict[str, Any]]) -> None:
    rows = (
        (
            *(each[key] for key in ("study", "model")),
            "{cluster[nodes]} x {cluster[devices_per_node]} {cluster[device]}".format(cluster=_cluster(each)),
            *(each[key] for key in ("trials", "measured")),
            f"{each['best_step_time_s']:.4g}" if each["best_step_time_s"] else "-",
            (each["updated"] or "-")[:16].replace("T", " "),
        )
        for each in summaries
    )
    show_table(("study", "model", "cluster", ">trials", ">measured", ">best step, s", "updated"), rows)


def _cluster(summary: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix("cluster."): value for key, value in summary["problem"].items()}


def show_study(details: dict[str, Any]) -> None:
    say(f"Study {details['study']}, in {details['storage']}")
    say(
        "Trials: {trials:,} finished, {running} running, {interrupted} interrupted; "
        "{measured} measured runs\n".format_map(details)
    )
    show_table(("problem", "value"), (details["problem"] | {"model": details["model"]}).items())
    if details["best_trials"]:
        keys = ("nodes", "dp_size", "tp_size", "cp_size", "ep_size", "pp_size", "micro_batch_size")
        keys_shown = (">nodes", ">dp", ">tp", ">cp", ">ep", ">pp", ">mbs", ">zero", ">shard", ">step, s")
        rows = (
            (*(trial[key] for key in (*keys, "zero_stage", "dp_shard_size")), f"{trial['step_time_s']:.4g}")
            for trial in details["best_trials"]
        )
        say("\nThe best trials, as last priced:")
        show_table(keys_shown, rows)
    say(f"\nTo browse it: optuna-dashboard {shlex.quote(details['storage'])}")
