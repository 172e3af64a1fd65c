"""PyTorch's symmetric memory, whose fused ops overlap a collective with a matmul, one chunk at a time.

They are the ops that torchtitan's async tp runs, through a pass of Inductor. Tensors here are
[sequence, token, width], and are sharded along the tokens.
"""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group


def group_named(name: str) -> Any:
    """Returns a process group by its name, which is all of it that a custom op can be given."""
    return _resolve_process_group(name)  # type: ignore[arg-type]


def load_fused_ops() -> None:
    import_module("torch.distributed._symmetric_memory")  # Importing it defines the ops.


def nvlink_matrix() -> list[list[int]]:
    """Returns the number of NVLinks between each two of this machine's GPUs, directly or by a switch."""
    detect = torch._C._distributed_c10d._detect_dma_connectivity  # type: ignore[attr-defined]
    return detect(torch._C._autograd.DeviceType.CUDA, "nvlink").matrix


def all_gather_matmul(shard: Tensor, matrices: list[Tensor], group_name: str) -> tuple[Tensor, list[Tensor]]:
    """Returns the gathered tensor, and its product with each [inner, outer] matrix."""
    whole, products = torch.ops.symm_mem.fused_all_gather_matmul(shard, matrices, 1, group_name)
    # The op lays its results out with the tokens first, which a model's `view` would not accept.
    return whole, [product.contiguous() for product in products]


def matmul_reduce_scatter(rows: Tensor, matrix: Tensor, group_name: str) -> Tensor:
    return torch.ops.symm_mem.fused_matmul_reduce_scatter(rows, matrix, "sum", 1, group_name).contiguous()
