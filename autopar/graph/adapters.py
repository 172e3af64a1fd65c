"""Adds LoRA's parameters and ops to a graph.

The trace treats each adapted weight as trainable, so that it saves the inputs that the adapter needs.
"""

from dataclasses import replace
from typing import Any

from autopar.config.job import LoraSection
from autopar.graph.records import (
    ONE,
    STREAM,
    WHOLE,
    Curve,
    Layer,
    LayerType,
    Matmul,
    ModelGraph,
    Op,
    Parameter,
    Saved,
)
from autopar.models.blocks import Block, Split, join, relative
from autopar.models.lora import DOWN, UP


def with_adapters(graph: ModelGraph, weights: list[str], lora: LoraSection) -> ModelGraph:
    """Freeze these weights, and give each an adapter.

    A layer type is split where `modules_to_save` trains a weight in full in only some of its layers.
    """
    wanted, variants = set(weights), {each.name: list[set[str]]() for each in graph.layer_types}

    def name_of(kind: str, variant: int) -> str:
        return f"{kind}#lora{variant + 1}" if variant else kind

    def retyped(layer: Layer) -> Layer:
        own = {p.name for p in graph.layer_type(layer.kind).parameters if join(layer.path, p.name) in wanted}
        if own not in variants[layer.kind]:
            variants[layer.kind].append(own)
        return replace(layer, kind=name_of(layer.kind, variants[layer.kind].index(own)))

    layers, towers = tuple(map(retyped, graph.layers)), tuple(map(retyped, graph.towers))
    layer_types = tuple(
        replace(_adapted(each, names, lora, graph.element_bytes), name=name_of(each.name, variant))
        for each in graph.layer_types
        for variant, names in enumerate(variants[each.name])
    )
    return replace(graph, layer_types=layer_types, layers=layers, towers=towers)


def _adapted(layer_type: LayerType, names: set[str], lora: LoraSection, element_bytes: int) -> LayerType:
    rank = lora.rank
    adapted = {parameter.name: parameter for parameter in layer_type.parameters if parameter.name in names}
    added: dict[str, Parameter] = {}
    ops, saved = [], list(layer_type.saved)
    for op in layer_type.ops:
        if not (op.matmul and op.matmul.weight in adapted):
            ops.append(op)
            continue
        down, up = _matrices(adapted[op.matmul.weight], op.matmul, rank)
        added |= {down.name: down, up.name: up}
        narrow = _scaled(op.flops, rank * element_bytes / (2 * op.matmul.inner * op.matmul.outer))
        sharding = STREAM if op.block is None else WHOLE
        ops += _adapter_ops(op, op.matmul, down, up, narrow, sharding)
        saved.append(Saved(op.name, op.block, sharding, bytes=narrow, fused_bytes=narrow))
        if lora.dropout:
            # The adapter then keeps a dropped copy of the input and its mask, and nothing needs the input.
            saved = [each for each in saved[:-1] if each.name != op.name or each.fusion] + saved[-1:]
            dropout, kept = _dropout(op, op.matmul, element_bytes)
            ops.append(dropout)
            saved.append(kept)
    blocks = (
        replace(
            block,
            entries=_entries(block, names, lora),
            splits=block.splits
            | {
                relative(p.name, block.host): p.split
                for p in added.values()
                if p.split and p.block == block.path
            },
        )
        for block in layer_type.blocks
    )
    frozen = (replace(p, trainable=False) if p.name in adapted else p for p in layer_type.parameters)
    return replace(
        layer_type,
        parameters=(*frozen, *added.values()),
        blocks=tuple(blocks),
        ops=tuple(ops),
        saved=tuple(saved),
    )


def _entries(block: Block, adapted: set[str], lora: LoraSection) -> tuple[str, ...]:
    """An adapted linear reads its input twice, or once through a dropout, which is no linear."""
    entries: list[str] = []
    for name in block.entries:
        if join(block.path, name, "weight") not in adapted:
            entries.append(name)
        elif lora.dropout:
            return ()
        else:
            entries += [join(name, "base_layer"), join(name, DOWN.removesuffix(".weight"))]
    return tuple(entries)


def _matrices(weight: Parameter, matmul: Matmul, rank: int) -> tuple[Parameter, Parameter]:
    """Return an adapter's A and B.

    The one on the side that tp splits is split too; the other is replicated.
    """
    owner, split = weight.name.removesuffix("weight"), weight.split
    down_split = Split(1, split.segments) if split and matmul.splits_inner else None
    up_split = Split(0, split.segments) if split and not matmul.splits_inner else None
    return (
        Parameter(owner + DOWN, (rank, matmul.inner), "adapter", block=weight.block, split=down_split),
        Parameter(owner + UP, (matmul.outer, rank), "adapter", block=weight.block, split=up_split),
    )


def _adapter_ops(
    op: Op, matmul: Matmul, down: Parameter, up: Parameter, narrow: Curve, whole_sharding: str
) -> list[Op]:
    rank, is_row_wise = down.shape[0], matmul.splits_inner
    down_sharding, up_sharding = (
        (op.sharding, whole_sharding) if is_row_wise else (whole_sharding, op.sharding)
    )
    into = Matmul(down.name, matmul.inner, rank, is_row_wise, matmul.backward_matmuls, matmul.is_fp32)
    out_of = Matmul(up.name, rank, matmul.outer, is_fp32=matmul.is_fp32)
    # Scaling the adapter's result and adding it to the weight's, each a pass over the output.
    passes: dict[str, Any] = {
        name: _scaled(op.output_bytes, count)
        for name, count in (("bytes", 5), ("backward_bytes", 5), ("fused_bytes", 3))
    }
    return [
        replace(op, matmul=replace(matmul, backward_matmuls=matmul.backward_matmuls - 1)),
        replace(
            op,
            sharding=down_sharding,
            matmul=into,
            flops=_scaled(op.flops, rank / matmul.outer),
            output_bytes=narrow,
        ),
        replace(op, sharding=up_sharding, matmul=out_of, flops=_scaled(op.flops, rank / matmul.inner)),
        Op(
            op.name,
            "elementwise",
            op.block,
            up_sharding,
            "adapter",
            kernels=_scaled(ONE, 2),
            backward_kernels=_scaled(ONE, 2),
            **passes,
        ),
    ]


def _dropout(op: Op, matmul: Matmul, element_bytes: int) -> tuple[Op, Saved]:
    """Return the op that drops some of an adapter's input, and the copy and mask that it keeps."""
    elements, name = _scaled(op.flops, 1 / (2 * matmul.outer)), f"{op.name}.lora_dropout"
    sharding = op.sharding if matmul.splits_inner else STREAM if op.block is None else WHOLE
    kept = _scaled(elements, element_bytes + 1)
    # The mask is written and read. A copy, the masking and the scaling each read and write the input.
    moved, kernels = _scaled(elements, 6 * element_bytes + 2), _scaled(ONE, 4)
    return (
        Op(
            name,
            "elementwise",
            op.block,
            sharding,
            "adapter",
            bytes=moved,
            backward_bytes=moved,
            fused_bytes=_scaled(kept, 2),
            kernels=kernels,
            backward_kernels=kernels,
        ),
        Saved(name, op.block, sharding, bytes=kept, fused_bytes=kept),
    )


def _scaled(curve: Curve, factor: float) -> Curve:
    return curve[0] * factor, curve[1] * factor, curve[2] * factor, curve[3] * factor
