"""The private parts of PyTorch that a tensor subclass needs in order to wrap another tensor."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import optimizer
from torch.utils import _foreach_utils

_aten = torch.ops.aten
# Each of these treats every element alone, although PyTorch does not tag it as pointwise.
_ELEMENTWISE = {
    *(_aten.detach, _aten.alias, _aten._to_copy, _aten.copy_, _aten.zero_, _aten.fill_),
    *(_aten.empty_like, _aten.zeros_like, _aten.ones_like, _aten.full_like),
    *(_aten._fused_adam_, _aten._fused_adamw_, _aten._fused_sgd_, _aten._fused_adagrad_),
}
_FOREACH_REDUCTIONS = (_aten._foreach_norm, _aten._foreach_max, _aten._foreach_powsum)
FOREACH_NORM = _aten._foreach_norm.Scalar


class WrapperTensor(Tensor):
    """A tensor with a shape and no storage. Every op on it goes to `__torch_dispatch__`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __init_subclass__(cls) -> None:
        # Otherwise optimizers and clipping would take their slow path, one tensor at a time.
        optimizer._foreach_supported_types.append(cls)
        _foreach_utils._foreach_supported_types.append(cls)

    @classmethod
    def shell(
        cls, shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: torch.dtype, device: torch.device
    ) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)

    def count_as_parameter(self) -> None:
        """Makes `isinstance(self, nn.Parameter)` true."""
        self._is_param = True


def is_elementwise(op: Any) -> bool:
    if op.__name__.startswith("_foreach_"):
        return op.overloadpacket not in _FOREACH_REDUCTIONS
    return torch.Tag.pointwise in op.tags or op.overloadpacket in _ELEMENTWISE


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Returns the arguments that the op changes in place."""
    arguments = op._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    return [given.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write]
