"""LoRA in the graph. Adapted weights are traced as trainable, which keeps the inputs that adapters need."""

from dataclasses import replace
from typing import Any

from autopar.graph.records import STREAM, WHOLE, Curve, Kind, Op, Parameter, Product, Saved
from autopar.models.blocks import Split, relative
from autopar.models.lora import DOWN, UP

_ONE: Curve = (1.0, 0.0, 0.0, 0.0)


def with_adapters(kind: Kind, rank: int, element_bytes: int) -> Kind:
    """Every weight that still trains is frozen, and gets an adapter."""
    adapted = {parameter.name: parameter for parameter in kind.parameters if parameter.trainable}
    added: dict[str, Parameter] = {}
    ops, saved = [], list(kind.saved)
    for op in kind.ops:
        if not (op.product and op.product.weight in adapted):
            ops.append(op)
            continue
        down, up = _matrices(adapted[op.product.weight], op.product, rank)
        added |= {down.name: down, up.name: up}
        narrow = _scaled(op.flops, rank * element_bytes / (2 * op.product.inner * op.product.outer))
        zone = STREAM if op.block is None else WHOLE
        ops += _adapter_ops(op, op.product, down, up, narrow, zone)
        saved.append(Saved(op.name, op.block, zone, bytes=narrow, fused_bytes=narrow))
    blocks = (
        replace(
            block,
            splits=block.splits
            | {
                relative(p.name, block.path): p.split
                for p in added.values()
                if p.split and p.block == block.path
            },
        )
        for block in kind.blocks
    )
    frozen = (replace(parameter, trainable=False) for parameter in kind.parameters)
    return replace(
        kind, parameters=(*frozen, *added.values()), blocks=tuple(blocks), ops=tuple(ops), saved=tuple(saved)
    )


def _matrices(weight: Parameter, product: Product, rank: int) -> tuple[Parameter, Parameter]:
    """The one on the side that tp splits is split alike; the other is replicated."""
    owner, split = weight.name.removesuffix("weight"), weight.split
    down_split = Split(1, split.segments) if split and product.splits_inner else None
    up_split = Split(0, split.segments) if split and not product.splits_inner else None
    return (
        Parameter(owner + DOWN, (rank, product.inner), "adapter", block=weight.block, split=down_split),
        Parameter(owner + UP, (product.outer, rank), "adapter", block=weight.block, split=up_split),
    )


def _adapter_ops(
    op: Op, product: Product, down: Parameter, up: Parameter, narrow: Curve, whole_zone: str
) -> list[Op]:
    rank, is_row_wise = down.shape[0], product.splits_inner
    down_zone, up_zone = (op.zone, whole_zone) if is_row_wise else (whole_zone, op.zone)
    into = Product(down.name, product.inner, rank, is_row_wise, product.backward_products, product.is_fp32)
    out_of = Product(up.name, rank, product.outer, is_fp32=product.is_fp32)
    # Scaling the adapter's result and adding it to the weight's, each a pass over the output.
    passes: dict[str, Any] = {
        name: _scaled(op.output_bytes, count)
        for name, count in (("bytes", 5), ("backward_bytes", 5), ("fused_bytes", 3))
    }
    return [
        replace(op, product=replace(product, backward_products=product.backward_products - 1)),
        replace(
            op,
            zone=down_zone,
            product=into,
            flops=_scaled(op.flops, rank / product.outer),
            output_bytes=narrow,
        ),
        replace(op, zone=up_zone, product=out_of, flops=_scaled(op.flops, rank / product.inner)),
        Op(
            op.name,
            "elementwise",
            op.block,
            up_zone,
            "adapter",
            kernels=_scaled(_ONE, 2),
            backward_kernels=_scaled(_ONE, 2),
            **passes,
        ),
    ]


def _scaled(curve: Curve, factor: float) -> Curve:
    return curve[0] * factor, curve[1] * factor, curve[2] * factor, curve[3] * factor
