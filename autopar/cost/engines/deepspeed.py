"""DeepSpeed's ZeRO, which keeps weights in the compute precision and fp32 masters in its optimizer."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from autopar.cost.engines.records import Activations, Elements, StateBytes, States, Transients
from autopar.cost.engines.trainer import TrainerProfile
from autopar.cost.parts import Parts
from autopar.hardware.collectives import Array
from autopar.hardware.figures import Hardware
from autopar.plan.residency import FP32, format_bytes
from autopar.plan.workload import Workload

# The defaults of its zero_optimization section, in elements.
REDUCE_BUCKET_SIZE = 5e8
PREFETCH_BUCKET_SIZE = 5e7
MAX_REUSE_DISTANCE = 1e9
SUB_GROUP_SIZE = 1e9


@dataclass(frozen=True, kw_only=True)
class DeepSpeedProfile(TrainerProfile):
    shards_weights_below_stage_3: bool = False
    offloads_sharded_gradients: bool = True
    dp_overlap: float = 0.68

    def computes_with_copies(self, workload: Workload, plans: Any) -> Array:
        return plans.zero_stage == 3

    def state_bytes(self, workload: Workload, plans: Any, counts: Elements) -> StateBytes:
        size, stage = workload.graph.element_bytes, plans.zero_stage
        summed = np.where(stage >= 2, counts.shard_trained, counts.whole_trained)
        masters = FP32 * counts.shard_trained
        return StateBytes(
            parameters=size * np.where(stage == 3, counts.shard, counts.whole),
            gradients=format_bytes(plans.gradients) * summed,
            optimizer=counts.moment_bytes(plans.optimizer_states) + masters,
            # Stages 1 and 2 all-reduce each bucket, which sends twice as much as a reduce-scatter.
            reduced_per_element=size * np.where((stage == 1) | (stage == 2), 2, 1),
            gathered_per_fp8_element=size,
        )

    def copy_times_s(
        self, workload: Workload, hardware: Hardware, plans: Any, states: States
    ) -> tuple[Array, Array, Array]:
        """Each gradient is copied into a bucket, and what is reduced is added to the sum so far."""
        size, rate = workload.graph.element_bytes, hardware.achieved_bytes_per_s
        copy_out_s = (plans.zero_stage == 3) * 2 * states.whole_weight_bytes / rate
        return copy_out_s, 2 * size * states.whole_gradients / rate, 3 * states.gradient_bytes / rate

    def transients(
        self, workload: Workload, parts: Parts, plans: Any, states: States, activations: Activations
    ) -> Transients:
        size, is_stage_3 = workload.graph.element_bytes, plans.zero_stage == 3
        weights = states.whole_weight_bytes
        # Stage 3 keeps a weight that is used again soon, so the last of forward wait for backward.
        kept = np.minimum(size * MAX_REUSE_DISTANCE / 2, (weights @ parts.totals)[:, None])
        gathered = np.maximum(kept, weights * ~parts.is_layer) + size * PREFETCH_BUCKET_SIZE
        bucket = size * REDUCE_BUCKET_SIZE * (plans.zero_stage > 0)
        # The update copies the rank's gradients into fp32, at stage 3 one sub-group at a time.
        updated = (states.shard_weight_bytes @ parts.totals)[:, None] / size
        updated = np.where(is_stage_3, np.minimum(updated, SUB_GROUP_SIZE), updated)
        in_update = FP32 * updated * (states.optimizer_bytes.sum(1, keepdims=True) > 0)
        return Transients(
            gathered_bytes=is_stage_3 * gathered + bucket,
            backward_bytes=np.maximum(self.backward_bytes(parts, states, activations, size), 0),
            final_bytes=np.maximum(size * states.largest_gradient, in_update),
        )
