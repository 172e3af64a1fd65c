from types import SimpleNamespace

import pytest
import torch

import autopar
from autopar.measuring import machine
from tests.helpers.commands import run_command


def with_cards(monkeypatch, *cards):
    """Each card is its name, its GiB and its compute capability."""
    found = [SimpleNamespace(name=name, total_memory=gib * 2**30, major=major) for name, gib, major in cards]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(found))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(found))
    monkeypatch.setattr(torch.cuda, "get_device_properties", found.__getitem__)


def first_job(monkeypatch, capfd, folder, cards, *words):
    with monkeypatch.context() as patch:
        with_cards(patch, *cards)
        run_command(capfd, "init", folder / "job.yaml", *words)
    return autopar.load_job(folder / "job.yaml")


RTX_4090, T4 = ("NVIDIA GeForce RTX 4090", 23.6, 8), ("Tesla T4", 14.6, 7)


@pytest.mark.parametrize(
    ("cards", "device", "count"),
    [
        ([RTX_4090] * 3 + [T4], "rtx-4090", 3),
        ([T4], "t4", 1),
        ([("NVIDIA H100 80GB HBM3", 79.2, 9)] * 4, "h100-sxm-80gb", 4),
    ],
)
def test_the_first_job_is_for_this_machine_and_fits_it(monkeypatch, capfd, tmp_path, cards, device, count):
    job = first_job(monkeypatch, capfd, tmp_path, cards)
    assert (job.cluster.device, job.cluster.devices) == (device, count)
    assert job.cluster.host_memory_gib == machine.host_memory_gib()
    assert autopar.search(job, storage="memory", top=1).plans[0].estimate.fits


def test_a_stated_device_or_an_unknown_card_is_not_replaced(monkeypatch, capfd, tmp_path):
    job = first_job(monkeypatch, capfd, tmp_path, [RTX_4090], "--set", "cluster.device=b200")
    assert (job.cluster.device, job.cluster.devices, job.cluster.host_memory_gib) == ("b200", 8, None)
    with pytest.warns(autopar.AutoparWarning, match="Quadro P400 is not in the catalog"):
        first_job(monkeypatch, capfd, tmp_path, [("Quadro P400", 2, 6)], "--force")


@pytest.mark.parametrize("limit", ["max\n", f"{3 << 30}\n"])
def test_a_container_s_limit_is_the_host_s_memory(monkeypatch, tmp_path, limit):
    (path := tmp_path / "memory.max").write_text(limit)
    monkeypatch.setattr(machine, "_CONTAINER_LIMIT", path)
    monkeypatch.setattr(machine, "physical_memory_gib", lambda: 512)
    assert machine.host_memory_gib() == (3 if limit[0].isdigit() else 512)
