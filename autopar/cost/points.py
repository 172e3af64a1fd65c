"""Many plans at once, without their schedule, split and recomputation."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Points:
    """Columns [plans, 1] under a Plan's names, so that they broadcast against rows of ops or parts."""

    dp_size: np.ndarray
    dp_shard_size: np.ndarray
    zero_stage: np.ndarray
    tp_size: np.ndarray
    cp_size: np.ndarray
    cp_method: np.ndarray
    ep_size: np.ndarray
    pp_size: np.ndarray
    sequence_parallel: np.ndarray
    loss_parallel: np.ndarray
    micro_batch_size: np.ndarray

    @classmethod
    def of(cls, columns: Mapping[str, Any]) -> "Points":
        return cls(*(np.asarray(columns[field.name]).reshape(-1, 1) for field in fields(cls)))

    def __len__(self) -> int:
        return len(self.dp_size)

    def take(self, rows: np.ndarray) -> "Points":
        return Points(*(column[rows] for column in vars(self).values()))

    def distinct(self, *names: str) -> tuple["Points", np.ndarray]:
        """One point for each combination of these columns, and each point's place among those."""
        code = np.zeros(len(self), np.int64)
        for name in names if len(self) > 1 else ():
            values, index = np.unique(getattr(self, name)[:, 0], return_inverse=True)
            code = code * len(values) + index
        _, first, place = np.unique(code, return_index=True, return_inverse=True)
        return self.take(first), place

    def row(self, index: int) -> dict[str, Any]:
        return {name: column[index, 0].item() for name, column in vars(self).items()}


@dataclass(frozen=True)
class Variants(Points):
    """One plan under rival assumptions: of the experts' load, or of hardware whose figures are columns."""

    expert_imbalance: np.ndarray

    @classmethod
    def under(cls, plan: Any, imbalances: np.ndarray) -> "Variants":
        same = Points.of(vars(plan)).take(np.zeros(len(imbalances), int))
        return cls(**vars(same), expert_imbalance=imbalances.reshape(-1, 1))

    def distinct(self, *names: str) -> tuple[Points, np.ndarray]:
        return self, np.arange(len(self))
