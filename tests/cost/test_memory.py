import pytest

import autopar
from autopar.graph.cache import graph_of
from autopar.hardware.figures import GIB
from tests.helpers import job, job_tree, tiny

ONE_DEVICE = {"devices_per_node": 1}
PARAMETERS = 229_952  # of tiny-llama


def memory_bytes(source="tiny-llama", **sections):
    found = autopar.estimate(job(source, **sections))
    return {name: size * GIB for name, size in found.memory_breakdown_gib.items()}


def parameter_count(source, keep):
    graph = graph_of(job(source))
    kinds = [graph.embedding, graph.head, *(graph.layer_type(layer.kind) for layer in graph.layers)]
    return sum(parameter.size for kind in kinds for parameter in kind.parameters if keep(parameter))


@pytest.mark.parametrize(
    ("optimizer", "states"),
    [
        ({"name": "adamw"}, 2 * PARAMETERS),
        ({"name": "sgd"}, 0),
        ({"name": "sgd", "momentum": 0.9}, PARAMETERS),
        ({"name": "muon"}, PARAMETERS + 2 * 256 * 64 + 9 * 64),  # AdamW for the ends and the norms
    ],
)
def test_optimizer_states_follow_the_name(optimizer, states):
    assert memory_bytes(cluster=ONE_DEVICE, optimizer=optimizer)["optimizer_states"] == 4 * states


def test_a_job_without_an_optimizer_is_priced_as_adamw_with_a_warning():
    with pytest.warns(autopar.AutoparWarning, match="priced as AdamW"):
        unstated = autopar.estimate(autopar.load_job(job_tree() | {"optimizer": {}}))
    assert unstated == autopar.estimate(job())


def test_frozen_parameters_have_no_gradient_or_state():
    found = memory_bytes(cluster=ONE_DEVICE, training={"freeze": ["model.embed_tokens", "lm_head"]})
    trained = PARAMETERS - 2 * 256 * 64
    assert found["parameters"] == 4 * trained + 2 * (PARAMETERS - trained)
    assert (found["gradients"], found["optimizer_states"]) == (4 * trained, 8 * trained)


@pytest.mark.parametrize(
    ("stage", "shares"), [(0, (1, 1, 1)), (1, (1, 1, 1 / 8)), (2, (1, 1 / 8, 1 / 8)), (3, (1 / 8,) * 3)]
)
def test_each_zero_stage_shards_one_thing_more(stage, shares):
    found = memory_bytes(engine="megatron", accelerator={"zero_stage": stage})
    each = [found[name] / PARAMETERS for name in ("parameters", "gradients", "optimizer_states")]
    assert each == [size * share for size, share in zip((2, 4, 12), shares, strict=True)]


def test_a_fit_counts_more_than_the_model_states():
    found = autopar.estimate(job(training={"seq_len": 2048}))
    items = found.memory_breakdown_gib
    assert min(items[name] for name in ("activations", "logits", "gathered_weights", "buffers")) > 0
    assert items["allocator_slack"] > 0 and found.usable_memory_gib < 79


def test_the_worst_stage_decides_the_fit():
    def priced(**cluster):
        plan = {"pp_size": 4, "pp_split": {"layers": [1, 2, 2, 3]}, "recompute": "full"}
        model = tiny("llama", num_hidden_layers=8, hidden_size=4096, intermediate_size=16384)
        return autopar.estimate(job(model, accelerator=plan, cluster=cluster))

    found = priced(memory_gib=80, memory_margin=0)
    peaks = [stage.peak_memory_gib for stage in found.stages]
    assert [stage.layers for stage in found.stages] == [1, 2, 2, 3]
    assert found.peak_memory_gib == peaks[3] > 1.2 * sum(peaks) / 4
    needed = 80 - found.usable_memory_gib + peaks[3]
    assert priced(memory_gib=needed + 0.01, memory_margin=0).fits
    assert not priced(memory_gib=needed - 0.01, memory_margin=0).fits


def test_more_experts_per_token_keep_more_activations():
    two, four = (memory_bytes(tiny("qwen3_moe", num_experts_per_tok=k))["activations"] for k in (2, 4))
    assert four > 1.2 * two


@pytest.mark.parametrize("ep", [1, 2, 4, 8])
@pytest.mark.parametrize("tp", [1, 2])
def test_experts_are_divided_by_ep_or_else_tp_and_norms_by_neither(tp, ep):
    model = tiny("qwen3_moe")
    experts = parameter_count(model, lambda parameter: parameter.role == "expert")
    whole = parameter_count(model, lambda parameter: parameter.role in ("norm", "router"))
    split = parameter_count(model, lambda parameter: True) - experts - whole
    found = memory_bytes(model, accelerator={"tp_size": tp, "ep_size": ep, "zero_stage": 0})
    assert found["parameters"] == 4 * (whole + split / tp + experts / (ep if ep > 1 else tp))


@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss"])
def test_what_tp_does_not_split_is_priced_whole(family):
    whole = parameter_count(tiny(family), lambda parameter: parameter.split is None)
    split = parameter_count(tiny(family), lambda parameter: parameter.split is not None)
    found = memory_bytes(tiny(family), accelerator={"tp_size": 2, "zero_stage": 0})
    assert whole > 0 and found["parameters"] == 4 * (whole + split / 2)


def test_a_tied_head_is_stored_once_unless_a_pipeline_parts_it_from_the_embedding():
    def stored(pp_size):
        tied = tiny("llama", tie_word_embeddings=True)
        found = autopar.estimate(job(tied, accelerator={"pp_size": pp_size, "zero_stage": 0}))
        return sum(stage.memory_breakdown_gib["parameters"] for stage in found.stages) * GIB / 4

    assert (stored(1), stored(2)) == (PARAMETERS - 256 * 64, PARAMETERS)


def test_offloaded_copies_keep_their_gradients_sums_on_the_device():
    sharded, copied = (
        memory_bytes(cluster={"devices_per_node": 2}, accelerator={"offload": True, "zero_stage": stage})
        for stage in (3, 0)
    )
    assert (sharded["gradients"], copied["gradients"]) == (0, 4 * PARAMETERS)
