"""Async tp: whether the ranks can run it, and a block's last linear fused with its reduce-scatter."""

import socket
import warnings
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autopar.compat import symmetric_memory
from autopar.errors import AutoparWarning, one_line
from autopar.parallel.collectives import Axis
from autopar.parallel.state import RuntimeState
from autopar.parallel.tensor.entry import matrix_of


@cache
def can_fuse(tp: Axis, device: torch.device) -> bool:
    """Whether the tp ranks can read each other's memory. If not, it says so once. It is collective."""
    if reason := _why_unfused(tp, device):
        if dist.get_rank() == 0 or (tp.rank == 0 and device.type == "cuda"):
            message = f"accelerator.async_tp has no effect, because {reason}; tp runs plain collectives"
            warnings.warn(message, AutoparWarning, stacklevel=2)
        return False
    symmetric_memory.load_fused_ops()
    return True


def _why_unfused(tp: Axis, device: torch.device) -> str | None:
    if device.type != "cuda":
        return "symmetric memory needs CUDA devices"
    links: list[int] | str
    try:
        links = symmetric_memory.nvlink_matrix()[device.index]
    except RuntimeError as error:
        links = one_line(error)
    # All ranks judge the same facts, so that they take the same path.
    ranks: list[Any] = [None] * tp.size
    dist.all_gather_object(ranks, (socket.gethostname(), device.index, links), group=tp.group)
    return why_unlinked(ranks)


def why_unlinked(ranks: list[tuple[str, int, list[int] | str]]) -> str | None:
    """Each rank gives its host, its GPU, and that GPU's NVLinks to the others, or why they are unknown."""
    hosts, devices, rows = zip(*ranks, strict=True)
    if len(set(hosts)) > 1:
        return "the tp ranks are on several machines"
    if len(set(devices)) < len(devices):
        return "the tp ranks do not see each other's GPUs"
    if error := next((row for row in rows if isinstance(row, str)), None):
        return f"PyTorch cannot read the NVLinks ({error})"
    for device, row in zip(devices, rows, strict=True):
        if not all(other < len(row) and row[other] for other in devices if other != device):
            return "NVLink does not join all the tp ranks' GPUs"
    return None


class FusedExit:
    """Runs a row-parallel linear during its reduce-scatter, and its backward during the all-gather."""

    def __init__(self, linear: Any, is_transposed: bool, runtime: RuntimeState, defers: bool) -> None:
        self.linear, self.is_transposed, self.runtime, self.defers = linear, is_transposed, runtime, defers
        self.ranks, self.group_name = runtime.mesh.tp.size, runtime.mesh.tp.group.group_name

    def run(self, rows: Tensor) -> Tensor:
        weight = matrix_of(self.linear, self.is_transposed)
        if self.defers and weight.requires_grad and rows.requires_grad:
            port = self._deferring_port(rows, weight)
        else:
            port = _Port.apply(rows, weight, self.ranks, self.group_name, None)
        shard = _MatmulReduceScatter.apply(port, rows.detach(), weight.detach(), self.group_name)
        # The block sees a rank's share of the bias, as for adding it before the sum.
        return shard if self.linear.bias is None else shard + self.linear.bias * self.ranks

    @torch.compiler.disable  # Its backward adds to a list.
    def _deferring_port(self, rows: Tensor, weight: Tensor) -> Tensor:
        def defer(whole: Tensor, rows: Tensor) -> None:
            self.runtime.weight_gradients.append(
                lambda: weight.backward(_weight_gradient(whole, rows), retain_graph=True)
            )

        return _Port.apply(rows, weight.detach(), self.ranks, self.group_name, defer)


class _Port(torch.autograd.Function):
    """Saves the matmul's operands, and does its backward. Its result has only the shape of the real one.

    It is apart from the forward, so that a recomputation can stop before the matmul.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, ranks: int, group_name: str, defer: Any) -> Tensor:
        ctx.trains, ctx.group_name, ctx.defer = weight.requires_grad, group_name, defer
        ctx.save_for_backward(*((weight, rows) if ctx.trains or defer else (weight,)))
        return rows.new_zeros(()).expand(len(rows), rows.shape[1] // ranks, len(weight)).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, *rows = ctx.saved_tensors
        whole, (of_rows,) = symmetric_memory.all_gather_matmul(gradient, [weight], ctx.group_name)
        if ctx.defer:
            ctx.defer(whole, rows[0].detach())
        return of_rows, _weight_gradient(whole, rows[0]) if ctx.trains else None, None, None, None


class _MatmulReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, port: Tensor, rows: Tensor, weight: Tensor, group_name: str) -> Tensor:
        return symmetric_memory.matmul_reduce_scatter(rows, weight.t(), group_name).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient, None, None, None


def _weight_gradient(gradient: Tensor, rows: Tensor) -> Tensor:
    return gradient.flatten(0, 1).t() @ rows.flatten(0, 1)
