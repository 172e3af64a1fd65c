"""Token rows from a JSON Lines file, in an order that no plan changes."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from autopar.config.job import Job
from autopar.errors import InputError
from autopar.parallel.batch import IGNORED


class Batches:
    def __init__(self, job: Job, vocab_size: int) -> None:
        self.job, self.vocab_size = job, vocab_size
        self.path = Path(job.data.path) if job.data.path else None
        self.lines: list[tuple[int, int]] = []  # each row's line number and offset
        if self.path:
            self._index(self.path)

    def _index(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                offset = 0
                for number, line in enumerate(file, 1):
                    if line.strip():
                        self._parse(line, number)
                        self.lines.append((number, offset))
                    offset += len(line)
        except OSError as error:
            raise InputError(f"cannot read data.path {path}: {error.strerror}") from None
        if not self.lines:
            raise InputError(f"data.path {path} has no rows")

    def _parse(self, line: bytes, number: int) -> tuple[list[int], list[int]]:
        where = f"{self.path}, line {number}"
        try:
            row = json.loads(line)
        except ValueError as error:
            raise InputError(f"{where} is not JSON: {error}") from None
        if not isinstance(row, dict) or not self._are_ids(row.get("input_ids")):
            raise InputError(f"{where} needs input_ids: a list of whole numbers from 0 to {self.vocab_size - 1}")
        labels = row.get("labels", row["input_ids"])
        if not self._are_ids(labels, IGNORED) or len(labels) != len(row["input_ids"]):
            raise InputError(f"{where}: labels needs a token id, or {IGNORED}, for each of input_ids")
        return row["input_ids"][: self.job.training.seq_len], labels[: self.job.training.seq_len]

    def _are_ids(self, ids: Any, other: int = 0) -> bool:
        is_list = isinstance(ids, list) and bool(ids)
        return is_list and all(type(item) is int and (0 <= item < self.vocab_size or item == other) for item in ids)

    def at(self, step: int, dp_rank: int, dp_size: int) -> dict[str, Tensor]:
        """This dp rank's rows of a step, which counts from 0."""
        training = self.job.training
        count = training.global_batch_size // dp_size
        first = step * training.global_batch_size + dp_rank * count
        input_ids = torch.zeros(count, training.seq_len, dtype=torch.long)
        labels, is_real = torch.full_like(input_ids, IGNORED), torch.zeros_like(input_ids)
        for row in range(count):
            ids, targets = self._row(first + row)
            input_ids[row, : len(ids)], labels[row, : len(ids)] = torch.tensor(ids), torch.tensor(targets)
            is_real[row, : len(ids)] = 1
        return {"input_ids": input_ids, "labels": labels, "attention_mask": is_real}

    def _row(self, position: int) -> tuple[list[int], list[int]]:
        training = self.job.training
        if self.path is None:
            ids = np.random.default_rng((training.seed, position)).integers(self.vocab_size, size=training.seq_len)
            return ids.tolist(), ids.tolist()
        epoch, index = divmod(position, len(self.lines))
        if self.job.data.shuffle:
            index = int(np.random.default_rng((training.seed, epoch)).permutation(len(self.lines))[index])
        number, offset = self.lines[index]
        with self.path.open("rb") as file:
            file.seek(offset)
            return self._parse(file.readline(), number)
