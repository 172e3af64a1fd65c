"""Pricing a layout's plans one and all, as a check on the solver that needs no bound."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from autopar.config.choices import RECOMPUTE_MODES
from autopar.cost.ranks import Pipelines, step_s
from autopar.search.splits import RankRows, Splits, layer_units, rank_rows

_MOST_DEPTHS = 32


@dataclass(frozen=True)
class Fastest:
    """Among `count` distinct plans. The time is infinite where none fits."""

    count: int
    step_time_s: float
    point: int
    split: tuple[int, ...]
    modes: tuple[str, ...]


def enumerated(
    pipelines: Pipelines, limit_bytes: float, stated: Splits | None, stacks: list[tuple[str, ...] | None]
) -> Iterator[Fastest]:
    """Of every point and listed split, under each stack of modes.

    A free stack stands for no recomputation, and for each mode on every stage's first k layers of a kind.
    """
    kinds = tuple(pipelines.parts.of_layer.tolist())
    for stack in stacks:
        modes = stack or ("none",) * len(kinds)
        rows = rank_rows(pipelines.schedule, layer_units(kinds, modes), pipelines.parts.layer_kinds, stated)
        times_s = _times_s(
            replace(pipelines, may_defer=set(modes) == {"none"}), limit_bytes, rows, rows.counts
        )
        split, _, point = np.unravel_index(times_s.argmin(), times_s.shape)
        layers = tuple(rows.splits[split].tolist())
        yield Fastest(times_s.size, float(times_s.min()), pipelines.point[point], layers, modes)
        if stack is None:
            yield _by_depth(replace(pipelines, may_defer=False), limit_bytes, rows)


def _by_depth(pipelines: Pipelines, limit_bytes: float, rows: RankRows) -> Fastest:
    kinds = pipelines.parts.layer_kinds
    held = rows.counts[:, :, :kinds, 0]
    longest = held.max((1, 2))[rows.row_of].max(1)
    depths = np.unique(np.linspace(longest.max(), 1, _MOST_DEPTHS).round())
    redone = np.minimum(held[:, None], depths[:, None, None])
    counts = np.tile(rows.counts[:, None, None], (1, 2, len(depths), 1, 1, 1))
    for mode in (1, 2):
        counts[:, mode - 1, :, :, :kinds, 0] -= redone
        counts[:, mode - 1, :, :, :kinds, mode] = redone
    times_s = _times_s(pipelines, limit_bytes, rows, counts.reshape(-1, *rows.counts.shape[1:]))
    split, option, point = np.unravel_index(times_s.argmin(), times_s.shape)
    mode, depth = divmod(int(option), len(depths))
    layers = tuple(rows.splits[split].tolist())
    # Past a split's longest stage, a greater depth gives the same plan again.
    distinct = 2 * int((depths.searchsorted(longest) + 1).sum()) * len(pipelines.point)
    modes = _first_of_each_stage(pipelines.parts.of_layer, layers, depths[depth], RECOMPUTE_MODES[mode + 1])
    return Fastest(distinct, float(times_s.min()), pipelines.point[point], layers, modes)


def _times_s(pipelines: Pipelines, limit_bytes: float, rows: RankRows, counts: np.ndarray) -> np.ndarray:
    """[split, option, point], where `counts` has each row's options side by side."""
    rank = np.repeat(rows.rank, len(counts) // len(rows.rank))
    own_s, wait_s = pipelines.times_s(counts)
    own_s[pipelines.tensor_bytes(rank, counts) > limit_bytes] = np.inf
    shape = len(rows.rank), -1, len(pipelines.point)
    return step_s(*(np.moveaxis(figure.reshape(shape)[rows.row_of], 1, -1) for figure in (own_s, wait_s)))


def _first_of_each_stage(kinds: np.ndarray, split: tuple[int, ...], depth: int, mode: str) -> tuple[str, ...]:
    modes = []
    for stage in np.split(kinds, np.cumsum(split)[:-1]):
        seen = [0] * (kinds.max() + 1)
        for kind in stage.tolist():
            seen[kind] += 1
            modes.append(mode if seen[kind] <= depth else "none")
    return tuple(modes)
