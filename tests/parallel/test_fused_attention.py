"""Whole models train the same on a GPU's attention kernels, and keep their tensors on the device."""

from functools import partial

import pytest

from autopar.launch.starting import run_ranks
from autopar.verify import comparison
from tests.helpers import fake_device
from tests.helpers.attention_kernels import fake_step_with_kernels, with_kernels
from tests.helpers.families import FAMILIES
from tests.helpers.ranks import cpu_job, errors_of, mismatches

pytestmark = pytest.mark.slow
GATHER = {"cp": 2, "cp_method": "gather_kv"}


def test_windows_sinks_and_latent_heads_give_the_gradients_of_one_plain_process(monkeypatch):
    def run_with_kernels(function, *args, **kwargs):
        return run_ranks(partial(with_kernels, function), *args, **kwargs)

    monkeypatch.setattr(comparison, "run_ranks", run_with_kernels)
    jobs = {
        "gather_kv": cpu_job("gpt_oss", recompute="selective", **GATHER),
        "ulysses": cpu_job("gpt_oss", cp=2, cp_method="ulysses", recompute="full"),
        "tp": cpu_job("gpt_oss", tp=2),
        "latent": cpu_job("deepseek_v3", **GATHER),
    }
    assert {name: mismatches(errors) for name, errors in errors_of(jobs).items()} == {
        name: {} for name in jobs
    }


def test_a_packed_step_has_one_op_for_each_call_whose_output_selective_recomputation_keeps():
    sizes = {"precision": "bf16", "seq_len": 16, "global_batch_size": 2}
    cases = {
        policy: {"job": cpu_job("gpt_oss", training=sizes, recompute=policy, **GATHER), "packed": True}
        for policy in ("selective", "full")
    }
    ops = fake_device.in_a_process(fake_step_with_kernels, cases)
    assert all(isinstance(outcome, dict) for outcome in ops.values()), ops
    calls = 2 * FAMILIES["gpt_oss"]["num_hidden_layers"]  # A rank has two chunks.
    assert [ops[policy]["fused_attention"] for policy in cases] == [calls, 2 * calls]
    assert [ops[policy]["fused_attention_backward"] for policy in cases] == [calls, calls]
