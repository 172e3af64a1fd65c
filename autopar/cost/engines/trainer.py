"""The engines that run the model code of Transformers under its Trainer: on DDP or FSDP, and on DeepSpeed.

Neither has a pipeline, so a rank holds every part, and either all layers are recomputed or none is.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from autopar.cost.engines.base import CostProfile
from autopar.cost.engines.records import Activations, Elements, StateBytes, States, Transients
from autopar.cost.parts import Parts
from autopar.hardware.collectives import Array
from autopar.hardware.figures import Hardware
from autopar.plan.residency import (
    FP32,
    format_bytes,
    has_one_micro_batch,
    is_adapter_input,
    keeps_weights_gathered,
)
from autopar.plan.sharding import state_groups
from autopar.plan.workload import Workload

# Beside what a layer saves, its backward holds its output, that output's gradient and the residual's.
_STREAM_COPIES = 3
# Under autocast, q, k, v and the MLP's two inputs each save a 16-bit cast, where two tensors would do.
_CAST_INPUTS = 3


@dataclass(frozen=True, kw_only=True)
class TrainerProfile(CostProfile):
    # The loss upcasts the logits, and holds their log-softmax and two gradients in fp32.
    loss_kept_bytes: float = 4
    loss_scratch_bytes: float = 6
    loss_passes: float = 20
    # Liger's cross-entropy works in place, but on logits that are upcast and copied first.
    fused_loss_passes: float = 10
    fused_loss_scratch_bytes: float = 6
    sizes_loss_chunks: bool = True
    recompute_stops_early: bool = False
    boundaries_in_flight: int = 0
    pp_overlap: float = 0.0
    offload_overlap: float = 0.9
    allocator_slack: float = 0.02
    allocator_cache: float = 0.25

    def backward_bytes(self, parts: Parts, states: States, activations: Activations, size: int) -> Array:
        """Returns what backward needs at the loss, and then in the last layer, once the logits are freed."""
        scratch, of_head = activations.scratch, activations.by_policy[:, parts.head, :1]
        head_gradient = size * states.whole_gradients[:, parts.head, None]
        in_head = np.maximum(scratch.loss, scratch.largest + head_gradient)
        in_layer = scratch.largest + _STREAM_COPIES * activations.least + size * states.largest_gradient
        in_layer = (in_layer + head_gradient - of_head)[..., None] + activations.rebuilt
        return np.where(parts.is_head[:, None], in_head[..., None], in_layer)


@dataclass(frozen=True, kw_only=True)
class TransformersProfile(TrainerProfile):
    """FSDP casts the weights as it gathers them. Without it, autocast casts them at each use."""

    autocasts: bool = True
    offloads_only_checkpoints: bool = True
    gathers_each_micro_batch: bool = True

    def computes_with_copies(self, workload: Workload, plans: Any) -> Array:
        return (state_groups(plans, False)[0] > 1) | plans.offload

    def _gradient_copies(self, workload: Workload, plans: Any) -> Array:
        """DDP copies the gradients into buckets, which it never frees."""
        return 1 + (~self.computes_with_copies(workload, plans) & (plans.dp_size > 1))

    def state_bytes(self, workload: Workload, plans: Any, counts: Elements) -> StateBytes:
        size, gradient = workload.graph.element_bytes, format_bytes(plans.gradients)
        return StateBytes(
            parameters=np.where(plans.master_weights == "none", size, FP32) * counts.shard,
            gradients=self._gradient_copies(workload, plans) * gradient * counts.shard_trained,
            optimizer=counts.moment_bytes(plans.optimizer_states),
            reduced_per_element=np.where(self.computes_with_copies(workload, plans), size, gradient),
            gathered_per_fp8_element=size,
        )

    def absent_gradient_bytes(self, workload: Workload, plans: Any, states: States) -> Array:
        is_absent = has_one_micro_batch(plans, workload.global_batch_size)
        return is_absent * states.gradient_bytes / self._gradient_copies(workload, plans)

    def copy_times_s(
        self, workload: Workload, hardware: Hardware, plans: Any, states: States
    ) -> tuple[Array, Array, Array]:
        size, is_fsdp = workload.graph.element_bytes, self.computes_with_copies(workload, plans)
        later_share = 1 - plans.dp_size * plans.micro_batch_size / workload.global_batch_size
        summed = 3 * states.gradient_bytes / self._gradient_copies(workload, plans)
        # An fp32 weight is cast for forward and again for backward, and its gradient is cast back.
        casts = (plans.master_weights == "fp32") & (size < FP32)
        cast = (
            casts
            * 3
            * (size + FP32)
            * np.where(is_fsdp, states.shard_weight_bytes / size, states.whole_gradients)
        )
        return 0.0, 0.0, (later_share * summed + cast) / hardware.achieved_bytes_per_s

    def transients(
        self, workload: Workload, parts: Parts, plans: Any, states: States, activations: Activations
    ) -> Transients:
        size, is_fsdp = workload.graph.element_bytes, self.computes_with_copies(workload, plans)
        weights, is_recomputed = states.whole_weight_bytes, activations.rebuilt > 0
        lasting, recomputable = self._cast_bytes(workload, parts, plans, states, activations)
        # FSDP1 frees a frozen layer in a hook that keeps the layer's input, and that input's gradient,
        # until backward ends.
        hooked = _total(parts, activations.least * parts.is_layer) * (is_fsdp & _has_frozen_layers(workload))
        in_backward = self.backward_bytes(parts, states, activations, size)
        in_backward = in_backward + is_recomputed * (recomputable + hooked)[..., None]
        # The embedding and the head lie in the root, which stays gathered. A layer prefetches the next.
        gathered = _total(parts, weights * ~parts.is_layer) + 2 * weights * parts.is_layer
        # AdamW's foreach step takes the root of all second moments at once. An 8-bit step is one kernel.
        makes_copy = (workload.job.optimizer.name == "adamw") & (plans.optimizer_states != "int8")
        in_update = makes_copy * _total(parts, states.optimizer_bytes) / 2
        root_gradients = _total(parts, states.whole_gradients * ~parts.is_layer)
        reducing = size * np.where(is_fsdp, states.whole_gradients + root_gradients, states.largest_gradient)
        gathered = gathered * (is_fsdp & ~keeps_weights_gathered(plans))
        return Transients(
            gathered_bytes=gathered,
            backward_bytes=np.maximum(in_backward, 0),
            final_bytes=np.maximum(reducing, in_update - gathered.max(1, keepdims=True)),
            activation_bytes=lasting[..., None] + ~is_recomputed * recomputable[..., None],
        )

    def _cast_bytes(
        self, workload: Workload, parts: Parts, plans: Any, states: States, activations: Activations
    ) -> tuple[Array, Array]:
        """Returns what fp32 weights add to a part's activations: always, and unless it is recomputed."""
        graph, size = workload.graph, workload.graph.element_bytes
        is_mixed, stream = size < FP32, activations.least * parts.is_layer
        autocasts = is_mixed & ~self.computes_with_copies(workload, plans)
        is_trained_wide = autocasts & (plans.master_weights == "fp32")
        is_frozen_wide = autocasts & (workload.job.training.dtypes.frozen_weights == "fp32")
        # An fp32 embedding makes the whole residual stream fp32.
        trains_embedding = any(parameter.trainable for parameter in graph.embedding.parameters)
        is_stream_wide = is_trained_wide if trains_embedding else is_frozen_wide
        # Autocast keeps its cast of each trained weight until forward ends.
        trained = size * states.whole_gradients * ~parts.is_embedding
        frozen = np.maximum(states.whole_weight_bytes - trained, 0) * ~parts.is_embedding
        # peft casts a linear's input to its adapter's format, and autocast saves a copy that is cast back.
        adapted = (is_mixed & (plans.master_weights == "fp32")) * _adapted_widths(parts) / graph.hidden_size
        return (
            is_trained_wide * trained + is_stream_wide * stream,
            is_frozen_wide * frozen + (is_stream_wide * _CAST_INPUTS + adapted) * stream,
        )


def _total(parts: Parts, figure: Array) -> Array:
    """Sums a figure [candidates, parts] over the whole model, and returns a column."""
    return (figure @ parts.totals)[:, None]


def _has_frozen_layers(workload: Workload) -> bool:
    layers = (each for each in workload.graph.layer_types if each.section != "tower")
    return any(not parameter.trainable for layer in layers for parameter in layer.parameters)


def _adapted_widths(parts: Parts) -> np.ndarray:
    """For each part, the summed widths of the inputs of its LoRA adapters."""
    widths = np.zeros(parts.count)
    for group in parts.groups:
        widths[group.part] += sum(p.shape[1] for p in group.layer_type.parameters if is_adapter_input(p.name))
    return widths
