import re

import pytest

import autopar
from autopar.config.loading import with_values
from autopar.report.plans import show_search
from tests.helpers import job, tiny

WIDE = {"hidden_size": 2048, "intermediate_size": 8192, "head_dim": 128, "num_hidden_layers": 9}
DENSE = tiny("llama", **WIDE, vocab_size=32768)


def search(stated, **options):
    return autopar.search(stated, storage="memory", **options)


def test_a_search_that_stops_early_reports_a_true_gap():
    early, whole = (search(job(DENSE), trials=trials) for trials in (1, None))
    assert early.trials == 1 and not early.optimal
    assert early.plans[0].estimate.step_time_s * (1 - early.gap) <= whole.plans[0].estimate.step_time_s


def test_the_top_plans_differ_in_their_degrees_and_beat_plain_fsdp():
    found = search(job(DENSE))
    plans = [plan.job.accelerator for plan in found.plans]
    assert len({(plan.dp_size, plan.tp_size, plan.cp_size, plan.pp_size) for plan in plans}) == 5
    assert found.baseline.job.accelerator.dp_shard_size == 8
    assert found.plans[0].estimate.step_time_s <= found.baseline.estimate.step_time_s


def test_values_are_fixed_and_lists_are_the_candidates():
    plan = {"tp_size": [2, 4], "pp_size": 2, "pp_schedule": "gpipe", "recompute": ["selective", "full"]}
    found = search(job(DENSE, accelerator=plan, training={"micro_batch_size": 2}), top=10)
    assert {each.job.accelerator.tp_size for each in found.plans} == {2, 4}
    for each in found.plans:
        chosen = each.job.accelerator
        assert (chosen.pp_size, chosen.pp_schedule, chosen.recompute) == (2, "gpipe", "selective")
        assert (each.job.training.micro_batch_size, each.job.training.global_batch_size) == (2, 16)


def test_a_fixed_split_and_a_recompute_mapping_are_kept():
    plan = {"pp_split": {"layers": [1, 2, 2, 4]}, "recompute": {"0-2": "full", "7": "selective"}}
    found = search(job(DENSE, accelerator=plan), top=10)
    assert {each.job.accelerator.pp_size for each in found.plans} == {2, 4}
    for each in found.plans:
        assert plan.items() <= each.job.to_dict()["accelerator"].items()


def test_both_cp_methods_are_tried_without_tp():
    def best_s(cp_method):
        plan = {"tp_size": 1, "cp_size": 4, "cp_method": cp_method}
        stated = job(DENSE, accelerator=plan, training={"seq_len": 8192})
        return search(stated, top=1).plans[0].estimate.step_time_s

    ulysses, gather_kv = best_s("ulysses"), best_s("gather_kv")
    assert ulysses != gather_kv
    assert best_s(["ulysses", "gather_kv"]) == best_s(["gather_kv", "ulysses"]) == min(ulysses, gather_kv)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"tp_size": 3}, r"accelerator.tp_size is 3, .* Legal values: 1, 2, 4\."),
        ({"dp_size": 8, "tp_size": 2}, "must be the cluster's 8 devices"),
        ({"zero_stage": 1}, "Legal values: 0, 2, 3"),
        ({"pp_size": 2, "pp_split": {"layers": [3, 3, 3]}}, "each stage needs one entry"),
        ({"pp_split": {"layers": [4, 4]}}, "add up to 8"),
        ({"pp_size": 2, "pp_schedule": "zbv", "pp_virtual_stages": 3}, "2 under zbv"),
        ({"pp_size": 8, "pp_schedule": "dualpipev"}, "accelerator.pp_"),
        ({"recompute": {"9": "full"}}, "layers are 0-8"),
    ],
)
def test_an_illegal_fixed_value_names_its_rule(plan, message):
    with pytest.raises(autopar.InputError, match=message):
        search(job(DENSE, accelerator=plan))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"top": 0}, "--top is 0"), ({"trials": 0}, "--trials is 0"), ({"sampler": "tpx"}, "did you mean tpe")],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(autopar.InputError, match=message):
        search(job(), **options)


def test_nodes_idle_where_no_plan_can_use_them_all():
    best = search(job(cluster={"nodes": 7})).plans[0]
    assert best.job.cluster.nodes < 7
    assert autopar.estimate(best.job) == best.estimate


@pytest.mark.parametrize("nodes", [3, 7, 125])
def test_device_counts_that_are_no_power_of_two_are_used_whole(nodes):
    stated = job(DENSE, cluster={"nodes": nodes}, training={"seq_len": 4096, "global_batch_size": 32 * nodes})
    found = search(stated, top=1)
    assert found.optimal and found.plans[0].job.cluster.nodes == nodes
    assert autopar.estimate(found.plans[0].job) == found.plans[0].estimate


def test_idle_nodes_are_said(capsys):
    stated = job(cluster={"nodes": 7})
    found = search(stated, top=1)
    show_search(stated, found)
    assert f"leaves {7 - found.plans[0].job.cluster.nodes} of the 7 nodes idle" in capsys.readouterr().out


def test_nodes_idle_where_that_is_faster():
    slow_network = job(DENSE, cluster={"nodes": 2, "inter_node_gb_per_s": 0.01})
    assert search(slow_network).plans[0].job.cluster.nodes == 1
    assert search(with_values(slow_network, {"search.space": "simple"})).plans[0].job.cluster.nodes == 2


def test_a_space_file_fills_only_what_the_job_leaves_free(tmp_path):
    space = tmp_path / "space.yaml"
    space.write_text("accelerator: {tp_size: 4, pp_size: 1}\n")
    found = search(job(DENSE, search={"space": str(space)}, accelerator={"pp_size": 2}))
    assert {(each.job.accelerator.tp_size, each.job.accelerator.pp_size) for each in found.plans} == {(4, 2)}
    space.write_text("accelerator: {tp_sise: 4}\n")
    with pytest.raises(autopar.InputError, match="did you mean"):
        search(job(search={"space": str(space)}))


def test_when_nothing_fits_each_fix_works():
    plan = {"zero_stage": 0, "tp_size": 1, "pp_size": 1, "offload": False}
    stated = job(DENSE, cluster={"memory_gib": 8}, accelerator=plan)
    with pytest.raises(autopar.NoPlanFitsError, match=r"The nearest \(.*\) needs .* GiB short") as raised:
        search(stated)
    keys = re.findall(r"set (\S+) to auto", str(raised.value))
    assert "accelerator.zero_stage" in keys
    assert all(search(with_values(stated, {key: "auto"}), top=1).plans for key in keys)


def test_too_small_a_cluster_is_told_how_many_nodes_would_do():
    stated = job(DENSE, cluster={"memory_gib": 8, "devices_per_node": 1}, accelerator={"offload": False})
    with pytest.raises(autopar.NoPlanFitsError) as raised:
        search(stated)
    nodes = int(re.search(r"raise cluster.nodes to (\d+)", str(raised.value))[1])
    assert search(with_values(stated, {"cluster.nodes": nodes}), top=1).plans


def test_405b_is_planned_from_its_dimensions_alone():
    training = {"seq_len": 8192, "global_batch_size": 512}
    found = search(job("llama-3.1-405b", cluster={"nodes": 64}, training=training), top=1)
    assert found.optimal and found.plans[0].estimate.fits


@pytest.mark.parametrize("family", ["t5", "nemotron_h", "gpt_oss", "gpt2", "falcon"])
def test_other_families_get_a_plan_that_estimate_confirms(family):
    best = search(job(tiny(family)), top=1).plans[0]
    assert best.estimate.fits and autopar.estimate(best.job) == best.estimate


def test_when_nothing_fits_an_axis_that_the_model_lacks_is_named():
    stated = job(
        tiny("llama4_text", num_local_experts=4), cluster={"memory_gib": 1}, accelerator={"offload": False}
    )
    with pytest.raises(autopar.NoPlanFitsError, match="This model cannot use ep"):
        search(stated)


def test_a_user_of_one_card_is_told_what_such_a_user_can_change():
    def advice(model, host_gib, **training):
        cluster = {"device": "rtx-4090", "devices_per_node": 1, "host_memory_gib": host_gib}
        with pytest.raises(autopar.NoPlanFitsError) as raised:
            search(job(model, cluster=cluster, training={"seq_len": 2048} | training))
        return str(raised.value)

    small = advice(tiny("llama", **WIDE | {"num_hidden_layers": 28}), 8)
    for way in ("use hosts with at least", "devices_per_node to 2", "optimizer_states to int8", "(LoRA)"):
        assert way in small
    large = tiny("llama", **WIDE | {"num_hidden_layers": 64, "hidden_size": 4096, "intermediate_size": 16384})
    assert "set training.lora.rank to 16 and training.dtypes.frozen_weights to nf4" in advice(large, 8)


def test_advice_does_not_count_on_a_host_that_is_only_assumed(capfd):
    def on_cards(model, cards):
        cluster = {"device": "rtx-4090", "devices_per_node": cards}
        return job(model, cluster=cluster, training={"seq_len": 512, "global_batch_size": 2})

    # Under LoRA, this base would fit only by offloading 131 GiB.
    with pytest.raises(autopar.NoPlanFitsError, match="QLoRA"):
        search(on_cards("llama-3.1-70b", 1))
    offloading = on_cards("llama-3.1-8b", 1)
    show_search(offloading, search(offloading))
    shown = " ".join(capfd.readouterr().out.split())
    assert "and search again" in shown and "To be that safe, train adapters on a frozen base" in shown
