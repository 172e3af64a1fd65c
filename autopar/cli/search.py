from typing import Annotated

import typer

from autopar.cli.options import AsJson, JobPath, Sets, Storage, StudyName, print_json


def search(
    path: JobPath,
    study: StudyName = None,
    storage: Storage = None,
    trials: Annotated[
        int | None, typer.Option(help="Stop at this many trials, earlier runs included.")
    ] = None,
    top: Annotated[int, typer.Option(help="How many plans to find.")] = 5,
    sampler: Annotated[str, typer.Option(help="bound, tpe or random.")] = "bound",
    exhaustive: Annotated[bool, typer.Option("--exhaustive", help="Try every layout that may fit.")] = False,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Find the fastest plans that fit. The same command resumes its study."""
    import autopar
    from autopar.analysis.data_effects import data_effects
    from autopar.report.data_effects import show_data_effects
    from autopar.report.plans import show_search
    from autopar.report.progress import search_progress
    from autopar.search.study.running import SearchInterrupted

    job = autopar.load_job(path, sets or ())
    is_interrupted = False
    try:
        with search_progress() as progress:
            result = autopar.search(
                job,
                study=study,
                storage=storage,
                trials=trials,
                top=top,
                sampler=sampler,
                exhaustive=exhaustive,
                progress=progress,
            )
    except SearchInterrupted as interrupted:
        result, is_interrupted = interrupted.result, True
    best = result.plans[0] if result.plans else None
    if as_json:
        effects = data_effects(best.job, best.estimate) if best else None
        print_json(result.to_dict() | ({"data": effects.to_dict()} if effects else {}))
    else:
        show_search(job, result, is_interrupted)
        if best:
            show_data_effects(best.job, best.estimate)
    if is_interrupted:
        raise typer.Exit(130)
