"""Dealing the rows of a batch to the dp ranks, and to their micro-batches."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autopar.errors import InputError
from autopar.options.parallelism import LOOPED
from autopar.parallel.mesh import Mesh
from autopar.plan.plan import Plan


@dataclass(frozen=True)
class Deal:
    """Which rows of the whole batch this dp rank runs. Each rank runs consecutive rows."""

    own: range
    total: int
    most: int  # The number of rows of the dp rank that has the most.
    given: range  # The rows that the caller passed on this rank: all of them, or its own.
    is_whole: bool  # Every rank was given the whole batch.


def deal_rows(batch: Mapping[str, Any], rows: int, mesh: Mesh, *, unit: int = 1, usual: int = -1) -> Deal:
    """Finds out whether the dp ranks were given one whole batch or a part each, and deals it. Collective.

    A whole batch is dealt in runs of `unit` rows. If every rank has the `usual` number of rows, they are
    taken for parts without a comparison. That is for a mean loss, to which copies make no difference.
    """
    counts = _of_each_dp_rank(rows, mesh)
    if not sum(counts):
        raise InputError("the batch has no rows")
    is_whole = mesh.dp.size == 1 or (
        set(counts) == {rows} and rows != usual and len(set(_of_each_dp_rank(_checksum(batch), mesh))) == 1
    )
    if uneven := [count for count in counts if count % unit]:
        raise InputError(f"the batch has {uneven[0]} rows, which is no multiple of group_size, {unit}")
    if is_whole:
        each, more = divmod(rows // unit, mesh.dp.size)
        counts = [(each + (rank < more)) * unit for rank in range(mesh.dp.size)]
    start = sum(counts[: mesh.dp.rank])
    own = range(start, start + counts[mesh.dp.rank])
    return Deal(own, sum(counts), max(counts), range(rows) if is_whole else own, is_whole)


def count_micro_batches(rows: int, plan: Plan, global_batch_size: int) -> int:
    """Returns how many micro-batches every dp rank runs, if the fullest has `rows` rows.

    A pipeline runs at most the planned number at a time, and its last run needs as many as its schedule does.
    """
    needed = -(-rows // plan.micro_batch_size)
    planned, ranks = plan.micro_batches(global_batch_size), plan.pp_size
    rest = needed % planned
    if ranks == 1 or not rest:
        return needed
    least = {"1f1b": ranks, "dualpipev": 2 * ranks}.get(plan.pp_schedule, 1)
    last_run = -(-rest // ranks) * ranks if plan.pp_schedule in LOOPED else rest
    return needed - rest + min(max(last_run, least), planned)


def is_column(value: Any, rows: int) -> bool:
    """Whether a batch's value has one entry for each row."""
    is_sized = isinstance(value, list | tuple) or bool(getattr(value, "ndim", 0))
    return is_sized and len(value) == rows


def select_rows(batch: Mapping[str, Any], rows: int, chosen: range) -> dict[str, Any]:
    """Returns some rows of a batch. A value that is not indexed by row is kept as it is."""
    return {
        key: value[chosen.start : chosen.stop] if is_column(value, rows) else value
        for key, value in batch.items()
    }


def _of_each_dp_rank(number: int, mesh: Mesh) -> list[int]:
    if mesh.dp.size == 1:
        return [number]
    numbers = torch.zeros(mesh.dp.size, dtype=torch.long, device=mesh.device)
    numbers[mesh.dp.rank] = number
    return mesh.dp.all_reduce_no_grad(numbers).tolist()


def _checksum(batch: Mapping[str, Any]) -> int:
    checksum = 0
    for _, value in sorted(batch.items(), key=lambda item: item[0]):
        if isinstance(value, Tensor) and value.numel():
            flat = value.detach().cpu().contiguous().view(-1)
            checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return checksum
