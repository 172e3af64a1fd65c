"""Adds to a graph what the trace cannot see: the job's op counts, and multi-token-prediction layers."""

from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from autopar.config.job import OpCount
from autopar.errors import InputError, suggest
from autopar.graph.records import (
    ONE,
    STREAM,
    Curve,
    LayerType,
    Matmul,
    ModelGraph,
    Op,
    Parameter,
    Saved,
)
from autopar.models.rules import rules


def with_op_counts(graph: ModelGraph, counts: tuple[OpCount, ...]) -> ModelGraph:
    layer_types = list(graph.layer_types)
    for index, count in enumerate(counts):
        targets = [
            place
            for place, layer_type in enumerate(layer_types)
            if fnmatchcase(layer_type.name, count.layer_kind)
            and any(is_matched(op.name, count.match) for op in layer_type.ops)
        ]
        if not targets:
            names = {op.name for layer_type in layer_types for op in layer_type.ops if op.name}
            raise InputError(
                f"model.op_counts[{index}] (match {count.match!r}, layer_kind {count.layer_kind!r}) "
                f"matches no module; {suggest(count.match, names)}\n"
                f"  The layer types are {', '.join(layer_type.name for layer_type in layer_types)}."
            )
        for place in targets:
            layer_types[place] = _declare(layer_types[place], count)
    return replace(graph, layer_types=tuple(layer_types))


def is_matched(name: str, pattern: str) -> bool:
    """Whether a glob matches the dotted name, or a module that holds it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def per_token(figure: float) -> Curve:
    return (0.0, 0.0, figure, 0.0)


def _declare(layer_type: LayerType, count: OpCount) -> LayerType:
    inside = [op for op in layer_type.ops if is_matched(op.name, count.match)]
    main = max(inside, key=lambda op: (op.core is not None, op.flops[2]))
    ops, saved = layer_type.ops, layer_type.saved
    if count.flops_per_token is not None or count.bytes_per_token is not None:
        if count.flops_per_token is None and any(op.core for op in inside):
            raise InputError(
                f"model.op_counts {count.match!r} replaces attention or a scan; state flops_per_token"
            )
        flops = sum(op.flops[2] for op in inside) if count.flops_per_token is None else count.flops_per_token
        moved = (
            sum(op.fused_bytes[2] for op in inside)
            if count.bytes_per_token is None
            else count.bytes_per_token
        )
        declared = Op(
            count.match,
            "declared",
            main.block,
            main.sharding,
            flops=per_token(flops),
            backward_flops=per_token(2 * flops),
            bytes=per_token(moved),
            backward_bytes=per_token(2 * moved),
            kernels=ONE,
            backward_kernels=ONE,
        )
        ops = (*(op for op in ops if op not in inside), declared)
    if count.saved_bytes_per_token is not None:
        size = per_token(count.saved_bytes_per_token)
        others = (item for item in saved if not is_matched(item.name, count.match))
        saved = (*others, Saved(count.match, main.block, main.sharding, bytes=size, fused_bytes=size))
    return replace(layer_type, ops=ops, saved=saved)


def with_mtp_layers(graph: ModelGraph, *configs: dict[str, Any]) -> ModelGraph:
    """Add the multi-token-prediction layers that the configs declare. The last config that has a count wins.

    Each is a copy of the last layer, behind a projection of two hidden states, and runs the head again.
    """
    scopes = [
        scope
        for config in configs
        for scope in (config.get("text_config"), config)
        if isinstance(scope, dict)
    ]
    counts = [scope[name] for scope in scopes for name in rules()["mtp_fields"] if name in scope]
    if not counts or not isinstance(counts[-1], int) or counts[-1] < 1:
        return graph
    last, width = graph.layer_type(graph.layers[-1].kind), graph.hidden_size
    projection = Op(
        "eh_proj",
        "matmul",
        None,
        STREAM,
        flops=per_token(4.0 * width * width),
        output_bytes=per_token(width * graph.element_bytes),
        kernels=ONE,
        matmul=Matmul("eh_proj.weight", 2 * width, width),
    )
    inputs = per_token(4 * width * graph.element_bytes)  # of two norms, and of the projection
    own = (
        Parameter("eh_proj.weight", (width, 2 * width), "replicated"),
        *(Parameter(f"{name}.weight", (width,), "norm") for name in ("enorm", "hnorm", "shared_head.norm")),
    )
    mtp = replace(
        last,
        name="mtp",
        section="mtp",
        parameters=last.parameters + own,
        ops=(*last.ops, projection),
        saved=(*last.saved, Saved("eh_proj", None, STREAM, bytes=inputs, fused_bytes=inputs)),
    )
    return replace(graph, layer_types=(*graph.layer_types, mtp), mtp_layers=counts[-1])
