"""Reads the tables of published runs that docs/accuracy.md describes."""

import csv
from collections.abc import Iterator
from pathlib import Path

import autopar

Cells = dict[str, str]

# Its fabric ran at a few percent of its nominal speed, which says nothing of other clusters.
UNTYPICAL = ("nanotron",)


def tables(folder: Path) -> Iterator[tuple[str, list[Cells]]]:
    """Yield each source's name, and its runs that have a step time."""
    for table in sorted(folder.glob("*.csv")):
        rows = csv.DictReader(table.read_text().splitlines())
        yield table.stem, [cells for cells in rows if cells["status"] == "ok" and cells["step_time_s"]]


def job_of(cells: Cells, folder: Path) -> autopar.Job:
    values = {key: text for key, text in cells.items() if text and ("." in key or key == "engine")}
    model = str(folder / values.pop("model.pretrained_model_name_or_path"))
    sets = [f"{key}={text}" for key, text in values.items()]
    return autopar.load_job({"model": {"pretrained_model_name_or_path": model}}, sets)


def run_of(cells: Cells, folder: Path) -> autopar.Run:
    peak_gib = float(cells["peak_memory_gib"]) if cells.get("peak_memory_gib") else None
    return autopar.Run(
        job=job_of(cells, folder), step_time_s=float(cells["step_time_s"]), peak_memory_gib=peak_gib
    )
