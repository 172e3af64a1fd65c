"""A run's checkpoints: written under a hidden name, renamed when complete, and checked before use."""

import re
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from autopar.errors import AutoparError, InputError
from autopar.training.feedback import warn
from autopar.training.identity import Identity
from autopar.training.manifest import Manifest
from autopar.weights.checksums import DamagedError, check_files, plain_errors, write_checked
from autopar.weights.distributed import read_shards
from autopar.weights.files import flush_to_disk
from autopar.weights.ranks import by_first_rank, own_rank
from autopar.weights.shards import Shard


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest

    def load(self, shards: list[Shard]) -> None:
        try:
            read_shards(shards, self.folder)
        except InputError as error:
            raise InputError(
                f"{self.folder} belongs to another model or optimizer: {error}. "
                "Restore the job, or choose another training.output_dir"
            ) from None
        except AutoparError as error:
            raise AutoparError(f"cannot read the checkpoint {self.folder}: {error}") from None


class Checkpoints:
    """The checkpoints of one run. Every rank calls each method, and the caller holds the folder's lock."""

    def __init__(self, folder: Path, kept: int) -> None:
        self._folder, self._kept = folder, kept
        self._partial, self._removed = folder / ".partial", folder / ".removed"
        self.steps: list[int] = by_first_rank(self._list)  # oldest first

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step:08d}"

    def newest(self, identity: Identity) -> Checkpoint | None:
        """Returns the newest undamaged checkpoint, and sets aside any damaged ones after it."""
        damaged: dict[int, DamagedError] = {}
        for step in reversed(self.steps):
            try:
                manifest = by_first_rank(partial(Manifest.read, self.path(step)))
                identity.check(manifest.identity, self.path(step))
                check_files(self.path(step), manifest.checksums)
            except DamagedError as error:
                damaged[step] = error
                continue
            for other, damage in damaged.items():
                aside = by_first_rank(partial(self._set_aside, other))
                warn(f"the checkpoint of step {other} is damaged ({damage}), and was moved to {aside}")
                self.steps.remove(other)
            return Checkpoint(self.path(step), manifest)
        if damaged:
            raise InputError(
                f"every checkpoint in {self._folder} is damaged (in the newest, {damaged[max(damaged)]}); "
                "restore one, or start again in another training.output_dir"
            )
        return None

    def save(self, manifest: Manifest, shards: list[Shard]) -> None:
        try:
            by_first_rank(self._clear)
            checksums = write_checked(shards, self._partial)
            by_first_rank(partial(self._commit, manifest, checksums))
        except AutoparError as error:
            by_first_rank(partial(shutil.rmtree, self._partial, ignore_errors=True))
            raise AutoparError(
                f"cannot write the checkpoint of step {manifest.step} in {self._folder}: {error}. "
                f"{self.way_back()}; free some space, and run the same command"
            ) from None
        self.steps.append(manifest.step)

    def prune(self) -> None:
        """Deletes old checkpoints. Each is renamed first, so that a kill leaves no half-deleted one."""
        old, self.steps = self.steps[: -self._kept], self.steps[-self._kept :]
        for step in old if own_rank() == 0 else ():
            with suppress(OSError):  # the user may have taken it away
                self.path(step).rename(self._removed)
                shutil.rmtree(self._removed)

    def way_back(self) -> str:
        return (
            f"The last checkpoint, {self.path(self.steps[-1])}, is kept" if self.steps else "None was written"
        )

    def _list(self) -> list[int]:
        with plain_errors(self._folder):
            self._folder.mkdir(exist_ok=True)
            self._clear()
            names = [path.name for path in self._folder.iterdir()]
        steps = {int(match[1]) for name in names if (match := re.fullmatch(r"step-([0-9]+)", name))}
        return sorted(step for step in steps if self.path(step).name in names)

    def _clear(self) -> None:
        for stale in (self._partial, self._removed):
            shutil.rmtree(stale, ignore_errors=True)

    def _set_aside(self, step: int) -> Path:
        aside = self.path(step).with_suffix(".damaged")
        shutil.rmtree(aside, ignore_errors=True)
        with plain_errors(aside):
            return self.path(step).rename(aside)

    def _commit(self, manifest: Manifest, checksums: dict[str, int]) -> None:
        with plain_errors(self._partial):
            replace(manifest, checksums=checksums).write(self._partial)
            flush_to_disk([self._partial])
            self._partial.rename(self.path(manifest.step))
            flush_to_disk([self._folder])
