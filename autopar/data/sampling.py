"""A random sample of a source's rows, at a cost that does not grow with a large source."""

import random
from dataclasses import dataclass
from itertools import islice
from typing import Any

from autopar.data.sources import Source

SAMPLE_ROWS = 5_000
MOST_ROWS_SCANNED = 200_000


@dataclass(frozen=True)
class Sample:
    rows: list[tuple[str, Any]]  # In a random order, so that the first ones are a sample too.
    total: float | None  # The source's rows, counted or estimated; None if they were too many to count.
    is_whole: bool


def sample_of(source: Source) -> Sample:
    """Draws from rows that are spread over the whole source if it offers such, and else from its first."""
    rows, share = source.spread() if source.spread else (source.rows(), 1.0)
    draws, count = random.Random(0), 0
    kept: list[tuple[str, Any]] = []
    for count, row in enumerate(rows if source.spread else islice(rows, MOST_ROWS_SCANNED), 1):
        if count <= SAMPLE_ROWS:
            kept.append(row)
        elif (place := draws.randrange(count)) < SAMPLE_ROWS:
            kept[place] = row
    draws.shuffle(kept)
    is_counted = source.spread is not None or count < MOST_ROWS_SCANNED
    return Sample(kept, count / share if is_counted else None, share == 1 and count <= SAMPLE_ROWS)
