"""A source's tokenized rows in one file of the cache, from which any row is read alone.

The file holds the rows, a table of where each lies, the summary as JSON, and the summary's size and checksum.
"""

import hashlib
import json
import os
import shutil
import struct
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock

from autopar.config.job import Job
from autopar.errors import AutoparError, InputError
from autopar.graph.cache import cache_folder, digest
from autopar.parallel.batch import IGNORED
from autopar.training.data.documents import documents
from autopar.training.data.sources import Source
from autopar.training.data.tokenizer import JobTokenizer

INDEX_FORMAT_VERSION = 1  # also rises when a row would give other tokens
OPEN_PACKS = 16
_ENTRY = struct.Struct("<QII")  # a row's offset, size and checksum
_FOOTER = struct.Struct("<II")
_TOKEN = np.dtype("<i4")


@dataclass
class Summary:
    stamp: str
    is_packed: bool
    tokenizer: str | None = None
    digest: str = ""  # of the rows
    rows: int = 0
    table_offset: int = 0
    documents: int = 0
    truncated: int = 0
    without_targets: int = 0


class Index:
    """It keeps the file open, so a later run that replaces the file cannot change this one's rows."""

    def __init__(self, path: Path, summary: Summary) -> None:
        self.path, self.summary = path, summary
        self._descriptor: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self.path, self.summary)

    def row(self, number: int) -> np.ndarray:
        """[ids, labels and, if packed, positions; token]."""
        descriptor = self._opened()
        with suppress(struct.error):
            entry = os.pread(descriptor, _ENTRY.size, self.summary.table_offset + number * _ENTRY.size)
            offset, size, checksum = _ENTRY.unpack(entry)
            if 0 < size <= self.summary.table_offset - offset:
                raw = os.pread(descriptor, size, offset)
                if zlib.crc32(raw) == checksum:
                    return np.frombuffer(raw, _TOKEN).reshape(2 + self.summary.is_packed, -1)
        with suppress(OSError):
            self.path.unlink()
        raise AutoparError(f"the data's index {self.path} is damaged; run the command again to rebuild it")

    def _opened(self) -> int:
        if self._descriptor is None:
            with suppress(OSError), self.path.open("rb") as file:
                if (found := _summary_in(file)) and found.digest == self.summary.digest:
                    self._descriptor = os.dup(file.fileno())
                    weakref.finalize(self, os.close, self._descriptor)
        if self._descriptor is None:
            raise AutoparError(
                f"the data's index {self.path} changed as the run began; run the command again"
            )
        return self._descriptor


def index_of(source: Source, job: Job, vocab_size: int) -> Index:
    """One file for each source and setting, so that editing the source leaves no old copy behind."""
    data, model, tokenizer = job.data, job.model, JobTokenizer(job)
    owner = data.tokenizer or model.weights or model.pretrained_model_name_or_path
    key = digest([INDEX_FORMAT_VERSION, source.name, owner, vocab_size, job.training.seq_len, data.packing])
    path, stamp = cache_folder() / "data" / f"{key}.rows", digest(source.stamp)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            with suppress(FileNotFoundError), path.open("rb") as file:
                found = _summary_in(file)
                if (
                    found
                    and found.stamp == stamp
                    and (not found.tokenizer or tokenizer.has_digest(found.tokenizer))
                ):
                    return Index(path, found)
            summary = Summary(stamp, data.packing)
            rows = _fitted(documents(source.rows(), tokenizer, vocab_size), job.training.seq_len, summary)
            partial = path.with_suffix(".partial")
            try:
                with partial.open("wb") as output:
                    _write_rows(
                        output, _packed(rows, job.training.seq_len) if data.packing else rows, summary
                    )
                    if not summary.rows:
                        raise InputError(f"{source.name} has no rows")
                    summary.tokenizer = tokenizer.digest
                    _write_summary(output, summary)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot write the data's index in {path.parent}: {error.strerror}; "
            "set AUTOPAR_CACHE_DIR to a writable folder with room for 12 bytes a token"
        ) from None
    return Index(path, summary)


def _fitted(rows: Iterator[np.ndarray], seq_len: int, summary: Summary) -> Iterator[np.ndarray]:
    for row in rows:
        summary.documents += 1
        summary.truncated += row.shape[1] > seq_len
        summary.without_targets += not (row[1, 1:seq_len] != IGNORED).any()
        yield row[:, :seq_len]


def _packed(rows: Iterator[np.ndarray], seq_len: int) -> Iterator[np.ndarray]:
    """Each document goes whole into the first of the open packs that has room."""
    packs: list[list[np.ndarray]] = []
    rooms: list[int] = []
    for row in rows:
        length = row.shape[1]
        place = next((place for place, room in enumerate(rooms) if room >= length), len(packs))
        if place == len(packs):
            packs.append([])
            rooms.append(seq_len)
        packs[place].append(np.vstack([row, np.arange(length)]))
        rooms[place] -= length
        if len(packs) > OPEN_PACKS:
            del rooms[0]
            yield np.hstack(packs.pop(0))
    yield from map(np.hstack, packs)


def _write_rows(file: BinaryIO, rows: Iterator[np.ndarray], summary: Summary) -> None:
    hashed = hashlib.sha256()
    with tempfile.TemporaryFile(dir=Path(file.name).parent) as table:
        for row in rows:
            raw = row.astype(_TOKEN).tobytes()
            entry = _ENTRY.pack(summary.table_offset, len(raw), zlib.crc32(raw))
            file.write(raw)
            table.write(entry)
            hashed.update(entry + raw)
            summary.rows, summary.table_offset = summary.rows + 1, summary.table_offset + len(raw)
        table.seek(0)
        shutil.copyfileobj(table, file)
    summary.digest = hashed.hexdigest()


def _write_summary(file: BinaryIO, summary: Summary) -> None:
    text = json.dumps(asdict(summary)).encode()
    file.write(text + _FOOTER.pack(len(text), zlib.crc32(text)))
    file.flush()
    os.fsync(file.fileno())


def _summary_in(file: BinaryIO) -> Summary | None:
    """None for a damaged file, which is simply made again."""
    with suppress(OSError, ValueError, TypeError):
        end = file.seek(-_FOOTER.size, os.SEEK_END)
        size, checksum = _FOOTER.unpack(file.read())
        file.seek(end - size)
        if size < 4096 and zlib.crc32(text := file.read(size)) == checksum:
            return Summary(**json.loads(text))
    return None
