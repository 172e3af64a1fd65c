"""FSDP2's CPU offload: the shards and their states live on the host, which also updates them."""

from dataclasses import replace

import numpy as np

from autopar.cost.parts import parts_of
from autopar.cost.states import States
from autopar.hardware.figures import Hardware
from autopar.plan.workload import Workload

# Of one rank's share of a host's memory channels: 16 of DDR4-3200 among 8 ranks, at half their peak.
HOST_BYTES_PER_S = 25e9


def offloaded(workload: Workload, hardware: Hardware, own: States) -> tuple[States, np.ndarray]:
    """The states that stay on the device, and the bytes that each node holds."""
    if not workload.offloads:
        return own, np.zeros(len(own.parameter_bytes))
    link = hardware.host_link_bytes_per_s * hardware.efficiency.intra_node
    moved = own.parameter_bytes + own.gradient_bytes + own.optimizer_bytes
    none = np.zeros_like(moved)
    staying = replace(
        own,
        parameter_bytes=none,
        gradient_bytes=none,
        optimizer_bytes=none,
        gather_s=own.gather_s + own.parameter_bytes / link,
        # Each micro-batch's gradient is added to the host's: two reads and a write.
        scatter_s=own.scatter_s + own.gradient_bytes * (1 / link + 3 / HOST_BYTES_PER_S),
        update_s=own.update_s * np.maximum(hardware.achieved_bytes_per_s / HOST_BYTES_PER_S, 1),
    )
    return staying, moved @ parts_of(workload).totals * hardware.devices_per_node
