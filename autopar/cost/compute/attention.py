"""Core attention: fused, by blocks of queries, or eager."""

from typing import Any

import numpy as np

from autopar.cost.candidates import Candidates
from autopar.cost.compute.attention_kernels import Kernel, kernel_for, rate_share
from autopar.cost.compute.tables import Table, Work
from autopar.cost.engines import CostProfile
from autopar.graph.records import CoreShape
from autopar.hardware.collectives import Array
from autopar.hardware.figures import Hardware
from autopar.models.attention_limits import CUDNN_LENGTH_MULTIPLE, QUERY_BLOCK
from autopar.options.policy import Site
from autopar.plan.workload import Workload

# A fused kernel's backward redoes the scores, so it has five matmuls to forward's two.
FUSED_BACKWARD = 2.5
KEY_TILE = 128  # keys that a fused kernel takes at a time; the tile on the diagonal is half wasted
# Engine torch's own op reorders, pads or merges around the kernel. Its backward holds this many more
# tensors of the output's size: copies of its five inputs, and one of a gradient.
OWN_OP_KERNELS, OWN_OP_COPIES = 8, 6


def keys_seen(core: CoreShape, seq_len: int) -> float:
    """By the average query."""
    if not core.causal:
        return seq_len
    reach = min(core.window or core.chunk or seq_len, seq_len)
    return reach / 2 if core.chunk else reach - reach * reach / (2 * seq_len)


def flops_per_token(kind: str, core: CoreShape, seq_len: int) -> float:
    """In forward, without what a kernel wastes."""
    widths, state, chunk = (
        core.key_width + core.value_width,
        core.key_width * core.value_width,
        core.chunk or 1,
    )
    if kind == "attention":
        return 2 * core.heads * keys_seen(core, seq_len) * widths
    # Within a chunk a scan is attention; between chunks it writes and reads a state.
    if kind == "delta_rule":
        return core.heads * (2 * chunk * (core.key_width + 2 * widths) + 6 * state)
    return (
        2 * chunk * (core.kv_heads * core.key_width + core.heads * core.value_width) + 4 * core.heads * state
    )


class MixerTable(Table):
    """The ops that mix tokens, of the given kinds."""

    def __init__(self, workload: Workload, profile: CostProfile, *kinds: str) -> None:
        super().__init__(
            workload, profile, lambda group: [op for op in group.layer_type.ops if op.kind in kinds]
        )
        self.heads = self.row(lambda _, op: op.core.heads)
        self.key_width = self.row(lambda _, op: op.core.key_width)
        self.value_width = self.row(lambda _, op: op.core.value_width)
        self.is_latent = (self.key_width != self.value_width) & ("attention" in kinds)
        self.flops = self.row(lambda group, op: flops_per_token(op.kind, op.core, group.seq_len))

    def efficiency(self, hardware: Hardware) -> Array:
        is_tuned = self.profile.has_tuned_attention | (self.is_latent & self.profile.tunes_latent_attention)
        return np.where(is_tuned, hardware.efficiency.tuned_attention, hardware.efficiency.attention)


class Attentions(MixerTable):
    def __init__(self, workload: Workload, profile: CostProfile) -> None:
        super().__init__(workload, profile, "attention")
        self.keys = self.row(lambda group, op: keys_seen(op.core, group.seq_len))
        self.reach = self.row(lambda m, op: min(op.core.window or op.core.chunk or m.seq_len, m.seq_len))
        self.kv_heads = self.row(lambda _, op: op.core.kv_heads)
        self.drops = self.row(lambda _, op: op.core.dropout, bool)
        self.alters = self.row(lambda _, op: op.core.alters_scores, bool)
        self.kernel = self.row(lambda group, op: kernel_for(workload, op.core, group.seq_len), int)
        if profile.has_kernel_for_every_mixer:
            self.kernel[:] = Kernel.SDPA
        # FlexAttention keeps this price of memory, since a layer that fails to compile runs by blocks.
        self.is_blockwise = np.isin(self.kernel, (Kernel.BLOCKS, Kernel.FLEX))
        data = workload.job.data
        may_be_padded = bool(data.path or data.dataset) | (self.seq_len % CUDNN_LENGTH_MULTIPLE > 0)
        self.is_own_op = (self.kernel == Kernel.SEGMENTS) | ((self.kernel == Kernel.CUDNN) & may_be_padded)
        self.is_eager = workload.job.model.attn_implementation == "eager"

    def site(self, index: int, **known: Any) -> Site:
        return super().site(index, holds_scores=self.is_eager or bool(self.is_blockwise[index]))

    def efficiency(self, hardware: Hardware) -> Array:
        if self.profile.has_kernel_for_every_mixer:
            return super().efficiency(hardware)
        return rate_share(self.kernel, hardware)

    def price(self, plans: Candidates, hardware: Hardware) -> Work:
        tokens, width = self.ways(plans)
        is_flex = (self.kernel == Kernel.FLEX) & plans.compile
        queries = plans.micro_batch_size * self.seq_len / tokens * self.heads / width
        output_bytes = self.at("output_bytes", plans, tokens) / width
        is_eager = self.is_eager
        # Under cp all of a call's tiles take about as long, so half of the last wave idles, on average.
        idle = (plans.cp_size > 1) * hardware.processors / 2 * KEY_TILE
        figures = (
            self._eager(queries, hardware, plans.compile)
            if is_eager
            else self._fused(queries + idle, hardware, is_flex)
        )
        forward_s, backward_s, kept, scratch = figures
        moved_s = self.at("bytes", plans, tokens) / width / hardware.achieved_bytes_per_s
        forward_s = np.maximum(forward_s, moved_s) + hardware.efficiency.kernel_s
        blocks = np.where(self.is_blockwise, np.ceil(self.seq_len / tokens / QUERY_BLOCK), 0)
        kernels = 6 if is_eager else np.where(is_flex | self.is_own_op, OWN_OP_KERNELS, 1 + 10 * blocks)
        # FlashAttention sums the queries' gradients in fp32, with a spare tile for each segment.
        copies = 4 + (not is_eager) * self.is_own_op * (OWN_OP_COPIES + 2 * KEY_TILE / self.reach)
        return Work(
            forward_s=forward_s,
            input_grad_s=np.maximum(backward_s, 2 * moved_s) + 3 * hardware.efficiency.kernel_s,
            forward_kernels=kernels,
            backward_kernels=2 * kernels + 1,
            scratch_bytes=scratch / np.maximum(blocks * (not is_eager), 1) + copies * output_bytes,
            rerun_s=forward_s,
            saved_bytes=kept,
            output_bytes=output_bytes + 4 * queries,  # With each query's log-sum-exp.
        )

    def gathered_gradient_bytes(self, plans: Candidates) -> np.ndarray:
        """By part, the gradients of keys and values under gather_kv, where the last queries see all keys.

        With grouped heads, FlashAttention and cuDNN first make them for each query head. Either way, they
        are copied once as they are cut up for their ranks.
        """
        width, size = self.ways(plans)[1], self.workload.graph.element_bytes
        heads, kv_heads = self.heads / width, np.maximum(self.kv_heads / width, 1)
        seen = np.minimum(self.seq_len, self.seq_len / (2 * plans.cp_size) + self.reach)
        whole = self.seq_len * kv_heads
        beside = np.maximum((heads > kv_heads) * heads * seen, whole)
        elements = plans.micro_batch_size * (self.key_width + self.value_width) * (whole + beside)
        return self.largest((plans.cp_size > 1) * self._has_backward * size * elements)

    def _rate(self, hardware: Hardware) -> float:
        return hardware.fp32_flops_per_s if self.workload.graph.element_bytes == 4 else hardware.flops_per_s

    def _fused(self, queries: np.ndarray, hardware: Hardware, is_flex: np.ndarray) -> tuple[np.ndarray, ...]:
        size, by_blocks = self.workload.graph.element_bytes, self.is_blockwise & ~is_flex
        # A block of queries multiplies every key that any of them sees, and is redone in backward.
        keys = self.keys + np.where(by_blocks, np.minimum(QUERY_BLOCK, self.seq_len - self.keys), 0)
        # The softmax costs the same for each score however narrow the heads are.
        widths = self.key_width + self.value_width + hardware.efficiency.softmax_width
        widths = widths + (self.kernel == Kernel.SEGMENTS) * abs(
            self.key_width - self.value_width
        )  # Padding.
        tile = KEY_TILE if hardware.processors else 0
        share = self.efficiency(hardware) * np.where(is_flex, hardware.efficiency.flex_share, 1)
        forward_s = 2 * queries * (keys + tile) * widths / (self._rate(hardware) * share)
        holds_scores = self.is_blockwise & (self.alters | self.drops | (self.key_width != self.value_width))
        moved = (holds_scores & by_blocks) * queries * keys * (10 * size + 12)
        forward_s = forward_s + moved / hardware.achieved_bytes_per_s
        scratch = holds_scores * queries * self.reach * (3 * size + 12)
        return forward_s, forward_s * (FUSED_BACKWARD + by_blocks), np.zeros(1), scratch

    def _eager(self, queries: np.ndarray, hardware: Hardware, compiles: np.ndarray) -> tuple[np.ndarray, ...]:
        profile, size = self.profile, self.workload.graph.element_bytes
        scores = queries * self.seq_len
        rate = self._rate(hardware) * hardware.efficiency.matmul
        pass_s = scores * size / hardware.achieved_bytes_per_s
        matmuls_s = sum(
            np.maximum(2 * scores * (width + hardware.efficiency.matmul_ramp * is_inner) / rate, pass_s)
            for width, is_inner in ((self.key_width, 1), (self.value_width, 0))
        )
        # Scaling, masking and the softmax each read and write the scores, unless they are one kernel.
        passes = np.where(compiles | ("softmax" in profile.fused), 2, 10) + 2.5 * self.drops
        kept = scores * ((4 if size == 4 else profile.eager_bytes_per_score) + self.drops * (size + 1))
        # Engine torch's softmax has two fp32 gradients, of which one replaces the 16-bit weights.
        is_upcast = size == 2 and not self.workload.engine.is_external
        scratch = (2 * size + 2 * is_upcast * ~compiles) * scores
        return matmuls_s + passes * pass_s, 2 * matmuls_s + (passes + 1) * pass_s, kept, scratch
