"""The engines on FSDP2, which stores fp32 shards and casts the weights as it gathers them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from autopar.cost.engines.base import CostProfile
from autopar.cost.engines.quantization import OWN_NF4, Quantization
from autopar.cost.engines.records import Activations, Elements, StateBytes, States, Transients
from autopar.cost.engines.torch_transients import torch_transients
from autopar.cost.parts import Parts
from autopar.hardware.collectives import Array
from autopar.hardware.figures import Hardware
from autopar.options.execution import offloads_parameters
from autopar.plan.frozen import skips_fsdp
from autopar.plan.residency import FP32, format_bytes, has_one_micro_batch, pipeline_runs, uses_fsdp
from autopar.plan.sharding import state_groups
from autopar.plan.workload import Workload

# Engine torch updates moments of fewer than 32 bits through fp32, a chunk of each tensor at a time.
NARROW_UPDATE_CHUNK = 1 << 22  # Elements.
NARROW_UPDATE_KERNELS = 30  # For each chunk.
NARROW_UPDATE_TRAFFIC_BYTES = 90  # For each element.


@dataclass(frozen=True, kw_only=True)
class _Fsdp2Profile(CostProfile):
    pads_shards: bool = True
    prefetches_unsharded: bool = False  # With nothing to gather, it copies each weight in as it is needed.
    # PyTorch's pipelines reduce a stage's gradients after its last backward, with nothing beside them.
    overlaps_dp_in_pipeline: bool = False
    pp_overlap: float = 0.5
    allocator_slack: float = 0.06

    def state_bytes(self, workload: Workload, plans: Any, counts: Elements) -> StateBytes:
        size = workload.graph.element_bytes
        return StateBytes(
            parameters=np.where(plans.master_weights == "none", size, FP32) * counts.shard,
            gradients=self.stored_gradient_bytes(plans) * counts.shard_trained,
            optimizer=counts.moment_bytes(plans.optimizer_states),
            reduced_per_element=self.summed_element_bytes(plans),
            gathered_per_fp8_element=np.where(plans.fp8_weights, 1, size),
        )

    def computes_with_copies(self, workload: Workload, plans: Any) -> Array:
        return np.True_

    def absent_gradient_bytes(self, workload: Workload, plans: Any, states: States) -> Array:
        is_one_run = (plans.pp_size > 1) & (pipeline_runs(plans, workload.global_batch_size) == 1)
        reduces_once = self.computes_with_copies(workload, plans) & is_one_run
        return (has_one_micro_batch(plans, workload.global_batch_size) | reduces_once) * states.gradient_bytes

    def copy_times_s(
        self, workload: Workload, hardware: Hardware, plans: Any, states: States
    ) -> tuple[Array, Array, Array]:
        size, is_managed = workload.graph.element_bytes, self.computes_with_copies(workload, plans)
        later_share = 1 - plans.dp_size * plans.micro_batch_size / workload.global_batch_size
        is_summed_whole = (plans.pp_size > 1) | ~is_managed
        summed_size = self.summed_element_bytes(plans)
        summed = np.where(
            is_summed_whole, (size + 2 * summed_size) * states.whole_gradients, 3 * states.gradient_bytes
        )
        rate = hardware.achieved_bytes_per_s
        return (
            is_managed * 2 * states.whole_weight_bytes / rate,
            is_managed * (size + summed_size) * states.whole_gradients / rate,
            later_share * summed / rate,
        )


@dataclass(frozen=True, kw_only=True)
class TorchProfile(_Fsdp2Profile):
    """autopar's own runtime, which runs the model code of Transformers."""

    has_kernel_for_every_mixer: bool = False
    loss_passes: float = 7
    recomputes_loss_chunks: bool = True
    boundaries_in_flight: int = 2
    gathers_kv_by_halves: bool = True
    overlaps_expert_groups: bool = True
    # Megatron's two shares, as the same NCCL collectives run beside the same kinds of kernel.
    cp_overlap: float = 0.8
    ep_overlap: float = 0.56
    quantization: Quantization = OWN_NF4
    regathers_at_entries: bool = True
    tp_backward_overlap: float = 0.8  # Megatron's, which runs the same collectives beside the same matmuls.
    async_tp_overlap: float = 0.48  # torchtitan's, which runs the same fused ops.

    def computes_with_copies(self, workload: Workload, plans: Any) -> Array:
        return uses_fsdp(plans, workload.graph.element_bytes, plans.offload)

    def gathers_frozen_weights(self, workload: Workload, plans: Any, shards: Array) -> Array:
        is_cast = (
            workload.job.training.dtypes.frozen_weights == "fp32" and workload.graph.element_bytes < FP32
        )
        return ~skips_fsdp(plans, shards) | is_cast

    def stored_gradient_bytes(self, plans: Any) -> Array:
        """FSDP2 casts a reduced gradient to its weight's format."""
        return np.where(plans.master_weights == "fp32", FP32, format_bytes(plans.gradients))

    def summed_element_bytes(self, plans: Any) -> Array:
        return format_bytes(plans.gradients)

    def replica_sum_element_bytes(self, plans: Any) -> Array:
        """FSDP2 keeps each sum on the device until backward ends. A pipeline frees more by then.

        The sum is itself the stored gradient, unless that is cast to fp32 or moved to the host.
        """
        is_cast = (plans.gradients == "bf16") & (plans.master_weights == "fp32")
        is_copied = is_cast | offloads_parameters(plans.offload)
        return (is_copied & (plans.pp_size == 1)) * format_bytes(plans.gradients)

    def held_gradient_bytes(self, workload: Workload, plans: Any, states: States) -> Array:
        """A pipeline stores its gradients after the last backward, as it frees its whole sums and weights."""
        size, summed = workload.graph.element_bytes, self.summed_element_bytes(plans)
        is_late = self.computes_with_copies(workload, plans) & (plans.pp_size > 1)
        # Copies keep a narrower sum beside each stored gradient until all are reduced.
        has_sums = (summed < self.stored_gradient_bytes(plans)) & (state_groups(plans, False)[1] > 1)
        stored = states.gradient_bytes * (1 + has_sums * summed / FP32)
        beyond = np.clip(stored - (size + summed) * states.whole_gradients, 0, states.gradient_bytes)
        return np.where(is_late, beyond, states.gradient_bytes)

    def absent_gradient_bytes(self, workload: Workload, plans: Any, states: States) -> Array:
        """Copies sum their micro-batches in bf16, and only the last backward casts the sums to fp32."""
        sums, absent = states.replica_sum_bytes, super().absent_gradient_bytes(workload, plans, states)
        is_alone = has_one_micro_batch(plans, workload.global_batch_size)
        return absent + np.where(is_alone, sums, np.minimum(2 * sums, states.gradient_bytes))

    def update_s(self, workload: Workload, hardware: Hardware, plans: Any, counts: Elements) -> Array:
        kernels = NARROW_UPDATE_KERNELS * (
            counts.trained_tensors + counts.shard_trained / NARROW_UPDATE_CHUNK
        )
        narrow_s = np.maximum(
            NARROW_UPDATE_TRAFFIC_BYTES * counts.shard_trained / hardware.achieved_bytes_per_s,
            kernels * hardware.efficiency.launch_s,
        )
        return (
            super().update_s(workload, hardware, plans, counts)
            + (plans.optimizer_states != "fp32") * narrow_s
        )

    def transients(
        self, workload: Workload, parts: Parts, plans: Any, states: States, activations: Activations
    ) -> Transients:
        is_gathered = self.computes_with_copies(workload, plans)
        return torch_transients(workload, parts, plans, states, activations, is_gathered)


@dataclass(frozen=True, kw_only=True)
class TorchtitanProfile(_Fsdp2Profile):
    fused: tuple[str, ...] = ("norm", "activation", "routing")
    fuses_gate: bool = False
    gathers_fp8_inputs: bool = True
    recompute_stops_early: bool = False
    tunes_latent_attention: bool = True
    reorders_sequence_shards: bool = True
    balances_in_turn: bool = True
    keeps_expert_outputs: bool = True
    loss_kept_bytes: float = 4
    loss_scratch_bytes: float = 6
    split_loss_scratch_bytes: float = 4  # Its backward is several kernels, with one more fp32 temporary.
    loss_passes: float = 16
    keeps_pipeline_buffers: bool = True
    boundaries_in_flight: int = 1
    async_tp_overlap: float = 0.48
    offload_overlap: float = 0.9
    gathers_each_micro_batch: bool = True
