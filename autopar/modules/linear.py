"""Linear layers that multiply in a narrow number format. Their weights stay as they are."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from autopar.errors import InputError
from autopar.models.anatomy import output_dim
from autopar.modules.families import FLOAT8_ALIGNMENT

# The largest value, and for a float the bits of its mantissa and its least exponent.
_FORMATS: dict[str, tuple[float, tuple[int, int] | None]] = {
    "fp8_e4m3": (448.0, (3, -6)),
    "fp8_e5m2": (57344.0, (2, -14)),
    "fp4_e2m1": (6.0, (1, 0)),
    "int8": (127.0, None),
    "int4": (7.0, None),
}
_FLOAT8_CAPABILITY = (8, 9)


class LowPrecisionLinear(nn.Module):
    """The family's baseline, which multiplies in the weights' own precision."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.weight, self.bias = module.weight, module.bias
        vars(self).update({name: size for name, size in vars(module).items() if type(size) is int})
        self.is_transposed = output_dim(module) == 1
        # Set where tp splits the rows of the operands, so that they are scaled as whole rows are.
        self.across_ranks: Callable[[Tensor], Tensor] | None = None

    def forward(self, rows: Tensor) -> Tensor:
        product = self.multiply(rows, self.weight.t() if self.is_transposed else self.weight)
        return product if self.bias is None else product + self.bias

    def multiply(self, rows: Tensor, weight: Tensor) -> Tensor:
        return functional.linear(rows, weight)


class Float8Linear(LowPrecisionLinear):
    """A linear layer with torchao's tensorwise float8 recipe.

    It is emulated on devices without float8 units.
    """

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        try:
            from torchao import float8
            from torchao.float8.float8_linear import Float8Linear as Reference
        except ImportError:
            raise InputError("float8 training needs torchao; run: pip install torchao") from None
        # Scales that are powers of two change no mantissa, so how tensors are sharded hardly matters.
        config = float8.Float8LinearConfig(pad_inner_dim=True, round_scales_to_power_of_2=True)
        configs = {emulated: replace(config, emulate=emulated) for emulated in (False, True)}
        self._configs = {
            emulated: (Reference(1, 1, device="meta", config=config).linear_mm_config, config)
            for emulated, config in configs.items()
        }

    def multiply(self, rows: Tensor, weight: Tensor) -> Tensor:
        from torchao.float8.float8_linear import matmul_with_hp_or_float8_args

        is_native = rows.is_cuda and torch.cuda.get_device_capability(rows.device) >= _FLOAT8_CAPABILITY
        outer, inner = (-size % FLOAT8_ALIGNMENT for size in weight.shape)  # tp may leave any width
        if outer or inner:
            rows, weight = functional.pad(rows, (0, inner)), functional.pad(weight, (0, inner, 0, outer))
        product = matmul_with_hp_or_float8_args.apply(rows, weight.t(), *self._configs[not is_native])
        return product[..., :-outer].contiguous() if outer else product


class FakeQuantizedLinear(LowPrecisionLinear):
    """Rounds both operands to a format and multiplies as usual; gradients pass straight through."""

    def __init__(
        self, module: Any, weight_format: str, act_format: str, block_size: int | None = None
    ) -> None:
        super().__init__(module)
        self.formats, self.block_size = (act_format, weight_format), block_size

    def multiply(self, rows: Tensor, weight: Tensor) -> Tensor:
        return _QuantizedMatmul.apply(rows, weight, self)

    def rounded(self, *operands: Tensor) -> list[Tensor]:
        return [self._round(operand, name) for operand, name in zip(operands, self.formats, strict=True)]

    def _round(self, tensor: Tensor, name: str) -> Tensor:
        if name == "bf16":
            return tensor.bfloat16().to(tensor.dtype)
        width = tensor.shape[-1]
        size = self.block_size or width
        blocks = functional.pad(tensor.float(), (0, -width % size)).unflatten(-1, (-1, size))
        largest = blocks.abs().amax(-1, keepdim=True)
        if self.across_ranks and not self.block_size:
            largest = self.across_ranks(largest)
        limit, float_layout = _FORMATS[name]
        scale = torch.exp2(torch.ceil(torch.log2(largest.clamp(min=1e-30) / limit)))
        scaled, step = blocks / scale, blocks.new_ones(())
        if float_layout:
            step = torch.exp2(
                torch.floor(torch.log2(scaled.abs())).clamp(min=float_layout[1]) - float_layout[0]
            )
        return ((scaled / step).round() * step * scale).flatten(-2)[..., :width].to(tensor.dtype)


class _QuantizedMatmul(torch.autograd.Function):
    """Multiplies the rounded operands.

    Backward rounds them again, so it saves no more than a plain matmul.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, owner: FakeQuantizedLinear) -> Tensor:
        ctx.owner = owner
        ctx.save_for_backward(rows, weight)
        return functional.linear(*owner.rounded(rows, weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        rows, weight = ctx.owner.rounded(*ctx.saved_tensors)
        for_weight = gradient.flatten(0, -2).t() @ rows.flatten(0, -2) if ctx.needs_input_grad[1] else None
        return gradient @ weight, for_weight, None
