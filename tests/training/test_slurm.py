import os
import shutil
import subprocess

from torch.distributed.run import parse_args

from autopar.training.slurm import write_slurm_script
from tests.helpers import ROOT, job
from tests.helpers.commands import run_command

STAND_INS = {
    "scontrol": r"printf 'first\nsecond\n'",
    "srun": 'shift; SLURM_NODEID=1 exec "$@"',
    "torchrun": r"""printf '%s\0' "$@" """,
}


def test_the_script_hands_torchrun_the_cluster_and_the_plans_path_as_text(tmp_path):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    plan, script = (
        tmp_path / 'it\'s $(touch made) `touch made` "a"\n#SBATCH --nodes=9.yaml',
        tmp_path / "run.sh",
    )
    write_slurm_script(job(cluster={"nodes": 2, "devices_per_node": 4}), plan, script)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_NODELIST": "both"}
    words = subprocess.check_output(["bash", script], cwd=tmp_path, env=environment, text=True)
    given = parse_args(words.split("\0")[:-1])
    assert (given.nnodes, given.nproc_per_node, given.node_rank, given.master_addr) == ("2", "4", 1, "first")
    assert given.module and [given.training_script, *given.training_script_args] == [
        "autopar",
        "train",
        str(plan),
    ]
    assert not (tmp_path / "made").exists()
    header = script.read_text().split("\n\n")[0].splitlines()[1:]
    assert {"#SBATCH --nodes=2", "#SBATCH --gpus-per-node=4"} < set(header)
    assert all(len(line.split()) == 2 and line.startswith("#SBATCH --") for line in header)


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
