"""What the data flow of a user's own model allows, and what it rules out."""

import json
import re

import pytest
import torch
from torch import nn

import autopar
from autopar.graph.cache import graph_of
from autopar.models.spec import ModelSpec, register_spec
from autopar.parallel.blueprint import blueprint_of
from autopar.plan.workload import workload_of
from tests.helpers import job, own_models, spec_job, tiny
from tests.helpers.own_models import Diffusion, Gpt, Grouped, noisy_images

SHORT = {"seq_len": 16}


def graph_with(style="nano", **sizes):
    return graph_of(spec_job(lambda: Gpt(style, depth=1, **sizes), training=SHORT))


@pytest.mark.parametrize("style", own_models.LAYERS)
def test_attention_and_mlp_are_split_whatever_their_names(style):
    graph = graph_with(style)
    assert sorted((block.kind, bool(block.splits)) for block in graph.blocks) == [
        ("attention", True),
        ("mlp", True),
    ]
    assert ("cp" in graph.unsupported) == (style == "by_head")
    (layer,) = graph.layer_types
    assert [p.role for p in layer.parameters].count("row_wise") == 2
    assert all(op.sharding == "split" for op in layer.ops if op.matmul or op.core)


@pytest.mark.parametrize(
    ("style", "entries"), [("grouped", ("alpha",)), ("rewired", ()), ("stopped", ()), ("twice", ())]
)
def test_only_plain_calls_of_plain_linears_are_left_to_async_tp(style, entries):
    found = {block.kind: block.entries for block in graph_with(style).blocks}
    assert found == {"attention": ("alpha", "gamma", "delta"), "mlp": entries}


def test_a_table_of_few_positions_is_traced_and_limits_the_length():
    assert graph_with(positions=16).max_positions == 16


def cached(self, length, device):
    if self.kept is None or len(self.kept) != length:
        self.kept = torch.arange(length, device=device)[:, None] * self.table[1]
    return self.kept


@pytest.mark.parametrize(
    "angles",
    [
        lambda self, length, device: self.table[1 : length + 1],
        lambda self, length, device: self.table[-length:],
        lambda self, length, device: self.table[:length].flip(0),
        lambda self, length, device: self.table[:length] / length,
        lambda self, length, device: self.table[:length] + self.table[:16].sum(0),
        lambda self, length, device: torch.tensor(range(length), device=device)[:, None] * self.table[1],
        cached,
    ],
    ids=["offset", "from_the_end", "flipped", "by_the_length", "ambiguous", "from_a_list", "cached"],
)
def test_positions_that_cp_cannot_replace_rule_it_out(angles, monkeypatch):
    monkeypatch.setattr(Grouped, "angles", angles)
    monkeypatch.setattr(Grouped, "kept", None, raising=False)
    assert "cp" in graph_with("grouped").unsupported


@pytest.mark.parametrize(
    "options",
    [
        lambda q: {"is_causal": False, "attn_mask": q.new_zeros(q.shape[2], q.shape[2])},
        lambda q: {"is_causal": False},
        lambda q: {"is_causal": True, "scale": 1 / q.shape[2]},
    ],
    ids=["mask", "bidirectional", "scaled_by_the_length"],
)
def test_attention_that_cp_would_change_rules_it_out(options, monkeypatch):
    def attend(q, k, v, **_):
        return nn.functional.scaled_dot_product_attention(q, k, v, **options(q))

    monkeypatch.setattr(own_models, "sdpa", attend)
    assert "cp" in graph_with().unsupported


def test_attention_that_mixes_its_heads_stays_whole_and_keeps_cp(monkeypatch):
    plain = own_models.sdpa
    monkeypatch.setattr(own_models, "sdpa", lambda q, k, v, **_: plain(q, k.roll(1, 1), v))
    graph = graph_with()
    assert [block.kind for block in graph.blocks if block.splits] == ["mlp"] and "cp" not in graph.unsupported


def test_positions_from_the_length_rule_out_packing():
    assert "position_ids" in blueprint_of(workload_of(spec_job(Gpt, training=SHORT))).packing_refusal


def test_a_refusal_of_tp_drafts_an_override_and_names_the_hook():
    def build():
        model = Gpt(heads=1, depth=1)
        model.body.c[0].four[1] = nn.Softmax(-1)
        return model

    with pytest.raises(autopar.InputError, match="parallelize_fn, and list tp in supported_axes") as error:
        autopar.estimate(spec_job(build, training=SHORT, accelerator={"tp_size": 2}))
    entry = json.loads(re.search(r"\{.*\}", str(error.value)).group())
    stated = graph_of(spec_job(lambda: Gpt(heads=1, depth=1), training=SHORT, plan_overrides=[entry]))
    assert [block.path for block in stated.blocks if block.splits] == ["four"]


def diffusion_job(name, build, **sections):
    register_spec(name, ModelSpec(name, build_model_fn=lambda job: build(), example_inputs_fn=noisy_images))
    return job(None, model={"name": name}, training=SHORT, **sections)


def test_a_frozen_conditioning_is_sent_too():
    def build():
        model = Diffusion(16, depth=2)
        for module in (model.clock, model.classes):
            module.requires_grad_(False)
        return model

    graph = graph_of(diffusion_job("frozen-conditioning", build))
    assert graph.carried_tokens == 1 and "pp" not in graph.unsupported


def test_a_conditioning_that_the_first_layer_does_not_get_rules_out_pp():
    def build():
        model = Diffusion(16, depth=2)
        model.stack[0].register_forward_pre_hook(lambda _, args: (args[0], args[1] * 2))
        return model

    with pytest.raises(autopar.InputError, match=r"cannot use pp.*pipelining_fn"):
        autopar.estimate(diffusion_job("changed-conditioning", build, accelerator={"pp_size": 2}))


def test_a_bidirectional_model_is_refused_beyond_dp():
    with pytest.raises(autopar.InputError, match="under dp only"):
        autopar.estimate(job(tiny("bert"), accelerator={"pp_size": 2}))
