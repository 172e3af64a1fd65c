import shlex
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autopar.cli.options import AsJson, Force, Sets, print_json
from autopar.errors import AutoparWarning

if TYPE_CHECKING:
    from autopar.config.job import Job


def init(
    path: Annotated[Path, typer.Argument(metavar="[JOB]", help="The file to write.")] = Path("job.yaml"),
    force: Force = False,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Write a first job, with comments, for this machine's cards if it has any."""
    from autopar.config.loading import job_text
    from autopar.config.outputs import Output
    from autopar.config.starter import SCHEMA_PATH, commented

    job = _first_job(sets or [])
    Output(path, "first job", force).write(commented(job, job_text(job, path)))
    if as_json:
        print_json({"path": str(path), "schema": str(SCHEMA_PATH)})
    else:
        print(f"Wrote {path}. Edit it, then run: autopar search {shlex.quote(str(path))}")


def _first_job(sets: list[str]) -> "Job":
    from autopar.config.starter import starter_job, starter_job_for

    if any(text.lstrip().startswith(("cluster.device=", "cluster.device ", "cluster=")) for text in sets):
        return starter_job(sets)
    from autopar.hardware.catalog import catalog_name
    from autopar.measuring.machine import host_memory_gib, visible_cards

    cards = visible_cards()
    name = cards and catalog_name(cards.title)
    if not (cards and name):
        if cards:
            message = f"this machine's {cards.title} is not in the catalog; state its figures under cluster"
            warnings.warn(message, AutoparWarning, stacklevel=2)
        return starter_job(sets)
    cluster = {"device": name, "nodes": 1, "devices_per_node": cards.count}
    cluster["host_memory_gib"] = host_memory_gib()
    return starter_job_for(cluster, sets)
