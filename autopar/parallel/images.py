"""The keys of a batch that hold images. Most are not indexed by row, so the row's tokens tell their owner."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from autopar.errors import InputError

IMAGE_KEYS = ("pixel_values", "image_grid_thw")
IMAGE_TOKEN_KEYS: tuple[str, ...] = ()  # Those of shape [row, token], which are padded as `input_ids` is.


def image_inputs(
    model: nn.Module, batch: Mapping[str, Any], rows: range, tokens: dict[str, Tensor]
) -> dict[str, Any]:
    """Returns the model's further keyword arguments for the micro-batch that has these `rows` of `batch`.

    `model` is on the meta device. `tokens` has the micro-batch's whole sequences, padded on the right and
    with its filler rows: `input_ids`, `attention_mask`, `position_ids`, and any of `IMAGE_TOKEN_KEYS`.
    """
    for key in IMAGE_KEYS:
        if key in batch:
            raise InputError(f"the batch has {key!r}, which a plan cannot carry")
    return {}
