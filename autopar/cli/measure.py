import sys
from pathlib import Path
from typing import Annotated

import typer

from autopar.cli.options import AsJson, Force, JobPath, Sets, Storage, StudyName, print_json
from autopar.errors import AutoparError, NoPlanFitsError


def measure(
    path: JobPath,
    top: Annotated[int, typer.Option(min=1, metavar="K", help="Go on until the best K have run.")] = 3,
    steps: Annotated[int, typer.Option(min=1, help="Timed steps of each run, after its warm-up.")] = 5,
    runs: Annotated[
        int | None, typer.Option(min=1, help="Stop at this many runs, earlier ones included. By default 2K.")
    ] = None,
    minutes: Annotated[float | None, typer.Option(min=0, help="Start no run after this time.")] = None,
    retry: Annotated[bool, typer.Option("--retry", help="Run the plans that failed once more.")] = False,
    launcher: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="For several nodes: a torchrun command, up to its program."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="The calibration. By default JOB.measured.yaml."),
    ] = None,
    study: StudyName = None,
    storage: Storage = None,
    force: Force = False,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Time the study's best plans, recalibrating after each. The same command resumes."""
    import autopar
    from autopar.cli.outputs import how_to_name
    from autopar.config.outputs import Output
    from autopar.measuring.campaign import Budget
    from autopar.measuring.campaign import measure as run
    from autopar.measuring.launching import runner_for
    from autopar.report.measurements import show_campaign

    job = autopar.load_job(path, sets or ())
    output = output or path.with_suffix(".measured.yaml")
    Output(output, "calibration", force).check()
    result = run(
        job,
        runner_for(job, steps, launcher),
        Budget(top, runs or 2 * top, minutes, retry),
        output,
        study=study,
        storage=storage,
        tell=lambda text: print(text, file=sys.stderr, flush=True),
    )
    if as_json:
        print_json(result.to_dict())
    else:
        show_campaign(result)
        if result.calibration and isinstance(job.cluster.calibration, str):
            print(how_to_name(output, "calibration", path))
        elif result.calibration:
            print(f"Wrote {output}, for other jobs. This job's search and apply use its runs by themselves.")
    statuses = {plan.measurement.status for plan in result.plans}
    if statuses == {"oom"}:
        least = min(plan.estimate.peak_memory_gib for plan in result.plans)
        raise NoPlanFitsError(
            f"every plan that was run ran out of memory; the smallest is estimated at {least:.3g} GiB. "
            "Raise --runs to try smaller ones, add nodes, or shorten training.seq_len"
        )
    if statuses and "ok" not in statuses:
        raise AutoparError("no plan ran to its end; put the cause right and add --retry, or raise --runs")
