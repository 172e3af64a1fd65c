"""How many of a source's documents have each length, cached so that planning need not load a tokenizer.

The data's index counts every document. Without an index, a small source is read in full and a large one is
sampled. No count depends on `training.seq_len` or on packing, so one census serves every such variant.
"""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from autopar.config.files import write_atomically
from autopar.config.job import Job
from autopar.data.documents import Document, documents
from autopar.data.sampling import sample_of
from autopar.data.sources import job_source
from autopar.data.tokenizer import JobTokenizer, TokenizerNotLoadedError
from autopar.errors import InputError
from autopar.graph.cache import cache_folder, digest
from autopar.models.images import reads_images
from autopar.weights.companions import processor_source, tokenizer_name, tokenizer_revision

MOST_TOKENS_READ = 1 << 22
MOST_IMAGES_READ = 512
_FORMAT_VERSION = 2
_transformers_version = cache(lambda: version("transformers"))
_found: dict[tuple[Path, str], "Census | str"] = {}  # By file and stamp: the census, or why there is none.


@dataclass(frozen=True)
class Census:
    documents: tuple[tuple[int, ...], ...]  # Each entry is a length, whether it may be split, and a count.
    is_sampled: bool = False
    scale: float | None = 1.0  # The source's rows for each one that was read; None if they were not counted.
    # Of the documents with images. Each entry is a length, the image tokens, their patches, and a count.
    images: tuple[tuple[int, ...], ...] = ()

    @property
    def longest(self) -> int:
        return max(length for length, _, _ in self.documents)


class Tally:
    """Counts the documents that pass through it."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[int, int]] = Counter()
        self._images: Counter[tuple[int, int, int]] = Counter()

    def of(self, found: Iterable[Document]) -> Iterator[Document]:
        for document in found:
            self._counts[document.tokens.shape[1], int(document.is_text)] += 1
            if images := [image for _, image in document.images]:
                tokens, patches = sum(each.tokens for each in images), sum(each.patches for each in images)
                self._images[document.tokens.shape[1], tokens, patches] += 1
            yield document

    def entries(self) -> list[list[int]]:
        return [[*key, count] for key, count in sorted(self._counts.items())]

    def image_entries(self) -> list[list[int]]:
        return [[*key, count] for key, count in sorted(self._images.items())]


def census_of(job: Job, vocab_size: int, validation: bool = False) -> Census:
    """Finds or takes the census of the training or validation rows. Raises InputError if it cannot."""
    place = _place(job, vocab_size, validation)
    if place not in _found:
        try:
            _found[place] = _stored(*place) or _store(_taken(job, vocab_size, validation), *place)
        except InputError as error:
            _found[place] = str(error)
    if isinstance(found := _found[place], str):
        raise InputError(found)
    return found


def record_census(
    job: Job, vocab_size: int, validation: bool, entries: list[list[int]], images: list[list[int]]
) -> None:
    """Keeps the counts of the data's index, which take the place of any sample."""
    place, census = _place(job, vocab_size, validation), Census(_frozen(entries), images=_frozen(images))
    _found[place] = census if _stored(*place) == census else _store(census, *place)


def _taken(job: Job, vocab_size: int, validation: bool) -> Census:
    data = job.data
    is_from_dataset = data.dataset and not (validation and data.validation_path)
    if is_from_dataset and not os.path.exists(data.dataset or ""):
        raise InputError(f"data.dataset {data.dataset} is not downloaded for a price")
    source, tokenizer = job_source(job, validation), JobTokenizer(job)
    assert source is not None
    sample = sample_of(source)
    if not sample.rows:
        raise InputError(f"{source.name} has no rows")
    tally, tokens, images, read = Tally(), 0, 0, 0
    while read < len(sample.rows) and tokens < MOST_TOKENS_READ and images < MOST_IMAGES_READ:
        try:
            rows = iter(sample.rows[read : read + 64])
            found = list(documents(rows, tokenizer, vocab_size, folder=source.folder))
        except TokenizerNotLoadedError:
            tokenizer.load()
            continue
        tokens += sum(document.tokens.shape[1] for document in tally.of(found))
        images += sum(len(document.images) for document in found)
        read = min(read + 64, len(sample.rows))
    is_sampled = not sample.is_whole or read < len(sample.rows)
    scale = sample.total and sample.total / read
    return Census(_frozen(tally.entries()), is_sampled, scale, _frozen(tally.image_entries()))


def _frozen(entries: list[list[int]]) -> tuple[tuple[int, ...], ...]:
    return tuple(map(tuple, entries))


def _place(job: Job, vocab_size: int, validation: bool) -> tuple[Path, str]:
    """Returns the census's file, and a stamp that changes with the data, the tokenizer and the template."""
    data = job.data
    origin = (data.validation_path if validation else None) or data.path or data.dataset
    split = (data.validation_split if validation else None) or data.split
    held_out = data.validation_fraction and [data.validation_fraction, job.training.seed, validation]
    tokenizer = tokenizer_name(job)
    processor = processor_source(job)[0] if tokenizer and reads_images(job) else None
    model = [tokenizer, processor, data.chat_template, vocab_size]
    key = digest([origin, data.dataset_config, split, held_out, model])
    files = [_stamps(origin, "**/*"), *(_stamps(name, "*") for name in (tokenizer, data.chat_template))]
    files.append(_stamps(processor, "*processor_config.json"))
    stamp = digest([_FORMAT_VERSION, files, tokenizer_revision(job), _transformers_version()])
    return cache_folder() / "lengths" / f"{key}.json", stamp


def _stamps(name: str | None, pattern: str) -> list[Any]:
    """Returns the size and times of a file, or of a folder's files. A name that is no path has none."""
    if not (name and os.path.exists(name)):
        return []
    stamps = []
    for path in sorted(Path(name).glob(pattern)) if os.path.isdir(name) else [Path(name)]:
        with suppress(OSError):
            if path.is_file():
                status = path.stat()
                stamps.append([path.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    return stamps


def _stored(path: Path, stamp: str) -> Census | None:
    """Returns None if the file is missing, out of date or damaged."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        stored = json.loads(path.read_bytes())
        census = stored["census"]
        if stored["check"] == digest([stamp, census]):
            return Census(**census | {key: _frozen(census[key]) for key in ("documents", "images")})
    return None


def _store(census: Census, path: Path, stamp: str) -> Census:
    with suppress(OSError, InputError):  # A cache that cannot be written costs only time.
        path.parent.mkdir(parents=True, exist_ok=True)
        tree = asdict(census)
        write_atomically(path, json.dumps({"check": digest([stamp, tree]), "census": tree}))
    return census
