"""Timing kernels and collectives. All ranks work at once, as in training they share power and links."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from autopar.compat.collectives import all_gather_single, reduce_scatter_single
from autopar.compat.pytorch import scaled_matmul
from autopar.models import attention
from autopar.models.attention import Attention, Pattern
from autopar.parallel.collectives import Axis

_MOST_CALLS = 2000
_MIB = 1 << 20


class Timing(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    seconds: float


@dataclass(frozen=True)
class Sizes:
    """The shapes and sizes to time, which are typical of training on one kind of device."""

    matmuls: tuple[tuple[int, int, int], ...]  # rows, inner, outer
    attentions: tuple[tuple[int, int, int], ...]  # heads, tokens, width
    tensor_bytes: tuple[int, ...]
    message_bytes: tuple[int, ...]


SIZES = {
    "cpu": Sizes(
        (
            (128, 256, 256),
            (512, 64, 512),
            (512, 256, 256),
            (512, 256, 1024),
            (1024, 512, 512),
            (512, 1024, 1024),
        ),
        ((8, 256, 32), (4, 512, 64), (4, 512, 128), (2, 1024, 64)),
        (_MIB // 4, _MIB, 4 * _MIB),
        (1 << 12, 1 << 18, _MIB, 4 * _MIB),
    ),
    "cuda": Sizes(
        (
            *((1024, 2048, 768), (8192, 512, 4096), (4096, 4096, 1024), (4096, 4096, 4096)),
            *((8192, 1024, 8192), (8192, 4096, 14336), (8192, 8192, 8192)),
        ),
        ((32, 2048, 64), (32, 4096, 128), (16, 8192, 64), (16, 8192, 128)),
        (64 * _MIB, 128 * _MIB, 512 * _MIB),
        (1 << 16, _MIB, 16 * _MIB, 128 * _MIB, 512 * _MIB),
    ),
}


@dataclass(frozen=True)
class Timer:
    device: torch.device
    round_s: float
    rounds: int

    def seconds(self, work: Callable[[], Any]) -> float:
        """Times one call of `work`: the median over rounds, each by its slowest rank. Collective."""
        work()
        calls = min(math.ceil(self.round_s / self._round(work, 1)), _MOST_CALLS)
        return median(self._round(work, calls) for _ in range(self.rounds)) / calls

    def _round(self, work: Callable[[], Any], calls: int) -> float:
        self.largest(0.0)
        started = time.perf_counter()
        for _ in range(calls):
            work()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return self.largest(time.perf_counter() - started)

    def largest(self, value: float) -> float:
        """Returns the maximum over all ranks, and so also waits for them and for the device."""
        own = torch.tensor([value], dtype=torch.float64, device=self.device)
        dist.all_reduce(own, dist.ReduceOp.MAX)
        return own.item()


def kernel_timings(timer: Timer, dtype: torch.dtype, has_fp8: bool) -> Iterator[Timing]:
    """Times matmuls, attention and memory-bound ops. The last two run in `dtype`."""
    sizes = SIZES[timer.device.type]
    half = torch.float16 if dtype == torch.float16 else torch.bfloat16

    def drawn(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        # Random values draw more power than zeros, and so lower a GPU's clock as real ones do.
        return torch.randn(shape, device=timer.device).to(dtype)

    for kind, each in (("matmul", half), ("fp32_matmul", torch.float32)):
        is_main = (each == torch.float32) == (dtype == torch.float32)
        for rows, inner, outer in sizes.matmuls if is_main else sizes.matmuls[2:4]:
            inputs, weight, gradient = (
                drawn(*s, dtype=each) for s in ((rows, inner), (outer, inner), (rows, outer))
            )
            yield Timing(
                kind, (rows, inner, outer), timer.seconds(partial(_linear, inputs, weight, gradient))
            )
    for rows, inner, outer in sizes.matmuls[-3:] if has_fp8 else ():
        left, right = (drawn(count, inner, dtype=torch.float8_e4m3fn) for count in (rows, outer))
        work = partial(scaled_matmul, left, right.T, torch.ones((), device=timer.device))
        yield Timing("fp8_matmul", (rows, inner, outer), timer.seconds(work))
    for heads, tokens, width in sizes.attentions:
        query, key, value, gradient = (drawn(1, tokens, heads, width).transpose(1, 2) for _ in range(4))
        attend = partial(_attention, [tensor.requires_grad_() for tensor in (query, key, value)], gradient)
        yield Timing("attention", (heads, tokens, width), timer.seconds(attend))
    for size in sizes.tensor_bytes:
        # Several in turn, since a layer's tensors do not stay in a core's cache either.
        pool = [drawn(size // dtype.itemsize) for _ in range(2 if timer.device.type == "cuda" else 8)]
        yield Timing(
            "memory", (7 * size * len(pool), 3 * len(pool)), timer.seconds(partial(_elementwise, pool))
        )


def _linear(inputs: Tensor, weight: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
    """Runs a linear layer's forward matmul, and the two of its backward."""
    return inputs @ weight.T, gradient @ weight, gradient.T @ inputs


def _attention(inputs: list[Tensor], gradient: Tensor) -> None:
    """Goes through training's own choice of a kernel."""
    query, key, value = inputs
    output = attention.attend(query, key, value, Attention(Pattern(), query.shape[-1] ** -0.5))
    torch.autograd.grad(output, inputs, gradient)


def _elementwise(pool: list[Tensor]) -> list[Tensor]:
    """For each tensor, three kernels that read or write seven times its bytes."""
    return [functional.silu(tensor * 0.5) * other for tensor, other in zip(pool, pool[::-1], strict=True)]


def spans(world_size: int, per_node: int) -> list[tuple[int, int]]:
    """Groups as (size, stride): within a node, across nodes with one rank on each, and across whole nodes."""
    nodes = world_size // per_node
    wanted = [(2, 1), (per_node, 1), (2, per_node), (nodes, per_node), (2 * per_node, 1), (world_size, 1)]
    return [
        (size, stride)
        for size, stride in dict.fromkeys(wanted)
        if size > 1 and world_size % (size * stride) == 0
    ]


def collective_timings(timer: Timer, per_node: int) -> Iterator[Timing]:
    """Times collectives in all groups of a span at once. Shapes are (size, stride, whole bytes)."""
    world_size = dist.get_world_size()
    for size, stride in spans(world_size, per_node):
        members = torch.arange(world_size).view(-1, size, stride).transpose(1, 2).reshape(-1, size).tolist()
        group, _ = dist.new_subgroups_by_enumeration(members)
        axis = Axis(group, size, dist.get_rank(group))
        for wanted in SIZES[timer.device.type].message_bytes:
            whole = torch.zeros(size, max(wanted // 4 // size, 1), device=timer.device)
            for kind, work in _collectives(axis, whole).items():
                yield Timing(kind, (size, stride, 4 * whole.numel()), timer.seconds(work))
        if timer.device.type == "cuda":  # each group holds buffers of its own
            dist.destroy_process_group(group)


def _collectives(axis: Axis, whole: Tensor) -> dict[str, Callable[[], Any]]:
    group, part, other = axis.group, torch.zeros_like(whole[:1]), torch.zeros_like(whole)
    works: dict[str, Callable[[], Any]] = {
        "all_gather": lambda: all_gather_single(whole, part, group=group),
        "reduce_scatter": lambda: reduce_scatter_single(part, whole, group=group),
        "all_reduce": lambda: dist.all_reduce(whole, group=group),
        "all_to_all": lambda: dist.all_to_all_single(other, whole, group=group),
    }

    def there_and_back() -> None:
        for move in (dist.isend, dist.irecv)[:: 1 if axis.rank == 0 else -1]:
            for work in dist.batch_isend_irecv(
                [dist.P2POp(move, whole, group=group, group_peer=1 - axis.rank)]
            ):
                work.wait()

    return works | ({"round_trip": there_and_back} if axis.size == 2 else {})
