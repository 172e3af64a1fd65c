import json

import pytest
import yaml

from tests.helpers import job_tree
from tests.helpers.commands import run_command


@pytest.fixture
def command(capfd, tmp_path, monkeypatch):
    """Runs `autopar NAME job.yaml WORDS` in an empty folder. Keywords are the job's sections."""
    monkeypatch.chdir(tmp_path)

    def run(name, *words, status=0, **sections):
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(job_tree(**sections)))
        printed = run_command(capfd, name, "job.yaml", *words, status=status)
        return printed.err if status else json.loads(printed.out) if "--json" in words else printed.out

    return run
