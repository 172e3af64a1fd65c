import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from autopar.cli.options import AsJson, Sets, print_json
from autopar.errors import InputError


def init(
    path: Annotated[Path, typer.Argument(metavar="[JOB]", help="The file to write.")] = Path("job.yaml"),
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Write a first job, with comments."""
    from autopar.config.files import write_atomically
    from autopar.config.loading import job_text
    from autopar.config.starter import SCHEMA_PATH, commented, starter_job

    if os.path.lexists(path):
        raise InputError(f"{path} exists already; name a new file, as in `autopar init other.yaml`")
    job = starter_job(sets or ())
    write_atomically(path, commented(job, job_text(job, path)))
    if as_json:
        print_json({"path": str(path), "schema": str(SCHEMA_PATH)})
    else:
        print(f"Wrote {path}. Edit it, then run: autopar search {shlex.quote(str(path))}")
