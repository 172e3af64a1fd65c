"""The parts that a pipeline places: each kind of layer, the embedding and the head."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from autopar.config.choices import RECOMPUTE_MODES
from autopar.graph.records import Kind
from autopar.plan.workload import Workload

MODES = len(RECOMPUTE_MODES)


@dataclass(frozen=True)
class Member:
    """`count` copies of a kind within a part. Towers go with the embedding, MTP layers with the head."""

    part: int
    kind: Kind
    count: int
    seq_len: int  # 0 for a tower that the batch never reaches
    owns_parameters: bool = True


@dataclass(frozen=True)
class Parts:
    members: tuple[Member, ...]
    of_layer: np.ndarray
    layer_kinds: int

    @property
    def embedding(self) -> int:
        return self.layer_kinds

    @property
    def head(self) -> int:
        return self.layer_kinds + 1

    @property
    def count(self) -> int:
        return self.layer_kinds + 2

    @property
    def totals(self) -> np.ndarray:
        """How many of each part the model has."""
        return np.append(np.bincount(self.of_layer), (1, 1)).astype(float)

    def units(self, recompute: tuple[str, ...]) -> np.ndarray:
        """A unit is a part under one recomputation mode; this gives each layer's."""
        return self.of_layer * MODES + np.array([RECOMPUTE_MODES.index(mode) for mode in recompute])


@lru_cache(maxsize=64)
def parts_of(workload: Workload) -> Parts:
    graph, seq_len = workload.graph, workload.seq_len
    names = list(dict.fromkeys(layer.kind for layer in graph.layers))
    embedding, head = len(names), len(names) + 1
    members = [Member(index, graph.kind(name), 1, seq_len) for index, name in enumerate(names)]
    members += [Member(embedding, graph.embedding, 1, seq_len), Member(head, graph.head, 1, seq_len)]
    for name in dict.fromkeys(layer.kind for layer in graph.towers):
        tokens = workload.job.training.vision_tokens
        members.append(Member(embedding, graph.kind(name), graph.layer_counts[name], tokens))
    if graph.mtp_layers and workload.engine.builds_mtp:
        members.append(Member(head, graph.kind("mtp"), graph.mtp_layers, seq_len))
        members.append(Member(head, graph.head, graph.mtp_layers, seq_len, owns_parameters=False))
    return Parts(tuple(members), np.array([names.index(layer.kind) for layer in graph.layers]), len(names))
