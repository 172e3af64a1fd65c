"""Stopping a run early: after a save on SIGTERM, SIGHUP or a first Ctrl-C, and at once on a second Ctrl-C."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from autopar.errors import AutoparError
from autopar.launch.local_rank import STOP_SIGNALS, abort, is_kept_rank
from autopar.launch.starting import handling
from autopar.training.feedback import last_recorded_step
from autopar.training.output import last_saved_step


class CtrlCError(AutoparError):
    """Ctrl-C stopped the run. The message says what is saved, and what is lost."""

    exit_status = 128 + signal.SIGINT


def stopped_at_once(folder: Path) -> CtrlCError:
    """Makes the error for an immediate stop. It reads what is saved from disk, as the ranks may be gone."""
    saved, taken = last_saved_step(folder), last_recorded_step(folder)
    lost = f"steps {saved + 1} to {taken} are" if taken > saved + 1 else f"step {taken} is"
    return CtrlCError(
        f"stopped by Ctrl-C without saving; {lost if taken > saved else 'no finished step is'} lost. "
        + (
            f"The same command resumes after step {saved}"
            if saved
            else "There is no checkpoint, so the same command starts again"
        )
    )


@contextmanager
def stop_signals(folder: Path) -> Iterator[list[int]]:
    """A list of the signals that have asked this rank to save and stop.

    Python runs a handler only once the main thread is back from a collective, which may be never. So a thread
    reads the signals from a pipe, to answer the first Ctrl-C and obey the second without delay.
    """
    received: list[int] = []
    with handling(STOP_SIGNALS, lambda number, frame: received.append(number)) as is_handled:
        if not is_handled:
            yield received
            return
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        previous = signal.set_wakeup_fd(writer)
        threading.Thread(target=_answer_ctrl_c, args=(reader, folder), daemon=True).start()
        try:
            yield received
        finally:
            signal.set_wakeup_fd(previous)
            os.close(writer)
            if signal.SIGTERM in received:  # its sender may send another, while the ranks are leaving anyway
                signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _answer_ctrl_c(reader: int, folder: Path) -> None:
    # A keeper counts the presses itself. Slurm signals it and its rank, which so gets each press twice.
    is_stopping, second_presses = False, set() if is_kept_rank() else {signal.SIGINT}
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun passes the second Ctrl-C on as SIGTERM
        second_presses.add(signal.SIGTERM)
    with open(reader, "rb", buffering=0) as numbers:
        while number := numbers.read(1):
            if is_stopping and number[0] in second_presses:
                abort(stopped_at_once(folder))
            if number[0] == signal.SIGINT and not is_stopping:
                is_stopping = True
                if os.environ.get("LOCAL_RANK", "0") == "0":
                    with suppress(OSError):
                        os.write(
                            2, b"Ending this step and saving. Press Ctrl-C again to stop without saving\n"
                        )
