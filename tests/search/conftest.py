import os

import pytest

from scripts import postgres


@pytest.fixture
def journal(tmp_path):
    return str(tmp_path / "s.journal")


@pytest.fixture(params=["journal", "postgres"])
def storage(request, tmp_path, journal):
    if request.param != "postgres":
        return journal if request.param == "journal" else f"sqlite:///{tmp_path}/s.db"
    if postgres.VARIABLE not in os.environ:
        pytest.skip("needs a PostgreSQL server: scripts/python scripts/postgres.py scripts/test")
    return postgres.new_database(os.environ[postgres.VARIABLE])
