"""The model as a networkx graph, which is what the planner reads its structure from.

Nodes have a `type`:
  part       the embedding, the head or one layer, with its `layer_type` and its `section`
  parameter  a tensor, with its `role` and its `size`
  tensor     what one part passes to a later one beside the hidden state, such as shared keys and values
Edges have a `relation`:
  activation  from a part to the next, with the `bytes_per_token` that pass
  features    from a layer of a tower to the next, and from each tower's last layer to the embedding
  side_input  from a part to a tensor node, and on to the part that reads it, with the `bytes_per_token`
  holds       from a part to a parameter that it owns
  shares      from a part to a parameter that another part owns under the same name
  tied        from a parameter to another whose tensor it is
"""

from itertools import groupby, pairwise

import networkx as nx

from autopar.graph.records import LayerType, ModelGraph
from autopar.models.blocks import join
from autopar.models.handlers import DEFAULT_HANDLER

EMBEDDING, HEAD = "embedding", "head"


def network_of(graph: ModelGraph) -> nx.DiGraph:
    """Build the graph. Its parts are listed in running order, with the towers first."""
    network = nx.DiGraph(model_type=graph.model_type, architecture=graph.architecture)
    towers, layers = (
        {layer.path: graph.layer_type(layer.kind) for layer in listed}
        for listed in (graph.towers, graph.layers)
    )
    mtp = {f"mtp.{index}": graph.layer_type("mtp") for index in range(graph.mtp_layers)}
    text = {EMBEDDING: graph.embedding, **layers, **mtp, HEAD: graph.head}
    for name, layer_type in (towers | text).items():
        _add_part(network, name, layer_type)
    for _, tower in groupby(towers, key=lambda path: path.rpartition(".")[0]):
        network.add_edges_from(pairwise([*tower, EMBEDDING]), relation="features")
    passing = graph.hidden_size * graph.element_bytes + graph.carried_bytes_per_token
    network.add_edges_from(pairwise(text), relation="activation", bytes_per_token=passing)
    for side in graph.side_inputs:
        # The tensors are a node, since their two parts may already be joined by an activation edge.
        tensor = f"{side.source} to {side.target}"
        network.add_node(tensor, type="tensor")
        route = (side.source, tensor, side.target)
        network.add_edges_from(pairwise(route), relation="side_input", bytes_per_token=side.bytes_per_token)
    return network


def _add_part(network: nx.DiGraph, name: str, layer_type: LayerType) -> None:
    network.add_node(name, type="part", layer_type=layer_type.name, section=layer_type.section)
    handlers = {block.path: block.handler for block in layer_type.blocks}
    for parameter in layer_type.parameters:
        path = parameter.name if name in (EMBEDDING, HEAD) else join(name, parameter.name)
        if path == parameter.tied_to:
            network.add_edge(name, path, relation="shares", name=parameter.name)
            continue
        # Transformers does not build the layers for multi-token prediction.
        is_built = layer_type.section != "mtp" and parameter.tied_to is None
        network.add_node(
            path,
            type="parameter",
            role=parameter.role,
            size=parameter.size * is_built,
            trainable=parameter.trainable,
        )
        network.add_edge(name, path, relation="holds", name=parameter.name)
        if parameter.role == "special":
            network.nodes[path]["handler"] = handlers.get(parameter.block or "") or DEFAULT_HANDLER
        if parameter.tied_to:
            network.add_edge(path, parameter.tied_to, relation="tied")
