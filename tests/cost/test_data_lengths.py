"""Prices that follow the lengths of the job's data."""

import json
import subprocess
import sys

import numpy as np
import pytest

import autopar
from autopar.analysis.sizing import size
from autopar.config.loading import with_values
from autopar.data import census, sampling, sources
from autopar.data.preview import preview_of
from autopar.measuring.campaign import Budget, measure
from autopar.plan.workload import workload_of
from autopar.search.measurement import Measurement
from tests.helpers import job, job_tree
from tests.helpers.commands import run_command
from tests.helpers.rows import saved_tokenizer, written

SKEWED = np.random.default_rng(0).lognormal(5, 0.8, 400).astype(int).clip(2, 1500)
ONE_CARD = {"devices_per_node": 1}


def rows_file(tmp_path, lengths):
    return written(
        tmp_path / "rows.jsonl", [dict.fromkeys(("input_ids", "labels"), [1] * int(n)) for n in lengths]
    )


def planned(path=None, seq_len=4096, devices=1, micro=1, data=None, **sections):
    return job(
        "llama-3.2-1b",
        cluster={"devices_per_node": devices},
        training={"seq_len": seq_len, "global_batch_size": 32, "micro_batch_size": micro},
        data=({"path": path} if path else {}) | (data or {}),
        **sections,
    )


def test_short_rows_cost_what_a_short_seq_len_does(tmp_path):
    found, short = (
        autopar.estimate(planned(rows_file(tmp_path, [80] * 64))),
        autopar.estimate(planned(None, 80)),
    )
    for figure in ("step_time_s", "peak_memory_gib", "mfu", "useful_tokens_per_s"):
        assert getattr(found, figure) == pytest.approx(getattr(short, figure))
    assert found.epoch_hours == pytest.approx(2 * found.step_time_s / 3600)
    assert (short.epoch_hours, short.useful_tokens_per_s) == (None, short.tokens_per_s)


@pytest.mark.parametrize("devices, micro", [(1, 1), (1, 8), (4, 2)])
def test_time_is_that_of_drawn_micro_batches_and_memory_that_of_the_longest(tmp_path, devices, micro):
    def at(path, seq_len):
        sharding = {"zero_stage": 3} if devices > 1 else {}
        return autopar.estimate(planned(path, seq_len, devices, micro, accelerator=sharding))

    choices = [104, 304, 1000, 2000]
    lengths = np.repeat(choices, [60, 25, 10, 5])
    found, full = at(rows_file(tmp_path, lengths), 4096), {length: at(None, length) for length in choices}
    longest = np.random.default_rng(0).choice(lengths, (20_000, devices * micro)).max(1)
    assert found.step_time_s == pytest.approx(np.mean([full[row].step_time_s for row in longest]), rel=0.03)
    assert found.peak_memory_gib == pytest.approx(full[2000].peak_memory_gib)


def test_an_engine_with_full_rows_pays_for_the_padding(tmp_path):
    found = autopar.estimate(planned(rows_file(tmp_path, [64] * 8), engine="megatron"))
    assert found.step_time_s == pytest.approx(autopar.estimate(planned(engine="megatron")).step_time_s)
    assert found.useful_tokens_per_s == pytest.approx(found.tokens_per_s / 64)


def test_packed_attention_is_cheaper_only_where_the_kernel_skips_other_documents(tmp_path):
    def attention_s(path, engine, **changes):
        made = with_values(planned(path, data={"packing": True}, engine=engine), changes)
        return autopar.estimate(made).time_breakdown_s["attention"]

    path = rows_file(tmp_path, [256] * 64)
    by_blocks = {"cluster.device": "mi300x"}
    assert attention_s(path, "torch", **by_blocks) == pytest.approx(attention_s(None, "torch", **by_blocks))
    assert attention_s(path, "torch") < attention_s(None, "torch") / 3
    assert attention_s(path, "megatron") < attention_s(None, "megatron") / 3


def test_the_search_stays_exact(tmp_path):
    made = with_values(
        planned(rows_file(tmp_path, SKEWED), devices=4),
        {"training.micro_batch_size": None, "cluster.memory_gib": 12},
    )
    quick, whole = (autopar.search(made, storage="memory", exhaustive=each) for each in (False, True))
    times_s = [[plan.estimate.step_time_s for plan in found.plans] for found in (quick, whole)]
    assert times_s[0] == pytest.approx(times_s[1]) and times_s[0] == sorted(times_s[0])


@pytest.mark.parametrize("data", [{}, {"too_long": "drop"}, {"packing": True}])
def test_the_lengths_are_those_of_the_index(tmp_path, data):
    rows = [{"input_ids": [1] * n} | ({"labels": [1] * n} if n % 2 else {}) for n in SKEWED.tolist()]
    made = planned(written(tmp_path / "rows", rows), 200, data=data)
    lengths, preview = workload_of(made).lengths, preview_of(made, 0)
    assert lengths.sequences == pytest.approx(preview.sequences, rel=0.04 if "packing" in data else 1e-9)
    assert lengths.mean * lengths.sequences == pytest.approx(preview.totals.tokens)


def test_a_large_file_is_sampled_all_over_and_memory_assumes_full_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_SPREAD_BLOCKS", 64)
    monkeypatch.setattr(sources, "_SPREAD_BLOCK_BYTES", 2048)
    monkeypatch.setattr(sampling, "SAMPLE_ROWS", 500)
    ordered = np.repeat(np.arange(10, 110), 30)
    made = planned(rows_file(tmp_path, ordered))
    sampled = workload_of(made).lengths
    assert sampled.is_sampled and sampled.longest == 4096
    assert (sampled.mean, sampled.sequences) == pytest.approx((ordered.mean(), 3000), rel=0.1)
    preview_of(made, 0)
    census._found.clear()
    exact = workload_of(made).lengths
    assert (exact.is_sampled, exact.longest, exact.sequences) == (False, 109, 3000)


def test_memory_follows_an_edit_and_covers_the_validation_rows(tmp_path):
    made = planned(rows_file(tmp_path, [10, 20]))
    assert workload_of(made).lengths.longest == 20
    rows_file(tmp_path, [10, 300])
    assert workload_of(made).lengths.longest == 300
    held_out = written(tmp_path / "held-out", [{"input_ids": [1] * 700}])
    assert workload_of(with_values(made, {"data.validation_path": held_out})).lengths.longest == 700


@pytest.mark.parametrize("lacks", ["cannot read data.path", "need a tokenizer"])
def test_data_that_cannot_be_read_is_priced_at_full_length(tmp_path, capfd, lacks):
    path = written(tmp_path / "rows", [{"text": "hi"}]) + "-absent" * ("path" in lacks)
    assert autopar.estimate(planned(path)) == autopar.estimate(planned())
    (tmp_path / "job.json").write_text(json.dumps(planned(path).to_dict()))
    said = " ".join(run_command(capfd, "estimate", tmp_path / "job.json").out.split())
    assert "priced at the full 4,096 tokens" in said and lacks in said


def test_estimate_says_what_packing_and_a_shorter_seq_len_gain(tmp_path, capfd):
    made = planned(rows_file(tmp_path, [80] * 999 + [4000]))
    (tmp_path / "job.json").write_text(json.dumps(made.to_dict()))
    found = json.loads(run_command(capfd, "estimate", tmp_path / "job.json", "--json").out)
    packing, shorter = found["data"]["changes"]
    packed = autopar.estimate(with_values(made, packing["values"]))
    assert packing["speedup"] == pytest.approx(packed.useful_tokens_per_s / found["useful_tokens_per_s"])
    assert packing["speedup"] > 5 and packing["tokens_cut_share"] == pytest.approx(0)
    assert shorter["values"] == {"training.seq_len": 80}
    assert shorter["tokens_cut_share"] == pytest.approx(3920 / 83920)


def test_a_second_search_imports_no_tokenizer(tmp_path):
    saved_tokenizer(tmp_path / "tokenizer")
    data = {"path": written(tmp_path / "rows", [{"text": "abc"}]), "tokenizer": str(tmp_path / "tokenizer")}
    tree = job_tree("llama-3.2-1b", cluster=ONE_CARD, data=data)
    assert workload_of(autopar.load_job(tree)).lengths.longest == 4
    code = f"""
import sys, autopar
found = autopar.search(autopar.load_job({tree!r}), storage="memory").plans[0].estimate
assert found.epoch_hours and not {{"torch", "transformers", "datasets"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_measured_runs_are_compared_with_the_rows_that_they_ran_on(tmp_path):
    def campaign(made, runs):
        def run(due):
            return Measurement(status="ok", step_time_s=autopar.estimate(due).step_time_s, peak_memory_gib=9)

        return measure(made, run, Budget(top=runs, runs=runs), tmp_path / "fit.json", storage=str(tmp_path))

    full = with_values(planned(), {"training.micro_batch_size": None, "accelerator.recompute": "none"})
    full = with_values(full, {"cluster.devices_per_node": 2})
    short = with_values(full, {"data.path": rows_file(tmp_path, [50, 300])})
    campaign(full, 1)
    mixed = campaign(short, 2)
    assert [bool(plan.measurement.lengths) for plan in mixed.plans] == [True, False]
    assert mixed.calibration.time_error_before < 0.05
    assert len(campaign(full, 1).plans) == 1


def test_size_takes_the_tokens_of_the_epochs(tmp_path):
    made = with_values(planned(rows_file(tmp_path, [80] * 64)), {"training.epochs": 3})
    found = size(made, nodes=[1])
    (row,) = found.sizes
    assert found.tokens == 3 * 64 * 80
    assert row.days == pytest.approx(3 * row.plan.estimate.epoch_hours / 24)
