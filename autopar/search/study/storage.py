"""Where studies are kept: a journal file that survives a kill at any moment, or a database."""

import json
import os
import random
import re
import time
import warnings
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import optuna
from filelock import Timeout
from optuna.exceptions import ExperimentalWarning
from optuna.storages import BaseStorage, InMemoryStorage, JournalStorage, get_storage
from optuna.storages.journal import BaseJournalBackend

from autopar.errors import AutoparError, InputError, one_line
from autopar.graph.cache import digest
from autopar.search.study.locks import TIMEOUT_S, JournalLock

DEFAULT_FOLDER = "studies"
IN_MEMORY = "memory"
_SCHEMA_ATTEMPTS = 30
# How databases refuse the loser, when two workers create the tables at once
_LOST_RACE = re.compile("already exists|duplicate|unique constraint|deadlock|is locked", re.IGNORECASE)
# libpq's key=value form, a URL that lacks a slash, or a user and a password before a host.
_DATABASE_ADDRESS = re.compile(
    r"(pass(word|wd)|pwd)\s*=|^\s*(host|hostaddr|dbname|user|service)\s*=.*\s\w+\s*="
    r"|^\s*(postgres|mysql|mariadb|mssql|oracle|sqlite)[\w+]*(:|//)|:[^/]*@",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"(://[^:/@\s]*:)([^?]*|.*)(?=@)")
# odbc_connect, dsn and conninfo hold a whole escaped address, which may have a password in it.
_QUERY_SECRET = re.compile(
    r"([?&;][^=&;]*(?:pass|pwd|secret|token|key|odbc_connect|dsn|conninfo)[^=&;]*=)([^&]*)", re.IGNORECASE
)
_FIRST_BYTES = b'{"op_code"'
_CHECKSUM = "crc32"


class Journal(BaseJournalBackend):
    """Optuna's journal format, with checksums, and under a lock that a kill does not leave shut."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = JournalLock(path)
        self._lines_read = self._bytes_read = 0

    def read_logs(self, log_number_from: int) -> Iterator[dict[str, Any]]:
        if log_number_from < self._lines_read:
            self._lines_read = self._bytes_read = 0
        *lines, unended = self._unread().split(b"\n")  # the last is being written, or was torn by a kill
        first = (*lines, unended)[0][: len(_FIRST_BYTES)]
        if not self._bytes_read and not _FIRST_BYTES.startswith(first):
            raise InputError(f"{self.path} is not a journal; choose another place with --storage")
        for line in lines:
            entry = self._parse(line)
            self._lines_read, self._bytes_read = self._lines_read + 1, self._bytes_read + len(line) + 1
            if self._lines_read > log_number_from:
                yield entry

    def _unread(self) -> bytes:
        """In one read, since a writer may replace a torn line between two."""
        size = self._size() - self._bytes_read
        if not size:
            return b""
        with self.path.open("rb", buffering=0) as file:
            file.seek(self._bytes_read)
            return file.read(size)

    def _size(self) -> int:
        size = self.path.stat().st_size if self.path.exists() else 0
        if size < self._bytes_read:
            raise AutoparError(f"the study {self.path} was deleted or cut short while in use; run this again")
        return size

    def _parse(self, line: bytes) -> dict[str, Any]:
        try:
            entry = json.loads(line)
        except ValueError:
            entry = None
        is_entry = isinstance(entry, dict) and "op_code" in entry
        # Optuna's own tools write lines without a checksum.
        if not is_entry or (_CHECKSUM in entry and line != _line(entry, self._lines_read)):
            raise InputError(
                f"the study {self.path} is damaged at line {self._lines_read + 1}. Delete that line "
                "and those after it to keep the earlier trials, or start another study with --study NAME."
            )
        return entry

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with self.locked():
            unread = self._unread()
            first = self._lines_read + unread.count(b"\n")
            text = b"".join(_line(entry, number) + b"\n" for number, entry in enumerate(logs, first))
            with self.path.open("ab") as file:
                if unread and not unread.endswith(b"\n"):
                    file.truncate(self._bytes_read + unread.rfind(b"\n") + 1)
                file.write(text)

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            if not self._bytes_read:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._lock.held():
                yield
        except Timeout as error:
            raise AutoparError(f"another process has held {error.lock_file} for {TIMEOUT_S} s") from None
        except OSError as error:
            raise InputError(
                f"cannot write the study {self.path}: {error.strerror}. Choose another place with --storage."
            ) from None


class _JournalStorage(JournalStorage):
    def __init__(self, path: Path) -> None:
        self.journal = Journal(path)
        super().__init__(self.journal)


def exclusively(storage: BaseStorage) -> AbstractContextManager[None]:
    """Keeps other writers out of a journal for several steps. Optuna's databases offer no such lock."""
    return storage.journal.locked() if isinstance(storage, _JournalStorage) else nullcontext()


def _line(entry: dict[str, Any], number: int) -> bytes:
    """Its checksum starts from its number, so that a missing line shows too."""
    body = json.dumps({key: entry[key] for key in entry if key != _CHECKSUM}, separators=(",", ":")).encode()
    return b'%s,"%s":%d}' % (body[:-1], _CHECKSUM.encode(), zlib.crc32(body, number))


def _check_location(location: str) -> None:
    """A mistyped database address must neither become a folder's name nor be quoted in a message."""
    if "://" not in location and _DATABASE_ADDRESS.search(location):
        raise InputError(
            "--storage looks like a database address, but is no URL; "
            "write it as postgresql://USER:PASSWORD@HOST/DATABASE"
        )
    if re.search(r"://[^@]*@[^?]*@", location):
        raise InputError("--storage has two @ signs; write one within a user's name or a password as %40")


def journal_path(location: str | None, study_name: str) -> Path | None:
    """None for a database or for memory."""
    _check_location(location or "")
    if location == IN_MEMORY or "://" in (location or ""):
        return None
    place = Path(location or DEFAULT_FOLDER).expanduser()
    if location and (place.is_file() or place.suffix in (".journal", ".log")):
        return place
    plain = re.sub(r"[^\w.-]+", "_", study_name, flags=re.ASCII).strip(".")[:100]
    return place / f"{plain if plain == study_name else f'{plain}-{digest(study_name)[:8]}'}.journal"


def journals_in(location: str | None) -> list[Path]:
    """Of a location that is no database."""
    place = Path(location or DEFAULT_FOLDER).expanduser()
    return [place] if place.is_file() else sorted(path for path in place.glob("*.journal") if path.is_file())


def is_missing_database(url: str) -> bool:
    """SQLite would make the file."""
    found = re.fullmatch(r"sqlite(\+\w+)?:///([^?%]+)", url)
    return found is not None and not Path(found[2]).exists()


def open_storage(location: str | None, study_name: str) -> BaseStorage:
    """`location` is a database URL, a journal file, a folder of journals, or `memory`."""
    if path := journal_path(location, study_name):
        try:
            return _JournalStorage(path)
        except InputError:
            raise
        except (OSError, KeyError, TypeError, ValueError, AssertionError) as error:
            raise InputError(
                f"cannot read the study {path} ({one_line(error)}); start another with --study NAME"
            ) from error
    if location == IN_MEMORY:
        return InMemoryStorage()
    assert location
    with database_errors(location):
        try:
            return _open_database(location)
        except ValueError:  # Its text quotes the part of the URL that was taken for a port.
            raise InputError(
                f"--storage {shown(location)} is no valid URL; check its port, and escape its password"
            ) from None
        except ImportError as error:
            cause = one_line(error.__cause__ or error)
            raise InputError(
                f"--storage {shown(location)} needs a database driver ({cause}). "
                "For PostgreSQL, run: pip install 'psycopg[binary]'"
            ) from error


def _open_database(url: str) -> BaseStorage:
    if find_spec("psycopg"):  # SQLAlchemy before 2.1 would look for psycopg2
        url = re.sub("^postgres(ql)?://", "postgresql+psycopg://", url)
    for _ in range(_SCHEMA_ATTEMPTS - 1):
        try:
            return get_storage(url)  # wrapped in the cache that a study uses
        except Exception as error:
            if not _LOST_RACE.search(f"{error} {error.__cause__}"):
                raise
        time.sleep(random.SystemRandom().uniform(0.02, 0.2))
    return get_storage(url)


@contextmanager
def database_errors(location: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        origin = type(error).__module__.partition(".")[0]
        if origin != "sqlalchemy" and type(error).__name__ != "StorageInternalError":
            raise
        cause = one_line(getattr(error, "orig", None) or error.__cause__ or error)
        for secret in _secrets(location or ""):
            cause = cause.replace(secret, "***")
        raise InputError(f"cannot use --storage {shown(location or '')}: {shown(cause)}") from None


@contextmanager
def quiet_optuna() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.filterwarnings("ignore", ".*(set_metric_names|constraint)", ExperimentalWarning)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)


def _secrets(location: str) -> list[str]:
    matches = (*_URL_PASSWORD.finditer(location), *_QUERY_SECRET.finditer(location))
    return [spelling for match in matches if match[2] for spelling in (match[2], unquote(match[2]))]


def shown(location: str) -> str:
    """The location with every secret in it hidden."""
    return _URL_PASSWORD.sub(r"\1***", _QUERY_SECRET.sub(r"\1***", os.fspath(location)))
