"""Selective activation checkpointing: a layer saves the outputs of fused attention and every second matmul.

PyTorch's own implementation needs each op of a forward to recur, which FSDP2's hooks on a layer's experts
break. It also misses an in-place write to a linear's output, and then recomputes from the changed values.
Inside a compiled graph it would keep the inputs of every piece that a graph break leaves. The modes here lie
around the compiled code instead, which calls matmuls and attention through the dispatcher.
"""

from typing import Any

import torch
from torch import Tensor

from autopar.compat.compiler import ModeOverCompiledCode, is_higher_order
from autopar.compat.pytorch import (
    argument_names,
    is_fused_attention,
    mutates_input,
    storage_id,
    tree_leaves,
    tree_map,
)
from autopar.models.fused_attention import FUSED_ATTENTION

_aten = torch.ops.aten
# Inductor allocates a matmul's output itself, and passes it as `out`.
_MATMULS = (_aten.mm.default, _aten.addmm.default, _aten.mm.out, _aten.addmm.out)


def selective_contexts(is_compiled: bool = False) -> tuple[Any, Any]:
    """Returns the contexts for a forward and for its recomputation, as `checkpoint`'s `context_fn`."""
    kept: dict[int, Any] = {}
    return (_CopyingMode if is_compiled else _SavingMode)(kept), _ReusingMode(kept)


class SelectingMode(ModeOverCompiledCode):
    """Numbers the ops whose outputs are saved, in the same way in a forward and in its recomputation."""

    def __init__(self, kept: dict[int, Any]) -> None:
        super().__init__()
        self.kept, self.chosen, self._matmuls = kept, 0, 0

    def __enter__(self) -> Any:
        self.chosen = self._matmuls = 0
        return super().__enter__()

    def chooses(self, op: Any, types: Any, args: Any, kwargs: Any) -> bool:
        # With `types`, the op has a subclass, such as a DTensor, whose storage cannot be watched for writes.
        if types or is_higher_order(op):
            return False
        self._matmuls += op in _MATMULS
        is_chosen = self._matmuls % 2 == 1 if op in _MATMULS else _is_plain_attention(op, args, kwargs)
        self.chosen += is_chosen
        return is_chosen


class _SavingMode(SelectingMode):
    """Saves the chosen outputs in forward, and forgets any that a later op overwrites."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_higher_order(op) and mutates_input(op):
            written = _storages((args[:1], kwargs.get("out")))
            for place in [place for place, output in self.kept.items() if written & _storages(output)]:
                del self.kept[place]
        output = op(*args, **kwargs)
        if self.chooses(op, types, args, kwargs):
            # A model may compile a part of itself. Such code passes `out`, and its tensors need no gradient.
            may_be_compiled = "out" in kwargs if op in _MATMULS else not args[0].requires_grad
            keep = _copy if may_be_compiled else Tensor.detach
            self.kept[self.chosen] = tree_map(lambda x: keep(x) if isinstance(x, Tensor) else x, output)
        return output


class _CopyingMode(SelectingMode):
    """Saves copies of the chosen outputs, as compiled kernels overwrite their buffers unseen."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = op(*args, **kwargs)
        if self.chooses(op, types, args, kwargs):
            self.kept[self.chosen] = tree_map(lambda x: _copy(x) if isinstance(x, Tensor) else x, output)
        return output


class _ReusingMode(SelectingMode):
    """Returns the saved outputs during recomputation, instead of running their ops again."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.chooses(op, types, args, kwargs) and self.chosen in self.kept:
            output = self.kept.pop(self.chosen)
            return kwargs["out"].copy_(output) if "out" in kwargs else output
        return op(*args, **kwargs)


def _is_plain_attention(op: Any, args: Any, kwargs: Any) -> bool:
    """Whether the op is fused attention without a mask tensor and without dropout.

    A kernel with dropout must run again, as skipping its random numbers would change the layer's later masks.
    """
    if op is FUSED_ATTENTION:  # Its further tensors are positions and sinks.
        return True
    if not is_fused_attention(op):
        return False
    has_mask = any(isinstance(item, Tensor) for item in (*args[3:], *kwargs.values()))
    return not has_mask and not (dict(zip(argument_names(op), args, strict=False)) | kwargs).get("dropout_p")


def _copy(tensor: Tensor) -> Tensor:
    """Compiled code relies on the strides, which `clone` keeps only where a tensor has no gaps."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor.detach())


def _storages(tree: Any) -> set[int]:
    return {storage_id(leaf) for leaf in tree_leaves(tree) if type(leaf) is Tensor}
