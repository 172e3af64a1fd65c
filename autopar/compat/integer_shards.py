"""`fully_shard` for modules that hold integer parameters, such as the bytes of weights in nf4."""

from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

from autopar.compat.targets import require


class _IntegersKept(FSDPParam):
    """Treats integers as PyTorch does from 2.12 on: they need no gradient, and are not cast."""

    def _init_sharded_param(self, *args: Any, **kwargs: Any) -> None:
        # 2.11 first makes the shard a Parameter with the default `requires_grad`, and corrects that later.
        constructor = nn.Parameter.__new__
        defaults, constructor.__defaults__ = constructor.__defaults__, (None, False)
        try:
            super()._init_sharded_param(*args, **kwargs)
        finally:
            constructor.__defaults__ = defaults

    def init_dtype_attrs(self, mp_policy: fsdp.MixedPrecisionPolicy) -> None:
        super().init_dtype_attrs(mp_policy)
        if not self.orig_dtype.is_floating_point:
            self.param_dtype = None


def fully_shard(module: nn.Module, **options: Any) -> None:
    """PyTorch's `fully_shard`, with the same arguments."""
    require(FSDPParam, "_init_sharded_param", "init_dtype_attrs")
    # A build from between two releases, such as 2.12.0a0, counts as the earlier one.
    is_old = torch.__version__ < "2.12"
    with patch.object(_fsdp_param_group, "FSDPParam", _IntegersKept) if is_old else nullcontext():
        fsdp.fully_shard(module, **options)
