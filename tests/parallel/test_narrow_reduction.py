"""Gradients that are reduced in bf16 and stored in fp32, beside master weights."""

from dataclasses import replace

import pytest
import torch

import autopar
from autopar.config.loading import with_values
from autopar.launch.starting import run_ranks
from autopar.measuring.dry_run import dry_run
from autopar.parallel.blueprint import blueprint_of
from autopar.plan.workload import workload_of
from autopar.verify import comparison
from tests.helpers import job
from tests.modules.jobs import overridden

NARROW = {"precision": "bf16", "dtypes": {"gradients": "bf16"}, "seq_len": 16}
PLANS = {
    "FSDP": {"dp": 4, "zero_stage": 3},
    "DDP": {"dp": 4, "zero_stage": 0},
    "HSDP": {"dp": 4, "dp_shard": 2, "zero_stage": 3},
    "a pipeline": {"dp": 2, "pp": 2, "pp_schedule": "zbv", "config": {"num_hidden_layers": 4}},
}
JOBS = {name: overridden("llama", training=NARROW, **plan) for name, plan in PLANS.items()}
# bf16 rounds each sum by up to 0.4%. Leaving out one of four ranks' rows changes a gradient by about half.
TOLERANCE = 0.02


def errors_of(expected, found):
    return comparison._errors(expected, found, torch.linalg.vector_norm, negligible=1e-3)


def in_both_formats(cases):
    return {
        name: [
            comparison._on_rank(with_values(each, {"training.dtypes.gradients": dtype}), batches)[0]
            for dtype in ("fp32", "bf16")
        ]
        for name, (each, batches) in cases.items()
    }


@pytest.fixture(scope="module")
def outcomes():
    cases = {
        name: (each, comparison.probe_batches(each, blueprint_of(workload_of(each)))[:1])
        for name, each in JOBS.items()
    }
    return cases, run_ranks(in_both_formats, 4, cases, timeout_s=600)[0]


@pytest.mark.parametrize("case", PLANS)
def test_every_gradient_is_the_fp32_reductions_but_for_rounding(outcomes, case):
    wide, narrow = outcomes[1][case]
    assert {gradient.dtype for gradient in narrow.gradients.values()} == {torch.float32}
    assert 0 < max(errors_of(wide, narrow).values()) < TOLERANCE


def test_the_tolerance_would_catch_a_missing_rank(outcomes):
    each, (batch,) = outcomes[0]["FSDP"]
    each = with_values(each, {"training.precision": "fp32", "training.dtypes.gradients": "fp32"})
    kept = len(batch["input_ids"]) * 3 // 4
    fewer = {name: rows[:kept] for name, rows in batch.items()}
    whole, part = comparison.plain_outcomes(each, [batch, fewer], torch.device("cpu"))
    part = replace(part, gradients={name: 3 / 4 * gradient for name, gradient in part.gradients.items()})
    errors = errors_of(whole, part)
    assert min(errors[name] for name in whole.gradients) > 5 * TOLERANCE


def llama_8b(gradients="bf16", seq_len=1024, **plan):
    return job(
        "llama-3.1-8b",
        model={"config_overrides": {"num_hidden_layers": 12, "vocab_size": 8192}},
        training={"seq_len": seq_len, "global_batch_size": 16, "dtypes": {"gradients": gradients}},
        accelerator=plan,
    )


@pytest.mark.parametrize(
    "plan",
    [
        {"zero_stage": 3},
        {"zero_stage": 3, "dp_shard_size": 2},
        {"zero_stage": 0, "seq_len": 8192},
        {"zero_stage": 2, "pp_size": 2},
    ],
    ids=str,
)
def test_the_dry_run_is_within_2_percent(plan):
    assert abs(dry_run(llama_8b(**plan)).estimate_error) < 0.02


def test_shards_stay_in_fp32_and_travel_faster():
    wide, narrow = (autopar.estimate(llama_8b(dtype, zero_stage=3)) for dtype in ("fp32", "bf16"))
    assert narrow.memory_breakdown_gib["gradients"] == wide.memory_breakdown_gib["gradients"]
    assert narrow.time_breakdown_s["dp"] < wide.time_breakdown_s["dp"]
