"""Decides from the traced data flow which kinds of parallelism a model allows.

Any doubt rules the axis out, because allowing it wrongly would silently train a different model.
"""

import copy
from collections.abc import Collection
from dataclasses import replace
from itertools import pairwise

from torch import nn

from autopar.graph.recorder import Event, Recorder
from autopar.graph.side_inputs import foreign_reads, learned_context
from autopar.graph.tracing import Trace, Tracer
from autopar.graph.trial import shares_add_up
from autopar.models.blocks import Block, is_within, join, relative
from autopar.models.localize import divide_attrs, local_part
from autopar.models.resizing import resizing

_FILLS = {"zeros", "ones", "full", "empty", "new_zeros", "new_ones", "new_full", "new_empty", "expand"}
_CUTS = {"split", "split_with_sizes", "slice"}
_MATMULS = {"mm", "addmm"}
_MOST_TP = 72  # The largest NVLink domain.


def confirmed(block: Block, layer_path: str, tracer: Tracer, trace: Trace) -> Block:
    """Return the block unchanged if its own forward is right on a tp shard, and otherwise unsplit."""
    legal = [count for count in range(2, block.units + 1) if block.units % count == 0 and block.allows(count)]
    if not block.splits or block.handler or not legal:
        return block
    ranks = legal[0]
    path = join(layer_path, block.host)
    whole = [event for event in trace.recorder.events if is_within(event.scope, path)]
    try:
        local = _run_share(block, path, ranks, tracer, trace)
        is_sound = local.calls[path].outputs[0].shape == trace.calls[path].outputs[
            0
        ].shape and _acts_like_whole(block, path, whole, local.recorder.events, trace)
        # The most ranks are tried too: only they may have to share KV heads. A resize knows its call by the
        # shard's shape, so it must be tried with each number of ranks.
        counts = {ranks, legal[-1], *(count for count in legal if block.resizes and count <= _MOST_TP)}
        is_sound = is_sound and shares_add_up(
            tracer.model.get_submodule(path), block, trace.calls[path], counts
        )
    except Exception:
        is_sound = False
    return block if is_sound else replace(block, splits={}, output="", divide_attrs=(), resizes=())


def _run_share(block: Block, path: str, ranks: int, tracer: Tracer, trace: Trace) -> Trace:
    share = copy.deepcopy(tracer.model.get_submodule(path))
    for name, split in block.splits.items():
        owner, _, leaf = name.rpartition(".")
        whole = share.get_parameter(name)
        part = nn.Parameter(local_part(whole.detach(), split, 0, ranks).clone(), whole.requires_grad)
        setattr(share.get_submodule(owner), leaf, part)
    divide_attrs(share, block, ranks)
    local = Trace(trace.batch, trace.seq_len, Recorder(), has_one_length=trace.has_one_length)
    with tracer.watching(local, share, path), resizing(share, block, ranks):
        share(*trace.calls[path].args, **trace.calls[path].kwargs)
    return local


def _acts_like_whole(block: Block, path: str, whole: list[Event], local: list[Event], trace: Trace) -> bool:
    """Check that no op of a tp shard mixes values along the split dim.

    Only the row-parallel matmul may, and the ops that cut a fused projection's output into its parts.
    """
    fused = {name.rpartition(".")[0] for name, split in block.splits.items() if len(split.segments) > 1}
    may_cut = {
        event.outputs[0].storage
        for event in whole
        if (event.flops and relative(event.scope, path) in fused)
        or (block.experts_path and event.outputs and relative(event.scope, path) == block.experts_path)
    }
    split_owners = {name.rpartition(".")[0] for name in block.splits}
    pairs = zip(*([e for e in events if e.across or e.core] for events in (whole, local)), strict=True)
    for before, after in pairs:
        if before.op != after.op:
            return False
        if before.core and after.core:
            # The module around an inline block may also run another block's attention.
            stays_whole = before.core.heads == after.core.heads and not block.members
            if before.core.key_width != after.core.key_width or stays_whole:
                return False
        elif before.across != after.across:
            is_matmul = before.op in _MATMULS and relative(before.scope, path) in split_owners
            if not is_matmul and not (before.op in _CUTS and before.inputs[0].storage in may_cut):
                return False
    # A second activation, such as a residual, would be added on every rank.
    return bool(block.members) or not any(value.requires_grad for value in trace.calls[path].inputs[1:])


def token_mixers(trace: Trace, longer: Trace, is_own: bool, replaces_reads: bool = False) -> list[Event]:
    """List the ops, other than attention, that mix tokens or depend on a token's place in the sequence.

    In a user's own model (`is_own`), any table with a row for each token counts as positions. With
    `replaces_reads`, those that cp replaces with a rank's own positions do not.
    """
    found = []
    positional: set[int] = set()
    made = {value.storage for value in trace.inputs}
    made |= {value.storage for call in trace.layer_calls for value in (call.inputs[0], *call.outputs)}
    scalars = {(event.scope, event.op, event.scalars) for event in longer.recorder.events}
    for event in trace.recorder.events:
        if is_own:
            positional |= {v.storage for v in event.inputs if trace.token_dims(v.shape)} - made
            made.update(value.storage for value in event.outputs)
        if (
            replaces_reads
            and event.reads_positions
            and positional.isdisjoint(v.storage for v in event.inputs)
        ):
            continue
        dims_in = max((trace.token_dims(value.shape) for value in event.inputs), default=0)
        dims_out = [trace.token_dims(value.shape) for value in event.outputs]
        reshapes_tokens = any(dims != dims_in for dims in dims_out) and (dims_in or event.op not in _FILLS)
        mixes = (
            bool(trace.token_dims(event.across) or reshapes_tokens or event.core) and event.op != "attention"
        )
        mixes = mixes or any(value.storage in positional for value in event.inputs)
        uses_length = bool(event.scalars) and (event.scope, event.op, event.scalars) not in scalars
        mixes = mixes or uses_length
        # Rotary tables that scale with the length read it from the last position, which cp would change.
        reads_last_position = mixes and event.op == "max" and event.inputs[0].element_bytes == 8
        if reads_last_position or (mixes and any(value.requires_grad for value in event.inputs)):
            found.append(event)
        elif mixes:
            positional.update(value.storage for value in event.outputs if event.is_kernel or is_own)
    return found


def token_unsupported(
    trace: Trace, longer: Trace, blocks: dict[str, list[Block]], exempt: Collection[str], is_own: bool
) -> dict[str, str]:
    """Say, for each axis that splits tokens, why it cannot split this model's.

    `blocks` maps each traced layer to its blocks. The blocks at the paths in `exempt` are not judged.
    """
    unsupported: dict[str, str] = {}
    by_path = {join(layer, block.path): block for layer, own in blocks.items() for block in own}

    _refuse_token_mixers(unsupported, trace, longer, by_path, blocks.keys(), exempt, is_own)
    _refuse_stray_attention(unsupported, trace, by_path, is_own)
    _refuse_odd_inputs(unsupported, trace, by_path, exempt)
    for layer, own in blocks.items():
        if _reads_other_token_inputs(trace, layer, tuple(join(layer, block.path) for block in own)):
            unsupported.setdefault("sequence_parallel", f"{layer} reads inputs by token outside its blocks")
    return unsupported


def _block_at(by_path: dict[str, Block], scope: str) -> tuple[str, Block | None]:
    return next(((path, block) for path, block in by_path.items() if is_within(scope, path)), ("", None))


def _refuse_token_mixers(
    unsupported: dict[str, str],
    trace: Trace,
    longer: Trace,
    by_path: dict[str, Block],
    layers: Collection[str],
    exempt: Collection[str],
    is_own: bool,
) -> None:
    """Rule out each axis that would give an op which works along the sequence only a part of it."""
    against_cp = set(token_mixers(trace, longer, is_own, replaces_reads=True))
    for event in token_mixers(trace, longer, is_own):
        path, block = _block_at(by_path, event.scope)
        if path in exempt or (block and block.experts_path and event.scope == join(path, block.experts_path)):
            continue
        reason = f"{event.scope or 'its forward'} works along the sequence ({event.op})"
        if event in against_cp and (block is None or block.kind != "mixer"):
            unsupported.setdefault("cp", reason)
        if block and block.kind == "moe":
            unsupported.setdefault("ep", reason)
        if block is None and event.part in layers:
            unsupported.setdefault("sequence_parallel", reason)


def _refuse_stray_attention(
    unsupported: dict[str, str], trace: Trace, by_path: dict[str, Block], is_own: bool
) -> None:
    """Rule out splitting tokens where attention is no block of its own, or a user's is not causal."""
    for event in trace.recorder.events:
        path, block = _block_at(by_path, event.scope) if event.op == "attention" else (event.scope, None)
        if path != event.scope and not (is_own and block and block.heads):
            where = "outside any block that autopar can make out" if is_own else "inside another block"
            unsupported.setdefault("cp", f"{event.scope} attends {where}")
            unsupported.setdefault("sequence_parallel", unsupported["cp"])
        if is_own and event.op == "attention" and not (event.core and event.core.causal and block):
            unsupported.setdefault("cp", f"the attention of {event.scope or 'its forward'} is not causal")


def _refuse_odd_inputs(
    unsupported: dict[str, str], trace: Trace, by_path: dict[str, Block], exempt: Collection[str]
) -> None:
    """Rule out the axes whose collectives need a block to be a module that takes just the hidden state."""
    for path, block in by_path.items():
        call = trace.calls.get(path)
        if block.members:
            unsupported.setdefault(
                "sequence_parallel", f"the block that ends in {path} is no module of its own"
            )
        if path in exempt or call is None or not call.inputs or not call.outputs:
            continue
        if call.inputs[0].shape[:2] != (trace.batch, trace.seq_len) or len(call.inputs[0].shape) != 3:
            unsupported.setdefault("tp", f"{path} does not take [batch, sequence, width]")
        elif any(value.requires_grad for value in call.inputs[1:]):
            unsupported.setdefault(
                "sequence_parallel", f"{path} takes more activations than the hidden state"
            )
        if block.kind == "mixer" and _reads_other_token_inputs(trace, path):
            unsupported.setdefault("cp", f"{path} reads positions that cp does not gather")


def _reads_other_token_inputs(trace: Trace, path: str, outside: tuple[str, ...] = ()) -> bool:
    others = {value.storage for value in trace.calls[path].inputs[1:] if trace.token_dims(value.shape)}
    return any(
        value.storage in others
        for event in trace.recorder.events
        if is_within(event.scope, path) and not any(is_within(event.scope, block) for block in outside)
        for value in event.inputs
    )


def leak_reason(trace: Trace, blocks: dict[str, list[Block]], exempt: Collection[str] = ()) -> str | None:
    """Say which tensor leaves a tp-split block beside its result. Only the result is all-reduced."""
    events = trace.recorder.events
    # An inline block has no leak, or the data flow would not have shown it.
    split = ((layer, b) for layer, own in blocks.items() for b in own if b.splits and not b.members)
    for path in (join(layer, block.path) for layer, block in split):
        if path in exempt:
            continue
        call = trace.calls.get(path)
        made = {v.storage for e in events if e.is_kernel and is_within(e.scope, path) for v in e.outputs}
        made -= {value.storage for value in call.outputs[:1]} if call else set()
        for event in events:
            if not is_within(event.scope, path) and any(value.storage in made for value in event.inputs):
                return f"{event.scope or 'its forward'} reads more of {path} than its result"
    return None


def chain_reason(
    trace: Trace, parameters: dict[int, list[str]], carried: Collection[int] = (), is_own: bool = False
) -> str | None:
    """Say why the layers are not a plain chain, with only the hidden state passing from each to the next.

    `carried` holds the storages of further tensors that may pass along with it.
    """
    calls = trace.layer_calls
    if len(calls) != len(trace.traced_as):
        return "it runs a layer more than once"
    for before, after in pairwise(calls):
        if before.outputs[0].storage != after.inputs[0].storage:
            return f"its forward changes the hidden state between {before.path} and {after.path}"
    for call in calls:
        if call.inputs[0].shape != call.outputs[0].shape or call.inputs[0].shape[:-1] != (
            trace.batch,
            trace.seq_len,
        ):
            return f"{call.path} does not map [batch, sequence, width] to the same"
    for event in (event for event in trace.recorder.events if event.part in trace.traced_as):
        for names in (parameters[value.storage] for value in event.inputs if value.storage in parameters):
            if len(names) > 1 or not is_within(names[0], event.part):
                return f"{event.part} shares {names[0]} with another part"
    for reader, origin, value in foreign_reads(trace, parameters):
        if value.storage not in carried:
            return f"{reader} reads more of {origin} than the hidden state"
    learned = learned_context(trace, parameters).difference(carried) if is_own else set()
    reads = [(call.path, call.inputs[1:]) for call in calls]
    reads += [(event.part, event.inputs) for event in trace.recorder.events if event.part == "head"]
    for reader, values in reads:
        if any(value.storage in learned for value in values):
            return f"{reader} reads more of embedding than the hidden state"
    return None
