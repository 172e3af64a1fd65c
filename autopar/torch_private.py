"""The only module that reaches PyTorch's private APIs, so an upgrade has one place to check."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map"]


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for a tensor and its views, on the meta device too."""
    return tensor.untyped_storage()._cdata


def newest_autograd_node() -> int:
    return torch.autograd._get_sequence_nr() - 1


def running_autograd_node() -> int | None:
    """The number of the node whose backward is running, as `newest_autograd_node` gave it."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def argument_names(op: "torch._ops.OpOverload") -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def mutates_input(op: "torch._ops.OpOverload") -> bool:
    return bool(op._schema.is_mutable)
