"""Run a command beside a private PostgreSQL server: postgres.py COMMAND ...

The server listens only on a socket in a temporary folder, and ends with the command. The command finds
its URL in AUTOPAR_TEST_POSTGRES.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

VARIABLE = "AUTOPAR_TEST_POSTGRES"


def programs() -> Path | None:
    """Debian keeps them off the PATH."""
    found = shutil.which("pg_ctl") or max(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), default=None)
    return Path(found).resolve().parent if found else None


@contextmanager
def server() -> Iterator[str | None]:
    """Its URL, or None where PostgreSQL is not installed."""
    folder = programs()
    if VARIABLE in os.environ or folder is None:
        yield os.environ.get(VARIABLE)
        return
    with tempfile.TemporaryDirectory(
        prefix="autopar-postgres-", dir="/tmp"
    ) as home:  # sockets need short paths
        owner: dict[str, Any] = {}
        if os.geteuid() == 0:  # which the server refuses to run as
            owner = {"user": "postgres", "group": "postgres", "extra_groups": []}
            shutil.chown(home, "postgres", "postgres")

        def run(program: str, *arguments: str) -> None:
            command = [str(folder / program), "-D", f"{home}/data", *arguments]
            subprocess.run(command, check=True, cwd=home, stdout=subprocess.DEVNULL, **owner)

        run("initdb", "--auth=trust", "--username=autopar", "--no-sync", "--no-locale", "--encoding=UTF8")
        run("pg_ctl", "start", "-l", f"{home}/log", "-o", f"-c listen_addresses= -c fsync=off -k {home}")
        before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            yield f"postgresql://autopar@/postgres?host={home}"
        finally:
            signal.signal(signal.SIGTERM, before)
            run("pg_ctl", "stop", "-m", "immediate")


def new_database(url: str) -> str:
    """The URL of an empty one, on the server of `url`."""
    import psycopg

    name = f"autopar_{uuid.uuid4().hex}"
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    place, mark, options = url.partition("?")
    return f"{place.rpartition('/')[0]}/{name}{mark}{options}"


if __name__ == "__main__":
    with server() as found:
        if found is None:
            print("PostgreSQL is not installed, so its tests will skip", file=sys.stderr)
        status = subprocess.call(sys.argv[1:], env=os.environ | ({VARIABLE: found} if found else {}))
    sys.exit(status)
