import json
import shlex
import sys

import pytest
import yaml

import autopar
from autopar.measuring import launching
from autopar.measuring.launching import run_timed, runner_for
from tests.helpers import job, job_tree, tiny
from tests.helpers.commands import run_command

CPU = {"device": "cpu", "devices_per_node": 2}
TRAINING = {"seq_len": 16, "global_batch_size": 2, "precision": "fp32"}
SMALL = tiny("llama", num_hidden_layers=1)


def test_the_command_times_a_plan_and_records_its_expert_skew(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny("qwen3_moe", num_hidden_layers=1)
    tree = job_tree(model, cluster=CPU, training=TRAINING, accelerator={"ep_size": 2})
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(tree))
    found = json.loads(run_command(capfd, "measure", "job.yaml", "--runs", 1, "--steps", 2, "--json").out)
    (plan,) = found["plans"]
    assert plan["measured"]["status"] == "ok" and 1 < plan["measured"]["expert_skew"] <= 2
    assert autopar.Calibration.load("job.measured.yaml").runs == 1
    assert "1 measured, 0 of them now" in run_command(capfd, "measure", "job.yaml", "--runs", 1).out


@pytest.mark.parametrize(
    ("mishap", "status", "reason"),
    [
        ("exhaust", "oom", "rank 1: RuntimeError"),
        ("kill", "crash", "rank 1 was ended by SIGKILL"),
        ("hang", "hang", "rank 1 hung in sleep_for_ever"),
    ],
)
def test_failures_are_told_apart(monkeypatch, mishap, status, reason):
    monkeypatch.setenv("MISHAP", f"{mishap} 1 1")
    training = TRAINING | {"timeout_s": 5 if mishap == "hang" else 120}
    found = run_timed(
        job(SMALL, model={"module": "tests.helpers.mishaps"}, cluster=CPU, training=training), 1
    )
    assert found.status == status and reason in found.reason


def test_a_cpu_rank_over_its_share_is_out_of_memory():
    assert run_timed(job(SMALL, cluster=CPU | {"memory_gib": 1e-4}, training=TRAINING), 1).status == "oom"


def test_a_launcher_that_starts_no_rank_blames_no_plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    planned = job(cluster={"nodes": 3})
    launcher = shlex.join([sys.executable, "-c", "raise SystemExit('no {nodes} nodes')"])
    with pytest.raises(autopar.AutoparError, match=r"(?s)nothing is recorded.*no 3 nodes"):
        runner_for(planned, 1, launcher)(planned)


def test_ranks_that_all_freeze_have_hung(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(launching, "_START_S", 2)
    monkeypatch.setattr(launching, "ROLL_CALL_S", 0)
    frozen = ["sh", "-c", 'touch "$3/started"; exec sleep 600', "launcher"]
    assert run_timed(job(training={"timeout_s": 0.01}), 1, frozen).status == "hang"
