"""Starting a launcher's ranks again after one of them has run out of memory.

The process that torchrun, srun or mpirun started stays behind as a keeper, and forks the rank for each
attempt. The launcher sees no failure, a rank that is stuck in a collective can be killed, and a device gets
all its memory back. Keepers hear of a shortage through the store at MASTER_ADDR, which outlives the ranks.
A keeper must not start CUDA, so it imports neither Transformers nor anything that does.
"""

import pickle
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import TypeVar

import torch.distributed as dist

from autopar.config.launcher import export_torch_variables, launched_as
from autopar.errors import AutoparError, InputError
from autopar.launch.local_rank import Failure, loads, run_kept_rank
from autopar.launch.shortage import ShortageError
from autopar.launch.starting import joined_group, joining_errors, open_store, passing_on_signals
from autopar.launch.supervisor import fork_rank

_Result = TypeVar("_Result")
_TICK_S = 0.1
_POLL_S = 1.0  # Every rank asks the store this often, as its watchdog does.
_NEWS_S = 2 * _POLL_S  # A rank may fail for the loss of a peer before its keeper has heard why.
_LEAVING_S = 5.0
_SHORTAGE = "shortage"

_line: Connection | None = None  # In a kept rank, to its keeper's listener.


@contextmanager
def joined_attempt(device: str, timeout_s: float) -> Iterator[dist.Store]:
    """In a kept rank, joins this attempt's process group. Yields a store that later attempts can read."""
    assert _line is not None
    export_torch_variables()
    _line.send(timeout_s)
    if isinstance(answer := _line.recv(), AutoparError):
        raise answer
    prefix, attempt = answer
    with joining_errors():
        store = dist.PrefixStore(prefix, open_store(timedelta(seconds=timeout_s), may_host=False))
    with joined_group(device, timeout_s, dist.PrefixStore(f"{attempt}/ranks", store)):
        yield store


def kept(attempt: Callable[[ShortageError | None], _Result]) -> _Result:
    """Calls `attempt` in a new process, and again after each shortage on any rank, which it is then given.

    It goes on until an attempt returns or fails in another way, so the attempts must bound themselves.
    """
    keeper, shortage = _Keeper(), None
    with passing_on_signals(keeper.pass_on, stops_gently=True) as signals:
        while isinstance(outcome := keeper.watch(partial(attempt, shortage)), ShortageError):
            shortage = outcome
            shortage.was_stopping = bool(signals)
    if isinstance(outcome, Failure):
        raise outcome.as_error()
    return loads(outcome)


class _Keeper:
    def __init__(self) -> None:
        self._unsent: list[int] = []
        self._store: dist.Store | None = None
        self._prefix, self._attempts = "", 0

    def pass_on(self, number: int) -> None:
        self._unsent.append(number)

    def watch(self, call: Callable[[], object]) -> bytes | Failure | ShortageError:
        """Runs one attempt, and leaves no process behind."""
        ours, theirs = Pipe()
        self._attempts += 1
        number = launched_as()[0]

        def main(keeper: Connection) -> None:
            global _line
            _line = theirs
            ours.close()
            run_kept_rank(call, number, keeper)

        rank = fork_rank(number, main)
        theirs.close()
        listener = _Listener(ours, self._open_store, f"attempt-{self._attempts}")
        try:
            while rank.outcome is None and listener.heard is None:
                wait([rank.pipe], _TICK_S)
                rank.update()
                while self._unsent and rank.outcome is None:
                    rank.send_signal(self._unsent.pop(0))
            if isinstance(rank.outcome, Failure):
                listener.after_failure(rank.outcome.as_error())
        finally:
            rank.kill()
            rank.process.join()
            listener.close()
        outcome = listener.heard or rank.outcome
        assert outcome is not None
        return outcome

    def _open_store(self, timeout_s: float) -> tuple[dist.Store, str]:
        """Returns the store, and a prefix that sets these keepers apart from any before a restart."""
        if self._store is None:
            export_torch_variables()
            with joining_errors():
                store = open_store(timedelta(seconds=timeout_s))
                self._store, self._prefix = store, fresh_prefix(store, *launched_as(), timeout_s)
        return self._store, self._prefix


def fresh_prefix(store: dist.Store, rank: int, world_size: int, timeout_s: float) -> str:
    """Agrees with the other keepers on a prefix that no earlier start has used.

    torchrun's store outlives a restart, and any number of the earlier keepers may have reached it. So each
    keeper draws a ticket, and rank 0 answers every ticket until all its peers have taken their answer.
    """
    if rank != 0:
        prefix = store.get(f"autopar/ticket-{store.add('autopar/tickets', 1)}").decode()
        store.add(f"{prefix}/keepers", 1)
        return prefix
    prefix, answered, deadline = f"autopar/{uuid.uuid4().hex}", 0, time.monotonic() + timeout_s
    while (joined := 1 + store.add(f"{prefix}/keepers", 0)) < world_size:
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {joined} ranks came in {timeout_s:g} s")
        drawn = store.add("autopar/tickets", 0)
        for ticket in range(answered + 1, drawn + 1):
            store.set(f"autopar/ticket-{ticket}", prefix)
        answered = drawn
        time.sleep(_TICK_S)
    return prefix


class _Listener:
    """One attempt's talk with the store. It has a thread, since a frozen host blocks whoever asks it."""

    def __init__(
        self, line: Connection, open_store: Callable[[float], tuple[dist.Store, str]], attempt: str
    ) -> None:
        self.heard: ShortageError | None = None  # The first that any keeper has told of.
        self._own: ShortageError | None = None
        self._has_joined = False
        self._woken, self._is_done = threading.Event(), False
        self._thread = threading.Thread(target=self._run, args=(line, open_store, attempt), daemon=True)
        self._thread.start()

    def after_failure(self, error: BaseException) -> None:
        """Tells the others of this rank's shortage, or waits a moment to hear of theirs."""
        if not self._has_joined or isinstance(error, InputError | KeyboardInterrupt):
            return
        if isinstance(error, ShortageError):
            self._own = error
            self._woken.set()
        self._thread.join(_LEAVING_S if self._own else _NEWS_S)

    def close(self) -> None:
        self._is_done = True
        self._woken.set()
        self._thread.join(_LEAVING_S if self._has_joined else 0)

    def _run(
        self, line: Connection, open_store: Callable[[float], tuple[dist.Store, str]], attempt: str
    ) -> None:
        # The rank or the store may have gone, which the keeper or the rank's watchdog reports.
        with line, suppress(EOFError, OSError, RuntimeError):
            try:
                store, prefix = open_store(line.recv())
            except AutoparError as error:
                return line.send(error)
            self._has_joined = True
            line.send((prefix, attempt))
            self._listen(dist.PrefixStore(f"{prefix}/{attempt}", store))

    def _listen(self, store: dist.Store) -> None:
        while not self._is_done:
            if self._own:
                store.compare_set(_SHORTAGE, "", pickle.dumps(self._own))  # type: ignore[arg-type]
            if store.check([_SHORTAGE]):
                self.heard = pickle.loads(store.get(_SHORTAGE))
                return
            self._woken.wait(_POLL_S)
        # The store may live in rank 0's keeper, which therefore leaves last.
        (rank, world_size), deadline = launched_as(), time.monotonic() + _LEAVING_S - _POLL_S
        left = store.add("left", 1)
        while rank == 0 and left < world_size and time.monotonic() < deadline:
            time.sleep(_TICK_S)
            left = store.add("left", 0)
