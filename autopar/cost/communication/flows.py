"""The collectives of each block under tp, cp and ep, as if nothing overlapped them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from autopar.cost.candidates import Candidates
from autopar.cost.compute.tables import imbalance
from autopar.cost.parts import LayerGroup
from autopar.cost.terms import Pricer
from autopar.graph.records import CoreShape
from autopar.hardware.collectives import Array, Group
from autopar.models.blocks import Block
from autopar.plan.residency import FP32
from autopar.plan.sharding import routes_own_tokens, ulysses_ranks

LOSS_REDUCTIONS = 2  # One finds the largest logit, and one the sum and the target's logit.
# Each step of a ring merges a partial result into the total, which takes two reads and a write.
MERGE_PASSES = 3
# Transformer Engine copies gathered keys and values into the sequence's order, and then cuts out those that
# each half of the queries sees. Backward also zeroes their gradient, adds to it and reorders it.
REORDER_PASSES, KV_GRADIENT_PASSES = 4, 6
RING_STEP_KERNELS = 8  # Attention, the copies that make its halves contiguous, the transfer and the merges.


@dataclass(frozen=True)
class Flow:
    """One micro-batch's collectives on one axis, as columns [candidates, 1]."""

    axis: str
    forward_s: Array
    backward_s: Array
    kept_bytes: Array = 0.0  # What they gather or produce, and backward needs.
    result_bytes: Array = 0.0  # What a checkpoint around the layer keeps, so as not to send them again.
    async_forward_s: Array = 0.0  # The parts of the two times that can pass while attention or experts work.
    async_backward_s: Array = 0.0
    movable_s: Array = 0.0  # The part of backward that belongs to a block's `entries`.
    host_s: Array = 0.0  # What the host spends on them in each pass, while the device may still be working.
    block: str = ""  # The kind of block that they belong to.


class Links:
    def __init__(self, pricer: Pricer, plans: Candidates) -> None:
        self.workload, self.profile, self.plans = pricer.workload, pricer.profile, plans
        self.hardware = hardware = pricer.hardware
        self.held_gathers = hardware.footprint.held_gathers * self.profile.regathers_inputs
        self.tp = Group.of(hardware, plans.tp_size, 1)
        self.cp = Group.of(hardware, plans.cp_size, plans.tp_size)
        self.ep = Group.of(hardware, plans.ep_size, plans.etp_size)

    def of(self, group: LayerGroup) -> Iterator[Flow]:
        graph, plans = self.workload.graph, self.plans
        tokens = plans.micro_batch_size * group.seq_len / plans.cp_size
        hidden = tokens * graph.hidden_size * graph.element_bytes
        for block in group.layer_type.blocks:
            yield from (replace(flow, block=block.kind) for flow in self._of_block(group, block, tokens))
        if group.layer_type.section in ("embedding", "head"):
            yield self._end(group, hidden, tokens)
        for parameter in group.layer_type.parameters:
            if parameter.stored_dim is not None:
                whole = parameter.size * graph.element_bytes
                gather_s = self.tp.all_gather_s(whole)
                yield Flow("tp", gather_s, gather_s, whole * (plans.tp_size > 1))

    def _of_block(self, group: LayerGroup, block: Block, tokens: Array) -> Iterator[Flow]:
        graph, plans = self.workload.graph, self.plans
        hidden = tokens * graph.hidden_size * graph.element_bytes
        yield self._around(block, hidden)
        if block.kind == "moe":
            yield from self._dispatch(block, hidden)
        if block.kind == "mixer":
            whole_s = 2 * self.cp.all_gather_s(hidden * plans.cp_size)
            yield Flow("cp", whole_s, whole_s)
        for op in group.layer_type.ops:
            if op.kind == "attention" and op.block == block.path and op.core:
                yield from self._attention(block, op.core, tokens)

    def _around(self, block: Block, hidden: Array) -> Flow:
        plans = self.plans
        gather_s, reduce_s = self.tp.all_gather_s(hidden), self.tp.all_reduce_s(hidden)
        if self.profile.reorders_sequence_shards:
            # A collective joins its shards along the batch, so a copy must move them to the sequence.
            is_copied = (plans.tp_size > 1) & (plans.micro_batch_size > 1) & ~plans.compile
            gather_s = gather_s + is_copied * 2 * hidden / self.hardware.achieved_bytes_per_s
        # DTensor sums its result whole, before sequence parallelism cuts it.
        gathers = 1 + bool(block.splits) + block.on_dtensors
        regathers = self.profile.regathers_input(block)
        # In float8 the gathers carry half the bytes. The sums stay in 16 bits.
        is_fp8 = self.workload.job.training.precision == "fp8" and self.profile.gathers_fp8_inputs
        saved_s = (is_fp8 and bool(block.splits)) * (
            self.tp.all_gather_s(hidden) - self.tp.all_gather_s(hidden / 2)
        )
        forward_s, backward_s = (
            np.where(
                routes_own_tokens(plans, block),
                ~plans.sequence_parallel * gather_s,
                np.where(
                    plans.sequence_parallel,
                    count * gather_s - halved * saved_s,
                    bool(block.splits) * reduce_s,
                ),
            )
            for count, halved in ((gathers, 1), (gathers + regathers, 1 + regathers))
        )
        is_gathered = plans.sequence_parallel & ~routes_own_tokens(plans, block)
        kept = is_gathered * self.held_gathers * hidden * (1 - 1 / plans.tp_size)
        has_entry = self.profile.regathers_at_entries and bool(block.entries)
        movable_s = 2 * gather_s * is_gathered if has_entry else 0.0
        return Flow("tp", forward_s, backward_s, kept, movable_s=movable_s)

    def _dispatch(self, block: Block, hidden: Array) -> Iterator[Flow]:
        plans, top_k, size = self.plans, max(block.top_k, 1), self.workload.graph.element_bytes
        has_ep, is_plain = plans.ep_size > 1, plans.ep_dispatcher == "alltoall"
        routed = hidden / np.where(has_ep, plans.tp_size, 1) * top_k * imbalance(self.workload, plans)
        # DeepEP and HybridEP send a token once to each node, and to each rank, that has one of its experts.
        remote_share, local_share = (
            np.where(is_plain, 1, self._places_reached(block, places) / top_k)
            for places in (self.ep.size / self.ep.per_node, self.ep.size)
        )
        # A plain all-to-all delivers tokens in the order of their senders, so they are sorted by expert.
        is_sorted = has_ep & is_plain & (block.experts > plans.ep_size)
        sort_s = is_sorted * 2 * routed / self.hardware.achieved_bytes_per_s
        sent_s = 2 * self.ep.all_to_all_s(routed, remote_share, local_share)
        both_s = sent_s + 2 * sort_s
        counts_s = self.ep.all_to_all_s(8 * block.experts)
        efficiency, reads_counts = self.hardware.efficiency, has_ep | self.profile.always_waits_for_counts
        # A compiled block saves the outputs as they are, and upcasts them again in backward.
        outputs = self.profile.keeps_expert_outputs * is_plain * np.where(plans.compile, 1, FP32 / size)
        yield Flow(
            "ep",
            both_s + counts_s,
            both_s,
            async_forward_s=sent_s,
            async_backward_s=sent_s,
            host_s=reads_counts * efficiency.dispatch_s * self.profile.launches_per_kernel,
            kept_bytes=outputs * routed,
            result_bytes=has_ep * 2 * routed,
        )
        if (plans.etp_size > 1).any():  # The ranks of an expert gather its tokens, and sum its outputs.
            both_s = 2 * Group.of(self.hardware, plans.etp_size, 1).all_gather_s(routed * plans.etp_size)
            yield Flow("tp", both_s, both_s)

    def _places_reached(self, block: Block, places: Array) -> Array:
        """Of the nodes or ranks that share a block's experts, how many the average token goes to."""
        top_k = max(block.top_k, 1)
        if self.profile.balances_in_turn and self.workload.job.training.expert_imbalance == 1:
            each = np.maximum(block.experts // places, 1).astype(int)
            return 1 + (top_k - np.gcd(top_k, each)) / each
        return places * (1 - (1 - 1 / places) ** top_k)

    def _attention(self, block: Block, core: CoreShape, tokens: Array) -> Iterator[Flow]:
        plans, size = self.plans, self.workload.graph.element_bytes
        tp = plans.tp_size if block.splits else 1
        # The bytes of one head's queries and output, or of its keys and values.
        per_head = tokens * (core.key_width + core.value_width) * size
        heads, kv_heads = core.heads / tp, np.maximum(core.kv_heads / tp, 1)
        output = tokens * heads * core.value_width * size
        if self.profile.splits_kv_heads:
            projected = per_head * (core.heads / 2 + core.kv_heads) * (tp > core.kv_heads)
            yield Flow("tp", self.tp.all_gather_s(projected), self.tp.all_gather_s(projected))
        if (plans.cp_size == 1).all():
            return
        inner = ulysses_ranks(plans.cp_method, plans.cp_size, plans.tp_size, self.hardware.devices_per_node)
        # Ulysses repeats KV heads until every rank gets one, and keeps its output in both layouts.
        sent_heads, exchanging = (
            np.lcm(kv_heads.astype(int), inner),
            Group.of(self.hardware, inner, plans.tp_size),
        )
        exchange_s = sum(2 * exchanging.all_to_all_s(per_head * count / 2) for count in (heads, sent_heads))
        yield Flow("cp", exchange_s, exchange_s, per_head * (sent_heads - kv_heads) + (inner > 1) * output)
        gathers = plans.cp_method == "gather_kv"
        yield self._gathered_kv(gathers, per_head * kv_heads, output, core.causal)
        if (~gathers & (inner < plans.cp_size)).any():
            ring = Group.of(
                self.hardware, np.where(gathers, 1, plans.cp_size // inner), plans.tp_size * inner
            )
            yield self._ring(ring, per_head * sent_heads, output)

    def _gathered_kv(self, gathers: Array, kv_bytes: Array, output_bytes: Array, is_causal: bool) -> Flow:
        cp, regathers = self.plans.cp_size, self.profile.regathers_kv
        gather_s = gathers * 2 * self.cp.all_gather_s(kv_bytes * cp / 2)
        # On a GPU each half of the queries has a call of its own, which keeps its output too.
        joins_halves = (cp > 1) & (not self.hardware.is_cpu)
        kept = (kv_bytes * (cp - 1) + joins_halves * output_bytes) * (not regathers)
        pass_s = regathers * gathers * (cp > 1) * kv_bytes * cp / self.hardware.achieved_bytes_per_s
        forward_s = gather_s + REORDER_PASSES * pass_s
        backward_s = gather_s + regathers * forward_s + KV_GRADIENT_PASSES * pass_s
        # Where the two halves are gathered apart, each half of the queries keeps its own copy of its keys.
        by_halves = gathers * (cp > 1) * (self.profile.gathers_kv_by_halves and is_causal)
        kept, late_s = gathers * kept + by_halves * kv_bytes / 2, by_halves * gather_s / 2
        return Flow("cp", forward_s, backward_s, kept, async_forward_s=late_s, async_backward_s=late_s)

    def _ring(self, ring: Group, kv_bytes: Array, output_bytes: Array) -> Flow:
        """Every step waits for the slowest link. Backward sends the gradients along with keys and values."""
        hardware, steps = self.hardware, ring.size - 1
        kernels_s = RING_STEP_KERNELS * hardware.efficiency.launch_s * self.profile.launches_per_kernel
        forward_s, backward_s = steps * ring.send_s(kv_bytes), ring.size * ring.send_s(2 * kv_bytes)
        merge_s, merge_backward_s = (
            steps * (kernels_s + MERGE_PASSES * merged / hardware.achieved_bytes_per_s)
            for merged in (output_bytes, output_bytes + kv_bytes)
        )
        return Flow(
            "cp",
            forward_s + merge_s,
            backward_s + merge_backward_s,
            async_forward_s=forward_s,
            async_backward_s=backward_s,
        )

    def _end(self, group: LayerGroup, hidden: Array, tokens: Array) -> Flow:
        graph, plans = self.workload.graph, self.plans
        is_split = any(parameter.split for parameter in group.layer_type.parameters)
        reduce_s = is_split * self.tp.all_reduce_s(hidden)
        gather_s = plans.sequence_parallel * self.tp.all_gather_s(hidden)
        if group.layer_type.section == "embedding":
            return Flow("tp", reduce_s, gather_s)
        logits_s = self.tp.all_gather_s(tokens * graph.vocab_size * graph.element_bytes)
        loss_s = LOSS_REDUCTIONS * self.tp.all_reduce_s(4 * tokens)
        gathers_logits = ~plans.loss_parallel & (not graph.loss_chunks)
        return Flow("tp", gather_s + is_split * (loss_s + gathers_logits * logits_s), reduce_s)
