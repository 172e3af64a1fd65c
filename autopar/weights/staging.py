"""Replacing a saved model at once, without losing what else its folder holds."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from autopar.errors import AutoparError, InputError, one_line
from autopar.weights.files import flush_to_disk


class StagedFolder:
    """Write into `partial` between `start` and `finish`. `weights` are the globs of the files to replace."""

    def __init__(self, folder: Path, what: str, weights: tuple[str, ...]) -> None:
        self._folder, self._what, self._weights = folder.resolve(), what, weights
        self.partial = self._folder.with_name(f".{self._folder.name}.partial")
        self._older = self._folder.with_name(f".{self._folder.name}.older")

    def start(self) -> None:
        if self._older.exists() and not self._folder.exists():  # an earlier save was killed between renames
            self._older.rename(self._folder)
        self._retire_older()
        held = list(self._folder.iterdir()) if self._folder.exists() else []
        if held and not any(map(self._is_weights, held)):
            raise InputError(
                f"{self._folder} holds files but no {self._what}; move it away, or choose another"
            )
        self.discard()
        self.partial.mkdir(parents=True)

    def finish(self) -> None:
        flush_to_disk([*self.partial.rglob("*"), self.partial])
        if self._folder.exists():
            self._folder.rename(self._older)
        try:
            self.partial.rename(self._folder)
        except OSError:
            if self._older.exists():
                self._older.rename(self._folder)
            raise
        flush_to_disk([self._folder.parent])
        self._retire_older()

    def discard(self) -> None:
        shutil.rmtree(self.partial, ignore_errors=True)

    @contextmanager
    def plain_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            cause = getattr(error, "strerror", None) or one_line(error)
            raise AutoparError(
                f"cannot save the {self._what} to {self._folder}: {cause}. "
                "What was there is kept; free some space or choose another folder."
            ) from None

    def _retire_older(self) -> None:
        """What the new folder does not replace, such as a model card or .git, moves into it."""
        for path in list(self._older.iterdir()) if self._older.exists() else ():
            if not self._is_weights(path) and not os.path.lexists(self._folder / path.name):
                path.rename(self._folder / path.name)
        shutil.rmtree(self._older, ignore_errors=True)

    def _is_weights(self, path: Path) -> bool:
        return any(map(path.match, self._weights))
