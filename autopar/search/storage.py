"""Where studies are kept: a journal file that survives a kill at any moment, or a database."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from optuna.storages import BaseStorage, InMemoryStorage, JournalStorage, get_storage
from optuna.storages.journal import BaseJournalBackend

from autopar.errors import AutoparError, InputError, one_line
from autopar.graph.cache import digest

DEFAULT_FOLDER = "studies"
IN_MEMORY = "memory"
_LOCK_TIMEOUT_S = 60
_FIRST_BYTES = b'{"op_code"'


class Journal(BaseJournalBackend):
    """Optuna's journal format, under a lock that the system frees when its holder dies."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = FileLock(f"{path}.flock", timeout=_LOCK_TIMEOUT_S)
        self._lines_read = self._bytes_read = 0

    def read_logs(self, log_number_from: int) -> Iterator[dict[str, Any]]:
        if log_number_from < self._lines_read:
            self._lines_read = self._bytes_read = 0
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(self._bytes_read)
            for line in file:
                if not self._bytes_read and not _FIRST_BYTES.startswith(line[: len(_FIRST_BYTES)]):
                    raise InputError(f"{self.path} is not a journal; choose another place with --storage")
                if not line.endswith(b"\n"):  # being written, or torn by a kill
                    return
                entry = self._parse(line)
                self._lines_read, self._bytes_read = self._lines_read + 1, self._bytes_read + len(line)
                if self._lines_read > log_number_from:
                    yield entry

    def _parse(self, line: bytes) -> dict[str, Any]:
        try:
            entry = json.loads(line)
        except ValueError:
            entry = None
        if not isinstance(entry, dict) or "op_code" not in entry:
            raise InputError(
                f"the study {self.path} is damaged at line {self._lines_read + 1}. Delete that line "
                "and those after it to keep the earlier trials, or start another study with --study NAME."
            )
        return entry

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        text = "".join(json.dumps(entry, separators=(",", ":")) + "\n" for entry in logs)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._lock, self.path.open("ab+") as file:
                file.seek(self._bytes_read)
                unread = file.read()
                if not unread.endswith(b"\n") and unread:
                    file.truncate(self._bytes_read + unread.rfind(b"\n") + 1)
                file.write(text.encode())
        except Timeout:
            raise AutoparError(
                f"another process has held {self._lock.lock_file} for {_LOCK_TIMEOUT_S} s"
            ) from None
        except OSError as error:
            raise InputError(
                f"cannot write the study {self.path}: {error.strerror}. Choose another place with --storage."
            ) from None


def journal_path(location: str | None, study_name: str) -> Path | None:
    """None for a database or for memory."""
    if location == IN_MEMORY or "://" in (location or ""):
        return None
    place = Path(location or DEFAULT_FOLDER).expanduser()
    if location and (place.is_file() or place.suffix in (".journal", ".log")):
        return place
    plain = re.sub(r"[^\w.-]+", "_", study_name, flags=re.ASCII).strip(".")[:100]
    return place / f"{plain if plain == study_name else f'{plain}-{digest(study_name)[:8]}'}.journal"


def open_storage(location: str | None, study_name: str) -> BaseStorage:
    """`location` is a database URL, a journal file, a folder of journals, or `memory`."""
    if path := journal_path(location, study_name):
        try:
            return JournalStorage(Journal(path))
        except (OSError, KeyError, TypeError, AssertionError) as error:
            raise InputError(
                f"cannot read the study {path} ({one_line(error)}); start another with --study NAME"
            ) from error
    if location == IN_MEMORY:
        return InMemoryStorage()
    assert location
    with database_errors(location):
        try:
            return get_storage(location)  # wrapped in the cache that a study uses
        except ImportError as error:
            cause = one_line(error.__cause__ or error)
            raise InputError(
                f"--storage {shown(location)} needs a database driver ({cause}). "
                "For PostgreSQL, run: pip install 'psycopg[binary]'"
            ) from error


@contextmanager
def database_errors(location: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        origin = type(error).__module__.partition(".")[0]
        if origin != "sqlalchemy" and type(error).__name__ != "StorageInternalError":
            raise
        cause = one_line(getattr(error, "orig", None) or error.__cause__ or error)
        raise InputError(f"cannot use --storage {shown(location or '')}: {shown(cause)}") from error


def shown(location: str) -> str:
    """Without its password."""
    return re.sub(r"(://[^:/@\s]*:)\S*@", r"\1***@", os.fspath(location))
