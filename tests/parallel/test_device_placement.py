"""A step leaves no tensor on the host that a GPU would need, and takes the branches that only a GPU takes."""

import pytest
import torch

from autopar.parallel.model import internals_of
from tests.helpers import fake_device
from tests.helpers.families import FAMILIES
from tests.helpers.ranks import BALANCED, cpu_job

BF16 = {"precision": "bf16", "seq_len": 16}
SHORT = {"num_hidden_layers": 2}
GATHER = {"cp": 2, "cp_method": "gather_kv"}
ROUTED = ("mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "qwen3_next", "qwen3_5_moe_text", "nemotron_h")


def case(family, *, rank=0, packed=False, plant=None, optimizer=None, training=None, **plan):
    one_micro_batch = {"global_batch_size": 2 * plan.get("dp", 1)}
    made = cpu_job(family, training=BF16 | one_micro_batch | (training or {}), **plan)
    if optimizer:
        made = made.model_copy(update={"optimizer": made.optimizer.model_copy(update={"name": optimizer})})
    return {"job": made, "rank": rank, "packed": packed, "plant": plant}


def two_layers(family):
    """Of both kinds, where the family has two."""
    if "layer_types" in FAMILIES[family]:
        return SHORT | {"layer_types": FAMILIES[family]["layer_types"][:2]}
    own = {"gpt2": {"n_layer": 2}, "qwen2": SHORT | {"max_window_layers": 1}, "nemotron_h": {}}
    return own.get(family, SHORT)


def every_dimension(turn, family):
    method = ("gather_kv", "ulysses")[turn % 2]
    ep, config = 2 if family in ROUTED else 1, two_layers(family)
    return case(family, config=config, dp=2, tp=2, cp=2, cp_method=method, ep=ep, rank=turn % 8)


def pipeline(schedule, rank):
    sizes = {"global_batch_size": 8 if schedule == "dualpipev" else 4, "micro_batch_size": 1}
    return case("llama", pp=2, dp=2, pp_schedule=schedule, rank=rank, training=sizes)


def leave_a_buffer_on_the_host(model):
    rotary = internals_of(model).stages[0].model.model.rotary_emb
    rotary.attention_scaling = torch.ones(2 * len(rotary.inv_freq))


def send_from_the_host(model):
    internals_of(model).mesh.dp.all_reduce_no_grad(torch.ones(()))


PASSING = {family: every_dimension(turn, family) for turn, family in enumerate(FAMILIES)} | {
    "one device in fp32": case("llama", config=SHORT, training={"precision": "fp32"}),
    "fp16 with sgd": case("llama", config=SHORT, dp=2, optimizer="sgd", training={"precision": "fp16"}),
    "packed": case("llama", config=SHORT, packed=True, **GATHER),
    "dropout": case("gpt2", config={"n_layer": 2, "attn_pdrop": 0.1, "resid_pdrop": 0.1}, recompute="full"),
    "balance loss": case("mixtral", config=SHORT | BALANCED, dp=2, ep=2, recompute="selective"),
    "ep_overlap": case("gpt_oss", config=two_layers("gpt_oss"), dp=4, ep=2, ep_overlap=True),
    "muon": case("mixtral", config=SHORT, dp=2, optimizer="muon"),
    "offload": case("deepseek_v3", config=SHORT, dp=2, tp=2, ep=2, offload=True),
    "offload with muon": case("llama", config=SHORT, dp=2, optimizer="muon", offload=True),
    "lora": case("llama", config=SHORT, tp=2, training={"lora": {"rank": 4}}, model={"weights": "random"}),
    "gpipe": pipeline("gpipe", 0),
    "1f1b": pipeline("1f1b", 3),
    "interleaved_1f1b": pipeline("interleaved_1f1b", 0),
    "interleaved_zero_bubble": pipeline("interleaved_zero_bubble", 3),
    "zbv": pipeline("zbv", 0),
    "dualpipev": pipeline("dualpipev", 3),
}
PLANTED = {
    "mixes tensors on the host and on the device": case(
        "llama", config=SHORT, plant=leave_a_buffer_on_the_host
    ),
    "sends a tensor that is on the host": case("llama", config=SHORT, dp=2, plant=send_from_the_host),
}
# Latent attention's values are narrower than its keys, which rules flash out.
KERNELS = {"_scaled_dot_product_flash_attention": "llama", "_efficient_attention_forward": "deepseek_v3"}
OFFSET = {
    (kernel, recompute): case(family, config=SHORT, rank=1, recompute=recompute, **GATHER)
    for kernel, family in KERNELS.items()
    for recompute in ("selective", "full")
}


@pytest.fixture(scope="module")
def outcomes():
    return fake_device.in_a_process(fake_device.train_step, PASSING | PLANTED | OFFSET)


def ops_of(outcome):
    assert isinstance(outcome, dict), outcome
    return outcome


@pytest.mark.parametrize("name", PASSING)
def test_a_step_keeps_its_tensors_on_the_device(outcomes, name):
    assert ops_of(outcomes[name])["mm"] > 0


@pytest.mark.parametrize("fault", PLANTED)
def test_a_tensor_left_on_the_host_is_caught(outcomes, fault):
    assert fault in outcomes[fault]


@pytest.mark.parametrize("kernel", KERNELS)
def test_late_queries_use_a_fused_kernel_whose_output_selective_recomputation_keeps(outcomes, kernel):
    calls = 2 * 2  # layers, and a rank's chunks
    assert ops_of(outcomes[kernel, "selective"])[kernel] == calls
    assert ops_of(outcomes[kernel, "full"])[kernel] == 2 * calls
