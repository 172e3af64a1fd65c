"""Sharing a node's cores among its ranks."""

import math
import os
from contextlib import suppress
from pathlib import Path
from socket import gethostname

# A container may see all the host's cores, and be allowed only this much of their time.
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def own_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def use_share_of_cores(sharing: int, heeds_variable: bool = True) -> None:
    """Sets PyTorch's threads for one of `sharing` ranks on the same cores, up to OMP_NUM_THREADS."""
    import torch

    cores = len(own_cores())
    with suppress(OSError, ValueError):  # Without a limit, the file says "max".
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    threads = cores // sharing
    if heeds_variable and (most := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        threads = min(threads, int(most))
    torch.set_num_threads(max(threads, 1))


def use_threads_for_offload() -> None:
    """Gives each rank its share of the cores, as one thread is too slow for the host's update. Collective.

    torchrun sets OMP_NUM_THREADS to 1 where the user has set nothing, so that value is not heeded there.
    """
    from autopar.weights.ranks import on_every_rank

    host, cores = gethostname(), own_cores()
    # A launcher may have bound each rank to cores of its own, or to a socket.
    places = on_every_rank(lambda: (host, cores))
    sharing = sum(other_host == host and bool(other_cores & cores) for other_host, other_cores in places)
    is_torchruns = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1"
    use_share_of_cores(sharing, heeds_variable=not is_torchruns)
