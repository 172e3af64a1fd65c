from dataclasses import replace

import pytest

import autopar
from autopar.config.loading import with_values
from autopar.cost.uncertainty.evidence import MemoryErrors, score_of
from tests.cost.test_estimate import WIDE
from tests.helpers import job, tiny

LONG = {"seq_len": 8192, "global_batch_size": 64}


def filled_to(stated, share):
    """The job on a device of whose usable memory its estimate takes this share."""
    peak_gib = autopar.estimate(with_values(stated, {"cluster.memory_gib": 1})).peak_memory_gib  # No cache.
    return with_values(stated, {"cluster.memory_gib": peak_gib / share + 1.5, "cluster.memory_margin": 0})


def chance(stated, calibration=None):
    return autopar.estimate(stated, calibration).fit_probability


def width(bounds):
    return bounds[1] / bounds[0]


def test_a_mixture_s_quantiles_are_those_of_its_parts():
    errors = MemoryErrors((1,) * 4, ((0.8, 0, 1), (0.2, 20, 2)))
    found = [errors.deviation(score_of(share)) for share in (0.4, 0.9)]
    assert found == pytest.approx([0, 20], abs=0.02)


@pytest.mark.parametrize("engine", ["torch", "megatron", "transformers"])
def test_the_chance_falls_as_the_device_fills(engine):
    stated = job(WIDE, training=LONG, engine=engine)
    chances = [chance(filled_to(stated, share)) for share in (0.3, 0.9, 0.99, 1.1, 5)]
    assert chances == sorted(chances, reverse=True)
    assert chances[0] > 0.99 and 0.2 < chances[2] < 0.9 and chances[-1] < 0.01


def test_a_device_full_of_states_is_safer_than_one_full_of_activations():
    states, activations = (
        job(WIDE, training={"seq_len": length}, accelerator={"zero_stage": 0}, engine="megatron")
        for length in (128, 65536)
    )
    assert chance(filled_to(states, 0.9)) > chance(filled_to(activations, 0.9)) + 0.05


def test_routing_is_a_risk_only_under_ep():
    moe = tiny("qwen3_moe", hidden_size=1024, moe_intermediate_size=2048, num_hidden_layers=8)
    local, routed = (
        autopar.estimate(job(moe, training={"seq_len": 32768}, accelerator={"ep_size": size}))
        for size in (1, 2)
    )
    assert routed.peak_memory_range_gib[1] / routed.peak_memory_gib > (
        1.01 * local.peak_memory_range_gib[1] / local.peak_memory_gib
    )


def test_a_plan_that_the_host_cannot_hold_has_no_chance():
    stated = job(WIDE, accelerator={"offload": True}, cluster={"host_memory_gib": 1})
    assert chance(stated) == 0 < chance(with_values(stated, {"cluster.host_memory_gib": 999}))


def test_a_desktop_s_host_is_not_counted_on_until_it_is_stated():
    cluster = {"device": "rtx-4090", "devices_per_node": 1}
    stated = job("llama-3.1-8b", cluster=cluster, accelerator={"offload": True, "recompute": "full"})
    assert autopar.estimate(stated).fits and chance(stated) == 0.5
    assert chance(with_values(stated, {"cluster.host_memory_gib": 192})) > 0.95
    found = autopar.search(job("llama-3.1-8b", cluster=cluster, training={"seq_len": 2048}), storage="memory")
    assert found.min_fit_probability == 0.5
    assert chance(with_values(found.plans[0].job, {"cluster.host_memory_gib": 192})) >= 0.95


@pytest.mark.parametrize("engine", ["torch", "megatron"])
def test_one_failed_launch_rules_out_its_neighbours_but_not_small_plans(engine):
    failed = filled_to(job(WIDE, training=LONG | {"micro_batch_size": 4}, engine=engine), 0.7)
    near, far = (with_values(failed, {"training.seq_len": length}) for length in (7680, 2048))
    learnt = autopar.calibrate([autopar.Run(job=failed, out_of_memory=True)])
    assert chance(near) > 0.9 and chance(far, learnt) > 0.95
    assert chance(failed, learnt) < 0.6 and chance(near, learnt) < 0.8


def test_a_launch_narrows_the_ranges_and_frees_the_headroom():
    stated = filled_to(job(WIDE, training=LONG, engine="megatron"), 0.86)
    before = autopar.estimate(stated)
    run = autopar.Run(
        job=stated, step_time_s=1.05 * before.step_time_s, peak_memory_gib=before.peak_memory_gib
    )
    after = autopar.estimate(stated, autopar.calibrate([run]))
    assert width(after.step_time_range_s) < width(before.step_time_range_s)
    assert width(after.peak_memory_range_gib) < width(before.peak_memory_range_gib)
    assert before.fit_probability < 0.95 < after.fit_probability


def test_a_calibration_without_spreads_takes_them_from_its_errors():
    stated = filled_to(job(WIDE, training=LONG), 0.9)
    exact = autopar.Calibration(device="h100-sxm-80gb", engine="torch", memory_error_after=0.01)
    assert chance(stated, exact) > 0.95 > 0.8 > chance(stated, replace(exact, memory_error_after=0.15))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"cluster.device": "mi300x"}, "mi300x-192gb has no measured run, and its efficiencies are borrowed"),
        ({"engine": "torch"}, "engine torch has no measured run"),
        ({"training.seq_len": 1 << 21}, "no published run of megatron has seq_len above"),
    ],
)
def test_thin_evidence_widens_the_time_s_range_and_is_named(changes, reason):
    usual = job(WIDE, training=LONG, engine="megatron")
    known, thin = autopar.estimate(usual), autopar.estimate(with_values(usual, changes))
    assert not known.thin_evidence
    assert any(each.startswith(reason) for each in thin.thin_evidence)
    assert width(thin.step_time_range_s) > width(known.step_time_range_s)
