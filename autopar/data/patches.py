"""How many patches, which are the vision tower's tokens, the rows of a job have."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.data.census import census_of
from autopar.errors import InputError
from autopar.graph.cache import graph_of
from autopar.graph.records import ModelGraph
from autopar.models.images import reads_images


@dataclass(frozen=True, eq=False)
class Patches:
    """The distribution of the number of patches in a training sequence."""

    values: np.ndarray  # Each number that occurs, in rising order.
    shares: np.ndarray  # The share of the sequences that have each.
    most: int  # No sequence that was read has more, in training or validation.

    @property
    def mean(self) -> float:
        return float(self.values @ self.shares)

    def most_of(self, rows: int) -> float:
        """Returns the expected number in the fullest of this many random rows."""
        return float(self.values @ np.diff(np.minimum(self.shares.cumsum(), 1) ** rows, prepend=0))


def patches_of(job: Job) -> Patches | None:
    """Returns None unless the job's data is known to have images. `training.vision_tokens` overrides them."""
    if not reads_images(job):
        return None
    vocab_size = vocab_size_of(job)
    training, validation = (_counted(job, vocab_size, is_validation) for is_validation in (False, True))
    most = max([0, *training, *validation])
    if not (most and training):
        return None
    if stated := job.training.vision_tokens:
        return Patches(np.array([stated]), np.ones(1), max(stated, most))
    values, counts = np.array(sorted(training.items())).T
    return Patches(values, counts / counts.sum(), most)


def with_images(job: Job) -> Job:
    """Returns the job from which the model is built. If its data has images, it states `vision_tokens`."""
    patches = None if job.training.vision_tokens else patches_of(job)
    return with_values(job, {"training.vision_tokens": patches.most}) if patches else job


def graph_for_data(job: Job, conditions: Mapping[str, bool] | None = None) -> ModelGraph:
    """Returns the graph of the job's model, which has its tower in use if the data has images."""
    try:
        return graph_of(with_images(job), conditions)
    except InputError as error:
        if reads_images(job):  # Unread images may be why a key that names the tower matches nothing.
            try:
                census_of(job, vocab_size_of(job))
            except InputError as cause:
                raise (
                    error if str(cause) == str(error) else InputError(f"{cause}. Besides, {error}")
                ) from None
        raise


def vocab_size_of(job: Job) -> int:
    """Needs no rows. Keys that name modules are left out, as the rows decide whether there is a tower."""
    naming = (
        "training.freeze",
        "training.lora",
        "training.vision_tokens",
        "plan_overrides",
        "model.op_counts",
    )
    return graph_of(with_values(job, dict.fromkeys(naming)) if reads_images(job) else job).vocab_size


def _counted(job: Job, vocab_size: int, validation: bool) -> dict[int, int]:
    """Counts the documents by their patches. Rows that cannot be read are reported when they are indexed."""
    counts: dict[int, int] = {}
    if validation and not job.data.has_validation:
        return counts
    with suppress(InputError):
        census, seq_len = census_of(job, vocab_size, validation), job.training.seq_len
        counts[0] = sum(count for *_, count in census.documents)
        for length, tokens, patches, count in census.images:
            counts[0] -= count
            if length <= seq_len or job.data.too_long != "drop":
                kept = patches * min(tokens, seq_len) // tokens
                counts[kept] = counts.get(kept, 0) + count
    return {patches: count for patches, count in counts.items() if count}
