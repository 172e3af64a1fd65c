"""Bringing the ranks' primary shards together on rank 0, a bounded piece at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from autopar.errors import AutoparError
from autopar.weights.fill import blocks, everything, overlaps, shape_of
from autopar.weights.ranks import as_bytes, from_first_rank, on_first_rank, own_rank, wire_device
from autopar.weights.shards import Index, Shard

PIECE_BYTES = 64 * 2**20
# Given a tensor's name, a block's index and its values, it returns the values to use instead.
Amend = Callable[[str, Index, Tensor], Tensor]


@dataclass
class _Whole:
    shape: tuple[int, ...]
    dtype: torch.dtype
    boxes: list[tuple[int, Index]] = field(default_factory=list)  # with the rank that holds each


def gather_whole(shards: list[Shard]) -> dict[str, Tensor]:
    """Gathers the whole tensors on rank 0's CPU. The other ranks get an empty dict. Collective."""
    gatherer = Gatherer(shards)
    tensors = {name: gatherer.whole(name) for name in gatherer.wholes}
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


class Gatherer:
    """Gathers tensors on rank 0. Every rank builds one, and asks for the same names in the same order."""

    def __init__(
        self, shards: list[Shard], piece_bytes: int = PIECE_BYTES, amends: Sequence[Amend] = ()
    ) -> None:
        self._piece_bytes, self._amends = piece_bytes, amends
        self._primary: dict[str, list[Shard]] = {}
        held = []
        for shard in shards:
            boxes = [whole for whole, _ in shard.boxes()] if shard.is_primary else []
            held.append((shard.name, _Whole(tuple(shard.shape), shard.dtype), boxes))
            if boxes:
                self._primary.setdefault(shard.name, []).append(shard)
        wholes, fault = _catalogue(on_first_rank(held))
        bare = {name: _Whole(whole.shape, whole.dtype) for name, whole in wholes.items()}
        bare, fault = from_first_rank((bare, fault))
        if fault:
            raise AutoparError(fault)
        self.wholes: dict[str, _Whole] = bare

    def whole(self, name: str) -> Tensor | None:
        whole = self.wholes[name]
        tensor = torch.empty(whole.shape, dtype=whole.dtype) if own_rank() == 0 else None
        done = 0
        for piece in self.pieces(name):
            assert tensor is not None
            tensor = tensor.to(piece.dtype)  # An amend may widen it.
            tensor.view(-1)[done : done + piece.numel()] = piece.view(-1)
            done += piece.numel()
        return tensor

    def pieces(self, name: str, region: Index | None = None) -> Iterator[Tensor]:
        """On rank 0, the elements of the tensor or its `region`, in order. All ranks must exhaust this.

        Each rank puts its elements among zeros, and the bytes are summed, which is exact as one rank holds
        each element. Sends would instead make NCCL keep a communicator on rank 0 for every other rank.
        """
        whole = self.wholes[name]
        for block in blocks(region or everything(whole.shape), self._piece_bytes // whole.dtype.itemsize):
            piece = torch.zeros(shape_of(block), dtype=whole.dtype, device=wire_device())
            for shard in self._primary.get(name, []):
                for within, local in overlaps(shard, block):
                    piece[within].copy_(shard.read(local))
            if dist.is_initialized():
                dist.reduce(as_bytes(piece), dst=0)
            if own_rank() == 0:
                piece = piece.cpu()
                for amend in self._amends:
                    piece = amend(name, block, piece)
                yield piece


def _catalogue(by_rank: list[list[tuple[str, _Whole, list[Index]]]]) -> tuple[dict[str, _Whole], str | None]:
    wholes: dict[str, _Whole] = {}
    for rank, held in enumerate(by_rank):
        for name, seen, boxes in held:
            whole = wholes.setdefault(name, seen)
            if (whole.shape, whole.dtype) != (seen.shape, seen.dtype):
                return {}, f"the ranks disagree on the shape or dtype of {name}"
            whole.boxes += [(rank, box) for box in boxes]
    for name, whole in wholes.items():
        if fault := coverage_fault(whole.shape, [box for _, box in whole.boxes]):
            return {}, f"the primary shards of {name} {fault}"
    return wholes, None


def coverage_fault(shape: tuple[int, ...], boxes: Iterable[Index]) -> str | None:
    """Says how the boxes fail to hold each element exactly once, or returns None if they do.

    It counts on the grid that their edges make, which is far smaller than the tensor.
    """
    boxes = list(boxes)
    edges = [
        sorted({0, size, *(edge for box in boxes for edge in (box[dim].start, box[dim].stop))})
        for dim, size in enumerate(shape)
    ]
    if any(along[0] < 0 or along[-1] > size for along, size in zip(edges, shape, strict=True)):
        return f"reach outside its shape {list(shape)}"
    cells = [{edge: cell for cell, edge in enumerate(along)} for along in edges]
    counts = np.zeros([len(along) - 1 for along in edges], dtype=np.int32)
    for box in boxes:
        counts[
            tuple(slice(cell[side.start], cell[side.stop]) for cell, side in zip(cells, box, strict=True))
        ] += 1
    for cell in np.argwhere(counts != 1):
        element = [along[position] for along, position in zip(edges, cell, strict=True)]
        return f"hold element {element} {counts[tuple(cell)]} times, not once"
    return None
