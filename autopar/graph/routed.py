"""Reprices MoE blocks in which Transformers runs every expert on every token, for engines that route them."""

from dataclasses import replace
from math import isclose

from autopar.graph.declared import per_token
from autopar.graph.records import ONE, SPLIT, ZERO, Curve, LayerType, Matmul, ModelGraph, Op, Saved
from autopar.models.blocks import Block


def unrouted_blocks(layer_type: LayerType) -> list[Block]:
    """List the MoE blocks whose traced FLOPs show that every expert sees every token."""

    def multiplies_all(block: Block) -> bool:
        weights = sum(p.size for p in layer_type.parameters if p.block == block.path and p.role == "expert")
        flops = sum(op.flops[2] for op in layer_type.ops if op.block == block.path and not op.matmul)
        return weights > 0 and isclose(flops, 2 * weights, rel_tol=0.01)

    return [block for block in layer_type.blocks if block.top_k and multiplies_all(block)]


def with_routed_experts(graph: ModelGraph) -> ModelGraph:
    """Return the graph as an engine runs it that sends each token only to its top-k experts."""
    if graph.unsupported_if_routed is None:
        return graph
    layer_types = []
    for layer_type in graph.layer_types:
        for block in unrouted_blocks(layer_type):
            layer_type = _routed(layer_type, block, graph.hidden_size, graph.element_bytes)
        layer_types.append(layer_type)
    return replace(graph, layer_types=tuple(layer_types), unsupported=graph.unsupported_if_routed)


def _routed(layer_type: LayerType, block: Block, hidden_size: int, element_bytes: int) -> LayerType:
    def per_routed_token(figure: float) -> Curve:
        return per_token(float(block.top_k * figure))

    matrices = [
        p for p in layer_type.parameters if p.block == block.path and p.role == "expert" and len(p.shape) == 3
    ]
    ops, saved = [], []
    for place, matrix in enumerate(matrices):
        width, is_last = matrix.size // block.experts // hidden_size, place == len(matrices) - 1
        inner, outer = (width, hidden_size) if is_last else (hidden_size, width)
        ops.append(
            Op(
                matrix.name,
                "experts",
                block.path,
                SPLIT,
                routed=True,
                flops=per_routed_token(2 * inner * outer),
                output_bytes=per_routed_token(outer * element_bytes),
                kernels=ONE,
                matmul=Matmul(matrix.name, inner, outer, splits_inner=is_last),
            )
        )
        kept = per_routed_token((inner + outer * (not is_last)) * element_bytes)
        saved.append(Saved(matrix.name, block.path, SPLIT, routed=True, bytes=kept, fused_bytes=kept))

    def thinned(op: Op) -> Op:
        if op.block != block.path or op.matmul or not op.flops[2]:
            return op
        moved = {
            name: per_token(getattr(op, name)[2] * block.top_k / block.experts)
            for name in ("bytes", "backward_bytes", "fused_bytes")
        }
        return replace(op, flops=ZERO, backward_flops=ZERO, **moved)  # type: ignore[arg-type]

    others = (replace(s, bytes=s.fused_bytes) if s.name == block.path else s for s in layer_type.saved)
    *before, last = map(thinned, layer_type.ops)
    return replace(layer_type, ops=(*before, *ops, last), saved=(*others, *saved))
