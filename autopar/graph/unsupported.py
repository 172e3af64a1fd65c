"""Collects the reasons for which a traced model cannot use an axis of parallelism, or cannot train."""

from collections.abc import Collection

from torch import nn

from autopar.compat.hugging_face import is_transformers
from autopar.graph import structure
from autopar.graph.positions import unsteady_reason
from autopar.graph.records import LayerType
from autopar.graph.side_inputs import carried_inputs
from autopar.graph.tracing import Trace, Tracer, parameter_storages
from autopar.models import anatomy
from autopar.models.blocks import join


def unsupported_reasons(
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
    carried = {value.storage for value in carried_inputs(tracer, traces).values()}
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
    elif is_encoder_decoder(model):
        unsupported |= dict.fromkeys(("train", "cp"), "it is an encoder-decoder model")
    elif knows_masks and attentions and not any(core.causal for core in attentions):
        unsupported |= dict.fromkeys(
            ("train", "cp"), "its attention is not causal, so it sees the next token"
        )
    return {axis: reason for axis, reason in unsupported.items() if axis not in found or axis == "train"}


def is_encoder_decoder(model: nn.Module) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))
