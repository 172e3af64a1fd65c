"""Tokenized rows in an Arrow file of the `datasets` library, from which any row is read alone."""

import hashlib
import struct
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

import numpy as np

from autopar.data.images import ImageFile

_COLUMNS = ("input_ids", "labels", "position_ids")  # the last only where rows are packed
_TOKEN = np.dtype("<i4")
_TOKENS_IN_A_BATCH = 1 << 20
_ROWS_IN_A_BATCH = 4096
_IMAGE_BYTES_IN_A_BATCH = 1 << 26
# The digest covers each row's offset, size and checksum. Checkpoints hold it, so its form cannot change.
_DIGEST_ENTRY = struct.Struct("<QII")


@dataclass(frozen=True)
class Row:
    tokens: np.ndarray  # Its ids, its labels and, if it is packed, its positions.
    images: tuple[ImageFile, ...] = ()


def write_rows(file: BinaryIO, rows: Iterable[Row], is_packed: bool) -> tuple[int, str]:
    """Returns the number of rows, and a digest of their tokens, images and order."""
    import pyarrow
    from datasets import Features, List, Value
    from datasets.arrow_writer import ArrowWriter

    columns = _COLUMNS[: 2 + is_packed]
    image = {key: Value("string") for key in ("where", "path", "sha256")} | {"content": Value("large_binary")}
    others = {"checksum": Value("uint32"), "images": List(image)}
    features = Features({name: List(Value("int32")) for name in columns} | others)
    writer = ArrowWriter(features=features, stream=file, writer_batch_size=_ROWS_IN_A_BATCH)
    hashed, offset = hashlib.sha256(), 0
    for batch in _batched(rows):
        checksums = []
        for row in batch:
            raw = row.tokens.tobytes()
            checksums.append(zlib.crc32(raw))
            hashed.update(_DIGEST_ENTRY.pack(offset, len(raw), checksums[-1]) + raw)
            hashed.update("".join(image.sha256 for image in row.images).encode())
            offset += len(raw)
        tokens, images = [row.tokens for row in batch], [list(map(asdict, row.images)) for row in batch]
        starts = pyarrow.array(accumulate((each.shape[1] for each in tokens), initial=0), pyarrow.int32())
        lists = [pyarrow.ListArray.from_arrays(starts, values) for values in np.hstack(tokens)]
        writer.write_table(pyarrow.table([*lists, checksums, images], schema=features.arrow_schema))
    count, _ = writer.finalize(close_stream=False)
    return count, hashed.hexdigest()


def _batched(rows: Iterable[Row]) -> Iterator[list[Row]]:
    batch, tokens, size = [], 0, 0
    for row in rows:
        batch.append(Row(row.tokens.astype(_TOKEN), row.images))
        tokens += row.tokens.shape[1]
        size += sum(len(image.content or b"") for image in row.images)
        if tokens >= _TOKENS_IN_A_BATCH or len(batch) == _ROWS_IN_A_BATCH or size >= _IMAGE_BYTES_IN_A_BATCH:
            yield batch
            batch, tokens, size = [], 0, 0
    if batch:
        yield batch


class ArrowRows:
    """Reads rows from a memory-mapped file, which stays readable even if a later run deletes it."""

    def __init__(self, path: Path) -> None:
        import pyarrow

        self._batches = list(pyarrow.ipc.open_stream(pyarrow.memory_map(str(path))))
        self._starts = list(accumulate(map(len, self._batches), initial=0))

    def image_paths(self) -> list[str]:
        paths = (batch["images"].flatten().field("path").drop_null() for batch in self._batches)
        return list(dict.fromkeys(path for each in paths for path in each.to_pylist()))

    def row(self, number: int) -> Row:
        """Damage raises ValueError or IndexError."""
        place = bisect_right(self._starts, number) - 1
        found = self._batches[place].slice(number - self._starts[place], 1)
        found.validate(full=True)
        *lists, checksum, images = (column[0] for column in found.columns)
        row = np.stack([np.from_dlpack(each.values) for each in lists])
        if zlib.crc32(row.tobytes()) != checksum.as_py():
            raise ValueError("the checksum differs")
        return Row(row, tuple(ImageFile(**image) for image in images.as_py()))
