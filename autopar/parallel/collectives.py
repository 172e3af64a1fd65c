"""Differentiable collectives over one axis of the device mesh.

Two words, as DTensor uses them, describe a tensor across the axis's ranks. It is Replicate if every rank
holds the whole value, and Partial if the value is the sum of what the ranks hold.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from autopar.compat.collectives import all_gather_single, reduce_scatter_single

Transfer = Callable[[Tensor], Tensor]


class _Paired(torch.autograd.Function):
    """Applies one transfer to a tensor in forward, and another to its gradient in backward."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Transfer, backward: Transfer) -> Tensor:
        ctx.transfer = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transfer(gradient), None, None


def _identity(tensor: Tensor) -> Tensor:
    return tensor


def _waiting(work: Any, result: Tensor) -> Callable[[], Tensor]:
    pending = [work]

    def wait() -> Tensor:
        pending.pop().wait()  # The work holds the collective's buffers, so it is dropped here.
        return result

    return wait


@dataclass(frozen=True)
class Axis:
    """The process group of one mesh axis, with its collectives. Each is named for what it does in forward."""

    group: Any
    size: int
    rank: int

    def copy(self, tensor: Tensor) -> Tensor:
        """Identity in forward, all-reduce in backward: Megatron's `f`, before a column-parallel matmul."""
        return self._paired(tensor, _identity, self.all_reduce_no_grad)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """All-reduce in forward, identity in backward: Megatron's `g`, after a row-parallel matmul."""
        return self._paired(tensor, self.all_reduce_no_grad, _identity)

    def all_gather(self, tensor: Tensor, dim: int, gradient: Literal["partial", "replicate"]) -> Tensor:
        """All-gather along `dim` in forward. Backward depends on the placement of the result's `gradient`.

        It is Partial where each rank goes on to do its own share of the work, and is then reduce-scattered.
        It is Replicate where all ranks do the same work, and each rank then keeps its own chunk of it.
        """
        backward = self._reduce_scatter if gradient == "partial" else self._own_chunk
        return self._paired(tensor, lambda x: self._all_gather(x, dim), lambda g: backward(g, dim))

    def reduce_scatter(self, tensor: Tensor, dim: int) -> Tensor:
        """Reduce-scatter along `dim` in forward, all-gather in backward."""
        return self._paired(
            tensor, lambda x: self._reduce_scatter(x, dim), lambda g: self._all_gather(g, dim)
        )

    def split(self, tensor: Tensor, dim: int) -> Tensor:
        """Keeps this rank's chunk of a Replicate tensor in forward, and all-gathers in backward."""
        return self._paired(tensor, lambda x: self._own_chunk(x, dim), lambda g: self._all_gather(g, dim))

    def all_to_all(self, tensor: Tensor, split_dim: int, gather_dim: int) -> Tensor:
        """Moves the sharding from `gather_dim` to `split_dim` in forward, and back again in backward."""
        return self._paired(
            tensor,
            lambda x: self._all_to_all(x, split_dim, gather_dim),
            lambda g: self._all_to_all(g, gather_dim, split_dim),
        )

    def all_reduce_no_grad(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        """All-reduces outside autograd, and leaves `tensor` as it is."""
        if self.size == 1:
            return tensor
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, op, group=self.group)
        return total

    def all_gather_no_grad(self, tensor: Tensor, dim: int) -> Tensor:
        """All-gathers along `dim` outside autograd. The result may be a view."""
        chunks = tensor.new_empty(self.size * len(tensor), *tensor.shape[1:])
        all_gather_single(chunks, tensor.contiguous(), group=self.group)
        return self._joined(chunks, dim)

    def start_all_gather(self, tensor: Tensor, dim: int) -> Callable[[], Tensor]:
        """Starts an all-gather outside autograd, and returns the function that waits for its result."""
        chunks = tensor.new_empty(self.size * len(tensor), *tensor.shape[1:])
        work = all_gather_single(chunks, tensor.contiguous(), group=self.group, async_op=True)
        wait = _waiting(work, chunks)
        return lambda: self._joined(wait(), dim)

    def start_reduce_scatter(self, tensor: Tensor, dim: int) -> Callable[[], Tensor]:
        """Starts a reduce-scatter outside autograd, and returns the function that waits for its result."""
        chunks = tensor.unflatten(dim, (self.size, -1)).movedim(dim, 0).contiguous()
        total = tensor.new_empty(chunks.shape[1:])
        work = reduce_scatter_single(total, chunks.flatten(0, 1), group=self.group, async_op=True)
        return _waiting(work, total)

    def all_to_all_rows_no_grad(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Sends `sent[r]` rows to rank r, and gets `received[r]` rows from it, outside autograd."""
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=self.group)
        return arrived

    def _paired(self, tensor: Tensor, forward: Transfer, backward: Transfer) -> Tensor:
        return tensor if self.size == 1 else _Paired.apply(tensor, forward, backward)

    def _joined(self, chunks: Tensor, dim: int) -> Tensor:
        """Moves gathered chunks from the first dim to `dim`. For one sequence, that takes no copy."""
        return chunks.unflatten(0, (self.size, -1)).movedim(0, dim).flatten(dim, dim + 1)

    def _own_chunk(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor.chunk(self.size, dim)[self.rank].clone(memory_format=torch.contiguous_format)

    def _all_gather(self, tensor: Tensor, dim: int) -> Tensor:
        chunks = tensor.new_empty(self.size * len(tensor), *tensor.shape[1:])
        all_gather_single(chunks, tensor.contiguous(), group=self.group)
        return torch.cat(chunks.chunk(self.size), dim)

    def _reduce_scatter(self, tensor: Tensor, dim: int) -> Tensor:
        chunks = tensor.chunk(self.size, dim)
        total = tensor.new_empty(chunks[0].shape)
        reduce_scatter_single(total, torch.cat(chunks), group=self.group)
        return total

    def _all_to_all(self, tensor: Tensor, split_dim: int, gather_dim: int) -> Tensor:
        chunks, one_each = torch.stack(tensor.chunk(self.size, split_dim)), [1] * self.size
        return torch.cat(self.all_to_all_rows_no_grad(chunks, one_each, one_each).unbind(), gather_dim)
