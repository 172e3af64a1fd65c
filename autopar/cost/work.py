"""What ops cost: each part's time on the device and on the host, and the bytes that it keeps."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from autopar.cost.parts import Member, parts_of
from autopar.cost.points import Points, Variants
from autopar.graph.records import Op, Saved
from autopar.hardware.collectives import Array
from autopar.models.blocks import Block
from autopar.plan.sharding import work_ways
from autopar.plan.workload import Workload


@dataclass(frozen=True)
class Work:
    """Of one micro-batch. Each field is [points, ops], or [points, parts] once summed."""

    forward_s: Array = 0.0
    input_grad_s: Array = 0.0
    weight_grad_s: Array = 0.0
    forward_kernels: Array = 0.0
    backward_kernels: Array = 0.0
    selective_s: Array = 0.0  # redone under selective recomputation
    full_s: Array = 0.0
    kept_bytes: Array = 0.0  # besides the tensors that the trace saw
    selective_bytes: Array = 0.0
    scratch_bytes: Array = 0.0  # held only during the op's backward

    @property
    def total_s(self) -> Array:
        return self.forward_s + self.input_grad_s + self.weight_grad_s

    def __add__(self, other: "Work") -> "Work":
        return Work(
            *(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )


class Table:
    """Ops or saved tensors from all parts, as rows of figures that broadcast against points."""

    def __init__(self, workload: Workload, select: Callable[[Member], Sequence[Any]]) -> None:
        parts = parts_of(workload)
        self.workload = workload
        self.entries = [
            (member, item) for member in parts.members if member.seq_len for item in select(member)
        ]
        self._weights = np.zeros((len(self.entries), parts.count))
        self._places: dict[tuple[int, str], list[int]] = defaultdict(list)
        self._rows: dict[str, np.ndarray] = {}
        self.blocks = [block_of(member, item) for member, item in self.entries]
        for index, (member, item) in enumerate(self.entries):
            self._weights[index, member.part] = member.count
            self._places[id(self.blocks[index]), item.zone].append(index)
        self.seq_len = self.row(lambda member, item: member.seq_len)
        self.is_routed = self.row(lambda member, item: item.routed, bool)

    def row(self, figure: Callable[[Member, Any], Any], dtype: type = float) -> np.ndarray:
        return np.array([figure(member, item) for member, item in self.entries], dtype)

    def ways(self, points: Points) -> tuple[np.ndarray, np.ndarray]:
        """What divides the tokens, and the width. The busiest ep rank gets more than its share."""
        tokens, width = np.ones((2, len(points), len(self.entries)))
        for (_, zone), columns in self._places.items():
            block, regathers = self.blocks[columns[0]], self.workload.engine.regathers_inputs
            tokens[:, columns], width[:, columns] = work_ways(points, block, zone, regathers)
        return tokens / np.where(self.is_routed, imbalance(self.workload, points), 1), width

    def at(self, curve: str, points: Points, tokens: Array) -> np.ndarray:
        """A traced figure for one rank's tokens."""
        if curve not in self._rows:
            self._rows[curve] = self.row(lambda member, item: getattr(item, curve)).reshape(-1, 4).T
        fixed, per_position, per_token, per_pair = self._rows[curve]
        per_sequence = per_token + per_pair * self.seq_len
        return fixed + self.seq_len * (per_position + points.micro_batch_size * per_sequence) / tokens

    def summed(self, points: Points, work: Work) -> Work:
        shape = (len(points), len(self.entries))
        totals = {
            field.name: np.broadcast_to(getattr(work, field.name), shape) @ self._weights
            for field in fields(Work)
        }
        # Ops run one at a time, so only the largest scratch space counts.
        scratch = np.broadcast_to(work.scratch_bytes, shape)[..., None] * (self._weights > 0)
        return Work(**totals | {"scratch_bytes": scratch.max(axis=1, initial=0)})


def block_of(member: Member, item: Op | Saved) -> Block | None:
    return next((block for block in member.kind.blocks if block.path == item.block), None)


def imbalance(workload: Workload, points: Points) -> Array:
    stated = (
        points.expert_imbalance if isinstance(points, Variants) else workload.job.training.expert_imbalance
    )
    return np.minimum(stated, points.ep_size)


def is_layer(member: Member) -> bool:
    return member.kind.part not in ("embedding", "head")


def is_fused(workload: Workload, member: Member, item: Op | Saved) -> bool:
    block = block_of(member, item)
    stays_eager = workload.engine.name == "torch" and block is not None and block.kind == "moe"
    is_compiled = workload.job.training.compile and is_layer(member) and not stays_eager
    return bool(item.fusion) and (item.fusion in workload.engine.fused or is_compiled)


def redone_selectively(workload: Workload) -> float:
    """Whether selective recomputation redoes the ops between the products and attention."""
    return float(workload.engine.selective == "alternate_products")
