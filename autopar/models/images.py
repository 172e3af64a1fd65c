"""The families that train on images, and what autopar must know of each beyond its text model."""

from dataclasses import dataclass
from typing import Any

from autopar.config.job import Job
from autopar.models.blocks import is_within
from autopar.models.source import overrides_of, source_of

NO_CP_WITH_IMAGES = "its rows have images, whose positions and attention need each row whole and alone"


@dataclass(frozen=True)
class ImageFamily:
    """Paths are those of the model that `AutoModelForImageTextToText` builds."""

    processor: str  # The name of its class in Transformers.
    token_types_key: str  # Under which the processor marks image tokens.
    tower: tuple[str, ...]  # The modules that only images reach.
    stem: tuple[str, ...]  # Those of them that come before the tower's layers.
    # With grids, an image has any size, its patches are the rows of `pixel_values`, and its tokens have
    # three-dimensional positions. Without, all images have one size, and an image's tokens attend both ways.
    has_grids: bool

    def is_in_tower(self, name: str) -> bool:
        return any(is_within(name, path) for path in self.tower)


def _qwen(processor: str) -> ImageFamily:
    stem = ("model.visual.patch_embed", "model.visual.pos_embed")
    return ImageFamily(processor, "mm_token_type_ids", ("model.visual",), stem, has_grids=True)


IMAGE_FAMILIES = {
    "gemma3": ImageFamily(
        "Gemma3Processor",
        "token_type_ids",
        ("model.vision_tower", "model.multi_modal_projector"),
        ("model.vision_tower.embeddings",),
        has_grids=False,
    ),
    "qwen2_5_vl": _qwen("Qwen2_5_VLProcessor"),
    "qwen3_5": _qwen("Qwen3VLProcessor"),
    "qwen3_5_moe": _qwen("Qwen3VLProcessor"),
}


def image_family(job: Job) -> ImageFamily | None:
    """Returns the family of the job's model, if that can train on images."""
    if job.model.name:
        return None
    stated = overrides_of(job.model).get("model_type") or source_of(job.model).config["model_type"]
    return IMAGE_FAMILIES.get(str(stated).lower())


def reads_images(job: Job) -> bool:
    """Whether the images in the job's rows are read, should there be any."""
    return bool(job.data.images and (job.data.path or job.data.dataset) and image_family(job))


def takes_images(job: Job) -> bool:
    """Whether the model is built and run with its tower. `with_images` sets this from the job's rows."""
    return bool(job.training.vision_tokens and image_family(job))


def patches_per_token(config: Any) -> int:
    """Returns how many of the tower's tokens, which are patches, become one token of the text model."""
    vision = config.vision_config
    if IMAGE_FAMILIES[config.model_type].has_grids:
        return int(vision.spatial_merge_size**2)
    return int((vision.image_size // vision.patch_size) ** 2 // config.mm_tokens_per_image)


def patch_width(config: Any) -> int:
    """Returns the width of `pixel_values` in a family with grids."""
    vision = config.vision_config
    return int(vision.in_channels * vision.temporal_patch_size * vision.patch_size**2)
