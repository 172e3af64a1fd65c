"""Watching the ranks of one local run, finding the cause of a failure, and leaving no process behind."""

import multiprocessing
import os
import pickle
import signal
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from autopar.launch.local_rank import STOP_SIGNALS, Failure, Request, run_rank
from autopar.launch.shortage import KillCount, ShortageError

_POLL_S = 0.1
_DEATH_SHOWS_S = 0.3  # a killed rank's peers may notice before its parent does
_TIMEOUTS_SHOW_S = 2.0  # the ranks that wait for a hung one time out at about the same moment
_EXIT_S = 10.0


@dataclass
class Rank:
    number: int
    process: BaseProcess
    pipe: Connection
    outcome: bytes | Failure | None = None
    kills: KillCount = field(default_factory=KillCount)

    def update(self) -> None:
        if self.outcome is not None:
            return
        has_ended = not self.process.is_alive()
        if self.pipe.poll():
            with suppress(EOFError, OSError):
                self.outcome = self.pipe.recv()
                return
            self.process.join(_POLL_S)
        if has_ended:
            # A rank that raises stays connected, so a death is never the effect of a reported error.
            self.outcome = self._death()
        self.kills.sample()

    def _death(self) -> Failure:
        if self.process.exitcode == -signal.SIGKILL and self.kills.has_just_risen():
            message = f"rank {self.number} was ended by SIGKILL, as its node ran out of memory"
            return Failure(message, at_s=0.0, pickled_error=pickle.dumps(ShortageError(message, "host")))
        return Failure(f"rank {self.number} {_ending(self.process.exitcode or 0)}", at_s=0.0)

    def send_signal(self, number: int) -> None:
        if self.process.pid is not None and self.process.is_alive():
            os.kill(self.process.pid, number)

    def kill(self) -> None:
        assert self.process.pid is not None
        self.process.kill()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)  # whatever the rank started


def supervise(caller: Connection) -> None:
    """Run the caller's request. Answers with each rank's pickled result, or with one failure."""
    request: Request = caller.recv()
    ranks: list[Rank] = []
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # The ranks decide what these mean.
    with tempfile.TemporaryDirectory(prefix="autopar-ranks-") as folder:
        try:
            for number in range(request.world_size):
                ranks.append(_start(request, number, os.path.join(folder, "store"), caller))
            outcome = _watch(ranks, caller)
        finally:
            for rank in ranks:
                rank.kill()
            for rank in ranks:
                rank.process.join()
    caller.send(outcome)


def _start(request: Request, number: int, store: str, caller: Connection) -> Rank:
    def main(supervisor: Connection) -> None:
        caller.close()
        run_rank(request, number, store, supervisor)

    return fork_rank(number, main)


def fork_rank(number: int, main: Callable[[Connection], None]) -> Rank:
    """Starts `main` in a process group of its own, with its end of a pipe and the stop signals blocked."""
    ours, theirs = multiprocessing.Pipe()

    def begin() -> None:
        os.setpgid(0, 0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        main(theirs)

    # Blocked, a signal waits until the rank is ready for it.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    process = multiprocessing.get_context("fork").Process(target=begin, name=f"rank {number}")
    process.start()
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    theirs.close()
    return Rank(number, process, ours)


def _watch(ranks: list[Rank], caller: Connection) -> list[bytes] | Failure:
    first: Failure | None = None
    deadline = float("inf")
    while (running := [rank for rank in ranks if rank.outcome is None]) and time.monotonic() < deadline:
        if caller in wait([caller, *(rank.pipe for rank in running)], _POLL_S):
            number = caller.recv()  # raises if the caller has gone
            for rank in running:
                rank.send_signal(number)
        for rank in running:
            rank.update()
        if failures := [rank.outcome for rank in ranks if isinstance(rank.outcome, Failure)]:
            first = min(failures, key=lambda failure: failure.at_s)
            deadline = first.at_s + (_TIMEOUTS_SHOW_S if first.is_timeout else _DEATH_SHOWS_S)
    if first is None:
        _release(ranks)
        return [rank.outcome for rank in ranks if isinstance(rank.outcome, bytes)]
    if first.is_timeout and running:
        hung = ", ".join(f"rank {rank.number}" for rank in running)
        return replace(first, message=f"{hung} did not reach a collective in time, so {first.message}")
    return first


def _release(ranks: list[Rank]) -> None:
    for rank in ranks:
        with suppress(OSError):
            rank.pipe.send(None)
    deadline = time.monotonic() + _EXIT_S
    while any(rank.process.is_alive() for rank in ranks) and time.monotonic() < deadline:
        time.sleep(_POLL_S / 20)


def _ending(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with status {exit_code} before it had finished"
    name = {int(known): known.name for known in signal.Signals}.get(-exit_code, f"signal {-exit_code}")
    hint = ", which often means that the machine ran out of memory" if name == "SIGKILL" else ""
    return f"was ended by {name}{hint}"
