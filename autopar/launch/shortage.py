"""Telling a lack of memory from other failures, whether an allocator reports it or Linux kills for it."""

import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from autopar.errors import AutoparError, InputError, NoPlanFitsError

# device: the plan needed more than its device has. host: the node's own memory ran out, which for a CPU rank
# is the same. taken: the device has less to give than the job says. estimate: the plan is priced too large.
Cause = Literal["device", "host", "taken", "estimate"]

_ON_HOST = re.compile(r"(can't|cannot) allocate memory|bad_alloc|\bMemoryError", re.IGNORECASE)
_ON_DEVICE = re.compile(r"out of memory|alloc_failed", re.IGNORECASE)
_SAMPLE_S = 30.0  # A large process takes seconds to end after Linux has counted its kill.


class ShortageError(AutoparError):
    """A run lacks memory. `peak_gib` is what a rank held and `free_gib` what it could have, where known."""

    def __init__(
        self,
        message: str,
        cause: Cause = "device",
        peak_gib: float | None = None,
        free_gib: float | None = None,
    ) -> None:
        super().__init__(message)
        self.cause, self.peak_gib, self.free_gib = cause, peak_gib, free_gib
        self.was_stopping = False  # Whether a signal had asked the run to stop.


class TooLargeError(ShortageError, NoPlanFitsError):
    """A shortage that was foreseen before the first step."""


def shortage_in(error: BaseException | None) -> Cause | None:
    """Says where an allocation failed, if that is behind this error. Most libraries say so only in words."""
    if error is None or isinstance(error, InputError):
        return None
    if isinstance(error, MemoryError):
        return "host"
    if isinstance(error, RuntimeError | OSError | AutoparError):
        if _ON_DEVICE.search(str(error)):
            return "device"
        if _ON_HOST.search(str(error)):
            return "host"
    return shortage_in(error.__cause__)


class KillCount:
    """Follows Linux's count of kills for memory. It is the machine's, so only a recent rise is evidence."""

    def __init__(self) -> None:
        self._older = self._newer = kills_for_memory()
        self._sampled_at_s = time.monotonic()

    def has_just_risen(self) -> bool:
        return kills_for_memory() > self._older

    def sample(self) -> None:
        if time.monotonic() - self._sampled_at_s > _SAMPLE_S:
            self._older, self._newer, self._sampled_at_s = self._newer, kills_for_memory(), time.monotonic()


def kills_for_memory() -> int:
    """Returns how many processes Linux's out-of-memory killer has ended."""
    with suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(count[1])
    return 0
