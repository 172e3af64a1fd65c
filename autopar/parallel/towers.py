"""Running the vision tower in the first stage, and giving every stage the positions that images set.

FSDP2 gathers and reduces the tower's weights with the other dp ranks, and sums a step's micro-batches only if
each has gradients for the same weights. So in a step in which any rank has an image, every micro-batch runs
the tower, if need be on a blank image of which it uses nothing. In a step with none, the tower does not run,
and gets no gradient.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autopar.models.images import IMAGE_FAMILIES, patch_width
from autopar.parallel.images import Images
from autopar.parallel.pipeline.stages import Stage


def feed_images(stage: Stage) -> None:
    """Hooks the text model, whose input embeddings and positions are where images enter it."""
    text_model = stage.model.get_submodule("model.language_model")
    text_model.register_forward_pre_hook(partial(_before_text_model, stage), with_kwargs=True)


def _before_text_model(stage: Stage, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    images, embeddings = stage.runtime.batch.images, kwargs["inputs_embeds"]
    if stage.info.is_first and images:
        features = _features(stage.model, images).to(embeddings.dtype)
        embeddings = embeddings.masked_scatter(images.is_image[..., None], features)
    elif stage.info.is_first and torch.is_grad_enabled() and not embeddings.requires_grad:
        # Where only the tower is trained, a step without images must still have a backward pass.
        embeddings = embeddings.detach().requires_grad_()
    kwargs = kwargs | {"inputs_embeds": embeddings}
    if images and images.positions is not None:  # Transformers takes the plain positions as a fourth axis.
        kwargs["position_ids"] = torch.cat([kwargs["position_ids"][None], images.positions])
    return args, kwargs


def _features(model: Any, images: Images) -> Tensor:
    """Returns the embeddings of the micro-batch's image tokens, as [token, width]."""
    device, has_grids = images.is_image.device, IMAGE_FAMILIES[model.config.model_type].has_grids
    if not images.pixels:
        return (_of_blank_grid if has_grids else _of_blank_patch)(model.model, device)[:0]
    pixels = {key: tensor.to(device) for key, tensor in images.pixels.items()}
    features = model.model.get_image_features(**pixels, return_dict=True).pooler_output
    return torch.cat(features) if has_grids else features.flatten(0, 1)


def _of_blank_grid(model: Any, device: torch.device) -> Tensor:
    side = model.config.vision_config.spatial_merge_size
    pixels = torch.zeros(side**2, patch_width(model.config), device=device)
    grid = torch.tensor([[1, side, side]], device=device)
    return model.get_image_features(pixels, grid, return_dict=True).pooler_output[0]


def _of_blank_patch(model: Any, device: torch.device) -> Tensor:
    """Runs a single patch through the tower, where a whole image would cost thousands."""
    vision = model.config.vision_config
    pixels = torch.zeros(1, vision.num_channels, vision.patch_size, vision.patch_size, device=device)
    patch = model.vision_tower(pixel_values=pixels, interpolate_pos_encoding=True).last_hidden_state
    return model.multi_modal_projector(patch.expand(-1, (vision.image_size // vision.patch_size) ** 2, -1))[0]
