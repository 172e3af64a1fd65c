"""The private parts of PyTorch that a dry run relies on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed.fake_pg import FakeStore

from autopar.compat.pipelining import IS_OLD_PIPELINING
from autopar.compat.pytorch import without_modes
from autopar.compat.targets import require

__all__ = ["FakeTensor", "FakeTensorMode", "fake_group"]


@contextmanager
def fake_group(rank: int, world_size: int) -> Iterator[None]:
    """A process group whose other ranks do not exist, and whose collectives move nothing."""
    require(ShardingPropagator, "_propagate_tensor_meta_non_cached")
    if not IS_OLD_PIPELINING:
        require(PipelineStage, "_warmup_backward_result")
    infer = ShardingPropagator._propagate_tensor_meta_non_cached

    def infer_unseen(*args: Any, **kwargs: Any) -> Any:
        # DTensor finds shapes by running an op at its unsharded size, which no rank ever holds.
        with without_modes():
            return infer(*args, **kwargs)

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    try:
        with (
            patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", infer_unseen),
            patch.object(PipelineStage, "_warmup_backward_result", _all_shapes_are_stated, create=True),
        ):
            yield
    finally:
        dist.destroy_process_group()
        # DTensor would give the next group's tensors this one's meshes, and with them this rank's place.
        _clear_sharding_prop_cache()


def _all_shapes_are_stated(*args: Any, **kwargs: Any) -> torch.Tensor:
    """Stands in for the vote in which a pipeline's stages agree that they need not infer their shapes."""
    return torch.tensor(1)
