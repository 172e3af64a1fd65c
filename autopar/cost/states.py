"""Parameters, gradients and optimizer states: their bytes on a rank, their traffic and their update."""

from dataclasses import dataclass
from math import prod

import numpy as np

from autopar.config.job import OptimizerSection
from autopar.cost.parts import Member, parts_of
from autopar.cost.points import Points
from autopar.graph.records import Parameter
from autopar.hardware.collectives import Array, Group
from autopar.hardware.figures import Hardware
from autopar.plan import sharding
from autopar.plan.residency import FP32
from autopar.plan.workload import Workload

NEWTON_SCHULZ_STEPS = 5
# Beyond reading and writing the weight and each state, a step reads the gradient for its norm,
# scales it, and reads it again.
GRADIENT_PASSES = 4


@dataclass
class States:
    """[points, parts], for one rank."""

    parameter_bytes: np.ndarray
    gradient_bytes: np.ndarray
    optimizer_bytes: np.ndarray
    whole_weight_bytes: np.ndarray  # gathered, as they are computed with
    whole_gradients: np.ndarray  # elements, before they are reduced
    largest_gradient: np.ndarray  # elements
    gather_s: np.ndarray
    scatter_s: np.ndarray  # within a shard group
    replicate_s: np.ndarray  # across the copies
    update_s: np.ndarray


def is_muon_matrix(parameter: Parameter, part: str) -> bool:
    is_matrix = len(parameter.shape) == (3 if parameter.role == "expert" else 2)
    return is_matrix and part not in ("embedding", "head") and parameter.role not in ("embedding", "router")


def state_count(optimizer: OptimizerSection, parameter: Parameter, part: str) -> int:
    if optimizer.name == "sgd":
        return int(bool(optimizer.momentum))
    return 1 if optimizer.name == "muon" and is_muon_matrix(parameter, part) else 2


def states(workload: Workload, hardware: Hardware, points: Points) -> States:
    parts = parts_of(workload)
    distinct, place = points.distinct(
        "dp_size", "dp_shard_size", "zero_stage", "tp_size", "cp_size", "ep_size", "pp_size"
    )
    totals = np.zeros((len(States.__annotations__), len(distinct), parts.count))
    for member in parts.members:
        for is_expert in (False, True) if member.owns_parameters else ():
            chosen = [p for p in member.kind.parameters if (p.role == "expert") == is_expert]
            if not chosen:
                continue
            group = _group_states(workload, hardware, distinct, member, chosen)
            for total, (name, figure) in zip(totals, vars(group).items(), strict=True):
                column = total[:, member.part, None]
                column[:] = (
                    np.maximum(column, figure)
                    if name == "largest_gradient"
                    else column + member.count * figure
                )
    return States(*totals[:, place])


def _group_states(
    workload: Workload, hardware: Hardware, points: Points, member: Member, parameters: list[Parameter]
) -> States:
    """Of parameters that lie on one mesh."""
    engine, optimizer, size = workload.engine, workload.job.optimizer, workload.graph.element_bytes
    shards, copies, stride = sharding.state_groups(points, sharding.is_on_ep(points, parameters[0]))
    whole, shard, whole_trained, shard_trained, state, largest = np.zeros((6, len(points), 1))
    muon_flops, muon_least_flops, muon_traded = np.zeros((3, len(points), 1))
    for parameter in parameters:
        block = next((block for block in member.kind.blocks if block.path == parameter.block), None)
        shape = sharding.local_shape(points, parameter, block)
        is_held = (parameter.tied_to is None) | ((points.pp_size > 1) & (member.kind.part == "head"))
        own = is_held * prod(shape, start=1.0)
        part = own / shards
        if engine.shards_master_weights:
            padded = own / shape[0] * -(-shape[0] // shards)
            part = np.where(sharding.shards_second_dim(parameter, shape, shards), part, padded)
        whole, shard = whole + own, shard + part
        if parameter.trainable and member.seq_len:
            whole_trained, shard_trained = whole_trained + own, shard_trained + part
            state = state + part * state_count(optimizer, parameter, member.kind.part)
            largest = np.maximum(largest, own)
            if optimizer.name == "muon" and is_muon_matrix(parameter, member.kind.part):
                # A split matrix travels to one of the ranks that share it, and its update travels back.
                short, long = sorted(parameter.shape[-2:])
                each = NEWTON_SCHULZ_STEPS * 2.0 * short**2 * (2 * long + short)
                muon_flops = muon_flops + each * own / shards / (short * long)
                muon_least_flops = np.maximum(muon_least_flops, each * is_held)
                muon_traded = muon_traded + part * ((shards > 1) | (prod(shape[-2:]) < short * long))
    shard_group, copy_group = Group.of(hardware, shards, stride), Group.of(hardware, copies, stride * shards)
    used = whole * bool(member.seq_len)
    has_master = size < FP32 and not engine.shards_master_weights
    if engine.shards_master_weights:
        parameter_bytes, gradient_bytes = FP32 * shard, FP32 * shard_trained
    else:
        parameter_bytes = size * np.where(points.zero_stage == 3, shard, whole)
        gradient_bytes = FP32 * np.where(points.zero_stage >= 2, shard_trained, whole_trained)
    update_bytes = FP32 * (shard_trained * (GRADIENT_PASSES + 2) + 2 * state)
    rate = (hardware.fp32_flops_per_s if size == FP32 else hardware.flops_per_s) * hardware.efficiency.matmul
    # However many ranks share a stage, one of them takes its largest matrix.
    on_a_rank = np.maximum(member.count * parts_of(workload).totals[member.part] / points.pp_size, 1)
    muon_s = np.maximum(muon_flops, muon_least_flops / on_a_rank) / rate
    if optimizer.name == "muon":
        muon_s = muon_s + 2 * Group.of(hardware, shards * stride, 1).all_to_all_s(size * muon_traded)
    return States(
        parameter_bytes=parameter_bytes,
        gradient_bytes=gradient_bytes,
        optimizer_bytes=FP32 * (state + has_master * shard_trained),
        whole_weight_bytes=size * used,
        whole_gradients=whole_trained,
        largest_gradient=largest,
        gather_s=shard_group.all_gather_s(
            size * _resent(points, used, whole_trained, engine.shards_master_weights)
        ),
        scatter_s=shard_group.all_gather_s(FP32 * whole_trained),
        replicate_s=copy_group.all_reduce_s(FP32 * shard_trained),
        update_s=update_bytes / hardware.achieved_bytes_per_s + muon_s,
    )


def _resent(points: Points, used: Array, trained: Array, is_fsdp: bool) -> Array:
    """Ranks that keep whole weights need only those that changed."""
    return np.where(is_fsdp | (points.zero_stage == 3), used, trained)
