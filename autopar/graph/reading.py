"""Builds a job's model on the meta device, traces it, and assembles its graph."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import nn

from autopar.compat.hugging_face import is_transformers, supports_sdpa
from autopar.config.job import Job, LoraSection, folder_of
from autopar.errors import AutoparError, InputError, one_line
from autopar.graph import structure
from autopar.graph.adapters import with_adapters
from autopar.graph.ends import find_ends, placed_ends
from autopar.graph.entries import entry_linears
from autopar.graph.flow import claim_events, with_flow_blocks
from autopar.graph.placements import Placements
from autopar.graph.positions import OUTSIDE, position_reads, unsteady_reason
from autopar.graph.profiling import Part, profile
from autopar.graph.recorder import Value
from autopar.graph.records import Layer, LayerType, ModelGraph
from autopar.graph.replacements import loss_chunks, with_replacements
from autopar.graph.roles import find_blocks, layer_parameters
from autopar.graph.routed import unrouted_blocks
from autopar.graph.shapes import shapes_of, trace_own
from autopar.graph.side_inputs import carried_inputs, side_inputs_of
from autopar.graph.towers import make_tower_traceable, with_tower_in_use
from autopar.graph.tracing import Trace, Tracer, parameter_storages, structure_of
from autopar.hardware.catalog import catalog_name
from autopar.models import anatomy, attention, direct
from autopar.models.blocks import join
from autopar.models.build import DTYPES, build_model, use_kernels
from autopar.models.images import takes_images
from autopar.models.lora import adapted_paths, saved_parameters
from autopar.models.spec import spec_of
from autopar.modules.entries import Entries
from autopar.modules.matching import match_modules
from autopar.modules.replacing import apply_users_code


def read_graph(job: Job, entries: Entries = ()) -> ModelGraph:
    """Trace the job's model into a graph. `entries` are the overrides in force."""
    with _quietly(uses_transformers=job.model.name is None), torch.random.fork_rng(devices=[]):
        with torch.device("meta"):
            model = build_model(job)
            matched = match_modules(model, job, entries)
            apply_users_code(model, matched, folder_of(job))
        adapted = _train_only_adapted(model, job.training.lora) if job.training.lora else []
        for path, found in matched.items():  # Different overrides make different layer types.
            model.get_submodule(path).__dict__["_autopar_overrides"] = repr(found)
        dtype = DTYPES[job.training.precision]
        model.to("meta")
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype) if parameter.is_floating_point() else parameter.data
        if takes_images(job):
            make_tower_traceable(model)
        tracer, implementation, traces = _trace(model, job, dtype)
        try:
            graph = _assemble(tracer, implementation, traces, dtype, Placements(model, matched))
        except AutoparError:
            raise
        except Exception as error:
            raise InputError(
                f"cannot make out the layers of {type(model).__name__} ({one_line(error)}); each must take "
                "the hidden state first and return it first. A ModelSpec can wrap them so."
            ) from error
    graph = with_tower_in_use(graph, model) if takes_images(job) else graph
    graph = _with_own_stages(graph, job)
    return with_adapters(graph, adapted, job.training.lora) if job.training.lora else graph


def _with_own_stages(graph: ModelGraph, job: Job) -> ModelGraph:
    """Settle what passes between stages. A `pipelining_fn` replaces the forward that the trace read."""
    if not ((spec := spec_of(job)) and spec.pipelining_fn):
        carried_bytes = graph.carried_tokens * graph.hidden_size * graph.element_bytes
        return replace(graph, carried_bytes_per_token=-(-carried_bytes // job.training.seq_len))
    reason = "its forward counts positions, and its pipelining_fn replaces that forward"
    refused = {"cp": reason} if graph.embedding.position_reads else {}
    return replace(graph, carried=(), carried_tokens=0, unsupported=refused | graph.unsupported)


def _train_only_adapted(model: nn.Module, lora: LoraSection) -> list[str]:
    """Freeze all but `modules_to_save` and the weights that get an adapter, and name those weights."""
    names = [f"{path}.weight" for path in adapted_paths(model, lora)]
    if not names:
        raise InputError(
            "training.lora finds no linear to adapt; check training.freeze and training.lora.modules_to_save"
        )
    trained = [*map(model.get_parameter, names), *saved_parameters(model, lora)]
    model.requires_grad_(False)
    for parameter in trained:
        parameter.requires_grad_()
    return names


@contextmanager
def _quietly(uses_transformers: bool) -> Iterator[None]:
    """Silence warnings, such as Transformers' about generation and missing kernels, during a trace."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if not uses_transformers:
            yield
            return
        from transformers.utils import logging

        level = logging.get_verbosity()
        logging.set_verbosity_error()
        try:
            yield
        finally:
            logging.set_verbosity(level)


def _trace(model: Any, job: Job, dtype: torch.dtype) -> tuple[Tracer, str, list[Trace]]:
    """Trace the model with autopar's attention if the family accepts it, and otherwise with its own."""
    implementations = ["own"]
    if is_transformers(model):
        fused = ["sdpa"] if supports_sdpa(model) and job.model.attn_implementation == "sdpa" else []
        implementations = [attention.IMPLEMENTATION, *fused, "eager"]
    base = Tracer(
        model,
        anatomy.layers_of(model),
        on_cpu=catalog_name(job.cluster.device) == "cpu",
        unseen=tuple(count.match for count in job.model.op_counts),
    )
    if spec := spec_of(job):
        # A parallelize_fn does its own cp, so autopar must leave the model's attention and positions alone.
        is_direct = not is_transformers(model) and not spec.parallelize_fn
        base = replace(base, is_direct=is_direct, inputs_fn=spec.example_inputs_fn)
        implementations = [direct.IMPLEMENTATION] if is_direct else implementations
    if base.inputs_fn:
        anatomy.cast_inputs_to_weights(model)
        implementations = [name for name in implementations if name != attention.IMPLEMENTATION]
    shapes = shapes_of(model)
    failure: Exception | None = None
    for skips_repeats, casts_buffers in ((True, False), (False, False), (True, True)):
        if casts_buffers:  # some families multiply by a buffer, and so need it in the weights' type
            model.to(dtype)
        for implementation in implementations:
            is_ours = implementation == attention.IMPLEMENTATION
            tracer = replace(base, masks_itself=not is_ours, skips_repeats=skips_repeats)
            if is_transformers(model):
                use_kernels(model, implementation)
            try:
                if tracer.inputs_fn or not is_transformers(model):
                    tracer, traces = trace_own(tracer, job.training.seq_len)
                    return tracer, implementation, traces
                first = tracer.run(*shapes[0])
                # A family that attends by itself may have ignored our mask, and so would see the future.
                if is_ours and not any(event.op == "attention" for event in first.recorder.events):
                    continue
                return tracer, implementation, [first] + [tracer.run(*shape) for shape in shapes[1:]]
            except AutoparError:
                raise
            except Exception as error:
                failure = error
    assert failure is not None
    if base.inputs_fn:
        raise InputError(
            f"cannot trace {type(model).__name__} on the meta device with example_inputs_fn's inputs "
            f"({one_line(failure)}). `tokens` is the length that its layers get, and training.seq_len "
            f"({job.training.seq_len}) must be one that it takes."
        ) from failure
    raise InputError(
        f"cannot trace {type(model).__name__} on token ids on the meta device ({one_line(failure)}). "
        "Correct its config with model.config_overrides, or declare the module that fails in model.op_counts."
        + " If it takes other inputs, give its ModelSpec an example_inputs_fn."
        * bool(spec)
    ) from failure


def _assemble(
    tracer: Tracer, implementation: str, traces: list[Trace], dtype: torch.dtype, placements: Placements
) -> ModelGraph:
    model, trace = tracer.model, traces[0]
    assert trace.logits is not None
    config = getattr(model, "config", None)
    has_encoder = _has_encoder(model)
    layer_types: list[LayerType] = []
    type_of = {}
    for path in dict.fromkeys(trace.traced_as.values()):
        section = "encoder" if has_encoder and "encoder" in path else "decoder"
        layer_type = _layer_type(tracer, path, section, traces, placements)
        layer_type = with_replacements(
            layer_type, tracer.layers[path], path, placements.matched, dtype.itemsize
        )
        type_of[path] = _register(layer_types, layer_type, has_encoder)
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
    carried = _carried(tracer, traces)
    carried_tokens = -(-sum(prod(value.shape[1:]) for value in carried.values()) // hidden_size)
    # An engine that routes the tokens of such a layer does so with its own code for the layer's blocks.
    rewritten = {
        join(path, block.path)
        for path, layer_type in type_of.items()
        if unrouted_blocks(layer_type)
        for block in layer_type.blocks
    }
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
        unsupported=_unsupported(tracer, traces, type_of, stated),
        unsupported_if_routed=_unsupported(tracer, traces, type_of, stated, rewritten) if rewritten else None,
        side_inputs=side_inputs_of(trace, parameter_storages(model)),
        needs_sequence_parallel=placements.needs_sequence_parallel,
        loss_chunks=loss_chunks(placements.matched),
        takes_token_ids=not tracer.inputs_fn,
        stops_after=tracer.stops_after,
        carried=tuple(carried),
        carried_tokens=carried_tokens,
    )


def _carried(tracer: Tracer, traces: list[Trace]) -> dict[int, Value]:
    return carried_inputs(traces, parameter_storages(tracer.model)) if tracer.inputs_fn else {}


def _has_encoder(model: nn.Module) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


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


def _unsupported(
    tracer: Tracer,
    traces: list[Trace],
    type_of: dict[str, LayerType],
    stated: dict[str, str],
    routed: Collection[str] = (),
) -> dict[str, str]:
    """Give the reason for each axis that the model rules out.

    `stated` holds the reasons that the overrides and the head gave. `routed` holds the paths of blocks
    that an engine replaces with its own, so that what their traced code does counts against no axis.
    """
    trace, blocks = traces[0], {path: list(layer_type.blocks) for path, layer_type in type_of.items()}
    is_own, parameters = not is_transformers(tracer.model), parameter_storages(tracer.model)
    unsupported = stated | structure.token_unsupported(trace, traces[2], blocks, routed, is_own)
    carried = {value.storage for value in _carried(tracer, traces).values()}
    for axis, passing in (("pp", carried), ("sequence_parallel", set())):
        if reason := structure.chain_reason(trace, parameters, passing, is_own or bool(tracer.inputs_fn)):
            unsupported[axis] = reason
    if tracer.inputs_fn:
        unsupported["cp"] = "it takes no token ids, so autopar cannot tell how to split its inputs by token"
    elif reason := unsteady_reason(traces):
        unsupported["cp"] = reason
    if tracer.has_one_length:
        unsupported.setdefault(
            "sequence_parallel", "it runs at one length only, which hides what mixes tokens"
        )
    if reason := structure.leak_reason(trace, blocks, routed):
        unsupported["tp"] = reason
    if any(tracer.ties.values()):
        unsupported |= dict.fromkeys(("tp", "ep"), "its layers share weights")
    has_own_masks = any(event.op == "sdpa" for event in trace.recorder.events)
    knows_masks = not has_own_masks if tracer.is_direct else not tracer.masks_itself
    unsupported |= _missing_parts(tracer, type_of, routed, unsupported, knows_masks)
    return dict(sorted(unsupported.items()))


def _missing_parts(
    tracer: Tracer,
    type_of: dict[str, LayerType],
    routed: Collection[str],
    found: dict[str, str],
    knows_masks: bool,
) -> dict[str, str]:
    """Rule out the axes for which the model lacks something, unless `found` already gives a reason."""
    model, layer_types = tracer.model, type_of.values()
    by_path = {
        join(path, block.path): block for path, layer_type in type_of.items() for block in layer_type.blocks
    }
    blocks = by_path.values()
    attentions = [
        op.core for layer_type in layer_types for op in layer_type.ops if op.core and op.kind == "attention"
    ]
    moes = {path: block for path, block in by_path.items() if block.kind == "moe"}
    unsupported = {}
    is_overridden = any("_autopar_overrides" in vars(module) for module in tracer.model.modules())
    if not is_overridden and not any(block.splits or block.handler for block in blocks):
        unsupported["tp"] = "none of its blocks can be split along its heads or its width"
    if not moes:
        unsupported["ep"] = "it has no experts"
    elif not all(block.experts_path or path in routed for path, block in moes.items()):
        unsupported["ep"] = "its experts are not stacked as Transformers' experts registry describes"
    if not anatomy.takes_positions(model) and attentions and not tracer.is_direct:
        unsupported["cp"] = "its forward takes no position_ids"
    if tracer.inputs_fn:
        pass  # Its loss is the user's own, so it may attend in any direction.
    elif _has_encoder(model):
        unsupported |= dict.fromkeys(("train", "cp"), "it is an encoder-decoder model")
    elif knows_masks and attentions and not any(core.causal for core in attentions):
        unsupported |= dict.fromkeys(
            ("train", "cp"), "its attention is not causal, so it sees the next token"
        )
    return {axis: reason for axis, reason in unsupported.items() if axis not in found or axis == "train"}
