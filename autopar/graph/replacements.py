"""Adjusts a traced layer's ops for the built-in replacement modules, whose own kernels are not traced."""

from dataclasses import replace

from torch import nn

from autopar.graph.records import ONE, SPLIT, Curve, LayerType, Op
from autopar.models.anatomy import is_linear
from autopar.models.blocks import Block, is_within, join, relative
from autopar.modules import families
from autopar.modules.fused import fusable_names
from autopar.modules.matching import Matched


def with_replacements(
    layer_type: LayerType, layer: nn.Module, layer_path: str, matched: dict[str, Matched], element_bytes: int
) -> LayerType:
    ops, blocks = list(layer_type.ops), layer_type.blocks
    for path, found in matched.items():
        if not is_within(path, layer_path):
            continue
        name = relative(path, layer_path)
        # The trace does not show how a replacement would read a block's input.
        blocks = tuple(replace(b, entries=()) if _may_replace_linear(name, layer, b) else b for b in blocks)
        if linear := found.built_in(families.LINEAR):
            number_format = "fake" if linear.selectors["is_fake_quantize"] else "fp8"
            ops = _changed(ops, name, number_format=number_format, block_size=linear.selectors["block_size"])
        elif experts := found.built_in(families.EXPERTS):
            ops = _changed(ops, name, is_looped=experts.selectors["implementation"] == "loop")
        elif found.built_in(families.FUSED):
            ops = _fused(
                ops, [join(name, part) for part in fusable_names(layer.get_submodule(name))], element_bytes
            )
    return replace(layer_type, ops=tuple(ops), blocks=blocks)


def _may_replace_linear(name: str, layer: nn.Module, block: Block) -> bool:
    is_related = block.holds(name) or is_within(block.path, name)
    return is_related and any(map(is_linear, layer.get_submodule(name).modules()))


def _changed(ops: list[Op], path: str, **fields: object) -> list[Op]:
    return [
        replace(op, matmul=replace(op.matmul, **fields)) if op.matmul and is_within(op.name, path) else op  # type: ignore[arg-type]
        for op in ops
    ]


def _fused(ops: list[Op], names: list[str], element_bytes: int) -> list[Op]:
    parts = [op for op in ops if op.matmul and op.name in names]
    if not parts:
        return ops
    first, outer = parts[0], sum(op.matmul.outer for op in parts if op.matmul)
    assert first.matmul
    sharding = SPLIT if any(op.sharding == SPLIT for op in parts) else first.sharding
    totals = {name: _summed([getattr(op, name) for op in parts]) for name in ("flops", "output_bytes")}
    matmul = replace(first, sharding=sharding, matmul=replace(first.matmul, outer=outer), **totals)  # type: ignore[arg-type]
    weights: Curve = (2.0 * first.matmul.inner * outer * element_bytes, 0.0, 0.0, 0.0)
    joining = Op(
        first.name, "elementwise", first.block, sharding, bytes=weights, kernels=ONE, backward_kernels=ONE
    )
    joining = replace(joining, backward_bytes=_summed([weights, *[totals["output_bytes"]] * 2]))
    return [new for op in ops for new in ((joining, matmul) if op is first else () if op in parts else (op,))]


def _summed(curves: list[Curve]) -> Curve:
    c0, c1, c2, c3 = map(sum, zip(*curves, strict=True))
    return c0, c1, c2, c3


def loss_chunks(matched: dict[str, Matched]) -> int:
    """Return the number of chunks that ChunkedLoss computes the logits in, or 0 if it is not used."""
    heads = (found.built_in(families.CHUNKED_LOSS) for found in matched.values())
    return max((head.selectors["chunks"] for head in heads if head), default=0)
