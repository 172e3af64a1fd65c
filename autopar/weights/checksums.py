"""Checkpoint files with checksums, which are verified before anything is read from them."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist

from autopar.config.files import write_atomically
from autopar.errors import AutoparError, InputError
from autopar.weights.distributed import write_shards
from autopar.weights.files import flush_to_disk
from autopar.weights.ranks import on_every_rank, own_rank
from autopar.weights.shards import Shard


class DamagedError(AutoparError):
    """A file is missing, or is not what was written."""


def write_checked(shards: list[Shard], folder: Path) -> dict[str, Any]:
    """Writes the ranks' shards through to the disk, and returns each file's checksum. Collective."""

    def own_checksums() -> dict[str, int | None]:
        """Return the checksums of the files that this rank wrote, which its node's page cache still has."""
        paths = [*folder.glob(f"__{own_rank()}_*"), *[folder / ".metadata"] * (own_rank() == 0)]
        with plain_errors(folder):
            flush_to_disk(paths)
        return {path.name: checksum_of(path) for path in paths}

    write_shards(shards, folder)
    return {name: checksum for own in on_every_rank(own_checksums) for name, checksum in own.items()}


def check_files(folder: Path, checksums: dict[str, int]) -> None:
    """Raises DamagedError on every rank unless all files are as they were written. Collective."""

    def check_own_share() -> None:
        for name in sorted(checksums)[own_rank() :: dist.get_world_size()]:
            if (found := checksum_of(folder / name)) != checksums[name]:
                raise DamagedError(f"{name} is {'missing' if found is None else 'not what was written'}")

    on_every_rank(check_own_share)


def write_manifest(path: Path, version: int, fields: dict[str, Any]) -> None:
    """Writes JSON that holds its own checksum."""
    tree = {"version": version} | fields
    write_atomically(path, json.dumps(tree | {"checksum": _own_checksum(tree)}, indent=1))


def read_manifest(path: Path, newest_version: int) -> dict[str, Any]:
    try:
        tree = json.loads(path.read_bytes())
        is_newer, stated = tree["version"] > newest_version, tree.pop("checksum", None)
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, RecursionError):
        raise DamagedError(f"{path.name} is missing or unreadable") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if is_newer:
        raise InputError(f"{path.parent} has format {tree['version']}, from a later autopar; upgrade it")
    if stated != _own_checksum(tree):
        raise DamagedError(f"{path.name} is not what was written")
    return tree


@contextmanager
def plain_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AutoparError(f"{error.filename or path}: {error.strerror}") from None


def _own_checksum(tree: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(tree).encode())


def checksum_of(path: Path) -> int | None:
    """Returns a file's CRC-32, or None if it is missing."""
    checksum = 0
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                checksum = zlib.crc32(block, checksum)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise AutoparError(f"cannot read {path}: {error.strerror}") from None
    return checksum
