"""The model graph in networkx: its parts, the activations between them, and their parameters."""

from collections import Counter
from itertools import groupby, pairwise
from typing import Any

import networkx as nx

from autopar.graph.records import Kind, ModelGraph
from autopar.models.blocks import join
from autopar.models.handlers import DEFAULT_HANDLER


def to_networkx(graph: ModelGraph) -> nx.DiGraph:
    """Nodes have a `type` (part or parameter) and edges a `relation` (activation, holds or tied)."""
    network = nx.DiGraph()
    stack = [(layer.path, graph.kind(layer.kind)) for layer in graph.layers]
    mtp = [(f"mtp.{index}", graph.kind("mtp")) for index in range(graph.mtp_layers)]
    towers = [(layer.path, graph.kind(layer.kind)) for layer in graph.towers]
    parts = [*towers, ("embedding", graph.embedding), *stack, *mtp, ("head", graph.head)]
    for name, kind in parts:
        _add_part(network, name, kind)
    bytes_per_token = graph.hidden_size * graph.element_bytes
    for (source, kind), (target, _) in pairwise(parts):
        size = {} if kind.part == "tower" else {"bytes_per_token": bytes_per_token}
        network.add_edge(source, target, relation="activation", **size)
    return network


def _add_part(network: nx.DiGraph, name: str, kind: Kind) -> None:
    network.add_node(name, type="part", kind=kind.name, part=kind.part)
    handlers = {block.path: block.handler for block in kind.blocks}
    for parameter in kind.parameters:
        path = parameter.name if kind.part in ("embedding", "head") else join(name, parameter.name)
        if path not in network:
            is_built = kind.part != "mtp" and parameter.tied_to is None
            network.add_node(path, type="parameter", role=parameter.role, size=parameter.size * is_built)
        network.add_edge(name, path, relation="holds")
        if parameter.role == "special":
            network.nodes[path]["handler"] = handlers.get(parameter.block or "") or DEFAULT_HANDLER
        if parameter.tied_to and parameter.tied_to != path:
            network.add_edge(path, parameter.tied_to, relation="tied")


def summarise(graph: ModelGraph) -> dict[str, Any]:
    """What `autopar inspect` shows."""
    network = to_networkx(graph)
    parts = [
        network.nodes[name] for name in nx.topological_sort(network) if network.nodes[name]["type"] == "part"
    ]
    stack = [part["kind"] for part in parts if part["part"] not in ("embedding", "head")]
    parameters = {name: node for name, node in network.nodes(data=True) if node["type"] == "parameter"}
    roles: Counter[str] = Counter()
    for node in parameters.values():
        roles[node["role"]] += node["size"]
    return {
        "model_type": graph.model_type,
        "architecture": graph.architecture,
        "parameters": sum(roles.values()),
        "layers": [
            {
                "kind": name,
                "count": count,
                "parameters_each": graph.kind(name).size,
                "built": graph.kind(name).part != "mtp",
            }
            for name, count in Counter(stack).items()
        ],
        "order": [{"kind": name, "count": len(list(run))} for name, run in groupby(stack)],
        "roles": dict(roles.most_common()),
        "tied": [
            [name, other] for name, other, relation in network.edges(data="relation") if relation == "tied"
        ],
        "handlers": {name: node["handler"] for name, node in parameters.items() if "handler" in node},
    }
