"""The scans' kernels, as stand-in packages that Transformers finds in the way that it finds the real ones."""

import importlib
import sys
from types import ModuleType

import pytest
import torch
from torch import nn
from transformers import AutoConfig

from autopar.compat import scans
from autopar.errors import AutoparWarning
from autopar.parallel.scans import warn_of_missing_kernels
from tests.helpers import tiny

MODELING = "transformers.models.nemotron_h.modeling_nemotron_h"


@pytest.fixture(autouse=True)
def _forget_what_is_installed():
    scans.missing_package.cache_clear()
    yield
    scans.missing_package.cache_clear()


def mixer_of(source):
    return source.NemotronHMamba2Mixer(AutoConfig.for_model(**tiny("nemotron_h")), 0)


def test_a_kernel_for_the_whole_mixer_cannot_skip_an_adapter(monkeypatch):
    source = importlib.import_module(MODELING)
    mixer, hidden = mixer_of(source), torch.randn(1, 8, 64)
    adapter = nn.Parameter(torch.ones(()))
    mixer.out_proj.register_forward_hook(lambda module, inputs, output: output * adapter)

    def whole_mixer(projected, *args, outproj_weight, **kwargs):
        return projected[..., : outproj_weight.shape[1]] @ outproj_weight.T

    monkeypatch.setattr(source, "mamba2_split_conv1d_scan_combined", whole_mixer)
    mixer(hidden).sum().backward()
    assert adapter.grad is None
    scans._confine.cache_clear()
    scans.confine_kernels(mixer)
    mixer(hidden).sum().backward()
    assert adapter.grad is not None


def test_an_installed_kernel_gets_only_a_gpus_tensors(monkeypatch):
    def kernel(tensor):
        return "kernel"

    class OnGpu:
        is_cuda = True

    kernel.__wrapped__ = lambda tensor: "plain"
    package, source = ModuleType("fla.ops.gated_delta_rule"), ModuleType("family")
    package.chunk_gated_delta_rule = source.torch_chunk_gated_delta_rule = kernel
    monkeypatch.setitem(sys.modules, package.__name__, package)
    scans._confine(source)
    assert [source.torch_chunk_gated_delta_rule(t) for t in (OnGpu(), torch.zeros(1))] == ["kernel", "plain"]


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mamba_ssm.ops.triton.ssd_combined", None)
    with pytest.warns(AutoparWarning, match="mamba-ssm cannot be imported"):
        warn_of_missing_kernels(mixer_of(importlib.import_module(MODELING)))
