"""Storing frozen weights in the compute precision or in nf4, and multiplying by the latter."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from autopar.errors import InputError
from autopar.models import anatomy
from autopar.models.blocks import join
from autopar.parallel.parameter_refs import ParameterRef
from autopar.parallel.pipeline.stages import Stage
from autopar.weights import nf4

_WAY_OUT = "set training.dtypes.frozen_weights to auto"


def narrow_parameters(stage: Stage, dtype: torch.dtype, *, are_trained: bool) -> None:
    """Stores the frozen or the trained parameters in `dtype`, to which FSDP2 would cast them for each use."""
    for ref in stage.refs.distinct():
        tensor = ref.tensor
        if (
            isinstance(tensor, nn.Parameter)
            and tensor.is_floating_point()
            and tensor.requires_grad == are_trained
        ):
            ref.put(nn.Parameter(tensor.detach().to(dtype), are_trained))


def multiply_in_nf4(stage: Stage, dtype: torch.dtype) -> list[ParameterRef]:
    """Gives the linears that are to be quantized their forward, and returns their weights, for `pack`.

    Call it before anything wraps those linears.
    """
    blueprint = stage.runtime.blueprint
    names = [
        join(layer.path, name)
        for layer in (blueprint.layers[index] for index in stage.info.layers)
        for name in blueprint.quantized.get(layer.kind, ())
    ]
    if not names:
        return []
    pairs = nf4.level_pairs(dtype, stage.runtime.mesh.device)
    for name in names:
        module = stage.refs.place_of[name][0]
        if not anatomy.is_linear(module) or "forward" in vars(module):
            raise InputError(f"{name} belongs to no plain linear, so it cannot be in nf4; {_WAY_OUT}")
        module.__dict__["forward"] = partial(_forward, module, pairs, anatomy.output_dim(module) == 1)
    return [stage.refs[name] for name in names]


def pack(refs: list[ParameterRef]) -> None:
    """Replaces each meta weight, as tp has cut it, with the bytes that will hold it."""
    for ref in refs:
        rows, width = ref.tensor.shape
        packed = ref.tensor.new_empty(rows, nf4.packed_width(width), dtype=torch.uint8)
        ref.put(nn.Parameter(packed, requires_grad=False))
        ref.is_nf4 = True


def _forward(module: Any, pairs: Tensor, is_transposed: bool, rows: Tensor) -> Tensor:
    if not rows.is_floating_point():
        raise InputError(f"the model casts an input to its weight's dtype, which nf4 makes bytes; {_WAY_OUT}")
    product = _Nf4Matmul.apply(rows, module.weight, pairs, is_transposed)
    return product if module.bias is None else product + module.bias


class _Nf4Matmul(torch.autograd.Function):
    """Multiplies by a packed weight. Backward dequantizes it again, so that only the packed one is kept."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, packed: Tensor, pairs: Tensor, is_transposed: bool) -> Tensor:
        ctx.save_for_backward(packed, pairs)
        ctx.is_transposed = is_transposed
        weight = nf4.dequantize(packed, pairs)
        return functional.linear(rows, weight.t() if is_transposed else weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        weight = nf4.dequantize(*ctx.saved_tensors)
        return gradient @ (weight.t() if ctx.is_transposed else weight), None, None, None
