"""Starting local ranks, or joining those that torchrun or Open MPI started."""

import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from autopar.errors import AutoparError, InputError, one_line
from autopar.training import fork_server
from autopar.training.rank import (
    BACKENDS,
    INTERFACE_VARIABLES,
    Request,
    loads,
    loopback_interface,
    select_device,
    stop_if_reading_script,
)

if TYPE_CHECKING:
    import torch

DEFAULT_TIMEOUT_S = 1800.0
_CLEAN_UP_S = 10.0
_LOOPBACK = "127.0.0.1"
_OPEN_MPI_NAMES = {
    "RANK": "OMPI_COMM_WORLD_RANK",
    "WORLD_SIZE": "OMPI_COMM_WORLD_SIZE",
    "LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_RANK",
    "LOCAL_WORLD_SIZE": "OMPI_COMM_WORLD_LOCAL_SIZE",
}


def run_ranks(
    function: Callable[..., Any],
    world_size: int,
    *args: Any,
    device: str = "cpu",
    timeout_s: float = DEFAULT_TIMEOUT_S,
) -> list[Any]:
    """Call `function(*args)` on new local ranks that share a process group; their results, by rank.

    The function, its arguments and its results travel by pickle. `timeout_s` bounds each collective.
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
            with _passing_on_sigterm(supervisor):
                outcome = supervisor.recv()
        except (EOFError, ConnectionError):
            raise AutoparError("the process that starts and watches the ranks was killed") from None
        finally:
            _wait_for_clean_up(supervisor)
    if isinstance(outcome, list):
        return [loads(result) for result in outcome]
    raise outcome.as_error()


@contextmanager
def _passing_on_sigterm(supervisor: Connection) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def pass_on(number: int, frame: object) -> None:
        with suppress(OSError):
            supervisor.send(number)

    previous = signal.signal(signal.SIGTERM, pass_on)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)


def _wait_for_clean_up(supervisor: Connection) -> None:
    """The supervisor kills its ranks when we stop writing, and closes its end when they are gone."""
    with suppress(OSError), socket.socket(fileno=os.dup(supervisor.fileno())) as channel:
        channel.shutdown(socket.SHUT_WR)
        while supervisor.poll(_CLEAN_UP_S) and channel.recv(1 << 20):
            pass


def is_launched() -> bool:
    """Whether torchrun or Open MPI started this process as one of several ranks."""
    is_torchrun = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
    return is_torchrun or all(_OPEN_MPI_NAMES[name] in os.environ for name in ("RANK", "WORLD_SIZE"))


def launched_as() -> tuple[int, int]:
    """The rank and the world size that the launcher states."""
    names = {} if "RANK" in os.environ else _OPEN_MPI_NAMES
    return _number(names.get("RANK", "RANK")), _number(names.get("WORLD_SIZE", "WORLD_SIZE"))


@contextmanager
def joined_group(device: str = "cpu", timeout_s: float = DEFAULT_TIMEOUT_S) -> Iterator["torch.device"]:
    """Join the launcher's process group, and yield this rank's device. An existing group is kept."""
    import torch.distributed as dist

    _check_device(device)
    if "RANK" not in os.environ:
        os.environ.update(
            {ours: os.environ[its] for ours, its in _OPEN_MPI_NAMES.items() if its in os.environ}
        )
    own_device = select_device(device, _number("LOCAL_RANK") if "LOCAL_RANK" in os.environ else 0)
    if dist.is_initialized():
        yield own_device
        return
    rank, world_size = _number("RANK"), _number("WORLD_SIZE")
    if os.environ.get("LOCAL_WORLD_SIZE") == str(world_size):
        os.environ.setdefault("MASTER_ADDR", _LOOPBACK)
        os.environ.setdefault("MASTER_PORT", "29500")
    if not all(name in os.environ for name in ("MASTER_ADDR", "MASTER_PORT")):
        raise InputError(
            "the ranks need MASTER_ADDR and MASTER_PORT, rank 0's host and a free port on it; "
            "with Open MPI, add -x MASTER_ADDR=HOST -x MASTER_PORT=29500 to mpirun"
        )
    timeout = timedelta(seconds=timeout_s)
    try:
        store = None
        if os.environ["MASTER_ADDR"] in (_LOOPBACK, "localhost"):
            store = _stay_on_loopback(rank, world_size, timeout)
        dist.init_process_group(
            BACKENDS[device], store=store, rank=rank, world_size=world_size, timeout=timeout
        )
    except (RuntimeError, ValueError, OSError, OverflowError) as error:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise AutoparError(
            f"rank {rank} of {world_size} could not join the others at {address}: {one_line(error)}"
        ) from error
    yield own_device
    # Not after a failure: the peers may be inside a collective, which NCCL would wait for.
    dist.destroy_process_group()


def _stay_on_loopback(rank: int, world_size: int, timeout: timedelta) -> "torch.distributed.Store | None":
    """PyTorch would listen on every interface, even for ranks that share a machine."""
    import torch.distributed as dist

    for name in INTERFACE_VARIABLES:
        os.environ.setdefault(name, loopback_interface())
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # torchrun has opened the store
        return None
    port = _number("MASTER_PORT")
    listener = socket.create_server((_LOOPBACK, port)).detach() if rank == 0 else None
    return dist.TCPStore(_LOOPBACK, port, world_size, rank == 0, timeout, master_listen_fd=listener)


def _number(variable: str) -> int:
    text = os.environ.get(variable)
    if text is None or not text.isdecimal():
        raise InputError(
            f"{variable} is {text!r}, not a whole number; start the ranks with torchrun or mpirun"
        )
    return int(text)


def _check_device(device: str) -> None:
    if device not in BACKENDS:
        raise InputError(f"ranks run on {' or '.join(BACKENDS)}, not on {device!r}")
