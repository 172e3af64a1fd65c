"""What engine torch's overlapped cp and ep traffic costs."""

import pytest

import autopar
from autopar.measuring.dry_run import dry_run
from tests.helpers import job

H100S = {"device": "h100-sxm-80gb", "nodes": 4, "devices_per_node": 8}


def qwen(training=None, layers=2, **plan):
    return job(
        "qwen3-30b-a3b",
        model={"config_overrides": {"num_hidden_layers": layers}},
        cluster=H100S,
        training={"seq_len": 4096, "global_batch_size": 256, "micro_batch_size": 4} | (training or {}),
        accelerator=plan,
    )


def with_and_without(training=None, **plan):
    return [autopar.estimate(qwen(training, ep_overlap=each, **plan)) for each in (True, False)]


def test_groups_hide_less_than_half_of_the_ep_traffic_and_hold_no_more_activations():
    grouped, plain = with_and_without(ep_size=8)
    assert 0.5 < grouped.time_breakdown_s["ep"] / plain.time_breakdown_s["ep"] < 0.95
    assert grouped.time_breakdown_s["launch"] > plain.time_breakdown_s["launch"]
    assert grouped.peak_memory_gib == plain.peak_memory_gib


def test_slower_links_hide_no_more_than_the_experts_matmuls_take():
    """Across nodes the traffic outlasts the matmuls, so still more of it gains nothing."""
    near, far = (
        plain.time_breakdown_s["ep"] - grouped.time_breakdown_s["ep"]
        for grouped, plain in (with_and_without(ep_size=size) for size in (16, 32))
    )
    assert far == pytest.approx(near, rel=0.1)


def test_with_few_tokens_the_groups_cost_more_than_they_hide():
    grouped, plain = with_and_without({"seq_len": 128, "micro_batch_size": 1}, ep_size=8)
    assert grouped.time_breakdown_s["ep"] > plain.time_breakdown_s["ep"]


@pytest.mark.parametrize(
    ("stated", "reason"),
    [
        (qwen(layers=4, ep_size=8, ep_overlap=True, pp_size=2, pp_schedule="zbv"), "defer weight gradients"),
        (
            job("mixtral-8x7b", cluster=H100S, accelerator={"ep_size": 8, "ep_overlap": True}),
            "2 x ep must divide the 8 experts",
        ),
    ],
)
def test_what_the_groups_cannot_run_is_refused(stated, reason):
    with pytest.raises(autopar.InputError, match=reason):
        autopar.estimate(stated)


def test_gather_kv_hides_a_part_of_the_late_half():
    """torchtitan sends the same bytes, with nothing beside them."""
    own, exposed = (
        autopar.estimate(
            job(
                "llama-3.1-8b",
                engine=engine,
                cluster=H100S,
                training={"seq_len": 65536, "global_batch_size": 256, "micro_batch_size": 1},
                accelerator={"cp_size": 4, "cp_method": "gather_kv"},
            )
        ).time_breakdown_s["cp"]
        for engine in ("torch", "torchtitan")
    )
    assert 0.5 < own / exposed < 0.7


def test_the_peak_of_prefetched_experts_is_priced():
    stated = job(
        "mixtral-8x7b",
        model={"config_overrides": {"num_hidden_layers": 3}},
        cluster=H100S,
        training={"seq_len": 4096, "global_batch_size": 32, "micro_batch_size": 1},
        accelerator={"ep_size": 4, "ep_overlap": True},
    )
    assert abs(dry_run(stated).estimate_error) < 0.02
