"""Calibrations that release 0.1 fitted to runs whose figures are made up. The files never change."""

from pathlib import Path

import pytest

import autopar

# The seconds that the release predicted under each file, for tp 2 at 8k tokens and for tp 8 at 64k.
PREDICTED_S = {"h100-torch": (2.88, 59.03), "a100-torch": (6.30, 121.65), "b200-megatron": (0.98, 15.58)}


def step_times_s(calibration):
    tree = {
        "model": {"pretrained_model_name_or_path": "llama-3.1-8b"},
        "engine": calibration.engine,
        "cluster": {"device": calibration.device, "nodes": 4},
        "training": {"seq_len": 8192, "global_batch_size": 64},
        "optimizer": {"name": "adamw"},
    }
    plans = (["accelerator.tp_size=2"], ["accelerator.tp_size=8", "training.seq_len=64k"])
    return [autopar.estimate(autopar.load_job(tree, plan), calibration).step_time_s for plan in plans]


@pytest.mark.parametrize("name", PREDICTED_S)
def test_it_predicts_what_it_did_although_the_catalog_has_changed(name, tmp_path):
    loaded = autopar.Calibration.load(Path(__file__).parent / f"v1-calibrations/{name}.yaml")
    found = step_times_s(loaded)
    assert found == pytest.approx(PREDICTED_S[name], rel=0.06)
    loaded.save(tmp_path / "again.yaml")
    assert step_times_s(autopar.Calibration.load(tmp_path / "again.yaml")) == found
