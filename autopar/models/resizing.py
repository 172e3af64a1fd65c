"""Lets a block's own forward work on one tp rank's heads, although it spells out the whole model's sizes.

Code such as `q.view(B, T, self.n_head, C // self.n_head)` takes its sizes from attributes, constants or the
input, so no attribute can be divided to suit it. Instead, the calls that reshape or cut a split tensor are
given the sizes of the rank's shard. `graph/resizes.py` learns which calls those are.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autopar.models.blocks import Block, Resize

_OPS: dict[Any, str] = {
    Tensor.view: "reshape",
    Tensor.reshape: "reshape",
    torch.reshape: "reshape",
    Tensor.expand: "expand",
    Tensor.unflatten: "unflatten",
    torch.unflatten: "unflatten",
    Tensor.split: "split",
    torch.split: "split",
    Tensor.split_with_sizes: "split",
    Tensor.__getitem__: "slice",
}
_SIZE_KEYWORDS = ("size", "shape", "sizes", "split_size", "split_sizes", "split_size_or_sections")


def sized_op(func: Any) -> str | None:
    """Name the kind of a torch function that takes sizes, or return None for any other."""
    return _OPS.get(func)


def slices_by_dim(index: Any, dims: int) -> dict[int, tuple[int, slice]]:
    """Map each dim that a basic index slices to the slice and its place in the index."""
    items = index if isinstance(index, tuple) else (index,)
    consumed = sum(item is not None and item is not Ellipsis for item in items)
    found, dim = {}, 0
    for place, item in enumerate(items):
        if isinstance(item, slice):
            found[dim] = place, item
        dim += dims - consumed if item is Ellipsis else item is not None
    return found


def stated_sizes(args: Any, kwargs: Any) -> list[Any]:
    """Return the sizes that a reshape or an expand is given, one by one or as a sequence."""
    given = args[1:] or [kwargs[key] for key in _SIZE_KEYWORDS if key in kwargs]
    return list(given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given)


def worked_dim(op: str, args: Any, kwargs: Any) -> int:
    """Return the dim along which a split or an unflatten works."""
    place = 2 if op == "split" else 1
    return (args[place] if len(args) > place else kwargs.get("dim", 0)) % args[0].ndim


def applies(resize: Resize, ranks: int, args: Any, kwargs: Any) -> bool:
    """Whether a call of the resize's op is one that it stands for."""
    shape = args[0].shape
    if len(shape) != len(resize.shape):
        return False
    for dim, size in enumerate(resize.shape):
        if size and shape[dim] != (size // ranks if dim == resize.dim else size):
            return False
    if resize.op == "slice":
        _, cut = slices_by_dim(args[1], len(shape)).get(resize.dim, (0, slice(None)))
        return (cut.start or 0, cut.stop or 0) == resize.sizes
    if resize.op in ("split", "unflatten"):
        return worked_dim(resize.op, args, kwargs) == resize.dim
    return len(stated_sizes(args, kwargs)) == len(resize.sizes)


def resized(resize: Resize, ranks: int, func: Any, args: Any, kwargs: Any) -> Any:
    """Make the call with the sizes of a shard."""
    tensor = args[0]
    if resize.op == "split":
        sizes = [size // ranks for size in resize.sizes]
        is_even = len(stated_sizes(args[:2], kwargs)) < len(sizes)
        return tensor.split(sizes[0] if is_even else sizes, resize.dim)
    if resize.op == "slice":
        place, cut = slices_by_dim(args[1], tensor.ndim)[resize.dim]
        index = list(args[1]) if isinstance(args[1], tuple) else [args[1]]
        index[place] = slice(resize.sizes[0] // ranks, resize.sizes[1] // ranks or None, cut.step)
        return tensor[tuple(index)]
    sizes = [size // ranks if at == resize.at else size for at, size in enumerate(resize.sizes)]
    if resize.op == "unflatten":
        return tensor.unflatten(resize.dim, sizes)
    return func(tensor, [size or own for size, own in zip(sizes, stated_sizes(args, kwargs), strict=True)])


class Resizing(TorchFunctionMode):
    """While it is entered and `is_on`, the calls in `resizes` get the sizes of one of `ranks` shards."""

    def __init__(self, resizes: Iterable[tuple[Any, ...]], ranks: int) -> None:
        super().__init__()
        # A generated modeling file spells them as plain tuples.
        self.resizes, self.ranks, self.is_on = [Resize(*each) for each in resizes], ranks, False
        self.unused = [True] * len(self.resizes)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_on and args and (op := sized_op(func)):
            for index, resize in enumerate(self.resizes):
                if resize.op == op and applies(resize, self.ranks, args, kwargs):
                    self.unused[index] = False
                    return resized(resize, self.ranks, func, args, kwargs)
        return func(*args, **kwargs)


@contextmanager
def resizing(host: nn.Module, block: Block, ranks: int) -> Iterator[None]:
    """Apply the block's resizes to one call of its host, from the first of its linears to the last."""
    mode = Resizing(block.resizes, ranks)

    def switch(is_on: bool, *_: Any) -> None:
        mode.is_on = is_on

    with ExitStack() as stack:
        if block.resizes:
            for name in {name.rpartition(".")[0] for name in block.splits}:
                linear = host.get_submodule(name)
                stack.enter_context(linear.register_forward_hook(partial(switch, name != block.output)))
            stack.enter_context(mode)
        yield
