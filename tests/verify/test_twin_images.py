"""`verify` runs the tower of a job with images."""

import pytest

from autopar.verify.verification import verify
from tests.helpers import job


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gemma3", "vision_config": {"image_size": 896, "patch_size": 14}},
        {"model_type": "qwen2_5_vl", "vision_config": {"hidden_size": 1280, "out_hidden_size": 8192}}
        | {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}},
        {"model_type": "qwen3_5", "vision_config": {"out_hidden_size": 4096}},
    ],
    ids=lambda config: config["model_type"],
)
def test_the_twin_of_a_full_size_model_has_images(config):
    sizes = {"vision_tokens": 4096, "seq_len": 2048}
    found = verify(job(config, training=sizes, accelerator={"dp_size": 8}))
    assert found.ok, found
    assert any("vision tower" in line for line in found.covered)
    assert not any("tower" in line for line in found.not_covered)
