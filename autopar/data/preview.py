"""A job's first rows as the model sees them, and the totals of all its rows."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import groupby, islice
from typing import Any

import numpy as np

from autopar.config.job import Job
from autopar.data.census import record_census
from autopar.data.documents import IGNORED, Document, documents
from autopar.data.fitting import Totals, count_learned, sequences_of
from autopar.data.index import index_of
from autopar.data.patches import vocab_size_of
from autopar.data.sources import job_source
from autopar.data.tokenizer import JobTokenizer
from autopar.errors import InputError
from autopar.weights.companions import tokenizer_name


@dataclass(frozen=True)
class Preview:
    source: str
    seq_len: int
    sequences: int  # in one pass over the data, after packing
    steps: int  # of one pass
    totals: Totals
    stop_tokens: list[str]
    rows: list[dict[str, Any]]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def preview_of(job: Job, count: int, validation: bool = False) -> Preview:
    """Previews the first rows. It builds the index that training then uses, so every row is checked."""
    source = job_source(job, validation)
    if source is None:
        raise InputError("data.synthetic is on, so there are no rows to show; set data.path or data.dataset")
    vocab_size, tokenizer = vocab_size_of(job), JobTokenizer(job)
    summary = index_of(source, job, vocab_size, tokenizer).summary
    record_census(job, vocab_size, validation, summary.documents, summary.images)
    decoder = None
    if tokenizer_name(job):
        try:
            decoder = tokenizer.load()
        except InputError:  # rows of ids need no tokenizer, and are then shown as numbers
            if summary.tokenizer or job.data.tokenizer:
                raise
    shown = documents(islice(source.rows(), count), tokenizer, vocab_size, folder=source.folder)
    return Preview(
        source=source.name,
        seq_len=job.training.seq_len,
        sequences=summary.rows,
        steps=-(-summary.rows // job.training.global_batch_size),
        totals=summary.totals,
        stop_tokens=[_decoded([token], decoder) for token in summary.totals.stop_ids],
        rows=[row for document in shown for row in _described(document, job, decoder)],
    )


def _described(document: Document, job: Job, decoder: Any) -> Iterator[dict[str, Any]]:
    sequences = sequences_of(document, job) or [document.tokens[:, :0]]
    cut = max(document.tokens.shape[1] - sum(each.shape[1] for each in sequences), 0)
    for sequence in sequences:
        is_learned = (sequence[1] != IGNORED) & (np.arange(sequence.shape[1]) > 0)
        runs = groupby(zip(sequence[0].tolist(), is_learned.tolist(), strict=True), key=lambda pair: pair[1])
        yield {
            "where": document.where,
            "tokens": sequence.shape[1],
            "tokens_learned": count_learned(sequence),
            "tokens_cut": cut,
            "spans": [
                {"text": _decoded([token for token, _ in run], decoder), "learned": learned}
                for learned, run in runs
            ],
            "input_ids": sequence[0].tolist(),
            "labels": sequence[1].tolist(),
        }


def _decoded(ids: list[int], decoder: Any) -> str:
    if decoder is None:
        return f" {' '.join(map(str, ids))} "
    return decoder.decode(ids, clean_up_tokenization_spaces=False)
