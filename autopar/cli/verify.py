from functools import partial
from typing import Annotated

import typer

from autopar.cli.options import AsJson, JobPath, Sets, print_json


def verify(
    path: JobPath,
    device: Annotated[
        str | None,
        typer.Option(
            metavar="cuda|cpu",
            help="Run the twin there, and also in the job's precision and with its options. "
            "Under a launcher such as torchrun, use its ranks.",
        ),
    ] = None,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Check that the job's plan gives the gradients of one plain process, on a small twin."""
    import autopar
    from autopar.config.launcher import is_launched, launched_as
    from autopar.report.verification import describe_verification
    from autopar.verify.verification import verify as run

    load, prints = partial(autopar.load_job, path, sets or ()), True
    if device and is_launched():
        from autopar.verify.launched import verify_launched

        result, prints = verify_launched(load, device), launched_as()[0] == 0
    else:
        result = run(load(), device)
    if prints and as_json:
        print_json(result.to_dict())
    elif prints:
        print(describe_verification(result))
    if not result.ok:
        raise typer.Exit(1)
