"""A user's module: a model in plain PyTorch, registered in both forms. Jobs name it in `model.module`."""

from dataclasses import dataclass

from torch import nn
from torch.nn import functional

from autopar.models.spec import ModelSpec, register_spec


class Attention(nn.Module):
    def __init__(self, width, head_width=8):
        super().__init__()
        self.head_width = head_width
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(width, width, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = (
            w(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2) for w in (self.wq, self.wk, self.wv)
        )
        return self.wo(
            functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )


class FeedForward(nn.Module):
    def __init__(self, width, activation=functional.gelu):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.activation = activation

    def forward(self, x):
        return self.down(self.activation(self.up(x)))


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(width), Attention(width)
        self.mlp_norm, self.mlp = nn.LayerNorm(width), FeedForward(width)

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Model(nn.Module):
    def __init__(self, width=32, depth=3, vocab_size=256):
        super().__init__()
        self.embed = nn.Embedding(vocab_size, width)
        self.layers = nn.ModuleList(Layer(width) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocab_size, bias=False)

    def forward(self, input_ids):
        x = self.embed(input_ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


@dataclass(frozen=True)
class Config:
    depth: int

    def build(self):
        return Model(depth=self.depth)


def build(job):
    return Model(**job.model.config_overrides)


register_spec("plain", ModelSpec("plain", build_model_fn=build))
register_spec("plain-declared", ModelSpec("plain-declared", model=Config(depth=2)))
