import sys
from pathlib import Path
from typing import Annotated

import typer

from autopar.cli.options import AsJson, Force, Sets, print_json
from autopar.errors import InputError


def import_(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="Another trainer's config or launch script.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="JOB", help="By default, stdout.")
    ] = None,
    function: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which config of a torchtitan Python file.")
    ] = None,
    force: Force = False,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Make a job of an axolotl, HyperParallel, MindFormers, Megatron or torchtitan config, which is not run.

    Where the file states no cluster, give it with --set cluster.device=NAME --set cluster.nodes=N.
    """
    from autopar.config.files import dump_yaml
    from autopar.config.job import JOB_FORMAT_VERSION
    from autopar.config.loading import job_text
    from autopar.config.outputs import Output
    from autopar.interop.importing import import_job

    if output and output.resolve() == path.resolve():
        raise InputError(f"-o {output} is the file being read; name another file")
    imported = import_job(path, sets or (), function)
    for note in imported.notes:
        print(f"warning: {note}", file=sys.stderr)
    if imported.ignored:
        print(f"Not carried over: {', '.join(imported.ignored)}", file=sys.stderr)
    tree = {"version": JOB_FORMAT_VERSION} | imported.job.to_dict()
    if output:
        Output(output, "imported job", force).write(job_text(imported.job, output))
        print(f"Wrote {output}, from a {imported.format} config", file=sys.stderr)
    if as_json:
        print_json(
            {"format": imported.format, "job": tree, "warnings": imported.notes, "ignored": imported.ignored}
        )
    elif not output:
        print(dump_yaml(tree), end="")
