"""Offload: the same gradients, and a choice of the search like any other."""

import pytest

import autopar
from tests.helpers import job
from tests.helpers.ranks import errors_of, mismatches
from tests.modules.jobs import overridden


def test_offloaded_plans_match_one_process():
    jobs = {
        "dp": overridden("llama", dp=2, offload=True),
        "tp": overridden("gpt2", tp=2, offload=True),
        "ep": overridden("mixtral", dp=2, ep=2, offload=True),
    }
    assert {name: mismatches(errors) for name, errors in errors_of(jobs).items()} == {
        name: {} for name in jobs
    }


def search(devices, accelerator=None, **cluster):
    sizes = {"seq_len": 2048, "global_batch_size": 8}
    sections = {"cluster": {"devices_per_node": devices} | cluster, "accelerator": accelerator or {}}
    sections["search"] = {"min_fit_probability": 0}  # So that plans are compared at one memory limit.
    return autopar.search(job("llama-3.1-8b", training=sizes, **sections), storage="memory").plans


def test_offload_is_chosen_only_where_it_is_the_fastest_that_fits():
    assert not any(plan.job.accelerator.offload for plan in search(4))
    plan = search(1, host_memory_gib=256)[0]
    assert plan.job.accelerator.offload is True and autopar.estimate(plan.job) == plan.estimate
    assert plan.estimate.host_memory_gib == pytest.approx(16 * 8.03e9 / 2**30, rel=0.01)
    assert (
        search(1, host_memory_gib=256, host_link_gb_per_s=8)[0].estimate.step_time_s
        > plan.estimate.step_time_s
    )


def test_offload_competes_with_slower_plans_that_fit():
    """More memory lets a plan fit without offload, which must not displace a faster one with it."""
    cluster = {"device": "l40s", "host_memory_gib": 512}
    times_s = [search(4, memory_gib=size, **cluster)[0].estimate.step_time_s for size in (24, 36, 44)]
    assert times_s == sorted(times_s, reverse=True)
    for offload in (False, True):
        assert times_s[1] <= search(4, {"offload": offload}, memory_gib=36, **cluster)[0].estimate.step_time_s


@pytest.mark.parametrize("stated", [{}, {"offload": True}])
def test_offload_respects_host_memory(stated):
    with pytest.raises(autopar.NoPlanFitsError):
        search(1, stated, host_memory_gib=100)
