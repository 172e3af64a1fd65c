"""Deferring weight gradients, so that zero-bubble schedules can compute them in the pipeline's bubbles.

PyTorch's own split walks back from each weight separately, which would repeat the collectives on the way.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from autopar.models import anatomy, experts
from autopar.parallel.state import RuntimeState, wrap_forward


class _InputGradientFirst(torch.autograd.Function):
    """A matmul whose backward computes the input's gradient (B), and queues the weights' (W) for later."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        matmul: Callable[[Tensor], Tensor],
        weights: list[Tensor],
        runtime: RuntimeState,
    ) -> Tensor:
        with torch.enable_grad():
            ctx.rows = rows.detach().requires_grad_()
            output = matmul(ctx.rows)
            ctx.edge = get_gradient_edge(output)
        ctx.weights, ctx.runtime = weights, runtime
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (input_gradient,) = torch.autograd.grad([ctx.edge], [ctx.rows], [gradient], retain_graph=True)
        later = partial(
            torch.autograd.backward, [ctx.edge], [gradient], retain_graph=True, inputs=ctx.weights
        )
        ctx.runtime.weight_gradients.append(later)
        del ctx.edge, ctx.rows
        return input_gradient, None, None, None


class GatheringGradients:
    """Deferred weight gradients whose input must be gathered first. `start` begins that all-gather."""

    def __init__(self, start: Callable[[], Callable[[], Tensor]], finish: Callable[[Tensor], None]) -> None:
        self.start, self.finish = start, finish
        self.beside: Callable[[], None] | None = None

    def join(self, queue: list[Callable[[], None]]) -> None:
        """Enters the queue, and takes the last matmul from it, to run while the input travels."""
        if queue and not isinstance(queue[-1], GatheringGradients):
            self.beside = queue.pop()
        queue.append(self)

    def __call__(self) -> None:
        gathering = self.start()
        if self.beside:
            self.beside()
            self.beside = None
        self.finish(gathering())


def defer_weight_gradients(root: nn.Module, runtime: RuntimeState) -> None:
    """Splits the backward of every linear and expert matmul. Call it first, so that it wraps nothing else."""

    def deferred(module: nn.Module, matmul: Callable[..., Tensor], rows: Tensor, *rest: Any) -> Tensor:
        weights = [parameter for parameter in module.parameters(recurse=False) if parameter.requires_grad]
        if not (weights and rows.requires_grad and torch.is_grad_enabled()):
            return matmul(rows, *rest)
        return _InputGradientFirst.apply(rows, lambda own: matmul(own, *rest), weights, runtime)

    for module in root.modules():
        if anatomy.is_linear(module) and "forward" not in vars(module):  # An override may do more there.
            wrap_forward(module, partial(deferred, module))
        elif experts.is_experts(module):
            experts.multiply_through(module, partial(deferred, module, experts.multiplier_of(module)))
