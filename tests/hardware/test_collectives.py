from collections import Counter

import numpy as np
import pytest

from autopar.hardware.catalog import hardware_of
from autopar.hardware.collectives import Group
from tests.helpers import job

HARDWARE = hardware_of(job(cluster={"nodes": 8}).cluster)
NVLINK = HARDWARE.intra_node_bytes_per_s * HARDWARE.efficiency.intra_node
NETWORK = HARDWARE.inter_node_bytes_per_s * HARDWARE.efficiency.inter_node
LARGE = 1e12  # bytes, at which latency is nothing
COLLECTIVES = ["all_gather_s", "all_reduce_s", "all_to_all_s", "send_s"]


@pytest.mark.parametrize(
    ("size", "stride", "collective", "seconds_per_byte"),
    [
        (8, 1, "all_gather_s", 7 / 8 / NVLINK),
        (8, 1, "all_reduce_s", 2 * 7 / 8 / NVLINK),
        (2, 8, "all_gather_s", 1 / 2 / NETWORK),
        (4, 4, "all_gather_s", 3 / 4 / (2 * NETWORK)),
        (16, 1, "all_to_all_s", 8 / 16 / NETWORK),
        (2, 4, "send_s", 1 / NVLINK),
        (2, 8, "send_s", 1 / NETWORK),
    ],
)
def test_large_messages_run_at_the_speed_of_the_links_crossed(size, stride, collective, seconds_per_byte):
    seconds = getattr(Group.of(HARDWARE, size, stride), collective)(LARGE)
    assert seconds == pytest.approx(LARGE * seconds_per_byte, rel=1e-3)


@pytest.mark.parametrize(
    ("size", "stride"), [(2, 1), (4, 4), (8, 8), (16, 2), (3, 1), (6, 1), (12, 1), (3, 2)]
)
def test_members_on_a_node_are_those_of_the_worst_group(size, stride):
    firsts = [rank for rank in range(192) if rank // stride % size == 0]
    nodes = [Counter((first + index * stride) // 8 for index in range(size)) for first in firsts]
    assert Group.of(HARDWARE, size, stride).per_node == min(min(counts.values()) for counts in nodes)


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_arrays_price_as_numbers_do_and_one_rank_is_free(collective):
    sizes, strides = np.array([1, 2, 8, 16]), np.array([8, 8, 1, 4])
    each = [getattr(Group.of(HARDWARE, *pair), collective)(1e6) for pair in zip(sizes, strides, strict=True)]
    assert getattr(Group.of(HARDWARE, sizes, strides), collective)(1e6) == pytest.approx(each)
    assert each[0] == 0 < min(each[1:])


@pytest.mark.parametrize(
    ("size", "stride", "collective", "slowdown"),
    [
        (16, 1, "all_to_all_s", 1),  # within one switch
        (64, 1, "all_gather_s", 2),  # two nodes share one crossing
        (4, 16, "all_gather_s", 4),
        (64, 1, "all_to_all_s", 4 * 6 / 7),
        (2, 32, "send_s", 4),
    ],
)
def test_oversubscription_slows_only_what_leaves_a_switch(size, stride, collective, slowdown):
    cluster = {"nodes": 8, "inter_node_gb_per_s": 5}
    thin = cluster | {"oversubscription": {"ratio": 4, "nodes_per_switch": 2}}
    full_s, thin_s = (
        getattr(Group.of(hardware_of(job(cluster=each).cluster), size, stride), collective)(LARGE)
        for each in (cluster, thin)
    )
    assert thin_s / full_s == pytest.approx(slowdown, rel=1e-3)
