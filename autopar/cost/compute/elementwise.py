"""The ops that memory bandwidth limits, and the tensors that the trace saw kept for backward."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from operator import sub
from typing import Any

import numpy as np

from autopar.cost.candidates import Candidates
from autopar.cost.compute.attention_kernels import Kernel, kernel_for
from autopar.cost.compute.matmul import is_fp8
from autopar.cost.compute.tables import Table, Work, block_of
from autopar.cost.engines import CostProfile
from autopar.cost.parts import LayerGroup
from autopar.graph.records import LOGITS, SPLIT, ZERO, Op, Saved
from autopar.hardware.collectives import Array
from autopar.hardware.figures import Hardware
from autopar.options.checkpointed_modules import expert_activation
from autopar.options.policy import Policy, Site
from autopar.plan.residency import FP32
from autopar.plan.sharding import is_latent_attention
from autopar.plan.workload import Workload

# A fused backward reads the output's gradient and the inputs, and writes the inputs' gradients.
FUSED_BACKWARD_BYTES = 1.5
_OPERANDS = "operands"  # Names the queries, keys and values that latent attention saves.
_INPUT = "(input)"  # Ends the name of the part of an op's saved tensors that is its input.


class Elementwise(Table):
    def __init__(self, workload: Workload, profile: CostProfile) -> None:
        super().__init__(
            workload, profile, lambda group: [op for op in group.layer_type.ops if not (op.matmul or op.core)]
        )
        self.has_own_scratch = self.row(lambda _, op: op.sharding != LOGITS)  # the loss's is larger
        is_apart = self.row(_is_gate, bool) & (not profile.fuses_gate)
        self.has_no_kernel = self.row(_activates_biased_experts, bool) | is_apart

    def price(self, plans: Candidates, hardware: Hardware) -> Work:
        efficiency = hardware.efficiency
        tokens, width = self.ways(plans)
        fused_bytes, is_fused = self.at("fused_bytes", plans, tokens), self.is_fused(plans)
        is_fused = is_fused & (plans.compile | ~self.has_no_kernel)
        rate = hardware.flops_per_s * efficiency.matmul

        def direction(prefix: str, bytes_if_fused: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            moved, kernels = self.at(f"{prefix}bytes", plans, tokens), self.at(f"{prefix}kernels", plans, 1)
            moved = np.where(is_fused, np.minimum(moved, bytes_if_fused), moved)
            kernels = np.where(is_fused, np.minimum(kernels, 1), kernels)
            busy_s = np.maximum(
                moved / hardware.achieved_bytes_per_s, self.at(f"{prefix}flops", plans, tokens) / rate
            )
            return busy_s / width + kernels * efficiency.kernel_s, kernels

        forward_s, forward_kernels = direction("", fused_bytes)
        backward_s, backward_kernels = direction("backward_", FUSED_BACKWARD_BYTES * fused_bytes)
        return Work(
            forward_s=forward_s,
            input_grad_s=backward_s,
            forward_kernels=forward_kernels,
            backward_kernels=backward_kernels,
            rerun_s=forward_s,
            scratch_bytes=fused_bytes / width * self.has_own_scratch,
        )


class SavedTensors(Table):
    def __init__(self, workload: Workload, profile: CostProfile) -> None:
        dropped, size = LOGITS if workload.graph.loss_chunks else None, workload.graph.element_bytes
        super().__init__(
            workload,
            profile,
            lambda group: [
                part
                for item in _saved_of(group, size)
                if item.sharding != dropped
                for part in _input_apart(item)
            ],
        )
        self.shares = [self.row(partial(self._share, is_compiled=each)) for each in (False, True)]
        self.follows_mixing = self.row(_follows_mixing)
        self.is_inner = self.follows_mixing * self.row(lambda _, item: item.sharding == SPLIT)
        self.is_within_activation = np.array(
            [expert_activation(self.site(index)) for index in range(len(self.entries))], bool
        )
        self.is_within_norm = self.row(
            lambda group, item: group.is_layer and _is_outer_norm(item) and not item.name.endswith(_INPUT)
        )
        # The top-k of the experts' outputs that fp32 weights combine, and 0 for any other tensor.
        self.upcast_top_k = self.row(partial(_upcast_top_k, size))

    def site(self, index: int, **known: Any) -> Site:
        _, saved = self.entries[index]
        is_operand = saved.name == f"{saved.block}.{_OPERANDS}"
        return super().site(
            index,
            holds_scores=saved.bytes[3] > 0,
            is_attention_operand=is_operand,
            is_op_input=saved.name.endswith(_INPUT),
        )

    def _share(self, group: LayerGroup, saved: Saved, is_compiled: bool) -> float:
        """What an engine's own model code keeps of a tensor that the code of Transformers keeps."""
        if not self.workload.engine.is_external and _is_needless_copy(self.workload, group, saved):
            return 0.0
        if not self.workload.engine.has_own_models:
            return 1.0
        if saved.routed and saved.fusion == "routing":  # It weights each expert's input, not its output.
            return 0.0
        if self.profile.keeps_fp8_inputs and any(
            op.name == saved.name and is_fp8(self.workload, self.profile, op)
            for op in _matmuls_beside(group, saved)
        ):
            return 0.5
        # Without a fused gate, the activation's own result is kept beside its two inputs.
        return 1.5 if _is_gate(group, saved) and not self.profile.fuses_gate and not is_compiled else 1.0

    def bytes_at(self, plans: Candidates) -> np.ndarray:
        tokens, width = self.ways(plans)
        kept = np.where(
            self.is_fused(plans), self.at("fused_bytes", plans, tokens), self.at("bytes", plans, tokens)
        )
        return kept / width * np.where(plans.compile, self.shares[True], self.shares[False])

    def summed(self, plans: Candidates, policies: Sequence[Policy], work: Work) -> Work:
        total = super().summed(plans, policies, work)
        norms, activation = np.array([(each.wraps_norms, each.wraps_activation) for each in policies]).T
        if not (norms.any() or activation.any()):
            return total
        of_norms, of_activation, of_outputs = (
            ((work.saved_bytes * rows * self._has_backward) @ self._counts)[..., None]
            for rows in (self.is_within_norm, self.is_within_activation, self.is_routed & self._is_routing)
        )
        late = np.minimum(of_activation, of_outputs)
        return replace(total, brief_bytes=of_norms * norms, late_bytes=late * activation)

    def combine_bytes(
        self, plans: Candidates, policies: Sequence[Policy], kept_bytes: np.ndarray
    ) -> tuple[Array, Array]:
        """By part, what backward needs where fp32 weights combine the experts' outputs.

        It makes two fp32 products of the outputs' shape, which are the first result. The second, by policy,
        is the cast of one, unless that takes the room of recomputed outputs. A compiled kernel holds neither.
        """
        if self.workload.engine.is_external or not self.upcast_top_k.any():
            return 0.0, 0.0
        upcast = FP32 / self.workload.graph.element_bytes
        outputs = kept_bytes * (self.upcast_top_k > 0) * ~self.is_fused(plans)
        # The block's gradient arrives beside the residual's, and is upcast too.
        arriving = (2 + upcast) / np.maximum(self.upcast_top_k, 1)
        are_saved = [not (policy.wraps_layer or "moe" in policy.wraps_blocks) for policy in policies]
        return self.largest(outputs * (2 * upcast + arriving)), self.largest(outputs)[..., None] * are_saved

    def freed_by_attention(self, kept_bytes: np.ndarray) -> np.ndarray:
        """By part, those that backward has freed by the time that it reaches attention or a scan."""
        return (kept_bytes * self.follows_mixing) @ self._counts

    def freed_by_first_matmul(self, kept_bytes: np.ndarray) -> np.ndarray:
        """By part, those of them that lie between the matmuls of the MLP or the experts."""
        return (kept_bytes * self.is_inner) @ self._counts


def _matmuls_beside(group: LayerGroup, item: Op | Saved) -> list[Op]:
    ops = group.layer_type.ops
    return [op for op in ops if op.matmul and (op.block, op.routed) == (item.block, item.routed)]


def _is_gate(group: LayerGroup, item: Op | Saved) -> bool:
    """A gated activation is one whose block's matmuls make twice as many columns as its last one takes."""
    shapes = [op.matmul for op in _matmuls_beside(group, item) if op.matmul and not _is_adapter(op)]
    is_gated = sum(-2 * shape.inner if shape.splits_inner else shape.outer for shape in shapes) == 0
    return item.fusion == "activation" and is_gated


def _is_adapter(op: Op) -> bool:
    return op.matmul is not None and ".lora_" in op.matmul.weight


def _activates_biased_experts(group: LayerGroup, op: Op) -> bool:
    """An engine's fused kernel serves a plain gate. With a bias for each expert, its ops run one by one."""
    experts = (parameter for parameter in group.layer_type.parameters if parameter.role == "expert")
    has_biases = any(parameter.name.endswith("bias") for parameter in experts)
    return has_biases and op.routed and op.fusion == "activation"


def _saved_of(group: LayerGroup, element_bytes: int) -> Iterator[Saved]:
    """The trace lumps latent attention's operands with its output. Only the operands can be rebuilt."""
    layer_type = group.layer_type
    latent = {block.path for block in layer_type.blocks if is_latent_attention(layer_type, block)}
    cores = {op.block: op.core for op in layer_type.ops if op.core and op.block in latent}
    for saved in layer_type.saved:
        core = cores.get(saved.block or "")
        if core is None or (saved.name, saved.sharding, saved.fusion) != (saved.block, SPLIT, ""):
            yield saved
            continue
        output = (0.0, 0.0, float(core.heads * core.value_width * element_bytes), 0.0)
        operands: Any = tuple(map(sub, saved.bytes, output)), tuple(map(sub, saved.fused_bytes, output))
        yield replace(saved, name=f"{saved.block}.{_OPERANDS}", bytes=operands[0], fused_bytes=operands[1])
        yield replace(saved, bytes=output, fused_bytes=output)


def _is_needless_copy(workload: Workload, group: LayerGroup, saved: Saved) -> bool:
    """SDPA's output may be copied into token order for the next matmul. Engine torch's own ops need none."""
    for op, following in pairwise(group.layer_type.ops):
        if op.core and (op.kind, following.kind, following.name) == ("attention", "matmul", saved.name):
            is_own = kernel_for(workload, op.core, group.seq_len) in (Kernel.SEGMENTS, Kernel.BLOCKS)
            # A gate on the output saves its operands, and its result is no copy.
            beside = (each for each in group.layer_type.saved if each.name == op.name)
            is_gated = any(each.fusion and each.sharding == SPLIT for each in beside)
            return is_own and not is_gated and workload.job.model.attn_implementation != "eager"
    return False


def _upcast_top_k(element_bytes: int, group: LayerGroup, saved: Saved) -> int:
    """The op that combines the experts' outputs saves them, and each token's weights in their own format."""
    block = block_of(group, saved)
    if not (block and saved.routed and saved.fusion == "routing"):
        return 0
    weights = (each for each in group.layer_type.saved if each.name == saved.name and not each.routed)
    return block.top_k * (sum(each.bytes[2] for each in weights) > block.top_k * element_bytes)


def _is_outer_norm(saved: Saved) -> bool:
    return saved.fusion == "norm" and not saved.block


def _input_apart(saved: Saved) -> tuple[Saved, ...]:
    """A checkpointed norm or activation keeps its input, which is just what it keeps as a fused kernel."""
    if not (_is_outer_norm(saved) or (saved.fusion == "activation" and saved.routed)):
        return (saved,)
    rest: Any = tuple(map(sub, saved.bytes, saved.fused_bytes))
    return (
        replace(saved, name=saved.name + _INPUT, bytes=saved.fused_bytes),
        replace(saved, bytes=rest, fused_bytes=ZERO),
    )


def _follows_mixing(group: LayerGroup, saved: Saved) -> bool:
    ops = group.layer_type.ops
    mixing = [index for index, op in enumerate(ops) if op.core]
    if not (mixing and group.is_layer and group.count == 1):
        return False
    later = {op.block for op in ops[mixing[-1] :]} - {op.block for op in ops[: mixing[-1] + 1]}
    return saved.block in later
