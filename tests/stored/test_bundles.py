"""One job's bundle in format 1, edited by hand amid a run, and in format 2. The folders never change."""

import json
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest

import autopar
from autopar.codegen.bundle import KeptFileError, bundle_of
from tests.helpers.commands import run_command
from tests.helpers.runs import column, metrics

STORED, FILE = Path(__file__).parent, Path("generated/job/modeling.py")
pytestmark = pytest.mark.skipif(
    version("transformers") != "5.27.1", reason="a bundle is stale under any other Transformers than its own"
)


@pytest.fixture(autouse=True)
def release(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "v1-preset", tmp_path / "copy"))


def assert_resumes_with_the_edit(capfd):
    edited = FILE.read_text()
    run_command(capfd, "train", "job.yaml")
    assert Path("ran").exists() and FILE.read_text() == edited
    unbroken = [json.loads(line) for line in Path("unbroken.jsonl").read_text().splitlines()]
    for key in ("loss", "grad_norm"):
        assert column(metrics(Path("run")), key) == pytest.approx(column(unbroken[2:], key), rel=1e-5)


def test_an_edit_of_format_1_runs_although_the_preset_and_the_generated_code_have_changed(capfd):
    with pytest.warns(autopar.AutoparWarning, match="edited by hand.*no `entries`"):
        assert_resumes_with_the_edit(capfd)


def test_an_edit_of_format_2_runs_in_a_run_that_keeps_its_earlier_preset(capfd):
    shutil.copytree(STORED / "v2-bundle/generated", "generated", dirs_exist_ok=True)
    assert json.loads(FILE.with_name("metadata.json").read_text())["version"] == 2
    FILE.write_text(f"{FILE.read_text()}\nopen('ran', 'w').close()\n")
    with pytest.warns(autopar.AutoparWarning, match="do not see the edit$"):
        assert_resumes_with_the_edit(capfd)


@pytest.mark.parametrize("change", ["accelerator.recompute=full", "training.precision=bf16"])
def test_an_edit_of_format_1_is_refused_for_a_changed_job(change):
    with pytest.raises(KeptFileError, match="the job changed"):
        bundle_of(autopar.load_job("job.yaml", [change])).to_run()
