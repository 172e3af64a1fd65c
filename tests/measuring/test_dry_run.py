import json

import pytest
import yaml

import autopar
from autopar.launch.starting import run_ranks
from autopar.measuring.dry_run import dry_run
from autopar.measuring.timed_run import timed_steps
from autopar.training import narrow_states
from autopar.weights import nf4
from tests.helpers import job, job_tree, tiny
from tests.helpers.commands import run_command

CPU = {"device": "cpu", "devices_per_node": 2}
TRAINING = {"seq_len": 128, "global_batch_size": 5, "precision": "fp32"}


def test_fake_tensors_peak_where_real_ones_do():
    # More micro-batches than the dry run takes.
    piped = job(
        tiny("llama", num_hidden_layers=2), cluster=CPU, training=TRAINING, accelerator={"pp_size": 2}
    )
    real = run_ranks(timed_steps, 2, piped, 1, timeout_s=120)[0]
    found = dry_run(piped)
    assert found.micro_batches == 4
    assert found.peak_memory_gib == pytest.approx(real.peak_memory_gib, rel=0.02)


def test_the_command_runs_one_rank_of_many_with_experts(tmp_path, capfd):
    tree = job_tree(
        "qwen3-30b-a3b",
        model={"config_overrides": {"num_hidden_layers": 2}},
        cluster={"nodes": 4},
        training={"seq_len": 4096, "global_batch_size": 32},
        accelerator={"ep_size": 8},
    )
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(tree))
    found = json.loads(run_command(capfd, "estimate", tmp_path / "job.yaml", "--dry-run", "--json").out)
    dry = found["dry_run"]
    assert dry["peak_memory_gib"] == pytest.approx(dry["estimated_memory_gib"], rel=0.05)
    assert dry["estimated_memory_gib"] < found["peak_memory_gib"]


@pytest.mark.parametrize(
    ("sections", "way_out"),
    [({"engine": "megatron"}, "engine=torch"), ({"accelerator": {"offload": True}}, "offload=false")],
)
def test_what_it_cannot_run_is_refused(sections, way_out):
    with pytest.raises(autopar.InputError, match=way_out):
        dry_run(job(**sections))


def test_zero_2_on_a_frozen_base_peaks_in_its_first_gathers(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOPAR_CACHE_DIR", str(tmp_path))  # The step must not rely on a cached graph.
    stated = job(
        tiny("llama", num_hidden_layers=2, vocab_size=32768, hidden_size=256),
        cluster={"devices_per_node": 2},
        training={"seq_len": 8, "global_batch_size": 4, "lora": {"rank": 2}},
        accelerator={"zero_stage": 2},
    )
    assert abs(dry_run(stated).estimate_error) < 0.03


def test_a_dry_run_leaves_the_levels_of_int8_and_nf4_true_for_a_later_real_run():
    tables = (lambda: narrow_states._dynamic_map(True), lambda: nf4._torchao()[1])
    narrow_states._dynamic_map.cache_clear()
    nf4._torchao.cache_clear()
    dtypes = {"frozen_weights": "nf4", "optimizer_states": "int8"}
    training = {"seq_len": 8, "global_batch_size": 2, "lora": {"rank": 2}, "dtypes": dtypes}
    model = tiny("llama", num_hidden_layers=1, hidden_size=64, intermediate_size=128)
    dry_run(job(model, cluster={"devices_per_node": 1}, training=training))
    for levels in (table() for table in tables):
        assert levels == sorted(set(levels)) and levels[0] < -0.99 and levels[-1] == 1


GATHER_KV = {"cp_size": 32, "cp_method": "gather_kv"}
CHUNKED = {"loss_kernel": "chunked"}
# Each job peaks at another moment: model, config, devices, sequence length, training, accelerator.
MOMENTS = {
    "experts are combined": ("mixtral-8x7b", {"intermediate_size": 512}, 8, 16384, {}, {"ep_size": 8}),
    "experts are reduced": ("mixtral-8x7b", {}, 8, 512, {}, {"ep_size": 8}),
    "gathered keys get gradients": ("llama-3.1-8b", {}, 32, 131072, {}, GATHER_KV),
    "chunks are summed": ("llama-3.1-8b", {"vocab_size": 65536}, 8, 4096, CHUNKED, {}),
    "one shard is reduced": ("llama-3.1-8b", {"vocab_size": 65536}, 8, 128, {}, {"zero_stage": 0}),
    "a pipeline is reduced": ("llama-3.1-8b", {}, 8, 128, {}, {"zero_stage": 0, "pp_size": 2}),
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_the_estimate_is_never_far_below_the_peak_wherever_that_lies(moment):
    name, config, devices, seq_len, training, accelerator = MOMENTS[moment]
    rows = 2 * devices // accelerator.get("cp_size", 1)
    stated = job(
        name,
        model={"config_overrides": {"num_hidden_layers": 2, "vocab_size": 4096} | config},
        cluster={"nodes": devices // 8},
        training={"seq_len": seq_len, "global_batch_size": rows, "micro_batch_size": 1} | training,
        accelerator=accelerator,
    )
    # With two layers, a small excess weighs far more than in a whole model.
    assert -0.005 < dry_run(stated).estimate_error < 0.05
