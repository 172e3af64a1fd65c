"""Each step's batch, in an order that no plan changes."""

import hashlib
from typing import TYPE_CHECKING

import numpy as np

from autopar.config.job import Job
from autopar.data.arrow_rows import Row
from autopar.data.census import record_census
from autopar.data.documents import IGNORED
from autopar.data.fitting import check_losses
from autopar.data.images import ImageFile, Pixels
from autopar.data.index import ROWS_VERSION, Index, index_of
from autopar.data.random_images import sizes_of_row, with_random_images
from autopar.data.sources import job_source
from autopar.data.tokenizer import JobTokenizer
from autopar.graph.cache import digest
from autopar.models.configs import load_config
from autopar.models.images import takes_images

if TYPE_CHECKING:  # Planning imports this package, and must not import torch.
    from torch import Tensor

_SHUFFLE_ROUNDS = 8


class Batches:
    """The job's batches, each a pure function of its step. It is made before launch, to report bad rows."""

    def __init__(
        self,
        job: Job,
        vocab_size: int,
        validation: bool = False,
        rows_version: int = ROWS_VERSION,
        date: str | None = None,
    ) -> None:
        training = job.training
        self._vocab_size, self._seq_len, self._seed = vocab_size, training.seq_len, training.seed
        self._batch_size, self._is_validation = training.global_batch_size, validation
        self._is_shuffled = job.data.shuffle and not validation
        self._index: Index | None = None
        self._pixels: Pixels | None = None
        self._patches = training.vision_tokens
        self._image_config = None  # The model's config, where synthetic rows have images.
        # A saved model needs these two to be used as it was trained.
        self.stop_ids: tuple[int, ...] = ()  # the tokens that end learned answers
        self.chat_template: str | None = None  # the text of `data.chat_template`
        is_version_1 = rows_version == 1
        source = job_source(job, validation, is_version_1)
        if source is None:
            self._image_config = load_config(job.model) if takes_images(job) else None
            self.fingerprint = digest(["synthetic", vocab_size, self._seq_len, self._seed, self._batch_size])
            return
        tokenizer = JobTokenizer(job, date)
        self._index = index_of(source, job, vocab_size, tokenizer, rows_version)
        summary = self._index.summary
        if not is_version_1:
            record_census(job, vocab_size, validation, summary.documents, summary.images)
        self._pixels = tokenizer.processor.pixels if summary.images else None
        check_losses(self._index.summary.totals, source.name, job, may_refuse=not is_version_1)
        self.stop_ids = tuple(self._index.summary.totals.stop_ids)
        if job.data.chat_template:
            self.chat_template = tokenizer.load().chat_template
        order = self._seed if self._is_shuffled else None
        self.fingerprint = digest([self._index.summary.digest, order, self._batch_size])

    @property
    def is_dated(self) -> bool:
        """Whether another date may give other rows."""
        return self._index is not None and self._index.summary.is_dated

    @property
    def sequences(self) -> int | None:
        """The number of sequences in one pass over the rows, or None for synthetic tokens."""
        return None if self._index is None else self._index.summary.rows

    def __len__(self) -> int:
        """The number of steps in one pass over the rows, or 0 for synthetic tokens."""
        return 0 if self._index is None else -(-self._index.summary.rows // self._batch_size)

    def at(self, step: int, dp_rank: int, dp_size: int) -> dict[str, "Tensor"]:
        """This dp rank's rows of a step, which counts from 0."""
        import torch

        count = self._batch_size // dp_size
        first = step * self._batch_size + dp_rank * count
        input_ids, positions, is_real = np.zeros((3, count, self._seq_len), dtype=np.int64)
        labels = np.full_like(input_ids, IGNORED)
        images: list[ImageFile] = []
        for place in range(count):
            row = self._row(first + place)
            for target, values in zip((input_ids, labels, positions), row.tokens, strict=False):
                target[place, : len(values)] = values
            is_real[place, : row.tokens.shape[1]] = 1
            images += row.images
        batch = {"input_ids": input_ids, "labels": labels, "attention_mask": is_real}
        if self._index and self._index.summary.is_packed:
            batch["position_ids"] = positions
        if self._pixels and images:
            batch |= self._pixels.of_batch(images, np.where(is_real, input_ids, IGNORED))
        if config := self._image_config:
            sizes = [sizes_of_row(config, self._patches, first + place) for place in range(count)]
            batch = with_random_images(config, batch, sizes, self._seed, first)
        return {key: torch.from_numpy(values) for key, values in batch.items()}

    def _row(self, position: int) -> Row:
        if self._index is None:
            ids = np.random.default_rng((self._seed, position)).integers(self._vocab_size, size=self._seq_len)
            return Row(np.stack([ids, ids]))
        rows = self._index.summary.rows
        epoch, place = divmod(position, rows)
        if epoch and self._is_validation:
            return Row(np.array([[0], [IGNORED]]))  # one token, so that no mean over a row divides by zero
        return self._index.row(shuffled(place, rows, self._seed, epoch) if self._is_shuffled else place)


def shuffled(place: int, count: int, seed: int, epoch: int) -> int:
    """One entry of a permutation of `count` places: a Feistel network, repeated until it lands in range."""
    bits = max((count.bit_length() + 1) // 2, 3)  # narrower halves favour some orders
    mask = (1 << bits) - 1
    while True:
        left, right = place >> bits, place & mask
        for turn in range(_SHUFFLE_ROUNDS):
            noise = hashlib.blake2b(f"{seed} {epoch} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise) & mask)
        place = left << bits | right
        if place < count:
            return place
