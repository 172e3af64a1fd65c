"""Whole runs on a frozen base or with narrow states: what they save, and that they resume."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import autopar
from autopar.config.loading import with_values
from autopar.errors import InputError
from autopar.graph.cache import graph_of
from autopar.launch.starting import run_ranks
from autopar.training.loop import train
from autopar.weights import nf4
from tests.helpers import tiny
from tests.helpers.runs import column, final_weights, metrics, run, run_job

peft = pytest.importorskip("peft")
pytest.importorskip("torchao")

SIZES = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 67}
IDS = torch.arange(64).view(4, 16)
CONSTANT = {"optimizer__schedule": "constant", "optimizer__warmup_steps": 0}


def save_base(folder, family="llama", **fields):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**tiny(family, **SIZES | fields)))
    model.save_pretrained(folder)
    return folder


def train_and_save(jobs):
    losses = {}
    for folder, each in jobs.items():
        model = autopar.parallelize(each)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=0.02, foreach=False)
        for _ in range(2):
            model.forward_backward({"input_ids": IDS})
            optimizer.step()
            optimizer.zero_grad()
        model.save_pretrained(folder)
        losses[folder.name] = model.evaluate({"input_ids": IDS})
    return losses


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    plain, tied = save_base(root / "base"), save_base(root / "tied base", tie_word_embeddings=True)
    conv = save_base(root / "conv base", "gpt2", n_layer=2, bos_token_id=None, eos_token_id=None)
    options = {"r": 4, "dropout": 0.2, "use_rslora": True, "merge": True, "target_modules": "all-linear"}
    in_full = options | {"modules_to_save": ["lm_head", "layers.1.mlp", "norm"]}
    cases = {
        "freeze": (plain, {"dp_size": 2}, {"precision": "bf16", "freeze": ["*.mlp", "lm_head"]}),
        "untied": (plain, {"tp_size": 2}, {"lora": in_full}),
        "tied": (tied, {"pp_size": 2}, {"lora": in_full}),
        "conv": (conv, {"dp_size": 2}, {"lora": options}),
        "nf4": (plain, {"dp_size": 2}, {"lora": options, "dtypes": {"frozen_weights": "nf4"}}),
        "bf16": (plain, {"dp_size": 2}, {"lora": options, "precision": "bf16"}),
    }
    jobs = {
        root / name: run_job(root / name, base, plan, **more) for name, (base, plan, more) in cases.items()
    }
    return root, run_ranks(train_and_save, 2, jobs, timeout_s=300)[0]


def test_an_fp32_base_is_not_saved_rounded(saved):
    base, trained = (load_file(saved[0] / name / "model.safetensors") for name in ("base", "freeze"))
    unchanged = {name for name in base if base[name].equal(trained[name])}
    assert unchanged == {name for name in base if ".mlp." in name or "lm_head" in name}


@pytest.mark.filterwarnings("ignore::UserWarning")  # peft warns of Conv1D and of tied modules.
@pytest.mark.parametrize("case", ["untied", "tied", "conv"])
def test_the_adapter_and_the_merged_model_give_the_trained_loss(saved, case):
    root, losses = saved
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(str(root / case))(input_ids=IDS, labels=IDS)
    merged = AutoModelForCausalLM.from_pretrained(root / f"{case}-merged")(input_ids=IDS, labels=IDS)
    assert adapted.loss.item() == pytest.approx(losses[case], rel=1e-5)
    torch.testing.assert_close(merged.logits, adapted.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("case", ["nf4", "bf16"])
def test_an_adapter_is_merged_into_the_base_s_own_values(saved, case):
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(str(saved[0] / case)).merge_and_unload()
    ours = load_file(saved[0] / f"{case}-merged" / "model.safetensors")
    torch.testing.assert_close(ours, theirs.state_dict(), atol=1e-6, rtol=1e-6)


def test_a_loaded_base_is_quantized_as_a_whole_one_is(saved):
    model = peft.AutoPeftModelForCausalLM.from_pretrained(str(saved[0] / "nf4"))
    for name, parameter in model.named_parameters():
        if name.endswith("base_layer.weight"):
            parameter.data = nf4.rounded(parameter.data)
    assert model(input_ids=IDS, labels=IDS).loss.item() == pytest.approx(saved[1]["nf4"], rel=1e-5)


def test_modules_to_save_and_dropout_reach_the_graph(tmp_path):
    def graph(**lora):
        return graph_of(run_job(tmp_path / "out", tiny("llama", **SIZES), lora={"r": 4} | lora))

    def trained(graph):
        parts = [graph.embedding, graph.head, *(graph.layer_type(layer.kind) for layer in graph.layers)]
        return sum(p.size for part in parts for p in part.parameters if p.trainable)

    def saved_bytes(graph):
        return sum(each.bytes[2] for each in graph.layer_types[0].saved)

    more = trained(graph(modules_to_save=["lm_head", "layers.1.mlp.up_proj"])) - trained(graph())
    assert more == 67 * 64 + 64 * 128 - 4 * (64 + 128)
    assert saved_bytes(graph(dropout=0.1)) > saved_bytes(graph())
    with pytest.raises(InputError, match=r"modules_to_save has 'lm_haed'.*lm_head"):
        graph(modules_to_save=["lm_haed"])


@pytest.mark.parametrize(
    "values",
    [
        {"lora": {"r": 4, "dropout": 0.1}, "dtypes": {"frozen_weights": "nf4", "optimizer_states": "int8"}},
        {
            "precision": "bf16",
            "dtypes": {"master_weights": "none", "gradients": "bf16", "optimizer_states": "bf16"},
        },
    ],
    ids=["nf4 and int8", "all in bf16"],
)
def test_narrow_formats_resume_exactly_and_under_another_plan(tmp_path, values):
    model, values = tiny("llama", **SIZES), values | CONSTANT | {"checkpoint_every": 2}
    whole = run(tmp_path / "whole", model, {"dp_size": 2}, **values)
    run(tmp_path / "parts", model, {"dp_size": 2}, **values, steps=2)
    assert column(run(tmp_path / "parts", model, {"dp_size": 2}, **values)) == column(whole)
    torch.testing.assert_close(
        final_weights(tmp_path / "parts"), final_weights(tmp_path / "whole"), rtol=0, atol=0
    )
    same, other = (
        column(run(tmp_path / name, model, plan, **values, steps=6))
        for name, plan in (("whole", {"dp_size": 2}), ("parts", {"pp_size": 2}))
    )
    assert other == pytest.approx(same, rel=2e-3)


def test_a_base_that_only_checkpoints_hold_is_not_rounded_on_resuming(tmp_path):
    job = run_job(tmp_path / "out", lora={"r": 4}, precision="bf16", steps=1)
    train(with_values(job, {"training.dtypes.frozen_weights": "fp32"}))
    before = load_file(tmp_path / "out/final-base/model.safetensors")["model.embed_tokens.weight"].clone()
    train(with_values(job, {"training.steps": 2}))
    after = load_file(tmp_path / "out/final-base/model.safetensors")["model.embed_tokens.weight"]
    assert after.equal(before) and not after.equal(after.bfloat16().float())


def test_a_finished_run_is_merged_later_but_never_goes_on_over_another_base(tmp_path):
    job = run_job(tmp_path / "out", save_base(tmp_path / "base"), lora={"r": 4}, steps=2)
    train(job)
    train(with_values(job, {"training.lora.merge": True}))
    assert (tmp_path / "out/final-merged/model.safetensors").is_file() and len(metrics(tmp_path / "out")) == 2
    with pytest.raises(InputError, match="the quantization of the base"):
        train(with_values(job, {"training.dtypes.frozen_weights": "nf4", "training.steps": 3}))
