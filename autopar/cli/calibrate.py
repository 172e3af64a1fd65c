import warnings
from pathlib import Path
from typing import Annotated

import typer

from autopar.cli.options import AsJson, Force, JobPath, Sets, print_json
from autopar.errors import AutoparWarning


def calibrate(
    path: JobPath,
    runs: Annotated[
        list[Path],
        typer.Option(
            metavar="FILE",
            help="A CSV of runs, or the job's log from autopar, Megatron or torchtitan. May be repeated.",
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="By default, JOB.calibration.yaml."),
    ] = None,
    ignored: Annotated[
        list[str] | None,
        typer.Option("--ignore-column", metavar="NAME", help="A column to leave out. May be repeated."),
    ] = None,
    force: Force = False,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Fit the cost model to measured runs, and write a calibration that jobs can name."""
    import autopar
    from autopar.cli.outputs import how_to_name
    from autopar.config.outputs import Output
    from autopar.cost.calibration.runs import read_runs, setup_of
    from autopar.report.measurements import show_calibration

    job = autopar.load_job(path, sets or ())
    output = output or path.with_suffix(".calibration.yaml")
    Output(output, "calibration", force).check()
    found = [run for file in runs for run in read_runs(job, file, ignored or ())]
    calibration = autopar.calibrate(found)
    if setup_of(found[0].job) != setup_of(job):
        message = f"the runs are of {setup_of(found[0].job)}, and the job is for {setup_of(job)}"
        warnings.warn(message, AutoparWarning, stacklevel=1)
    calibration.save(output)
    if as_json:
        print_json({"path": str(output)} | calibration.to_dict())
    else:
        show_calibration(calibration)
        print(how_to_name(output, "calibration", path))
