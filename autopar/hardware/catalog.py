"""Turns a job's cluster into figures. The job's own, a profile's and a calibration's refine the catalog's."""

import os
from functools import cache
from pathlib import Path
from typing import Any

from autopar.config.device_names import catalog_name, device_entries, is_lone_card
from autopar.config.files import read_packaged_yaml
from autopar.config.job import ClusterSection
from autopar.errors import InputError, suggest
from autopar.hardware.calibration import Calibration, as_fitted_on, calibrated, stated_calibration
from autopar.hardware.figures import GIB, Efficiency, Hardware
from autopar.hardware.profile import with_profile

__all__ = ["catalog_name", "hardware_of", "kernels_of", "physical_memory_gib"]

_NEEDED_OF_OWN_DEVICE = ("tflops", "memory_gib", "memory_gb_per_s", "intra_node_gb_per_s")
# What a device outside the catalog borrows, unless the job states it.
_OWN_DEVICE_TEMPLATE = "a100-sxm-80gb"
# A DGX A100's, which later hosts exceed: 1 TiB for 8 devices, each on PCIe 4.0 x16.
_HOST_GIB_PER_DEVICE, _HOST_LINK_GB_PER_S = 128, 32
_DESKTOP_HOST_GIB = 64  # A machine that trains on PCIe cards is taken to have at least this much.


@cache
def _efficiencies() -> dict[str, dict[str, Any]]:
    return read_packaged_yaml(Path(__file__).with_name("efficiency.yaml"))


def kernels_of(device: str) -> str:
    """Return the name of the device's entry in efficiency.yaml."""
    entry = device_entries()[catalog_name(device) or _OWN_DEVICE_TEMPLATE]
    return str(entry.get("kernels", entry["architecture"]))


def hardware_of(cluster: ClusterSection, calibration: Calibration | None = None) -> Hardware:
    """Return the cluster's figures. `calibration`, if given, replaces the one that the cluster names."""
    hardware = _uncalibrated(cluster)
    if calibration is None and cluster.calibration:
        calibration = stated_calibration(cluster.calibration)
    if calibration:
        hardware = as_fitted_on(hardware, kernels_of(cluster.device), calibration)
    if cluster.profile:
        hardware = with_profile(hardware, cluster.profile)
    if calibration is None:
        return hardware
    if calibration.device != hardware.device:
        raise InputError(
            f"the calibration is of {calibration.device}, but cluster.device is {hardware.device}; "
            "calibrate on this device, or leave the calibration out"
        )
    return calibrated(hardware, calibration)


def _uncalibrated(cluster: ClusterSection) -> Hardware:
    name = catalog_name(cluster.device)
    stated = cluster.model_dump(exclude_none=True)
    if cluster.node_network_gb_per_s:
        stated["inter_node_gb_per_s"] = cluster.node_network_gb_per_s / cluster.devices_per_node
    figures = (device_entries()[name] if name else _own_device(cluster, stated)) | stated
    host_gib = figures.get("host_gib_per_device", _HOST_GIB_PER_DEVICE) * cluster.devices_per_node
    host_gib = cluster.host_memory_gib or max(host_gib, figures.get("least_host_gib", 0))
    is_host_unknown = cluster.host_memory_gib is None and is_lone_card(cluster.device)
    return Hardware(
        device=name or cluster.device,
        architecture=figures["architecture"],
        nodes=cluster.nodes,
        devices_per_node=cluster.devices_per_node,
        flops_per_s=figures["tflops"] * 1e12,
        fp8_flops_per_s=figures["fp8_tflops"] * 1e12 if "fp8_tflops" in figures else None,
        fp32_flops_per_s=figures["fp32_tflops"] * 1e12,
        memory_bytes=(figures["memory_gib"] or physical_memory_gib() / cluster.devices_per_node) * GIB,
        reserved_bytes=figures["reserved_gib"] * GIB,
        memory_margin=cluster.memory_margin,
        memory_bytes_per_s=figures["memory_gb_per_s"] * 1e9,
        intra_node_bytes_per_s=figures["intra_node_gb_per_s"] * 1e9,
        inter_node_bytes_per_s=figures["inter_node_gb_per_s"] * 1e9,
        host_memory_bytes=host_gib * GIB,
        sure_host_bytes=(min(host_gib, _DESKTOP_HOST_GIB) if is_host_unknown else host_gib) * GIB,
        host_link_bytes_per_s=figures.get("host_link_gb_per_s", _HOST_LINK_GB_PER_S) * 1e9,
        processors=figures["processors"],
        nvlink_domain=cluster.nvlink_domain,
        mesh_links=figures.get("mesh_links"),
        oversubscription=cluster.oversubscription.ratio if cluster.oversubscription else 1.0,
        nodes_per_switch=cluster.oversubscription.nodes_per_switch if cluster.oversubscription else 1,
        efficiency=Efficiency(**_efficiencies()[kernels_of(cluster.device)] | figures.get("efficiency", {})),
    )


def _own_device(cluster: ClusterSection, stated: dict[str, Any]) -> dict[str, Any]:
    needed = _NEEDED_OF_OWN_DEVICE + (("inter_node_gb_per_s",) if cluster.nodes > 1 else ())
    if missing := [key for key in needed if key not in stated]:
        raise InputError(
            f"cluster.device {cluster.device!r} is not in the catalog; "
            f"{suggest(cluster.device.lower(), device_entries())}\n"
            f"  For a device of your own, also state {', '.join(f'cluster.{key}' for key in missing)}."
        )
    template = device_entries()[_OWN_DEVICE_TEMPLATE]
    return template | {
        "fp32_tflops": stated["tflops"] * template["fp32_tflops"] / template["tflops"],
        # Hopper is the oldest architecture with float8, so it promises the least of a device that has it.
        "architecture": "hopper" if "fp8_tflops" in stated else template["architecture"],
    }


def physical_memory_gib() -> int:
    # Whole GiB, so that a study's identity survives the small changes that a reboot makes.
    return max(1, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // GIB)
