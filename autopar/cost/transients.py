"""What autopar's own engine holds for a moment beside its states and activations, as its dry run shows.

Each layer and the embedding is an FSDP2 group. The head stays with the root, so without a pipeline its
weights are gathered all through a micro-batch, and its gradient is reduced last.
"""

import numpy as np

from autopar.cost.parts import parts_of
from autopar.cost.points import Points
from autopar.cost.states import States
from autopar.plan.residency import FP32, keeps_weights_gathered
from autopar.plan.sharding import state_groups
from autopar.plan.workload import Workload


def own_transients(
    workload: Workload,
    points: Points,
    own: States,
    activations: np.ndarray,
    scratches: dict[str, np.ndarray],
    is_gathered: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `gathered_bytes`, `backward_bytes` and `final_bytes` of `UnitCosts`."""
    parts, size = parts_of(workload), workload.graph.element_bytes
    is_layer, is_head = np.arange(parts.count) < parts.layer_kinds, np.arange(parts.count) == parts.head
    is_whole, kept = points.pp_size == 1, activations[..., 0]
    reduces, regathers = is_gathered & is_whole, is_gathered & ~keeps_weights_gathered(points)
    is_tied = any(parameter.tied_to and parameter.trainable for parameter in workload.graph.head.parameters)

    def of_root(figure: np.ndarray) -> np.ndarray:
        return figure[:, parts.head, None] + (is_tied & is_whole) * figure[:, parts.embedding, None]

    def of_a_layer(figure: np.ndarray) -> np.ndarray:
        return (figure * is_layer).max(1, keepdims=True)

    # Without FSDP2, each gradient is added to the sum as soon as it is computed.
    gradients = np.where(is_gathered, own.whole_gradients, own.largest_gradient) * size
    head_gradient = of_root(gradients)
    # The next group's weights are fetched ahead, unless there is no other rank to fetch them from.
    fetched = (regathers & (state_groups(points, False)[0] > 1)) * own.whole_weight_bytes
    # A layer's backward starts with its widest tensors, and has most of its gradients by its attention.
    scratch = np.maximum(scratches["matmul"], scratches["elementwise"])
    in_layer = np.maximum(scratch, scratches["attention"] + gradients) + regathers * own.whole_weight_bytes
    in_layer = in_layer + reduces * head_gradient
    # A layer's reduction keeps its buffer during the next one's backward, but has freed its activations.
    buffer = reduces * FP32 * of_a_layer(own.whole_gradients)
    is_first_sum = workload.global_batch_size == points.dp_size * points.micro_batch_size
    added = buffer + reduces * is_first_sum * of_a_layer(own.gradient_bytes)
    after_another = np.maximum(added[..., None] - activations[:, is_layer].min(1, keepdims=True), 0)
    rebuilt = kept[..., None] - activations
    of_layers = (in_layer - is_whole * kept[:, parts.head, None])[..., None] + rebuilt + after_another
    # The head's product runs backward once the logits are freed.
    of_head = np.maximum(scratches["loss"], scratch + head_gradient - kept)[..., None]

    # Backward ends with the first layer's, then the reductions of the embedding and of the root.
    unreduced = own.gradient_bytes + own.gradient_bytes[:, parts.embedding, None]
    unreduced = is_first_sum * (unreduced + reduces * own.gradient_bytes[:, parts.head, None])
    # The first layer fetches the embedding, not a layer; the second has one gradient fewer beside it.
    first, second = (
        fetched[:, parts.embedding, None] - of_a_layer(fetched),
        activations[..., -1] - own.gradient_bytes,
    )
    first_layer = np.maximum(
        kept + in_layer + buffer - unreduced + np.minimum(np.maximum(first, second), 0), 0
    )
    reduction = gradients + reduces * (FP32 * own.whole_gradients + ~is_head * head_gradient)
    gathered = regathers * of_root(own.whole_weight_bytes) + of_a_layer(fetched)
    return (
        np.broadcast_to(gathered, kept.shape),
        np.where(is_head[:, None], of_head, of_layers),
        np.where(is_layer & is_whole, first_layer, reduction),
    )
