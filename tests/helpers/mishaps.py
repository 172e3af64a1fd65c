"""A user's module. In the ranks of a run, it brings about the mishap that MISHAP names: "what rank step"."""

import os
import re
import resource
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

from autopar.data import Batches

_at = Batches.at


def sleep_for_ever():
    time.sleep(3600)


def cap_memory():
    """Lets this process take only 96 MiB more, as `ulimit -d` would: too little for 64 MiB twice.

    A limit on the address space would also count the 64 MiB that glibc reserves for each new thread.
    """
    held = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (held + (96 << 20), resource.RLIM_INFINITY))


MISHAPS = {
    "cap": cap_memory,
    "sigterm": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "exhaust": lambda: torch.empty(1 << 60, dtype=torch.uint8),
    "hang": sleep_for_ever,
    "no-room": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)),
}


def at(self, step, *ranks):
    what, rank, when = os.environ.get("MISHAP", "none -1 -1").split()
    if dist.is_initialized() and (dist.get_rank(), step + 1) == (int(rank), int(when)):
        MISHAPS[what]()
    return _at(self, step, *ranks)


Batches.at = at
