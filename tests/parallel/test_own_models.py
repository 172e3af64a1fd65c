"""Models of the user's own, split by their data flow, against one process on every gradient."""

import pytest

from autopar.verify.verification import verify
from tests.helpers import job, tiny
from tests.helpers.ranks import cpu_job, errors_of, mismatches

GATHER = {"cp": 2, "cp_method": "gather_kv"}
ULYSSES = {"cp": 2, "cp_method": "ulysses"}
QUIET_BERT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "num_hidden_layers": 2}


def own_job(name, sizes, **plan):
    model = {"name": name, "module": "tests.helpers.own_models", "config_overrides": sizes}
    return cpu_job(None, model=model, **plan)


def gpt(style, **plan):
    return own_job("gpt", {"style": style}, **plan)


def diffusion(**plan):
    return own_job("diffusion", {}, training={"seq_len": 16}, **plan)


def whole_rows(config):
    sizes = {"seq_len": 32, "global_batch_size": 16, "micro_batch_size": 2, "precision": "fp32"}
    cluster = {"device": "cpu", "devices_per_node": 4}
    return job(config, cluster=cluster, training=sizes, accelerator={"dp_size": 4})


CASES = {
    "a head for each rank": lambda: gpt("unbound", tp=4, sequence_parallel=False),
    "scores by hand": lambda: gpt("by_head", tp=2, pp=2),
    "a sliced rotary table": lambda: gpt("grouped", tp=2, recompute="selective", **GATHER),
    "arange in a layer, and a residual in the MLP": lambda: gpt("counting", tp=2, **ULYSSES),
    "slices of a fused matrix": lambda: gpt("sliced", tp=2, dp=2),
    "linears in the layer": lambda: gpt("inline", tp=2, **ULYSSES),
    "positions in a pipeline": lambda: gpt("grouped", pp=2, **GATHER),
    "adapters in the layer": lambda: gpt("inline", tp=2, dp=2, training={"lora": {"rank": 4}}),
    "diffusion, dp and two stages a rank": lambda: diffusion(dp=2, pp=2, pp_schedule="zbv"),
    "masked tokens": lambda: whole_rows(tiny("bert", **QUIET_BERT)),
    "encoder and decoder": lambda: whole_rows(tiny("t5", dropout_rate=0.0, decoder_start_token_id=0)),
    "packed documents": lambda: cpu_job(
        None, model={"name": "plain", "module": "tests.helpers.plain_model"}, tp=2, **GATHER
    ),
}


@pytest.fixture(scope="module")
def errors():
    return errors_of({name: make() for name, make in CASES.items()})


@pytest.mark.parametrize("case", CASES)
def test_a_plan_matches_one_process(errors, case):
    assert mismatches(errors[case]) == {}


def test_a_gpt_with_dropout_is_verified_under_tp_and_cp():
    found = verify(own_job("gpt", {"dropout": 0.1}, tp=2, recompute="full", **GATHER))
    assert found.ok and found.gradients > 20


def test_a_diffusion_transformer_is_verified_under_tp_and_pp():
    found = verify(diffusion(tp=2, pp=2, recompute="full"))
    assert found.ok and found.gradients > 60
