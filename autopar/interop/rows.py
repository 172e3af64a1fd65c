"""The job's tokenized rows as Parquet files, for the trainers that take `input_ids` and `labels`.

Each trainer has its own chat masking, truncation, packing and order. Handing it the finished rows, in the
order of the run, makes it learn exactly what `autopar data` shows.
"""

import hashlib
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from autopar.data import Batches
from autopar.data.documents import IGNORED
from autopar.errors import InputError
from autopar.interop.run_settings import output_folder
from autopar.interop.target import Export

_TOKENS_PER_GROUP = 1 << 22  # Bounds the memory of writing and of reading one Parquet row group.


@dataclass(frozen=True)
class Rows:
    training: Path
    validation: Path | None
    stop_ids: tuple[int, ...]  # The tokens that end learned answers.
    chat_template: str | None  # The text of `data.chat_template`.


def written_rows(export: Export) -> Rows | None:
    """Writes the rows beneath the job's output folder. Returns None if the job has no data to read."""
    job, vocab_size = export.job, export.workload.graph.vocab_size
    if not (job.data.path or job.data.dataset):
        return None

    batches, validation = Batches(job, vocab_size), None
    training = _write(export, "training", _rows(batches, job.training.steps))
    if job.data.has_validation:
        held_out = Batches(job, vocab_size, validation=True)
        steps = min(len(held_out), job.training.validation_steps or len(held_out))
        # The last batch is filled up with rows of one token.
        rows = (row for row in _rows(held_out, steps) if len(row["input_ids"]) > 1)
        validation = _write(export, "validation", rows)
    export.notes.append(f"the export reads its tokenized rows from {training.parent}, which now holds them")
    return Rows(training, validation, batches.stop_ids, batches.chat_template)


def _rows(batches: Batches, steps: int) -> Iterator[dict[str, Any]]:
    for step in range(steps):
        batch = {key: values.numpy() for key, values in batches.at(step, 0, 1).items()}
        for place, length in enumerate(batch["attention_mask"].sum(axis=1)):
            row = {key: values[place, :length] for key, values in batch.items()}
            # Nothing predicts a first token, but Trainer would count its label when it averages the loss.
            row["labels"][0] = IGNORED
            yield row


def _write(export: Export, kind: str, rows: Iterator[dict[str, Any]]) -> Path:
    """The file is named after its content, so that it never replaces the rows of an earlier export."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    job = export.job
    folder, group_rows = output_folder(job, "rows"), max(_TOKENS_PER_GROUP // job.training.seq_len, 1)
    columns = ["input_ids", "labels", "attention_mask", *["position_ids"] * job.data.packing]
    schema = pa.schema([(name, pa.list_(pa.int32())) for name in columns])
    partial = folder / f"{uuid.uuid4().hex}.partial"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with pq.ParquetWriter(partial, schema) as writer:
                while group := list(islice(rows, group_rows)):
                    writer.write_table(pa.Table.from_pylist(group, schema))
            with partial.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            return partial.replace(folder / f"{kind}-{digest[:16]}.parquet")
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot write the tokenized rows in {folder}: {error.strerror}; "
            "set training.output_dir to a writable folder"
        ) from None
