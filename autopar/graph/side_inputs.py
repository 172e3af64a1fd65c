"""Finds the tensors other than the hidden state that pass from one part of a model to a later one."""

from collections import defaultdict
from collections.abc import Container, Iterator
from math import prod

from autopar.graph.recorder import Value
from autopar.graph.records import SideInput
from autopar.graph.tracing import Trace, Tracer, parameter_storages

_RANDOM_OPS = {"rand", "rand_like", "randn", "randn_like", "randint", "bernoulli", "normal", "uniform"}


def foreign_reads(trace: Trace, parameters: Container[int]) -> Iterator[tuple[str, str, Value]]:
    """Yield the reader, the maker and the tensor wherever a traced part reads more than its hidden state.

    Masks and rotary tables do not count: they are made before the first layer and have no gradient, so
    every pipeline stage makes its own. `parameters` holds the storages of the model's parameters.
    """
    calls = trace.layer_calls
    entering = {call.path: call.inputs[0].storage for call in calls} | {"head": calls[-1].outputs[0].storage}
    made_in: dict[int, str] = {}
    for event in trace.recorder.events:
        for value in (value for value in event.inputs if value.storage not in parameters):
            origin = made_in.get(value.storage, event.part)
            is_context = origin == "embedding" and not value.requires_grad
            if origin != event.part and not is_context and value.storage != entering.get(event.part):
                yield event.part, origin, value
        for value in event.outputs:
            made_in.setdefault(value.storage, event.part)


def learned_context(trace: Trace, parameters: Container[int]) -> set[int]:
    """Return the storages that the embedding computes from parameters or at random, trained or not.

    A later pipeline stage cannot make these by itself.
    """
    learned: set[int] = set()
    for event in (event for event in trace.recorder.events if event.part == "embedding"):
        sources = (value.storage for value in event.inputs)
        if event.op in _RANDOM_OPS or any(source in parameters or source in learned for source in sources):
            learned.update(value.storage for value in event.outputs if value.storage not in parameters)
    return learned


def carried_inputs(tracer: Tracer, traces: list[Trace]) -> dict[int, Value]:
    """Return the first layer's learned arguments that a pipeline can send along, by their place.

    A stage overwrites its own copy with what it receives, so each must be a whole tensor with one entry of a
    fixed size for each row. A model of token ids has none.
    """
    if not tracer.inputs_fn:
        return {}
    learned = learned_context(traces[0], parameter_storages(tracer.model))
    calls = [trace.layer_calls[0].inputs for trace in traces]
    return {
        place: values[0]
        for place, values in enumerate(zip(*(inputs[1:] for inputs in calls), strict=False))
        if values[0].storage in learned - {calls[0][0].storage}
        and all(v.shape == (t.batch, *values[0].shape[1:]) for v, t in zip(values, traces, strict=True))
        and prod(values[0].shape) * values[0].element_bytes == values[0].storage_bytes
        and values[0].element_bytes == calls[0][0].element_bytes
    }


def side_inputs_of(trace: Trace, parameters: Container[int]) -> tuple[SideInput, ...]:
    """List the side inputs of every part. A layer that was not run reads what the one traced for it read."""
    reads: dict[str, dict[int, tuple[str, Value]]] = defaultdict(dict)
    for reader, origin, value in foreign_reads(trace, parameters):
        reads[reader].setdefault(value.storage, (origin, value))
    calls = {call.path: call for call in trace.layer_calls}
    last_returned_by = _made_between_layers(trace)
    found: dict[tuple[str, str], int] = defaultdict(int)
    for part in (*calls, "head"):
        traced = trace.traced_as.get(part, part)
        own_arguments = {}
        if part in calls:
            pairs = zip(calls[traced].inputs, calls[part].inputs, strict=False)
            own_arguments = {theirs.storage: own.storage for theirs, own in pairs}
        for storage, (origin, value) in reads[traced].items():
            source = last_returned_by.get(own_arguments.get(storage, storage), origin)
            has_token_rows = trace.token_dims(value.shape) == 1
            found[source, part] += has_token_rows * value.bytes // (trace.batch * trace.seq_len)
        if part in calls:
            last_returned_by |= {value.storage: part for value in calls[part].outputs}
    order = {part: place for place, part in enumerate(("embedding", *calls, "head"))}
    # A layer that runs twice can read what a later one made. No pipeline can run it, so no edge is kept.
    return tuple(SideInput(*ends, size) for ends, size in found.items() if order[ends[0]] < order[ends[1]])


def _made_between_layers(trace: Trace) -> dict[int, str]:
    """Map what the model computes from a layer's result, such as an encoder's final norm, to that layer."""
    results = {call.outputs[0].storage: call.path for call in trace.layer_calls}
    derived: dict[int, str] = {}
    for event in (event for event in trace.recorder.events if event.part == "embedding"):
        sources = (derived.get(value.storage) or results.get(value.storage) for value in event.inputs)
        if source := next(filter(None, sources), None):
            derived |= {value.storage: source for value in event.outputs}
    return derived
