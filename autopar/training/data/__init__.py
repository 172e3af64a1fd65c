"""A job's rows: read, tokenized and indexed once, then served by step."""

from autopar.training.data.batches import Batches

__all__ = ["Batches"]
