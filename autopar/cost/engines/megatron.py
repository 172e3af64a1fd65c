"""Megatron-LM, which stores weights in the compute precision and leaves fp32 masters to its optimizer."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from autopar.cost.engines.base import CostProfile
from autopar.cost.engines.records import Activations, Elements, StateBytes, States, Transients
from autopar.cost.parts import Parts
from autopar.hardware.collectives import Array
from autopar.hardware.figures import Hardware
from autopar.options.execution import offloads_only_optimizer
from autopar.plan.residency import FP32, format_bytes
from autopar.plan.workload import Workload

_FUSED = ("norm", "activation", "rotary", "dropout", "residual", "bias", "softmax", "routing", "loss")


@dataclass(frozen=True, kw_only=True)
class MegatronProfile(CostProfile):
    fused: tuple[str, ...] = _FUSED
    has_tuned_attention: bool = True
    eager_bytes_per_score: float = 2
    launches_per_kernel: float = 2.0
    graphed_dispatch_share: float = 0.39
    loops_over_experts: bool = True
    fp8_experts: bool = True
    keeps_fp8_inputs: bool = True
    gathers_fp8_inputs: bool = True
    recompute_stops_early: bool = False
    regathers_inputs: bool = True
    regathers_kv: bool = True
    splits_kv_heads: bool = True
    always_waits_for_counts: bool = True
    caches_fp8_weights: bool = True
    loss_kept_bytes: float = 2  # It keeps an fp32 softmax in place of the logits.
    loss_passes: float = 12
    fused_loss_passes: float = 5
    fused_loss_scratch_bytes: float = 0  # The gradient overwrites the logits.
    overlaps_single_stage_sends: bool = False
    boundaries_in_flight: int = 0
    tp_backward_overlap: float = 0.8
    async_tp_overlap: float = 0.73
    cp_overlap: float = 0.8
    ep_overlap: float = 0.56
    offload_overlap: float = 0.9
    accumulation_overlap: float = 0.73
    pp_overlap: float = 0.70
    shards_weights_below_stage_3: bool = False
    allocator_slack: float = 0.04

    def state_bytes(self, workload: Workload, plans: Any, counts: Elements) -> StateBytes:
        size, gradient = workload.graph.element_bytes, format_bytes(plans.gradients)
        weights, in_fp8 = (
            np.where(plans.zero_stage == 3, *pair)
            for pair in ((counts.shard, counts.whole), (counts.shard_fp8, counts.whole_fp8))
        )
        # A float8 copy is kept with its transpose. Only Blackwell, with one scale for a tensor, needs none.
        has_one_scale = ~np.isin(plans.fp8_recipe, ("blockwise", "mxfp8"))
        copy = np.where(has_one_scale & (workload.hardware.architecture == "blackwell"), 1, 2)
        # The precision-aware optimizer reads 16-bit gradients, and stores only the half of a master that
        # a bf16 weight lacks. The other one first copies its shard of the gradients into fp32.
        is_precision_aware = plans.optimizer_states == "bf16"
        halved = is_precision_aware * (counts.shard_trained - plans.fp8_weights * counts.shard_fp8)
        masters = (size < FP32) * np.maximum(FP32 * counts.shard_trained - size * np.maximum(halved, 0), 0)
        upcasts = (gradient < FP32) & ~is_precision_aware & ~offloads_only_optimizer(plans.offload)
        update_gradients = upcasts * FP32 * counts.shard_trained
        stored = np.where(plans.zero_stage >= 2, counts.shard_trained, counts.whole_trained)
        return StateBytes(
            parameters=size * weights + (copy - size * plans.fp8_weights) * in_fp8,
            gradients=gradient * stored + update_gradients,
            optimizer=counts.moment_bytes(plans.optimizer_states) + masters,
            reduced_per_element=gradient,
            # MXFP8 weights are gathered in bf16 and cast afterwards.
            gathered_per_fp8_element=np.where(plans.fp8_weights & (plans.fp8_recipe != "mxfp8"), 1, size),
            update_gradients=update_gradients,
        )

    def computes_with_copies(self, workload: Workload, plans: Any) -> Array:
        return plans.zero_stage == 3

    def copy_times_s(
        self, workload: Workload, hardware: Hardware, plans: Any, states: States
    ) -> tuple[Array, Array, Array]:
        """Sharded weights keep no float8 copies, so a cast or a transpose follows each gather."""
        recasts = (plans.zero_stage == 3) & (workload.job.training.precision == "fp8")
        return recasts * 2 * states.whole_weight_bytes / hardware.achieved_bytes_per_s, 0.0, 0.0

    def accumulated_bytes(self, plans: Any, states: States) -> Array:
        return 2 * format_bytes(plans.gradients) * states.whole_gradients

    def transients(
        self, workload: Workload, parts: Parts, plans: Any, states: States, activations: Activations
    ) -> Transients:
        # Transformer Engine adds a layer's gradients in place. To autograd it hands a stand-in for each, and
        # keeps one of those for every shape of weight.
        in_place = replace(states, largest_gradient=states.largest_gradient * ~parts.is_layer)
        found = super().transients(workload, parts, plans, in_place, activations)
        stand_ins = states.distinct_gradients * parts.is_layer * workload.graph.element_bytes
        return replace(found, gathered_bytes=found.gathered_bytes + stand_ins)
