"""An export or import trains as its source does, or says that it cannot."""

import ast
import re

import pytest
import yaml

from autopar.errors import InputError
from autopar.interop.exporting import export_job
from autopar.interop.importing import import_job, read_job
from autopar.interop.shapes import config_of, rope_in
from tests.helpers import job, tiny
from tests.interop.test_export import PRETRAINERS, round_trip
from tests.interop.test_import import SAMPLES, edited

DECAY = {"weight_decay": 0.1, "no_decay": ["norm", "bias"]}
HYPER_PARALLEL = {
    "model": {"pretrained_model_name_or_path": "tiny-llama"},
    "training": {"global_batch_size": 8, "train_iters": 50},
    "dataset": {"data_transform": {"max_seq_len": 128}},
    "optimizer": {"_target_": "hyper_parallel.components.optim.AdamW", "adamw_config": {"adamw_lr": 1e-4}},
}


def megatron(tmp_path, flags, *sets):
    return read_job(edited(tmp_path, "megatron.sh", "--bf16", f"--bf16 {flags}"), sets)


def hyper_parallel(tmp_path, **sections):
    tree = HYPER_PARALLEL | {
        name: HYPER_PARALLEL[name] | value if name in HYPER_PARALLEL else value
        for name, value in sections.items()
    }
    (tmp_path / "train.yaml").write_text(yaml.safe_dump(tree))
    return import_job(tmp_path / "train.yaml")


def flags_of(exported):
    return dict(re.findall(r"(?m)^ +--(\S+) ?(.*)$", exported.text))


def has_note(imported, text):
    return any(text in note for note in imported.notes)


@pytest.mark.parametrize("target", PRETRAINERS)
def test_muon_is_not_exported(target):
    with pytest.raises(InputError, match="optimizer muon"):
        export_job(job(optimizer={"name": "muon"}, accelerator={"zero_stage": 0}), target)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("megatron.sh", "--bf16", "--bf16 --optimizer dist_muon"),
        ("mindformers.yaml", "AdamW", "MyMUON"),
        ("hyper_parallel.yaml", "dataset:", "optimizer: {_target_: optim.Muon}\ndataset:"),
    ],
)
def test_muon_is_imported_only_when_asked_for(tmp_path, name, old, new):
    path = edited(tmp_path, name, old, new)
    with pytest.raises(InputError, match=r"its Muon scales.*--set optimizer.name=muon"):
        read_job(path)
    assert read_job(path, ["optimizer.name=muon"]).job.optimizer.name == "muon"


@pytest.mark.parametrize("target", PRETRAINERS)
def test_the_optimizer_comes_back(target, tmp_path):
    settings = {"lr": 2e-5, "min_lr": 2e-6, "betas": [0.8, 0.9], "eps": 1e-6, "schedule": "cosine"} | DECAY
    original = job(optimizer=settings | {"warmup_ratio": 0.025}, training={"steps": 100, "max_grad_norm": 2})
    back, expected = round_trip(original, target, tmp_path), job(optimizer=settings | {"warmup_steps": 3})
    assert back.optimizer.min_lr == pytest.approx(2e-6)
    assert back.optimizer.model_dump(exclude={"min_lr"}) == expected.optimizer.model_dump(exclude={"min_lr"})
    assert (back.training.steps, back.training.max_grad_norm) == (100, 2)


@pytest.mark.parametrize("target", ["torchtitan", "hyper-parallel"])
def test_decay_of_everything_comes_back(target, tmp_path):
    back = round_trip(job(optimizer={"weight_decay": 0.1}), target, tmp_path).optimizer
    assert (back.weight_decay, back.no_decay) == (0.1, ())


@pytest.mark.parametrize(
    ("target", "source", "no_decay", "plan"),
    [
        ("megatron", "tiny-llama", [], {}),
        ("megatron", "tiny-llama", ["norm", "embedding"], {}),
        ("megatron", tiny("gpt2"), ["norm"], {}),
        ("torchtitan", "tiny-llama", ["model.layers.0"], {}),
    ],
)
def test_decay_that_a_target_cannot_match_is_refused(target, source, no_decay, plan):
    with pytest.raises(InputError, match="no_decay"):
        export_job(
            job(source, optimizer={"weight_decay": 0.1, "no_decay": no_decay}, accelerator=plan), target
        )
    assert export_job(job(source, optimizer={"no_decay": no_decay}, accelerator=plan), target).text


def test_globs_are_exported_by_what_they_select():
    assert export_job(job(optimizer=DECAY | {"no_decay": ["*norm.weight"]}), "megatron").text
    text = export_job(job(optimizer=DECAY | {"no_decay": ["lm_head"]}), "hyper-parallel").text
    assert "lm_head.weight" in (keywords := yaml.safe_load(text)["optimizer"]["no_decay_params"])
    assert "norm" not in keywords


def test_absent_settings_have_the_trainers_defaults(tmp_path):
    for found in (read_job(SAMPLES / "megatron.sh").job, hyper_parallel(tmp_path).job):
        assert (found.optimizer.weight_decay, found.optimizer.no_decay) == (0.01, ("norm", "bias"))
    titan = read_job(SAMPLES / "torchtitan.toml").job
    assert (titan.optimizer.weight_decay, titan.optimizer.no_decay, titan.training.steps) == (0.1, (), 10000)
    unclipped = edited(
        tmp_path, "mindformers.yaml", "callbacks", "runner_wrapper: {use_clip_grad: no}\ncallbacks"
    )
    assert not read_job(unclipped).job.training.max_grad_norm
    decayed = edited(tmp_path, "mindformers.yaml", "AdamW", "AdamW, weight_decay: 0.1")
    assert read_job(decayed).job.optimizer.no_decay == ("norm", "bias")
    with_experts = megatron(tmp_path, "--num-experts 4").job
    assert config_of(with_experts.model).rope_parameters["rope_theta"] == 10000
    latent = megatron(tmp_path, "--multi-latent-attention").job
    assert config_of(latent.model).rope_parameters == {"rope_type": "default", "rope_theta": 10000}


def test_hyper_parallels_older_layout_has_defaults_of_its_own(tmp_path):
    train = "train: {global_batch_size: 8, accelerator: {cp: 2}}"
    (tmp_path / "old.yaml").write_text(
        f"model: {{weights_path: tiny-llama}}\ndata: {{max_seq_len: 64}}\n{train}"
    )
    found = read_job(tmp_path / "old.yaml").job
    assert (found.optimizer.schedule, found.optimizer.min_lr) == ("cosine", 1e-5)
    assert (found.optimizer.warmup_of(found.training.steps), found.accelerator.cp_method) == (10, "ulysses")


def test_keywords_become_the_globs_that_match(tmp_path):
    imported = hyper_parallel(tmp_path, optimizer={"no_decay_params": ["bias", "Embed"]})
    assert imported.job.optimizer.no_decay == ("*embed*",)


def test_torchtitans_own_patterns_are_asked_about(tmp_path):
    path = tmp_path / "config.py"
    text = export_job(job(optimizer=DECAY), "torchtitan").text
    path.write_text(re.sub(r"pattern='\(.*'", "pattern='wo'", text))
    with pytest.raises(InputError, match=r"spares 'wo'.*--set optimizer.no_decay"):
        read_job(path)
    assert read_job(path, ["optimizer.no_decay=['*.o_proj']"]).job.optimizer.no_decay == ("*.o_proj",)


@pytest.mark.parametrize(
    ("flags", "steps", "warmup"),
    [
        ("--train-iters 50 --lr-warmup-fraction .03", 50, 2),
        ("--train-iters 100 --lr-warmup-fraction 0.07", 100, 7),
        ("--train-iters 500 --lr-decay-iters 300 --lr-warmup-fraction 0.01", 500, 3),
        ("--train-samples 1600 --lr-warmup-samples 160", 100, 10),
    ],
)
def test_megatrons_warmup(tmp_path, flags, steps, warmup):
    imported = megatron(tmp_path, flags)
    assert (imported.job.training.steps, imported.job.optimizer.warmup_of(steps)) == (steps, warmup)
    assert has_note(imported, "decay ends at step 300") == ("decay" in flags)
    assert megatron(tmp_path, flags, "optimizer.warmup_steps=5").job.optimizer.warmup_of(steps) == 5


def test_a_warmup_ratio_is_rounded_as_its_trainer_does(tmp_path):
    path = edited(tmp_path, "mindformers.yaml", "1.e-4", "1.e-4, warmup_ratio: 0.03, total_steps: -1")
    assert read_job(path).job.optimizer.warmup_ratio == 0.03
    assert has_note(read_job(path), "no number of steps")
    assert read_job(path, ["training.steps=50"]).job.optimizer.warmup_of(50) == 1
    imported = hyper_parallel(tmp_path, lr_scheduler={"lr_config": {"lr_warmup_ratio": 0.03}})
    assert imported.job.optimizer.warmup_of(50) == 1


@pytest.mark.parametrize(
    ("target", "warmup"), [*((target, 2000) for target in PRETRAINERS), ("megatron", 1000)]
)
def test_a_warmup_longer_than_the_run_is_refused(target, warmup):
    with pytest.raises(InputError, match=r"warm-up.*optimizer.warmup_steps="):
        export_job(job(optimizer={"warmup_steps": warmup}, training={"steps": 1000}), target)


def test_what_may_matter_gets_a_line_of_its_own(tmp_path):
    imported = megatron(
        tmp_path, "--log-interval 1 --reset-position-ids --never-heard-of 3 --fp8-format e4m3"
    )
    assert imported.ignored == ["--log-interval", "--save"]
    for start in ("--reset-position-ids is", "--never-heard-of '3' is", "--fp8-format e4m3"):
        assert any(note.startswith(start) for note in imported.notes)
    section = "train_dataset: {shuffle: true, config: {eod_mask_loss: true, reset_position_ids: false}}"
    imported = read_job(edited(tmp_path, "mindformers.yaml", "callbacks", f"{section}\ncallbacks"))
    assert has_note(imported, "train_dataset.config.eod_mask_loss is not carried over")
    assert {"train_dataset.shuffle", "train_dataset.config.reset_position_ids"} < set(imported.ignored)
    compiled = "[compile]\nenable = true\ncomponents = ['loss']\n[metrics]"
    training = read_job(edited(tmp_path, "torchtitan.toml", "[metrics]", compiled)).job.training
    assert (training.compile, training.loss_kernel) == (False, "fused")


def test_mindspeeds_experts(tmp_path):
    flags = "--multi-latent-attention --num-experts 8 --first-k-dense-replace 3 --n-shared-experts 2"
    config = config_of(megatron(tmp_path, flags).job.model)
    assert (config.first_k_dense_replace, config.n_shared_experts) == (3, 2)


def test_the_balance_loss_is_scaled_to_megatrons_sum_over_layers(tmp_path):
    original = job(tiny("mixtral", output_router_logits=True, router_aux_loss_coef=0.02))
    flags = flags_of(export_job(original, "megatron"))
    assert flags["moe-router-load-balancing-type"] == "seq_aux_loss"
    assert float(flags["moe-aux-loss-coeff"]) == 0.02 * 2 / 4  # the top k, over the layers
    config = config_of(round_trip(original, "megatron", tmp_path).model)
    assert (config.output_router_logits, config.router_aux_loss_coef) == (True, 0.02)
    with pytest.raises(InputError, match="balance loss"):
        export_job(original, "hyper-parallel")


@pytest.mark.parametrize("target", ["megatron", "torchtitan"])
def test_the_deepseek_presets_rotary_scaling_comes_back(target, tmp_path):
    original = job("deepseek-v3", model={"config_overrides": {"num_hidden_layers": 4}})
    (tmp_path / "export").write_text(export_job(original, target).text)
    before, after = (rope_in(config_of(each.model)) for each in (original, read_job(tmp_path / "export").job))
    assert before["rope_type"] == "yarn"
    assert after == before


def test_torchtitan_adds_no_balancing_of_its_own():
    small = {"num_hidden_layers": 2}
    text = export_job(job("qwen3-30b-a3b", model={"config_overrides": small}), "torchtitan").text
    keywords = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.keyword)]
    assert [word.value.value for word in keywords if word.arg == "router_bias_rate"] == [0]
    with pytest.raises(InputError, match="balance loss"):
        balanced = small | {"output_router_logits": True}
        export_job(job("qwen3-30b-a3b", model={"config_overrides": balanced}), "torchtitan")


def test_what_an_export_does_not_hold_is_named(tmp_path):
    sections = {"data": {"synthetic": True, "shuffle": False}, "training": {"save_dtype": "fp32"}}
    notes = " ".join(export_job(job(model={"weights": str(tmp_path)}, **sections), "megatron").notes)
    assert "data.shuffle, training.save_dtype" in notes
    assert f"starts from random weights; to start from '{tmp_path}'" in notes


def test_hyper_parallel_keeps_fp32_weights_and_the_rates_floor():
    original = job(optimizer={"lr": 2e-5, "min_lr": 2e-6, "schedule": "cosine"})
    tree = yaml.safe_load(export_job(original, "hyper-parallel").text)
    assert tree["optimizer"]["fp32_main_params"] is True
    assert tree["fsdp_config"]["mix_precision"] == {"param_dtype": "bfloat16", "reduce_dtype": "float32"}
    assert tree["lr_scheduler"]["lr_config"] == {"lr": 2e-5, "lr_warmup_steps": 0, "min_lr": 2e-6}


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"model": {"config_overrides": {"num_hidden_layers": 2}}}, "config_overrides"),
        ({"model": {"weights": "random"}}, "model.weights"),
        ({"training": {"precision": "fp16"}}, "fp16"),
        ({"optimizer": {"schedule": "linear", "min_lr": 1e-5}}, "linear decay"),
    ],
)
def test_what_hyper_parallel_would_ignore_is_refused(sections, message):
    with pytest.raises(InputError, match=message):
        export_job(job(**sections), "hyper-parallel")


def test_hyper_parallels_floor_is_a_share_of_the_schedulers_rate(tmp_path):
    schedule = {"lr_decay_style": "cosine", "lr_config": {"min_lr": 1e-5}}
    assert hyper_parallel(tmp_path, lr_scheduler=schedule).job.optimizer.min_lr == 1e-6


@pytest.mark.parametrize(
    ("implementation", "degree", "method", "is_mixed"),
    [
        ({"_target_": "wrappers.sdpa_hf_ulysses_cp_wrapper"}, None, "ulysses", False),
        ({"_target_": "wrappers.sdpa_hf_hybrid_cp_wrapper", "ulysses_degree": 2}, None, "gather_kv", True),
        ({"_target_": "wrappers.sdpa_hf_cp_wrapper"}, None, "gather_kv", False),
        ({"_target_": "wrappers.sdpa_hf_hybrid_cp_wrapper"}, 4, "ulysses", False),
    ],
)
def test_replace_entries_and_ulysses_degree(tmp_path, implementation, degree, method, is_mixed):
    entries = [
        {"match": "*.self_attn.forward", "when": "cp", "replace": {"implementation": implementation}},
        {"match": "*.norm", "replace": {"kind": "module", "implementation": {"_target_": "their.FusedNorm"}}},
    ]
    accelerator = {"cp_size": 4, "ulysses_degree": degree}
    imported = hyper_parallel(tmp_path, accelerator=accelerator, plan_overrides=entries)
    assert (imported.job.accelerator.cp_method, has_note(imported, "mixes two")) == (method, is_mixed)
    assert has_note(imported, "'FusedNorm' in '*.norm'")


def test_mindformers_memory_cap_is_kept(tmp_path):
    context = "context: {device_target: Ascend, max_device_memory: 52.5GB}\ncallbacks"
    path = edited(tmp_path, "mindformers.yaml", "callbacks", context)
    cases = {"cluster.device=910b": 52.5, "cluster.memory_gib=40": 40, "cluster.device=h100-sxm-80gb": None}
    assert read_job(path).job.cluster.memory_gib == 52.5
    assert {given: read_job(path, [given]).job.cluster.memory_gib for given in cases} == cases
