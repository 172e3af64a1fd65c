"""The output folder: who may write there, and where a run starts."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from autopar.config.job import Job, folder_of
from autopar.errors import InputError
from autopar.training.feedback import warn
from autopar.training.identity import Identity
from autopar.training.locking import LOCK_FILE, locked
from autopar.training.manifest import DamagedError, Manifest
from autopar.weights.files import is_complete
from autopar.weights.ranks import by_first_rank, on_every_rank, own_rank

CHECKPOINTS, FINAL = "checkpoints", "final"
_NETWORK_LAG_S = 30.0


def output_folder(job: Job) -> Path:
    return folder_of(job) / job.training.output_dir


def last_saved_step(folder: Path) -> int:
    """The step of the newest checkpoint, or 0. It needs neither the ranks nor the lock."""
    names = (path.name for path in (folder / CHECKPOINTS).glob("step-*"))
    return max(
        (int(match[1]) for name in names if (match := re.fullmatch(r"step-([0-9]+)", name))), default=0
    )


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Claims the output folder for this run. Collective; rank 0 holds the lock."""
    with ExitStack() as stack:
        by_first_rank(partial(_lock, folder, stack))
        on_every_rank(partial(_check_is_shared, folder))
        yield


def _lock(folder: Path, stack: ExitStack) -> None:
    for path in (folder, folder / CHECKPOINTS, folder / FINAL):
        if os.path.isfile(path):
            raise InputError(f"{path} is a file, where the run needs a folder; move it away")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(locked(folder))
    except OSError as error:
        raise InputError(
            f"cannot write to training.output_dir {folder}: {error.strerror}; choose another folder"
        ) from None


def _check_is_shared(folder: Path) -> None:
    deadline = time.monotonic() + _NETWORK_LAG_S
    while not (folder / LOCK_FILE).exists():
        if time.monotonic() > deadline:
            raise InputError(
                f"rank {own_rank()} does not see rank 0's {folder}; "
                "put training.output_dir on a file system that all nodes share"
            )
        time.sleep(0.5)


def is_finished(
    final: Path, identity: Identity, steps: int, duration_key: str, has_checkpoints: bool
) -> bool:
    """Whether `final` is this job's result. A trained model that no checkpoint leads to is never replaced."""
    with suppress(DamagedError):
        manifest = Manifest.read(final)
        identity.check(manifest.identity, final)
        check_steps(steps, duration_key, manifest.step, final)
        if not is_complete(final):
            raise InputError(
                f"the weights in {final} are missing or cut short; move that folder away, "
                "and the same command makes it again"
            )
        # The last checkpoint has the fp32 weights, from which the model can be saved in another dtype.
        if manifest.step == steps and (identity.saves_as(manifest.identity) or not has_checkpoints):
            if changes := identity.changes_since(manifest.identity):
                warn(f"the run has finished, so these changes have no effect: {changes}")
            return True
    if not has_checkpoints and final.is_dir() and any(final.iterdir()):
        raise InputError(
            f"{final} exists, and there is no checkpoint to go on from; "
            "move it away, or choose another training.output_dir"
        )
    return False


def check_steps(steps: int, duration_key: str, reached: int, folder: Path) -> None:
    if reached > steps:
        stated = f"is {steps}" if duration_key == "training.steps" else f"comes to {steps} steps"
        raise InputError(
            f"{duration_key} {stated}, but {folder} is at step {reached}; "
            "raise it, or choose another training.output_dir"
        )
