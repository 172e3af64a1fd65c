"""The number of steps that `training.epochs` stands for."""

import math
from fractions import Fraction

from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.data.index import index_of
from autopar.data.patches import vocab_size_of
from autopar.data.sources import job_source
from autopar.data.tokenizer import JobTokenizer
from autopar.errors import InputError


def steps_of(job: Job, sequences: int | None = None) -> int:
    """Returns the number of steps that the job trains for.

    With `training.epochs`, that depends on the number of `sequences` in one pass over the data. Unless the
    caller knows it, the data's index is found or built. The last step is filled from the next pass.
    """
    training = job.training
    if training.epochs is None:
        return training.steps
    sequences = sequences or _count_sequences(job)
    # As a float, 1.1 epochs of 10 steps would come to 12 steps.
    return math.ceil(Fraction(str(training.epochs)) * sequences / training.global_batch_size)


def with_steps(job: Job, sequences: int | None = None) -> Job:
    """Returns the job with `training.steps` in the place of `training.epochs`, if it states those."""
    if job.training.epochs is None:
        return job
    return with_values(job, {"training.steps": steps_of(job, sequences), "training.epochs": None})


def _count_sequences(job: Job) -> int:
    try:
        source = job_source(job)
        if source is None:
            raise InputError("synthetic tokens have no end")
        return index_of(source, job, vocab_size_of(job), JobTokenizer(job)).summary.rows
    except InputError as error:
        raise InputError(
            f"training.epochs is {job.training.epochs:g}, but the data's rows cannot be counted: {error}. "
            "Or state training.steps instead"
        ) from None
