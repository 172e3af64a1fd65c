"""Parameters, gradients and optimizer states: their bytes on a rank, their traffic and their update."""

from dataclasses import fields, replace
from functools import reduce
from math import prod

import numpy as np

from autopar.cost.candidates import Candidates
from autopar.cost.compute.matmul import fp8_weight_names
from autopar.cost.engines.records import Elements, States
from autopar.cost.memory.offload import offloaded
from autopar.cost.part_costs import Costs
from autopar.cost.parts import LayerGroup
from autopar.cost.terms import Pricer, term
from autopar.graph.records import Parameter
from autopar.hardware.collectives import Array, Group
from autopar.plan import sharding
from autopar.plan.optimizers import NEWTON_SCHULZ_STEPS, is_muon_matrix, state_count
from autopar.plan.residency import FP32, INT8_BLOCK, keeps_weights_gathered

# The options that say where the states lie. An engine's formulas may read any of them.
STATE_OPTIONS = (
    "tp_size",
    "cp_size",
    "pp_size",
    "dp_size",
    "ep_size",
    "zero_stage",
    "dp_shard_size",
    "etp_size",
    "offload",
)
FORMAT_OPTIONS = ("master_weights", "gradients", "optimizer_states", "fp8_weights", "fp8_recipe")


@term(*STATE_OPTIONS, *FORMAT_OPTIONS)
def states(pricer: Pricer, plans: Candidates) -> States:
    totals = {field.name: np.zeros((len(plans), pricer.parts.count)) for field in fields(States)}
    for group in (group for group in pricer.parts.groups if group.owns_parameters):
        for is_expert in (False, True):
            if chosen := [p for p in group.layer_type.parameters if (p.role == "expert") == is_expert]:
                for name, figure in vars(_on_one_mesh(pricer, plans, group, chosen)).items():
                    column = totals[name][:, group.part, None]
                    is_largest = name == "largest_gradient"
                    column[:] = np.maximum(column, figure) if is_largest else column + group.count * figure
    own = offloaded(pricer, plans, States(**totals))
    held = pricer.profile.held_gradient_bytes(pricer.workload, plans, own)
    return replace(own, gradient_bytes=held, shard_gradient_bytes=own.gradient_bytes)


@term(*STATE_OPTIONS, "gradients", needs=(states,))
def state_costs(pricer: Pricer, plans: Candidates, own: States) -> Costs:
    """What a rank holds all through the step, and its update."""
    hardware, share = pricer.hardware, pricer.hardware.footprint.states
    is_gathered = pricer.profile.computes_with_copies(pricer.workload, plans)
    # A pipeline sums whole gradients over its micro-batches, and reduces them once.
    summed = own.whole_gradients * (is_gathered & (plans.pp_size > 1))
    summed_bytes = pricer.profile.summed_element_bytes(plans) * summed
    return Costs(
        step_items_s={"optimizer": own.update_s},
        held_items_bytes={
            "parameters": share * own.parameter_bytes,
            "gradients": share * (own.gradient_bytes + own.replica_sum_bytes + summed_bytes),
            "optimizer_states": share * own.optimizer_bytes,
            "gathered_weights": own.whole_weight_bytes * (is_gathered & keeps_weights_gathered(plans)),
        },
        # The pipeline's ranks share the parts, and a node holds ranks of one stage or of a few.
        host_bytes=(own.host_bytes @ pricer.parts.totals)[:, None]
        / plans.pp_size
        * hardware.devices_per_node,
    )


def _on_one_mesh(pricer: Pricer, plans: Candidates, group: LayerGroup, parameters: list[Parameter]) -> States:
    hardware, profile, size = pricer.hardware, pricer.profile, pricer.workload.graph.element_bytes
    on_ep = sharding.is_on_ep(plans, parameters[0])
    shards, copies, stride = sharding.state_groups(plans, on_ep)
    local = [_Local(pricer, plans, group, parameter, shards) for parameter in parameters]
    trained = [each for each in local if each.parameter.trainable and group.seq_len]
    optimizer, section = pricer.workload.job.optimizer, group.layer_type.section
    fp8_names = fp8_weight_names(pricer.workload, profile, group)
    in_fp8 = [each for each in local if each.parameter.name in fp8_names and group.seq_len]
    unfrozen = [each for each in local if each.parameter.trainable]
    moments = [(each.shard, state_count(optimizer, each.parameter, section)) for each in trained]
    counts = Elements(
        whole=sum(each.whole for each in unfrozen),
        shard=sum(each.shard for each in unfrozen),
        whole_trained=sum(each.whole for each in trained),
        shard_trained=sum(each.shard for each in trained),
        moments=sum(shard * count for shard, count in moments),
        moment_blocks=sum(np.ceil(shard / INT8_BLOCK) * count for shard, count in moments),
        trained_tensors=len(trained),
        whole_fp8=sum(each.whole for each in in_fp8),
        shard_fp8=sum(each.shard for each in in_fp8),
    )
    stored = profile.state_bytes(pricer.workload, plans, counts)
    shard_group, copy_group = Group.of(hardware, shards, stride), Group.of(hardware, copies, stride * shards)
    frozen_bytes, frozen_whole_bytes = _frozen_bytes(pricer, plans, group, local)
    frozen_whole_bytes = frozen_whole_bytes * profile.gathers_frozen_weights(pricer.workload, plans, shards)
    used_bytes = (size * counts.whole + frozen_whole_bytes) * bool(group.seq_len)
    update_s = profile.update_s(pricer.workload, hardware, plans, counts)
    saved_by_fp8 = (size - stored.gathered_per_fp8_element) * counts.whole_fp8
    whole_weight_bytes = np.maximum(used_bytes - saved_by_fp8, 0)
    # Ranks that keep whole weights gather only those that the step has changed.
    gathered_bytes = np.where(profile.shards_weights(plans), used_bytes, size * counts.whole_trained)
    if optimizer.name == "muon":
        matrices = [each for each in trained if is_muon_matrix(each.parameter, section)]
        update_s = update_s + _muon_s(pricer, plans, group, matrices, shards, stride)
    return States(
        parameter_bytes=stored.parameters + frozen_bytes,
        frozen_bytes=frozen_bytes,
        gradient_bytes=stored.gradients,
        optimizer_bytes=stored.optimizer,
        update_gradient_bytes=stored.update_gradients,
        shard_weight_bytes=size * counts.shard_trained,
        whole_weight_bytes=whole_weight_bytes,
        whole_gradients=counts.whole_trained,
        ep_gradients=on_ep * counts.whole_trained,
        ep_weight_bytes=on_ep * whole_weight_bytes,
        distinct_gradients=sum(
            each.whole / (each.shape[0] if each.parameter.role == "expert" else 1) for each in trained
        ),
        largest_gradient=reduce(np.maximum, (each.whole for each in trained), 0.0),
        gather_s=shard_group.all_gather_s(np.maximum(gathered_bytes - saved_by_fp8, 0)),
        scatter_s=shard_group.all_gather_s(stored.reduced_per_element * counts.whole_trained),
        replicate_s=copy_group.all_reduce_s(stored.reduced_per_element * counts.shard_trained),
        update_s=update_s,
        replica_sum_bytes=(copies > 1) * profile.replica_sum_element_bytes(plans) * counts.shard_trained,
    )


class _Local:
    """One parameter on one rank: its elements after tp and ep, and those of its dp shard."""

    def __init__(
        self, pricer: Pricer, plans: Candidates, group: LayerGroup, parameter: Parameter, shards: Array
    ) -> None:
        topology, layer_type = pricer.workload.topology, group.layer_type
        block = next((block for block in layer_type.blocks if block.path == parameter.block), None)
        self.parameter = parameter
        self.shape = sharding.local_shape(plans, parameter, block, pricer.profile.splits_kv_heads)
        is_copied = layer_type.section == "head" and parameter.name in topology.tied_across_ends
        self.is_held = (parameter.name not in topology.borrowed[layer_type.name]) | (
            is_copied & (plans.pp_size > 1)
        )
        self.whole = self.is_held * prod(self.shape, start=1.0)
        self.shard = self.whole / shards
        if pricer.profile.pads_shards:
            padded = self.whole / self.shape[0] * -(-self.shape[0] // shards)
            self.shard = np.where(
                sharding.shards_second_dim(parameter, self.shape, shards), self.shard, padded
            )


def _frozen_bytes(
    pricer: Pricer, plans: Candidates, group: LayerGroup, local: list[_Local]
) -> tuple[Array, Array]:
    """Returns what a rank stores of the frozen weights among these, and their size once they are gathered."""
    workload, quantization = pricer.workload, pricer.profile.quantization
    quantized, size = quantization.names(workload, group.layer_type), workload.graph.element_bytes
    plain = FP32 if workload.job.training.dtypes.frozen_weights == "fp32" else size
    is_sharded = pricer.profile.shards_weights(plans)
    stored: Array = 0.0
    gathered: Array = 0.0
    for each in (each for each in local if not each.parameter.trainable):
        held = np.where(is_sharded, each.shard, each.whole)
        if each.parameter.name in quantized:
            stored = stored + quantization.sharded_bytes * held + quantization.replicated_bytes * each.whole
            gathered = gathered + quantization.sharded_bytes * each.whole
        else:
            stored, gathered = stored + plain * held, gathered + size * each.whole
    return stored, gathered


def _muon_s(
    pricer: Pricer, plans: Candidates, group: LayerGroup, matrices: list[_Local], shards: Array, stride: Array
) -> Array:
    """A split matrix travels to one of the ranks that share it, which orthogonalises it and sends it back."""
    hardware, size = pricer.hardware, pricer.workload.graph.element_bytes
    flops, largest_flops, sent = np.zeros((3, len(plans), 1))
    for matrix in matrices:
        short, long = sorted(matrix.parameter.shape[-2:])
        each = NEWTON_SCHULZ_STEPS * 2.0 * short**2 * (2 * long + short)
        flops = flops + each * matrix.whole / shards / (short * long)
        largest_flops = np.maximum(largest_flops, each * matrix.is_held)
        sent = sent + matrix.shard * ((shards > 1) | (prod(matrix.shape[-2:]) < short * long))
    rate = (hardware.fp32_flops_per_s if size == FP32 else hardware.flops_per_s) * hardware.efficiency.matmul
    # However many ranks share a stage, one of them takes its largest matrix.
    layers_on_a_rank = np.maximum(group.count * pricer.parts.totals[group.part] / plans.pp_size, 1)
    traffic_s = 2 * Group.of(hardware, shards * stride, 1).all_to_all_s(size * sent)
    return np.maximum(flops, largest_flops / layers_on_a_rank) / rate + traffic_s
