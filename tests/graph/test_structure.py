import pytest
import torch
from torch import nn

from autopar.graph.cache import graph_of
from tests.helpers import job, soundness, spec_job, tiny
from tests.helpers.plain_model import Layer, Model
from tests.helpers.versions import FALCON_HAS_OWN_ATTENTION

FAMILIES = ("llama", "gpt2", "phi3", "falcon", "gemma2", "gpt_oss", "deepseek_v3", "qwen3_next", "nemotron_h")
SHARED_KV = tiny(
    "gemma4_text", num_kv_shared_layers=2, layer_types=["sliding_attention", "full_attention"] * 2
)
GROUPED_FALCON = tiny("falcon", new_decoder_architecture=True, num_attention_heads=8, num_kv_heads=2)


@pytest.mark.parametrize("config", [*map(tiny, FAMILIES), GROUPED_FALCON], ids=[*FAMILIES, "grouped_falcon"])
def test_what_the_graph_allows_computes_the_same_model(config):
    small = job(config, training={"precision": "fp32"})
    graph = graph_of(small)
    is_own = config["model_type"] == "falcon" and FALCON_HAS_OWN_ATTENTION
    assert graph.attention == ("sdpa" if is_own else "autopar")
    assert graph.unsupported.keys() - {"ep"} == ({"cp"} if is_own else set())
    assert {block.path for block in graph.blocks if not block.splits} == (
        {"self_attention"} if is_own else set()
    )
    model = soundness.real_model(small, graph)
    soundness.check_kernels(model, graph)
    assert soundness.check_width_split(model, graph) > 0
    if not is_own and not any(block.kind == "mixer" for block in graph.blocks):
        soundness.check_token_split(model, graph)


@pytest.mark.parametrize(
    ("config", "refused"),
    [
        (tiny("t5"), {"train", "cp", "pp"}),
        (tiny("bert"), {"train", "cp"}),
        (tiny("falcon", alibi=True), {"cp"}),
        (tiny("llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}), {"cp"}),
        (SHARED_KV, {"tp", "pp"}),
    ],
    ids=["t5", "bert", "alibi", "dynamic_rope", "shared_kv"],
)
def test_families_that_rule_something_out(config, refused):
    assert refused <= graph_of(job(config)).unsupported.keys()


@pytest.mark.parametrize(
    "config",
    [tiny("olmo2"), tiny("gpt2", n_head=8, rotary_dim=4) | {"model_type": "codegen"}],
    ids=["norm_over_all_heads", "fused_in_another_order"],
)
def test_attention_that_a_split_would_change_stays_whole(config):
    assert {block.path for block in graph_of(job(config)).blocks if block.splits} == {"mlp"}


def changed(change):
    def build():
        model = Model()
        for layer in model.layers:
            change(layer)
        return model

    return graph_of(spec_job(build))


@pytest.mark.parametrize(
    "activation",
    [
        lambda x: x.softmax(-1),
        lambda x: x / x.norm(dim=-1, keepdim=True),
        lambda x: x.roll(1, -1),
        lambda x: x.flip(-1),
        lambda x: x - x.mean(),
        lambda x: x / x.shape[-1],
        lambda x: x.unflatten(-1, (2, -1)).transpose(-1, -2).flatten(-2),
    ],
    ids=["softmax", "norm", "roll", "flip", "mean", "width", "shuffle"],
)
def test_an_mlp_that_mixes_its_width_stays_whole(activation):
    graph = changed(lambda layer: setattr(layer.mlp, "activation", activation))
    assert {block.path for block in graph.blocks if block.splits} == {"attention"}


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x.cumsum(1),
        lambda x: x.roll(1, 1),
        lambda x: nn.functional.pad(x, (0, 0, 1, -1)),
        lambda x: x * torch.arange(x.shape[1], device=x.device, dtype=x.dtype)[:, None],
        lambda x: x / x.shape[1],
    ],
    ids=["cumsum", "roll", "shift", "position", "length"],
)
def test_a_layer_that_works_along_the_sequence_keeps_its_tokens_together(mix):
    graph = changed(lambda layer: setattr(layer, "forward", lambda x: Layer.forward(layer, mix(x))))
    assert "sequence_parallel" in graph.unsupported


@pytest.mark.parametrize("sharers", [(0, 1), (1, 2)])
def test_a_weight_that_layers_share_rules_out_a_pipeline_and_counts_once(sharers):
    def build():
        model = Model()
        first, second = (model.layers[index].mlp.up for index in sharers)
        second.weight = first.weight
        return model

    graph = graph_of(spec_job(build))
    assert "shares" in graph.unsupported["pp"]
    assert graph.parameter_count == sum(parameter.numel() for parameter in build().parameters())


def test_layers_that_differ_only_in_a_function_are_both_traced():
    def build():
        model = Model()
        model.layers[2].mlp.activation = lambda x: x.softmax(-1)
        return model

    assert graph_of(spec_job(build)).layer_counts == {"dense": 2, "dense#2": 1}
