"""Which parameters `optimizer.no_decay` spares from weight decay."""

from collections.abc import Sequence

from autopar.errors import InputError, suggest
from autopar.graph.declared import is_matched
from autopar.graph.records import ModelGraph, Parameter
from autopar.models.blocks import join

ROLES = ("norm", "bias", "embedding")


def named_parameters(graph: ModelGraph) -> dict[str, Parameter]:
    """The parameters that the rows reach, by their names in the model. A tied one is there under each."""
    layer_types = [("", graph.embedding), ("", graph.head)]
    layer_types += [(layer.path, graph.layer_type(layer.kind)) for layer in graph.layers_in_use]
    return {
        join(path, parameter.name): parameter
        for path, layer_type in layer_types
        for parameter in layer_type.parameters
    }


def matching_names(graph: ModelGraph, entry: str) -> set[str]:
    """The parameters that one role or glob selects. A tied parameter goes by its first name."""
    return {
        parameter.tied_to or name
        for name, parameter in named_parameters(graph).items()
        if _selects(entry, name, parameter)
    }


def undecayed_names(graph: ModelGraph, entries: Sequence[str]) -> set[str]:
    """The parameters that any entry selects. An entry that selects nothing is taken for a mistake.

    A role that the model lacks may stand beside an entry that does match, so that the usual
    `[norm, bias]` also serves a model without biases.
    """
    selected = {entry: matching_names(graph, entry) for entry in entries}
    names = {name for found in selected.values() for name in found}
    for entry, found in selected.items():
        if not found and not (names and entry.lower() in ROLES):
            known = [*(role for role in ROLES if role != entry.lower()), *named_parameters(graph)]
            raise InputError(f"optimizer.no_decay {entry!r} matches no parameter; {suggest(entry, known, 6)}")
    return names


def _selects(entry: str, name: str, parameter: Parameter) -> bool:
    # The graph's roles say how a parameter is split, so a norm or bias within experts or a scan has
    # that block's role, and is known by its name.
    owner, _, leaf = name.rpartition(".")
    match entry.lower():
        case "norm":
            is_named = len(parameter.shape) == 1 and "norm" in owner.rpartition(".")[2].lower()
            return parameter.role == "norm" or is_named
        case "bias":
            return leaf == "bias" or leaf.endswith("_bias")
        case "embedding":
            return parameter.role == "embedding"
    return is_matched(name, entry)
