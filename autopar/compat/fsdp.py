"""The private parts of FSDP2 and DTensor that autopar relies on."""

from collections.abc import Iterator
from typing import Any

from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor.placement_types import _StridedShard

from autopar.compat.targets import require


def sharding_order(tensor: Any) -> list[tuple[int | None, int, int]]:
    """Lists a DTensor's placements in the order in which they were applied.

    Each entry has the sharded dim (None for `Replicate`), this rank's index, and the number of ranks.
    """
    mesh = tensor.device_mesh
    entries = zip(tensor.placements, mesh.get_coordinate(), mesh.shape, strict=True)
    # FSDP2 marks its placement as strided where it shards a dim that tp has sharded before it.
    in_order = sorted(entries, key=lambda entry: isinstance(entry[0], _StridedShard))
    return [(getattr(placement, "dim", None), rank, ranks) for placement, rank, ranks in in_order]


def _parameter_groups(modules: list[Any]) -> Iterator[Any]:
    for state in (module._get_fsdp_state() for module in modules):
        if hasattr(state, "_fsdp_param_groups"):
            yield from state._fsdp_param_groups
        elif state._fsdp_param_group:  # In PyTorch 2.11, a module has one group at most.
            yield state._fsdp_param_group


def fold_gradients(modules: list[Any]) -> None:
    """Add gradients that were computed outside FSDP2's hooks to its fp32 sums."""
    require(FSDPParam, "_unsharded_param")
    for group in _parameter_groups(modules):
        for parameter in group.fsdp_params:
            if hasattr(parameter, "_unsharded_param"):
                parameter.accumulate_unsharded_grad_if_needed()
                parameter.to_accumulated_grad_if_needed()


def reduce_gradients(modules: list[Any]) -> None:
    """Reduce what a stage's backwards have summed, and free its gathered weights. The root comes first."""
    for module in modules:
        module.set_is_last_backward(True)
        module.set_requires_gradient_sync(True, recurse=False)
        module.set_reshard_after_backward(True, recurse=False)
    for group in _parameter_groups(modules):
        group.post_backward()
    if modules:
        modules[0]._get_fsdp_state()._root_post_backward_final_callback()
