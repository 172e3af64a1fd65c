import os
import shutil
import subprocess

import pytest
import yaml
from torch.distributed.run import parse_args

from autopar.launch import time_limit
from autopar.launch.slurm import slurm_script
from tests.helpers import ROOT, job, job_tree, save_job
from tests.helpers.commands import run_command
from tests.helpers.runs import column, metrics, run_job, saved_steps

STAND_INS = {
    "scontrol": r"printf 'first\nsecond\n'",
    "srun": 'shift; SLURM_NODEID=1 exec "$@"',
    "torchrun": r"""printf '%s\0' "${PYTHONPATH:-}" "$@" """,
}


def stand_in(folder, **commands):
    """A PATH on which these shell lines take the commands' place."""
    for name, body in commands.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


def submitted(script, *arguments):
    """What the second node's torchrun is given: its PYTHONPATH, and its arguments."""
    environment = {"PATH": stand_in(script.parent, **STAND_INS), "SLURM_JOB_NODELIST": "both"}
    words = subprocess.check_output(
        ["bash", script, *arguments], cwd=script.parent, env=environment, text=True
    )
    path, *given = words.split("\0")[:-1]
    given = parse_args(given)
    assert (given.nnodes, given.nproc_per_node, given.node_rank, given.master_addr) == ("2", "4", 1, "first")
    return path, ["-m"] * given.module + [given.training_script, *given.training_script_args]


def test_the_script_hands_torchrun_the_cluster_and_the_plans_path_as_text(tmp_path):
    plan, script = (
        tmp_path / 'it\'s $(touch made) `touch made` "a"\n#SBATCH --nodes=9.yaml',
        tmp_path / "run.sh",
    )
    script.write_text(slurm_script(job(cluster={"nodes": 2, "devices_per_node": 4}), plan, script))
    assert submitted(script)[1] == ["-m", "autopar", "train", str(plan), "--requeue"]
    assert not (tmp_path / "made").exists()
    header = script.read_text().split("\n\n")[0].splitlines()[1:]
    assert {"#SBATCH --nodes=2", "#SBATCH --gpus-per-node=4", "#SBATCH --requeue"} < set(header)
    assert all(len(line.split()) == 2 and line.startswith("#SBATCH --") for line in header)
    assert not any("--signal" in line for line in header)  # with a short limit, it would come at once


def test_the_script_gives_a_stopped_run_time_to_save(tmp_path):
    text = slurm_script(job(), tmp_path / "plan.yaml", tmp_path / "run.sh")
    path = stand_in(tmp_path, **STAND_INS | {"torchrun": 'echo "$TORCH_ELASTIC_SHUTDOWN_TIMEOUT"'})
    said = subprocess.check_output(["bash", "-c", text], env={"PATH": path, "SLURM_JOB_NODELIST": "both"})
    assert int(said) == time_limit.SAVE_S


@pytest.mark.parametrize("engine", ["megatron", "torchtitan"])
def test_the_script_starts_the_jobs_own_engine_or_nothing_is_written(tmp_path, capfd, engine):
    tree = job_tree(
        engine=engine,
        cluster={"device": "h100", "nodes": 2, "devices_per_node": 4},
        training={"global_batch_size": 8},
        accelerator={"dp_size": 8},
    )
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(tree))
    plan, script = tmp_path / "plan.yaml", tmp_path / "my run.sbatch"
    apply = (
        "apply",
        tmp_path / "job.yaml",
        "--storage",
        "memory",
        "--no-verify",
        "-o",
        plan,
        "--slurm",
        script,
    )
    said = run_command(capfd, *apply, "--set", "training.freeze=[model.norm]", status=2).err
    assert "training.freeze" in said and [path.name for path in tmp_path.iterdir()] == ["job.yaml"]

    run_command(capfd, *apply)
    (config,) = tmp_path.glob(f"my_run_{engine}.*")
    assert config.read_text().startswith(run_command(capfd, "export", plan, "--to", engine).out)
    path, command = submitted(script, "--mine", "a b")
    assert command[-2:] == ["--mine", "a b"]
    if engine == "megatron":
        assert command[0] == "pretrain_gpt.py" and "--num-layers" in command
    else:
        assert command[:-2] == ["-m", "torchtitan.train", "--module", config.stem, "--config", "plan"]
        assert path == str(tmp_path)
    config.write_text(config.read_text() + "# my data\n")
    assert "was edited" in run_command(capfd, *apply, status=2).err


@pytest.mark.parametrize(
    ("left", "limit", "step_s", "save_s", "is_near"),
    [
        ("9:58", "10:00", 5, 0, False),
        ("2:33", "10:00", 5, 0, True),
        ("11:00", "1-00:00:00", 5, 0, False),
        ("11:00", "1-00:00:00", 70, 0, True),
        ("11:00", "1-00:00:00", 5, 400, True),
        ("1:00:00", "2:00:00", 5, 400, False),
        ("UNLIMITED", "UNLIMITED", 1e6, 1e6, False),
    ],
)
def test_the_time_kept_for_saving_suits_the_limit(
    tmp_path, monkeypatch, left, limit, step_s, save_s, is_near
):
    monkeypatch.setenv("PATH", stand_in(tmp_path, squeue=f"echo {left} {limit}"))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert time_limit.read_time_limit().is_near(step_s, save_s) == is_near


def test_a_job_at_its_limit_saves_and_requeues_only_after_progress(tmp_path, monkeypatch, capfd):
    out, path, calls = tmp_path / "out", tmp_path / "job.yaml", tmp_path / "calls"
    save_job(run_job(out, plan={"dp_size": 2}, steps=2), path)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    assert "inside a Slurm batch job" in run_command(capfd, "train", path, "--requeue", status=2).err
    scontrol = f'echo "$@" $(ls {out}/checkpoints) >> {calls}'
    monkeypatch.setenv("PATH", stand_in(tmp_path, squeue="echo 1:00 10:00", scontrol=scontrol))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    for step in (1, 2):
        said = run_command(capfd, "train", path, "--requeue", status=1).err
        assert f"time limit after step {step} of 2" in said and "is requeued" in said
    run_command(capfd, "train", path, "--requeue")
    assert calls.read_text() == "requeue 7 step-00000001\nrequeue 7 step-00000001 step-00000002\n"
    assert column(metrics(out), "step") == [1, 2] and saved_steps(out) == ["1", "2"]
    assert (out / "final" / "model.safetensors").exists()


def test_apply_writes_the_script_but_never_over_the_job(tmp_path, capfd):
    study, storage = (
        shutil.copy(ROOT / "studies" / "tiny-cpu.yaml", tmp_path),
        ("--storage", tmp_path / "j.journal"),
    )
    run_command(capfd, "search", study, *storage)
    apply = ("apply", study, *storage, "--no-verify", "-o", tmp_path / "plan.yaml", "--slurm")
    assert "name another file" in run_command(capfd, *apply, study, status=2).err
    run_command(capfd, *apply, tmp_path / "run.sh")
    assert str(tmp_path / "plan.yaml") in (tmp_path / "run.sh").read_text()
