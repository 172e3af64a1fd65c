"""The runs in a table whose columns are job keys and measurements."""

import csv
import io
import math
import re
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from autopar.config.files import parse_yaml
from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.cost.calibration.fitting import Run
from autopar.cost.calibration.run_columns import (
    DEVICES,
    MEASUREMENTS,
    MODEL_KEY,
    check_unread_cells,
    column_name,
    is_figure,
    is_job_key,
    is_read,
)
from autopar.errors import AutoparWarning, InputError
from autopar.plan.resolving import plan_of
from autopar.plan.workload import workload_of

_UNITS: dict[str, tuple[tuple[str, float], ...]] = {
    "step_time_s": (("ms", 1e-3), ("s", 1)),
    "tokens_per_s": (),
    "peak_memory_gib": (("gib", 1), ("mib", 2**-10)),
}
_BLANKS = ("", "-", "na", "n/a", "#n/a", "nan", "null")
_RAN, _OUT_OF_MEMORY, _FAILED = ("ok", ""), ("oom", "out_of_memory"), ("crash", "hang", "failed", "error")


def table_runs(job: Job, text: str, path: Path, ignored: Collection[str]) -> Iterator[Run]:
    if not (header := header_of(text)):
        raise InputError(
            f"{path} has no header with {', '.join(MEASUREMENTS)} or status, and no step as Megatron or "
            "torchtitan prints it; start a table with a line such as accelerator.tp_size,step_time_s"
        )
    skipped, delimiter, names = header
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
        message = f"{path}: these columns are neither job keys nor measurements: {', '.join(unread)}"
        warnings.warn(message, AutoparWarning, stacklevel=2)


def header_of(text: str) -> tuple[int, str, list[str]] | None:
    """Find a table's header, which titles may precede. Return its line, delimiter and column names."""
    for number, line in enumerate(text.split("\n", 50)[:50], 1):
        splits = {
            mark: next(csv.reader([line[:100_000]], delimiter=mark, skipinitialspace=True), [])
            for mark in ",;\t|"
        }
        delimiter = max(splits, key=lambda mark: len(splits[mark]))
        names = [column_name(name) for name in splits[delimiter]]
        if any(name in (*MEASUREMENTS, "status") for name in names):
            return number, delimiter, names
    return None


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
    if not (value and is_figure(value)):
        raise InputError(f"{key} is {cell[:80]!r}; expected a number above 0, or an empty cell")
    return value


def _value(key: str, cell: str, has_decimal_commas: bool) -> Any:
    is_whole = not key.endswith(("_per_s", "_gib", "tflops", "imbalance", "margin"))
    return parse_yaml(_plain_number(cell, has_decimal_commas, is_whole), key)
