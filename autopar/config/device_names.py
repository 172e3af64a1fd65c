"""The catalog's devices by name, as far as a job's defaults depend on them."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from autopar.config.files import read_packaged_yaml

_LONE_KERNELS = ("geforce", "workstation", "low_power", "turing")


@cache
def device_entries() -> dict[str, dict[str, Any]]:
    return read_packaged_yaml(Path(__file__).parents[1] / "hardware" / "devices.yaml")


def catalog_name(device: str) -> str | None:
    spelled = re.sub(r"[\s_]+", "-", device.strip().lower()).removeprefix("nvidia-").removeprefix("amd-")
    matches = (name for name, entry in device_entries().items() if spelled in (name, *entry["aliases"]))
    return next(matches, None)


def is_lone_card(device: str) -> bool:
    """Whether it is a PCIe card that has no usual machine, so that no default says much of its host."""
    entry = device_entries().get(catalog_name(device) or "", {})
    return entry.get("kernels", entry.get("architecture")) in _LONE_KERNELS
