"""Running the command line: in this process, or under torchrun."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from autopar.cli.main import main
from tests.helpers import ROOT


def run_command(capfd, *words, status=0):
    """What the command and its ranks printed. The ranks come from a fork server that has started already."""
    capfd.readouterr()
    with patch.object(sys, "argv", ["autopar", *map(str, words)]):
        try:
            main()
            found = 0
        except SystemExit as stop:
            found = stop.code or 0
    printed = capfd.readouterr()
    assert found == status, printed.err
    return printed


@contextmanager
def torchrun_agents(path, environment, logs, words=("train",)):
    """Runs the job with one agent of one rank for each log, each in a process group of its own."""
    import torch.distributed as dist

    # A store that torchrun opens listens on every interface, so this test and rank 0 open them instead.
    listener = socket.create_server(("127.0.0.1", 0))
    store = dist.TCPStore(
        "127.0.0.1", listener.getsockname()[1], is_master=True, master_listen_fd=listener.detach()
    )
    environment = os.environ | environment | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    command = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(logs)}", "--nproc-per-node=1"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{store.port}", "--rdzv-conf=is_host=0"]
    command += ["--local-addr=127.0.0.1", "-m", "autopar", *words, path]
    agents = []
    with ExitStack() as stack:
        for log in logs:
            file = stack.enter_context(log.open("w"))
            agents.append(
                subprocess.Popen(command, env=environment, stdout=file, stderr=file, process_group=0)
            )
            stack.callback(agents[-1].wait)
            stack.callback(agents[-1].terminate)
        yield agents
