"""The images of a batch. They are not indexed by row, so each row's image tokens tell which are its own."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from autopar.errors import AutoparWarning, InputError
from autopar.models.images import IMAGE_FAMILIES, patch_width, patches_per_token
from autopar.parallel.mesh import Mesh

IMAGE_KEYS = ("pixel_values", "image_grid_thw")
IMAGE_TOKEN_KEYS = ("token_type_ids", "mm_token_type_ids")  # These are [row, token], as `input_ids` is.
IS_IMAGE = "is_image"


@dataclass(frozen=True)
class Images:
    """A micro-batch's images, in a step in which some rank has one. Their number here may be zero."""

    is_image: Tensor  # [sequence, token]
    # The arguments of the model's `get_image_features`. They stay where the caller has them until the first
    # stage needs them.
    pixels: dict[str, Tensor] = field(default_factory=dict)
    positions: Tensor | None = None  # [time, height and width; sequence; token], in a family with grids.
    look_ahead: Tensor | None = None  # [sequence, token]: the later tokens of its image that a token sees.
    most_ahead: int = 0


class BatchImages:
    """Checks the images of a batch, and hands each micro-batch those of its rows."""

    def __init__(
        self, model: Any, batch: Mapping[str, Any], tokens: Mapping[str, Tensor], mesh: Mesh, priced: int
    ) -> None:
        """Collective. `model` is on the meta device, and `tokens` has the batch's rows, padded on the right.

        `priced` is the number of tower tokens in a micro-batch for which the plan has room.
        """
        self._model, self._config, self._priced = model, model.config, priced
        self._has_grids = IMAGE_FAMILIES[model.config.model_type].has_grids
        self._pixels, self._grids = batch.get("pixel_values"), batch.get("image_grid_thw")
        self.is_image = (tokens["input_ids"] == model.config.image_token_id) & tokens["attention_mask"]
        for key in (key for key in IMAGE_TOKEN_KEYS if key in tokens):
            if not torch.equal(tokens[key] * tokens["attention_mask"], self.is_image.long()):
                raise InputError(f"the batch's {key} must be 1 at image tokens and 0 at all others")
        self._sizes = self._tokens_of_each_image()
        self._first_images = self._first_image_of_each_row()
        count = torch.tensor(len(self._sizes), device=mesh.device)
        self._is_any_in_step = bool(mesh.dp.all_reduce_no_grad(count))

    def _tokens_of_each_image(self) -> list[int]:
        pixels, grids, vision = self._pixels, self._grids, self._config.vision_config
        for key, value in zip(IMAGE_KEYS, (pixels, grids), strict=True):
            if not isinstance(value, Tensor | None):
                raise InputError(f"the batch's {key} is a {type(value).__name__}; pass a tensor")
        if grids is not None and not self._has_grids:
            raise InputError(f"the batch has image_grid_thw, which {self._config.model_type} does not take")
        if pixels is None or not pixels.numel():
            return []
        if self._has_grids:
            if grids is None or grids.shape[1:] != (3,):
                raise InputError("pixel_values needs the processor's image_grid_thw, of shape [images, 3]")
            patches = grids.prod(1)
            sizes = (patches // patches_per_token(self._config)).tolist()
            expected: tuple[int, ...] = (int(patches.sum()), patch_width(self._config))
        else:
            sizes = [self._config.mm_tokens_per_image] * len(pixels)
            expected = (len(pixels), vision.num_channels, vision.image_size, vision.image_size)
        if tuple(pixels.shape) != expected:
            raise InputError(
                f"pixel_values has shape {tuple(pixels.shape)}, and the model needs {expected}; "
                "pass it as the model's own processor returns it"
            )
        return sizes

    def _first_image_of_each_row(self) -> list[int]:
        """Returns one more entry than there are rows, which is where the last row's images end."""
        image_at = {start: image for image, start in enumerate(accumulate(self._sizes, initial=0))}
        starts = list(accumulate(self.is_image.sum(1).tolist(), initial=0))
        is_whole = all(start in image_at for start in starts) and starts[-1] == sum(self._sizes)
        if is_whole and self._has_grids:  # The positions follow from one grid for each run of image tokens.
            is_first = self.is_image & ~functional.pad(self.is_image, (1, 0))[:, :-1]
            is_whole = (_look_ahead(self.is_image)[is_first] + 1).tolist() == self._sizes
        if not is_whole:
            raise InputError(
                f"the batch's image tokens do not match its images: input_ids has {starts[-1]:,}, and the "
                f"{len(self._sizes)} images need {sum(self._sizes):,}, each image's side by side; "
                "pass the images of exactly these rows, and let no truncation cut one"
            )
        return [image_at[start] for start in starts]

    def of(self, rows: range, tokens: Mapping[str, Tensor]) -> Images | None:
        """Returns the images of a micro-batch, which has these `rows` and these padded `tokens`."""
        if not self._is_any_in_step:
            return None
        is_image = tokens[IS_IMAGE]
        first, stop = (self._first_images[row] for row in (rows.start, rows.stop)) if rows else (0, 0)
        if first == stop:
            return Images(is_image)
        assert self._pixels is not None
        ratio = patches_per_token(self._config)
        before, patches = ratio * sum(self._sizes[:first]), ratio * sum(self._sizes[first:stop])
        if patches > self._priced:
            warnings.warn(
                "a micro-batch has more patches than the plan has room for; raise training.vision_tokens to "
                f"the most patches in a row, of which each image token has {ratio}, and search again",
                AutoparWarning,
                stacklevel=1,
            )
        if not self._has_grids:
            ahead, pixels = _look_ahead(is_image), {"pixel_values": self._pixels[first:stop]}
            return Images(is_image, pixels, look_ahead=ahead, most_ahead=int(ahead.max()))
        assert self._grids is not None
        grids = self._grids[first:stop]
        positions, _ = self._model.model.get_rope_index(
            tokens["input_ids"].cpu(), is_image.cpu().long(), image_grid_thw=grids.cpu()
        )
        pixels = {"pixel_values": self._pixels[before : before + patches], "image_grid_thw": grids}
        return Images(is_image, pixels, positions=positions.to(is_image.device))


def _look_ahead(is_image: Tensor) -> Tensor:
    """Counts, for each image token, the image tokens that follow it without a gap. Text tokens get 0."""
    places = torch.arange(is_image.shape[1], device=is_image.device).expand_as(is_image)
    next_text = places.masked_fill(is_image, is_image.shape[1]).flip(1).cummin(1).values.flip(1)
    return (next_text - places - 1).clamp(min=0)


def refuse_images(batch: Mapping[str, Any]) -> None:
    """For a job that takes no images."""
    for key in (key for key in IMAGE_KEYS if key in batch):
        raise InputError(
            f"the batch has {key!r}, which a plan cannot carry unless it has room for the tower; state "
            f"training.vision_tokens. Images train on the model types {', '.join(IMAGE_FAMILIES)}"
        )
