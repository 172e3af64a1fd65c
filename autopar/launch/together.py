"""One short task on every process of a launcher, after which all of them exit with the same status.

The processes talk through the launcher's store alone. They can thus form process groups of any size, and
one that is stuck in a collective still hears that another has failed.
"""

import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from autopar.config.launcher import export_torch_variables, launched_as
from autopar.errors import AutoparError, one_line
from autopar.launch.keeper import fresh_prefix
from autopar.launch.starting import DEFAULT_TIMEOUT_S, joining_errors, open_store

_Result = TypeVar("_Result")
_FAILURE = "failure"
_POLL_S = 0.5
_LEAVING = timedelta(seconds=10)


def run_together(task: Callable[[dist.Store], _Result]) -> list[_Result]:
    """Calls `task(store)` in each process, and returns all results by rank. The caller then exits soon.

    If the task fails anywhere, the first process to fail prints why, and every one exits at once.
    """
    export_torch_variables()
    rank, world_size = launched_as()
    with joining_errors():
        shared: Any = open_store(timedelta(seconds=DEFAULT_TIMEOUT_S))
        prefix = fresh_prefix(shared, rank, world_size, DEFAULT_TIMEOUT_S)
        # The listener has its own connection, as the main thread may be blocked in the other.
        store, for_listener = (dist.PrefixStore(prefix, each) for each in (shared, shared.clone()))
    is_done = threading.Event()
    listener = threading.Thread(target=_exit_on_failure, args=(for_listener, is_done), daemon=True)
    listener.start()
    try:
        store.set(f"result/{rank}", pickle.dumps(task(dist.PrefixStore("task", store))))  # type: ignore[arg-type]
        results = list(map(pickle.loads, store.multi_get([f"result/{each}" for each in range(world_size)])))
    except Exception as error:
        with suppress(dist.DistError):  # The store has gone, which the listener reports.
            _announce(store, error)
        listener.join()
        raise
    is_done.set()
    listener.join()
    # Once one process has exited with a failed check's status, torchrun would end the others by this signal.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _wait_for_all(store)
    return results


def _announce(store: dist.Store, error: Exception) -> None:
    if store.add("failures", 1) > 1:
        return
    if not isinstance(error, AutoparError):
        traceback.print_exception(error)
        error = AutoparError(f"rank {launched_as()[0]} failed ({one_line(error)})")
    print(f"error: {error}", file=sys.stderr, flush=True)
    store.set(_FAILURE, str(error.exit_status))


def _exit_on_failure(store: dist.Store, is_done: threading.Event) -> None:
    try:
        while not store.check([_FAILURE]):
            if is_done.wait(_POLL_S):
                return
        status = int(store.get(_FAILURE))
    except RuntimeError as error:
        print(f"error: rank 0's node no longer answers ({one_line(error)})", file=sys.stderr, flush=True)
        os._exit(AutoparError.exit_status)
    _wait_for_all(store)
    os._exit(status)


def _wait_for_all(store: dist.Store) -> None:
    """The store may end with rank 0, so no process leaves until all have read what they need."""
    with suppress(RuntimeError):
        if store.add("leaving", 1) == launched_as()[1]:
            store.set("all leaving", "")
        store.wait(["all leaving"], _LEAVING)
