import sys
from pathlib import Path
from typing import Annotated

import typer

from autopar.cli.options import AsJson, Force, JobPath, Sets, print_json
from autopar.errors import InputError


def export(
    path: JobPath,
    target: Annotated[
        str,
        typer.Option(
            "--to",
            metavar="TRAINER",
            help="torchtitan, megatron, hyper-parallel, accelerate, deepspeed, trl or axolotl.",
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="By default, stdout.")
    ] = None,
    force: Force = False,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Write the job's plan for another trainer, or say what that trainer cannot express."""
    import autopar
    from autopar.config.outputs import Output
    from autopar.interop.exporting import export_job

    if output and output.resolve() == path.resolve():
        raise InputError(f"-o {output} is the job itself; name another file")
    exported = export_job(autopar.load_job(path, sets or ()), target)
    for note in exported.notes:
        print(f"warning: {note}", file=sys.stderr)
    if output:
        Output(output, "export", force).write(exported.text)
        print(f"Wrote {output}, for {exported.version}", file=sys.stderr)
    if as_json:
        print_json({"target": exported.version, "text": exported.text, "warnings": exported.notes})
    elif not output:
        print(exported.text, end="")
