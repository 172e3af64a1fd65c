"""Made-up images in the form that a model's processor gives, for synthetic data and for `verify`."""

from collections.abc import Sequence
from math import ceil, isqrt
from typing import Any

import numpy as np

from autopar.data.documents import IGNORED
from autopar.models.images import IMAGE_FAMILIES, patch_width, patches_per_token


def sizes_of_row(config: Any, patches: float, row: int) -> list[int]:
    """Returns the tokens of a row's images, such that the rows have this many `patches` on average."""
    tokens = patches / patches_per_token(config)
    if IMAGE_FAMILIES[config.model_type].has_grids:
        return [max(round(tokens), 1)]
    size = config.mm_tokens_per_image
    return [size] * (ceil((row + 1) * tokens / size) - ceil(row * tokens / size))


def with_random_images(
    config: Any, batch: dict[str, np.ndarray], sizes: Sequence[Sequence[int]], seed: int, first_row: int = 0
) -> dict[str, np.ndarray]:
    """Puts images at the start of a batch's rows, with one text token before each.

    `sizes` has the number of tokens of each row's images, which counts only in a family with grids. An image
    that would leave its row no text at the end is left out. A row's pixels follow from the `seed` and
    its number.
    """
    family, vision, token = IMAGE_FAMILIES[config.model_type], config.vision_config, config.image_token_id
    is_image, grids, pixels = np.zeros(batch["input_ids"].shape, bool), [], []
    for row, (own, length) in enumerate(zip(sizes, batch["attention_mask"].sum(1), strict=True)):
        start, draws = 1, np.random.default_rng((seed, first_row + row))
        for size in own if family.has_grids else [config.mm_tokens_per_image] * len(own):
            if start + size >= length:
                continue
            is_image[row, start : start + size], start = True, start + size + 1
            if family.has_grids:
                height = next(side for side in range(isqrt(size), 0, -1) if size % side == 0)
                grids.append(
                    (1, vision.spatial_merge_size * height, vision.spatial_merge_size * size // height)
                )
                shape: tuple[int, ...] = (size * patches_per_token(config), patch_width(config))
            else:
                shape = (1, vision.num_channels, vision.image_size, vision.image_size)
            pixels.append(draws.standard_normal(shape, np.float32))
    text = {key: np.where(batch[key] == token, int(not token), batch[key]) for key in ("input_ids", "labels")}
    batch = batch | {
        "input_ids": np.where(is_image, token, text["input_ids"]),
        "labels": np.where(is_image, IGNORED, text["labels"]),
    }
    if pixels:
        batch |= {"pixel_values": np.concatenate(pixels), family.token_types_key: is_image.astype(np.int64)}
    return batch | ({"image_grid_thw": np.array(grids)} if grids else {})
