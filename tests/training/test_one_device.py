"""Training on one GPU, against the CPU. Each test also runs on the CPU alone, so that it cannot rot."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from autopar.hardware.catalog import catalog_name
from tests.helpers.runs import LLAMA, column, final_weights, run

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
pytestmark = pytest.mark.slow
# Adam would otherwise make a whole step of a gradient that is only rounding.
STEADY = {"optimizer__eps": 1e-4}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_cuda])])
def on_device(request):
    if request.param == "cpu":
        return STEADY
    return STEADY | {"cluster__device": catalog_name(torch.cuda.get_device_name()) or "a100-sxm-80gb"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Saved weights, since a GPU would draw other ones."""
    folder = tmp_path_factory.mktemp("base")
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**LLAMA)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def on_cpu(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpu") / "out"
    return run(folder, base, **STEADY), final_weights(folder)


def assert_alike(rows, expected, tolerance):
    for key in ("loss", "grad_norm"):
        assert column(rows, key) == pytest.approx(column(expected, key), rel=tolerance)


@pytest.mark.parametrize("offload", [False, True])
def test_a_resumed_run_ends_as_the_cpus_unbroken_one(tmp_path, base, on_device, on_cpu, offload):
    for steps in (2, 4):
        rows = run(tmp_path / "out", base, {"offload": offload}, steps=steps, **on_device)
    assert_alike(rows, on_cpu[0], 1e-3)
    torch.testing.assert_close(final_weights(tmp_path / "out"), on_cpu[1], rtol=0, atol=2e-4)


def test_bf16_follows_fp32(tmp_path, base, on_device, on_cpu):
    rows = run(tmp_path / "out", base, precision="bf16", **on_device)
    assert_alike(rows, on_cpu[0], 0.05)
    assert column(rows) != column(on_cpu[0]) and rows[-1]["peak_memory_gib"] > 0


def test_an_adapter_trains_as_on_the_cpu(tmp_path, base, on_device):
    lora = {"lora": {"rank": 4}, "steps": 3}
    rows = run(tmp_path / "out", base, {"recompute": "full"}, **lora, **on_device)
    assert_alike(rows, run(tmp_path / "cpu", base, **lora, **STEADY), 1e-3)
    found, expected = (
        load_file(tmp_path / name / "final/adapter_model.safetensors") for name in ("out", "cpu")
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-4)
