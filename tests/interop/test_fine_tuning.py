"""The exports for accelerate, DeepSpeed, TRL and axolotl. scripts/checks/ gives them to the real trainers."""

import ast
import json
import re
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
import torch
import yaml

import autopar
from autopar.config.loading import load_job
from autopar.data import Batches
from autopar.errors import InputError
from autopar.interop.exporting import export_job
from autopar.interop.importing import import_job
from autopar.plan.resolving import plan_of
from autopar.plan.workload import workload_of
from autopar.training.optimizer import rate_at
from tests.helpers import job, job_tree, tiny

PURE_BF16 = {"master_weights": "none", "gradients": "bf16", "optimizer_states": "bf16"}
LORA = {"rank": 4, "alpha": 8, "dropout": 0.1, "use_rslora": True, "target_modules": ["q_proj", "down_proj"]}


def settings_of(text):
    """The script's constants. What is no literal, such as a dtype, comes as its source."""

    def value(node):
        if isinstance(node, ast.Dict):
            return {key.value: value(inner) for key, inner in zip(node.keys, node.values, strict=True)}
        return ast.unparse(node) if isinstance(node, ast.Attribute | ast.Call) else ast.literal_eval(node)

    assignments = (node for node in ast.parse(text).body if isinstance(node, ast.Assign))
    return SimpleNamespace(**{node.targets[0].id: value(node.value) for node in assignments})


def loaded(text):
    names = {"__name__": "exported"}
    exec(text, names)
    return SimpleNamespace(**names)


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = ({"input_ids": [*range(1, n + 3)], "labels": [-100, -100, *range(3, n + 3)]} for n in range(1, 8))
    (path := tmp_path / "it's [rows].jsonl").write_text("".join(json.dumps(row) + "\n" for row in lines))
    return str(path)


@pytest.mark.parametrize("engine", ["transformers", "deepspeed"])
def test_every_plan_that_a_search_offers_is_exported_with_its_options(engine):
    training = {"kernels": "auto", "loss_kernel": "auto", "dtypes": {"gradients": "auto"}}
    found = autopar.search(
        job(engine=engine, training=training, cluster={"devices_per_node": 4}), storage="memory"
    )
    assert len(found.plans) > 2
    for ranked in found.plans:
        plan = plan_of(workload_of(ranked.job))
        arguments = settings_of(export_job(ranked.job, engine).text).ARGUMENTS
        rows = arguments["per_device_train_batch_size"] * arguments["gradient_accumulation_steps"]
        assert rows * plan.dp_size == 16
        assert arguments["activation_checkpointing"] == (plan.recompute[0] == "full")
        liger = arguments.get("liger_kernel_config", {})
        assert liger.get("rms_norm", False) == (plan.kernels == "liger")
        assert liger.get("cross_entropy", False) == (plan.loss_kernel == "fused")
        if engine == "deepspeed":
            assert arguments["deepspeed"]["zero_optimization"]["stage"] == plan.zero_stage
            assert (f"sp_size={plan.cp_size}" in arguments.get("parallelism_config", "")) == (
                plan.cp_size > 1
            )
        else:
            assert ("fsdp" in arguments) == (plan.dp_shard_size > 1)


def test_qlora_on_hybrid_sharding_states_what_was_priced():
    dtypes = {"frozen_weights": "nf4", "optimizer_states": "int8"}
    original = job(
        engine="transformers",
        training={"lora": LORA, "dtypes": dtypes},
        accelerator={"zero_stage": 2, "dp_shard_size": 4},
    )
    script = settings_of(export_job(original, "trl").text)
    assert script.BASE_TRAINER == "trl.SFTTrainer"
    assert script.QUANTIZATION["bnb_4bit_quant_type"] == "nf4"
    assert (script.TRAINED_DTYPE, script.FROZEN_DTYPE) == ("torch.float32", "torch.bfloat16")
    assert script.LORA["target_modules"] == ["q_proj", "down_proj"] and script.LORA["use_rslora"]
    assert script.ARGUMENTS["optim"] == "adamw_torch_8bit"
    assert script.ARGUMENTS["fsdp_config"]["reshard_after_forward"] is False
    assert script.ARGUMENTS["accelerator_config"]["gradient_accumulation_kwargs"]["sync_each_batch"]
    assert "dp_replicate_size=2, dp_shard_size=4" in script.ARGUMENTS["parallelism_config"]


@pytest.mark.parametrize("packing", [False, True])
def test_the_script_reads_the_batches_of_autopars_own_run(rows, packing):
    original = job(training={"seq_len": 12, "steps": 2}, data={"path": rows, "packing": packing})
    script = loaded(export_job(original, "accelerate").text)
    written, batches = script.load_rows(script.TRAINING_ROWS), Batches(original, 256)
    assert len(written) == 32
    for step in range(2):
        theirs, ours = script.collate([written[16 * step + n] for n in range(16)]), batches.at(step, 0, 1)
        assert ("attention_mask" in theirs) != packing and ("position_ids" in theirs) == packing
        width = theirs["labels"].shape[1]
        assert not ours["attention_mask"][:, width:].any()
        assert all(theirs[key].equal(ours[key][:, :width]) for key in theirs)


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine", "wsd"])
def test_the_script_has_the_jobs_rate_at_every_step(schedule):
    original = job(
        training={"steps": 20}, optimizer={"schedule": schedule, "warmup_ratio": 0.12, "min_lr": 1e-5}
    )
    script = loaded(export_job(original, "accelerate").text)
    rates = [3e-4 * script.rate_factor(step) for step in range(20)]
    assert rates == pytest.approx([rate_at(original, step) for step in range(20)])


@pytest.mark.parametrize(
    ("no_decay", "spared"), [([], "^$"), (["norm"], "norm"), (["model.layers.1.mlp"], r"layers\.1\.mlp")]
)
def test_the_script_decays_and_freezes_what_the_job_does(no_decay, spared):
    optimizer = {"weight_decay": 0.1, "no_decay": no_decay}
    original = job(optimizer=optimizer, training={"freeze": ["model.layers.0"]})
    script = loaded(export_job(original, "accelerate").text)
    model = script.prepare_model()
    trained = {name for name, weight in model.named_parameters() if weight.requires_grad}
    assert trained == {name for name, _ in model.named_parameters() if ".layers.0." not in name}
    decayed = trained.intersection(script.Trainer.get_decay_parameter_names(None, model))
    assert decayed == {name for name in trained if not re.search(spared, name)}


def test_the_script_adapts_the_jobs_linears():
    original = job(tiny("qwen3_moe"), training={"lora": {"rank": 2}})
    model = loaded(export_job(original, "accelerate").text).prepare_model()
    graph = workload_of(original).graph
    priced = sum(
        parameter.size
        for layer in graph.layers
        for parameter in graph.layer_type(layer.kind).parameters
        if parameter.trainable
    )
    assert sum(weight.numel() for weight in model.parameters() if weight.requires_grad) == priced


@pytest.mark.parametrize(
    ("target", "sections", "words", "way_out"),
    [
        ("trl", {"training": {"loss_kernel": "plain"}}, "in chunks", "training.loss_kernel=chunked"),
        ("axolotl", {}, "fp32 master weights", "engine=deepspeed"),
        (
            "axolotl",
            {"engine": "deepspeed", "optimizer": {"weight_decay": 0.1}},
            "always spares norms",
            "optimizer.no_decay=[norm,bias]",
        ),
        (
            "axolotl",
            {"training": {"lora": {}}, "optimizer": {"warmup_steps": 1}},
            "makes two",
            "optimizer.warmup_steps=2",
        ),
        (
            "accelerate",
            {
                "training": {"lora": {}, "dtypes": {"frozen_weights": "int4"}},
                "accelerator": {"zero_stage": 0},
            },
            "GPTQ",
            "training.dtypes.frozen_weights=nf4",
        ),
        (
            "deepspeed",
            {"accelerator": {"cp_size": 2}, "data": {"packing": True}},
            "packed documents",
            "data.packing=false",
        ),
        (
            "accelerate",
            {"source": tiny("mamba"), "data": {"packing": True}},
            "would see each other",
            "data.packing=false",
        ),
        (
            "accelerate",
            {"source": tiny("deepseek_v3"), "data": {"synthetic": True}},
            "balancing bias",
            "training.router_bias_rate=0",
        ),
        (
            "accelerate",
            {"source": tiny("gpt2"), "engine": "transformers", "training": {"kernels": "liger"}},
            "Liger has no kernels",
            "training.kernels=none",
        ),
    ],
)
def test_what_a_trainer_cannot_do_is_refused_and_the_way_out_works(target, sections, words, way_out):
    with pytest.raises(InputError, match=words):
        export_job(job(**sections), target)
    assert export_job(load_job(job_tree(**sections), [way_out]), target).text


def test_a_users_text_stays_text(tmp_path):
    hostile = "'''\"\nimport os #: {a}"
    plain, named = (job(training={"output_dir": str(tmp_path / name), "lora": {}}) for name in ("a", hostile))
    script, usual = (export_job(each, "trl").text for each in (named, plain))
    assert settings_of(script).ARGUMENTS["output_dir"] == str(tmp_path / hostile / "trl")
    assert len(ast.parse(script).body) == len(ast.parse(usual).body)
    assert yaml.safe_load(export_job(named, "axolotl").text)["output_dir"] == str(
        tmp_path / hostile / "axolotl"
    )


def test_epochs_become_steps(rows):
    original = job(training={"epochs": 5, "lora": {}}, data={"path": rows})
    assert settings_of(export_job(original, "trl").text).ARGUMENTS["max_steps"] == 3  # 35 rows, 16 a step
    assert yaml.safe_load(export_job(original, "axolotl").text)["max_steps"] == 3
    whole = job(training={"epochs": 40}, data={"path": rows})
    assert yaml.safe_load(export_job(whole, "hyper-parallel").text)["training"]["train_iters"] == 18
    with pytest.raises(InputError, match="epochs of unpacked rows"):
        export_job(whole, "torchtitan")


def test_held_out_rows_are_the_jobs_own_or_refused(rows):
    original = job(training={"steps": 1}, data={"path": rows, "validation_fraction": 0.4})
    script = loaded(export_job(original, "accelerate").text)
    trained, held_out = (
        set(map(len, script.load_rows(path)["input_ids"]))
        for path in (script.TRAINING_ROWS, script.VALIDATION_ROWS)
    )
    assert held_out and not trained & held_out and len(trained | held_out) == 7
    with pytest.raises(InputError, match="validation_fraction"):
        export_job(original, "megatron")


def test_a_later_export_keeps_the_rows_of_an_earlier_one(rows):
    jobs = [job(training={"steps": steps, "lora": {}}, data={"path": rows}) for steps in (1, 2)]
    paths = [yaml.safe_load(export_job(each, "axolotl").text)["datasets"][0]["path"] for each in jobs]
    assert [pq.read_table(path).num_rows for path in paths] == [16, 32]


@pytest.mark.parametrize(
    ("engine", "training", "accelerator", "schedule"),
    [
        ("transformers", {"lora": LORA, "dtypes": {"frozen_weights": "nf4"}}, {"offload": True}, "wsd"),
        (
            "transformers",
            {"dtypes": PURE_BF16, "compile": True},
            {"zero_stage": 2, "dp_shard_size": 2},
            "linear",
        ),
        (
            "transformers",
            {
                "lora": LORA,
                "dtypes": {"optimizer_states": "int8"},
                "kernels": "liger",
                "loss_kernel": "chunked",
            },
            {"zero_stage": 0, "recompute": "full", "activation_offload": True},
            "cosine",
        ),
        ("deepspeed", {"loss_kernel": "fused"}, {"zero_stage": 1, "offload": "optimizer"}, "cosine"),
        ("deepspeed", {"dtypes": {"gradients": "bf16"}, "micro_batch_size": 2}, {"offload": True}, "linear"),
    ],
)
def test_an_axolotl_export_is_imported_as_the_same_job(engine, training, accelerator, schedule, tmp_path):
    optimizer = {"schedule": schedule, "min_lr": 1e-5, "warmup_steps": 5, "weight_decay": 0.1}
    original = job(
        engine=engine,
        training=training | {"steps": 50},
        accelerator=accelerator,
        optimizer=optimizer | {"no_decay": ["norm", "bias"]},
        data={"synthetic": True},
    )
    (path := tmp_path / "axolotl.yaml").write_text(export_job(original, "axolotl").text)
    imported = import_job(path)
    again = imported.job
    assert not imported.notes
    assert (again.engine, plan_of(workload_of(again))) == (engine, plan_of(workload_of(original)))
    assert again.training.model_dump(include={"lora", "steps", "seed", "global_batch_size"}) == (
        original.training.model_dump(include={"lora", "steps", "seed", "global_batch_size"})
    )
    rates = [[rate_at(each, step) for step in range(50)] for each in (again, original)]
    assert rates[0] == pytest.approx(rates[1])
    assert (again.optimizer.weight_decay, again.optimizer.no_decay) == (0.1, ("norm", "bias"))
    assert autopar.estimate(again).peak_memory_gib == autopar.estimate(original).peak_memory_gib


@pytest.mark.parametrize("target", ["accelerate", "deepspeed", "axolotl"])
def test_a_4_bit_base_must_fit_one_device_while_it_loads(target):
    def exported(memory_gib):
        cluster = {"device": "rtx-4090", "devices_per_node": 2, "memory_gib": memory_gib}
        training = {"lora": {}, "dtypes": {"frozen_weights": "nf4"}}
        return export_job(job("llama-3.1-8b", cluster=cluster, training=training), target)

    with pytest.raises(InputError, match="would load all of it"):
        exported(5.5)  # The base takes 5.3 GiB, and some of the device is reserved.
    assert exported(6.5).text


@pytest.mark.parametrize("engine", ["transformers", "deepspeed"])
def test_a_search_offers_no_4_bit_base_that_cannot_be_loaded(engine):
    training = {"seq_len": 512, "global_batch_size": 8, "lora": {}, "dtypes": {"frozen_weights": "nf4"}}
    cluster = {"device": "rtx-4090", "devices_per_node": 4}
    stated = job("llama-3.1-70b", engine=engine, cluster=cluster, training=training)
    with pytest.raises(InputError, match="set engine to torch"):
        autopar.search(stated, storage="memory")


def test_deepspeeds_two_buckets_take_no_more_than_is_priced():
    stated = job(engine="deepspeed", accelerator={"zero_stage": 1})
    zero = settings_of(export_job(stated, "deepspeed").text).ARGUMENTS["deepspeed"]["zero_optimization"]
    priced_bytes = autopar.estimate(stated).memory_breakdown_gib["gathered_weights"] * 2**30
    assert (1 + zero["overlap_comm"]) * 4 * zero["reduce_bucket_size"] <= priced_bytes


def test_micro_batches_are_weighed_by_their_tokens_where_the_model_does_not(rows):
    """Such a model, as Gemma 3 with its tower is, returns the mean of its own micro-batch."""

    def first_step(micro_batch_size):
        training = {"steps": 1, "global_batch_size": 4, "micro_batch_size": micro_batch_size}
        stated = job(
            cluster={"device": "cpu", "devices_per_node": 1},
            training=training | {"precision": "fp32", "checkpoint_every": 0},
            data={"path": rows},
        )
        script = loaded(export_job(stated, "accelerate").text)
        torch.manual_seed(0)
        model, arguments = script.prepare_model(), script.ARGUMENTS_CLASS(**script.ARGUMENTS)
        model.accepts_loss_kwargs = False
        trainer = script.Trainer(model, arguments, script.collate, script.load_rows(script.TRAINING_ROWS))
        trainer.train()
        return [trainer.state.log_history[0][key] for key in ("loss", "grad_norm")]

    assert first_step(1) == pytest.approx(first_step(4), rel=1e-4)


def test_axolotl_is_given_a_trainer_that_weighs_tokens(rows, tmp_path):
    stated = job(training={"steps": 1, "lora": {}, "output_dir": "a\nb: c"}, data={"path": rows})
    (path := tmp_path / "axolotl.yaml").write_text(text := export_job(stated, "axolotl").text)
    tree = yaml.safe_load(text)
    module, name = tree["trainer_cls"].split(".")
    source = (tmp_path / "a\nb: c" / "rows" / f"{module}.py").read_text()
    assert name in [node.name for node in ast.parse(source).body if isinstance(node, ast.ClassDef)]
    assert "PYTHONPATH=" in text and "b" not in tree
    assert not any("trainer_cls" in note for note in import_job(path).notes)
