import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from autopar.config.files import parse_yaml
from autopar.config.loading import load_job, with_values
from autopar.errors import InputError
from autopar.options.values import candidates
from tests.helpers import job, job_tree, save_job


def value_at(loaded, key):
    section, name = key.split(".")
    return getattr(getattr(loaded, section), name)


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("training.seq_len", "8k", 8192),
        ("training.seq_len", "010", 10),
        ("training.seq_len", "1e3", 1000),
        *(("training.seq_len", text, 4096) for text in ("'4096'", "4_096", "4k", "4096.0")),
        ("optimizer.name", "AdamW", "adamw"),
        ("accelerator.pp_schedule", "1F1B", "1f1b"),
        ("training.compile", "no", False),
        ("training.precision", "BF16", "bf16"),
        ("training.compile", "'yes'", True),
        ("optimizer.lr", "3e-4", 3e-4),
        ("cluster.memory_gib", "80GB", 80),
        ("cluster.inter_node_gb_per_s", "400Gb/s", 50),
        ("cluster.inter_node_gb_per_s", "400GB/s", 400),
        ("accelerator.tp_size", "auto", None),
        ("accelerator.tp_size", "[1, 2]", (1, 2)),
        ("accelerator.recompute", "off", "none"),
        ("accelerator.recompute", "{0-1: full, 3: selective}", {"0-1": "full", "3": "selective"}),
    ],
)
def test_spellings(key, text, expected):
    assert value_at(load_job(job_tree(), [f"{key}={text}"]), key) == expected


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("training.seq_length=4", ["unknown key training.seq_length", "calls it training.seq_len"]),
        ("training.tp_size=2", ["did you mean accelerator.tp_size"]),
        ("accelerator.tp=2", ["did you mean tp_size"]),
        ("training.seq_len=0", ["training.seq_len is 0"]),
        ("training.seq_len=true", ["training.seq_len is True", "whole number"]),
        ("training.seq_len=1.5", ["1.5", "whole number"]),
        ("optimizer.lr=.nan", ["optimizer.lr", "finite"]),
        ("optimizer.name=adam", ["did you mean adamw"]),
        ("accelerator.tp_size=[]", ["accelerator.tp_size", "write auto"]),
        ("accelerator.tp_size=[1, -2]", ["accelerator.tp_size[1] is -2"]),
        ("accelerator.zero_stage=4", ["accelerator.zero_stage is 4"]),
        ("accelerator.recompute={0-3: full, 3: none}", ["layer 3 is in two ranges"]),
        ("accelerator.recompute={7-3: full}", ['"7-3"']),
        ("model.name=mine", ["exactly one of"]),
        ("cluster=8", ["cluster is 8", "mapping"]),
        ("cluster.nodes=1e6", ["over the limit"]),
        ("training=", ["training is missing", "seq_len and global_batch_size"]),
        ("cluster.tflops=1e-320", ["cluster.tflops", "greater than"]),
        ("training.timeout_s=1:30.5", ["training.timeout_s is '1:30.5'"]),
        ("version=2", ["upgrade"]),
        ("training.seq_len", ["expected key=value"]),
    ],
)
def test_a_bad_value_names_its_key_and_the_way_out(override, words):
    with pytest.raises(InputError) as caught:
        load_job(job_tree(), [override])
    assert [word for word in words if word not in str(caught.value)] == []


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not nothing"),
        (b"- 1", "must be a mapping"),
        (b"a: 1\nb: [", "line"),
        (b"engine: torch\nengine: megatron", "line 2: the key engine is repeated"),
        (b"a: \xff", "save it as UTF-8"),
        (b"a: !!python/name:os.getcwd", "line 1"),
        (b"a: &a [*a]", "limit"),
        (b"a:\n\tb: 1\n  c: 2", "indent with spaces alone"),
        (b"a: !!bool maybe", "not valid YAML"),
        (b"a: [" + b"1," * 60_000 + b"]", "limit of 50,000 values"),
        (b"a: &a " + b"x" * 100_000 + b"\nb: [" + b"*a," * 30 + b"]", "limit of 2 MiB"),
        (b"#" * 2**21, "limit of 1 MiB"),
        (b"a: " + b"[" * 99 + b"]" * 99, "nested deeper"),
    ],
    ids=lambda value: str(value[:20]),
)
def test_a_bad_file_is_named(tmp_path, content, words):
    (tmp_path / "job.yaml").write_bytes(content)
    with pytest.raises(InputError, match=rf"job\.yaml.*{words}"):
        load_job(tmp_path / "job.yaml")


def test_a_missing_file_is_a_value_error(tmp_path):
    with pytest.raises(ValueError, match="cannot read the job"):
        load_job(tmp_path / "absent.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("dump", [yaml.safe_dump, json.dumps])
def test_files_load_as_mappings_do(tmp_path, encoding, dump):
    (tmp_path / "job").write_text(dump(job_tree()), encoding=encoding)
    assert load_job(tmp_path / "job").to_dict() == job().to_dict()


@pytest.mark.parametrize(("old", "new"), [("\n", "\r\n"), ("  ", "\t"), (" ", "\xa0"), (": ", ":\t")])
def test_other_white_space_means_the_same(tmp_path, old, new):
    path = tmp_path / "thé job.yaml"
    path.write_bytes(yaml.safe_dump(job_tree()).replace(old, new).encode())
    assert load_job(path).to_dict() == job().to_dict()


def test_paths_follow_the_file_through_saving(tmp_path):
    (tmp_path / "my model").mkdir()
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job_tree("my model", data={"path": "rows.jsonl"})))
    save_job(load_job(tmp_path / "job.yaml"), tmp_path / "plans" / "best.yaml")
    assert str(tmp_path) not in (tmp_path / "plans" / "best.yaml").read_text()
    again = load_job(tmp_path / "plans" / "best.yaml")
    assert again.model.pretrained_model_name_or_path == str(tmp_path / "my model")
    assert again.data.path == str(tmp_path / "rows.jsonl")


def test_changes_leave_the_original_alone():
    tree = job_tree(accelerator={"tp_size": 2})
    loaded = load_job(tree, ["accelerator.tp_size=4", "model.model_name_or_path=mistral-7b"])
    changed = with_values(loaded, {"accelerator.tp_size": None, "accelerator.pp_size": [1, 2]})
    assert tree == job_tree(accelerator={"tp_size": 2})
    assert loaded.model.pretrained_model_name_or_path == "mistral-7b"
    assert candidates(loaded.accelerator.tp_size) == (4,)
    assert (changed.accelerator.tp_size, changed.accelerator.pp_size) == (None, (1, 2))


def test_a_whole_plan_survives_to_dict():
    plan = {"pp_split": {"layers": [1, 3]}, "recompute": [{"0": "full"}, "none"], "zero_stage": 0}
    loaded = job(accelerator=plan)
    assert load_job(loaded.to_dict()).accelerator == loaded.accelerator


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


@pytest.mark.parametrize("section", ["model", "cluster", "training", "optimizer", "accelerator"])
@given(data=st.data())
def test_any_value_loads_for_good_or_is_refused(section, data):
    name = data.draw(st.sampled_from(list(type(getattr(job(), section)).model_fields)))
    try:
        loaded = job(**{section: {name: data.draw(values)}})
    except InputError as error:
        assert section in str(error)
    else:
        assert load_job(loaded).to_dict().keys() == loaded.to_dict().keys()


WHOLE_JOB = yaml.safe_dump(
    job_tree(
        accelerator={"tp_size": [1, 2], "pp_split": {"layers": [1, 3]}, "recompute": {"0-1": "full"}},
        plan_overrides=[{"match": "*.mlp", "params": {"*": "shard(0)"}, "replace_module": "a.b"}],
        training={"lora": {"r": 4}, "output_dir": "~/out"},
    )
)
TAGS = [f"!!{name} " for name in ("int", "float", "set", "binary", "omap")]
SCALARS = ["null", ".inf", "0x", "0b2", "1e999", "9" * 5000, "~x", '"\\0"', '"\\ud800"', "2001-13-01", "= "]
SYNTAX = [*"[]{}:,-?*&!|>%@`'\"#\t\n\0", "&a ", "*a", "<<: ", "---\n"]
PIECES = st.text(max_size=3) | st.sampled_from(TAGS + SCALARS + SYNTAX)


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, len(WHOLE_JOB.split(" ")) - 1), st.booleans(), PIECES), max_size=3))
def test_any_damaged_file_gives_a_job_or_an_error(tmp_path_factory, edits):
    words = WHOLE_JOB.split(" ")
    for place, replaces, piece in edits:
        words[place] = piece + (words[place][-1:] if replaces else words[place])
    path = tmp_path_factory.getbasetemp() / "damaged.yaml"
    path.write_text(" ".join(words))
    try:
        loaded = load_job(path)
    except InputError as error:
        assert edits and "damaged.yaml" in str(error)
    else:
        save_job(loaded, path)
        assert load_job(path) == loaded


@pytest.mark.parametrize("indent", ["  ", "\t", "\xa0\xa0"])
def test_white_space_within_a_value_is_never_changed(indent):
    text = "a:\n>b: |\n>>x:\xa0y\n>>\ttabbed\n>>\xa0held\n>c: 'p:\xa0q,\xa0r'\n>d: well-\xa0known\n>e:\xa01\n"
    assert parse_yaml(text.replace(">", indent).encode(), "job")["a"] == {
        "b": "x:\xa0y\n\ttabbed\n\xa0held\n",
        "c": "p:\xa0q,\xa0r",
        "d": "well-\xa0known",
        "e": 1,
    }
