import pytest

from autopar.config.files import read_packaged_yaml
from autopar.errors import InputError
from autopar.hardware.catalog import GIB, catalog_name, hardware_of
from tests.helpers import ROOT, job

DEVICES = read_packaged_yaml(ROOT / "autopar/hardware/devices.yaml")


def hardware(**cluster):
    return hardware_of(job(cluster=cluster).cluster)


@pytest.mark.parametrize("name", DEVICES)
def test_each_device_is_sourced_and_usable(name):
    device = hardware(device=name)
    assert DEVICES[name]["source"]
    assert 0 < device.usable_bytes < device.memory_bytes
    assert device.fp32_flops_per_s <= device.flops_per_s
    assert {catalog_name(alias) for alias in [name, *DEVICES[name]["aliases"]]} == {name}


def test_names_are_taken_as_vendors_write_them():
    assert catalog_name("NVIDIA H100_SXM") == "h100-sxm-80gb"


def test_stated_figures_replace_the_catalogs():
    device = hardware(memory_gib=40, inter_node_gb_per_s="100Gb/s", nodes=3)
    assert (device.memory_bytes, device.inter_node_bytes_per_s, device.devices) == (40 * GIB, 12.5e9, 24)
    assert device.flops_per_s == hardware().flops_per_s


def test_an_unknown_device_needs_its_figures():
    with pytest.raises(InputError, match=r"(?s)did you mean h100-sxm-80gb.*cluster\.tflops"):
        hardware(device="h100-sxm-80")
    own = {"device": "own", "tflops": 10, "memory_gib": 16, "memory_gb_per_s": 500, "intra_node_gb_per_s": 9}
    assert (hardware(**own).flops_per_s, hardware(**own).fp8_flops_per_s) == (10e12, None)
    with pytest.raises(InputError, match=r"cluster\.inter_node_gb_per_s"):
        hardware(**own, nodes=2)
