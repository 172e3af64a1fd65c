"""Where rows come from: a JSON Lines file, or the `datasets` library."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from glob import escape
from itertools import count
from pathlib import Path
from typing import Any

from autopar.config.job import DataSection
from autopar.errors import InputError, one_line, suggest

MAX_LINE_CHARACTERS = 1 << 26
_STAMPED_BYTES = 1 << 20
_READERS = {".jsonl": "json", ".json": "json", ".parquet": "parquet", ".csv": "csv", ".txt": "text"}

Rows = Iterator[tuple[str, Any]]  # each with where to find it


@dataclass(frozen=True)
class Source:
    name: str
    stamp: list[Any]  # changes when the rows may have
    rows: Callable[[], Rows]


def may_mask(key: str) -> bool:
    """Whether a column's name suggests that it says which tokens are learned."""
    return key != "special_tokens_mask" and any(word in key.lower() for word in ("label", "mask"))


def source_for(data: DataSection, validation: bool) -> Source | None:
    if validation and not data.has_validation:
        raise InputError("validation needs rows; state data.validation_path or data.validation_split")
    if path := data.validation_path if validation else data.path:
        key = "data.validation_path" if validation else "data.path"
        return Source(path, _stamp(Path(path), key), lambda: _lines(Path(path)))
    return _dataset(data, data.validation_split if validation else data.split) if data.dataset else None


def _stamp(path: Path, key: str) -> list[Any]:
    try:
        status = path.stat()
        if not path.is_file():
            raise InputError(
                f"{key} {path} is not a file; give a JSON Lines file, or a folder as data.dataset"
            )
        with path.open("rb") as file:
            start = hashlib.sha256(file.read(_STAMPED_BYTES)).hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {key} {path}: {error.strerror}") from None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, start]


def _lines(path: Path) -> Rows:
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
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
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for key, value in pairs:
        if key in row:
            raise ValueError(f"the key {key} is repeated; keep one")
        row[key] = value
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)


def _parsed(line: str, where: str) -> Any:
    try:
        line.encode()
        return _DECODER.decode(line)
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


def _dataset(data: DataSection, split: str | None) -> Source:
    try:
        import datasets
    except ImportError:
        raise InputError("data.dataset needs the datasets library: pip install datasets") from None
    try:
        rows = _load(datasets, data, split)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"cannot load data.dataset {data.dataset}: {one_line(error.__cause__ or error)}"
        ) from error
    name = " ".join(filter(None, (data.dataset, data.dataset_config, split and f"({split})")))
    files = [(each["filename"], _stamp(Path(each["filename"]), "data.dataset")) for each in rows.cache_files]
    # Other columns may hold images or sound, which cost time to decode.
    if wanted := [key for key in rows.column_names if key in ("text", "messages", "tools", "input_ids")]:
        masks = filter(may_mask, rows.column_names if "input_ids" in wanted else ())
        rows = rows.select_columns([*wanted, *masks])
    return Source(name, files, lambda: ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1)))


def _load(datasets: Any, data: DataSection, split: str | None) -> Any:
    name = data.dataset
    assert name is not None
    path = Path(name)
    if os.path.isfile(name):
        if path.suffix.lower() not in _READERS or split or data.dataset_config:
            raise InputError(
                f"data.dataset {name} is one file, so it must end in {', '.join(_READERS)} and has no "
                "split or dataset_config; for those, give its folder"
            )
        return getattr(datasets.Dataset, f"from_{_READERS[path.suffix.lower()]}")(escape(name))
    if any((path / marker).is_file() for marker in ("state.json", "dataset_dict.json")):
        saved = datasets.load_from_disk(name)
        splits, split = saved if isinstance(saved, dict) else {"train": saved}, split or "train"
        if split not in splits:
            raise InputError(f"data.dataset {name} has no split {split!r}; {suggest(split, splits)}")
        return splits[split]
    return datasets.load_dataset(name, data.dataset_config, split=split or "train")
