"""Assembles a model's graph from its traces: the layer types, the towers, the embedding and the head."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any

import torch

from autopar.compat.hugging_face import is_transformers
from autopar.graph import structure
from autopar.graph.ends import find_ends, placed_ends
from autopar.graph.entries import entry_linears
from autopar.graph.flow import claim_events, with_flow_blocks
from autopar.graph.placements import Placements
from autopar.graph.positions import OUTSIDE, position_reads
from autopar.graph.profiling import Part, profile
from autopar.graph.records import Layer, LayerType, ModelGraph
from autopar.graph.replacements import loss_chunks, with_replacements
from autopar.graph.roles import find_blocks, layer_parameters
from autopar.graph.routed import unrouted_blocks
from autopar.graph.shapes import shapes_of
from autopar.graph.side_inputs import carried_inputs, side_inputs_of
from autopar.graph.tracing import Trace, Tracer, parameter_storages, structure_of
from autopar.graph.unsupported import is_encoder_decoder, unsupported_reasons
from autopar.models.blocks import join


def assemble(
    tracer: Tracer, implementation: str, traces: list[Trace], dtype: torch.dtype, placements: Placements
) -> ModelGraph:
    model, trace = tracer.model, traces[0]
    assert trace.logits is not None
    config = getattr(model, "config", None)
    layer_types: list[LayerType] = []
    type_of = _stack_types(tracer, traces, layer_types, dtype, placements)
    towers = _towers(tracer, trace, layer_types, dtype)
    ends = placed_ends(
        find_ends(model, list(tracer.layers), trace, not tracer.inputs_fn), placements, list(tracer.layers)
    )
    embedding, head = (
        LayerType(name, name, parameters, (), *profile(Part(name, model, "", parameters), traces))
        for name, parameters in (("embedding", ends.embedding), ("head", ends.head))
    )
    embedding = replace(embedding, position_reads=position_reads(trace, OUTSIDE))
    stated = placements.unsupported | ends.unsupported
    hidden_size, tokens = trace.layer_calls[0].inputs[0].shape[-1], trace.batch * trace.seq_len
    carried = carried_inputs(tracer, traces)
    carried_tokens = -(-sum(prod(value.shape[1:]) for value in carried.values()) // hidden_size)
    rewritten = _rewritten_blocks(type_of)
    return ModelGraph(
        model_type=getattr(config, "model_type", type(model).__name__),
        architecture=type(model).__name__,
        hidden_size=hidden_size,
        vocab_size=-(-prod(trace.logits.shape) // tokens) if tracer.inputs_fn else trace.logits.shape[-1],
        element_bytes=dtype.itemsize,
        embedding=embedding,
        head=head,
        layer_types=tuple(layer_types),
        layers=tuple(Layer(path, type_of[traced].name) for path, traced in trace.traced_as.items()),
        towers=towers,
        attention=implementation,
        max_positions=ends.max_positions,
        unsupported=unsupported_reasons(tracer, traces, type_of, stated),
        unsupported_if_routed=unsupported_reasons(tracer, traces, type_of, stated, rewritten)
        if rewritten
        else None,
        side_inputs=side_inputs_of(trace, parameter_storages(model)),
        needs_sequence_parallel=placements.needs_sequence_parallel,
        loss_chunks=loss_chunks(placements.matched),
        takes_token_ids=not tracer.inputs_fn,
        stops_after=tracer.stops_after,
        carried=tuple(carried),
        carried_tokens=carried_tokens,
    )


def _stack_types(
    tracer: Tracer,
    traces: list[Trace],
    layer_types: list[LayerType],
    dtype: torch.dtype,
    placements: Placements,
) -> dict[str, LayerType]:
    """Return the type of each layer that was traced, by its path. New types are added to `layer_types`."""
    has_encoder = is_encoder_decoder(tracer.model)
    type_of = {}
    for path in dict.fromkeys(traces[0].traced_as.values()):
        section = "encoder" if has_encoder and "encoder" in path else "decoder"
        layer_type = _layer_type(tracer, path, section, traces, placements)
        layer_type = with_replacements(
            layer_type, tracer.layers[path], path, placements.matched, dtype.itemsize
        )
        type_of[path] = _register(layer_types, layer_type, has_encoder)
    return type_of


def _rewritten_blocks(type_of: dict[str, LayerType]) -> set[str]:
    """Return the blocks of layers that run every expert. An engine that routes has its own code for them."""
    return {
        join(path, block.path)
        for path, layer_type in type_of.items()
        if unrouted_blocks(layer_type)
        for block in layer_type.blocks
    }


def _layer_type(
    tracer: Tracer, path: str, section: str, traces: list[Trace], placements: Placements
) -> LayerType:
    layer = tracer.layers[path]
    events = [event for event in traces[0].recorder.events if event.part == path] if traces else []
    blocks = find_blocks(layer, path, events) if section != "tower" else []
    named_counts = None
    if section != "tower" and not is_transformers(tracer.model):
        named_counts = tuple((block.heads, block.kv_heads, block.top_k) for block in blocks)
        blocks = with_flow_blocks(blocks, path, tracer, traces, placements.is_stated)
    blocks = placements.blocks(path, blocks) if section != "tower" else []
    blocks = [structure.confirmed(block, path, tracer, traces[0]) for block in blocks]
    claim_events(blocks, path, tracer, traces)
    placements.check_confirmed(path, blocks)
    blocks = [replace(block, entries=entry_linears(block, layer, path, traces[0])) for block in blocks]
    parameters = placements.with_storage(path, layer_parameters(layer, blocks))
    parameters = tuple(replace(p, tied_to=tracer.ties[path].get(p.name)) for p in parameters)
    part = Part(path, layer, path, parameters, tuple(blocks), tracer.unseen)
    ops, saved = profile(part, traces) if traces else ((), ())
    lengths = [call.tuple_length for trace in traces[:1] for call in trace.layer_calls if call.path == path]
    reads = position_reads(traces[0], path) if section != "tower" else ()
    length = max(lengths, default=0)
    return LayerType("", section, parameters, tuple(blocks), ops, saved, length, reads, named_counts)


def _register(
    layer_types: list[LayerType], layer_type: LayerType, has_encoder: bool, name: str = ""
) -> LayerType:
    """Return the known layer type that equals this one, or else name this one and add it to the list."""
    if equal := next((known for known in layer_types if replace(known, name="") == layer_type), None):
        return equal
    name = name or (layer_type.section if has_encoder else _describe(layer_type))
    taken = Counter(known.name.partition("#")[0] for known in layer_types)[name]
    layer_types.append(replace(layer_type, name=f"{name}#{taken + 1}" if taken else name))
    return layer_types[-1]


def _describe(layer_type: LayerType) -> str:
    """Name a layer type after its attention or scan and its feed-forward block, such as `sliding_moe`."""
    ops, blocks = {op.kind for op in layer_type.ops}, {block.kind for block in layer_type.blocks}
    cores = [op.core for op in layer_type.ops if op.core and op.kind == "attention"]
    mixers = {
        "mamba": "mamba2" in ops,
        "linear_attention": "delta_rule" in ops,
        "recurrent": "mixer" in blocks and not ops & {"mamba2", "delta_rule"},
        "sliding": any(core.window for core in cores),
        "chunked": any(core.chunk for core in cores),
    }
    mixer = next((name for name, applies in mixers.items() if applies), "")
    if not blocks & {"mlp", "moe"}:
        has_feed_forward = any(p.block is None and len(p.shape) > 1 for p in layer_type.parameters)
        return mixer or ("attention" if blocks and not has_feed_forward else "dense")
    feed_forward = "moe" if "moe" in blocks else "dense" if len(blocks) > 1 else "mlp"
    return f"{mixer}_{feed_forward}" if mixer else feed_forward


def _towers(
    tracer: Tracer, trace: Trace, layer_types: list[LayerType], dtype: torch.dtype
) -> tuple[Layer, ...]:
    """Return the layers that text never reaches, such as a vision tower's. Each type is traced by itself."""
    type_of: dict[Any, LayerType] = {}
    towers = []
    for path, layer in tracer.layers.items():
        if path in trace.traced_as:
            continue
        signature = structure_of(layer), tuple(tracer.ties[path].items())
        if signature not in type_of:
            traces = []
            with suppress(Exception):  # then its parameters alone are priced
                width = next(parameter for parameter in layer.parameters() if parameter.ndim == 2).shape[1]
                traces = [tracer.run_layer(path, *shape, width, dtype) for shape in shapes_of(layer)]
            name = "vision" if any(word in path for word in ("vis", "image")) else "tower"
            type_of[signature] = _register(
                layer_types,
                _layer_type(tracer, path, "tower", traces, Placements(tracer.model, {})),
                False,
                name,
            )
        towers.append(Layer(path, type_of[signature].name))
    return tuple(towers)
