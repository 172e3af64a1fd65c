"""The collectives that PyTorch 2.13 renamed. From that release on, their older names warn."""

import torch.distributed as dist

__all__ = ["all_gather_single", "reduce_scatter_single"]

if hasattr(dist, "all_gather_single"):
    all_gather_single, reduce_scatter_single = dist.all_gather_single, dist.reduce_scatter_single
else:
    all_gather_single, reduce_scatter_single = dist.all_gather_into_tensor, dist.reduce_scatter_tensor
