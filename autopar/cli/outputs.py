"""Where a profile or a calibration is written, and how a job then names it."""

import os
from pathlib import Path

from autopar.config.files import read_yaml
from autopar.errors import InputError


def check_output(output: Path, kind: str, own_key: str) -> None:
    """Before the work: only an earlier file of the same kind, known by `own_key`, is replaced."""
    if not output.exists():
        folder = next(folder for folder in output.absolute().parents if folder.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise InputError(f"cannot write {output} in {folder}; name another file with -o")
        return
    try:
        tree = read_yaml(output, kind) if output.stat().st_size else {own_key: None}
    except InputError:
        tree = None
    if not (isinstance(tree, dict) and own_key in tree):
        raise InputError(f"{output} exists and is not a {kind}; name another file with -o")


def how_to_name(output: Path, kind: str, job_path: Path | None) -> str:
    path = os.path.relpath(output, job_path.absolute().parent) if job_path else output.absolute()
    return f"Wrote {output}. To use it, add to {job_path or 'a job'}, under cluster:\n  {kind}: {path}"
