from pathlib import Path
from typing import Annotated

import typer

from autopar.cli.options import JobPath, Sets, Storage, StudyName


def report(
    path: JobPath,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="Where to write the page.")
    ] = Path("report.html"),
    study: StudyName = None,
    storage: Storage = None,
    sets: Sets = None,
) -> None:
    """Write the study's winner, its trials and its pictures as one HTML file."""
    import autopar
    from autopar.config.files import write_atomically
    from autopar.report.findings import findings_of
    from autopar.report.page import check_replaceable, render
    from autopar.report.progress import status_line

    job = autopar.load_job(path, sets or ())
    check_replaceable(output)
    with status_line("Reading the study"):
        page = render(findings_of(job, study, storage))
    write_atomically(output, page)
    print(f"Wrote {output}")
