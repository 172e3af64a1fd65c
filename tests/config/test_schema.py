import json
import re

import pytest
import yaml
from jsonschema import Draft202012Validator

from autopar.config.files import parse_yaml
from autopar.config.loading import load_job
from autopar.config.starter import SCHEMA_PATH
from autopar.errors import InputError
from scripts.job_reference import meanings, with_current_tables
from scripts.make_schema import MANUAL, schema_text
from tests.helpers import ROOT, job_tree
from tests.helpers.commands import run_command

SCHEMA = json.loads(SCHEMA_PATH.read_text())


def faults(tree):
    return [error.message for error in Draft202012Validator(SCHEMA).iter_errors(tree)]


def test_the_shipped_schema_is_current():
    Draft202012Validator.check_schema(SCHEMA)
    assert SCHEMA_PATH.read_text() == schema_text(), "run scripts/python scripts/make_schema.py"


def test_the_manual_s_tables_are_current_and_have_every_key():
    page = MANUAL.read_text()
    assert page == with_current_tables(page), "run scripts/python scripts/make_schema.py"
    assert all(meaning in page for meaning in meanings().values())
    for name in ("Model", "Cluster", "Training", "Lora", "Dtypes", "Optimizer", "Data", "Search"):
        keys = SCHEMA["$defs"][f"{name}Section"]["properties"]
        assert [key for key in keys if "description" not in keys[key]] == ["dtypes"] * (name == "Training")


@pytest.mark.parametrize("folder", ["studies", "examples"])
def test_the_example_jobs_pass(folder):
    found = {path.name: faults(yaml.safe_load(path.read_text())) for path in (ROOT / folder).rglob("*.yaml")}
    assert found and not any(found.values()), found


@pytest.mark.parametrize(
    "change",
    [
        "training: {seq_len: 4k, precision: BF16, compile: 'off', micro_batch_size: auto, lora: {r: 4}}",
        "training: {seq_length: 8}",
        "training: {seq_len: 0}",
        "training: {seq_len: long}",
        "cluster: {memory_gib: 80GB, inter_node_gb_per_s: 400Gb/s}",
        "model: {model_name_or_path: gpt2}",
        "accelerator: {tp_size: [1, 2], pp_size: 2, pp_schedule: 1F1B, zero_stage: '3', offload: no}",
        "accelerator: {pp_split: {layers: [0, 4]}, recompute: [{0-1: full}, none, off]}",
        "accelerator: {recompute: some}",
        "accelerator: {tp_size: []}",
        "accelerator: {zero_stage: 4}",
        "engine: deepspeed",
        "plan_overrides: [{match: a, params: shard(0), in_src: {tp: r}, tp_divide_attrs: n}]",
        "plan_overrides: [{match: [a, b], replace_module: a.b}]",
        "plan_overrides: [{when: cp}]",
    ],
)
def test_the_schema_and_the_loader_agree(change):
    tree = job_tree(**parse_yaml(change, "change"))
    try:
        load_job(tree)
    except InputError:
        assert faults(tree)
    else:
        assert not faults(tree)


def test_init_writes_a_job_whose_commented_keys_work_and_never_overwrites(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    run_command(capfd, "init", "--set", "cluster.nodes=4")
    text = (tmp_path / "job.yaml").read_text()
    assert load_job("job.yaml").cluster.nodes == 4 and SCHEMA_PATH.name in text.splitlines()[0]
    tree = yaml.safe_load(re.sub(r"(?m)^# (?=\w+:$|  )", "", text))
    assert load_job(tree).accelerator.tp_size == (1, 2, 4, 8) and not faults(tree)
    (tmp_path / "job.yaml").write_text(text := text.replace("steps: 1000", "steps: 9"))
    assert "was edited" in run_command(capfd, "init", status=2).err
    assert (tmp_path / "job.yaml").read_text() == text
