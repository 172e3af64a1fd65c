"""A block's entry under sequence parallelism: the all-gather, and the linears that read its result.

As in Megatron, only this rank's shard of the input is saved. Backward gathers it again while the input's
gradient is computed, and reduce-scatters that gradient while the weights' are.

A model calls its linears one by one, but their backward must be one step. So the entry gives each linear a
port: a tensor of its output's shape that takes no memory, and through which that output's gradient returns.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from autopar.compat.symmetric_memory import all_gather_matmul, group_named
from autopar.models import anatomy
from autopar.parallel.collectives import Axis
from autopar.parallel.pipeline.deferral import GatheringGradients
from autopar.parallel.state import RuntimeState, wrap_forward
from autopar.plan.residency import defers_weight_gradients

_PIECES = 4  # All but the last can travel unseen. More would make the matmuls narrow.


def matrix_of(linear: Any, is_transposed: bool) -> Tensor:
    """Returns a linear's weight as [outer, inner], which is not how GPT-2 stores it."""
    return linear.weight.t() if is_transposed else linear.weight


class Entry:
    """Gathers a block's input for its `linears`. With `has_other_readers`, more than those read it.

    With `is_fused`, the linears' matmuls run during the all-gather (async tp), and each port is a product.
    """

    def __init__(
        self, linears: Sequence[nn.Module], runtime: RuntimeState, *, has_other_readers: bool, is_fused: bool
    ) -> None:
        self.linears: list[Any] = list(linears)
        self.runtime, self.tp = runtime, runtime.mesh.tp
        self.group_name: str = self.tp.group.group_name
        self.has_other_readers, self.is_fused = has_other_readers, is_fused
        self.defers = defers_weight_gradients(runtime.blueprint.plan)
        self.are_transposed = [anatomy.output_dim(linear) == 1 for linear in linears]
        # Of the running forward: what the block was given, the gathered input, and the ports.
        self._running: tuple[Tensor, Tensor, list[Tensor]] | None = None
        for index, linear in enumerate(linears):
            wrap_forward(linear, partial(self._run_linear, index))

    def enter(self, shard: Tensor) -> Tensor:
        """Returns the input to call the block with. Call `leave` once the block has returned."""
        weights = [matrix_of(*pair) for pair in zip(self.linears, self.are_transposed, strict=True)]
        # Compiled code would fill the gradient of an input that nothing else reads with zeros, and add them.
        is_readable = self.has_other_readers or not torch.compiler.is_compiling()
        if self.defers and shard.requires_grad:
            whole, *ports = self._enter_deferring(shard, weights)
            is_readable = True
        else:
            whole, *ports = _Gather.apply(shard, self, is_readable, None, *weights)
        if not shard.requires_grad:
            whole = whole.detach()
            ports = [p if w.requires_grad else p.detach() for p, w in zip(ports, weights, strict=True)]
        # A read that the trace did not see would lose its gradient, so it must not pass for a right one.
        given = whole if is_readable else shard.new_full((), torch.nan).expand(whole.shape)
        self._running = given, whole.detach(), ports
        return given

    def leave(self) -> None:
        self._running = None

    @torch.compiler.disable  # Its backward adds to a list.
    def _enter_deferring(self, shard: Tensor, weights: list[Tensor]) -> tuple[Tensor, ...]:
        return _Gather.apply(shard, self, True, weights, *(weight.detach() for weight in weights))

    def _run_linear(self, index: int, forward: Callable[..., Tensor], rows: Tensor) -> Tensor:
        if self._running is None or rows is not self._running[0]:
            return forward(rows)
        (_, whole, ports), linear = self._running, self.linears[index]
        if self.is_fused:
            return ports[index] if linear.bias is None else ports[index] + linear.bias
        weight = matrix_of(linear, self.are_transposed[index]).detach()
        return _Product.apply(ports[index], whole, weight, linear.bias)


class _Product(torch.autograd.Function):
    """A linear that saves nothing, and whose backward hands its gradient to a port."""

    @staticmethod
    def forward(ctx: Any, port: Tensor, whole: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.trains_bias = bias is not None and bias.requires_grad
        # With three dims, `linear` may run a bmm, whose output selective recomputation would not keep.
        product = functional.linear(whole.flatten(0, -2), weight, bias).unflatten(0, whole.shape[:-1])
        return product.detach()  # Autograd would forbid an in-place write to a view.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, Tensor | None]:
        return gradient, None, None, gradient.sum((0, 1)) if ctx.trains_bias else None


class _Gather(torch.autograd.Function):
    """All-gathers a shard and makes the ports. Its backward is that of the gather and of all the linears."""

    @staticmethod
    def forward(
        ctx: Any, shard: Tensor, entry: Entry, is_readable: bool, deferred: Any, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(shard, *weights)
        ctx.group_name, ctx.is_readable, ctx.deferred = entry.group_name, is_readable, deferred
        ctx.runtime = entry.runtime if deferred else None
        ctx.wanted = [shard.requires_grad, *[weight.requires_grad for weight in weights]]
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        if entry.is_fused:
            whole, ports = all_gather_matmul(shard, [weight.t() for weight in weights], entry.group_name)
        else:
            whole = entry.tp.all_gather_no_grad(shard, 1)
            ports = [shard.new_zeros(()).expand(*whole.shape[:-1], len(weight)) for weight in weights]
        return whole.detach(), *[port.detach() for port in ports]

    @staticmethod
    def backward(ctx: Any, of_whole: Tensor | None, *of_ports: Tensor | None) -> tuple[Tensor | None, ...]:
        shard, *weights = ctx.saved_tensors
        used = [index for index, gradient in enumerate(of_ports) if gradient is not None]
        gradients: Any = [of_ports[index] for index in used]
        wanted = [ctx.wanted[0], *[ctx.wanted[1 + index] for index in used]]
        # As one op, it keeps its order under the compiler, which also cannot merge its gather with forward's.
        run = _backward_op if torch.compiler.is_compiling() else _backward
        of_whole = of_whole if ctx.is_readable else None
        found = list(run(shard, of_whole, gradients, [weights[i] for i in used], wanted, ctx.group_name))
        if ctx.deferred:
            pairs = [(ctx.deferred[i], of_ports[i]) for i in used if ctx.deferred[i].requires_grad]
            _defer(ctx.runtime, shard.detach(), pairs)
        results: list[Tensor | None] = [None] * (4 + len(weights))
        for place, is_wanted in zip([0, *[4 + index for index in used]], wanted, strict=True):
            results[place] = found.pop(0) if is_wanted else None
        return tuple(results)


def _backward(
    shard: Tensor,
    of_whole: Tensor | None,
    gradients: list[Tensor],
    weights: list[Tensor],
    wanted: list[bool],
    group_name: str,
) -> list[Tensor]:
    """Returns those that are `wanted` of the shard's gradient and of each weight's, in that order."""
    group = group_named(group_name)
    tp = Axis(group, group.size(), group.rank())
    gradients = [gradient.flatten(0, 1) for gradient in gradients]
    trained = [gradient for gradient, is_wanted in zip(gradients, wanted[1:], strict=True) if is_wanted]
    gathering = tp.start_all_gather(shard, 1) if trained else None
    scatters = []
    if wanted[0]:
        # Where no weight's gradient follows, each piece of the width travels while the next is computed.
        width = shard.shape[-1]
        step = width if trained or width % _PIECES else width // _PIECES
        for columns in (slice(start, start + step) for start in range(0, width, step)):
            total = None if of_whole is None else of_whole.flatten(0, 1)[:, columns].clone()
            for gradient, weight in zip(gradients, weights, strict=True):
                part = weight[:, columns]
                total = gradient @ part if total is None else total.addmm_(gradient, part)
            assert total is not None
            scatters.append(tp.start_reduce_scatter(total.unflatten(0, (len(shard), -1)), 1))
            del total
    found = _weight_gradients(gathering(), trained) if gathering else []
    if not scatters:
        return found
    return [torch.cat([wait() for wait in scatters], -1) if len(scatters) > 1 else scatters[0](), *found]


_backward_op = torch.library.custom_op("autopar::entry_backward", _backward, mutates_args=())


@_backward_op.register_fake
def _backward_shapes(
    shard: Tensor, of_whole: Any, gradients: Any, weights: list[Tensor], wanted: list[bool], group_name: str
) -> list[Tensor]:
    tensors = zip((shard, *weights), wanted, strict=True)
    return [tensor.new_empty(tensor.shape) for tensor, is_wanted in tensors if is_wanted]


def _weight_gradients(whole: Tensor, gradients: Sequence[Tensor]) -> list[Tensor]:
    return [gradient.flatten(0, -2).t() @ whole.flatten(0, 1) for gradient in gradients]


def _defer(runtime: RuntimeState, shard: Tensor, pairs: list[tuple[Tensor, Any]]) -> None:
    """Queues the weights' gradients. Each pair is a weight, and the gradient of its linear's output."""

    def finish(whole: Tensor) -> None:
        weights, gradients = zip(*pairs, strict=True)
        torch.autograd.backward(weights, _weight_gradients(whole, gradients), retain_graph=True)

    if pairs:
        start = partial(runtime.mesh.tp.start_all_gather, shard, 1)
        GatheringGradients(start, finish).join(runtime.weight_gradients)
