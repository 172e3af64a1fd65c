"""Engine torch's attention is priced with the kernel that it runs on each device."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

import autopar
from autopar.cost.compute.attention_kernels import Kernel, kernel_for, rate_share
from autopar.graph.records import CoreShape
from autopar.hardware.calibration import ATTENTION_RATES, with_factors
from autopar.hardware.profile import profiled
from autopar.models import attention
from autopar.plan.workload import workload_of
from tests.helpers import job, tiny
from tests.helpers.attention_kernels import on_the_cpu

PLAIN = CoreShape(4, 2, 64, 64)
SINKS = replace(PLAIN, alters_scores=True, has_sinks=True)
CAPPED = replace(PLAIN, alters_scores=True, caps_scores=True)
WINDOW = replace(PLAIN, window=32)


def workload_on(device, **sections):
    return workload_of(job(cluster={"device": device}, **sections))


def attention_s(model, device="h100", cluster=None, training=None, **sections):
    made = job(
        model,
        cluster={"device": device} | (cluster or {}),
        training={"seq_len": 8192} | (training or {}),
        **sections,
    )
    return autopar.estimate(made).time_breakdown_s["attention"]


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("h100", "CUDNN SEGMENTS SEGMENTS FLEX"),
        ("b200", "CUDNN SEGMENTS SEGMENTS FLEX"),
        ("a100", "SDPA SEGMENTS SEGMENTS FLEX"),
        ("l40s", "SDPA SEGMENTS SEGMENTS BLOCKS"),
        ("rtx-4090", "SDPA SEGMENTS SEGMENTS BLOCKS"),
        ("mi300x", "SDPA BLOCKS BLOCKS BLOCKS"),
        ("cpu", "SDPA BLOCKS BLOCKS BLOCKS"),
    ],
)
def test_each_device_is_priced_with_the_kernels_that_it_has(device, expected):
    found = [kernel_for(workload_on(device), core, 256).name for core in (PLAIN, WINDOW, SINKS, CAPPED)]
    assert found == expected.split()


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize(
    "core",
    [
        *(PLAIN, WINDOW, SINKS, CAPPED),
        *(replace(PLAIN, chunk=32), replace(WINDOW, dropout=True), replace(CAPPED, has_sinks=True)),
        *(replace(WINDOW, key_width=96), replace(WINDOW, key_width=200), replace(CAPPED, key_width=96)),
    ],
)
def test_the_runtime_chooses_the_kernel_that_is_priced(core, packs):
    class Chosen(Exception):
        pass

    def choose(kernel):
        def stop(*args, **kwargs):
            raise Chosen(kernel.name)

        return stop

    shapes = ((4, core.key_width), (2, core.key_width), (2, core.value_width))
    call = attention.Attention(
        attention.Pattern(True, core.window, core.chunk),
        scale=1.0,
        dropout=0.1 * core.dropout,
        softcap=2.0 if core.caps_scores else None,
        sinks=torch.zeros(4) if core.has_sinks else None,
        positions=torch.arange(128)[None] if packs else None,
    )
    with (
        on_the_cpu(),
        patch.object(torch.compiler, "is_compiling", lambda: True),
        patch.object(torch.nn.functional, "scaled_dot_product_attention", choose(Kernel.SDPA)),
        patch.object(attention, "fused_attention", choose(Kernel.SEGMENTS)),
        patch.object(attention, "attend_flex", choose(Kernel.FLEX)),
        patch.object(attention, "checkpoint", choose(Kernel.BLOCKS)),
        pytest.raises(Chosen, match=kernel_for(workload_on("a100", data={"packing": packs}), core, 128).name),
    ):
        attention.attend(*(torch.zeros(1, heads, 128, width) for heads, width in shapes), call)


def test_only_engine_torch_is_priced_with_pytorchs_cudnn():
    model = tiny("llama", head_dim=128)
    own, titan, tuned = (attention_s(model, engine=name) for name in ("torch", "torchtitan", "megatron"))
    assert tuned < own < titan / 1.6
    assert attention_s(model, "a100") == pytest.approx(attention_s(model, "a100", engine="torchtitan"))


def test_soft_capping_is_priced_with_flex_attention_only_when_compiled():
    model = tiny("gemma2", head_dim=64)
    assert attention_s(model, training={"compile": True}) < attention_s(model) / 3
    assert attention_s(model, "l40s", training={"compile": True}) == attention_s(model, "l40s")


def test_a_profile_and_a_calibration_move_the_rates_of_both_kernels():
    nominal = workload_on("h100").hardware
    timed = profiled(nominal, {"attention_share": 0.8})
    assert rate_share(Kernel.CUDNN, timed) == pytest.approx(0.8 * timed.efficiency.matmul)
    assert rate_share(Kernel.SEGMENTS, timed) < rate_share(Kernel.CUDNN, timed) / 1.5
    slower = with_factors(nominal, dict.fromkeys(ATTENTION_RATES, 0.5))
    for kernel in (Kernel.CUDNN, Kernel.SEGMENTS):
        assert rate_share(kernel, slower) == pytest.approx(rate_share(kernel, nominal) / 2)


@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h"])
def test_scan_kernels_are_priced_only_where_the_job_says_that_a_gpu_cluster_has_them(family):
    model, stated = tiny(family), {"scan_kernels": True}
    with pytest.warns(autopar.AutoparWarning, match="set cluster.scan_kernels"):
        plain_s = attention_s(model)
    assert attention_s(model, cluster=stated) < plain_s
    assert attention_s(model, "cpu", stated) == attention_s(model, "cpu")
