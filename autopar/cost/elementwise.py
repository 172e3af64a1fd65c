"""The ops that memory bandwidth limits, and the tensors that the trace saw kept for backward."""

import numpy as np

from autopar.cost.parts import Member
from autopar.cost.points import Points
from autopar.cost.products import is_fp8
from autopar.cost.work import Table, Work, is_fused, redone_selectively
from autopar.graph.records import LOGITS, Saved
from autopar.hardware.figures import Hardware
from autopar.plan.workload import Workload

# A fused backward reads the output's gradient and the inputs, and writes the inputs' gradients.
FUSED_BACKWARD_BYTES = 1.5


class Elementwise(Table):
    def __init__(self, workload: Workload) -> None:
        super().__init__(
            workload, lambda member: [op for op in member.kind.ops if not (op.product or op.core)]
        )
        self.is_fused = self.row(lambda member, op: is_fused(workload, member, op), bool)
        self.has_own_scratch = self.row(lambda _, op: op.zone != LOGITS)  # the loss's is larger
        self.is_redone = np.maximum(
            self.row(lambda _, op: op.fusion == "softmax"), redone_selectively(workload)
        )

    def price(self, points: Points, hardware: Hardware) -> Work:
        efficiency = hardware.efficiency
        tokens, width = self.ways(points)
        fused_bytes = self.at("fused_bytes", points, tokens)
        rate = hardware.flops_per_s * efficiency.matmul

        def direction(prefix: str, bytes_if_fused: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            moved, kernels = self.at(f"{prefix}bytes", points, tokens), self.at(f"{prefix}kernels", points, 1)
            moved = np.where(self.is_fused, np.minimum(moved, bytes_if_fused), moved)
            kernels = np.where(self.is_fused, np.minimum(kernels, 1), kernels)
            busy_s = np.maximum(
                moved / hardware.achieved_bytes_per_s, self.at(f"{prefix}flops", points, tokens) / rate
            )
            return busy_s / width + kernels * efficiency.kernel_s, kernels

        forward_s, forward_kernels = direction("", fused_bytes)
        backward_s, backward_kernels = direction("backward_", FUSED_BACKWARD_BYTES * fused_bytes)
        work = Work(
            forward_s=forward_s,
            input_grad_s=backward_s,
            forward_kernels=forward_kernels,
            backward_kernels=backward_kernels,
            selective_s=forward_s * self.is_redone,
            full_s=forward_s,
            scratch_bytes=fused_bytes / width * self.has_own_scratch,
        )
        return self.summed(points, work)


class SavedTensors(Table):
    def __init__(self, workload: Workload) -> None:
        dropped = LOGITS if workload.graph.loss_chunks else None
        super().__init__(
            workload, lambda member: [item for item in member.kind.saved if item.zone != dropped]
        )
        self.is_fused = self.row(lambda member, saved: is_fused(workload, member, saved), bool)
        self.is_score = self.row(lambda _, saved: saved.bytes[3] > 0)
        self.share = self.row(self._share)
        self.follows_mixing = self.row(_follows_mixing)

    def _share(self, member: Member, saved: Saved) -> float:
        """What an engine's own model code keeps of a tensor that Transformers' keeps."""
        engine, training = self.workload.engine, self.workload.job.training
        if not engine.has_own_models:
            return 1.0
        if saved.routed and saved.fusion == "routing":
            return 0.0
        products = [
            op
            for op in member.kind.ops
            if op.product and op.block == saved.block and op.routed == saved.routed
        ]
        if engine.keeps_fp8_inputs and any(
            op.name == saved.name and is_fp8(self.workload, op) for op in products
        ):
            return 0.5
        # Without a fused gate, the activation's own result is kept beside its two inputs.
        shapes = [op.product for op in products if op.product]
        is_gated = sum(-2 * p.inner if p.splits_inner else p.outer for p in shapes) == 0
        is_gate_apart = is_gated and "bias" not in engine.fused and not training.compile
        return 1.5 if saved.fusion == "activation" and is_gate_apart else 1.0

    def price(self, points: Points) -> tuple[Work, np.ndarray]:
        """Also the bytes that backward has freed by the time it reaches attention or a scan."""
        tokens, width = self.ways(points)
        kept = (
            np.where(self.is_fused, self.at("fused_bytes", points, tokens), self.at("bytes", points, tokens))
            / width
        )
        kept = kept * self.share
        survives = (1 - redone_selectively(self.workload)) * (1 - self.is_score)
        work = self.summed(points, Work(kept_bytes=kept, selective_bytes=kept * survives))
        return work, (kept * self.follows_mixing) @ self._weights


def _follows_mixing(member: Member, saved: Saved) -> bool:
    ops = member.kind.ops
    mixing = [index for index, op in enumerate(ops) if op.core]
    if not (mixing and member.kind.part not in ("embedding", "head") and member.count == 1):
        return False
    later = {op.block for op in ops[mixing[-1] :]} - {op.block for op in ops[: mixing[-1] + 1]}
    return saved.block in later
