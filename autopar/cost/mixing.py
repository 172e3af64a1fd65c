"""The ops that mix tokens, each by its own formula: attention, the delta rule and the Mamba-2 scan."""

import numpy as np

from autopar.cost.points import Points
from autopar.cost.work import Table, Work, redone_selectively
from autopar.graph.records import Core
from autopar.hardware.figures import Hardware
from autopar.plan.workload import Workload

# A fused kernel's backward redoes the scores, so it has five products to forward's two.
FUSED_BACKWARD = 2.5
KEY_TILE = 128  # keys that a fused kernel takes at a time; the tile on the diagonal is half wasted
QUERY_BLOCK = 512  # as models/attention.py, where no fused kernel applies
# Counted in Transformers' plain PyTorch delta rule. Its backward fills a whole sequence's gradient for
# each chunk, so its traffic grows with their number. Floats are per element of a key or a value.
FALLBACK_KERNELS, FALLBACK_KERNELS_PER_CHUNK = 70, 14
FALLBACK_FORWARD_FLOATS, FALLBACK_BACKWARD_FLOATS, FALLBACK_BACKWARD_FLOATS_PER_CHUNK = 57, 100, 12


def keys_seen(core: Core, seq_len: int) -> float:
    """By the average query."""
    if not core.causal:
        return seq_len
    reach = min(core.window or core.chunk or seq_len, seq_len)
    return reach / 2 if core.chunk else reach - reach * reach / (2 * seq_len)


def flops_per_token(kind: str, core: Core, seq_len: int) -> float:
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


class _Cores(Table):
    def __init__(self, workload: Workload, *kinds: str) -> None:
        super().__init__(workload, lambda member: [op for op in member.kind.ops if op.kind in kinds])
        self.heads = self.row(lambda _, op: op.core.heads)
        self.key_width = self.row(lambda _, op: op.core.key_width)
        self.value_width = self.row(lambda _, op: op.core.value_width)
        self.flops = self.row(lambda member, op: flops_per_token(op.kind, op.core, member.seq_len))

    def efficiency(self, hardware: Hardware) -> float:
        is_tuned = self.workload.engine.has_tuned_attention
        return hardware.efficiency.tuned_attention if is_tuned else hardware.efficiency.attention


class Attentions(_Cores):
    def __init__(self, workload: Workload) -> None:
        super().__init__(workload, "attention")
        self.keys = self.row(lambda member, op: keys_seen(op.core, member.seq_len))
        self.reach = self.row(lambda m, op: min(op.core.window or op.core.chunk or m.seq_len, m.seq_len))
        self.drops = self.row(lambda _, op: op.core.dropout, bool)
        self.alters = self.row(lambda _, op: op.core.alters_scores, bool)
        is_special = self.alters | (self.reach < self.seq_len) | workload.job.data.packing
        if workload.hardware.is_cpu:
            is_special |= self.drops | (self.key_width != self.value_width)
        self.is_blockwise = is_special & (not workload.engine.has_kernel_for_every_mixer)

    def price(self, points: Points, hardware: Hardware) -> Work:
        tokens, width = self.ways(points)
        queries = points.micro_batch_size * self.seq_len / tokens * self.heads / width
        output_bytes = self.at("output_bytes", points, tokens) / width
        is_eager = self.workload.job.model.attn_implementation == "eager"
        forward_s, backward_s, kept, scratch = (self._eager if is_eager else self._fused)(queries, hardware)
        moved_s = self.at("bytes", points, tokens) / width / hardware.achieved_bytes_per_s
        forward_s = np.maximum(forward_s, moved_s) + hardware.efficiency.kernel_s
        keeps_output = redone_selectively(self.workload)
        blocks = np.where(self.is_blockwise, np.ceil(self.seq_len / tokens / QUERY_BLOCK), 0)
        kernels = 6 if is_eager else 1 + 10 * blocks
        work = Work(
            forward_s=forward_s,
            input_grad_s=np.maximum(backward_s, 2 * moved_s) + 3 * hardware.efficiency.kernel_s,
            forward_kernels=kernels,
            backward_kernels=2 * kernels + 1,
            selective_s=forward_s * np.where(is_eager | self.is_blockwise, 1, 1 - keeps_output),
            full_s=forward_s,
            kept_bytes=kept,
            selective_bytes=keeps_output * ~(is_eager | self.is_blockwise) * (output_bytes + 4 * queries),
            scratch_bytes=scratch / np.maximum(blocks * (not is_eager), 1) + 4 * output_bytes,
        )
        return self.summed(points, work)

    def _rate(self, hardware: Hardware) -> float:
        return hardware.fp32_flops_per_s if self.workload.graph.element_bytes == 4 else hardware.flops_per_s

    def _fused(self, queries: np.ndarray, hardware: Hardware) -> tuple[np.ndarray, ...]:
        size = self.workload.graph.element_bytes
        # A block of queries multiplies every key that any of them sees, and is redone in backward.
        keys = self.keys + np.where(self.is_blockwise, np.minimum(QUERY_BLOCK, self.seq_len - self.keys), 0)
        # The softmax costs the same for each score however narrow the heads are.
        widths = self.key_width + self.value_width + hardware.efficiency.softmax_width
        tile = KEY_TILE if hardware.processors else 0
        forward_s = 2 * queries * (keys + tile) * widths / (self._rate(hardware) * self.efficiency(hardware))
        holds_scores = self.is_blockwise & (self.alters | self.drops | (self.key_width != self.value_width))
        forward_s = (
            forward_s + holds_scores * queries * keys * (10 * size + 12) / hardware.achieved_bytes_per_s
        )
        scratch = holds_scores * queries * self.reach * (3 * size + 12)
        return forward_s, forward_s * (FUSED_BACKWARD + self.is_blockwise), np.zeros(1), scratch

    def _eager(self, queries: np.ndarray, hardware: Hardware) -> tuple[np.ndarray, ...]:
        engine, size = self.workload.engine, self.workload.graph.element_bytes
        scores = queries * self.seq_len
        rate = self._rate(hardware) * hardware.efficiency.matmul
        pass_s = scores * size / hardware.achieved_bytes_per_s
        products_s = sum(
            np.maximum(2 * scores * (width + hardware.efficiency.matmul_ramp * is_inner) / rate, pass_s)
            for width, is_inner in ((self.key_width, 1), (self.value_width, 0))
        )
        # Scaling, masking and the softmax each read and write the scores, unless they are one kernel.
        passes = (
            2 if "softmax" in engine.fused or self.workload.job.training.compile else 10
        ) + 2.5 * self.drops
        kept = scores * ((4 if size == 4 else engine.eager_bytes_per_score) + self.drops * (size + 1))
        return products_s + passes * pass_s, 2 * products_s + (passes + 1) * pass_s, kept, 2 * size * scores


class Scans(_Cores):
    def __init__(self, workload: Workload) -> None:
        super().__init__(workload, "delta_rule", "mamba2")
        self.chunk = self.row(lambda _, op: op.core.chunk or 1)
        self.is_mamba = self.row(lambda _, op: op.kind == "mamba2", bool)

    def price(self, points: Points, hardware: Hardware) -> Work:
        tokens, width = self.ways(points)
        chunks = np.ceil(self.seq_len / self.chunk)
        share = points.micro_batch_size * chunks * self.chunk / tokens / width
        states = self.key_width * self.value_width / self.chunk
        if self.workload.engine.has_kernel_for_every_mixer:
            rate, kernels, redone = hardware.flops_per_s * self.efficiency(hardware), np.full(1, 6), 0
            scratch = share * self.heads * 4 * states
        else:
            # The fallbacks work in fp32 on whole chunks, and autopar redoes them in backward.
            rate, redone = hardware.fp32_flops_per_s * hardware.efficiency.matmul, 1
            kernels = np.where(self.is_mamba, 60, FALLBACK_KERNELS + FALLBACK_KERNELS_PER_CHUNK * chunks)
            per_head = 8 * self.chunk + 4 * states + 6 * (self.key_width + self.value_width)
            scratch = share * self.heads * 4 * per_head
        moved = self.at("bytes", points, tokens) / width + 2 * scratch
        is_counted = ~self.is_mamba & bool(redone)
        operands = 4 * share * self.heads * (self.key_width + self.value_width)
        moved = np.where(is_counted, FALLBACK_FORWARD_FLOATS * operands, moved)
        backward_floats = FALLBACK_BACKWARD_FLOATS + FALLBACK_BACKWARD_FLOATS_PER_CHUNK * chunks
        moved_back = np.where(is_counted, backward_floats * operands, FUSED_BACKWARD * moved)
        work_s = share * self.flops / rate + kernels * hardware.efficiency.kernel_s
        forward_s = work_s + moved / hardware.achieved_bytes_per_s
        backward_s = FUSED_BACKWARD * work_s + moved_back / hardware.achieved_bytes_per_s
        work = Work(
            forward_s=forward_s,
            input_grad_s=backward_s + redone * forward_s,
            forward_kernels=kernels,
            backward_kernels=(2 + redone) * kernels,
            selective_s=forward_s * redone_selectively(self.workload),
            full_s=forward_s,
            scratch_bytes=scratch,
        )
        return self.summed(points, work)
