"""The cards and the host memory of the machine that autopar runs on."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch

from autopar.hardware.catalog import physical_memory_gib
from autopar.hardware.figures import GIB

# In a container, the kernel reports the whole host's memory, and this file holds what we may use of it.
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class Cards:
    title: str  # As the driver names them.
    count: int
    memory_gib: float


def visible_cards() -> Cards | None:
    """A job has one kind of device, so of mixed cards this gives the kind with the most memory in all."""
    if not torch.cuda.is_available():
        return None
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    kinds = Counter((card.name, round(card.total_memory / GIB, 1)) for card in found)
    cards = (Cards(title, count, gib) for (title, gib), count in kinds.items())
    return max(cards, key=lambda kind: kind.count * kind.memory_gib)


def host_memory_gib() -> int:
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return min(physical_memory_gib(), max(1, int(limit) // GIB)) if limit.isdigit() else physical_memory_gib()
