"""Fitting documents into sequences of `training.seq_len`, and counting what that loses."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from autopar.config.job import Job
from autopar.data.arrow_rows import Row
from autopar.data.documents import IGNORED, Document
from autopar.errors import AutoparWarning, InputError

OPEN_PACKS = 16
MOST_LOST_UNASKED = 0.05  # of the tokens to learn
_QUANTILES = {"shortest": 0.0, "median": 0.5, "p95": 0.95, "longest": 1.0}


@dataclass
class Totals:
    rows: int = 0  # of the source
    documents: int = 0
    lengths: dict[str, int] = field(default_factory=dict)  # of documents, before they are fitted
    tokens: int = 0  # that the model reads, without padding
    tokens_learned: int = 0
    tokens_cut: int = 0
    tokens_to_learn_cut: int = 0
    texts_split: int = 0
    too_long: int = 0  # documents that were truncated or dropped
    longest_cut: int = 0
    without_targets: int = 0  # documents that are left with no token to learn
    stop_ids: list[int] = field(default_factory=list)  # the tokens that end learned answers
    images: int = 0  # that the model reads
    image_tokens: int = 0


def count_learned(tokens: np.ndarray) -> int:
    """Counts the labels that give a loss. Nothing predicts the first token, whatever its label."""
    return int((tokens[1, 1:] != IGNORED).sum())


def sequences_of(document: Document, job: Job, is_version_1: bool = False) -> list[np.ndarray]:
    """What the model reads of a document, before packing."""
    tokens, seq_len = document.tokens, job.training.seq_len
    if tokens.shape[1] <= seq_len or is_version_1 or (seq_len == 1 and not document.images):
        return [tokens[:, :seq_len]]
    if not document.is_text:
        kept = document.cut(seq_len).tokens
        return [kept] if kept.size and job.data.too_long != "drop" else []
    # A piece starts with the last token of the one before, so that every token is predicted once.
    starts = range(0, tokens.shape[1] - 1, seq_len - 1)
    pieces = [tokens[:, start : start + seq_len].copy() for start in starts]
    for piece in pieces[1:]:
        piece[1, 0] = IGNORED
    return pieces


def fitted(documents: Iterable[Document], job: Job, totals: Totals, is_version_1: bool) -> Iterator[Row]:
    """The documents' sequences. Once they are all read, `totals` is complete."""
    lengths: Counter[int] = Counter()
    stop_ids: set[int] = set()
    where = None
    for document in documents:
        sequences, length = sequences_of(document, job, is_version_1), document.tokens.shape[1]
        kept, learned = sum(each.shape[1] for each in sequences), sum(map(count_learned, sequences))
        totals.rows += document.where != where
        totals.documents += 1
        totals.tokens += kept
        totals.tokens_learned += learned
        totals.texts_split += len(sequences) > 1
        totals.without_targets += bool(sequences) and not learned
        if kept < length:
            totals.too_long += 1
            totals.tokens_cut += length - kept
            totals.tokens_to_learn_cut += count_learned(document.tokens) - learned
            totals.longest_cut = max(totals.longest_cut, length)
        lengths[length] += 1
        stop_ids |= document.stop_ids
        where = document.where
        images = [image for _, image in document.cut(kept).images] if document.images else []
        totals.images += len(images)
        totals.image_tokens += sum(image.tokens for image in images)
        yield from (Row(each, tuple(image.file for image in images)) for each in sequences)
    totals.stop_ids = sorted(stop_ids)
    if lengths:
        found = np.quantile(
            list(lengths), list(_QUANTILES.values()), weights=list(lengths.values()), method="inverted_cdf"
        )
        totals.lengths = dict(zip(_QUANTILES, map(int, found), strict=True))


def packed(sequences: Iterator[np.ndarray], seq_len: int) -> Iterator[np.ndarray]:
    """Packs sequences by first fit: each goes whole into the first open pack that has room."""
    packs: list[list[np.ndarray]] = []
    rooms: list[int] = []
    for sequence in sequences:
        length = sequence.shape[1]
        place = next((place for place, room in enumerate(rooms) if room >= length), len(packs))
        if place == len(packs):
            packs.append([])
            rooms.append(seq_len)
        packs[place].append(np.vstack([sequence, np.arange(length)]))
        rooms[place] -= length
        if len(packs) > OPEN_PACKS:
            del rooms[0]
            yield np.hstack(packs.pop(0))
    yield from map(np.hstack, packs)


def check_losses(totals: Totals, name: str, job: Job, may_refuse: bool = True) -> None:
    """Refuses data that teaches nothing, or loses many tokens unless the job allows it. Warns of fewer."""
    lost, to_learn = totals.tokens_to_learn_cut, totals.tokens_learned + totals.tokens_to_learn_cut
    long_rows = (
        f"{totals.too_long:,} of {totals.documents:,} rows are longer than training.seq_len "
        f"({job.training.seq_len:,})"
    )
    loss = f"{lost:,} of the {to_learn:,} tokens to learn ({lost / max(to_learn, 1):.1%})"
    longer = f"set training.seq_len to {totals.longest_cut} or more, which holds them all"
    if may_refuse and not totals.tokens_learned:
        if lost:
            raise InputError(f"{name}: {long_rows}, which leaves no token to learn; {longer}")
        raise InputError(f"{name} has no token to learn: every row is masked or is a single token")
    if may_refuse and job.data.too_long == "auto" and lost > MOST_LOST_UNASKED * to_learn:
        raise InputError(
            f"{name}: {long_rows}, and cutting them would lose {loss}; {longer}, "
            "or set data.too_long to truncate or drop"
        )
    notes = []
    if totals.too_long:
        fate = "dropped" if job.data.too_long == "drop" and may_refuse else "truncated"
        notes.append(f"{long_rows} and are {fate}, which loses {loss}")
    if totals.without_targets:
        notes.append(f"{totals.without_targets:,} of {totals.documents:,} rows have no token to predict")
    if notes:
        warnings.warn(f"{name}: {'; '.join(notes)}", AutoparWarning, stacklevel=3)
