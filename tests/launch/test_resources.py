"""A rank's allocator, threads and peak memory."""

import os
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from autopar.compat.allocator import ALLOCATOR_VARIABLES, set_expandable_segments
from autopar.errors import AutoparWarning
from autopar.launch import allocator, threads
from autopar.launch.starting import run_ranks
from autopar.training.memory import PeakMemory

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def settings(monkeypatch):
    for name in ALLOCATOR_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    made = []
    monkeypatch.setattr(allocator, "set_expandable_segments", made.append)
    return made


def test_segments_are_expandable_unless_the_user_has_chosen(settings, monkeypatch):
    for name in (*ALLOCATOR_VARIABLES, "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"):
        with monkeypatch.context() as scope:
            scope.setenv(name, "1")
            allocator.use_expandable_segments(torch.device("cpu"))
    assert settings == []
    allocator.use_expandable_segments(torch.device("cpu"))
    assert settings == [True]


def test_a_device_that_cannot_map_memory_falls_back_with_a_note(settings):
    refusal = RuntimeError("CUDA driver error: operation not supported")
    with patch.object(torch, "empty", side_effect=refusal), pytest.warns(AutoparWarning, match="fragment"):
        allocator.use_expandable_segments(torch.device("cpu"))
    assert settings == [True, False]


def test_pytorch_takes_the_setting():
    set_expandable_segments(False)
    with pytest.raises((ValueError, RuntimeError), match="True"):  # So the key is one that it parses.
        set_expandable_segments("perhaps")


def threads_in_each_case(folder):
    rank, torchrun, found = dist.get_rank(), {"TORCHELASTIC_RUN_ID": "run"}, {}
    cases = {
        "torchrun's default": (range(16), "max 100000", torchrun | {"OMP_NUM_THREADS": "1"}),
        "the user's": (range(16), "max 100000", torchrun | {"OMP_NUM_THREADS": "3"}),
        "one without torchrun": (range(16), "max 100000", {"OMP_NUM_THREADS": "1"}),
        "bound to cores": (range(6 * rank, 6 * rank + 6), "max 100000", {"OMP_NUM_THREADS": ""}),
        "a quota": (range(16), "400000 100000", {"OMP_NUM_THREADS": ""}),
    }
    threads._CPU_QUOTA = folder / f"cpu.max-{rank}"
    for name, (cores, quota, variables) in cases.items():
        threads._CPU_QUOTA.write_text(quota)
        with patch.dict(os.environ, variables), patch.object(threads, "own_cores", return_value=set(cores)):
            threads.use_threads_for_offload()
        found[name] = torch.get_num_threads()
    return found


@pytest.mark.slow
def test_an_offloaded_update_gets_its_share_of_the_cores(tmp_path):
    expected = {"torchrun's default": 8, "the user's": 3, "one without torchrun": 1}
    assert run_ranks(threads_in_each_case, 2, tmp_path) == 2 * [
        expected | {"bound to cores": 6, "a quota": 2}
    ]


def peak_after_a_large_load():
    torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    memory = PeakMemory(torch.device("cuda", 0))
    with memory.step():
        held = torch.empty(1 << 26, dtype=torch.uint8, device="cuda")
    return memory.bytes / held.nbytes, [each["is_expandable"] for each in torch.cuda.memory_snapshot()]


@pytest.mark.gpu
@needs_cuda
def test_a_gpu_rank_has_expandable_segments_and_a_peak_without_its_loading(settings):
    ((peak, are_expandable),) = run_ranks(peak_after_a_large_load, 1, device="cuda")
    assert 1 <= peak < 2 and are_expandable and all(are_expandable)
