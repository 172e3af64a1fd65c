"""The memory that a rank can really have, and the errors for a run that needs more."""

import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import inf
from pathlib import Path
from socket import gethostname

import torch

from autopar.config.job import Job
from autopar.cost.estimate import Estimate
from autopar.errors import one_line
from autopar.hardware.catalog import catalog_name
from autopar.hardware.figures import GIB
from autopar.launch.shortage import ShortageError, TooLargeError, shortage_in
from autopar.launch.watchdog import Watchdog
from autopar.weights.ranks import on_every_rank, own_rank

# A run's own communicators and kernels take memory outside the allocator. Only a loss of more than this share
# of the usable memory is put down to another process.
_TAKEN_SHARE = 0.1


def check_free_memory(predicted: Estimate) -> None:
    """Refuses a plan that needs more than is free, where that is less than was assumed. Collective."""
    hosts = on_every_rank(gethostname)
    sharing = hosts.count(gethostname())
    free = on_every_rank(lambda: _free_on_host(sharing) if predicted.device == "cpu" else _free_on_device())
    rank = free.index(min(free))
    if (free_gib := free[rank] / GIB) < min(predicted.peak_memory_gib, predicted.usable_memory_gib):
        raise TooLargeError(
            f"this plan needs {predicted.peak_memory_gib:.4g} GiB, but only {free_gib:.4g} GiB are free for "
            f"rank {rank} on {hosts[rank]}, where another process may hold memory",
            "taken",
            free_gib=free_gib,
        )


def why_not_as_priced(predicted: Estimate) -> str | None:
    """Says why this run's figures would mislead about the job's devices, if they would. Collective."""
    if predicted.device == "cpu":
        return None

    def own_reason() -> str | None:
        card, priced = catalog_name(torch.cuda.get_device_name()), catalog_name(predicted.device)
        if card and priced and card != priced:
            return f"rank {own_rank()} runs on {card}, and the job's device is {priced}"
        if _is_taken(free_gib := _free_on_device() / GIB, predicted):
            return f"rank {own_rank()} has only {free_gib:.4g} GiB of its device to itself"
        return None

    return next(filter(None, on_every_rank(own_reason)), None)


def _is_taken(free_gib: float, predicted: Estimate) -> bool:
    return 0 < free_gib < (1 - _TAKEN_SHARE) * predicted.usable_memory_gib


def check_cpu_limit(job: Job, predicted: Estimate, peak_gib: float, step: int) -> None:
    """No allocator holds a CPU rank to the memory that the job states, so this does."""
    limit_gib = job.cluster.memory_gib
    if predicted.device == "cpu" and limit_gib and peak_gib > limit_gib:
        raise ShortageError(
            f"a rank ran out of memory in step {step}: it held {peak_gib:.4g} GiB of tensors, and "
            f"cluster.memory_gib is {limit_gib:.4g}",
            peak_gib=peak_gib,
        )


@contextmanager
def naming_shortages(predicted: Estimate, watchdog: Watchdog) -> Iterator[None]:
    """Turns a failed allocation into a ShortageError."""
    try:
        yield
    except ShortageError:
        raise
    except Exception as error:
        if not (cause := shortage_in(error)):
            raise
        message = f"rank {own_rank()} ran out of memory in {watchdog.work} ({one_line(error)})"
        if cause == "device" and predicted.device != "cpu":
            free_gib = _free_on_device() / GIB
            if _is_taken(free_gib, predicted):
                message += f", with only {free_gib:.4g} GiB of its device to itself"
                raise ShortageError(message, "taken", free_gib=free_gib) from None
        raise ShortageError(message, cause) from None


def _free_on_device() -> float:
    """What this rank's allocator has or can get. It is 0 if CUDA cannot answer, as on a full device."""
    try:
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
    except RuntimeError as error:
        if not shortage_in(error):
            raise
        return 0


def _free_on_host(ranks: int) -> float:
    """A rank's share of what Linux has available, within the limit that `ulimit -v` sets."""
    free = _kernel_figure("/proc/meminfo", "MemAvailable", inf) / ranks
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return free
    return min(free, max(limit - _kernel_figure("/proc/self/status", "VmSize", 0), 0))


def _kernel_figure(path: str, name: str, default: float) -> float:
    with suppress(OSError):
        if found := re.search(rf"^{name}:\s*(\d+) kB", Path(path).read_text(), re.MULTILINE):
            return int(found[1]) * 1024
    return default
