"""Two torchrun agents as two nodes."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist

from autopar.config.loading import save_job
from tests.helpers import ROOT
from tests.helpers.runs import column, final_weights, metrics, run, run_job


def on_two_nodes(path, mishap="none -1 -1"):
    """Each agent's status and messages."""
    # A store that torchrun opens listens on every interface, so this test and rank 0 open them instead.
    listener = socket.create_server(("127.0.0.1", 0))
    store = dist.TCPStore(
        "127.0.0.1", listener.getsockname()[1], is_master=True, master_listen_fd=listener.detach()
    )
    environment = {"PYTHONPATH": str(ROOT), "MISHAP": mishap, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{store.port}", "--rdzv-conf=is_host=0"]
    command += ["--local-addr=127.0.0.1", "-m", "autopar", "train", path]
    logs, agents = [path.with_suffix(f".{node}.log") for node in range(2)], []
    with ExitStack() as stack:
        for log in logs:
            file = stack.enter_context(log.open("w"))
            agents.append(subprocess.Popen(command, env=os.environ | environment, stdout=file, stderr=file))
            stack.callback(agents[-1].wait)
            stack.callback(agents[-1].terminate)
        statuses = [agent.wait(600) for agent in agents]
    return statuses, "".join(log.read_text() for log in logs)


def test_two_nodes_name_a_dead_rank_and_then_finish_the_job(tmp_path):
    out, path = tmp_path / "out", tmp_path / "job.yaml"
    nodes = {"cluster__nodes": 2, "cluster__devices_per_node": 1, "model__module": "tests.helpers.mishaps"}
    save_job(run_job(out, plan={"dp_size": 2}, checkpoint_every=2, optimizer__eps=1e-5, **nodes), path)
    statuses, said = on_two_nodes(path, "kill 1 4")
    assert all(statuses) and "error: rank 1 died or froze, so step 4 failed" in said, said
    statuses, said = on_two_nodes(path)
    assert statuses == [0, 0] and "Resuming after step 2" in said, said
    assert said.count("The trained model is in") == 1
    alone = run(tmp_path / "alone", optimizer__eps=1e-5)
    assert column(metrics(out)) == pytest.approx(column(alone), abs=1e-4)
    torch.testing.assert_close(final_weights(out), final_weights(tmp_path / "alone"), rtol=0, atol=1e-4)
