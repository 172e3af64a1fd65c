import pytest

import autopar
from tests.helpers import job

LLAMA = {
    "source": "llama-3.1-8b",
    "cluster": {"devices_per_node": 1, "memory_gib": 66},
    "training": {"seq_len": 1024, "global_batch_size": 8},
}


def test_the_fewest_nodes_need_be_no_power_of_two(command, tmp_path):
    found = command("size", "--json", "--nodes", "2-3", **LLAMA)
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
    ],
)
def test_bad_options_are_named(command, words):
    assert words.split()[0] in command("size", *words.split(), status=2)
