"""A source's tokenized rows in the cache: built once, found again, and shared by the ranks.

An index is two files. The Arrow file of rows is named by their digest and never changes. The summary, in
JSON, says which Arrow file is current, and what it was built from.
"""

import fcntl
import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from autopar.config.files import write_atomically
from autopar.config.job import Job
from autopar.data.arrow_rows import ArrowRows, Row, write_rows
from autopar.data.census import Tally
from autopar.data.documents import Document, documents, stray_image_token
from autopar.data.fitting import Totals, fitted, packed
from autopar.data.images import stamp_of
from autopar.data.sources import Source
from autopar.data.tokenizer import JobTokenizer, TokenizerNotLoadedError
from autopar.errors import AutoparError, InputError
from autopar.graph.cache import cache_folder, digest
from autopar.models.configs import load_config

ROWS_VERSION = 2  # rises when a row would give other tokens; the rows of earlier versions must stay available


@dataclass(frozen=True)
class Summary:
    stamp: str  # It changes when the source's rows may have.
    tokenizer: str | None  # The tokenizer's digest, if a row needed it.
    digest: str  # of the rows
    rows: int
    file_bytes: int
    is_packed: bool
    totals: Totals
    is_dated: bool  # whether the chat template may print the date
    documents: list[list[int]]  # The counts by length, as `Census.documents` holds them.
    images: list[list[int]]  # As `Census.images` holds them.
    images_stamp: str | None  # of the processor and the image files, if a row has an image


class Index:
    def __init__(self, stem: Path, summary: Summary) -> None:
        from pyarrow import ArrowException

        self._stem, self.summary = stem, summary
        self.path = _rows_path(stem, summary.digest)
        self._rows: ArrowRows | None = None
        # The file is opened now, since another command may replace it before the first validation.
        with suppress(ArrowException, OSError):  # `row` tries again, and reports the fault
            self._rows = ArrowRows(self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self._stem, self.summary)

    def row(self, number: int) -> Row:
        from pyarrow import ArrowException

        try:
            self._rows = self._rows or ArrowRows(self.path)
            return self._rows.row(number)
        except FileNotFoundError:
            fault = "changed as the run began; run the command again"
        except (ArrowException, OSError, ValueError, IndexError):
            with suppress(OSError):
                self.path.unlink()
            fault = "is damaged; run the command again to rebuild it"
        raise AutoparError(f"the data's index {self.path} {fault}")


def index_of(
    source: Source, job: Job, vocab_size: int, tokenizer: JobTokenizer, rows_version: int = ROWS_VERSION
) -> Index:
    """Finds or builds a source's index. Each setting has just one, so an edit leaves no old copy behind."""
    data, model = job.data, job.model
    owner = [data.tokenizer or model.pretrained_model_name_or_path or model.weights, data.chat_template]
    fitting = [job.training.seq_len, data.packing, data.too_long == "drop"]
    reading = [rows_version, bool(tokenizer.image_family)]
    stem = cache_folder() / "data" / digest(["arrow", reading, source.name, owner, vocab_size, fitting])
    dated_stem = stem.with_name(f"{stem.name}-{tokenizer.clock.date}")

    def own_stem() -> Path:
        """Returns the index's path without a suffix, which is known only once the rows are read."""
        return dated_stem if tokenizer.clock.was_read else stem

    def found_or_built() -> Index:
        with _locked(stem) as is_alone:
            if index := _found(stem, source, tokenizer) or _found(dated_stem, source, tokenizer):
                return index
            totals, tally, is_version_1 = Totals(), Tally(), rows_version == 1
            found = tally.of(documents(source.rows(), tokenizer, vocab_size, is_version_1, source.folder))
            if tokenizer.image_family and not is_version_1:
                found = _checked_for_images(found, job)
            rows = fitted(found, job, totals, is_version_1)
            if data.packing:
                rows = map(Row, packed((row.tokens for row in rows), job.training.seq_len))
            count, rows_digest, size = _write(own_stem, rows, data.packing, is_alone)
            if not totals.rows:
                raise InputError(f"{source.name} has no rows")
            stamp, is_dated = digest(source.stamp), tokenizer.clock.was_read
            summary = Summary(
                stamp,
                tokenizer.digest,
                rows_digest,
                count,
                size,
                data.packing,
                totals,
                is_dated,
                tally.entries(),
                tally.image_entries(),
                _images_stamp(_rows_path(own_stem(), rows_digest), tokenizer)
                if tally.image_entries()
                else None,
            )
            write_atomically(own_stem().with_suffix(".json"), json.dumps(asdict(summary)))
            return Index(own_stem(), summary)

    try:
        stem.parent.mkdir(parents=True, exist_ok=True)
        with suppress(TokenizerNotLoadedError):
            return found_or_built()
        tokenizer.load()  # now that the lock is released
        return found_or_built()
    except OSError as error:
        raise InputError(
            f"cannot write the data's index in {stem.parent}: {error.strerror}; "
            "set AUTOPAR_CACHE_DIR to a writable folder with room for 12 bytes a token"
        ) from None


def _checked_for_images(found: Iterator[Document], job: Job) -> Iterator[Document]:
    """Refuses what data may not have once one of its rows has an image."""
    token_id, stray = load_config(job.model).image_token_id, None
    has_images = bool(job.training.vision_tokens)
    for document in found:
        if document.images and job.data.packing:
            raise InputError(
                f"{document.where} has an image, so rows cannot be packed; set data.packing=false"
            )
        has_images |= bool(document.images)
        if not (stray or document.images) and token_id in document.tokens[0]:
            stray = document.where
        if stray and has_images:
            raise stray_image_token(stray)
        yield document


def _images_stamp(path: Path, tokenizer: JobTokenizer) -> str:
    return digest([tokenizer.processor.digest, stamp_of(ArrowRows(path).image_paths())])


@contextmanager
def _locked(stem: Path) -> Iterator[bool]:
    """Lets one process build the index while the others wait. Yields whether it has the lock.

    Some shared file systems have no locks. There each process builds the same rows, which costs only time.
    `filelock` would fall back to a marker file, which blocks every later run if its owner is killed.
    """
    with stem.with_suffix(".lock").open("a") as file:
        try:
            fcntl.flock(file.fileno(), fcntl.LOCK_EX)
        except OSError:
            has_lock = False
        else:
            has_lock = True
        yield has_lock


def _rows_path(stem: Path, rows_digest: str) -> Path:
    return stem.with_suffix(f".{rows_digest[:32]}.arrow")


def _found(stem: Path, source: Source, tokenizer: JobTokenizer) -> Index | None:
    """Opens a cached index. Returns None if it is missing, out of date or damaged."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        stored = json.loads(stem.with_suffix(".json").read_bytes())
        summary = Summary(**stored | {"totals": Totals(**stored["totals"])})
        index = Index(stem, summary)
        if summary.stamp == digest(source.stamp) and index.path.stat().st_size == summary.file_bytes:
            if summary.tokenizer and not tokenizer.digest:
                raise TokenizerNotLoadedError
            if summary.images_stamp and summary.images_stamp != _images_stamp(index.path, tokenizer):
                return None
            return index if summary.tokenizer in (None, tokenizer.digest) else None
    return None


def _write(
    own_stem: Callable[[], Path], rows: Iterator[Row], is_packed: bool, is_alone: bool
) -> tuple[int, str, int]:
    """Replaces the Arrow file. Returns its number of rows, their digest and its size."""
    # Under the lock the name is fixed, so that what a killed run left behind is overwritten.
    partial = own_stem().with_suffix(".partial" if is_alone else f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            count, rows_digest = write_rows(file, rows, is_packed)
            file.flush()
            os.fsync(file.fileno())
        stem = own_stem()
        path, size = _rows_path(stem, rows_digest), partial.stat().st_size
        # On NFS, replacing a file breaks it for the other machines that have it open.
        if is_alone or not path.exists() or path.stat().st_size != size:
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    for old in set(stem.parent.glob(f"{stem.name}.*.arrow")) - {path}:
        old.unlink(missing_ok=True)
    return count, rows_digest, size
