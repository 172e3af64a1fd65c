"""The parts that the cost model prices: each type of layer, the embedding and the head.

All layers of one type cost the same, so a pipeline rank costs the sum of the parts that it holds.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise

import numpy as np

from autopar.graph.records import WHOLE, LayerType, ModelGraph
from autopar.models.blocks import is_within
from autopar.models.images import IMAGE_FAMILIES
from autopar.plan.workload import Workload


@dataclass(frozen=True, eq=False)
class LayerGroup:
    """`count` layers of one type within a part.

    The embedding's part also holds the towers, and the head's part the layers for multi-token prediction.
    """

    part: int
    layer_type: LayerType
    count: int
    seq_len: int  # 0 for a tower that the batch never reaches.
    owns_parameters: bool = True
    has_backward: bool = True  # False for a frozen tower, whose forward keeps nothing.

    @property
    def is_layer(self) -> bool:
        return self.layer_type.section not in ("embedding", "head")


@dataclass(frozen=True, eq=False)
class Parts:
    """The layer types are numbered first, then the embedding, then the head."""

    groups: tuple[LayerGroup, ...]
    of_layer: np.ndarray  # The part of each layer of the stack.
    layer_types: int

    @property
    def embedding(self) -> int:
        return self.layer_types

    @property
    def head(self) -> int:
        return self.layer_types + 1

    @property
    def count(self) -> int:
        return self.layer_types + 2

    @cached_property
    def totals(self) -> np.ndarray:
        """How many of each part the model has."""
        return np.append(np.bincount(self.of_layer), (1, 1)).astype(float)

    @cached_property
    def neighbours(self) -> list[tuple[int, int]]:
        """The distinct pairs of a layer's part and the next layer's."""
        return sorted(set(pairwise(self.of_layer.tolist())))

    @cached_property
    def is_layer(self) -> np.ndarray:
        return np.arange(self.count) < self.layer_types

    @cached_property
    def is_embedding(self) -> np.ndarray:
        return np.arange(self.count) == self.embedding

    @cached_property
    def has_experts(self) -> np.ndarray:
        routed = [group.part for group in self.groups if any(b.experts for b in group.layer_type.blocks)]
        return np.isin(np.arange(self.count), routed)

    @cached_property
    def is_head(self) -> np.ndarray:
        return np.arange(self.count) == self.head


@lru_cache(maxsize=64)
def parts_of(workload: Workload) -> Parts:
    graph, topology, seq_len = workload.graph, workload.topology, workload.seq_len
    names = list(dict.fromkeys(topology.layers))
    embedding, head = len(names), len(names) + 1
    groups = [LayerGroup(index, graph.layer_type(name), 1, seq_len) for index, name in enumerate(names)]
    groups += [LayerGroup(embedding, graph.embedding, 1, seq_len), LayerGroup(head, graph.head, 1, seq_len)]
    patches = workload.job.training.vision_tokens or (workload.patches.most if workload.patches else 0)
    for name, count in topology.towers.items():
        tower = graph.layer_type(name)
        tower = _whole(tower) if graph.takes_images and workload.engine.name == "torch" else tower
        groups.append(LayerGroup(embedding, tower, count, patches, has_backward=_tower_has_backward(graph)))
    for name, count in topology.predictors.items() if workload.engine.builds_mtp else ():
        groups.append(LayerGroup(head, graph.layer_type(name), count, seq_len))
        groups.append(LayerGroup(head, graph.head, count, seq_len, owns_parameters=False))
    return Parts(tuple(groups), np.array([names.index(name) for name in topology.layers]), len(names))


def _whole(tower: LayerType) -> LayerType:
    """Engine torch runs the whole tower on each tp rank, even under sequence parallelism, and uncompiled."""
    ops = tuple(replace(op, sharding=WHOLE, fusion="") for op in tower.ops)
    return replace(
        tower, ops=ops, saved=tuple(replace(each, sharding=WHOLE, fusion="") for each in tower.saved)
    )


def _tower_has_backward(graph: ModelGraph) -> bool:
    if not graph.takes_images:
        return True
    stem = IMAGE_FAMILIES[graph.model_type].stem
    before = (each for each in graph.embedding.parameters if any(is_within(each.name, path) for path in stem))
    within = (each for layer in graph.towers for each in graph.layer_type(layer.kind).parameters)
    return any(each.trainable for each in (*before, *within))
