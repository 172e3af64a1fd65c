"""Copying blocks of whole tensors into the shards that hold them."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor, nn

from autopar.errors import AutoparError
from autopar.models.anatomy import tensors_of
from autopar.weights.shards import Index, Shard

_unfilled: ContextVar[frozenset[str]] = ContextVar("unfilled", default=frozenset())


@contextmanager
def left_unfilled(names: Iterable[str]) -> Iterator[None]:
    """Skips loading and initialising these tensors in any model that is built within the context."""
    token = _unfilled.set(frozenset(names))
    try:
        yield
    finally:
        _unfilled.reset(token)


def first_names(model: nn.Module) -> dict[str, str]:
    """Maps each name of a parameter or buffer to the first name of that tensor, as ties have several."""
    seen: dict[int, str] = {}
    return {name: seen.setdefault(id(tensor), name) for name, tensor in tensors_of(model).items()}


def by_layer(names: Iterable[str]) -> list[list[str]]:
    """Groups tensor names by layer. The names outside every layer form one group."""
    groups: dict[str, list[str]] = {}
    for name in names:
        layer = re.match(r"(.*?\.)??\d+\.", name)
        groups.setdefault(layer[0] if layer else "", []).append(name)
    return list(groups.values())


def by_name(model: nn.Module, shards: Iterable[Shard]) -> dict[str, list[Shard]]:
    """Groups the shards that need values by first name, and checks them against the unsharded model."""
    tensors, first = tensors_of(model), first_names(model)
    groups: dict[str, list[Shard]] = {}
    for shard in shards:
        if shard.name not in tensors or tuple(tensors[shard.name].shape) != tuple(shard.shape):
            raise AutoparError(f"the model has no tensor {shard.name} of shape {list(shard.shape)}")
        if shard.local.numel() and shard.name not in _unfilled.get():
            groups.setdefault(first[shard.name], []).append(shard)
    return groups


def overlaps(shard: Shard, block: Index) -> Iterator[tuple[Index, Index]]:
    """Yields what a shard shares with a block of the whole tensor: its index in each of the two."""
    for whole, local in shard.boxes():
        if (common := intersection(whole, block)) is not None:
            yield moved(common, block), moved(common, whole, local)


def intersection(first: Index, second: Index) -> Index | None:
    common = tuple(
        slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True)
    )
    return common if all(side.start < side.stop for side in common) else None


def moved(index: Index, origin: Index, target: Index | None = None) -> Index:
    """Translates `index` by the shift that takes the corner of `origin` to that of `target`, or to 0."""
    shifts = [(target[dim].start if target else 0) - side.start for dim, side in enumerate(origin)]
    return tuple(
        slice(side.start + shift, side.stop + shift) for side, shift in zip(index, shifts, strict=True)
    )


def everything(shape: Iterable[int]) -> Index:
    return tuple(slice(0, size) for size in shape)


def shape_of(index: Index) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in index)


def fill(shards: Iterable[Shard], values: Tensor, block: Index | None = None) -> None:
    """Copy in `values`, which is the whole tensor or its `block`."""
    for shard in shards:
        for source, target in overlaps(shard, block or everything(shard.shape)):
            shard.write(target, values[source])


def blocks(index: Index, most_elements: int) -> Iterator[Index]:
    """Cut a block into runs of consecutive elements, in order."""
    shape = shape_of(index)
    if math.prod(shape) <= max(most_elements, 1):
        yield from [index] if math.prod(shape) else []
        return
    rows = most_elements // math.prod(shape[1:])
    for start in range(index[0].start, index[0].stop, max(rows, 1)):
        first = slice(start, min(start + max(rows, 1), index[0].stop))
        for rest in [index[1:]] if rows else blocks(index[1:], most_elements):
            yield (first, *rest)
