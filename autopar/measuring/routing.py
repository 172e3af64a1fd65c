"""How unevenly the routers load the ep ranks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autopar.models import experts
from autopar.parallel.model import ParallelModel, internals_of

_MATMULS_PER_ROW = 2  # An expert's up and down projections.


def routed_experts(model: ParallelModel) -> list[Any]:
    return [
        module
        for stage in internals_of(model).stages
        for module in stage.modules()
        if hasattr(module, "is_transposed")
    ]


def runner_of(module: Any) -> experts.RunExperts:
    return getattr(module, "_autopar_run_experts", experts.run_experts)


class Skew:
    """Measures the routers' imbalance from the rows' shapes alone, so the host never waits for the device."""

    def __init__(self, model: ParallelModel) -> None:
        self._mesh = internals_of(model).mesh
        self._received = 0
        self._loads: list[float] = []
        for module in routed_experts(model):
            experts.run_experts_through(module, partial(self._run, runner_of(module)))
            experts.multiply_through(module, partial(self._multiply, experts.multiplier_of(module)))

    def _run(self, run: experts.RunExperts, module: Any, rows: Tensor, counts: Tensor) -> Tensor:
        self._received = 0
        results = run(module, rows, counts)
        self._loads.append(self._received / _MATMULS_PER_ROW / len(rows))
        return results

    def _multiply(self, multiply: Callable[..., Tensor], rows: Tensor, *rest: Tensor) -> Tensor:
        self._received += len(rows)  # Under ep_overlap, each group of experts has calls of its own.
        return multiply(rows, *rest)

    def seen(self) -> float:
        """The busiest ep rank's rows over an even share, averaged over the calls; 0 without experts."""
        if not self._loads:
            return 0.0
        loads = torch.tensor(self._loads, device=self._mesh.device)
        return float(self._mesh.ep.all_reduce_no_grad(loads, dist.ReduceOp.MAX).mean())
