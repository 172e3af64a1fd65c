import pytest

import autopar
from tests.helpers import job

LLAMA = {
    "source": "llama-3.1-8b",
    "cluster": {"devices_per_node": 1, "memory_gib": 56},
    "training": {"seq_len": 1024, "global_batch_size": 8},
}


def test_the_fewest_nodes_need_be_no_power_of_two(command, tmp_path):
    safe = command("size", "--json", "--nodes", "3", **LLAMA)
    assert (
        safe["fewest_nodes"] == {"h100-sxm-80gb": 4} and "min_fit_probability" in safe["sizes"][0]["reason"]
    )
    found = command("size", "--json", "--nodes", "2-3", **LLAMA, search={"min_fit_probability": 0})
    assert found["fewest_nodes"] == {"h100-sxm-80gb": 3}
    two, three = found["sizes"]
    assert (two["fits"], two["reason"], two["days"]) == (False, "no plan fits", None)
    estimate = autopar.estimate(autopar.load_job(three["plan"]["job"]))
    assert estimate.fits and estimate.tokens_per_s == pytest.approx(three["tokens_per_s"])
    assert [path.name for path in tmp_path.iterdir()] == ["job.yaml"]


def test_fitting_is_not_monotone_and_stated_keys_but_dp_are_kept(command):
    found = command("size", "--json", "--nodes", "4,5,8", **LLAMA, accelerator={"pp_size": 1, "dp_size": 1})
    assert found["fewest_nodes"] == {"h100-sxm-80gb": 4} and found["fixed_keys"] == ["accelerator.pp_size"]
    assert [size["fits"] for size in found["sizes"]] == [True, False, True]


def test_offload_counts_only_when_the_job_asks(command):
    roomy = LLAMA | {"cluster": LLAMA["cluster"] | {"host_memory_gib": 512}}
    found = command("size", "--json", "--nodes", "1", **roomy, accelerator={"offload": [False, True]})
    assert found["fewest_nodes"] == {"h100-sxm-80gb": 1}
    assert not command("size", "--json", "--nodes", "1", **roomy)["sizes"][0]["fits"]


def test_days_and_cost_follow_from_the_best_plan(command):
    words = ("--nodes", "1,2", "--devices", "h100,h200", "--tokens", "3B", "--price", "2,h200=3.5")
    with pytest.warns(autopar.AutoparWarning, match="h200 is priced without cluster.tflops"):
        sizes = command("size", "--json", *words, cluster={"tflops": 500})["sizes"]
    best = autopar.search(job(cluster={"tflops": 500}), storage="memory", top=1).plans[0]
    assert sizes[0]["tokens_per_s"] == pytest.approx(best.estimate.tokens_per_s)
    for (one, two), price in ((sizes[:2], 2), (sizes[2:], 3.5)):
        assert two["days"] == pytest.approx(3e9 / two["tokens_per_s"] / 86400)
        assert two["device_hours"] == pytest.approx(two["days"] * 24 * 16)
        assert two["cost"] == pytest.approx(two["device_hours"] * price)
        assert two["scaling_efficiency"] == pytest.approx(two["tokens_per_s"] / one["tokens_per_s"] / 2)
    shown = command("size", *words)
    assert "Fewest nodes of h200-sxm-141gb that fit: 1" in shown and "3,000,000,000 tokens" in shown


def test_lists_give_a_row_for_each_combination_at_the_jobs_own_tokens(command):
    lists = ("--batches", "16,32,32", "--seq-lens", "1k", "--precisions", "BF16,fp8")
    words = ("--nodes", "1", "--devices", "h100,a100", "--price", "h100=3,a100=0.01", *lists)
    found, own = command("size", "--json", *words), job().training
    assert found["tokens"] == own.steps * own.global_batch_size * own.seq_len
    rows = {(row["device"][:4], row["global_batch_size"], row["precision"]): row for row in found["sizes"]}
    assert len(rows) == len(found["sizes"]) == 8
    for (device, batch, precision), row in rows.items():
        if (device, precision) == ("a100", "fp8"):
            assert "no float8 units" in row["reason"]
        else:
            training = autopar.load_job(row["plan"]["job"]).training
            assert (training.global_batch_size, training.seq_len, training.precision) == (
                batch,
                1024,
                precision,
            )
    assert found["cheapest"]["device"] == "a100-sxm-80gb"
    assert found["cheapest"]["cost"] == min(row["cost"] for row in rows.values() if row["fits"])
    assert "With batch 16, length 1,024, fp8: training.precision is fp8, but" in command("size", *words)


def test_a_deadline_takes_the_cheapest_row_that_meets_it():
    def sized(**options):
        return autopar.size(
            job(), nodes=[1], devices=["h100", "a100"], prices={"h100": 9, None: 1}, **options
        )

    fast, cheap = sized().sizes
    assert fast.days < cheap.days and sized().cheapest == cheap
    between = sized(deadline_days=(fast.days + cheap.days) / 2)
    assert [row.meets_deadline for row in between.sizes] == [True, False]
    assert between.cheapest.device == fast.device
    assert sized(deadline_days=cheap.days).cheapest.device == cheap.device
    assert sized(deadline_days=fast.days / 2).cheapest is None
    assert autopar.size(job(), nodes=[1], devices=["h100", "a100"]).cheapest is None


def test_a_deadline_finds_nodes_beyond_the_default_rows(command):
    large = {"source": "llama-3.2-1b", "training": {"seq_len": 4096, "global_batch_size": 1024}}
    plain = {"accelerator": {"tp_size": 1, "cp_size": 1, "pp_size": 1}}
    found = command("size", "--json", "--tokens", "1T", "--deadline", "2d", **large, **plain)
    best = found["cheapest"]
    assert best["nodes"] > 8 and best["days"] <= found["deadline_days"] == 2
    assert not any(row["meets_deadline"] for row in found["sizes"] if row["nodes"] < best["nodes"])
    command("size", "--nodes", "1", "--tokens", "1T", "--deadline", "48h", status=3, **large, **plain)


def test_failures_lengthen_the_run_by_its_goodput(command):
    words = ("--nodes", "4", "--tokens", "20B", "--price", "2")
    failing = ("--mtbf", "10d", "--restart", "0.5h", "--storage-rate", "16Gb/s")
    plain, row = (command("size", "--json", *words, *more, **LLAMA)["cheapest"] for more in ((), failing))
    saving = row["checkpointing"]
    assert plain["checkpointing"] is None and saving["cluster_mtbf_hours"] == 60
    assert saving["write_s"] == pytest.approx(12 * 8.03 / 2, rel=1e-3)
    young_s = (2 * saving["write_s"] * 60 * 3600) ** 0.5
    assert saving["interval_s"] == pytest.approx(young_s, rel=0.01)
    lost = saving["write_s"] / young_s + (young_s / 2 + 1800 + saving["write_s"]) / (60 * 3600)
    assert 1 - saving["goodput"] == pytest.approx(lost, rel=0.03)
    for figure in ("days", "device_hours", "cost"):
        assert row[figure] == pytest.approx(plain[figure] / saving["goodput"])
    shown = command("size", *words, *failing, **LLAMA)
    assert f"Set training.checkpoint_every to {saving['interval_steps']}," in shown


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--batches 0", "global_batch_size"),
        ("--seq-lens long", "seq_len"),
        ("--precisions fp9", "precision"),
        ("--precisions fp8 --devices a100", "no float8 units"),
        ("--devices h100,a100 --deadline 2d --price h100=2", "--price for a100-sxm-80gb"),
        ("--batches 1,2,3,4,5,6,7,8,9 --seq-lens 1,2,3,4,5,6,7,8", "72 combinations"),
    ],
)
def test_bad_lists_are_explained(command, words, named):
    assert named in command("size", *words.split(), status=2)


@pytest.mark.parametrize("name", ["tokens", "deadline_days", "mtbf_hours", "storage_gb_per_s"])
def test_the_function_refuses_a_figure_that_is_not_positive(name):
    with pytest.raises(autopar.InputError, match=f"{name} is -1"):
        autopar.size(job(), **{name: -1})


def test_when_no_count_fits(command):
    assert "no plan fits on 1 to 64 nodes" in command("size", status=3, training={"seq_len": 10**9 + 7})


@pytest.mark.parametrize(
    "words",
    [
        "--nodes 0",
        "--nodes 8-2",
        "--nodes 1-999",
        "--tokens nan",
        "--tokens 2X",
        "--price -1",
        "--price b200=1",
        "--deadline 14",
        "--deadline 2m",
        "--mtbf 0h",
        "--restart 5min",
        "--storage-rate 0 --mtbf 1y",
    ],
)
def test_bad_options_are_named(command, words):
    assert words.split()[0] in command("size", *words.split(), status=2)
