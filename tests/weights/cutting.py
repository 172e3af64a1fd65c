"""Shards cut as awkwardly as plans cut them: by segment, unevenly, and some of them empty."""

import torch
from transformers import AutoConfig

from autopar.models.anatomy import tensors_of
from autopar.models.build import build_model
from autopar.weights.fill import fill, first_names
from autopar.weights.shards import Shard, narrowed
from tests.helpers import job
from tests.helpers.families import FAMILIES

_VISION = {"hidden_size": 16, "intermediate_size": 16}
# Checkpoints with a vision tower: Qwen3.5's load as causal LMs, and Gemma-3's whole.
WITH_VISION = {
    name: {
        "model_type": name,
        "text_config": FAMILIES[f"{name}_text"],
        "vision_config": _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 48},
    }
    for name in ("qwen3_5", "qwen3_5_moe")
} | {
    "gemma3": {
        "model_type": "gemma3",
        "text_config": FAMILIES["gemma3_text"],
        "vision_config": _VISION
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 2},
        "mm_tokens_per_image": 4,
    }
}
CONFIGS = FAMILIES | WITH_VISION


def skeleton_of(source, **overrides):
    """`source` is a config, or a folder that Transformers could read."""
    config = None if isinstance(source, dict) else AutoConfig.from_pretrained(source, **overrides)
    with torch.device("meta"):
        return build_model(job(source), config)


def scrambled(model):
    """No two weights are alike, so a mix-up of norms, biases or experts shows."""
    torch.manual_seed(0)
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.normal_()
    return model


def cut(model, rank=0, ranks=1, dim=0, with_values=False):
    """This rank's shards, full of NaN unless `with_values`."""
    tensors, shards = tensors_of(model), []
    for name in dict.fromkeys(first_names(model).values()):
        whole = tensors[name].detach()
        spans = [((0, size),) for size in whole.shape]
        if spans:
            along = min(dim, whole.ndim - 1)
            size = whole.shape[along]
            share = -(-size // ranks)
            spans[along] = narrowed(((size // 3, size - size // 3), (0, size // 3)), rank * share, share)
        shape = [sum(length for _, length in each) for each in spans]
        local = torch.full(shape, torch.nan if whole.is_floating_point() else 1, dtype=whole.dtype)
        shards.append(Shard(name, tuple(whole.shape), local, tuple(spans), bool(spans) or rank == 0))
        if with_values:
            fill(shards[-1:], whole)
    return shards


def cut_all(model, ranks, dim=0, with_values=False):
    return [shard for rank in range(ranks) for shard in cut(model, rank, ranks, dim, with_values)]


def assert_hold(shards, tensors):
    for shard in shards:
        expected = tensors[shard.name].detach()
        for dim, spans in enumerate(shard.spans):
            rows = [row for start, length in spans for row in range(start, start + length)]
            expected = expected.index_select(dim, torch.tensor(rows, dtype=torch.long))
        assert torch.equal(shard.local, expected), shard.name
