"""Whatever is done to a config, importing it gives a job or an AutoparError."""

import re
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import autopar
from autopar.errors import AutoparError, InputError
from autopar.interop.importing import read_job

SAMPLES = {path.name: path.read_text() for path in sorted(Path(__file__).with_name("samples").iterdir())}
NUMBERS = ["0", "1", "3", "-1", "1.5", "4k", "1e99", "1e999", "999999999", "9" * 30, "9" * 5000, "9**9**9"]
ODD = ["null", "None", "true", "off", "auto", ".nan", "inf", "2024-01-02", '"x"', '""', "é", "²", "\x00"]
NESTED = [
    "[]",
    "{}",
    "[[1]]",
    "[1, [2]]",
    '["a"]',
    "{a: 1}",
    "{1: 2}",
    "{a = 1}",
    "f()",
    "!!set {a}",
    "&a [*a]",
]
SYNTAX = ["", "\n", "\t", "'", '"', "(", ")", "$", "${", "$((1/0))", "$(x)", "\\", ";;", "fi", "esac", "#"]
VALUES = st.sampled_from(NUMBERS + ODD + NESTED + SYNTAX)


@st.composite
def mutations(draw, text):
    for _ in range(draw(st.integers(1, 3))):
        kind = draw(st.sampled_from(["number", "number", "value", "word", "drop", "repeat", "truncate"]))
        pattern = {"number": r"\b\d+\b", "value": r"(?<=[:=] ).+", "word": r"[\w.-]+|\S"}.get(kind, r".+\n")
        if not (spans := [found.span() for found in re.finditer(pattern, text)]):
            continue
        start, end = draw(st.sampled_from(spans))
        if kind == "truncate":
            text = text[: draw(st.integers(start, end))]
        else:
            new = "" if kind == "drop" else text[start:end] * 2 if kind == "repeat" else draw(VALUES)
            text = text[:start] + new + text[end:]
    return text


def read(folder, text):
    (folder / "config").write_text(text, encoding="utf-8")
    return read_job(folder / "config", function="wide")


@pytest.mark.parametrize("name", SAMPLES)
def test_any_input_gives_a_job_or_an_error(name, tmp_path):
    outcomes = set()

    @settings(max_examples=100)
    @given(mutations(SAMPLES[name]))
    @example(SAMPLES[name])
    def check(text):
        try:
            outcomes.add(type(read(tmp_path, text).job))
        except AutoparError:
            outcomes.add(AutoparError)

    check()
    assert outcomes == {autopar.Job, AutoparError}


ALIASES = "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))
CALLS = "".join(f"def f{i}(): return [f{i + 1}(), f{i + 1}()]\n" for i in range(60))
EXCESSES = {
    "size": ("megatron.sh", "TP=2", "#" * (128 << 10), "128 KiB"),
    "depth": ("mindformers.yaml", "[1, 0]", "[" * 50 + "]" * 50, "40 levels"),
    "aliases": ("mindformers.yaml", "callbacks:", ALIASES + "callbacks:", "values"),
    "aliased text": ("mindformers.yaml", "[1, 0]", f"[&a {'x' * 9999}{', *a' * 999}]", "2 MiB"),
    "dotted key": ("torchtitan.toml", "log_freq", "a." * 50 + "a", "40 levels"),
    "long number": ("torchtitan.toml", "128", "0x" + "f" * 5000, "1024 bits"),
    "doubling": ("megatron.sh", "TP=2", "A=x\n" + "A=$A$A\n" * 60, "2 MiB"),
    "glob": ("megatron.sh", "== small", "== " + "[" * 9999, "2 MiB"),
    "conditions": ("megatron.sh", "TP=2", "if x\n" * 50, "40 levels"),
    "quoting": ("megatron.sh", "TP=2", "${a:-" * 20 + "}" * 20, "12 levels"),
    "words": ("megatron.sh", "TP=2", "x " * 5000, "4,096 words"),
    "shell power": ("megatron.sh", "TP * 8", "9**9**9", "--global-batch-size is known only"),
    "python power": ("torchtitan.py.txt", "2 * 64", "9**9**9", "seq_len is computed by code"),
    "calls": ("torchtitan.py.txt", "LENGTH = 2 * 64", CALLS + "LENGTH = f0()", "50,000 steps"),
    "cycle": ("torchtitan.py.txt", "tweak(config)", "config.again = config", "50,000 values"),
    "layers": ("mindformers.yaml", "num_layers: 6", "num_layers: 999999999", "num_layers is .* 4,096"),
    "mtp": ("megatron.sh", "--bf16", "--mtp-num-layers 999999999", "mtp-num-layers is .* 4,096"),
    "layout": ("megatron.sh", "--bf16", "--pipeline-model-parallel-layout " + "t*9999" * 99, "4096 layers"),
    "devices": ("hyper_parallel.yaml", "tp_size: 2", "tp_size: 999999999", "1,048,576"),
    "overrides": ("hyper_parallel.yaml", "  - {", "  - {match: a}\n" * 1000 + "  - {", "1,000"),
}


@pytest.mark.parametrize(("name", "old", "new", "message"), EXCESSES.values(), ids=EXCESSES)
def test_a_file_past_a_limit_is_refused(name, old, new, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, SAMPLES[name].replace(old, new))
