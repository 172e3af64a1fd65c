"""The four ModelSpec hooks, through the example that users are shown."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

import autopar
from autopar.launch.starting import run_ranks
from autopar.parallel.model import internals_of
from autopar.verify.reference import plain_backward, probe_batch, probe_model
from autopar.weights.shards import local_of
from tests.helpers import ROOT
from tests.helpers.commands import run_command
from tests.helpers.ranks import cpu_job, errors_of, mismatches
from tests.helpers.runs import column, final_weights, metrics

EXAMPLE = {"name": "own-model", "module": str(ROOT / "examples" / "own_model.py")}
LIMIT = 1e-3


def test_hooked_and_plain_models_match_one_process():
    jobs = {
        "both hooks": cpu_job(None, model=EXAMPLE, tp=2, pp=2, pp_schedule="zbv"),
        "a hook under FSDP2": cpu_job(None, model=EXAMPLE, tp=2, dp=2, recompute="full"),
        "no hooks": cpu_job(None, model={"name": "plain", "module": "tests.helpers.plain_model"}, tp=2, pp=2),
    }
    assert {key: mismatches(errors) for key, errors in errors_of(jobs).items()} == {key: {} for key in jobs}


def test_the_example_job_trains_as_the_docs_say(tmp_path, monkeypatch, capfd):
    for name in ("examples/own_model.yaml", "studies/counting.jsonl"):
        (tmp_path / name).parent.mkdir()
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "examples/own_model.py").symlink_to(EXAMPLE["module"])  # a copy would register a second time
    monkeypatch.chdir(tmp_path)
    commands = re.findall(r"^scripts/autopar (.*own.*)$", (ROOT / "docs/models.md").read_text(), re.MULTILINE)
    short = {"search": [], "apply": ["--no-verify"], "train": ["--set", "training.steps=3"]}
    for words in map(str.split, commands):
        run_command(capfd, *words, *short.pop(words[0]))
    (log,) = tmp_path.rglob("metrics.jsonl")
    first, _, last = column(metrics(log.parent))
    assert last < first - 0.3 and "blocks.0.q.weight" in final_weights(log.parent)


def test_an_axis_that_the_spec_does_not_list_is_refused():
    with pytest.raises(autopar.InputError, match="does not list cp in supported_axes"):
        autopar.estimate(cpu_job(None, model=EXAMPLE, cp=2))


def clip_and_save(job, folder):
    model, batch = autopar.parallelize(job, probe_model(job)), probe_batch(job, 256, is_packed=False)
    loss, norm = model.forward_backward(batch), model.clip_grad_norm(LIMIT)
    model.save_pretrained(folder)
    return {
        "figures": (loss, norm),
        "largest": max(float(local_of(parameter.grad).abs().max()) for parameter in model.parameters()),
        "stage": type(internals_of(model).stages[0].model),
        "split": {s.name.split(".")[-2] for s in internals_of(model).shards if isinstance(s.tensor, DTensor)},
    }


def test_each_hook_takes_effect(tmp_path):
    job, folder = cpu_job(None, model=EXAMPLE, tp=2, pp=2), tmp_path / "saved"
    ranks = run_ranks(clip_and_save, 4, job, folder, timeout_s=120)
    plain = probe_model(job)
    loss = plain_backward(plain, probe_batch(job, 256, is_packed=False))
    norm = float(torch.nn.utils.get_total_norm([parameter.grad for parameter in plain.parameters()]))
    for found in ranks:
        assert found["figures"] == pytest.approx((loss, norm), rel=1e-5)
        assert found["largest"] == pytest.approx(LIMIT)
        assert found["stage"] is torch.nn.Sequential
        assert found["split"] == {"q", "k", "v", "o", "up", "down"}
    expected = {name.replace("layers.", "blocks."): tensor for name, tensor in plain.state_dict().items()}
    torch.testing.assert_close(load_file(folder / "model.safetensors"), expected, rtol=0, atol=0)
