"""The work of every op in each part. It depends on few of a plan's keys, so plans share it."""

from dataclasses import fields, replace
from functools import lru_cache

import numpy as np

from autopar.cost.elementwise import Elementwise, SavedTensors
from autopar.cost.mixing import Attentions, Scans
from autopar.cost.parts import parts_of
from autopar.cost.points import Points, Variants
from autopar.cost.products import Products
from autopar.cost.work import Work
from autopar.graph.records import LOGITS
from autopar.hardware.figures import Hardware
from autopar.plan.residency import FP32
from autopar.plan.sharding import work_ways
from autopar.plan.workload import Workload

SHAPES_THE_WORK = ("micro_batch_size", "tp_size", "cp_size", "ep_size", "sequence_parallel", "loss_parallel")
LOSS_CHUNK_LOGITS = 1 << 24  # autopar's own loss upcasts this many at a time
_GROUPS = ("matmul", "attention", "elementwise", "loss")


class OpCosts:
    """Prices each shape of work once. The number of nodes does not matter to it."""

    def __init__(self, workload: Workload, hardware: Hardware) -> None:
        self.workload, self.hardware = workload, hardware
        self._known: dict[tuple[int, ...], np.ndarray] = {}

    def at(self, points: Points) -> dict[str, Work]:
        """By group of ops. The loss's time is within `elementwise`; `loss` has only its bytes."""
        priced = self._priced(points) if isinstance(points, Variants) else self._remembered(points)
        return {name: Work(*group) for name, group in zip(_GROUPS, np.moveaxis(priced, 0, 2), strict=True)}

    def _remembered(self, points: Points) -> np.ndarray:
        keys = list(map(tuple, np.hstack([getattr(points, name) for name in SHAPES_THE_WORK]).tolist()))
        if new := {key: row for row, key in enumerate(keys) if key not in self._known}:
            self._known.update(zip(new, self._priced(points.take(np.array([*new.values()]))), strict=True))
        return np.array([self._known[key] for key in keys])

    def _priced(self, points: Points) -> np.ndarray:
        """[point, group, field of Work, part]"""
        parts = parts_of(self.workload)
        tables = _tables(self.workload)
        products, attentions, scans, elementwise = (
            table.price(points, self.hardware) for table in tables[:4]
        )
        (saved, freed), mixing = tables[4].price(points), attentions + scans
        if self.workload.engine.name == "torch":
            mixing = replace(mixing, scratch_bytes=np.maximum(mixing.scratch_bytes - freed, 0))
        loss, is_head = _loss(self.workload, self.hardware, points), np.arange(parts.count) == parts.head
        loss_time = Work(forward_s=loss.forward_s * is_head, input_grad_s=loss.input_grad_s * is_head)
        share = is_head * self.hardware.footprint.logits
        loss_bytes = Work(kept_bytes=loss.kept_bytes * share, scratch_bytes=loss.scratch_bytes * share)
        figures = np.empty((len(points), len(_GROUPS), len(fields(Work)), parts.count))
        for group, work in enumerate((products, mixing, elementwise + saved + loss_time, loss_bytes)):
            for field, figure in enumerate(vars(work).values()):
                figures[:, group, field] = figure
        return figures


@lru_cache(maxsize=64)
def _tables(workload: Workload) -> tuple[Products, Attentions, Scans, Elementwise, SavedTensors]:
    return (
        Products(workload),
        Attentions(workload),
        Scans(workload),
        Elementwise(workload),
        SavedTensors(workload),
    )


def _loss(workload: Workload, hardware: Hardware, points: Points) -> Work:
    graph, engine = workload.graph, workload.engine
    tokens, width = work_ways(points, None, LOGITS)
    logits = points.micro_batch_size * workload.seq_len / tokens * graph.vocab_size / width
    heads = 1 + graph.mtp_layers * engine.builds_mtp
    passes, kept, scratch = engine.loss_passes, engine.loss_kept_bytes, engine.loss_scratch_bytes
    if chunks := graph.loss_chunks:
        return _chunked_loss(workload, hardware, points, chunks)
    each_way_s = heads * logits * graph.element_bytes * passes / 2 / hardware.achieved_bytes_per_s
    return Work(
        forward_s=each_way_s,
        input_grad_s=each_way_s,
        kept_bytes=heads * logits * (graph.element_bytes + kept),
        scratch_bytes=logits * (graph.element_bytes + scratch) + FP32 * np.minimum(logits, LOSS_CHUNK_LOGITS),
    )


def _chunked_loss(workload: Workload, hardware: Hardware, points: Points, chunks: int) -> Work:
    """Backward holds one chunk's logits and their gradient, and the head's gradient beside the chunk's."""
    graph, size = workload.graph, workload.graph.element_bytes
    ways = points.tp_size if any(parameter.split for parameter in graph.head.parameters) else 1
    logits = points.micro_batch_size * workload.seq_len / points.cp_size * graph.vocab_size / ways
    each_way_s = logits * size * workload.engine.loss_passes / 2 / hardware.achieved_bytes_per_s
    scaled = sum(saved.bytes[2] for saved in graph.head.saved if saved.zone == LOGITS) / graph.vocab_size
    one = logits / chunks
    trains = any(parameter.trainable for parameter in graph.head.parameters if parameter.role == "head")
    weight = trains * graph.hidden_size * graph.vocab_size / ways * size
    scratch = np.maximum(
        one * (2 * size + scaled) + FP32 * np.minimum(one, LOSS_CHUNK_LOGITS), one * size + weight
    )
    return Work(
        forward_s=each_way_s, input_grad_s=2 * each_way_s, scratch_bytes=scratch + weight * (chunks > 1)
    )
