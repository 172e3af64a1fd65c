"""Sorts the parameters outside the layers into the embedding's and the head's."""

from dataclasses import dataclass, replace

from torch import nn

from autopar.compat.pytorch import storage_id
from autopar.errors import InputError
from autopar.graph.placements import REPLICATE, Placements
from autopar.graph.positions import table_rows
from autopar.graph.records import Parameter
from autopar.graph.replacements import loss_chunks
from autopar.graph.roles import role_of
from autopar.graph.tracing import Trace, parameter_storages
from autopar.models.anatomy import is_linear, output_dim
from autopar.models.blocks import Split, is_within
from autopar.modules.entries import NoMatchError


@dataclass(frozen=True)
class Ends:
    embedding: tuple[Parameter, ...]
    head: tuple[Parameter, ...]
    max_positions: int | None
    unsupported: dict[str, str]


def find_ends(model: nn.Module, layer_paths: list[str], trace: Trace, has_vocabulary: bool) -> Ends:
    """Assign each parameter by whether the trace used it before or after the layers."""
    assert trace.logits is not None
    vocab_size = trace.logits.shape[-1] if has_vocabulary else -1
    names = parameter_storages(model)
    in_layers = {storage_id(p) for path in layer_paths for p in model.get_submodule(path).parameters()}
    used: dict[str, dict[int, str]] = {"embedding": {}, "head": {}}
    is_used_bare = False
    for event in trace.recorder.events:
        for storage in (value.storage for value in event.inputs if value.storage in names):
            if event.part in used and storage not in in_layers:
                own = [name for name in names[storage] if name.rpartition(".")[0] == event.scope]
                used[event.part].setdefault(storage, (own or names[storage])[0])
                is_used_bare |= not own and model.get_parameter(names[storage][0]).shape[:1] == (vocab_size,)
    seen = {value.storage for event in trace.recorder.events for value in event.inputs}
    idle = {
        s: own[0]
        for s, own in names.items()
        if s not in in_layers and s not in used["embedding"] | used["head"]
    }

    def record(name: str, is_used: bool = True) -> Parameter:
        parameter = model.get_parameter(name)
        return Parameter(
            name, tuple(parameter.shape), role_of(model, name), parameter.requires_grad and is_used
        )

    embedding = [record(name) for name in used["embedding"].values()]
    embedding += [record(name, is_used=storage in seen) for storage, name in idle.items()]
    head = [replace(record(name), tied_to=used["embedding"].get(s)) for s, name in used["head"].items()]
    tables = [p for p in embedding if p.role == "embedding" and p.shape[0] == vocab_size]
    outputs = [p for p in head if len(p.shape) == 2 and vocab_size in p.shape]
    head = [replace(p, role="head") if outputs and p is outputs[-1] else p for p in head]
    unsupported = {}
    if (
        tables
        and outputs
        and not is_used_bare
        and _can_split_vocabulary(model, tables[0], outputs[-1], names)
    ):
        split = Split.plain(0, vocab_size, vocab_size)
        owners = {p.name.rpartition(".")[0] for p in (tables[0], outputs[-1])}
        embedding, head = (
            [replace(p, split=split) if p.name.rpartition(".")[0] in owners else p for p in end]
            for end in (embedding, head)
        )
        if not _logits_are_pointwise(trace, outputs[-1].name.rpartition(".")[0]):
            unsupported["loss_parallel"] = "its logits are mixed after the head"
    else:
        unsupported["loss_parallel"] = "its head is not a plain linear layer over the vocabulary"
    positions = [p.shape[0] for p in embedding if _is_position_table(p, trace)]
    positions += [] if trace.has_one_length else table_rows(trace)
    return Ends(tuple(embedding), tuple(head), min(positions, default=None), unsupported)


def placed_ends(ends: Ends, placements: Placements, layer_paths: list[str]) -> Ends:
    """Apply the overrides' placements to the embedding and the head."""
    head = next((parameter for parameter in ends.head if parameter.role == "head"), None)
    placements.ends(layer_paths, head.name.rpartition(".")[0] if head else None)
    stored, unsupported = placements.stored, ends.unsupported
    for parameter in (parameter for parameter in ends.head if parameter.tied_to):
        names = (parameter.name, parameter.tied_to or "")
        if len(stated := {stored[name] for name in names if name in stored}) > 1:
            raise InputError(
                f"overrides place {' and '.join(names)} differently, but they are one tied tensor"
            )
        stored |= dict.fromkeys(names, stated.pop()) if stated else {}
    if loss_chunks(placements.matched) and "loss_parallel" in unsupported:
        raise NoMatchError(
            f"ChunkedLoss cannot replace this model's head, because {unsupported['loss_parallel']}"
        )
    parts = (ends.embedding, ends.head)
    if all(stored.get(p.name) == REPLICATE for part in parts for p in part if p.split and len(p.shape) > 1):
        parts = (
            tuple(replace(p, split=None) for p in parts[0]),
            tuple(replace(p, split=None) for p in parts[1]),
        )
        unsupported = {"loss_parallel": "overrides replicate its embedding and head"} | unsupported
    return Ends(
        placements.with_storage("", parts[0]),
        placements.with_storage("", parts[1]),
        ends.max_positions,
        unsupported,
    )


def _can_split_vocabulary(
    model: nn.Module, table: Parameter, output: Parameter, names: dict[int, list[str]]
) -> bool:
    lookup, head = (model.get_submodule(p.name.rpartition(".")[0]) for p in (table, output))
    # A subclass may scale its rows, which commutes with summing over ranks; more than that may not.
    is_plain_lookup = type(lookup).forward is nn.Embedding.forward or "Scaled" in type(lookup).__name__
    aliases = {
        name for module in (lookup, head) for p in module.parameters() for name in names[storage_id(p)]
    }
    has_no_third_name = len({name.rpartition(".")[0] for name in aliases}) == 2
    return is_plain_lookup and is_linear(head) and output_dim(head) == 0 and has_no_third_name


def _logits_are_pointwise(trace: Trace, head_path: str) -> bool:
    events = [event for event in trace.recorder.events if event.part == "head"]
    last = max(index for index, event in enumerate(events) if is_within(event.scope, head_path))
    return not any(
        event.across or any(len(value.shape) == 1 and value.shape[0] > 1 for value in event.inputs)
        for event in events[last + 1 :]
    )


def _is_position_table(parameter: Parameter, trace: Trace) -> bool:
    owner = parameter.name.rpartition(".")[0]
    is_named_so = any(word in owner.rpartition(".")[2] for word in ("wpe", "position", "pos_emb"))
    return parameter.role == "embedding" and is_named_so and owner in trace.calls
