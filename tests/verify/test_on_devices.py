"""`verify --device`: the comparison in 16 bits, a launcher's ranks, and machines without enough devices."""

import json
import math
import os
import socket
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch

from autopar.plan.resolving import plan_of
from autopar.plan.workload import workload_of
from autopar.verify import comparison
from autopar.verify.launched import members_of_copies
from autopar.verify.rounding import LOSS, MARGIN, limits_from
from autopar.verify.verification import TOLERANCE, checks_for, verify
from tests.helpers import ROOT, fake_device, job, save_job, tiny
from tests.helpers.commands import run_command, torchrun_agents
from tests.helpers.ranks import cpu_job

pytestmark = pytest.mark.slow
SHORT = {"num_hidden_layers": 2}


def small(family="llama", ranks=2, precision="bf16", model=None, **accelerator):
    return job(
        tiny(family, **SHORT),
        model=model or {},
        cluster={"devices_per_node": ranks},
        training={"seq_len": 32, "global_batch_size": 4, "precision": precision},
        accelerator=accelerator,
    )


def saved(made, folder):
    save_job(made, folder / "job.yaml")
    return folder / "job.yaml"


def test_an_moe_plan_passes_in_16_bits_with_limits_that_would_show_a_fault():
    result = verify(small("qwen3_moe", ep_size=2), "cpu")
    assert result.ok and result.max_error < TOLERANCE
    assert any(line.startswith("bf16 arithmetic") and "every expert" in line for line in result.covered)
    assert result.not_covered == ["GPU kernels and NCCL: the twin runs on the CPU"]


def test_two_nodes_find_a_fault_that_only_16_bits_show_and_one_says_so(tmp_path):
    path = saved(small(model={"module": "tests.helpers.planted_kernel_fault"}, tp_size=2), tmp_path)
    logs = [tmp_path / f"{node}.log" for node in range(2)]
    with torchrun_agents(path, {}, logs, ("verify", "--device", "cpu")) as agents:
        statuses = [agent.wait(600) for agent in agents]
    said = [log.read_text() for log in logs]
    verdicts = [line for line in "".join(said).splitlines() if line.startswith(("MISMATCH", "Verified"))]
    assert statuses == [1, 1] and all("exitcode: 1)" in each for each in said), said
    assert len(verdicts) == 1 and "k_proj.weight" in verdicts[0] and " in bf16 by " in verdicts[0], said


def launched(ranks, *words):
    """Each rank's status, stdout and stderr. Rank 0 holds the store, as under srun."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    shared |= {"WORLD_SIZE": str(ranks), "PYTHONPATH": str(ROOT)}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "autopar", "verify", *words],
            env=os.environ | shared | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(ranks)
    ]
    try:
        printed = [process.communicate(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], *zip(*printed, strict=True)


def test_a_rank_that_no_twin_needs_waits_and_exits_as_the_others_do(tmp_path):
    path = saved(small(ranks=4, precision="fp32", tp_size=1), tmp_path)
    statuses, out, err = launched(3, path, "--device", "cpu", "--json")
    assert statuses == [0, 0, 0] and out[1:] == ("", ""), err
    found = json.loads(out[0])
    assert found["ok"] and "2 of the launcher's 3 ranks, as 1 copy of the twin" in found["covered"]


def test_bad_input_is_told_once_and_ends_every_rank_with_its_status(tmp_path):
    statuses, _, err = launched(2, tmp_path / "missing.yaml", "--device", "cpu")
    assert statuses == [2, 2] and "".join(err).count("error:") == 1 and "Traceback" not in "".join(err)


def test_each_copy_keeps_tp_within_a_node_and_spans_the_nodes():
    assert members_of_copies(9, 4, tp_size=2) == [[0, 1, 4, 5], [2, 3, 6, 7]]


def test_no_gpu_is_a_short_error_and_too_few_leave_the_plan_unverified(tmp_path, capfd):
    path = saved(small(tp_size=2), tmp_path)
    with patch.object(torch.cuda, "device_count", lambda: 0):
        assert "has no GPU" in run_command(capfd, "verify", path, "--device", "cuda", status=2).err
    with patch.object(torch.cuda, "device_count", lambda: 1):
        assert "needs 2 ranks" in run_command(capfd, "verify", path, "--device", "cuda", status=1).out
    assert "choose cuda or cpu" in run_command(capfd, "verify", path, "--device", "tpu", status=2).err


def test_the_twin_in_16_bits_has_the_real_heads_and_options(tmp_path):
    dtypes = {"master_weights": "none", "gradients": "bf16"}
    training = {"seq_len": 4096, "compile": True, "dtypes": dtypes}
    real = job("llama-3.1-8b", training=training, accelerator={"tp_size": 2})
    checks = checks_for(real, tmp_path, "cuda", available=8)
    exact, as_run = map(workload_of, checks.jobs)
    assert exact.job.training.precision == "fp32" and not plan_of(exact).compile
    assert plan_of(as_run).compile and plan_of(as_run).gradients == "bf16" and as_run.seq_len == 256
    with open(as_run.job.model.pretrained_model_name_or_path) as file:
        config = json.load(file)
    assert config["head_dim"] == 128 and config["intermediate_size"] % (2 * 16) == 0
    assert not exact.hardware.is_cpu and checks.not_covered == []


def test_a_limit_is_not_set_by_luck_or_by_an_overflow():
    plain = {
        "layers.0.up": 0.05,
        "layers.1.up": 0.001,
        "a": 0.02,
        "b": 0.02,
        "c": 0.0,
        "d": math.inf,
        LOSS: 0.0,
    }
    limits = limits_from(plain, epsilon=0.002)
    assert limits["layers.1.up"] == MARGIN * 0.05 and limits[LOSS] == MARGIN * 0.001
    assert limits["c"] == limits["d"] == MARGIN * (0.001 + 0.02) / 2


def plain_model_on_the_device(made):
    ((_, batches),) = comparison._with_batches([made])
    return fake_device.on_the_device(
        lambda device: comparison.plain_outcomes(made, batches[:1], device, torch.bfloat16, draw=1)
    )


def test_the_plain_model_leaves_no_input_on_the_host():
    training = {"precision": "bf16", "global_batch_size": 2, "lora": {"rank": 4}}
    cases = {"lora": {"made": cpu_job("llama", config=SHORT, training=training)}}
    ops = fake_device.in_a_process(plain_model_on_the_device, cases)["lora"]
    assert isinstance(ops, dict) and ops["nll_loss_backward"] == 2, ops


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("model", ["llama-3.1-8b", "qwen3-30b-a3b", "gpt-oss-20b", "qwen3-next-80b-a3b"])
def test_a_real_models_twin_is_verified_on_one_gpu(model):
    made = job(model, cluster={"devices_per_node": 1}, training={"seq_len": 4096})
    result = verify(made, "cuda")
    assert result.ok and "in bf16: attention heads of the real width" in result.covered, result


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_fault_in_16_bits_is_found_on_a_gpu(tmp_path):
    path = saved(small(ranks=1, model={"module": "tests.helpers.planted_kernel_fault"}), tmp_path)
    command = [sys.executable, "-m", "autopar", "verify", path, "--device", "cuda"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and "k_proj.weight" in done.stdout and " in bf16 by " in done.stdout, done
