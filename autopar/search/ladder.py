"""Bounds for the recomputation knapsack, from its steps in order of seconds for each byte saved."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

FULL, SELECTIVE = 2, 1
_ROUNDING_BYTES = 1


class Step(NamedTuple):
    """Moving one layer of a kind to a heavier mode."""

    kind: int
    saves_bytes: float
    costs_s: float


def steps_of(saves: np.ndarray, costs_s: np.ndarray, heaviest: dict[int, int]) -> list[Step]:
    """Along the lower convex hull of each kind's modes. `saves` and `costs_s` are [kind, mode]."""
    steps = []
    for kind, mode in heaviest.items():
        save, cost_s = saves[kind].tolist(), costs_s[kind].tolist()
        is_on_hull = cost_s[SELECTIVE] * save[mode] < cost_s[mode] * save[SELECTIVE]
        for low, high in pairwise((0, SELECTIVE, mode) if is_on_hull else (0, mode)):
            if save[high] > save[low]:
                steps.append(Step(kind, save[high] - save[low], cost_s[high] - cost_s[low]))
    return sorted(steps, key=lambda step: step.costs_s / step.saves_bytes)


def fractional_s(
    steps: list[Step], layers: np.ndarray, alive: np.ndarray, excess_bytes: np.ndarray
) -> np.ndarray:
    """The cost of saving each row's excess at one moment, if layers could be recomputed in part.

    `layers` is [row, i, kind], and `alive[row, i]` counts the micro-batches in the row's i-th stage.
    """
    kinds, saves_bytes, costs_s = np.array(steps).reshape(-1, 3).T
    each = (alive[..., None] * saves_bytes).reshape(len(alive), alive.shape[1] * len(steps))
    s_per_byte = np.tile(costs_s, alive.shape[1]) / np.maximum(each, 1)
    order = np.arange(len(alive))[:, None], s_per_byte.argsort(1)
    offered = (each * layers[..., kinds.astype(int)].reshape(each.shape))[order]
    taken = np.minimum(np.maximum(excess_bytes[:, None] - offered.cumsum(1) + offered, 0), offered)
    is_hopeless = excess_bytes > offered.sum(1) + _ROUNDING_BYTES
    return np.where(is_hopeless, np.inf, (taken * s_per_byte[order]).sum(1))


class Ladder:
    def __init__(self, saves: np.ndarray, costs_s: np.ndarray, alive: list[np.ndarray]) -> None:
        """`alive[kind]` is [problem, first n layers, moment]."""
        self.saves, self.costs_s, self.alive = saves, costs_s, alive
        self.most_alive = np.max([table[:, :2].max(1) for table in alive], axis=0).clip(1)

    def greedy_s(self, excess_bytes: np.ndarray, totals: np.ndarray, mode: int) -> np.ndarray:
        """For each problem, the cost of one choice that fits."""
        extra_s, problem = np.zeros(len(totals)), np.arange(len(totals))
        for kind, saves_bytes, costs_s in steps_of(
            self.saves, self.costs_s, dict.fromkeys(range(totals.shape[1]), mode)
        ):
            saved = self.alive[kind] * saves_bytes
            count = np.minimum((saved < excess_bytes[:, None]).any(2).sum(1), totals[:, kind])
            extra_s, excess_bytes = extra_s + count * costs_s, excess_bytes - saved[problem, count]
        return np.where(excess_bytes.max(1) <= 0, extra_s, np.inf)

    def least_s(self, problem: np.ndarray, excess_bytes: np.ndarray, heaviest: dict[int, int]) -> np.ndarray:
        """What these kinds must still cost, if layers could be recomputed in part."""
        extra_s = np.zeros(excess_bytes.shape)
        for kind, saves_bytes, costs_s in steps_of(self.saves, self.costs_s, heaviest):
            saved = np.clip(excess_bytes, 0, self.alive[kind][problem, -1] * saves_bytes)
            extra_s, excess_bytes = extra_s + saved * (costs_s / saves_bytes), excess_bytes - saved
        is_hopeless = excess_bytes.max(1) > _ROUNDING_BYTES
        return np.where(is_hopeless, np.inf, (extra_s / self.most_alive[problem]).max(1))
