"""The guides, followed in an empty folder. training/test_tutorial.py runs the one on fine-tuning."""

import json
import re
import runpy
import sys
from contextlib import redirect_stdout
from io import StringIO
from unittest.mock import patch

import pytest
from safetensors.torch import load_file

import autopar
from autopar.launch.starting import run_ranks
from tests.helpers import ROOT
from tests.helpers.commands import run_command
from tests.helpers.guides import commands_of, guide, save_files


def megatron_log(step_time_s, batch):
    """The lines of a few steps, with a made-up time, as Megatron prints them."""
    return "".join(
        f" iteration {step:8d}/   20000 | consumed samples: {batch * step:12d} |"
        f" elapsed time per iteration (ms): {1000 * step_time_s:.1f} | global batch size: {batch:5d} |\n"
        for step in range(1, 9)
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:train.log lacks the trainer")
def test_pre_training(tmp_path, monkeypatch, capfd):
    page = guide("pre-training.md")
    save_files(page, tmp_path)
    monkeypatch.chdir(tmp_path)
    *planning, calibrate, search_again = commands_of(page)
    for words in planning:
        run_command(capfd, *words)
    for script, started in (("train.sbatch", "train_megatron.sh"), ("titan.sbatch", "titan_torchtitan.py")):
        assert started in page and started.split(".")[0] in (tmp_path / script).read_text()
        assert "fineweb-edu" in (tmp_path / started).read_text()

    plan = autopar.load_job("plan.yaml")
    priced = autopar.estimate(plan)
    (tmp_path / "train.log").write_text(
        megatron_log(1.3 * priced.step_time_s, plan.training.global_batch_size)
    )
    run_command(capfd, *calibrate)
    best = json.loads(run_command(capfd, *search_again, "--json").out)["plans"][0]
    assert best["estimate"]["step_time_s"] > 1.1 * priced.step_time_s


def test_the_fine_tuning_guide_shows_the_example_files(tmp_path):
    shown = save_files(guide("fine-tuning.md"), tmp_path)
    for name in ("chat.jsonl", "full.yaml", "lora.yaml"):
        assert shown[name] == (ROOT / "examples/fine_tuning" / name).read_text()


def output_of_script(*words):
    with patch.object(sys, "argv", list(words)), redirect_stdout(StringIO()) as output:
        runpy.run_path(words[0], run_name="__main__")
    return output.getvalue()


@pytest.mark.slow
def test_your_own_model_and_loop(tmp_path, monkeypatch, capfd):
    page = guide("own-loop.md")
    save_files(page, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    printed = {words[0]: run_command(capfd, *words) for words in commands_of(page)}
    assert "Verified" in printed["apply"].out + printed["apply"].err

    # torchrun would listen on every interface, so autopar's own launcher starts the script's ranks.
    ((*_, ranks, script, plan),) = commands_of(page, "torchrun")
    output, *_ = run_ranks(output_of_script, int(ranks), script, plan, timeout_s=120)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert len(losses) == 10 and losses == sorted(losses, reverse=True) and losses[-1] < 0.8 * losses[0]
    saved = load_file(tmp_path / "trained/model.safetensors")
    whole = sys.modules["my_model"].Model().state_dict()
    assert {name: tensor.shape for name, tensor in saved.items()} == {
        name: whole[name].shape for name in whole
    }
