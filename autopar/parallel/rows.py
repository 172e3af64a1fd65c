"""Dealing the rows of a batch to the dp ranks, and to their micro-batches."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autopar.compat.pytorch import tree_leaves
from autopar.errors import InputError
from autopar.options.parallelism import LOOPED
from autopar.parallel.mesh import Mesh
from autopar.plan.plan import Plan

_SAMPLES = 256  # Of each floating-point tensor, for the comparison between ranks.
_ROUNDING = 0.05  # Of a sample's largest value. Ranks may have computed it in 16 bits, by different kernels.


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
    values = [batch[key] for key in sorted(batch)]
    is_whole = mesh.dp.size == 1 or (
        set(counts) == {rows} and rows != usual and len(set(_of_each_dp_rank(_checksum(values), mesh))) == 1
    )
    if uneven := [count for count in counts if count % unit]:
        raise InputError(f"the batch has {uneven[0]} rows, which is no multiple of group_size, {unit}")
    if is_whole:
        each, more = divmod(rows // unit, mesh.dp.size)
        counts = [(each + (rank < more)) * unit for rank in range(mesh.dp.size)]
    start = sum(counts[: mesh.dp.rank])
    own = range(start, start + counts[mesh.dp.rank])
    return Deal(own, sum(counts), max(counts), range(rows) if is_whole else own, is_whole)


def check_ranks_agree(batch: Mapping[str, Any], mesh: Mesh) -> None:
    """Refuses a batch that differs between the tp, cp or pp ranks that run the same rows. Collective.

    Each would compute its part of the model on other data, and the gradients would be those of no batch.
    """
    if mesh.dp.size == mesh.world.size:
        return
    own = _fingerprint(batch).to(mesh.device)
    extremes = torch.stack([own, -own])
    for axis in (mesh.tp, mesh.cp, mesh.pp):
        extremes = axis.all_reduce_no_grad(extremes, dist.ReduceOp.MAX)
    if mesh.dp.all_reduce_no_grad(extremes.sum(0).max(), dist.ReduceOp.MAX) > _ROUNDING:
        raise InputError(
            "ranks with the same dp_rank were given different batches, but they run the same rows together. "
            "Seed any shuffling and noise alike on them, and split the data by dp_rank and dp_size, "
            "not by the process's rank"
        )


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


def _fingerprint(batch: Mapping[str, Any]) -> Tensor:
    """Returns a sample of the floating-point tensors, and last a checksum of the others and of all shapes."""
    leaves = tree_leaves([batch[key] for key in sorted(batch)])
    tensors = [leaf.detach() for leaf in leaves if isinstance(leaf, Tensor) and leaf.numel()]
    exact = [torch.tensor([size for tensor in tensors for size in tensor.shape], device="cpu")]
    # Fixed strides could meet only one column. Multiples of the golden ratio spread over any shape.
    places = torch.arange(_SAMPLES, dtype=torch.float64, device="cpu") * (5**0.5 - 1) / 2 % 1
    samples = torch.zeros_like(places)
    for tensor in tensors:
        if tensor.is_floating_point():
            picked = (places * tensor.numel()).long().to(tensor.device)
            sample = tensor.flatten()[picked].cpu().double().nan_to_num(0, 0, 0)
            samples += sample / (float(sample.abs().max()) or 1)
        else:
            exact.append(tensor)
    return torch.cat([samples, samples.new_tensor([_checksum(exact)])])


def _checksum(values: list[Any]) -> int:
    checksum = 0
    for value in values:
        if isinstance(value, Tensor) and value.numel():
            # One element counts as contiguous with any stride, which a view as bytes refuses.
            flat = value.detach().cpu().contiguous().as_strided((value.numel(),), (1,))
            checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return checksum
