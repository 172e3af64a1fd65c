"""What tp, cp and ep move for one micro-batch of each part, less what hides behind its work."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from autopar.cost.parts import Member, parts_of
from autopar.cost.points import Points
from autopar.cost.work import Work, imbalance
from autopar.graph.records import Core
from autopar.hardware.collectives import Array, Group
from autopar.hardware.figures import Hardware
from autopar.models.blocks import Block
from autopar.plan.sharding import routes_own_tokens
from autopar.plan.workload import Workload

LOSS_REDUCTIONS = 2  # of the largest logit, then of the sum and the target's


@dataclass
class Traffic:
    """[points, parts]"""

    forward_s: np.ndarray
    backward_s: np.ndarray
    kept_bytes: np.ndarray


def traffic(
    workload: Workload, hardware: Hardware, points: Points, work: dict[str, Work]
) -> dict[str, Traffic]:
    parts, engine = parts_of(workload), workload.engine
    axes = {axis: Traffic(*np.zeros((3, len(points), parts.count))) for axis in ("tp", "cp", "ep")}
    links = _Links(workload, hardware, points)
    for member in (member for member in parts.members if member.seq_len):
        for axis, *figures in links.of(member):
            for total, figure in zip(vars(axes[axis]).values(), figures, strict=True):
                total[:, member.part, None] += member.count * figure
    tp, cp, products, attention = axes["tp"], axes["cp"], work["matmul"], work["attention"]
    # A block's input gradient can travel while its weight gradients are computed; its output's cannot.
    hideable = (
        np.where(points.sequence_parallel, 2 / 3 if engine.regathers_inputs else 1 / 2, 1) * tp.backward_s
    )
    tp.backward_s -= hidden_share(hardware, engine.tp_backward_overlap) * np.minimum(
        hideable, products.weight_grad_s / 2
    )
    if workload.job.accelerator.async_tp:
        share = hidden_share(hardware, engine.async_tp_overlap) * points.sequence_parallel
        tp.forward_s -= share * np.minimum(tp.forward_s, products.forward_s)
        tp.backward_s -= share * np.minimum(tp.backward_s, products.input_grad_s)
    share = hidden_share(hardware, engine.cp_overlap) * (points.cp_method == "gather_kv")
    cp.forward_s -= share * np.minimum(cp.forward_s, attention.forward_s)
    cp.backward_s -= share * np.minimum(cp.backward_s, attention.input_grad_s)
    ep, share = axes["ep"], hidden_share(hardware, engine.ep_overlap)
    ep.forward_s -= share * np.minimum(ep.forward_s, products.forward_s)
    ep.backward_s -= share * np.minimum(ep.backward_s, products.input_grad_s + products.weight_grad_s)
    return axes


def contention_s(workload: Workload, hardware: Hardware, points: Points) -> np.ndarray:
    """A block's ring is passed round twice in forward and twice in backward."""
    parts = parts_of(workload)
    rings = [4 * member.count * len(member.kind.blocks) * bool(member.seq_len) for member in parts.members]
    by_part = np.bincount([member.part for member in parts.members], rings)
    return by_part * (points.tp_size - 1) * (points.pp_size > 1) * hardware.efficiency.contended_hop_s


def hidden_share(hardware: Hardware, overlap: float, exposure: Array = 1.0) -> Array:
    return np.maximum(1 - (1 - overlap) * hardware.efficiency.exposure * exposure, 0.0) if overlap else 0.0


_Flow = tuple[str, Array, Array, Array]  # an axis, then the fields of Traffic


class _Links:
    def __init__(self, workload: Workload, hardware: Hardware, points: Points) -> None:
        self.workload, self.points = workload, points
        self.dispatch_s = hardware.efficiency.dispatch_s * workload.engine.launches_per_kernel
        self.held_gathers = hardware.footprint.held_gathers * workload.engine.regathers_inputs
        self.tp = Group.of(hardware, points.tp_size, 1)
        self.cp = Group.of(hardware, points.cp_size, points.tp_size)
        self.ep = Group.of(hardware, points.ep_size, 1)

    def of(self, member: Member) -> Iterator[_Flow]:
        graph, points = self.workload.graph, self.points
        tokens = points.micro_batch_size * member.seq_len / points.cp_size
        hidden = tokens * graph.hidden_size * graph.element_bytes
        for block in member.kind.blocks:
            yield self._around(block, hidden)
            if block.kind == "moe":
                yield self._dispatch(block, hidden / points.tp_size)
            if block.kind == "mixer":
                whole_s = 2 * self.cp.all_gather_s(hidden * points.cp_size)
                yield "cp", whole_s, whole_s, 0
            for op in member.kind.ops:
                if op.kind == "attention" and op.block == block.path and op.core:
                    yield self._attention(block, op.core, tokens)
        if member.kind.part in ("embedding", "head"):
            yield from self._end(member, hidden, tokens)
        for parameter in (
            parameter for parameter in member.kind.parameters if parameter.stored_dim is not None
        ):
            whole = parameter.size * graph.element_bytes
            yield "tp", self.tp.all_gather_s(whole), self.tp.all_gather_s(whole), whole * (points.tp_size > 1)

    def _around(self, block: Block, hidden: Array) -> _Flow:
        points = self.points
        gather_s, reduce_s = self.tp.all_gather_s(hidden), self.tp.all_reduce_s(hidden)
        # DTensor sums its result whole, before sequence parallelism cuts it.
        gathers = 1 + bool(block.splits) + block.on_dtensors
        regathers = self.workload.engine.regathers_inputs
        forward_s, backward_s = (
            np.where(
                routes_own_tokens(points, block),
                ~points.sequence_parallel * gather_s,
                np.where(points.sequence_parallel, count * gather_s, bool(block.splits) * reduce_s),
            )
            for count in (gathers, gathers + regathers)
        )
        is_gathered = points.sequence_parallel & ~routes_own_tokens(points, block)
        return (
            "tp",
            forward_s,
            backward_s,
            is_gathered * self.held_gathers * hidden * (1 - 1 / points.tp_size),
        )

    def _dispatch(self, block: Block, hidden: Array) -> _Flow:
        top_k = max(block.top_k, 1)
        remote_share = 1.0
        if self.workload.engine.merges_expert_copies:
            nodes = self.ep.size / self.ep.per_node
            remote_share = nodes * (1 - (1 - 1 / nodes) ** top_k) / top_k
        each_way_s = self.ep.all_to_all_s(
            hidden * top_k * imbalance(self.workload, self.points), remote_share
        )
        counts_s = self.ep.all_to_all_s(8 * block.experts)
        waits_s = self.dispatch_s * (self.ep.size > 1)
        return "ep", 2 * each_way_s + counts_s + waits_s, 2 * each_way_s + waits_s, 0

    def _attention(self, block: Block, core: Core, tokens: Array) -> _Flow:
        points, cp = self.points, self.points.cp_size
        tp = points.tp_size if block.splits else 1
        per_head = tokens * (core.key_width + core.value_width) * self.workload.graph.element_bytes
        kv_heads = np.maximum(core.kv_heads / tp, 1)
        # Ulysses repeats KV heads until every rank gets one, and keeps its output in both layouts.
        sent_heads = np.lcm(kv_heads.astype(int), cp)
        exchange_s = sum(
            2 * self.cp.all_to_all_s(per_head * heads / 2) for heads in (core.heads / tp, sent_heads)
        )
        output = tokens * core.heads / tp * core.value_width * self.workload.graph.element_bytes
        exchange_kept = per_head * (sent_heads - kv_heads) + (cp > 1) * output
        gather_s = 2 * self.cp.all_gather_s(per_head * kv_heads * cp / 2)
        is_ring = self.workload.engine.cp_overlap > 0  # it passes keys around again rather than keep them
        joins_halves = (cp > 1) & (not self.workload.hardware.is_cpu)  # each keeps its own output too
        gather_kept = (per_head * kv_heads * (cp - 1) + joins_halves * output) * (not is_ring)
        is_ulysses = points.cp_method == "ulysses"
        return (
            "cp",
            np.where(is_ulysses, exchange_s, gather_s),
            np.where(is_ulysses, exchange_s, gather_s * (1 + is_ring)),
            np.where(is_ulysses, exchange_kept, gather_kept),
        )

    def _end(self, member: Member, hidden: Array, tokens: Array) -> Iterator[_Flow]:
        graph, points = self.workload.graph, self.points
        is_split = any(parameter.split for parameter in member.kind.parameters)
        reduce_s = is_split * self.tp.all_reduce_s(hidden)
        gather_s = points.sequence_parallel * self.tp.all_gather_s(hidden)
        if member.kind.part == "embedding":
            yield "tp", reduce_s, gather_s, 0
            return
        logits_s = self.tp.all_gather_s(tokens * graph.vocab_size * graph.element_bytes)
        loss_s = LOSS_REDUCTIONS * self.tp.all_reduce_s(4 * tokens)
        yield (
            "tp",
            gather_s + is_split * (loss_s + (~points.loss_parallel & (not graph.loss_chunks)) * logits_s),
            reduce_s,
            0,
        )
