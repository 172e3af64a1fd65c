"""Reading measured runs from a file, whichever of the known formats it has."""

import json
import re
import warnings
from collections.abc import Collection
from pathlib import Path

from autopar.config.files import read_bytes
from autopar.config.job import Job
from autopar.cost.calibration.fitting import Run
from autopar.cost.calibration.log_formats import OUT_OF_MEMORY, format_of
from autopar.cost.calibration.metrics_log import metrics_run
from autopar.cost.calibration.run_tables import header_of, table_runs
from autopar.cost.calibration.trainer_logs import logged_run
from autopar.errors import AutoparWarning, InputError
from autopar.hardware.catalog import catalog_name

MAX_BYTES = 1 << 27
MOST_RUNS = 200  # two dozen factors gain nothing from more, and a fit's time grows with their square


def read_runs(job: Job, path: Path, ignored: Collection[str] = ()) -> list[Run]:
    """Each row of a table changes `job`; a log, or the folder that holds one, is of `job` as it stands."""
    path = path / "metrics.jsonl" if path.is_dir() else path
    text = _text(path)
    if log_format := format_of(text):
        return [logged_run(job, text, path, log_format)]
    if "\0" in text:
        raise InputError(f"{path} is not text; save it as CSV, in UTF-8")
    if text.lstrip().startswith("{"):
        return [metrics_run(job, text, path)]
    if OUT_OF_MEMORY.search(text) and not header_of(text):  # Such as the stderr of any trainer.
        return [logged_run(job, text, path, None)]
    runs = _of_one_setup(job, list(table_runs(job, text, path, ignored)), path)
    if not runs:
        raise InputError(f"{path} has no run with a measurement or with status oom; add a row")
    if len(runs) > MOST_RUNS:
        _warn(f"{path} has {len(runs):,} runs; {MOST_RUNS} are used, spread evenly over it")
        return [runs[index * len(runs) // MOST_RUNS] for index in range(MOST_RUNS)]
    return runs


def _text(path: Path) -> str:
    raw = read_bytes(path, "runs", MAX_BYTES)
    # Keys and figures are ASCII, so a character that cannot be decoded can only be in a title or a note.
    text = raw.decode(json.detect_encoding(raw), "replace")
    return re.sub(r"\r\n?", "\n", text)


def setup_of(job: Job) -> str:
    return f"{job.engine} on {catalog_name(job.cluster.device) or job.cluster.device}"


def _of_one_setup(job: Job, runs: list[Run], path: Path) -> list[Run]:
    """A calibration is of one engine on one device. Where a table has several, the job chooses."""
    setups = sorted({setup_of(run.job) for run in runs})
    if len(setups) < 2:
        return runs
    if setup_of(job) not in setups:
        raise InputError(
            f"{path} has runs of {' and '.join(setups)}, and the job is for {setup_of(job)}; "
            "choose one with --set engine=... and --set cluster.device=..."
        )
    kept = [run for run in runs if setup_of(run.job) == setup_of(job)]
    _warn(f"{path}: {len(runs) - len(kept)} runs are not of {setup_of(job)}, and are left out")
    return kept


def _warn(message: str) -> None:
    warnings.warn(message, AutoparWarning, stacklevel=3)
