"""What autopar's own engine holds for a moment beside its states and activations, as its dry run shows.

Each layer and the embedding is an FSDP2 group. The head stays with the root, so without a pipeline its
weights are gathered all through a micro-batch, and its gradient is reduced last.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from autopar.cost.engines.records import Activations, States, Transients
from autopar.cost.parts import Parts
from autopar.hardware.collectives import Array
from autopar.plan.residency import FP32, format_bytes, has_one_micro_batch, keeps_weights_gathered
from autopar.plan.sharding import shards_second_dim, state_groups
from autopar.plan.workload import Workload

# The backward of Transformers' RMSNorm holds this many fp32 tensors of its input's shape at once.
UNFUSED_NORM_COPIES = 6


def torch_transients(
    workload: Workload, parts: Parts, plans: Any, states: States, activations: Activations, is_gathered: Array
) -> Transients:
    step = _Backward(workload, parts, plans, states, activations, is_gathered)
    in_layer = np.maximum(np.maximum(step.layer_at_start(), step.last_gather()), step.experts_arrive())
    return Transients(
        gathered_bytes=step.regathers * step.of_root(states.whole_weight_bytes)
        + step.of_a_layer(step.prefetched),
        backward_bytes=np.where(parts.is_head[:, None], step.head_at_start(), in_layer),
        final_bytes=np.maximum(
            np.where(parts.is_layer & step.is_whole, step.first_layer_at_end(), step.reduction()),
            parts.is_embedding * np.maximum(step.forward_at_start(), step.first_gather()),
        ),
    )


@dataclass(frozen=True)
class _Backward:
    """The moments of one backward pass at which memory may peak. All figures are bytes."""

    workload: Workload
    parts: Parts
    plans: Any
    states: States
    activations: Activations
    is_gathered: Array

    @cached_property
    def is_whole(self) -> Array:
        """Whether the rank holds the whole model, as it does without a pipeline."""
        return self.plans.pp_size == 1

    @cached_property
    def reduces(self) -> Array:
        """Whether each micro-batch's backward reduces its gradients as it goes."""
        return self.is_gathered & self.is_whole

    @cached_property
    def regathers(self) -> Array:
        return self.is_gathered & ~keeps_weights_gathered(self.plans)

    @cached_property
    def is_first_sum(self) -> Array:
        """With one micro-batch, the stored gradients are allocated only as they are reduced."""
        return has_one_micro_batch(self.plans, self.workload.global_batch_size)

    def of_root(self, figure: Array) -> Array:
        """A tied embedding lies in the root's group, with the head."""
        is_tied = self.workload.topology.ties_ends & self.is_whole
        return figure[:, self.parts.head, None] + is_tied * figure[:, self.parts.embedding, None]

    def of_a_layer(self, figure: Array) -> Array:
        return (figure * self.parts.is_layer).max(1, keepdims=True)

    def of_all(self, figure: Array) -> Array:
        return (figure @ self.parts.totals)[:, None]

    @cached_property
    def gradients(self) -> Array:
        """Each gradient is added to its sum at once without FSDP2, and in a pipeline that sums in bf16."""
        waits = self.is_gathered & (self.is_whole | (self.plans.gradients == "fp32"))
        elements = np.where(waits, self.states.whole_gradients, self.states.largest_gradient)
        return elements * self.workload.graph.element_bytes

    @cached_property
    def prefetched(self) -> Array:
        """The next group's weights are fetched ahead, unless there is no other rank to fetch them from."""
        return (self.regathers & (state_groups(self.plans, False)[0] > 1)) * self.states.whole_weight_bytes

    @cached_property
    def widest(self) -> Array:
        return np.maximum(self.activations.scratch.matmul, self.activations.scratch.elementwise)

    @cached_property
    def within_layer(self) -> Array:
        """A layer's backward starts with its widest tensors, and has most gradients by its attention."""
        scratch = self.activations.scratch
        at_attention = np.maximum(scratch.attention - scratch.freed_by_attention, 0) + self.gradients
        weights = self.regathers * self.states.whole_weight_bytes
        return np.maximum(self.widest, at_attention) + weights + self.reduces * self.of_root(self.gradients)

    @cached_property
    def reduce_buffer(self) -> Array:
        return (
            self.reduces * format_bytes(self.plans.gradients) * self.of_a_layer(self.states.whole_gradients)
        )

    def layer_at_start(self) -> Array:
        """A layer's reduction buffer lasts through the next layer's backward; its activations do not."""
        by_policy = self.activations.by_policy
        reduced = self.reduces * self.is_first_sum * self.of_a_layer(self.states.gradient_bytes)
        freed = by_policy[:, self.parts.is_layer].min(1, keepdims=True)
        after_another = np.maximum((self.reduce_buffer + reduced)[..., None] - freed, 0)
        without_head = self.within_layer - self.is_whole * by_policy[:, self.parts.head, :1]
        return without_head[..., None] + self.activations.rebuilt + after_another

    def experts_arrive(self) -> Array:
        """Under ep, a layer's experts leave their all-gather's buffer while the next layer's arrive.

        A weight that is sharded on its second dim passes through one more copy.
        """
        plans, size = self.plans, self.workload.graph.element_bytes
        shards, buffers = state_groups(plans, True)[0], np.zeros((len(plans), self.parts.count))
        for group in self.parts.groups:
            for weight in (each for each in group.layer_type.parameters if each.role == "expert"):
                shape = [weight.shape[0] // plans.ep_size, *weight.shape[1:]]
                copies = 1 + shards_second_dim(weight, shape, shards)
                buffers[:, group.part, None] += copies * size * weight.size / plans.ep_size
        beside = self.of_root(self.gradients) - self.activations.by_policy[:, self.parts.head, :1]
        applies = self.regathers & (plans.ep_size > 1) & (shards > 1) & (buffers > 0)
        return np.where(applies, self.states.whole_weight_bytes + buffers + beside, -np.inf)[..., None]

    def head_at_start(self) -> Array:
        """The head's matmul runs backward once the logits are freed, and its norm after that."""
        widest = np.maximum(self.widest, self.final_norm)
        later = widest + self.of_root(self.gradients) - self.activations.by_policy[..., 0]
        return np.maximum(self.activations.scratch.loss, later)[..., None]

    @cached_property
    def final_norm(self) -> Array:
        """It is never compiled, and sees the whole sequence under tp, which can outweigh a rank's logits."""
        graph, plans = self.workload.graph, self.plans
        is_unfused = any(op.fusion == "norm" and op.kernels[0] > 1 for op in graph.head.ops)
        tokens = plans.micro_batch_size * self.workload.seq_len / plans.cp_size
        return is_unfused * UNFUSED_NORM_COPIES * FP32 * tokens * graph.hidden_size

    def first_layer_at_end(self) -> Array:
        """Backward ends with the first layer's, before the embedding and the root are reduced."""
        sums, parts = self.states.replica_sum_bytes, self.parts
        stored = self.states.gradient_bytes + sums
        # Copies that sum their micro-batches in bf16 get their fp32 gradients only now.
        late = np.where(self.is_first_sum, stored, np.minimum(2 * sums, self.states.gradient_bytes))
        unreduced = late + late[:, parts.embedding, None] + self.reduces * late[:, parts.head, None]
        # The first layer prefetches the embedding, not a layer. The second has one gradient fewer beside it.
        first = self.prefetched[:, parts.embedding, None] - self.of_a_layer(self.prefetched)
        second = self.activations.least - stored
        held = self.activations.by_policy[..., 0] + self.within_layer + self.reduce_buffer
        return np.maximum(held - unreduced + np.minimum(np.maximum(first, second), 0), 0)

    def forward_at_start(self) -> Array:
        """The root's all-gather buffer lasts until the next group, the embedding, has left its own buffer.

        With frozen ends and few activations, this is the step's peak.
        """
        layer, embedding = self.of_a_layer(self.prefetched), self.prefetched[:, self.parts.embedding, None]
        following = layer if self.workload.topology.ties_ends else embedding
        stored = self.is_first_sum * self.states.gradient_bytes[:, self.parts.embedding, None]
        return np.maximum(self.of_root(self.prefetched) + 2 * following - layer - stored, 0)

    @cached_property
    def gathered_once(self) -> Array:
        """The weights that ZeRO-2 gathers in a step's first forward, each group through a buffer."""
        is_shared = state_groups(self.plans, False)[0] > 1
        return (self.reduces & ~self.regathers & is_shared) * self.states.whole_weight_bytes

    def first_gather(self) -> Array:
        """Under ZeRO-2, two groups' buffers exist before the other layers are gathered, or any gradient."""
        weights, is_tied = self.gathered_once, self.workload.topology.ties_ends
        layer = self.of_a_layer(weights)
        following = layer if is_tied else weights[:, self.parts.embedding, None]
        absent = self.of_all(weights * self.parts.is_layer + self.states.gradient_bytes) - is_tied * layer
        return self.of_root(weights) + following - absent

    def last_gather(self) -> Array:
        """Under ZeRO-2, the last two layers' buffers lie beside all weights and layers' activations."""
        absent = ~self.is_first_sum * self.of_all(self.states.gradient_bytes)
        head = self.activations.by_policy[:, self.parts.head, :1]
        return (2 * self.of_a_layer(self.gathered_once) - absent - head)[..., None]

    def reduction(self) -> Array:
        waiting = ~self.parts.is_head * self.of_root(self.gradients)
        buffer = format_bytes(self.plans.gradients) * self.states.whole_gradients
        return self.gradients + self.reduces * (buffer + waiting)
