"""Offload: the optimizer's states live on the host, which updates them. FSDP2 moves its shards there too."""

from dataclasses import replace

import numpy as np

from autopar.cost.candidates import Candidates
from autopar.cost.engines.records import States
from autopar.cost.terms import Pricer
from autopar.options.execution import offloads_only_optimizer, offloads_parameters

# Of one rank's share of a host's memory channels: 16 of DDR4-3200 among 8 ranks, at half their peak.
HOST_BYTES_PER_S = 25e9


def offloaded(pricer: Pricer, plans: Candidates, own: States) -> States:
    """The states of the candidates that offload move to the host, and each use of them crosses its link."""
    moves_all, moves_optimizer = offloads_parameters(plans.offload), offloads_only_optimizer(plans.offload)
    moves = moves_all | moves_optimizer
    if not moves.any():
        return own
    hardware, follows = pricer.hardware, pricer.profile.offloads_sharded_gradients
    link = hardware.achieved_host_bytes_per_s
    moves_gradients = moves_all | (moves & follows & (plans.zero_stage >= 2))
    slowdown = np.maximum(hardware.achieved_bytes_per_s / HOST_BYTES_PER_S, 1)
    # An optimizer alone takes its shard of the gradients in fp32, and sends 16-bit weights back.
    gradient_shard_bytes = 2 * own.shard_weight_bytes
    exchange_s = (gradient_shard_bytes + own.shard_weight_bytes) / link
    beside_bytes = moves_all * own.parameter_bytes + moves_gradients * own.gradient_bytes
    beside_bytes = beside_bytes + (moves_optimizer | follows) * gradient_shard_bytes
    # Each micro-batch's gradient is added to the host's. FSDP adds there, with two reads and a write.
    # DeepSpeed fetches the sum so far, and adds on the device.
    adding_s_per_byte = 1 / link if follows else 3 / HOST_BYTES_PER_S
    return replace(
        own,
        parameter_bytes=~moves_all * own.parameter_bytes,
        gradient_bytes=~moves_gradients * own.gradient_bytes,
        optimizer_bytes=~moves * own.optimizer_bytes,
        host_bytes=moves * (beside_bytes + own.optimizer_bytes),
        gather_s=own.gather_s + moves_all * own.parameter_bytes / link,
        scatter_s=own.scatter_s + moves_gradients * own.gradient_bytes * (1 / link + adding_s_per_byte),
        update_s=own.update_s * np.where(moves, slowdown, 1) + moves_optimizer * exchange_s,
    )
