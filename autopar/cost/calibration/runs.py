"""Measured runs, from a table whose columns are job keys and measurements or from a run's metrics.jsonl."""

import csv
import io
import json
import math
import re
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from statistics import mean, median
from typing import Any

from autopar.config.files import parse_yaml, read_bytes
from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.cost.calibration.fitting import Run
from autopar.cost.calibration.run_columns import (
    DEVICES,
    MEASUREMENTS,
    MODEL_KEY,
    check_unread_cells,
    column_name,
    is_job_key,
    is_read,
)
from autopar.errors import AutoparWarning, InputError
from autopar.hardware.catalog import catalog_name
from autopar.plan.resolving import plan_of
from autopar.plan.workload import workload_of

MAX_BYTES = 1 << 27
MOST_RUNS = 200  # two dozen factors gain nothing from more, and a fit's time grows with their square
_UNITS: dict[str, tuple[tuple[str, float], ...]] = {
    "step_time_s": (("ms", 1e-3), ("s", 1)),
    "tokens_per_s": (),
    "peak_memory_gib": (("gib", 1), ("mib", 2**-10)),
}
_BLANKS = ("", "-", "na", "n/a", "#n/a", "nan", "null")
_RAN, _OUT_OF_MEMORY, _FAILED = ("ok", ""), ("oom", "out_of_memory"), ("crash", "hang", "failed", "error")
_NEARLY_LONGEST = 0.98
_WARM_UP_STEPS = 2  # of a log that does not mark them


def read_runs(job: Job, path: Path, ignored: Collection[str] = ()) -> list[Run]:
    """Each row of a table changes `job`; a log, or the folder that holds one, is of `job` as it stands."""
    path = path / "metrics.jsonl" if path.is_dir() else path
    text = _text(path)
    if text.lstrip().startswith("{"):
        return [_logged_run(job, text, path)]
    runs = _of_one_setup(job, list(_table_runs(job, text, path, ignored)), path)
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
    if "\0" in text:
        raise InputError(f"{path} is not text; save it as CSV, in UTF-8")
    return re.sub(r"\r\n?", "\n", text)


def _logged_run(job: Job, text: str, path: Path) -> Run:
    rows, lines = [], text.split("\n")
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line) if line.strip() else {}
        except (ValueError, RecursionError):
            row = {} if number == len(lines) else None  # a kill may have cut the last one short
        if not isinstance(row, dict):
            raise InputError(f"{path}, line {number} is not a JSON object; correct or delete it")
        for key in (*MEASUREMENTS, "data_time_s", "tokens", "longest_row"):
            if row.get(key) is not None and not _is_figure(row[key]):
                raise InputError(f"{path}, line {number}: {key} is {row[key]!r}; expected a number from 0")
        if row.get("step_time_s"):
            rows.append(row)
    steady = [row for index, row in enumerate(rows) if not row.get("slowed", index < _WARM_UP_STEPS)]
    if not steady:
        raise InputError(
            f"{path} has no step_time_s after the warm-up; train for {_WARM_UP_STEPS + 1} steps or more"
        )
    last, tokens = steady[-1], job.training.global_batch_size * job.training.seq_len
    if last.get("tokens_per_s") and last.get("data_time_s") is not None:
        logged = round(last["tokens_per_s"] * (last["step_time_s"] + last["data_time_s"]))
        if not math.isclose(logged, tokens, rel_tol=0.01):
            raise InputError(
                f"{path} is of steps of {logged:,} tokens, and the job's have {tokens:,}; "
                "give the job that was trained"
            )
    peak_gib = max(row.get("peak_memory_gib") or 0 for row in rows) or None
    longest = max(row.get("longest_row") or 0 for row in rows)
    if not longest:  # Such a log is from before micro-batches were padded to their longest row.
        job = with_values(job, {"data": {"packing": job.data.packing}})
    lengths = workload_of(job).lengths
    if lengths is None and any(row.get("tokens") not in (None, tokens) for row in steady):
        raise InputError(
            f"{path} is of rows that are shorter than training.seq_len, and the job's data cannot be read "
            "here; calibrate where it can, or use `autopar measure`"
        )
    # A price is of the mean step, which long rows skew, and of the memory that the longest row takes.
    has_met_longest = lengths is None or longest >= _NEARLY_LONGEST * lengths.longest
    return Run(
        job=job,
        step_time_s=(mean if lengths else median)(row["step_time_s"] for row in steady),
        peak_memory_gib=peak_gib if has_met_longest else None,
    )


def _is_figure(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e30


def _table_runs(job: Job, text: str, path: Path, ignored: Collection[str]) -> Iterator[Run]:
    skipped, delimiter, names = _header(text, path)
    left_out = {column_name(title) for title in ignored}
    names = ["" if name in left_out else name for name in names]
    if repeated := [name for name in names if is_read(name) and names.count(name) > 1]:
        raise InputError(f"{path}, line {skipped}: the column {repeated[0]} is repeated; keep one")
    body = "".join(text.split("\n", skipped)[skipped:])
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if not any(cells) or cells[0].startswith("#"):
                continue
            if any(cells[len(names) :]):
                raise InputError(
                    f"it has {len(cells)} cells, and the header {len(names)}; "
                    f"quote a cell that holds {delimiter!r}"
                )
            row = {
                name: cell for name, cell in zip(names, cells, strict=False) if cell.lower() not in _BLANKS
            }
            check_unread_cells(row)
            if run := _run(job, row, path.absolute().parent, has_decimal_commas=delimiter == ";"):
                yield run
    except (InputError, csv.Error) as error:
        reason = str(error).removeprefix("job: ")
        raise InputError(f"{path}, line {skipped + reader.line_num}: {reason}") from None
    if unread := [name for name in names if name and not is_read(name)]:
        _warn(f"{path}: these columns are neither job keys nor measurements: {', '.join(unread)}")


def _header(text: str, path: Path) -> tuple[int, str, list[str]]:
    """Its line, its delimiter and its names. Titles may lie above it."""
    for number, line in enumerate(text.split("\n", 50)[:50], 1):
        splits = {
            mark: next(csv.reader([line[:100_000]], delimiter=mark, skipinitialspace=True), [])
            for mark in ",;\t|"
        }
        delimiter = max(splits, key=lambda mark: len(splits[mark]))
        names = [column_name(name) for name in splits[delimiter]]
        if any(name in (*MEASUREMENTS, "status") for name in names):
            return number, delimiter, names
    raise InputError(
        f"{path} has no header with {', '.join(MEASUREMENTS)} or status; "
        "start it with a line such as accelerator.tp_size,step_time_s"
    )


def _run(job: Job, row: dict[str, str], folder: Path, has_decimal_commas: bool) -> Run | None:
    status = column_name(row.get("status", ""))
    if status not in (*_RAN, *_OUT_OF_MEMORY, *_FAILED):
        raise InputError(f"status is {row['status']!r}; write ok or oom, or failed to leave the run out")
    figures = {
        key: _figure(key, row[key], has_decimal_commas)
        for key in MEASUREMENTS
        if key in row and status in _RAN
    }
    if status in _FAILED or (status in _RAN and not figures):
        return None
    values = {key: _value(key, cell, has_decimal_commas) for key, cell in row.items() if is_job_key(key)}
    if name := row.get(MODEL_KEY):
        is_beside = len(name) < 256 and (folder / name).exists()
        values |= {MODEL_KEY: str(folder / name) if is_beside else name, "model.name": None}
    changed = with_values(job, values)
    if DEVICES in row:
        changed = _on_devices(changed, _value(DEVICES, row[DEVICES], has_decimal_commas), values)
    plan_of(workload_of(changed))  # so that an illegal plan is reported with its line
    tokens = changed.training.global_batch_size * changed.training.seq_len
    speed = figures.get("tokens_per_s")
    return Run(
        job=changed,
        step_time_s=figures.get("step_time_s", speed and tokens / speed),
        peak_memory_gib=figures.get("peak_memory_gib"),
        out_of_memory=status in _OUT_OF_MEMORY,
    )


def _on_devices(job: Job, devices: Any, stated: Collection[str]) -> Job:
    """The job on this many devices in all: whole nodes, or a part of one."""
    if isinstance(devices, int) and devices > 0:
        per_node = min(devices, job.cluster.devices_per_node)
        shape = {"cluster.nodes": devices // per_node, "cluster.devices_per_node": per_node}
        job = with_values(job, {key: value for key, value in shape.items() if key not in stated})
    if job.cluster.devices != devices:
        raise InputError(
            f"it has {devices} devices, but {job.cluster.nodes} nodes of {job.cluster.devices_per_node}; "
            "state nodes and devices_per_node instead"
        )
    return job


def _plain_number(cell: str, has_decimal_commas: bool, is_whole: bool) -> str:
    """Without the separators that a spreadsheet's locale adds. Other text is left alone."""
    digits = re.sub(r"(?<=\d)[\s'](?=\d{3})", "", cell)
    grouping = "." if has_decimal_commas else ","
    grouped = re.fullmatch(rf"[1-9]\d{{0,2}}(\{grouping}\d{{3}})+([.,]\d+)?", digits)
    # 1,250 is a count of sequences or tokens, but a time with three decimals.
    if grouped and (is_whole or grouped[2] or digits.count(grouping) > 1):
        digits = digits.replace(grouping, "")
    return digits.replace(",", ".") if re.fullmatch(r"\d+([.,]\d+)?([eE][-+]?\d+)?", digits) else cell


def _figure(key: str, cell: str, has_decimal_commas: bool) -> float:
    unit, scale = next((pair for pair in _UNITS[key] if cell.lower().endswith(pair[0])), ("", 1))
    number = cell[: len(cell) - len(unit)].strip()
    try:
        value = scale * float(
            _plain_number(number, has_decimal_commas, is_whole=key == "tokens_per_s" or scale < 1)
        )
    except ValueError:
        value = math.nan
    if not (value and _is_figure(value)):
        raise InputError(f"{key} is {cell[:80]!r}; expected a number above 0, or an empty cell")
    return value


def _value(key: str, cell: str, has_decimal_commas: bool) -> Any:
    is_whole = not key.endswith(("_per_s", "_gib", "tflops", "imbalance", "margin"))
    return parse_yaml(_plain_number(cell, has_decimal_commas, is_whole), key)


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
