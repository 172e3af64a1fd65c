"""Real ranks that run out of memory, and go on under a safer plan."""

import sys

import pytest

from autopar.config.loading import load_job, with_values
from autopar.hardware.calibration import Calibration
from autopar.search.study.stored import StoredStudy
from tests.helpers import save_job, tiny
from tests.helpers.commands import run_command, torchrun_agents
from tests.helpers.runs import SMALL, column, metrics, run_job

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps are set through /proc")

# A micro-batch of 16 rows has 64 MiB of logits, and one of a single row has 4.
WIDE = tiny("llama", **SMALL | {"vocab_size": 16384, "num_hidden_layers": 1})
SHAPE = {"seq_len": 64, "global_batch_size": 32, "checkpoint_every": 2, "optimizer__eps": 1e-5}
SHAPE |= {"data": {"synthetic": True}}
PLAN = {"dp_size": 2, "tp_size": 1, "cp_size": 1, "pp_size": 1}


def wide_job(out, plan=PLAN, **values):
    job = run_job(out, WIDE, plan, **{key: value for key, value in SHAPE.items() if key != "data"} | values)
    return with_values(job, {"data": SHAPE["data"], "model.module": "tests.helpers.mishaps"})


def searched_plan(path, **values):
    """A plan file as `apply` writes it, from a job that let the search choose the micro-batch alone."""
    chosen = {"training.micro_batch_size": 16}
    record = {"search__chosen": chosen, "search__among": {"training.micro_batch_size": [1, 16]}}
    job = wide_job(path.with_name("out"), micro_batch_size=16, **record, **values)
    save_job(with_values(job, {"accelerator.recompute": "none", "codegen": True}), path)
    return path


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    from autopar.training.loop import train

    out = tmp_path_factory.mktemp("unbroken") / "out"
    train(wide_job(out, {}, micro_batch_size=8))
    return pytest.approx(column(metrics(out)), abs=1e-4)


def test_one_local_rank_s_failed_allocation_steps_all_down(tmp_path, capfd, monkeypatch, unbroken):
    plan, out = searched_plan(tmp_path / "plan.yaml"), tmp_path / "out"
    out.mkdir()
    (out / "safer-plan.yaml").write_text("mine")
    text = plan.read_text()
    monkeypatch.setenv("MISHAP", "cap 1 4")
    said = run_command(capfd, "train", plan).err
    assert "Stepping down, because rank 1 ran out of memory in step 4" in said and "Traceback" not in said
    assert "Resuming after step 2" in said and column(metrics(out)) == unbroken
    assert load_job(out / "safer-plan-2.yaml").training.micro_batch_size == 1
    assert plan.read_text() == text and (out / "safer-plan.yaml").read_text() == "mine"
    run_command(capfd, "codegen", "check", plan)

    # The cap comes in the second step after resuming, because the first one also starts threads.
    monkeypatch.setenv("MISHAP", "cap 1 6")
    said = run_command(capfd, "train", plan, "--set", "training.steps=6").err
    assert "Not taking" in said and "Stepping down" not in said and len(metrics(out)) == 6


def test_two_nodes_under_torchrun_step_down_together(tmp_path, unbroken):
    plan = searched_plan(tmp_path / "plan.yaml", cluster__nodes=2, cluster__devices_per_node=1)
    logs = [tmp_path / f"{node}.log" for node in range(2)]
    with torchrun_agents(plan, {"MISHAP": "cap 1 4"}, logs) as agents:
        statuses = [agent.wait(600) for agent in agents]
    said = "".join(log.read_text() for log in logs)
    assert statuses == [0, 0] and said.count("Stepping down, because rank 1 ran out of memory") == 1, said
    assert "Resuming after step 2" in said and "error" not in said.replace("RuntimeError", ""), said
    assert column(metrics(tmp_path / "out")) == unbroken


def test_a_run_over_the_job_s_cap_steps_down_and_its_study_learns_of_both_plans(tmp_path, capfd, unbroken):
    out, path, plan = tmp_path / "out", tmp_path / "job.yaml", tmp_path / "plans" / "plan.yaml"
    # This calibration prices the logits at next to nothing, so the search takes a plan that is too large.
    Calibration(device="cpu", engine="torch", factors={"logits": 0.05}).save(tmp_path / "wrong.yaml")
    values = {"cluster__memory_gib": 0.1, "cluster__calibration": str(tmp_path / "wrong.yaml")}
    save_job(wide_job(out, micro_batch_size=[1, 16], steps=4, **values), path)
    storage = ("--storage", tmp_path / "studies")
    run_command(capfd, "apply", path, *storage, "-o", plan, "--no-verify")
    assert load_job(plan).training.micro_batch_size == 16

    said = run_command(capfd, "train", plan).err
    assert "in step 1: it held" in said and "not recorded" not in said and column(metrics(out)) == unbroken
    ran, failed = StoredStudy(load_job(path), None, str(storage[1])).measured()
    assert (failed.job.training.micro_batch_size, failed.measurement.status) == (16, "oom")
    assert ran.measurement.peak_memory_gib == max(column(metrics(out), "peak_memory_gib")) < 0.1
    assert ran.measurement.step_time_s == pytest.approx(sum(column(metrics(out), "step_time_s")[2:]) / 2)
    run_command(capfd, "apply", path, *storage, "-o", plan, "--no-verify")
    assert load_job(plan).training.micro_batch_size == 1
