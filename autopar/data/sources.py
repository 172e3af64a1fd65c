"""Where rows come from: a JSON Lines or Parquet file, or the `datasets` library."""

import hashlib
import json
import math
import os
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from glob import escape
from itertools import count
from pathlib import Path
from typing import Any

from autopar.config.job import DataSection, Job
from autopar.errors import InputError, one_line, suggest
from autopar.models.images import reads_images

ROW_KINDS = ("input_ids", "messages", "text", "conversations", "prompt", "instruction")
IMAGE_COLUMNS = ("images", "image")
MAX_LINE_CHARACTERS = 1 << 26
_STAMPED_BYTES = 1 << 20
READERS = {".jsonl": "json", ".json": "json", ".parquet": "parquet", ".csv": "csv", ".txt": "text"}
_PARQUET_MAGIC = b"PAR1"
_ROWS_READ_AT_ONCE = 64
_SPREAD_ROWS = 10_000
_SPREAD_BLOCKS, _SPREAD_BLOCK_BYTES = 1024, 1 << 15
# Other columns may hold images or sound, which cost time to read.
_COLUMNS = {*ROW_KINDS, "tools", "system", "history", "completion", "input", "output"}

Rows = Iterator[tuple[str, Any]]  # each with where to find it


@dataclass(frozen=True)
class Source:
    name: str
    stamp: list[Any]  # changes when the rows may have
    rows: Callable[[], Rows]
    # Where the source can be read from anywhere: rows from all over it, and their share of all its rows.
    spread: Callable[[], tuple[Rows, float]] | None = None
    folder: Path | None = None  # The paths of images are relative to it. A hub dataset has none.


def may_mask(key: str) -> bool:
    """Whether a column's name suggests that it says which tokens are learned."""
    return key != "special_tokens_mask" and any(word in key.lower() for word in ("label", "mask"))


def job_source(job: Job, validation: bool = False, is_version_1: bool = False) -> Source | None:
    """Returns the source of the job's training or validation rows, or None for synthetic tokens."""
    fraction, seed = job.data.validation_fraction, job.training.seed
    with_images = not is_version_1 and reads_images(job)
    whole = source_for(job.data, validation and not fraction, is_version_1, with_images)
    if whole is None or not fraction:
        return whole

    def own(rows: Rows) -> Rows:
        marked = zip(rows, _held_out(fraction, seed), strict=False)
        return (row for row, is_held_out in marked if is_held_out == validation)

    def spread(of_whole: Callable[[], tuple[Rows, float]]) -> tuple[Rows, float]:
        rows, share = of_whole()
        return own(rows), share

    part = f"{'the' if validation else 'without the'} data.validation_fraction of {fraction}, seed {seed}"
    return replace(
        whole,
        name=f"{whole.name} ({part})",
        rows=lambda: own(whole.rows()),
        spread=whole.spread and partial(spread, whole.spread),
    )


def _held_out(fraction: float, seed: int) -> Iterator[bool]:
    """Says for each row in turn whether it is held out, which one of every 1 / `fraction` rows is.

    Whole rows are drawn, before they are split or packed, so no part of one is trained on. Only `random()`
    is used, since Python keeps its numbers the same from version to version.
    """
    draws, spacing = random.Random(seed), 1 / Fraction(str(fraction))
    for block in count():
        size = math.ceil((block + 1) * spacing) - math.ceil(block * spacing)
        chosen = int(draws.random() * size)
        yield from (place == chosen for place in range(size))


def source_for(
    data: DataSection, validation: bool, is_version_1: bool = False, with_images: bool = False
) -> Source | None:
    """Returns the whole file or split that the job names, with any rows that are to be held out."""
    if validation and not data.has_validation:
        raise InputError(
            "validation needs rows; state data.validation_path, data.validation_split or "
            "data.validation_fraction"
        )
    if path := data.validation_path if validation else data.path:
        key = "data.validation_path" if validation else "data.path"
        return _file_source(path, key, with_images)
    if data.dataset:
        return _dataset(data, data.validation_split if validation else data.split, is_version_1, with_images)
    if data.synthetic or is_version_1:
        return None
    raise InputError(
        "the job states no training data; set data.path or data.dataset, "
        "or data.synthetic=true to try a plan on random tokens"
    )


def _file_source(name: str, key: str, with_images: bool) -> Source:
    path = Path(name)
    stamp = _stamp(path, key)
    with path.open("rb") as file:
        start = file.read(4)
    is_utf_8 = start != _PARQUET_MAGIC and json.detect_encoding(start).startswith("utf-8")
    share = _SPREAD_BLOCKS * _SPREAD_BLOCK_BYTES / max(stamp[0], 1)
    spread = (lambda: (_spread_lines(path, stamp[0]), share)) if is_utf_8 and share < 1 else None
    return Source(name, stamp, lambda: _file_rows(path, with_images), spread, path.absolute().parent)


def _spread_lines(path: Path, size: int) -> Rows:
    """Yields the lines that start within evenly spaced blocks of a file, which favours no length of line."""
    with path.open("rb") as file:
        for block in range(_SPREAD_BLOCKS):
            start = block * size // _SPREAD_BLOCKS
            file.seek(max(start - 1, 0))
            if start:
                file.readline(_SPREAD_BLOCK_BYTES + 1)
            while (place := file.tell()) < min(start + _SPREAD_BLOCK_BYTES, size):
                line = file.readline(MAX_LINE_CHARACTERS).decode("utf-8-sig", "surrogateescape").strip()
                if line:
                    where = f"{path}, the line at byte {place:,}"
                    yield where, _parsed(line, where)


def _stamp(path: Path, key: str) -> list[Any]:
    try:
        status = path.stat()
        if not path.is_file():
            raise InputError(
                f"{key} {path} is not a file; give a JSON Lines or Parquet file, or a folder as data.dataset"
            )
        with path.open("rb") as file:
            start = hashlib.sha256(file.read(_STAMPED_BYTES)).hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {key} {path}: {error.strerror}") from None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, start]


def _file_rows(path: Path, with_images: bool) -> Rows:
    try:
        with path.open("rb") as file:
            start = file.read(4)
        is_parquet = start == _PARQUET_MAGIC
        yield from _parquet(path, with_images) if is_parquet else _lines(path, json.detect_encoding(start))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or one_line(error)}") from None


def _lines(path: Path, encoding: str) -> Rows:
    try:
        # Bad bytes pass as surrogates, so that the error can name their line.
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number in count(1):
                line, where = file.readline(MAX_LINE_CHARACTERS + 1), f"{path}, line {number}"
                if not line:
                    return
                if len(line) > MAX_LINE_CHARACTERS:
                    raise InputError(f"{where} is over the limit of {MAX_LINE_CHARACTERS:,} characters")
                if line := line.lstrip("\ufeff").strip():  # joined files keep each one's mark
                    yield where, _parsed(line, where)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not valid {encoding} text; save it as UTF-8") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for key, value in pairs:
        if key in row:
            raise ValueError(f"the key {key} is repeated; keep one")
        row[key] = value
    return row


JSON_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)


def _parsed(line: str, where: str) -> Any:
    try:
        line.encode()
        return JSON_DECODER.decode(line)
    except UnicodeEncodeError:
        raise InputError(f"{where} is not UTF-8 text; save the file as UTF-8, uncompressed") from None
    except json.JSONDecodeError as error:
        raise InputError(
            f"{where} is not JSON ({error.msg.removesuffix(' at')} at column {error.colno}); "
            "write one JSON object on each line"
        ) from None
    except RecursionError:
        raise InputError(f"{where} is nested too deeply to be a row") from None
    except ValueError as error:
        raise InputError(f"{where}: {error}") from None


def _parquet(path: Path, with_images: bool) -> Rows:
    import pyarrow
    from datasets import Features
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            stored = Features.from_arrow_schema(file.schema_arrow)
            features = Features({key: stored[key] for key in _wanted(list(stored), with_images)})
            _leave_images_encoded(features)
            batches = file.iter_batches(_ROWS_READ_AT_ONCE, columns=list(features))
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield f"{path}, row {number}", _without_fill(features.decode_example(row), features)
    except (pyarrow.ArrowException, ValueError) as error:
        raise InputError(f"cannot read {path} as Parquet: {one_line(error)}") from None


def _wanted(columns: list[str], with_images: bool) -> list[str]:
    """Picks the columns to read. If none is known, it takes all, so that the error can list them."""
    if not any(kind in columns for kind in ROW_KINDS):
        return columns
    known = {*_COLUMNS, *IMAGE_COLUMNS} if with_images else _COLUMNS
    return [key for key in columns if key in known or ("input_ids" in columns and may_mask(key))]


def _leave_images_encoded(feature: Any) -> None:
    """Makes `datasets` give each image as its bytes or its path. To decode it, it would fetch a URL."""
    from datasets import Image

    if isinstance(feature, Image):
        feature.decode = False
    elif isinstance(feature, dict):
        for inner in feature.values():
            _leave_images_encoded(inner)
    elif hasattr(feature, "feature"):
        _leave_images_encoded(feature.feature)


def _without_fill(value: Any, feature: Any) -> Any:
    """Removes the nulls with which a table gives every object of a column the same keys."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {key: _without_fill(item, feature[key]) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_fill(item, getattr(feature, "feature", None)) for item in value]
    return value


def _dataset(data: DataSection, split: str | None, is_version_1: bool, with_images: bool) -> Source:
    assert data.dataset is not None
    path = Path(data.dataset)
    is_one_file = os.path.isfile(path) and not (split or data.dataset_config)
    if is_one_file and path.suffix.lower() in (".jsonl", ".parquet") and not is_version_1:
        # Arrow's JSON reader would turn text that looks like a date into one, and 1 into 1.0.
        return _file_source(data.dataset, "data.dataset", with_images)
    try:
        table = _load(data, split)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"cannot load data.dataset {data.dataset}: {one_line(error.__cause__ or error)}"
        ) from error
    name = " ".join(filter(None, (data.dataset, data.dataset_config, split and f"({split})")))
    files = [(each["filename"], _stamp(Path(each["filename"]), "data.dataset")) for each in table.cache_files]
    table = table.select_columns(_wanted(table.column_names, with_images))
    _leave_images_encoded(table.info.features)  # `table.features` is a copy.

    def rows() -> Rows:
        features = table.features
        for number, row in enumerate(table, 1):
            yield f"{name}, row {number}", row if is_version_1 else _without_fill(row, features)

    def spread() -> tuple[Rows, float]:
        step = max(len(table) // _SPREAD_ROWS, 1)
        chosen = table.select(range(0, len(table), step))
        found = ((f"{name}, row {place * step + 1}", row) for place, row in enumerate(chosen))
        share = max(len(chosen), 1) / max(len(table), 1)
        return ((where, _without_fill(row, table.features)) for where, row in found), share

    folder = path.absolute() if os.path.isdir(path) else path.absolute().parent
    return Source(name, files, rows, spread, folder if os.path.exists(path) else None)


def _load(data: DataSection, split: str | None) -> Any:
    import datasets

    name = data.dataset
    assert name is not None
    path = Path(name)
    if os.path.isfile(name):
        if path.suffix.lower() not in READERS or split or data.dataset_config:
            raise InputError(
                f"data.dataset {name} is one file, so it must end in {', '.join(READERS)} and has no "
                "split or dataset_config; for those, give its folder"
            )
        return getattr(datasets.Dataset, f"from_{READERS[path.suffix.lower()]}")(escape(name))
    if any((path / marker).is_file() for marker in ("state.json", "dataset_dict.json")):
        saved = datasets.load_from_disk(name)
        splits, split = saved if isinstance(saved, dict) else {"train": saved}, split or "train"
        if split not in splits:
            raise InputError(f"data.dataset {name} has no split {split!r}; {suggest(split, splits)}")
        return splits[split]
    return datasets.load_dataset(name, data.dataset_config, split=split or "train")
