"""Images for the twin's batches, and each row's own for the plain process."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from autopar.config.job import Job
from autopar.data.random_images import with_random_images
from autopar.graph.cache import graph_of
from autopar.graph.no_decay import named_parameters
from autopar.models.configs import load_config
from autopar.models.images import IMAGE_FAMILIES, patches_per_token

# The image tokens of the first rows. The others have none, and so have whole micro-batches and dp ranks.
_SIZES = ((6, 4), (), (12,))


def image_batches(job: Job, text: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """Returns a batch in which some rows have images and, unless only the tower trains, one without any."""
    config, rows = load_config(job.model), len(text["input_ids"])
    family, arrays = IMAGE_FAMILIES[config.model_type], {key: each.numpy() for key, each in text.items()}
    parameters = named_parameters(graph_of(job))
    trains_text = any(each.trainable and not family.is_in_tower(name) for name, each in parameters.items())
    some = [*_SIZES, *[()] * rows][:rows]
    batches = (
        with_random_images(config, arrays, sizes, job.training.seed)
        for sizes in (some, [()] * rows)[: 1 + trains_text]
    )
    return [{key: torch.from_numpy(array) for key, array in batch.items()} for batch in batches]


def images_of_row(model: Any, batch: Mapping[str, Tensor], row: int) -> dict[str, Tensor]:
    """Returns the further arguments with which Transformers' own forward reads one row and its images."""
    if "pixel_values" not in batch:
        return {}
    config, family = model.config, IMAGE_FAMILIES[model.config.model_type]
    types = batch[family.token_types_key]
    first, stop = int(types[:row].sum()), int(types[: row + 1].sum())
    if first == stop:
        return {}
    inputs = {family.token_types_key: types[row, None, : int(batch["attention_mask"][row].sum())]}
    if not family.has_grids:
        size = config.mm_tokens_per_image
        return inputs | {"pixel_values": batch["pixel_values"][first // size : stop // size]}
    ratio, grids = patches_per_token(config), batch["image_grid_thw"]
    ends = grids.prod(1).cumsum(0) // ratio
    return inputs | {
        "pixel_values": batch["pixel_values"][first * ratio : stop * ratio],
        "image_grid_thw": grids[(ends > first) & (ends <= stop)],
    }
