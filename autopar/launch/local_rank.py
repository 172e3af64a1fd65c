"""One local rank: it adopts the caller's environment, joins the group, makes the call and reports."""

import io
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from autopar.errors import AutoparError, InputError
from autopar.launch.threads import use_share_of_cores

if TYPE_CHECKING:
    import torch

BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl"}
INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
# A caller may pass these on to its ranks, through the supervisor.
STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
_SCRIPT_MODULE = "__mp_main__"  # as in multiprocessing, so a script's main guard holds
_TRACEBACK_FRAMES = 8
_LINGER_S = 5.0

_is_reading_script = False
_supervisor: Connection | None = None  # Or the keeper, in a rank that a launcher asked for.
_is_kept = False


@dataclass(frozen=True)
class Request:
    call: bytes  # the pickled function and arguments, which may need `path` to load
    world_size: int
    device: str
    timeout_s: float
    environment: dict[str, str]
    folder: str
    path: list[str]
    argv: list[str]
    script: str | None


@dataclass(frozen=True)
class Failure:
    message: str
    at_s: float  # on the machine's monotonic clock
    pickled_error: bytes | None = None
    is_timeout: bool = False

    def as_error(self) -> BaseException:
        if self.pickled_error is not None:
            with suppress(Exception):
                return loads(self.pickled_error)
        return AutoparError(self.message)


def run_rank(request: Request, rank: int, store: str, supervisor: Connection) -> None:
    global _supervisor
    _supervisor = supervisor
    threading.Thread(target=_die_with_supervisor, daemon=True).start()
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        _adopt_surroundings(request, rank)
        _join_group(request, rank, store)
        function, args = loads(request.call, request.script)
        result = pickle.dumps(function(*args))
    except BaseException as error:
        _fail(supervisor, error, rank)
    else:
        import torch.distributed as dist

        signal.signal(signal.SIGINT, signal.SIG_IGN)
        _report(supervisor, result)
        # Peers may still be connecting to a new group; but one that waits in vain must fail soon.
        supervisor.poll(_LINGER_S)
        if dist.is_initialized():
            dist.destroy_process_group()


def run_kept_rank(call: Callable[[], object], rank: int, keeper: Connection) -> None:
    """As `run_rank`, but in a fork of a launcher's process, whose `call` joins the group itself."""
    global _supervisor, _is_kept
    _supervisor, _is_kept = keeper, True
    threading.Thread(target=_die_with_supervisor, daemon=True).start()
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        _report(keeper, pickle.dumps(call()))
    except BaseException as error:
        _fail(keeper, error, rank)


def _fail(supervisor: Connection, error: BaseException, rank: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _report(supervisor, _failure(error, rank))
    # Leaving now would break the peers' connections, and bury this error under theirs.
    threading.Event().wait()


def is_local_rank() -> bool:
    """Whether `run_ranks` started this process."""
    return _supervisor is not None and not _is_kept


def is_kept_rank() -> bool:
    """Whether a keeper started this process."""
    return _is_kept


def abort(error: AutoparError) -> None:
    """End this rank, local or launched, from a thread other than its main one."""
    if _supervisor is not None:
        _report(_supervisor, _failure(error, int(os.environ["RANK"])))
        threading.Event().wait()
    with suppress(OSError):
        os.write(2, f"error: {error}\n".encode())
    os._exit(error.exit_status)


def select_device(device: str, local_rank: int) -> "torch.device":
    import torch

    from autopar.launch.allocator import use_expandable_segments

    if device == "cpu":
        return torch.device("cpu")
    if local_rank >= (count := torch.cuda.device_count()):
        raise InputError(
            f"each local rank needs a CUDA device of its own, and this machine shows {count}; "
            "run on the job's cluster, or set cluster.device=cpu"
        )
    torch.cuda.set_device(local_rank)
    own = torch.device("cuda", local_rank)
    use_expandable_segments(own)
    return own


def loopback_interface() -> str:
    return "lo0" if sys.platform == "darwin" else "lo"


def _die_with_supervisor() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)


def _adopt_surroundings(request: Request, rank: int) -> None:
    os.environ.clear()
    os.environ.update(request.environment)
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(request.world_size)))
    os.environ.update(dict.fromkeys(INTERFACE_VARIABLES, loopback_interface()))
    os.chdir(request.folder)
    sys.path[:], sys.argv[:] = request.path, request.argv
    sys.path_importer_cache.clear()
    tempfile.tempdir = None
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)


def _join_group(request: Request, rank: int, store: str) -> None:
    import torch.distributed as dist

    use_share_of_cores(request.world_size)
    select_device(request.device, rank)
    dist.init_process_group(
        BACKENDS[request.device],
        store=dist.FileStore(store, request.world_size),
        rank=rank,
        world_size=request.world_size,
        timeout=timedelta(seconds=request.timeout_s),
    )


def _report(supervisor: Connection, outcome: bytes | Failure) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    supervisor.send(outcome)


def _failure(error: BaseException, rank: int) -> Failure:
    at_s = time.monotonic()
    if isinstance(error, AutoparError | KeyboardInterrupt):
        with suppress(Exception):
            return Failure(str(error), at_s, pickle.dumps(error))
        return Failure(str(error), at_s)
    lines = traceback.format_exception(error, limit=-_TRACEBACK_FRAMES, chain=False)
    is_timeout = isinstance(error, RuntimeError) and "timed out" in str(error).lower()
    return Failure(f"rank {rank} failed:\n{''.join(lines).rstrip()}", at_s, is_timeout=is_timeout)


def loads(pickled: bytes, script: str | None = None) -> Any:
    """Unpickle. A rank reads the caller's `script` only for an object that was defined there."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module in ("__main__", _SCRIPT_MODULE):
                module = "__main__"
                if script and sys.modules[module].__name__ != _SCRIPT_MODULE:
                    _read_script(script)
            return super().find_class(module, name)

    return Unpickler(io.BytesIO(pickled)).load()


class _ScriptStartsRanks(BaseException):
    """A script without a main guard is read up to the line that starts ranks."""


def stop_if_reading_script() -> None:
    if _is_reading_script:
        raise _ScriptStartsRanks


def _read_script(path: str) -> None:
    global _is_reading_script
    module = sys.modules["__main__"] = sys.modules[_SCRIPT_MODULE] = ModuleType(_SCRIPT_MODULE)
    module.__file__ = path
    _is_reading_script = True
    try:
        with suppress(_ScriptStartsRanks):
            exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))
    finally:
        _is_reading_script = False
