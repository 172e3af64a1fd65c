"""Differentiable collectives that send a tensor in parts, so that one part travels during another's work.

Starting a transfer and waiting for it are two nodes of the autograd graph, and each is the other's backward.
Autograd runs nodes in the reverse of their order, so whatever overlaps in forward does so in backward too.
Only empty tensors pass between the two nodes, so autograd never reads a buffer that is still being filled.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from autopar.compat.collectives import all_gather_single, reduce_scatter_single
from autopar.parallel.collectives import Axis

_Step = Callable[..., tuple[Tensor, ...]]


class Route(Protocol):
    """The collective of one part, and its transpose. Both methods return the work that they have started."""

    @property
    def rows(self) -> int:
        """The part's length along the first dim, before it is sent."""

    @property
    def arriving_rows(self) -> int: ...

    def send(self, part: Tensor, into: Tensor) -> Any: ...

    def send_back(self, arrived: Tensor, into: Tensor) -> Any: ...


@dataclass(frozen=True)
class AllGather:
    """All-gathers a part along its first dim. The way back is a reduce-scatter."""

    axis: Axis
    rows: int

    @property
    def arriving_rows(self) -> int:
        return self.axis.size * self.rows

    def send(self, part: Tensor, into: Tensor) -> Any:
        return all_gather_single(into, part, group=self.axis.group, async_op=True)

    def send_back(self, arrived: Tensor, into: Tensor) -> Any:
        return reduce_scatter_single(into, arrived, group=self.axis.group, async_op=True)


@dataclass(frozen=True)
class AllToAll:
    """Sends `sent[r]` rows to rank r, and gets `received[r]` rows from it. The way back swaps the two."""

    axis: Axis
    sent: list[int]
    received: list[int]

    @property
    def rows(self) -> int:
        return sum(self.sent)

    @property
    def arriving_rows(self) -> int:
        return sum(self.received)

    def send(self, part: Tensor, into: Tensor) -> Any:
        return dist.all_to_all_single(into, part, self.received, self.sent, self.axis.group, async_op=True)

    def send_back(self, arrived: Tensor, into: Tensor) -> Any:
        return dist.all_to_all_single(into, arrived, self.sent, self.received, self.axis.group, async_op=True)


class Exchange:
    """One tensor's parts on their way out, and perhaps their results on the way back.

    Every rank must call the same methods in the same order, and must use each part that it receives.
    """

    @torch.compiler.disable
    def __init__(self, whole: Tensor, routes: Iterable[Route]) -> None:
        """Starts to send all parts. They are consecutive along the first dim, one for each route."""
        self._transfers = transfers = _Transfers(list(routes))
        self._tickets = list(_Paired.apply(transfers.send, transfers.collect, whole))

    @torch.compiler.disable
    def receive(self, index: int) -> Tensor:
        """Waits for one part, while the later ones travel on."""
        receive, send_back = self._transfers.steps_of(index)
        return _Paired.apply(receive, send_back, self._tickets[index])[0]

    @torch.compiler.disable
    def send_back(self, index: int, result: Tensor) -> None:
        """Starts to return a result, which has a row for each row of the part that was received."""
        receive, send_back = self._transfers.steps_of(index)
        (self._tickets[index],) = _Paired.apply(send_back, receive, result)

    @torch.compiler.disable
    def collect(self) -> Tensor:
        """Waits for the results of all parts, which arrive in one tensor."""
        transfers = self._transfers
        return _Paired.apply(transfers.collect, partial(transfers.send, last_first=True), *self._tickets)[0]


class _Paired(torch.autograd.Function):
    """Applies one step to tensors in forward, and another to their gradients in backward."""

    @staticmethod
    def forward(ctx: Any, forward: _Step, backward: _Step, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.step = backward
        return forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.step(*gradients)


class _Transfers:
    """The steps of an exchange outside autograd. Between forward and backward it holds no tensor.

    A step that starts a transfer returns an empty tensor, the ticket, which the step that waits is given.
    """

    def __init__(self, routes: list[Route]) -> None:
        self._routes, self._sizes = routes, [route.rows for route in routes]
        self._arriving: dict[int, Tensor] = {}
        self._returning: Tensor | None = None
        self._works: dict[int, Any] = {}

    def steps_of(self, index: int) -> tuple[_Step, _Step]:
        return partial(self._receive, index), partial(self._send_back, index)

    def send(self, whole: Tensor, last_first: bool = False) -> tuple[Tensor, ...]:
        """A communicator runs its calls in order, so the part that is needed first must start first."""
        parts = whole.contiguous().split(self._sizes)
        for index in sorted(range(len(parts)), reverse=last_first):
            route = self._routes[index]
            self._arriving[index] = whole.new_empty(route.arriving_rows, *whole.shape[1:])
            self._works[index] = route.send(parts[index], self._arriving[index])
        return tuple(whole.new_empty(0) for _ in parts)

    def _receive(self, index: int, ticket: Tensor) -> tuple[Tensor]:
        self._works.pop(index).wait()
        return (self._arriving.pop(index),)

    def _send_back(self, index: int, result: Tensor) -> tuple[Tensor]:
        if self._returning is None:
            self._returning = result.new_empty(sum(self._sizes), *result.shape[1:])
        into = self._returning.split(self._sizes)[index]
        self._works[index] = self._routes[index].send_back(result.contiguous(), into)
        return (result.new_empty(0),)

    def collect(self, *tickets: Tensor) -> tuple[Tensor]:
        for index in range(len(self._routes)):
            self._works.pop(index).wait()
        whole, self._returning = self._returning, None
        assert whole is not None
        return (whole,)
