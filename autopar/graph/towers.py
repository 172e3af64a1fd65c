"""What images change in a model's graph, which is traced on text."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autopar.graph.records import ModelGraph
from autopar.models import anatomy
from autopar.models.images import IMAGE_FAMILIES, NO_CP_WITH_IMAGES


def make_tower_traceable(model: Any) -> None:
    """Lets the layers of a tower with grids take [batch, patches, width], as the tracer gives it."""
    family = IMAGE_FAMILIES[model.config.model_type]
    for path, layer in anatomy.layers_of(model).items() if family.has_grids else ():
        if family.is_in_tower(path):
            vision = model.config.vision_config
            layer.__dict__["forward"] = partial(
                _on_rows, layer.forward, vision.hidden_size // vision.num_heads
            )


def _on_rows(forward: Any, head_width: int, hidden: Tensor) -> Tensor:
    patches = hidden.flatten(0, 1)
    rotary = patches.new_empty(len(patches), head_width, dtype=torch.float32)
    bounds = torch.tensor([0, len(patches)], device="cpu")
    return forward(patches, cu_seqlens=bounds, position_embeddings=(rotary, rotary)).view_as(hidden)


def with_tower_in_use(graph: ModelGraph, model: nn.Module) -> ModelGraph:
    """Marks the parameters around the tower's layers as trained, unless they are frozen, and rules out cp."""
    family = IMAGE_FAMILIES[graph.model_type]
    parameters = tuple(
        replace(each, trainable=model.get_parameter(each.name).requires_grad)
        if family.is_in_tower(each.name)
        else each
        for each in graph.embedding.parameters
    )
    refused = {"cp": NO_CP_WITH_IMAGES}
    return replace(
        graph,
        takes_images=True,
        embedding=replace(graph.embedding, parameters=parameters),
        unsupported=graph.unsupported | refused,
        unsupported_if_routed=graph.unsupported_if_routed and graph.unsupported_if_routed | refused,
    )
