"""Shards written and read through `torch.distributed.checkpoint`, as blocks of the whole tensors."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from autopar.errors import AutoparError, InputError, one_line
from autopar.weights.fill import blocks, everything, moved, shape_of
from autopar.weights.ranks import on_every_rank
from autopar.weights.shards import EncodedShard, Index, Shard

# A reader loads each stored chunk whole, so this bounds what resuming needs beside a rank's shards.
CHUNK_ELEMENTS = 1 << 23
# Encoded shards are read into host memory in fp32, about this many elements at a time.
_STAGED_ELEMENTS = 1 << 28


def write_shards(shards: list[Shard], folder: Path) -> None:
    """Writes every rank's primary shards. Collective; if one rank fails, all raise."""
    try:
        dcp.save({}, storage_writer=_Writer(folder), planner=_Saving(shards))
    except dcp.CheckpointException as error:
        raise _first_failure(error) from None


def read_shards(shards: list[Shard], folder: Path) -> None:
    """Fills shards in place, whatever plan they were written under. Collective."""
    _read([shard for shard in shards if not isinstance(shard, EncodedShard)], folder)
    rounds: dict[int, list[Shard]] = defaultdict(list)
    elements = 0
    for shard in shards:
        if isinstance(shard, EncodedShard) and all(shard.local_shape):
            rounds[elements // _STAGED_ELEMENTS].append(shard)
            elements += math.prod(shard.local_shape)
    for number in sorted(set().union(*on_every_rank(lambda: set(rounds)))):
        staged = [Shard(s.name, s.shape, torch.empty(s.local_shape), s.spans) for s in rounds[number]]
        _read(staged, folder)
        for shard in rounds[number]:
            shard.write(everything(shard.local_shape), staged.pop(0).tensor)


def _read(shards: list[Shard], folder: Path) -> None:
    try:
        dcp.load({}, storage_reader=dcp.FileSystemReader(folder), planner=_Loading(shards))
    except dcp.CheckpointException as error:
        raise _first_failure(error) from None


def stored_names(folder: Path) -> set[str]:
    return set(dcp.FileSystemReader(folder).read_metadata().state_dict_metadata)


def _first_failure(failed: dcp.CheckpointException) -> AutoparError:
    rank = min(failed.failures)
    error = failed.failures[rank][0]
    if isinstance(error, AutoparError):
        return error
    return AutoparError(f"{getattr(error, 'strerror', None) or one_line(error)} on rank {rank}")


def chunks_of(shard: Shard, most_elements: int) -> Iterator[tuple[dcp.ChunkStorageMetadata, Index]]:
    for whole, local in shard.boxes():
        for block in blocks(whole, most_elements):
            corner = torch.Size(side.start for side in block)
            yield dcp.ChunkStorageMetadata(corner, torch.Size(shape_of(block))), moved(block, whole, local)


def write_item(key: str, shard: Shard, chunk: dcp.ChunkStorageMetadata) -> dcp.WriteItem:
    data = TensorWriteData(chunk, TensorProperties(shard.dtype), torch.Size(shard.shape))
    return dcp.WriteItem(MetadataIndex(key, chunk.offsets), WriteItemType.SHARD, tensor_data=data)


def _elements(shapes: Iterable[torch.Size]) -> int:
    return sum(map(math.prod, shapes))


class _Writer(dcp.FileSystemWriter):
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:  # torch.save buries a full disk under an error about its position
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


class _Saving(dcp.DefaultSavePlanner):
    def __init__(self, shards: list[Shard]) -> None:
        super().__init__()
        self._shards = [shard for shard in shards if shard.is_primary]
        self._blocks: dict[MetadataIndex, tuple[Shard, Index]] = {}

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for shard in self._shards:
            for chunk, local in chunks_of(shard, CHUNK_ELEMENTS):
                items.append(write_item(shard.name, shard, chunk))
                self._blocks[items[-1].index] = shard, local
        return dcp.SavePlan(items)

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        plans, metadata = create_default_global_save_plan(all_plans)
        stored: Any
        for name, stored in metadata.state_dict_metadata.items():
            if (held := _elements(chunk.sizes for chunk in stored.chunks)) != math.prod(stored.size):
                raise AutoparError(f"the ranks hold {held} elements of {name}, of shape {list(stored.size)}")
        return plans, metadata

    def finish_plan(self, new_plan: dcp.SavePlan) -> dcp.SavePlan:
        return new_plan

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        shard, local = self._blocks[write_item.index]
        return shard.read(local)


class _Loading(dcp.DefaultLoadPlanner):
    def __init__(self, shards: list[Shard]) -> None:
        super().__init__()
        self._shards = shards
        self._views: list[Tensor] = []

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata is not None
        items = []
        for shard in self._shards:
            for chunk, local in chunks_of(shard, shard.local.numel()):
                view = shard.local[local]
                stored = self.metadata.state_dict_metadata.get(shard.name)
                if not isinstance(stored, dcp.TensorStorageMetadata) or stored.size != tuple(shard.shape):
                    raise InputError(f"it has no {shard.name} of shape {list(shard.shape)}")
                reads = create_read_items_for_chunk_list(shard.name, stored, [chunk])
                if _elements(read.lengths for read in reads) != view.numel():
                    raise InputError(f"it has only a part of {shard.name}")
                # A rank may hold a tensor twice, in two stages, so views are found by number.
                target = MetadataIndex(shard.name, chunk.offsets, len(self._views))
                items += [replace(read, dest_index=target) for read in reads]
                self._views.append(view)
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        assert index.index is not None
        return self._views[index.index]
