"""Starting local ranks, or joining those that torchrun, Open MPI or srun started."""

import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from autopar.config.launcher import LOOPBACK, export_torch_variables, number_in
from autopar.errors import AutoparError, InputError, one_line
from autopar.launch import fork_server
from autopar.launch.local_rank import (
    BACKENDS,
    INTERFACE_VARIABLES,
    STOP_SIGNALS,
    Request,
    loads,
    loopback_interface,
    select_device,
    stop_if_reading_script,
)
from autopar.launch.shortage import ShortageError

if TYPE_CHECKING:
    import torch

DEFAULT_TIMEOUT_S = 1800.0
_CLEAN_UP_S = 10.0
_SAME_PRESS_S = 0.05  # a wrapper such as `timeout` passes on a Ctrl-C that the terminal has delivered too


def run_ranks(
    function: Callable[..., Any],
    world_size: int,
    *args: Any,
    device: str = "cpu",
    timeout_s: float = DEFAULT_TIMEOUT_S,
    stops_gently: bool = False,
) -> list[Any]:
    """Call `function(*args)` on new local ranks that share a process group; their results, by rank.

    The function, its arguments and its results travel by pickle. `timeout_s` bounds each collective.
    SIGTERM is passed on to the ranks, and Ctrl-C kills them. With `stops_gently`, SIGHUP and the first Ctrl-C
    are passed on too.
    """
    stop_if_reading_script()
    _check_device(device)
    if world_size < 1:
        raise InputError(f"a run needs at least 1 rank, not {world_size}")
    try:
        call = pickle.dumps((function, args))
    except Exception as error:
        raise InputError(
            f"the ranks' function and its arguments must be picklable ({one_line(error)}); "
            "define functions and classes at the top level of a module"
        ) from error
    script = getattr(sys.modules["__main__"], "__file__", None)
    request = Request(
        call, world_size, device, timeout_s, dict(os.environ), os.getcwd(), sys.path, sys.argv, script
    )
    with fork_server.connect() as supervisor:
        try:
            supervisor.send(request)
            with passing_on_signals(supervisor.send, stops_gently) as passed_on:
                outcome = supervisor.recv()
        except (EOFError, ConnectionError):
            raise AutoparError("the process that starts and watches the ranks was killed") from None
        finally:
            _wait_for_clean_up(supervisor)
    if isinstance(outcome, list):
        return [loads(result) for result in outcome]
    if isinstance(failure := outcome.as_error(), ShortageError):
        failure.was_stopping = bool(passed_on)
    raise failure


@contextmanager
def passing_on_signals(send: Callable[[int], None], stops_gently: bool) -> Iterator[list[int]]:
    """Yields a list of the signals that have been sent on. A second Ctrl-C is raised instead."""
    pressed_at_s: float | None = None
    passed_on: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        nonlocal pressed_at_s
        if number == signal.SIGINT:
            if pressed_at_s is not None:
                if time.monotonic() - pressed_at_s > _SAME_PRESS_S:
                    raise KeyboardInterrupt
                return
            pressed_at_s = time.monotonic()
        passed_on.append(number)
        with suppress(OSError):
            send(number)

    with handling(STOP_SIGNALS if stops_gently else {signal.SIGTERM}, pass_on):
        yield passed_on


@contextmanager
def handling(numbers: set[signal.Signals], handler: Callable[[int, Any], None]) -> Iterator[bool]:
    """Handle these signals for a while. Yields False outside the main thread, where Python cannot."""
    if threading.current_thread() is not threading.main_thread():
        yield False
        return
    # nohup, and a script's `&`, mean the terminal's signals to be ignored.
    ignored = {number for number in numbers - {signal.SIGTERM} if signal.getsignal(number) == signal.SIG_IGN}
    previous = {number: signal.signal(number, handler) for number in numbers - ignored}
    try:
        yield True
    finally:
        for number, before in previous.items():
            if signal.getsignal(number) is handler:
                signal.signal(number, signal.SIG_DFL if before is None else before)


def _wait_for_clean_up(supervisor: Connection) -> None:
    """Closes our end, which makes the supervisor kill its ranks, and waits until they are gone."""
    with suppress(OSError), socket.socket(fileno=os.dup(supervisor.fileno())) as channel:
        channel.shutdown(socket.SHUT_WR)
        while supervisor.poll(_CLEAN_UP_S) and channel.recv(1 << 20):
            pass


@contextmanager
def joined_group(
    device: str = "cpu",
    timeout_s: float = DEFAULT_TIMEOUT_S,
    store: "torch.distributed.Store | None" = None,
    place: tuple[int, int] | None = None,
) -> Iterator["torch.device"]:
    """Join the launcher's process group, and yield this rank's device. An existing group is kept.

    With `place`, a rank and a world size, the group is only of the processes that share `store`.
    """
    import torch.distributed as dist

    _check_device(device)
    if not dist.is_initialized():
        export_torch_variables()
    own_device = select_device(device, number_in("LOCAL_RANK") if "LOCAL_RANK" in os.environ else 0)
    if dist.is_initialized():
        yield own_device
        return
    rank, world_size = place or (number_in("RANK"), number_in("WORLD_SIZE"))
    timeout = timedelta(seconds=timeout_s)
    with joining_errors():
        if _is_on_loopback():
            for name in INTERFACE_VARIABLES:
                os.environ.setdefault(name, loopback_interface())
            if store is None and not _torchrun_hosts_store():
                store = open_store(timeout)
        dist.init_process_group(
            BACKENDS[device], store=store, rank=rank, world_size=world_size, timeout=timeout
        )
    yield own_device
    # Not after a failure: the peers may be inside a collective, which NCCL would wait for.
    dist.destroy_process_group()


@contextmanager
def joining_errors() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (RuntimeError, ValueError, OSError, OverflowError) as error:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise AutoparError(
            f"rank {number_in('RANK')} of {number_in('WORLD_SIZE')} could not join the others at {address}: "
            f"{one_line(error)}"
        ) from error


def open_store(timeout: timedelta, may_host: bool = True) -> "torch.distributed.Store":
    """Connects to the launcher's store. Rank 0 hosts it, unless torchrun does, and waits for the others."""
    import torch.distributed as dist

    host, port = LOOPBACK if _is_on_loopback() else os.environ["MASTER_ADDR"], number_in("MASTER_PORT")
    is_host = may_host and number_in("RANK") == 0 and not _torchrun_hosts_store()
    # A run on one machine stays on loopback, where PyTorch would listen on every interface.
    listener = socket.create_server((LOOPBACK, port)).detach() if is_host and _is_on_loopback() else None
    return dist.TCPStore(host, port, number_in("WORLD_SIZE"), is_host, timeout, master_listen_fd=listener)


def _is_on_loopback() -> bool:
    return os.environ["MASTER_ADDR"] in (LOOPBACK, "localhost")


def _torchrun_hosts_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _check_device(device: str) -> None:
    if device not in BACKENDS:
        raise InputError(f"ranks run on {' or '.join(BACKENDS)}, not on {device!r}")
