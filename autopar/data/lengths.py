"""The lengths of the sequences that a job trains on, from which a plan's time and memory are priced."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from autopar.config.job import Job
from autopar.data.census import Census, census_of
from autopar.data.fitting import packed
from autopar.errors import InputError
from autopar.graph.cache import digest

_DOCUMENTS_PACKED = 10_000  # Packing this many shows how full the sequences get.


@dataclass(frozen=True, eq=False)
class Lengths:
    """The distribution of the training sequences' lengths in tokens, after splitting, cutting and packing."""

    values: np.ndarray  # Each length that occurs, in rising order.
    shares: np.ndarray  # The share of the sequences that have each.
    longest: int  # No sequence is longer, in training or validation. It is seq_len unless that is known.
    sequences: float | None  # In one epoch; None where the rows were too many to count.
    is_sampled: bool
    tokens_read: float  # In the rows that were read, which may be a sample.
    document_tokens: int | None  # Where documents are packed, the length of the one around an average token.
    images: tuple[tuple[int, ...], ...] = ()  # As the census counts them.

    @property
    def mean(self) -> float:
        return float(self.values @ self.shares)

    @property
    def fingerprint(self) -> str:
        """Equal for lengths that give the same prices."""
        lengths = [self.values.tolist(), self.shares.round(9).tolist(), self.longest, self.document_tokens]
        return digest([*lengths, *self.images])[:16]

    def quantiles(self, count: int) -> np.ndarray:
        """Returns `count` lengths that stand for all, in a random order that is always the same."""
        return _quantiles(self.values, self.shares, count)


def lengths_of(job: Job, vocab_size: int) -> Lengths | str | None:
    """Returns the lengths of the job's data, or the reason why they are unknown, or None without data."""
    data = job.data
    if not (data.path or data.dataset):
        return None
    try:
        training = census_of(job, vocab_size)
    except InputError as error:
        return str(error)
    longest_validation = 0
    if data.has_validation:
        try:
            validation = census_of(job, vocab_size, validation=True)
            longest_validation = job.training.seq_len if validation.is_sampled else validation.longest
        except InputError:
            longest_validation = job.training.seq_len
    drops = data.too_long == "drop"
    return _fitted(training, longest_validation, job.training.seq_len, data.packing, drops)


@lru_cache(maxsize=64)
def _fitted(census: Census, longest_validation: int, seq_len: int, packs: bool, drops: bool) -> Lengths | str:
    lengths, counts = _sequences(census, seq_len, drops)
    if not len(lengths):
        return f"every row is longer than training.seq_len ({seq_len:,}), and is dropped"
    document_tokens = None
    if packs:
        document_tokens = round(counts @ lengths**2 / (counts @ lengths))
        lengths, counts = _packs(lengths, counts, seq_len)
    values, place = np.unique(lengths, return_inverse=True)
    is_known = not (census.is_sampled or packs)
    return Lengths(
        values=values,
        shares=np.bincount(place, counts) / counts.sum(),
        longest=min(max(int(values[-1]), longest_validation), seq_len) if is_known else seq_len,
        sequences=None if census.scale is None else float(counts.sum() * census.scale),
        is_sampled=census.is_sampled,
        tokens_read=float(counts @ lengths),
        document_tokens=document_tokens,
        images=census.images,
    )


def _sequences(census: Census, seq_len: int, drops: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns the lengths that `fitting.sequences_of` gives the documents, and how often each occurs."""
    lengths, is_text, counts = np.array(census.documents, float).T
    is_long = lengths > seq_len
    is_split = is_long & (is_text == 1) & (seq_len > 1)
    # Each piece of a text repeats the last token of the one before.
    full_pieces = np.where(is_split, (lengths - 2) // max(seq_len - 1, 1), 0)
    last = np.minimum(lengths - full_pieces * (seq_len - 1), seq_len)
    kept = np.append(counts * ~(is_long & ~is_split & drops), counts @ full_pieces)
    return np.append(last, seq_len)[kept > 0].astype(int), kept[kept > 0]


def _quantiles(lengths: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    places = weights.cumsum().searchsorted((np.arange(count) + 0.5) * weights.sum() / count)
    return np.random.default_rng(0).permutation(lengths[places])


def _packs(lengths: np.ndarray, counts: np.ndarray, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
    """Packs evenly spaced quantiles of the lengths in a random order, and scales the result up to all."""
    chosen = _quantiles(lengths, counts, int(min(counts.sum(), _DOCUMENTS_PACKED)))
    without_tokens = (np.empty((0, length), int) for length in chosen)
    filled = np.array([pack.shape[1] for pack in packed(without_tokens, seq_len)])
    return filled, np.full(len(filled), counts @ lengths / filled.sum())
