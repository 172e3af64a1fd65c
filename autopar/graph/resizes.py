"""Learns which calls of a block's forward need other sizes on a tp shard, by running it whole and split."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autopar.graph.tracing import Call, forward_replaced
from autopar.models.anatomy import output_dim
from autopar.models.blocks import Block, Resize
from autopar.models.resizing import resized, sized_op, slices_by_dim, stated_sizes, worked_dim


@dataclass(frozen=True)
class _Sized:
    """One call that takes sizes, by the shapes of its input and its results."""

    shape: tuple[int, ...]
    results: tuple[tuple[int, ...], ...]


def resizes_of(module: nn.Module, block: Block, calls: Sequence[Call], ranks: int) -> tuple[Resize, ...]:
    """Return the block's resizes, or raise if its forward cannot run on a shard even with them.

    `calls` are two calls of `module` that differ in batch and length, which shows the sizes that vary.
    """
    whole, other = (_run(module, block, call, 1, _Watching()).seen for call in calls)
    learner = _Learning(list(zip(whole, other, strict=True)), block.units, ranks)
    return tuple(_run(module, block, calls[0], ranks, learner).resizes)


@torch.no_grad()
def _run(module: nn.Module, block: Block, call: Call, ranks: int, mode: Any) -> Any:
    def matmul(width: int, rows: Tensor) -> Tensor:
        return rows.new_empty(*rows.shape[:-1], width)

    with ExitStack() as stack:
        for name in {name.rpartition(".")[0] for name in block.splits}:
            linear: Any = module.get_submodule(name)
            width = linear.weight.shape[output_dim(linear)] // (1 if name == block.output else ranks)
            stack.enter_context(forward_replaced(linear, partial(matmul, width)))
        with mode:
            module(*call.args, **call.kwargs)
    return mode


class _Watching(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[_Sized] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if args and sized_op(func):
            results = result if isinstance(result, tuple | list) else [result]
            self.seen.append(_Sized(tuple(args[0].shape), tuple(tuple(each.shape) for each in results)))
        return result


class _Learning(TorchFunctionMode):
    """Runs a shard, and compares each sized call with the same call of the whole block."""

    def __init__(self, whole: list[tuple[_Sized, _Sized]], units: int, ranks: int) -> None:
        super().__init__()
        self.whole, self.units, self.ranks = iter(whole), units, ranks
        self.resizes: dict[Resize, None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and (op := sized_op(func)) and (resize := self._resize(op, args, kwargs)):
            self.resizes[resize] = None
            return resized(resize, self.ranks, func, args, kwargs)
        return func(*args, **kwargs)

    def _resize(self, op: str, args: Any, kwargs: Any) -> Resize | None:
        whole, other = next(self.whole)
        local = tuple(args[0].shape)
        if local == whole.shape:
            return None
        (dim,) = (dim for dim, size in enumerate(whole.shape) if size != local[dim])
        shape, result = _constant(whole.shape, other.shape), whole.results[0]
        if op == "slice":
            _, cut = slices_by_dim(args[1], len(local)).get(dim, (0, slice(None)))
            bounds = (cut.start or 0, cut.stop or 0)
            # Bounds that the code reads from the shard's own shape are right already.
            is_right = prod(args[0][args[1]].shape) * self.ranks == prod(result) and not bounds[0]
            kept = len(range(*cut.indices(whole.shape[dim]))) * prod(whole.shape) // whole.shape[dim]
            return Resize(op, shape, dim, bounds) if not is_right and kept == prod(result) else None
        if op in ("split", "unflatten") and worked_dim(op, args, kwargs) != dim:
            return None
        if op == "split":
            return Resize(op, shape, dim, tuple(piece[dim] for piece in whole.results))
        if op == "unflatten":
            sizes = result[dim : dim + len(result) - len(local) + 1]
            return Resize(op, shape, dim, sizes, self._holder(sizes, 1))
        if isinstance(stated_sizes(args, kwargs)[0], torch.dtype):
            return None
        sizes = _constant(result, other.results[0])
        if op == "expand":
            return Resize(op, shape, dim, sizes, dim + len(result) - len(local))
        return Resize(op, shape, dim, sizes, self._holder(result, prod(whole.shape[:dim])))

    def _holder(self, sizes: tuple[int, ...], outer: int) -> int:
        """Find the dim of a reshape's result that holds the heads. `outer` elements lie outside them.

        It is the outermost that could, so the 3 of [batch, tokens, 3, heads, width] is passed over.
        """
        return next(
            at for at, size in enumerate(sizes) if prod(sizes[: at + 1]) > outer and size % self.units == 0
        )


def _constant(shape: tuple[int, ...], other: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size if size == theirs else 0 for size, theirs in zip(shape, other, strict=True))
