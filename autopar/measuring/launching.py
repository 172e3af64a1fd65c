"""Starting one timed run, here or through the user's launcher, and telling how it ended."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from autopar.config.files import write_atomically
from autopar.config.job import Job, folder_of
from autopar.config.launcher import is_launched
from autopar.config.loading import with_values
from autopar.errors import AutoparError, InputError
from autopar.launch.shortage import kills_for_memory
from autopar.launch.starting import run_ranks
from autopar.launch.watchdog import ROLL_CALL_S, SLOW_PHASE, collective_timeout_s
from autopar.measuring import timed_run
from autopar.parallel.apply import device_type
from autopar.search.measurement import Measurement

_START_S = 300.0  # for imports and the rendezvous
_STOP_S = 30.0  # for a launcher to end its ranks
_LOG_LINES = 12
# At rate 0, random tokens teach the routers nothing, and no weight can diverge.
_SYNTHETIC = {
    "data": {"synthetic": True},
    "optimizer.lr": 0,
    "optimizer.min_lr": None,
    "training.router_bias_rate": 0,
}


class _OverdueError(Exception):
    pass


def runner_for(job: Job, steps: int, launcher: str | None = None) -> Callable[[Job], Measurement]:
    """Returns the function that times one plan, after refusing whatever would fail for every plan."""
    if job.engine != "torch":
        raise InputError(
            f"measure runs autopar's own engine, but engine is {job.engine}; "
            "time the plans on that trainer, and give the times to `autopar calibrate`"
        )
    if is_launched():
        raise InputError(
            "measure starts new ranks for each plan, so that it outlives their failures; "
            "run it once, outside torchrun, and give the torchrun command as --launcher"
        )
    if launcher is None and device_type(job) != "cpu" and job.cluster.nodes > 1:
        raise InputError(
            f"cluster.nodes is {job.cluster.nodes}; say how ranks start on them, such as --launcher "
            "'srun -N {nodes} torchrun --nnodes {nodes} --nproc-per-node 8 --rdzv-backend c10d "
            "--rdzv-endpoint HOST:29500'"
        )
    try:
        words = None if launcher is None else shlex.split(launcher)
    except ValueError as error:
        raise InputError(f"--launcher {launcher!r} cannot be split into words: {error}") from None
    if words == []:
        raise InputError("--launcher is empty; give a command, or leave it out")
    return partial(run_timed, steps=steps, launcher=words)


def run_timed(job: Job, steps: int, launcher: list[str] | None = None) -> Measurement:
    """Times one plan. Its failure is returned as a Measurement, but a failure to start ranks is raised."""
    timeout_s = job.training.timeout_s
    # The ranks' watchdog speaks first, unless all of them have frozen.
    slow_phases = 1 + timed_run.WARM_UP_STEPS
    most_s = _START_S + timeout_s * (SLOW_PHASE * slow_phases + steps) + 4 * ROLL_CALL_S
    with _run_folder(job, is_shared=bool(launcher)) as folder:
        write_atomically(folder / timed_run.JOB_FILE, json.dumps(with_values(job, _SYNTHETIC).to_dict()))
        kills, status, reason = kills_for_memory(), "crash", "the ranks ended without a result"
        try:
            with _deadline(most_s):
                if launcher:
                    _launch(launcher, job, folder, steps)
                else:
                    limits = {"device": device_type(job), "timeout_s": collective_timeout_s(timeout_s)}
                    run_ranks(timed_run.run_in, job.cluster.devices, folder, steps, **limits)  # type: ignore[arg-type]
        except _OverdueError:
            status, reason = "hang", f"no rank answered for {most_s:g} s"
        except InputError:
            raise
        except AutoparError as error:
            reason = str(error)
            if re.search(r"ended by SIG(TERM|INT|HUP)|starts and watches the ranks", reason):
                raise  # someone stopped the run
            if "SIGKILL" in reason and kills_for_memory() > kills:
                status = "oom"
        return _outcome(folder, status, reason)


def _outcome(folder: Path, status: str, reason: str) -> Measurement:
    if (folder / timed_run.RESULT_FILE).exists():
        return Measurement(**json.loads((folder / timed_run.RESULT_FILE).read_text()))
    if not (folder / timed_run.STARTED_FILE).exists():
        raise AutoparError(f"the ranks did not start, so nothing is recorded: {reason}")
    # One rank's failure crashes its peers, so a crash is the last explanation, and the earliest counts.
    for noted in (
        "refused",
        "oom",
        "hang",
        *["crash"] * (status == "crash" and "was ended by" not in reason),
    ):
        for note in sorted(folder.glob(f"{noted}-*.txt")):
            if noted == "refused":
                raise InputError(note.read_text(encoding="utf-8"))
            return Measurement(status=noted, reason=note.read_text(encoding="utf-8"))
    return Measurement(status=status, reason=reason)


@contextmanager
def _run_folder(job: Job, is_shared: bool) -> Iterator[Path]:
    """Makes the ranks' folder. A shared one lies beside the job, where other nodes can see it too."""
    try:
        folder = tempfile.TemporaryDirectory(
            prefix=".autopar-run-", dir=folder_of(job) if is_shared else None, ignore_cleanup_errors=True
        )
    except OSError as error:
        raise InputError(f"cannot write in {folder_of(job)}: {error.strerror}; move the job") from None
    with folder:
        yield Path(folder.name)


def _launch(launcher: list[str], job: Job, folder: Path, steps: int) -> None:
    words = [
        word.replace("{nodes}", str(job.cluster.nodes)).replace("{ranks}", str(job.cluster.devices))
        for word in launcher
    ]
    command, log = [*words, "-m", timed_run.__name__, str(folder), str(steps)], folder / "log"
    try:
        with log.open("wb") as output:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
    except OSError as error:
        raise InputError(f"--launcher cannot start {words[0]}: {error.strerror}") from None
    try:
        with _exiting_on_sigterm():
            process.wait()
    finally:
        if process.poll() is None:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_S)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    if process.returncode:
        tail = "\n".join(log.read_text(errors="replace").splitlines()[-_LOG_LINES:])
        raise AutoparError(f"{words[0]} exited with status {process.returncode}:\n{tail}")


@contextmanager
def _handling(number: int, handler: Callable[[], None]) -> Iterator[bool]:
    if threading.current_thread() is not threading.main_thread():
        yield False
        return
    previous = signal.signal(number, lambda *_: handler())
    try:
        yield True
    finally:
        signal.signal(number, signal.SIG_DFL if previous is None else previous)


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Turns SIGTERM into an exit that cleans up, so that the launcher's ranks end with the command."""
    with _handling(signal.SIGTERM, lambda: sys.exit(128 + signal.SIGTERM)):
        yield


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    def expire() -> None:
        raise _OverdueError

    with _handling(signal.SIGALRM, expire) as is_handled:
        try:
            if is_handled:
                signal.alarm(min(round(seconds), 10**8))
            yield
        finally:
            signal.alarm(0)
