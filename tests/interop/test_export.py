import ast
import json
import random
import re
import shlex
import subprocess
from dataclasses import replace

import pytest
import yaml

import autopar
from autopar.config.loading import load_job
from autopar.errors import InputError
from autopar.interop.exporting import EXPORTERS, export_job
from autopar.interop.importing import import_job, read_job
from autopar.interop.rope import beyond_megatron, beyond_torchtitan
from autopar.interop.shapes import config_of
from autopar.models.source import presets
from autopar.plan.resolving import plan_of
from autopar.plan.workload import workload_of
from tests.helpers import job, tiny

# The others are in test_fine_tuning.py.
PRETRAINERS = ("torchtitan", "megatron", "hyper-parallel")
CHUNKED = [{"match": "*", "replace_module": {"_target_": "autopar.modules.ChunkedLoss", "chunks": 4}}]


def priced(found):
    workload = workload_of(found)
    plan = plan_of(workload)
    plan = plan if plan.cp_size > 1 else replace(plan, cp_method="")
    return plan, workload.graph.parameter_count, found.training.precision, autopar.estimate(found).step_time_s


def round_trip(original, target, tmp_path):
    (tmp_path / "export").write_text(export_job(original, target).text)
    return import_job(tmp_path / "export").job


def random_job(chance, source, engine):
    pick = chance.choice
    pp, virtual, layers = pick([1, 2, 2]), pick([1, 2]), 4
    cuts = sorted(chance.randint(0, layers) for _ in range(pp * virtual - 1))
    plan = {key: pick([1, 2]) for key in ("tp_size", "cp_size")} | {"pp_size": pp}
    plan |= {
        "zero_stage": pick([0, 1, 2, 3]),
        "dp_shard_size": pick([1, 2, "auto"]),
        "ep_size": pick([1, 1, 4]),
    }
    plan |= {key: pick([True, "auto", False]) for key in ("sequence_parallel", "loss_parallel")}
    plan["cp_method"] = pick(["ulysses", "gather_kv"])
    plan["recompute"] = pick(["none", "selective", "full", {"0": "full"}, {"0": "full", "2": "full"}])
    if pp > 1:
        plan["pp_split"] = {"layers": [b - a for a, b in zip([0, *cuts], [*cuts, layers], strict=True)]}
        plan["pp_schedule"] = pick(
            ["1f1b", "gpipe"] if virtual == 1 else ["interleaved_1f1b", "zbv", "dualpipev"]
        )
    return job(
        presets()[source] | {"num_hidden_layers": layers},
        engine=engine,
        cluster={"nodes": pick([1, 3]), "device": pick(["h100-sxm-80gb", "h200-sxm-141gb"])},
        training={"global_batch_size": 96, "micro_batch_size": pick([1, 2])},
        accelerator=plan,
    )


@pytest.mark.parametrize("source", ["tiny-llama", "qwen3-30b-a3b"])
@pytest.mark.parametrize("target", PRETRAINERS)
def test_export_then_import_gives_the_same_plan_and_price(target, source, tmp_path):
    chance, plans = random.Random(0), []
    while len(plans) < 10:
        original = random_job(chance, source, EXPORTERS[target].ENGINE)
        try:
            export_job(original, target)
        except InputError:
            continue
        plans.append(priced(original))
        assert priced(round_trip(original, target, tmp_path)) == plans[-1]
    assert {plan.pp_size for plan, *_ in plans} == ({1} if target == "hyper-parallel" else {1, 2})


@pytest.mark.parametrize(
    ("target", "source", "sections"),
    [
        ("megatron", tiny("deepseek_v3"), {"accelerator": {"ep_size": 2, "pp_size": 2}}),
        ("megatron", tiny("mixtral"), {"accelerator": {"tp_size": 2, "async_tp": True}}),
        ("megatron", tiny("gpt2"), {"training": {"precision": "fp16"}}),
        ("megatron", "tiny-llama", {"training": {"precision": "fp8"}}),
        ("torchtitan", "tiny-llama", {"training": {"precision": "fp8"}, "plan_overrides": CHUNKED}),
        ("torchtitan", "tiny-llama", {"training": {"loss_kernel": "fused"}}),
        ("torchtitan", "tiny-llama", {"training": {"compile": True}, "accelerator": {"offload": True}}),
    ],
)
def test_models_and_options_come_back(target, source, sections, tmp_path):
    original = job(source, engine=target, **sections)
    assert priced(round_trip(original, target, tmp_path)) == priced(original)


YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 0.7, "mscale_all_dim": 0.7}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 8192}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def with_rope(source, rope):
    return job(source, model={"config_overrides": {"rope_scaling": {"rope_theta": 5e4} | rope}})


@pytest.mark.parametrize(
    ("target", "source", "rope"),
    [
        ("megatron", tiny("deepseek_v3"), YARN),
        ("megatron", "tiny-llama", LLAMA3),
        ("torchtitan", "tiny-llama", LLAMA3),
    ],
)
def test_rotary_settings_and_the_norms_epsilon_come_back(target, source, rope, tmp_path):
    original = with_rope(source, rope)
    (tmp_path / "export").write_text(export_job(original, target).text)
    before, after = (config_of(each.model) for each in (original, read_job(tmp_path / "export").job))
    assert after.rope_parameters == {"rope_theta": 5e4} | rope
    assert after.rms_norm_eps == before.rms_norm_eps


@pytest.mark.parametrize("target", ["megatron", "torchtitan"])
def test_rotary_scaling_that_a_target_lacks_is_refused(target):
    scaled = with_rope("tiny-llama", {"rope_type": "linear", "factor": 2.0})
    with pytest.raises(InputError, match="rotary rope_type 'linear'") as refused:
        export_job(scaled, target)
    way_out = shlex.split(re.search(r"\(--set (.*)\)", str(refused.value))[1])
    assert export_job(load_job(scaled.to_dict(), way_out), target).text


@pytest.mark.parametrize(
    ("beyond", "family", "rope", "setting"),
    [
        (beyond_megatron, "llama", LLAMA3, {"high_freq_factor": 2.0}),
        (beyond_megatron, "llama", LLAMA3, {"rope_theta": 0.5}),
        (beyond_megatron, "deepseek_v3", YARN, {"beta_fast": 1.0}),
        (beyond_torchtitan, "deepseek_v3", YARN, {"attention_factor": 2.0}),
        (beyond_torchtitan, "qwen3", {}, {"partial_rotary_factor": 0.5}),
    ],
)
def test_a_rotary_setting_that_a_target_fixes_is_named(beyond, family, rope, setting):
    assert beyond({"rope_theta": 5e4} | rope | setting, family) == setting


@pytest.mark.parametrize("layers", [30, 61, 94, 126])
def test_every_layer_is_placed_once(layers):
    deep = job(model={"config_overrides": {"num_hidden_layers": layers}}, accelerator={"pp_size": 4})
    split = list(plan_of(workload_of(deep)).pp_split)
    assert sum(split) == layers
    strings = [
        node.value
        for node in ast.walk(ast.parse(export_job(deep, "torchtitan").text))
        if isinstance(node, ast.Constant)
    ]
    assert [text for text in strings if str(text).startswith("layers.")] == [
        f"layers.{i}" for i in range(layers)
    ]
    assert "'Et*{}|t*{}|t*{}|t*{}L'".format(*split) in export_job(deep, "megatron").text


@pytest.mark.parametrize(
    ("target", "sections", "message"),
    [
        ("torchtitan", {"accelerator": {"recompute": {"0": "full"}}}, "differs by layer"),
        ("torchtitan", {"accelerator": {"cp_size": 2, "cp_method": "ulysses"}}, "cp_method"),
        ("torchtitan", {"optimizer": {"name": "muon"}}, "optimizer muon"),
        (
            "torchtitan",
            {"accelerator": {"pp_size": 4}, "training": {"global_batch_size": 4}, "engine": "megatron"},
            "m >= pp",
        ),
        ("megatron", {"accelerator": {"recompute": {"3": "full"}}}, "first layers"),
        ("megatron", {"accelerator": {"pp_size": 2, "pp_schedule": "zbv"}}, "pp_schedule"),
        ("megatron", {"plan_overrides": CHUNKED}, "ChunkedLoss"),
        ("hyper-parallel", {"accelerator": {"pp_size": 2}}, "a pipeline"),
        ("hyper-parallel", {"training": {"freeze": ["model.norm"]}}, "training.freeze"),
    ],
)
def test_what_a_target_cannot_express_is_refused(target, sections, message):
    with pytest.raises(InputError, match=f"(?s){message}.*--set {EXPORTERS[target].SEARCH_SETTING}"):
        export_job(job(**sections), target)


@pytest.mark.parametrize("target", PRETRAINERS)
def test_a_targets_space_holds_plans_that_it_takes(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = autopar.search(
        job(engine=EXPORTERS[target].ENGINE, search={"space": target}, cluster={"devices_per_node": 4})
    )
    assert found.plans
    for ranked in found.plans:
        assert priced(round_trip(ranked.job, target, tmp_path)) == priced(ranked.job)


def test_a_torchtitan_stage_without_a_spared_parameter_exports(tmp_path):
    optimizer = {"weight_decay": 0.1, "no_decay": ["norm", "bias"]}
    plan = {"pp_size": 2, "pp_split": {"layers": [0, 4]}}
    original = job(tiny("llama"), engine="torchtitan", optimizer=optimizer, accelerator=plan)
    assert "optimizer=StageOptimizers.Config(" in export_job(original, "torchtitan").text
    read = round_trip(original, "torchtitan", tmp_path)
    assert priced(read) == priced(original) and read.optimizer.no_decay == original.optimizer.no_decay


def test_another_engine_is_mentioned():
    assert not export_job(job(engine="megatron", accelerator={"pp_size": 2}), "megatron").notes
    (note,) = export_job(job(accelerator={"pp_size": 2}), "megatron").notes
    assert "priced for engine torch" in note
    assert "zero_stage is left free, which means 1 there, not 3" in note


def test_a_name_stays_text(tmp_path):
    path = tmp_path / "a'\"\ntouch made #$(touch made)`touch made`<b>\u2028\r.json"
    path.write_text(json.dumps(tiny("llama")))
    plain, named = job(tiny("llama")), job(path)
    sources = [ast.dump(ast.parse(export_job(each, "torchtitan").text)) for each in (plain, named)]
    assert sources[0] == sources[1]
    model = yaml.safe_load(export_job(named, "hyper-parallel").text)["model"]
    assert model["pretrained_model_name_or_path"] == str(path)
    script = 'torchrun() { printf "%s\\n" "$@"; }\n' + export_job(named, "megatron").text
    ran = subprocess.run(["bash", "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "--num-layers\n4\n" in ran.stdout
    assert not ran.stderr
    assert not (tmp_path / "made").exists()
