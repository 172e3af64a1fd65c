"""The file that says which step of which run a checkpoint, or a trained model, holds."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from autopar.errors import AutoparError
from autopar.training.identity import CHECKPOINT_FORMAT_VERSION, Beginning, Identity
from autopar.weights.checksums import DamagedError as DamagedError
from autopar.weights.checksums import read_manifest, write_manifest

MANIFEST_FILE = "autopar.json"
_FORMAT_1 = Beginning(format=1, rows_version=1, date=None)


@dataclass(frozen=True)
class Manifest:
    step: int
    identity: Identity
    scalars: dict[str, Any] = field(default_factory=dict)
    checksums: dict[str, int] = field(default_factory=dict)  # CRC-32, by file

    def write(self, folder: Path) -> None:
        write_manifest(folder / MANIFEST_FILE, CHECKPOINT_FORMAT_VERSION, asdict(self))

    @staticmethod
    def remove(folder: Path) -> None:
        try:
            (folder / MANIFEST_FILE).unlink(missing_ok=True)
        except OSError as error:
            raise AutoparError(f"cannot remove {folder / MANIFEST_FILE}: {error.strerror}") from None

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        tree = read_manifest(folder / MANIFEST_FILE, CHECKPOINT_FORMAT_VERSION)
        stored = tree["identity"]
        beginning = Beginning(**stored["beginning"]) if tree["version"] > 1 else _FORMAT_1
        return cls(
            tree["step"],
            Identity(stored["fixed"], stored["free"], beginning),
            tree["scalars"],
            tree["checksums"],
        )
