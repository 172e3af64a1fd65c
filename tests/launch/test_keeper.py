"""The process that stays behind under a launcher. tests/recovery has it start real ranks again."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from autopar.launch.keeper import fresh_prefix
from tests.helpers import ROOT


def test_keepers_agree_after_starts_that_only_some_of_them_reached(tmp_path):
    def prefix_of(rank, world_size, timeout_s):
        store = dist.FileStore(str(tmp_path / "store"))
        store.set_timeout(timedelta(seconds=timeout_s))
        return fresh_prefix(store, rank, world_size, timeout_s)

    prefixes = []
    for lone_rank, world_size in ((1, 3), (0, 2)):
        with pytest.raises((RuntimeError, TimeoutError)):
            prefix_of(lone_rank, world_size, 0.05)
        with ThreadPoolExecutor(world_size) as pool:
            starts = [pool.submit(prefix_of, rank, world_size, 60) for rank in range(world_size)]
        prefixes += {start.result() for start in starts}
    assert len(prefixes) == len(set(prefixes)) == 2


@pytest.mark.slow
def test_a_keeper_imports_nothing_that_may_start_cuda_before_it_forks():
    code = (
        "import sys, autopar, autopar.cli.main, autopar.recovery.running, autopar.recovery.chosen as chosen;"
        "chosen.with_fixed(autopar.load_job('studies/tiny-cpu.yaml', ['model.module=no_such_module']), []);"
        "print(*{'transformers', 'peft', 'torchao', 'datasets', 'triton'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split() == []
