import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autopar.codegen.modeling import Modeling
from autopar.codegen.render import render
from autopar.codegen.syntax import assignment
from autopar.graph.records import Layer
from autopar.parallel.blueprint import blueprint_of
from autopar.plan.workload import workload_of
from tests.helpers import job, tiny

AWKWARD = 'a"b\'\'\'c"""\nimport os # noqa \\ \r{x} \u202e模型'
OVERRIDES = [
    {"match": "lm_head", "replace_module": {"_target_": "autopar.modules.ChunkedLoss", "chunks": 4}},
    {"match": "*.mlp", "replace_module": {"_target_": "autopar.modules.FusedProjections"}},
    {"match": "*.input_layernorm", "params": {"weight": {"tp": "shard(0)"}}},
]
JOBS = {
    "deep": lambda: job(
        "llama-3.1-70b", accelerator={"tp_size": 2, "pp_size": 4, "recompute": {"0-7": "full"}}
    ),
    "moe": lambda: job(tiny("qwen3_moe"), accelerator={"ep_size": 2}),
    "hybrid": lambda: job(tiny("qwen3_next"), accelerator={"tp_size": 2}),
    "fused": lambda: job(tiny("gpt2")),
    "overridden": lambda: job(plan_overrides=OVERRIDES, accelerator={"tp_size": 2}),
}
ATOMS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=60)
DATA = st.recursive(
    ATOMS, lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner)
)


def assert_ruff_passes(folder, texts):
    for index, text in enumerate(texts):
        (folder / f"file{index}.py").write_text(text)
    for command in (["check"], ["format", "--diff"]):
        line = [sys.executable, "-m", "ruff", *command, "--isolated", "--no-cache", str(folder)]
        done = subprocess.run(line, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_files_state_their_blueprints_and_pass_ruff(tmp_path):
    texts = {}
    for name, make in JOBS.items():
        blueprint = blueprint_of(workload_of(make()))
        texts[name] = render(make(), blueprint, name)
        assert Modeling(texts[name]).blueprint(make()) == blueprint
    assert len(texts["deep"].splitlines()) < 120 and "gated_delta_tp_shard" in texts["hybrid"]
    assert_ruff_passes(tmp_path, texts.values())


def test_users_text_stays_text(tmp_path):
    plain = blueprint_of(workload_of(job()))
    blueprint = replace(
        plain,
        layers=tuple(Layer(f"{AWKWARD}.{index}", AWKWARD) for index in range(4)),
        blocks={AWKWARD: tuple(replace(block, handler=AWKWARD) for block in plain.blocks["dense"])},
        packing_refusal=AWKWARD * 4,
    )
    text = render(job(), blueprint, AWKWARD)
    assert Modeling(text).blueprint(job()) == blueprint
    assert not any(line.startswith("import") for line in text.splitlines())
    assert_ruff_passes(tmp_path, [text])


@given(
    st.lists(st.tuples(st.sampled_from(["a", "b.c", ""]), st.lists(st.sampled_from("xy"), max_size=40))),
    st.integers(0, 1),
)
def test_compression_loses_nothing(stacks, first):
    layers = tuple(
        Layer(f"{parent}.{index}".lstrip("."), kind)
        for parent, kinds in stacks
        for index, kind in enumerate(kinds, first)
    )
    paths, kinds = tuple(layer.path for layer in layers), tuple(layer.kind for layer in layers)
    blueprint = replace(blueprint_of(workload_of(job())), layers=layers, towers=paths, head=kinds)
    assert Modeling(render(job(), blueprint)).blueprint(job()) == blueprint


def test_any_data_is_written_as_ruff_would(tmp_path):
    texts = []

    @settings(max_examples=60)
    @given(st.dictionaries(st.text(), DATA, min_size=1))
    def round_trips(value):
        names = {}
        texts.append(assignment("VALUE", value) + "\n")
        exec(texts[-1], names)
        assert repr(names["VALUE"]) == repr(value)

    round_trips()
    assert_ruff_passes(tmp_path, ["".join(texts)])


def test_a_value_with_no_literal_is_refused():
    with pytest.raises(TypeError, match="a set cannot be written"):
        assignment("VALUE", [{1}])
