import shlex

import pytest

import autopar
from autopar.options import registered_options
from autopar.report.diagnosis import diagnose
from autopar.report.placement import nodes_spanned
from autopar.search.measurement import Measurement
from autopar.search.study.stored import StoredStudy
from tests.helpers import job, tiny

LLAMA = {"source": "llama-3.1-8b", "training": {"seq_len": 8192, "global_batch_size": 32}}
PIPELINE = {"dp_size": 2, "dp_shard_size": 2, "pp_size": 4, "pp_split": {"layers": [14, 6, 6, 6]}}


def diagnosed(**sections):
    own = job(**sections)
    return own, diagnose(own, autopar.estimate(own))


@pytest.mark.parametrize(
    "sections",
    [
        LLAMA | {"accelerator": PIPELINE | {"recompute": "full"}},
        LLAMA | {"accelerator": {"dp_size": 1, "tp_size": 8, "recompute": "full"}},
        LLAMA | {"training": {"seq_len": 16384, "global_batch_size": 32}},
        {"source": tiny("qwen3_moe"), "accelerator": {"ep_size": 4, "tp_size": 2, "pp_size": 2}},
    ],
)
def test_each_change_helps_and_its_printed_options_give_its_figures(sections):
    own, found = diagnosed(**sections)
    assert len({change.key for change in found.changes}) == len(found.changes) > 1
    for change in found.changes + [each for each in found.opt_in_changes if each.estimate.fits]:
        again = autopar.estimate(autopar.load_job(own, shlex.split(change.describe())[1::2]))
        assert again.fits and change.estimate.fits
        assert (again.step_time_s, again.peak_memory_gib) == pytest.approx(change.estimate[:2])
        assert again.step_time_s < found.estimate.step_time_s or not found.estimate.fits


def test_opt_in_changes_are_listed_apart(command):
    sections = LLAMA | {"accelerator": {"tp_size": 8, "recompute": "full"}}
    found = command("estimate", "--json", **sections)
    opt_in = {option.key for option in registered_options() if option.opt_in}
    assert not opt_in & {change["key"] for change in found["changes"]}
    assert {"training.compile"} <= {change["key"] for change in found["opt_in_changes"]} <= opt_in
    assert "--set training.compile=true" in command("estimate", **sections).partition("more software")[2]


def test_an_uneven_split_is_named_and_mended():
    _, found = diagnosed(**LLAMA, accelerator=PIPELINE | {"recompute": "full"})
    assert "wait for pp rank 0" in found.bottleneck.sentence
    split = next(change for change in found.changes if change.key == "accelerator.pp_split")
    assert split.value["layers"][0] < 10
    for times_s in found.rank_times_s:
        assert sum(times_s.values()) == pytest.approx(found.estimate.step_time_s)
    assert found.rank_times_s[0] == pytest.approx(found.estimate.time_breakdown_s)
    assert found.rank_times_s[1]["bubble"] > 2 * found.rank_times_s[0]["bubble"]


def test_tp_across_nodes_is_the_bottleneck():
    _, found = diagnosed(**LLAMA, cluster={"nodes": 2}, accelerator={"tp_size": 16})
    assert found.bottleneck.part == "tp" and "span 2 nodes" in found.bottleneck.sentence
    assert found.changes[0].key == "accelerator.tp_size"


def test_a_group_that_straddles_two_nodes_counts_both():
    _, found = diagnosed(
        cluster={"nodes": 2, "devices_per_node": 6}, accelerator={"tp_size": 4, "pp_size": 3}
    )
    assert nodes_spanned(found.plan, 6) == {"pp": 2, "dp": 1, "cp": 1, "tp": 2, "ep": 1}


def test_a_plan_that_cannot_fit_gets_its_shortfall(command):
    small = LLAMA | {"cluster": {"memory_gib": 12}, "accelerator": {"offload": False}}
    found = command("estimate", "--json", **small)
    assert found["shortfall_gib"] == found["peak_memory_gib"] - found["usable_memory_gib"] > 0
    assert found["bottleneck"]["part"] == "activations"
    assert found["changes"] and not any(change["fits"] for change in found["changes"])
    with pytest.warns(autopar.AutoparWarning, match="no winner to compare with"):
        shown = command("estimate", "--compare", **small)
    assert f"{found['shortfall_gib']:.4g} GiB short" in shown and "No single change makes it fit" in shown


def test_the_stated_plan_does_not_restrict_the_study(command):
    own = {"accelerator": {"tp_size": 4, "pp_size": 2, "recompute": "full"}}
    searched = command("search", "--json", "--study", "[bold]s")
    found = command("estimate", "--json", "--study", "[bold]s", **own)["comparison"]
    assert found["winner"]["job"]["accelerator"] == searched["plans"][0]["job"]["accelerator"]
    assert found["speedup"] > 1 and found["time_breakdown_s"]["recompute"]["own"] > 0
    assert command("search", "--json", "--study", "[bold]s")["trials"] == searched["trials"]
    assert command("estimate", "--json", "--compare", **own)["comparison"]["winner"] == found["winner"]

    run = Measurement(status="ok", step_time_s=1.25, peak_memory_gib=1.0)
    StoredStudy(job(), "[bold]s", None).measurements.add(autopar.load_job(found["winner"]["job"]), run)
    shown = command("estimate", "--study", "[bold]s", **own)
    assert "study [bold]s" in shown and "stage by stage" in shown
    assert "Your plan has not been measured" in shown and "The winner was measured: 1.25 s" in shown
    assert "there is no study 'other'" in command("estimate", "--study", "other", status=2)
