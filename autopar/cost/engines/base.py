"""What the cost model asks of an engine: some facts and constants, and its own formulas."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from autopar.cost.engines.quantization import BITSANDBYTES, Quantization
from autopar.cost.engines.records import Activations, Elements, StateBytes, States, Transients
from autopar.cost.parts import Parts
from autopar.hardware.collectives import Array
from autopar.hardware.figures import Hardware
from autopar.models.blocks import Block
from autopar.plan.residency import FP32, format_bytes, keeps_weights_gathered
from autopar.plan.workload import Workload

# Beyond reading and writing the weight and each state, a step reads the gradient for its norm,
# scales it, and reads it again.
GRADIENT_PASSES = 4


@dataclass(frozen=True, kw_only=True)
class CostProfile:
    """docs/cost-model.md gives the origin of each constant. In the formulas, `plans` are candidates."""

    # Kernels
    fused: tuple[str, ...] = ()  # The kinds of elementwise op that are one kernel even without compilation.
    fuses_gate: bool = True  # Otherwise a gated activation and its product are two kernels, unless compiled.
    compiles_moe: bool = True
    has_tuned_attention: bool = False  # Transformer Engine's, not PyTorch's.
    tunes_latent_attention: bool = False  # It gives cuDNN the heads whose keys and values differ in width.
    has_kernel_for_every_mixer: bool = True  # For windows, soft-capping, sinks and scans.
    eager_bytes_per_score: float = 6  # Kept by unfused attention, without dropout.
    launches_per_kernel: float = 1.0  # Its host time for each kernel, against plain PyTorch's.
    graphed_dispatch_share: float = 0.0  # Of a MoE block's host time, what CUDA graphs capture: the router.
    loops_over_experts: bool = False  # It launches a matmul for each local expert.
    fp8_experts: bool = False  # Under precision fp8, the experts multiply in float8 too.
    keeps_fp8_inputs: bool = False  # A float8 matmul saves its input in float8.
    gathers_fp8_inputs: bool = False  # Sequence parallelism casts a shard to float8, and then gathers it.
    recompute_stops_early: bool = True  # It stops at the last tensor that backward needs.
    regathers_inputs: bool = False  # Sequence parallelism saves a shard of a block's input, not all of it.
    # It does so only in a block with `entries`, and only such a block overlaps its tp traffic.
    regathers_at_entries: bool = False
    reorders_sequence_shards: bool = False  # Its tensors have the batch before the sequence.
    regathers_kv: bool = False  # gather_kv gathers keys and values again in backward, and saves none.
    gathers_kv_by_halves: bool = False  # gather_kv sends the late keys while the early queries attend.
    overlaps_expert_groups: bool = False  # ep_overlap alternates groups of experts, not micro-batches.
    splits_kv_heads: bool = False  # With more tp ranks than KV heads, it splits QKV and gathers the result.
    always_waits_for_counts: bool = False  # The host reads each expert's token count even without ep.
    balances_in_turn: bool = False  # Under forced balance, it gives each token neighbouring experts.
    keeps_expert_outputs: bool = False  # Its own dispatcher weights them in fp32, and saves them so.
    caches_fp8_weights: bool = False  # It casts a weight to float8 once a step, and keeps the copy.
    autocasts: bool = False  # An fp32 adapter's input is cast to fp32 by peft, and back by autocast.
    quantization: Quantization = BITSANDBYTES
    # The loss
    loss_kept_bytes: float = 0  # For each logit, besides itself, until backward.
    loss_scratch_bytes: float = 0  # For each logit, besides its gradient, during backward.
    split_loss_scratch_bytes: float = 0  # A loss that tp splits needs this much more.
    loss_passes: float  # How often the loss and its backward move the logits' bytes.
    fused_loss_passes: float = 7  # The same two figures for a loss that leaves the logits in 16 bits.
    fused_loss_scratch_bytes: float = 4
    recomputes_loss_chunks: bool = False  # Otherwise each chunk's backward follows its forward at once.
    sizes_loss_chunks: bool = False  # As Liger does, so that a chunk is about as large as the head's input.
    # Pipelines
    keeps_pipeline_buffers: bool = False  # One to receive each micro-batch, and one for its gradient.
    boundaries_in_flight: int  # How many of a stage's input and output it holds until backward.
    overlaps_dp_in_pipeline: bool = True
    overlaps_single_stage_sends: bool = True  # Otherwise only a schedule with virtual stages overlaps them.
    # The share of the work beside it that each kind of traffic can hide behind
    tp_backward_overlap: float = 0.0
    async_tp_overlap: float = 0.0
    cp_overlap: float = 0.0  # Of a ring, or of the late keys under gather_kv.
    ep_overlap: float = 0.0  # Under the option of that name.
    offload_overlap: float = 0.0  # Of activations on their way to the host and back.
    accumulation_overlap: float = 0.0  # Of a gradient's sum, behind the matmul that adds to it.
    pp_overlap: float
    dp_overlap: float = 0.89  # Every engine runs the same collectives beside the same matmuls.
    # States
    pads_shards: bool = False  # It shards each parameter along one dim, which it pads to the number of ranks.
    gathers_each_micro_batch: bool = False  # At zero stage 2, without a pipeline.
    shards_weights_below_stage_3: bool = True  # Otherwise each rank stores them whole there.
    offloads_sharded_gradients: bool = False  # From zero stage 2, they follow the optimizer to the host.
    offloads_only_checkpoints: bool = False  # It offloads activations only under full recomputation.
    prefetches_unsharded: bool = True  # It fetches offloaded weights ahead even if no other rank shares them.
    allocator_slack: float  # Reserved but unused, as a share of the tensors.
    allocator_cache: float = 0.0  # As much again in freed blocks, which it keeps while the device has room.

    def exposed_send_share(self, virtual_stages: Array) -> Array:
        """Of the transfers between stages, once the pipeline is full."""
        return 1 - self.pp_overlap * ((virtual_stages > 1) | self.overlaps_single_stage_sends)

    def regathers_input(self, block: Block | None) -> bool:
        return self.regathers_inputs or (self.regathers_at_entries and bool(block and block.entries))

    def stored_gradient_bytes(self, plans: Any) -> Array:
        """The size of a gradient as the optimizer reads it."""
        return format_bytes(plans.gradients)

    def state_bytes(self, workload: Workload, plans: Any, counts: Elements) -> StateBytes:
        raise NotImplementedError

    def shards_weights(self, plans: Any) -> Array:
        return (plans.zero_stage == 3) | self.shards_weights_below_stage_3

    def computes_with_copies(self, workload: Workload, plans: Any) -> Array:
        """Whether ranks compute with a gathered copy of the weights that they store."""
        raise NotImplementedError

    def gathers_frozen_weights(self, workload: Workload, plans: Any, shards: Array) -> Array:
        """Whether frozen weights, which `shards` ranks share, are copied along with the trained ones."""
        return np.True_

    def summed_element_bytes(self, plans: Any) -> Array:
        """The size of a gradient that is summed whole, or that waits in the buffer of a reduction."""
        return FP32

    def replica_sum_element_bytes(self, plans: Any) -> Array:
        """What a gradient that is all-reduced across copies takes beside its stored form."""
        return 0.0

    def held_gradient_bytes(self, workload: Workload, plans: Any, states: States) -> Array:
        """What the stored gradients add to a rank's other states."""
        return states.gradient_bytes

    def absent_gradient_bytes(self, workload: Workload, plans: Any, states: States) -> Array:
        """The stored gradients that come into being only after the activations have peaked."""
        return states.update_gradient_bytes

    def update_s(self, workload: Workload, hardware: Hardware, plans: Any, counts: Elements) -> Array:
        """The optimizer's step on the device."""
        weight = np.where(plans.master_weights == "none", workload.graph.element_bytes, FP32)
        moved = counts.shard_trained * (GRADIENT_PASSES * self.stored_gradient_bytes(plans) + 2 * weight)
        return (moved + 2 * counts.moment_bytes(plans.optimizer_states)) / hardware.achieved_bytes_per_s

    def copy_times_s(
        self, workload: Workload, hardware: Hardware, plans: Any, states: States
    ) -> tuple[Array, Array, Array]:
        """Copies on the device: out of a gather's buffer, into a reduction's, and onto earlier gradients."""
        return 0.0, 0.0, 0.0

    def accumulated_bytes(self, plans: Any, states: States) -> Array:
        """What the matmuls of one micro-batch read and write of the gradients' running sums."""
        return 0.0

    def transients(
        self, workload: Workload, parts: Parts, plans: Any, states: States, activations: Activations
    ) -> Transients:
        """What a rank holds for a moment, beside its states and activations."""
        size, is_gathered = workload.graph.element_bytes, self.computes_with_copies(workload, plans)
        # A gradient is computed whole, and is then copied into the buffer that is reduced.
        in_transit = states.whole_gradients * (size + FP32 * (plans.pp_size == 1)) * is_gathered
        in_transit = np.maximum(in_transit, states.largest_gradient * size)
        scratch = np.maximum(activations.scratch.largest + in_transit, activations.scratch.loss)
        return Transients(
            # The next part's weights are fetched while this one's are in use.
            gathered_bytes=2 * states.whole_weight_bytes * (is_gathered & ~keeps_weights_gathered(plans)),
            backward_bytes=scratch[..., None] + activations.rebuilt,
            final_bytes=in_transit,
        )
