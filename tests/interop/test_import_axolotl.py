import json

import pytest

import autopar
from autopar.errors import InputError
from autopar.interop.importing import import_job, read_job

QLORA = """\
base_model: tiny-llama
load_in_4bit: true
adapter: qlora
lora_r: 16
lora_alpha: 32
lora_target_linear: true
lora_model_dir:
datasets:
  - path: rows.jsonl
    type: chat_template
val_set_size: 0.1
sequence_len: 64
sample_packing: true
micro_batch_size: 2
gradient_accumulation_steps: 3
num_epochs: 2
optimizer: adamw_bnb_8bit
learning_rate: 2e-4
warmup_ratio: 0.1
bf16: auto
gradient_checkpointing: true
wandb_project: mine
"""
PLAIN = "base_model: tiny-llama\nlearning_rate: 1e-5\nmax_steps: 200\nsequence_len: 64\n"
TWO_CARDS = ["cluster.device=rtx-4090", "cluster.nodes=1", "cluster.devices_per_node=2"]


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").write_text('{"input_ids": [1, 2, 3]}\n' * 40)

    def save(text):
        (tmp_path / "config.yaml").write_text(text)
        return tmp_path / "config.yaml"

    return save


def test_a_qlora_file_becomes_a_job_that_is_priced(saved, tmp_path):
    imported = import_job(saved(QLORA), TWO_CARDS)
    job, training = imported.job, imported.job.training
    assert (imported.format, imported.notes, imported.ignored) == ("axolotl", [], ["wandb_project"])
    assert (job.engine, job.accelerator.zero_stage, job.accelerator.recompute) == ("transformers", 0, "full")
    assert (training.global_batch_size, training.epochs, training.seed) == (12, 2, 42)
    assert (training.dtypes.frozen_weights, training.dtypes.optimizer_states) == ("nf4", "int8")
    assert (training.lora.rank, training.lora.alpha, training.lora.target_modules) == (16, 32, None)
    assert (job.optimizer.lr, job.optimizer.schedule, job.optimizer.warmup_ratio) == (2e-4, "cosine", 0.1)
    assert (job.data.path, job.data.too_long) == (str(tmp_path / "rows.jsonl"), "drop")
    assert job.data.packing and job.data.validation_fraction == 0.1
    assert autopar.estimate(job).fits


def test_what_a_file_leaves_out_has_axolotls_default(saved):
    job = read_job(saved(PLAIN)).job
    assert (job.optimizer.warmup_steps, job.training.precision) == (6, "bf16")
    assert job.training.dtypes.master_weights == "none"
    assert read_job(saved(PLAIN + "warmup_steps: 0.1")).job.optimizer.warmup_of(200) == 20


@pytest.mark.parametrize(
    ("lines", "engine", "stage", "offload"),
    [
        ("fsdp: [shard_grad_op, auto_wrap]", "transformers", 2, False),
        (
            "fsdp_config: {fsdp_sharding_strategy: FULL_SHARD, fsdp_offload_params: true}",
            "transformers",
            3,
            True,
        ),
        ("fsdp_version: 2\nfsdp_config: {reshard_after_forward: false}", "transformers", 2, False),
        ("deepspeed: deepspeed_configs/zero3_bf16_cpuoffload_all.json", "deepspeed", 3, True),
        ("deepspeed: zero3.json", "deepspeed", 2, "optimizer"),
        ("tensor_parallel_size: 2\nfsdp_config: {reshard_after_forward: true}", "torch", 3, False),
    ],
)
def test_each_way_of_sharding_is_read(lines, engine, stage, offload, saved, tmp_path):
    # A file's content counts, not its name.
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
    (tmp_path / "zero3.json").write_text(json.dumps({"zero_optimization": zero}))
    job = import_job(saved(PLAIN + lines)).job
    assert (job.engine, job.accelerator.zero_stage, job.accelerator.offload or False) == (
        engine,
        stage,
        offload,
    )


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("train_on_inputs: true", "train_on_inputs is not carried over"),
        ("a_new_key: 3", "a_new_key 3 is not carried over"),
        ("adapter: lora\nlora_target_linear: true\npeft_use_dora: true", "peft_use_dora is not carried over"),
        ("adapter: lora\nlora_target_linear: true\nload_in_8bit: true", "load_in_8bit is priced as"),
        ("datasets: [{path: a/b}, {path: c/d}]", "mixes 2 sources"),
        ("datasets: [{path: rows.jsonl, roles_to_train: [user]}]", "datasets.0.roles_to_train"),
        ("datasets: [{path: json, data_files: [a.json, b.json]}]", "not one local file"),
        ("plugins: [my.Plugin]", "'my.Plugin' is left out"),
        ("chat_template: chatml", "became the tokenizer's own"),
    ],
)
def test_what_is_not_carried_over_is_reported(lines, words, saved):
    assert [note for note in read_job(saved(PLAIN + lines), TWO_CARDS).notes if words in note]


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("rl: dpo", "another objective"),
        ("adapter: lora\nlora_target_modules: '.*(q|v)_proj'", "--set training.lora.target_modules"),
        ("deepspeed: absent.json", "neither a config nor a file"),
        ("datasets: [3]", "a list of datasets"),
        ("micro_batch_size: two", "micro_batch_size is 'two'"),
    ],
)
def test_what_cannot_be_read_is_refused(lines, words, saved):
    with pytest.raises(InputError, match=words):
        read_job(saved(PLAIN + lines))
