"""A job's cluster as figures: the catalog's, with the user's own on top."""

import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from autopar.config.files import read_packaged_yaml
from autopar.config.job import ClusterSection
from autopar.errors import InputError, suggest

GIB = 2**30
_NEEDED_OF_OWN_DEVICE = ("tflops", "memory_gib", "memory_gb_per_s", "intra_node_gb_per_s")
# What a device outside the catalog borrows, unless the job states it.
_OWN_DEVICE_TEMPLATE = "a100-sxm-80gb"
# A DGX A100's, which later hosts exceed: 1 TiB for 8 devices, each on PCIe 4.0 x16.
_HOST_GIB_PER_DEVICE, _HOST_LINK_GB_PER_S = 128, 32


@dataclass(frozen=True)
class Efficiency:
    """How near kernels come to the nominal figures. The first six are shares of a nominal rate."""

    matmul: float
    fp8_matmul: float
    attention: float
    memory: float
    intra_node: float
    inter_node: float
    matmul_ramp: float  # inner dimension at which filling and draining a tile takes half the time
    softmax_width: float  # head width whose products take as long as a score's softmax
    kernel_s: float  # the least that one kernel takes on the device
    launch_s: float  # host time to issue one kernel
    intra_node_latency_s: float  # one hop of a ring
    inter_node_latency_s: float
    collective_s: float  # starting one collective
    fabric_decay: float  # bandwidth between nodes falls as (nodes spanned / 2) ** -fabric_decay


@dataclass(frozen=True)
class Hardware:
    device: str
    nodes: int
    devices_per_node: int
    flops_per_s: float
    fp8_flops_per_s: float | None
    fp32_flops_per_s: float
    memory_bytes: float
    reserved_bytes: float
    memory_margin: float
    memory_bytes_per_s: float
    intra_node_bytes_per_s: float
    inter_node_bytes_per_s: float
    host_memory_bytes: float  # of a node
    host_link_bytes_per_s: float
    processors: int
    efficiency: Efficiency

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def devices(self) -> int:
        return self.nodes * self.devices_per_node

    @property
    def achieved_bytes_per_s(self) -> float:
        return self.memory_bytes_per_s * self.efficiency.memory

    @property
    def usable_bytes(self) -> float:
        """The most that the allocator may reserve in a plan that fits."""
        return self.memory_bytes * (1 - self.memory_margin) - self.reserved_bytes


@cache
def _table(name: str) -> dict[str, dict[str, Any]]:
    return read_packaged_yaml(Path(__file__).with_name(f"{name}.yaml"))


def catalog_name(device: str) -> str | None:
    spelled = re.sub(r"[\s_]+", "-", device.strip().lower()).removeprefix("nvidia-").removeprefix("amd-")
    matches = (name for name, entry in _table("devices").items() if spelled in (name, *entry["aliases"]))
    return next(matches, None)


def hardware_of(cluster: ClusterSection) -> Hardware:
    name = catalog_name(cluster.device)
    stated = cluster.model_dump(exclude_none=True)
    figures = (_table("devices")[name] if name else _own_device(cluster, stated)) | stated
    return Hardware(
        device=name or cluster.device,
        nodes=cluster.nodes,
        devices_per_node=cluster.devices_per_node,
        flops_per_s=figures["tflops"] * 1e12,
        fp8_flops_per_s=figures["fp8_tflops"] * 1e12 if "fp8_tflops" in figures else None,
        fp32_flops_per_s=figures["fp32_tflops"] * 1e12,
        memory_bytes=(figures["memory_gib"] or _host_memory_gib() / cluster.devices_per_node) * GIB,
        reserved_bytes=figures["reserved_gib"] * GIB,
        memory_margin=cluster.memory_margin,
        memory_bytes_per_s=figures["memory_gb_per_s"] * 1e9,
        intra_node_bytes_per_s=figures["intra_node_gb_per_s"] * 1e9,
        inter_node_bytes_per_s=figures["inter_node_gb_per_s"] * 1e9,
        host_memory_bytes=figures.get("host_memory_gib", _HOST_GIB_PER_DEVICE * cluster.devices_per_node)
        * GIB,
        host_link_bytes_per_s=figures.get("host_link_gb_per_s", _HOST_LINK_GB_PER_S) * 1e9,
        processors=figures["processors"],
        efficiency=Efficiency(**_table("efficiency")[figures["kernels"]]),
    )


def _own_device(cluster: ClusterSection, stated: dict[str, Any]) -> dict[str, Any]:
    needed = _NEEDED_OF_OWN_DEVICE + (("inter_node_gb_per_s",) if cluster.nodes > 1 else ())
    if missing := [key for key in needed if key not in stated]:
        raise InputError(
            f"cluster.device {cluster.device!r} is not in the catalog; "
            f"{suggest(cluster.device.lower(), _table('devices'))}\n"
            f"  For a device of your own, also state {', '.join(f'cluster.{key}' for key in missing)}."
        )
    template = _table("devices")[_OWN_DEVICE_TEMPLATE]
    return template | {"fp32_tflops": stated["tflops"] * template["fp32_tflops"] / template["tflops"]}


def _host_memory_gib() -> float:
    # Whole GiB, so that a study's identity survives the small changes that a reboot makes.
    return max(1, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // GIB)
