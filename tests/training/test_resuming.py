"""A run that began under other defaults keeps them."""

import json
import shutil
from pathlib import Path

import pytest

from tests.helpers.commands import run_command
from tests.helpers.runs import column, metrics


@pytest.fixture(autouse=True)
def old_run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "copy"))


def test_a_format_1_run_keeps_its_random_weights_synthetic_rows_and_preset_through_two_resumes(capfd):
    run_command(capfd, "train", "job.yaml", "--set", "training.steps=3")
    run_command(capfd, "train", "job.yaml")
    unbroken = [json.loads(line) for line in Path("unbroken.jsonl").read_text().splitlines()]
    for key in ("loss", "grad_norm"):
        assert column(metrics(Path("run")), key) == pytest.approx(column(unbroken[2:], key), rel=1e-5)
    assert json.loads(Path("run/final/config.json").read_text())["rms_norm_eps"] == 1e-6


def test_the_same_job_is_refused_as_a_new_run_and_another_model_as_a_resume(capfd):
    assert (
        "model.weights"
        in run_command(capfd, "train", "job.yaml", "--set", "training.output_dir=new", status=2).err
    )
    other = "model.pretrained_model_name_or_path=llama-3.1-8b"
    assert "belongs to another run" in run_command(capfd, "train", "job.yaml", "--set", other, status=2).err


def test_a_format_1_run_of_a_vision_model_goes_on_without_its_rows_images(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1_images"), tmp_path / "vision"))
    run_command(capfd, "train", "job.yaml")
    unbroken = [json.loads(line) for line in Path("unbroken.jsonl").read_text().splitlines()]
    for key in ("loss", "grad_norm"):
        assert column(metrics(Path("run")), key) == pytest.approx(column(unbroken[2:], key), rel=1e-5)


def test_a_reference_model_is_refused_before_any_step(capfd):
    refused = run_command(capfd, "train", "job.yaml", "--set", "training.reference_model=true", status=2)
    assert "reference_model is for a loop of your own" in refused.err
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000002"]
