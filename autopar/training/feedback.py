"""What a run tells its user: progress lines, metrics.jsonl and TensorBoard. Only rank 0 speaks."""

import json
import math
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

from autopar.config.job import TrainingSection
from autopar.cost.estimate import Estimate
from autopar.errors import AutoparError, InputError
from autopar.weights.ranks import own_rank

METRICS_VERSION = 1
_METRICS, _TENSORBOARD = "metrics.jsonl", "tensorboard"


def say(text: str) -> None:
    if own_rank() == 0:
        with suppress(OSError):  # a closed terminal is no reason to lose a run
            print(text, file=sys.stderr, flush=True)


def warn(text: str) -> None:
    say(f"warning: {text}")


def check_tensorboard(training: TrainingSection) -> None:
    if training.tensorboard and find_spec("tensorboard") is None:
        raise InputError("training.tensorboard is true, but it is not installed; run pip install tensorboard")


@dataclass(frozen=True, kw_only=True)
class StepRecord:
    step: int
    tokens: int  # of the whole batch, without padding
    longest_row: int
    loss: float
    grad_norm: float
    step_time_s: float
    peak_memory_gib: float
    data_time_s: float
    lr: float
    slowed: bool  # by counting memory, compiling or filling caches
    loss_scale: float | None = None
    validation_loss: float | None = None


class Feedback:
    def __init__(self, folder: Path, training: TrainingSection, predicted: Estimate, start: int) -> None:
        """Sets aside what was recorded of the steps after `start`, which will be taken again."""
        self._path, self._training, self._predicted = folder / _METRICS, training, predicted
        self._board: Any = None
        if own_rank() != 0:
            return
        with self._writing():
            _set_aside_rows(self._path, start)
            if training.tensorboard:
                from torch.utils.tensorboard import SummaryWriter

                # In one folder, TensorBoard would hide all of the earlier run's curves.
                if start == 0 and (folder / _TENSORBOARD).exists():
                    _move_aside(folder / _TENSORBOARD)
                self._board = SummaryWriter(str(folder / _TENSORBOARD), purge_step=start + 1)

    def record(self, record: StepRecord) -> None:
        if own_rank() != 0:
            return
        predicted, time_s = self._predicted, record.step_time_s + record.data_time_s
        row = {key: value for key, value in vars(record).items() if value is not None}
        row |= {
            "tokens_per_s": predicted.tokens_per_s * predicted.step_time_s / time_s,
            "useful_tokens_per_s": record.tokens / time_s,
            "mfu": predicted.mfu * record.tokens / time_s / predicted.useful_tokens_per_s,
        }
        finite = {key: value for key, value in row.items() if math.isfinite(value)}
        with self._writing():
            with self._path.open("a") as file:
                file.write(json.dumps(dict.fromkeys(row) | finite | {"version": METRICS_VERSION}) + "\n")
            for key in finite.keys() - {"step", "slowed"} if self._board else ():
                self._board.add_scalar(key, finite[key], record.step)
        say(self._progress(row))

    def flush(self) -> None:
        """Writes the metrics out. Call it before a checkpoint, so that none is ahead of them."""
        if own_rank() == 0:
            with self._writing(), self._path.open("a") as file:
                os.fsync(file.fileno())
                if self._board:
                    self._board.flush()

    def close(self) -> None:
        if self._board:
            with suppress(OSError):
                self._board.close()

    def _progress(self, row: dict[str, Any]) -> str:
        predicted = self._predicted
        parts = [
            f"step {row['step']}/{self._training.steps}",
            f"loss {row['loss']:.4f}",
            f"grad norm {row['grad_norm']:.3f}",
            f"{row['useful_tokens_per_s']:,.0f} tokens/s (predicted {predicted.useful_tokens_per_s:,.0f})",
            f"MFU {row['mfu']:.1%} ({predicted.mfu:.1%})",
            f"memory {row['peak_memory_gib']:.3g} GiB ({predicted.peak_memory_gib:.3g})",
        ]
        if "validation_loss" in row:
            parts.append(f"validation loss {row['validation_loss']:.4f}")
        if row.get("loss_scale", 1) > 1 and not math.isfinite(row["grad_norm"]):
            parts.append(f"skipped: overflow at loss scale {row['loss_scale']:g}")
        return "  ".join(parts)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise AutoparError(
                f"cannot write {error.filename or self._path}: {error.strerror}. "
                "The checkpoints are kept; put that right, and run the same command"
            ) from None


def last_recorded_step(folder: Path) -> int:
    """The last step in the folder's metrics, or 0."""
    with suppress(OSError), (folder / _METRICS).open("rb") as file:
        return max(map(_step_of, file), default=0)
    return 0


def _set_aside_rows(path: Path, start: int) -> None:
    """Moves the rows after a checkpoint to another file, as they may show why a run diverged."""
    if not path.is_file():
        return
    if start == 0:
        if path.stat().st_size:
            _move_aside(path)
        return
    with path.open("r+b") as file:
        kept = 0
        # A kill may have cut the last line short.
        while (line := file.readline()).endswith(b"\n") and _step_of(line) <= start:
            kept += len(line)
        if line.endswith(b"\n"):
            file.seek(kept)
            with (aside := _unused_name(path)).open("xb") as copy:
                shutil.copyfileobj(file, copy)
                copy.flush()
                os.fsync(copy.fileno())
            say(f"The steps after {start} are taken again; their earlier rows are kept in {aside}")
        file.truncate(kept)


def _move_aside(path: Path) -> None:
    say(f"{path} has no checkpoint to go on from, and is kept as {path.rename(_unused_name(path))}")


def _unused_name(path: Path) -> Path:
    names = (path.with_stem(f"{path.stem}-earlier-{number}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def _step_of(line: bytes) -> int:
    """Returns the step of a line of metrics, or 0 if the line is not one of autopar's."""
    with suppress(ValueError, KeyError, TypeError, OverflowError):
        return int(json.loads(line)["step"])
    return 0
