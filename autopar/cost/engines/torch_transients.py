"""What autopar's own engine holds for a moment beside its states and activations, as its dry run shows.

Each layer and the embedding is an FSDP2 group. The head stays with the root, so without a pipeline its
weights are gathered all through a micro-batch, and its gradient is reduced after the layers'.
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
# Of the whole sequence: a block's input, its output, the copy that is scattered, and the embedding's output.
EXIT_COPIES = 4


def torch_transients(
    workload: Workload, parts: Parts, plans: Any, states: States, activations: Activations, is_gathered: Array
) -> Transients:
    step = _Backward(workload, parts, plans, states, activations, is_gathered)
    in_layer = np.maximum(np.maximum(step.layer_at_start(), step.last_gather()), step.experts_arrive())
    in_layer = np.maximum(in_layer, step.block_exit())
    of_ends = np.where(step.reduces, step.ends_at_end(), step.stage_at_end())
    return Transients(
        gathered_bytes=step.regathers * step.of_root(states.whole_weight_bytes)
        + step.of_a_layer(step.prefetched),
        backward_bytes=np.where(parts.is_head[:, None], step.head_at_start(), in_layer),
        final_bytes=np.maximum(
            np.where(parts.is_layer & step.is_whole, step.first_layer_at_end(), of_ends),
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
        return figure[:, self.parts.head, None] + is_tied * self.of_embedding(figure)

    def of_embedding(self, figure: Array) -> Array:
        return figure[:, self.parts.embedding, None]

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
        dense, experts = (state_groups(self.plans, on_ep)[0] > 1 for on_ep in (False, True))
        on_ep = self.states.ep_weight_bytes
        return self.regathers * (dense * (self.states.whole_weight_bytes - on_ep) + experts * on_ep)

    @cached_property
    def widest(self) -> Array:
        return np.maximum(self.activations.scratch.matmul, self.activations.scratch.elementwise)

    @cached_property
    def root_gradients(self) -> Array:
        """The root's gradient waits all through the layers' backward."""
        return self.reduces * self.of_root(self.gradients)

    @cached_property
    def dense_gradients(self) -> Array:
        """The elements of a part's own group. Under ep, a layer's experts form another."""
        return self.states.whole_gradients - self.states.ep_gradients

    @cached_property
    def unreduced_size(self) -> Array:
        """Of a gradient's element before it is reduced. A pipeline reduces its sums."""
        return np.where(self.is_whole, self.workload.graph.element_bytes, format_bytes(self.plans.gradients))

    def reducing(self, elements: Array, on_ep: bool = False, last: Array = 0.0) -> Array:
        """What a group's gradients take while FSDP2 reduces them. Its last parameter has `last` elements.

        They are copied into one buffer, and all but the last are freed. The result lies beside that buffer,
        and is cast to the weights' format. With one shard, it passes through one more temporary instead.
        """
        plans, size = self.plans, format_bytes(self.plans.gradients)
        shards = state_groups(plans, on_ep)[0]
        cast = ((size < FP32) & (plans.master_weights == "fp32")) * FP32 / shards
        source = self.unreduced_size
        result = (size / shards + np.maximum((shards == 1) * size, cast)) * elements
        return size * elements + np.maximum(source * elements, result + (shards > 1) * source * last)

    @cached_property
    def experts(self) -> tuple[Array, Array]:
        """The elements of a rank's experts that are sharded on their second dim, and of the last of them."""
        plans, shards = self.plans, state_groups(self.plans, True)[0]
        every, last = np.zeros((2, len(plans), self.parts.count))
        for group in self.parts.groups:
            for weight in (each for each in group.layer_type.parameters if each.role == "expert"):
                shape = [weight.shape[0] // plans.ep_size, *weight.shape[1:]]
                elements = shards_second_dim(weight, shape, shards) * weight.size / plans.ep_size
                every[:, group.part, None] += elements
                last[:, group.part, None] = weight.trainable * elements
        return every, last

    @cached_property
    def reducing_experts(self) -> Array:
        """A gradient that is sharded on its second dim is reordered, and the last one's original stays."""
        reordered = (state_groups(self.plans, True)[0] > 1) * self.unreduced_size * self.experts[1]
        return self.reducing(self.states.ep_gradients, on_ep=True) + reordered

    def before_reduction(self, combine: Array, brief: Array) -> Array:
        """The fullest moment of a layer's backward until its first reduction, by policy as the arguments are.

        It starts with the widest tensors. At a gated activation, the last of three matmuls has made its
        gradient and freed its input, a third of the widest. All gradients exist by the first matmul.
        """
        scratch, stream = self.activations.scratch, self.activations.least
        # Under ep, attention comes after the experts' reduction.
        at_attention = (self.states.ep_gradients == 0) * scratch.attention - scratch.freed_by_attention
        at_last = np.maximum(at_attention, scratch.matmul + stream - scratch.freed_by_first_matmul)
        at_last = np.minimum(at_last[..., None] + brief, np.maximum(at_attention, 0)[..., None])
        # The residual and its gradient wait meanwhile. An MLP's widest tensors already allow for them.
        at_activation = (2 * self.widest + self.gradients) / 3 + 2 * stream
        widest = np.maximum(self.widest + self.parts.has_experts * 2 * stream, at_activation)
        most = np.maximum(np.maximum(widest[..., None], combine), self.gradients[..., None] + at_last)
        return most + (self.regathers * self.states.whole_weight_bytes + self.root_gradients)[..., None]

    @cached_property
    def from_reduction(self) -> Array:
        """The fullest moment from a layer's first reduction on, if all of its activations count as held."""
        states, scratch, stream = self.states, self.activations.scratch, self.activations.least
        freed = self.activations.by_policy[..., 0] - stream
        at_end = self.reduces * self.reducing(self.dense_gradients) - freed
        if not states.ep_gradients.any():
            return at_end + self.root_gradients
        # The experts' buffer lasts through attention's backward, and a first sum stays for good.
        stored = self.is_first_sum * FP32 / state_groups(self.plans, True)[0]
        buffer = self.reduces * (format_bytes(self.plans.gradients) + stored) * states.ep_gradients
        gradients = np.minimum(self.gradients, self.workload.graph.element_bytes * self.dense_gradients)
        at_experts = self.reduces * self.reducing_experts + 2 * stream
        weights = self.regathers * (states.whole_weight_bytes - states.ep_weight_bytes)
        within = np.maximum(at_experts, scratch.attention + gradients + buffer) + weights
        within = np.where(states.ep_gradients > 0, within - scratch.freed_by_attention, -np.inf)
        return np.maximum(within, at_end) + self.root_gradients

    @cached_property
    def reduce_buffer(self) -> Array:
        """That of a layer's own group, which lasts until the next reduction."""
        return self.reduces * format_bytes(self.plans.gradients) * self.dense_gradients

    def of_layer_above(self, figure: Array) -> Array:
        """By part, the largest among the layers whose backward can come just before one of it, or 0."""
        found = np.zeros(figure.shape)
        for part, above in self.parts.neighbours:
            found[:, part] = np.maximum(found[:, part], figure[:, above])
        return found

    def layer_at_start(self) -> Array:
        """By the next layer's backward, a layer's activations are gone and its gradient may be stored."""
        activations = self.activations
        by_policy, scratch = activations.by_policy, activations.scratch
        left = (self.reduces * self.is_first_sum * self.states.gradient_bytes)[..., None] - by_policy
        combine = np.atleast_3d(scratch.combine) + scratch.combine_cast
        before = self.before_reduction(combine, activations.brief)
        before = before + self.of_layer_above(left + self.reduce_buffer[..., None])
        later = self.from_reduction[..., None] + activations.brief + self.of_layer_above(left)
        head = self.is_whole * by_policy[:, self.parts.head, :1]
        return np.maximum(before, later) + activations.rebuilt - head[..., None]

    def experts_arrive(self) -> Array:
        """Under ep, a layer's experts leave their all-gather's buffer while the next layer's arrive.

        A weight that is sharded on its second dim passes through one more copy.
        """
        states, shards = self.states, state_groups(self.plans, True)[0]
        buffers = states.ep_weight_bytes + self.workload.graph.element_bytes * self.experts[0]
        beside = self.of_root(self.gradients) - self.activations.by_policy[:, self.parts.head, :1]
        applies = self.regathers & (shards > 1) & (states.ep_weight_bytes > 0)
        return np.where(applies, states.whole_weight_bytes + buffers + beside, -np.inf)[..., None]

    def block_exit(self) -> Array:
        """A stage without the head may peak in forward, as a block under sequence parallelism ends."""
        plans = self.plans
        whole = plans.sequence_parallel * plans.tp_size * self.parts.is_layer * self.activations.least
        return np.where(self.is_whole, -np.inf, EXIT_COPIES * whole)[..., None]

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

    @cached_property
    def late(self) -> Array:
        """The stored gradients that only a part's last reduction makes."""
        stored, sums = self.states.gradient_bytes, self.states.replica_sum_bytes
        # Copies that sum their micro-batches in bf16 get their fp32 gradients only then.
        return np.where(self.is_first_sum, stored + sums, np.minimum(2 * sums, stored))

    def first_layer_at_end(self) -> Array:
        """Backward ends with the first layer's, before the embedding and the root are reduced."""
        # The first layer prefetches the embedding, not a layer. The second has one gradient fewer beside it.
        first = self.of_embedding(self.prefetched) - self.of_a_layer(self.prefetched)
        second = self.activations.least - self.states.gradient_bytes - self.states.replica_sum_bytes
        before = self.before_reduction(np.atleast_3d(self.activations.scratch.combine), 0.0)[..., 0]
        before = before + self.of_layer_above(self.reduce_buffer)
        held = self.activations.by_policy[..., 0] + np.maximum(before, self.from_reduction)
        of_ends = self.of_embedding(self.late) + self.reduces * self.late[:, self.parts.head, None]
        unreduced = self.late + of_ends
        is_first = np.arange(self.parts.count) == self.parts.of_layer[0]
        beside = np.maximum(np.where(is_first, first, np.minimum(first, 0)), np.minimum(second, 0))
        return np.maximum(held - unreduced + beside, 0)

    def forward_at_start(self) -> Array:
        """The root's all-gather buffer lasts until the next group, the embedding, has left its own buffer.

        With frozen ends and few activations, this is the step's peak.
        """
        layer, embedding = self.of_a_layer(self.prefetched), self.of_embedding(self.prefetched)
        following = layer if self.workload.topology.ties_ends else embedding
        stored = self.is_first_sum * self.of_embedding(self.states.gradient_bytes)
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
        following = layer if is_tied else self.of_embedding(weights)
        absent = self.of_all(weights * self.parts.is_layer + self.states.gradient_bytes) - is_tied * layer
        return self.of_root(weights) + following - absent

    def last_gather(self) -> Array:
        """Under ZeRO-2, the last two layers' buffers lie beside all weights and layers' activations."""
        absent = ~self.is_first_sum * self.of_all(self.states.gradient_bytes)
        head = self.activations.by_policy[:, self.parts.head, :1]
        return (2 * self.of_a_layer(self.gathered_once) - absent - head)[..., None]

    def ends_at_end(self) -> Array:
        """The embedding's backward comes last. The root is then reduced, and after it an untied embedding."""
        states, is_tied = self.states, self.workload.topology.ties_ends
        root, embedding = self.of_root(states.whole_gradients), self.of_embedding(states.whole_gradients)
        weights = self.regathers * states.whole_weight_bytes
        gradient, own_weights = self.of_embedding(self.gradients), (not is_tied) * self.of_embedding(weights)
        late = self.of_embedding(self.late) + self.late[:, self.parts.head, None]
        # A tied weight's two gradients are added up in a third tensor.
        in_backward = self.root_gradients + (1 + is_tied) * gradient + self.of_a_layer(self.reduce_buffer)
        freed = self.of_root(states.whole_weight_bytes)
        at_root = self.reducing(root, last=root) + (not is_tied) * gradient - freed
        at_embedding = self.reducing(embedding, last=embedding) - freed - self.of_embedding(self.late)
        most = np.maximum(np.maximum(in_backward, at_root) + own_weights - late, at_embedding)
        return most - self.of_a_layer(self.prefetched)  # No layer is fetched ahead any more.

    def stage_at_end(self) -> Array:
        """A pipeline reduces after its last backward. Each group frees its weights, and copies its sums."""
        states, dense = self.states, self.dense_gradients
        freed = self.workload.graph.element_bytes + format_bytes(self.plans.gradients)
        most = self.reducing(dense, last=~self.parts.is_layer * dense) - freed * dense
        if states.ep_gradients.any():
            most = np.maximum(most, self.reducing_experts - freed * states.ep_gradients)
        return np.maximum(self.gradients, self.is_gathered * most - states.gradient_bytes)
