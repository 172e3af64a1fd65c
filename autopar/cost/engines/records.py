"""The inputs and the results of an engine's formulas. Arrays are [candidates, parts]."""

from dataclasses import dataclass

import numpy as np

from autopar.hardware.collectives import Array
from autopar.plan.residency import INT8_BLOCK, format_bytes


@dataclass(frozen=True)
class Elements:
    """How many elements of some parameters one rank deals with, after tp and ep have split them."""

    whole: Array  # Before dp shards them. This and `shard` leave out the frozen ones.
    shard: Array
    whole_trained: Array
    shard_trained: Array
    moments: Array  # The optimizer's own states, of the rank's shard.
    whole_fp8: Array  # Of the matrices that are multiplied in float8.
    shard_fp8: Array
    moment_blocks: Array  # What the moments come to in 8 bits, where each tensor fills whole blocks.
    trained_tensors: int

    def moment_bytes(self, optimizer_states: Array) -> Array:
        padded = np.where(optimizer_states == "int8", INT8_BLOCK * self.moment_blocks, self.moments)
        return format_bytes(optimizer_states) * padded


@dataclass(frozen=True)
class StateBytes:
    """What one rank stores of some parameters, and the sizes in which they travel."""

    parameters: Array
    gradients: Array
    optimizer: Array
    reduced_per_element: Array  # Of a gradient on its way between dp ranks.
    gathered_per_fp8_element: Array  # Of a matrix that is multiplied in float8, on its way.
    update_gradients: Array = 0.0  # The part of `gradients` that exists only during the update.


@dataclass(frozen=True)
class States:
    """One rank's parameters, gradients and optimizer states: their bytes, their traffic and their update."""

    parameter_bytes: Array
    frozen_bytes: Array  # The part of those that is never trained, wherever it lies.
    gradient_bytes: Array
    optimizer_bytes: Array
    update_gradient_bytes: Array  # The part of the gradients that exists only during the update.
    shard_weight_bytes: Array  # The trained weights that the rank updates, in the compute precision.
    whole_weight_bytes: Array  # Gathered, as they are computed with.
    whole_gradients: Array  # Elements, before they are reduced.
    ep_gradients: Array  # The part of those, and of the gathered weights, that lies on the ep mesh.
    ep_weight_bytes: Array
    distinct_gradients: Array  # Elements, with all of a layer's experts counted as one.
    largest_gradient: Array  # Elements.
    gather_s: Array
    scatter_s: Array  # The reduce-scatter within a shard group.
    replicate_s: Array  # The all-reduce across the copies.
    update_s: Array
    host_bytes: Array = 0.0  # Offloaded by the rank.
    replica_sum_bytes: Array = 0.0  # Sums for the all-reduce across copies, beside the stored gradients.
    shard_gradient_bytes: Array = 0.0  # The stored gradients, with any that take the room of freed tensors.


@dataclass(frozen=True)
class Scratch:
    """The bytes that one micro-batch's backward needs within a part, for a moment."""

    matmul: Array
    attention: Array
    elementwise: Array
    loss: Array
    freed_by_attention: Array  # Saved tensors that backward has freed by the time that it reaches attention.
    freed_by_first_matmul: Array  # Those that are freed when it reaches the MLP's or the experts' first.
    # Where engine torch combines the experts' outputs with fp32 weights: two fp32 products, and by policy the
    # cast of one.
    combine: Array = 0.0
    combine_cast: Array = 0.0

    @property
    def of_ops(self) -> Array:
        return self.matmul + self.attention + self.elementwise

    @property
    def largest(self) -> Array:
        """Enough where ops run one at a time, and each frees its space before the next starts."""
        return np.maximum(np.maximum(self.matmul, self.attention), self.elementwise)


@dataclass(frozen=True)
class Activations:
    """The bytes that one micro-batch leaves in a part."""

    by_policy: Array  # [candidates, parts, policies]
    least: Array  # Under full recomputation.
    scratch: Scratch
    brief: Array = 0.0  # By policy, what backward builds again but has freed by the time that it peaks.

    @property
    def rebuilt(self) -> Array:
        """What backward builds again, one layer at a time."""
        return self.by_policy[..., :1] - self.by_policy - self.brief


@dataclass(frozen=True)
class Transients:
    """See the fields of the same names in `Costs`."""

    gathered_bytes: Array
    backward_bytes: Array
    final_bytes: Array
    activation_bytes: Array = 0.0  # Beyond those that the trace saw.
