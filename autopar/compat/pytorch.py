"""The private APIs of PyTorch's tensors, modules, autograd and dispatcher."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map", "without_modes"]
without_modes = _disable_current_modes

READ_VALUE = torch.ops.aten._local_scalar_dense.default  # The op behind `Tensor.item`.
GROUPED_MATMUL = torch.ops.aten._grouped_mm.default
# The files whose frames lie between an op and the code that called it.
DISPATCH_FILES = re.compile(r"torch/(_ops|_compile|_dynamo/\w+)\.py$")
_FUSED_ATTENTION = (
    torch.ops.aten._scaled_dot_product_flash_attention,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu,
    torch.ops.aten._scaled_dot_product_efficient_attention,
    torch.ops.aten._scaled_dot_product_cudnn_attention,
    torch.ops.aten._scaled_dot_product_fused_attention_overrideable,
    torch.ops.aten._efficient_attention_forward,
)


def storage_id(tensor: torch.Tensor) -> int:
    """Returns a number that a tensor shares with its views, on the meta device too."""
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


def is_fused_attention(op: "torch._ops.OpOverload") -> bool:
    """Whether the op is the forward of one of the kernels behind `scaled_dot_product_attention`."""
    return op.overloadpacket in _FUSED_ATTENTION


def reset_method(module: torch.nn.Module) -> Callable[[], None] | None:
    """Returns the method that draws a module's first values. `nn.MultiheadAttention` keeps its private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def is_in_backward() -> bool:
    """Whether autograd is running a backward, as it is while a forward is recomputed."""
    return torch._C._current_graph_task_id() != -1


def stored_tensor(module: torch.nn.Module, name: str) -> torch.Tensor:
    """Returns the parameter or buffer itself, even while an instance attribute hides it."""
    tensor = module._parameters[name] if name in module._parameters else module._buffers[name]
    assert tensor is not None
    return tensor


def replace_tensor(module: torch.nn.Module, name: str, tensor: Any) -> None:
    (module._parameters if name in module._parameters else module._buffers)[name] = tensor


def without_subclass_dispatch() -> Any:
    return torch._C.DisableTorchFunctionSubclass()


def scaled_matmul(left: torch.Tensor, right: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Multiplies two float8 matrices, of which `right` must be column-major."""
    return torch._scaled_mm(left, right, scale, scale, out_dtype=torch.bfloat16)
