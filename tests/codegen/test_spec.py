import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import autopar
from autopar import InputError, load_job, project_codegen_spec
from autopar.codegen.bundle import bundle_of
from autopar.config.loading import with_values
from tests.helpers import ROOT, job, job_tree, tiny

SCHEMES = "training.low_precision.dtype_schemes"
INT8 = {"weight_format": "int8", "act_format": "int8", "is_fake_quantize": True}
CHUNKED = {"_target_": "autopar.modules.ChunkedLoss"}
QUANTISED = {"_target_": "autopar.modules.LowPrecisionLinear", "low_precision_dtype_scheme": "q"}
BASE = job_tree(
    model={"config_overrides": {"num_hidden_layers": 4, "rms_norm_eps": 1e-5}},
    training={"low_precision": {"dtype_schemes": {"q": INT8}}},
    accelerator={"tp_size": 2, "pp_size": 2},
    plan_overrides=[
        {"match": "lm_head", "replace_module": CHUNKED},
        {"match": "*.down_proj", "replace_module": QUANTISED},
    ],
)
DEFAULTS = {
    "accelerator.dp_size": 2,
    "accelerator.cp_size": 1,
    "accelerator.ep_size": "auto",
    "accelerator.pp_schedule": "1f1b",
    "accelerator.pp_split": {"layers": [2, 2]},
    "accelerator.sequence_parallel": True,
    "accelerator.recompute": {"0-3": "none"},
    "training.micro_batch_size": 1,
    "training.precision": "BF16",
    "model.attn_implementation": "sdpa",
    "codegen": True,
    "plan_overrides.0.exact_type": False,
    "plan_overrides.0.match": ["lm_head"],
    "plan_overrides.0.replace_module.num_chunks": 8,
    "plan_overrides.1.replace_module.weight_dtype": "int8",
    f"{SCHEMES}.unused": INT8,
}
SHAPING = [
    ("accelerator.tp_size", 1),
    ("accelerator.cp_size", 2),
    ("accelerator.pp_size", 1),
    ("cluster.nodes", 2),
    ("accelerator.dp_shard_size", 1),
    ("accelerator.zero_stage", 2),
    ("accelerator.pp_schedule", "gpipe"),
    ("accelerator.pp_virtual_stages", 2),
    ("accelerator.pp_split", {"layers": [1, 3]}),
    ("accelerator.sequence_parallel", False),
    ("accelerator.loss_parallel", False),
    ("accelerator.recompute", "full"),
    ("accelerator.recompute", {"1": "full"}),
    ("training.micro_batch_size", 2),
    ("training.precision", "fp16"),
    ("training.freeze", ["model.norm"]),
    ("model.attn_implementation", "eager"),
    ("model.config_overrides.rms_norm_eps", 1e-4),
    ("plan_overrides.0.replace_module.chunks", 4),
    ("plan_overrides.1.match", "*.up_proj"),
    ("plan_overrides.1.when", "cp"),
    (f"{SCHEMES}.q.weight_format", "int4"),
    ("training.lora", {"rank": 4}),
    ("training.compile", True),
    ("engine", "torchtitan"),
]
IRRELEVANT = st.fixed_dictionaries(
    {
        "optimizer.lr": st.floats(0, 1),
        "training.steps": st.integers(1, 10**6),
        "training.seed": st.integers(0, 99),
        "training.global_batch_size": st.sampled_from([16, 64]),
        "training.output_dir": st.sampled_from(["out", "elsewhere"]),
    }
)


def signature(given_job, values=None):
    return project_codegen_spec(with_values(given_job, values or {})).signature


def shuffled(tree, random):
    if isinstance(tree, dict):
        return {key: shuffled(tree[key], random) for key in random.sample(list(tree), len(tree))}
    return [shuffled(item, random) for item in tree] if isinstance(tree, list) else tree


@settings(max_examples=25)
@given(IRRELEVANT, st.sets(st.sampled_from(sorted(DEFAULTS))), st.randoms(use_true_random=False))
def test_signature_and_code_ignore_what_shapes_no_code(values, stated, random):
    changed = with_values(load_job(BASE), values | {key: DEFAULTS[key] for key in stated})
    found, base = bundle_of(load_job(shuffled(changed.to_dict(), random))), bundle_of(load_job(BASE))
    assert (found.spec.signature, found.text) == (base.spec.signature, base.text)


@given(st.lists(IRRELEVANT, min_size=1, max_size=3), st.sets(st.integers(0, len(SHAPING) - 1), max_size=4))
def test_changes_that_shape_the_code_give_different_signatures(noise, chosen):
    changes = [{}, *(dict([SHAPING[index]]) for index in chosen)]
    found = [signature(load_job(BASE), change | noise[i % len(noise)]) for i, change in enumerate(changes)]
    assert len(set(found)) == len(changes)


def test_every_shaping_field_changes_the_signature():
    found = {signature(load_job(BASE), dict([change])) for change in SHAPING} | {signature(load_job(BASE))}
    assert len(found) == len(SHAPING) + 1
    moe = job(tiny("qwen3_moe"), accelerator={"cp_size": 2})
    others = ({}, {"accelerator.ep_size": 2}, {"accelerator.cp_method": "gather_kv"})
    assert len({signature(moe, values) for values in (*others, {"accelerator.offload": True})}) == 4


def test_an_unused_scheme_counts_where_it_brings_an_override_into_force():
    waiting = job(plan_overrides=[{"match": "lm_head", "when": "low_precision", "replace_module": CHUNKED}])
    assert signature(waiting) != signature(waiting, {f"{SCHEMES}.q": INT8})


def test_the_fields():
    spec = project_codegen_spec(load_job(BASE))
    tree = json.loads(json.dumps(spec.to_dict()))
    assert isinstance(spec, autopar.CodegenSpec) and tree == spec.to_dict()
    assert list(tree) == ["source", "parallel_dims", "overrides", "transform_specs", "target"]
    assert spec.overrides == BASE["plan_overrides"]
    assert spec.transform_specs["config_overrides"] == BASE["model"]["config_overrides"]
    assert spec.transform_specs["weights"]["dtype_schemes"] == {"q": INT8}
    assert Path(spec.target["folder"]) == Path.cwd() / "generated" / spec.signature[:16]


@pytest.mark.parametrize("model_type", ["gpt2", "qwen3_moe"])
def test_the_source_is_the_modeling_file(model_type):
    import transformers

    path = Path(transformers.__file__).parent / "models" / model_type / f"modeling_{model_type}.py"
    source = project_codegen_spec(job(tiny(model_type))).source
    assert source["source_sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
    assert (source["model_type"], source["transformers_version"]) == (model_type, transformers.__version__)


def test_location_and_process_do_not_count_but_the_config_does(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    (first / "model").mkdir(parents=True)
    (first / "model" / "config.json").write_text(json.dumps(tiny("llama")))
    (first / "job.yaml").write_text(yaml.safe_dump(job_tree("model")))
    bundle_of(load_job(first / "job.yaml")).write()
    expected = signature(load_job(first / "job.yaml"))
    shutil.move(first, second)
    script = (
        "import sys, autopar; from autopar.codegen.bundle import bundle_of;"
        "bundle = bundle_of(autopar.load_job('job.yaml'));"
        "print(bundle.spec.signature, bundle.drift().problems, 'torch' in sys.modules)"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=second, env=environment, text=True)
    assert printed.split() == [expected, "[]", "False"]
    (second / "model" / "config.json").write_text(json.dumps(tiny("llama", rms_norm_eps=0.1)))
    assert signature(load_job(second / "job.yaml")) != expected


@pytest.mark.parametrize("named_by", ["module", "target"])
def test_the_content_of_users_code_counts(tmp_path, named_by):
    name = f"codegen_{named_by}_code"
    code = tmp_path / f"{name}.py"
    code.write_text("def wrap(inner):\n    return inner\n")
    entry = {"match": "*.mlp", "inner_target": "act_fn", "inner_wrapper": f"{name}.wrap"}
    sections = {"model": {"module": code.name}} if named_by == "module" else {"plan_overrides": [entry]}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job_tree(**sections)))
    before = signature(load_job(tmp_path / "job.yaml"))
    code.write_text("def wrap(inner):\n    return lambda x: 2 * inner(x)\n")
    assert signature(load_job(tmp_path / "job.yaml")) != before


def test_an_unstated_dp_comes_from_the_launcher(monkeypatch):
    def dp_size(**plan):
        return project_codegen_spec(job(accelerator={"tp_size": 2} | plan)).parallel_dims["dp_size"]

    assert dp_size() == 4
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "64")
    assert dp_size() == 32
    monkeypatch.setenv("WORLD_SIZE", "12")
    assert (dp_size(), dp_size(pp_size=2), dp_size(dp_size=4)) == (6, 3, 4)
    with pytest.raises(InputError, match="WORLD_SIZE is 12, which tp_size 2 x cp_size 1 x pp_size 4 = 8"):
        dp_size(pp_size=4)
    monkeypatch.setenv("WORLD_SIZE", "many")
    with pytest.raises(InputError, match="WORLD_SIZE is 'many'"):
        dp_size()
