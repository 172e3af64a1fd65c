from typing import Annotated

import typer

from autopar.cli.options import AsJson, JobPath, Sets, Storage, print_json


def estimate(
    path: JobPath,
    runs_dry: Annotated[
        bool, typer.Option("--dry-run", help="Also run the fullest rank on fake tensors, for its memory.")
    ] = False,
    compares: Annotated[
        bool, typer.Option("--compare", help="Set the plan beside the winner of the job's own study.")
    ] = False,
    study: Annotated[
        str | None, typer.Option("--study", metavar="NAME", help="Set it beside this study's winner.")
    ] = None,
    storage: Storage = None,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Price the job's plan: its step time, its peak memory, its bottleneck and what would help."""
    import autopar
    from autopar.analysis.data_effects import data_effects
    from autopar.measuring.dry_run import dry_run
    from autopar.report.data_effects import show_data_effects
    from autopar.report.diagnosis import diagnose
    from autopar.report.measurements import show_dry_run
    from autopar.report.plans import show_estimate
    from autopar.report.why import show_diagnosis

    job = autopar.load_job(path, sets or ())
    found = autopar.estimate(job)
    dry = dry_run(job) if runs_dry else None
    diagnosis, comparison = diagnose(job, found), None
    if compares or study is not None or storage is not None:
        from autopar.report.comparison import compare, show_comparison

        comparison = compare(job, found, study, storage)
    if as_json:
        extras = {"dry_run": dry and dry.to_dict(), "comparison": comparison and comparison.to_dict()}
        extras["data"] = effects.to_dict() if (effects := data_effects(job, found)) else None
        print_json(diagnosis.to_dict() | {name: tree for name, tree in extras.items() if tree})
    else:
        show_estimate(job, found)
        show_data_effects(job, found)
        show_diagnosis(diagnosis)
        if comparison:
            show_comparison(comparison)
        if dry:
            show_dry_run(dry)
