"""Every gradient of the vision families against one process's, on batches with images and without."""

import pytest
import torch

import autopar
from autopar.config.loading import with_values
from autopar.errors import InputError
from autopar.launch.starting import run_ranks
from autopar.models import attention
from autopar.verify.images import image_batches
from autopar.verify.reference import probe_batch
from tests.helpers import config_file
from tests.helpers.ranks import cpu_job, errors_of, mismatches
from tests.helpers.vision import IMAGE_TOKEN, THREE, TOWER, VISION

ONLY_PROJECTOR = ["model.vision_tower", "model.language_model"]
# In each probe batch, some micro-batches and some dp ranks have no image.
CASES = {
    **{f"{name}, dp and tp": (name, {"dp": 2, "tp": 2}) for name in THREE},
    **{f"{name}, dp and pp": (name, {"dp": 2, "pp": 2}) for name in THREE},
    "hybrid sharding": ("qwen2_5_vl", {"dp": 4, "dp_shard": 2, "zero_stage": 2}),
    "zero bubble": ("gemma3", {"dp": 2, "pp": 2, "pp_schedule": "zbv", "recompute": "full"}),
    "only the projector": ("gemma3", {"dp": 4, "zero_stage": 0, "training": {"freeze": ONLY_PROJECTOR}}),
    "frozen tower": ("qwen3_5", {"tp": 2, "pp": 2, "training": {"freeze": ["model.visual"]}}),
    "adapters": ("qwen2_5_vl", {"dp": 2, "tp": 2, "sequence_parallel": False, "training": {"lora": {}}}),
    "experts": ("qwen3_5_moe", {"dp": 4, "ep": 2, "recompute": "selective"}),
}


def image_job(family, training=None, **plan):
    model = {"pretrained_model_name_or_path": str(config_file(VISION[family]))}
    return cpu_job(None, model=model, training={"vision_tokens": 64} | (training or {}), **plan)


@pytest.fixture(scope="module")
def errors():
    return errors_of({name: image_job(family, **plan) for name, (family, plan) in CASES.items()})


@pytest.mark.parametrize("case", CASES)
def test_a_plan_matches_one_process(errors, case):
    assert mismatches(errors[case]) == {}
    has_tower = any(name.startswith(TOWER[CASES[case][0]]) for name in errors[case])
    assert has_tower == (case not in ("only the projector", "frozen tower"))


def batches_of(job):
    return image_batches(job, probe_batch(job, 269, is_packed=False))


def padded_on_the_left(batch):
    """Moves the padding of the last row, and gives the first row some."""
    shifts = {0: 3, -1: int((batch["attention_mask"][-1] == 0).sum())}
    moved = {key: tensor.clone() for key, tensor in batch.items()}
    for key in moved.keys() - {"pixel_values", "image_grid_thw"}:
        for row, shift in shifts.items():
            moved[key][row] = batch[key][row].roll(shift)
    return moved


def _own_loop(job, only_tower):
    model, (images, text) = autopar.parallelize(job), batches_of(job)
    images["attention_mask"][0, -3:] = 0
    learning_images = images | {"labels": images["labels"].masked_fill(images["input_ids"] == IMAGE_TOKEN, 5)}
    losses = [model.evaluate(each) for each in (images, padded_on_the_left(images), learning_images)]
    losses.append(model.evaluate(images | {"pixel_values": -images["pixel_values"]}))
    model.forward_backward(text)
    idle = {name for name, parameter in model.named_parameters() if parameter.grad is None}
    tower_alone = autopar.parallelize(only_tower)
    tower_alone.forward_backward(text)
    refusals = []
    for batch in (
        {key: images[key] for key in ("input_ids", "labels")},
        images | {"pixel_values": images["pixel_values"][1:]},
        images | {"mm_token_type_ids": 1 - images["mm_token_type_ids"]},
        images | {"image_grid_thw": images["image_grid_thw"].flip(0)},
    ):
        with pytest.raises(InputError) as refusal:
            model.evaluate(batch)
        refusals.append(str(refusal.value))
    return losses, idle, dict(model.named_parameters()).keys() - idle, tower_alone.clip_grad_norm(1), refusals


@pytest.fixture(scope="module")
def own_loop():
    only_tower = image_job("qwen2_5_vl", {"freeze": ["model.language_model", "lm_head"]}, dp=2)
    return run_ranks(_own_loop, 2, image_job("qwen2_5_vl", dp=2), only_tower, timeout_s=120)[0]


def test_padding_and_the_labels_of_image_tokens_change_no_loss_but_pixels_do(own_loop):
    plain, left_padded, with_labels, other_pixels = own_loop[0]
    assert [left_padded, with_labels] == pytest.approx([plain, plain], rel=1e-6)
    assert other_pixels != pytest.approx(plain, rel=1e-6)


def test_a_step_without_images_gives_the_tower_no_gradient(own_loop):
    _, idle, trained, norm_of_tower_alone, _ = own_loop
    assert idle and all(name.startswith("model.visual.") for name in idle)
    assert trained and not any(name.startswith("model.visual.") for name in trained)
    assert norm_of_tower_alone == 0


def test_a_batch_whose_images_and_tokens_disagree_is_refused(own_loop):
    causes = (
        "do not match its images",
        "pixel_values has shape",
        "must be 1 at image tokens",
        "do not match",
    )
    assert all(cause in refusal for cause, refusal in zip(causes, own_loop[4], strict=True))


@pytest.mark.parametrize("keeps_scores", [False, True])
@pytest.mark.parametrize("window", [None, 3])
def test_an_image_attends_both_ways_across_blocks_of_queries(monkeypatch, window, keeps_scores):
    monkeypatch.setattr(attention, "QUERY_BLOCK", 4)
    query, key, value = torch.randn(3, 1, 2, 12, 8, generator=torch.Generator().manual_seed(0))
    places, ahead = torch.arange(12), torch.tensor([[0, 0, 6, 5, 4, 3, 2, 1, 0, 0, 0, 0]])
    is_image = (places >= 2) & (places < 9)
    visible = (places[:, None] >= places) | (is_image[:, None] & is_image)
    visible &= places > places[:, None] - (window or 12)
    call = attention.Attention(
        attention.Pattern(window=window), 8**-0.5, keeps_scores=keeps_scores, look_ahead=ahead, most_ahead=6
    )
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, visible)
    torch.testing.assert_close(attention.attend(query, key, value, call), expected)


def test_cp_and_packing_are_refused():
    with pytest.raises(InputError, match=r"cp, because its rows have images.*vision_tokens=0"):
        autopar.estimate(image_job("gemma3", cp=2))
    packed = with_values(image_job("gemma3"), {"data.packing": True})
    with pytest.raises(InputError, match=r"cannot be packed.*vision_tokens=0"):
        autopar.estimate(packed)
