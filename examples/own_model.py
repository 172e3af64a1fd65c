"""A model of your own, with each of the four hooks. `own_model.yaml` trains it.

Every hook is optional: without them, autopar splits, clips and saves this model by itself.
"""

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional

import autopar

HEAD_WIDTH = 8


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        normed = self.attention_norm(x)
        heads = (w(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for w in (self.q, self.k, self.v))
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class Model(nn.Module):
    def __init__(self, width=32, depth=4, vocab_size=256):
        super().__init__()
        self.embed = nn.Embedding(vocab_size, width)
        self.layers = nn.ModuleList(Layer(width) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocab_size, bias=False)

    def forward(self, input_ids):
        x = self.embed(input_ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


def cut_stage(model, stage, job):
    """Token ids enter the first stage, logits leave the last, and the hidden state passes between."""
    first = [model.embed] if stage.is_first else []
    last = [model.norm, model.head] if stage.is_last else []
    return nn.Sequential(*first, *(model.layers[index] for index in stage.layers), *last)


def split_layers(model, mesh, job):
    """`model` is the whole model, or what `cut_stage` returned. It is on the meta device."""
    if mesh["tp"].size() > 1:
        styles = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
        styles |= {name: RowwiseParallel() for name in ("o", "down")}
        for layer in [module for module in model.modules() if isinstance(module, Layer)]:
            parallelize_module(layer, mesh["tp"], styles)
    return model


def clip_each_element(parameters, max_norm):
    """It returns no norm, so autopar reports the whole model's."""
    with torch.no_grad():
        for gradient in (parameter.grad for parameter in parameters if parameter.grad is not None):
            (gradient.to_local() if isinstance(gradient, DTensor) else gradient).clamp_(-max_norm, max_norm)


class BlockNames:
    """Checkpoints say `blocks.` where the model says `layers.`."""

    def to_hf(self, state):
        return {name.replace("layers.", "blocks."): tensor for name, tensor in state.items()}

    def from_hf(self, state):
        return {name.replace("blocks.", "layers."): tensor for name, tensor in state.items()}


autopar.register_spec(
    "own-model",
    autopar.ModelSpec(
        "own-model",
        build_model_fn=lambda job: Model(**job.model.config_overrides),
        pipelining_fn=cut_stage,
        parallelize_fn=split_layers,
        clip_grad_fn=clip_each_element,
        state_dict_adapter=BlockNames(),
        supported_axes=("dp", "tp", "pp"),
    ),
)
