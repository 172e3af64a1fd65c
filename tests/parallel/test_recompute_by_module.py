"""Recomputation by module: its gradients, what it keeps, and what is refused."""

import pytest
import torch

import autopar
from autopar.hardware.figures import GIB
from autopar.launch.starting import run_ranks
from autopar.measuring.dry_run import dry_run
from autopar.plan.rules import domain
from autopar.plan.workload import workload_of
from autopar.weights.shards import local_of
from tests.helpers import job
from tests.helpers.ranks import BALANCED, cpu_job, errors_of, mismatches
from tests.parallel.test_footprint import LONG, saved_bytes

EAGER = {"attn_implementation": "eager"}
TWO_LAYERS = {"num_hidden_layers": 2}
PARITY = {
    "blocks and norms under ep": (
        "deepseek_v3",
        {"dp": 2, "tp": 2, "ep": 2, "recompute": "layernorm+mlp+moe", "config": TWO_LAYERS},
    ),
    "by layer, with a balance loss, in a pipeline": (
        "qwen3_moe",
        {"pp": 2, "tp": 2, "ep": 2, "config": BALANCED}
        | {"recompute": {"0": "moe", "1": "mlp", "2": "moe_act", "3": "selective"}},
    ),
    "experts with biases, split by tp": ("gpt_oss", {"dp": 2, "tp": 2, "recompute": "moe_act"}),
    "shared experts with a bias that tp divides": (
        "nemotron_h",
        {"dp": 2, "tp": 2, "recompute": "mlp+moe_act+shared_experts", "config": {"mlp_bias": True}},
    ),
    "scores under cp, in a pipeline": (
        "llama",
        {"pp": 2, "cp": 2, "recompute": "core_attn", "model": EAGER, "config": TWO_LAYERS},
    ),
}
SAVED = {
    "mlp": ("llama", {"tp": 2}),
    "layernorm": ("llama", {"tp": 2, "sequence_parallel": False}),
    "core_attn": ("llama", {"cp": 2, "model": EAGER}),
    "moe": ("deepseek_v3", {"tp": 2, "ep": 2}),
    "moe_act": ("qwen3_moe", {"tp": 2}),
    "shared_experts": ("deepseek_v3", {"tp": 2}),
}
_DROPS = {"n_layer": 2, "resid_pdrop": 0.3, "attn_pdrop": 0.3}
# Each is compared with the same plan without recomputation, as one process would draw other masks.
RANDOM = {
    "dropout": ("gpt2", "core_attn+layernorm+mlp", {"pp": 2, "config": _DROPS, "model": EAGER}),
    "dropout under tp": ("gpt2", "core_attn+mlp", {"tp": 2, "config": _DROPS, "model": EAGER}),
    "a router's noise": ("mixtral", "moe", {"dp": 2, "config": TWO_LAYERS | {"router_jitter_noise": 0.3}}),
    "adapters' dropout": (
        "llama",
        "mlp",
        {"pp": 2, "config": TWO_LAYERS, "training": {"lora": {"rank": 2, "dropout": 0.3}}},
    ),
}


@pytest.fixture(scope="module")
def errors():
    return errors_of({name: cpu_job(family, **plan) for name, (family, plan) in PARITY.items()})


@pytest.mark.parametrize("case", PARITY)
def test_gradients_match_one_process(errors, case):
    assert mismatches(errors[case]) == {}


def gradients(job):
    model = autopar.parallelize(job)
    rows = job.training.global_batch_size // model.dp_size
    model.forward_backward({"input_ids": torch.arange(rows * 32).view(rows, 32) % 131})
    return [local_of(parameter.grad) for parameter in model.parameters() if parameter.requires_grad]


def on_two_ranks(saved, random):
    return (
        {name: saved_bytes(job) for name, job in saved.items()},
        {name: [gradients(job) for job in pair] for name, pair in random.items()},
    )


def saved_job(policy, recompute):
    family, plan = SAVED[policy]
    return cpu_job(family, training=LONG, recompute=recompute, **plan)


@pytest.fixture(scope="module")
def ranks():
    random = {
        name: [cpu_job(family, recompute=each, **plan) for each in ("none", policy)]
        for name, (family, policy, plan) in RANDOM.items()
    }
    return run_ranks(on_two_ranks, 2, {name: saved_job(name, name) for name in SAVED}, random, timeout_s=300)


def priced_bytes(job):
    items = autopar.estimate(job).memory_breakdown_gib
    return (items["activations"] + items["logits"]) * GIB


@pytest.mark.parametrize("policy", SAVED)
def test_saved_bytes_are_within_3_percent_of_the_price(ranks, policy):
    priced = priced_bytes(saved_job(policy, policy))
    assert [saved[policy] / priced for saved, _ in ranks] == pytest.approx([1, 1], abs=0.03)
    assert priced_bytes(saved_job(policy, "none")) > 1.04 * priced


@pytest.mark.parametrize("case", RANDOM)
def test_recomputation_draws_the_same_random_numbers(ranks, case):
    for _, found in ranks:
        plain, recomputed = found[case]
        assert any(gradient.any() for gradient in plain)
        torch.testing.assert_close(recomputed, plain, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize(
    ("family", "policy", "reason"),
    [
        ("llama", "moe", "moe cannot be recomputed, because no layer of the model has it"),
        ("llama", {"1": "layernorm+moe_act"}, "moe_act cannot .* no layer"),
        ("mixtral", "mlp", "mlp cannot .* no layer"),
        ("mixtral", "shared_experts", "shared_experts cannot .* no layer"),
        ("llama", "core_attn", "only model.attn_implementation eager keeps the scores"),
        ("deepseek_v3", "mla_up_proj", "no module for latent attention's expansion"),
    ],
)
def test_a_module_that_cannot_be_recomputed_is_refused(family, policy, reason):
    with pytest.raises(autopar.InputError, match=reason):
        autopar.estimate(cpu_job(family, recompute=policy))


@pytest.mark.parametrize(("family", "added"), [("llama", []), ("mixtral", []), ("gpt_oss", ["moe_act"])])
def test_a_search_tries_a_module_only_where_it_frees_much(family, added):
    assert domain(workload_of(cpu_job(family)), "recompute") == ["none", "selective", "full", *added]


@pytest.mark.parametrize(
    ("preset", "policy", "model"),
    [
        ("llama-3.1-8b", "layernorm+mlp", {}),
        ("llama-3.1-8b", "core_attn", EAGER),
        ("qwen3-30b-a3b", "layernorm+moe_act", {}),
        ("qwen3-30b-a3b", "moe", {}),
    ],
)
def test_the_dry_run_is_within_2_percent_of_the_estimate(preset, policy, model):
    # With a small vocabulary, the peak lies in a layer's backward and not in the loss.
    stated = job(
        preset,
        model=model | {"config_overrides": {"num_hidden_layers": 3, "vocab_size": 8192}},
        training={"seq_len": 8192, "global_batch_size": 16},
        accelerator={"recompute": policy, "ep_size": 8 if "moe" in policy else 1},
    )
    assert abs(dry_run(stated).estimate_error) < 0.02
