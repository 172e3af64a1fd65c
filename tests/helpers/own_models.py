"""Models as researchers write them, under names that say nothing of their roles. Jobs name this module."""

import math
from types import MethodType

import torch
from torch import nn
from torch.nn import functional

from autopar.models.spec import ModelSpec, register_spec

VOCABULARY = 96


def sdpa(q, k, v, **options):
    return functional.scaled_dot_product_attention(q, k, v, **{"is_causal": True} | options)


class SizesFromInput(nn.Module):
    """The style of nanoGPT: one fused matrix, and sizes from attributes and from the input."""

    def __init__(self, width, heads, dropout=0.0):
        super().__init__()
        self.alpha, self.beta = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.wide, self.many, self.rate, self.thin = width, heads, dropout, nn.Dropout(dropout)

    def forward(self, x):
        rows, length, width = x.size()
        parts = self.alpha(x).split(self.wide, dim=2)
        q, k, v = (part.view(rows, length, self.many, width // self.many).transpose(1, 2) for part in parts)
        y = sdpa(q, k, v, dropout_p=self.rate if self.training else 0)
        return self.thin(self.beta(y.transpose(1, 2).contiguous().view(rows, length, width)))


class Unbound(nn.Module):
    """The style of timm, with norms of the queries and keys."""

    def __init__(self, width, heads, is_causal=True):
        super().__init__()
        self.alpha, self.beta = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.gamma, self.delta = nn.LayerNorm(width // heads), nn.LayerNorm(width // heads)
        self.many, self.each, self.is_causal = heads, width // heads, is_causal

    def forward(self, x):
        rows, length, width = x.shape
        q, k, v = (
            self.alpha(x).reshape(rows, length, 3, self.many, self.each).permute(2, 0, 3, 1, 4).unbind(0)
        )
        y = sdpa(self.gamma(q), self.delta(k), v, is_causal=self.is_causal)
        return self.beta(y.transpose(1, 2).reshape(rows, length, width))


class ByHead(SizesFromInput):
    """Each head's query, key and value lie together, and the scores are computed by hand."""

    def forward(self, x):
        rows, length, width = x.shape
        q, k, v = self.alpha(x).view(rows, length, self.many, -1).transpose(1, 2).chunk(3, dim=-1)
        hidden = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
        scores = (q @ k.transpose(2, 3) / math.sqrt(q.shape[-1])).masked_fill(hidden, -math.inf)
        return self.beta((scores.softmax(-1) @ v).transpose(1, 2).reshape(rows, length, width))


def rotated(x, angles):
    first, second = x.chunk(2, dim=-1)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Grouped(nn.Module):
    """Separate matrices, half as many KV heads, and a rotary table that is sliced by the length."""

    def __init__(self, width, heads):
        super().__init__()
        self.many, self.few, self.each = heads, heads // 2, width // heads
        self.alpha, self.beta = nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False)
        self.gamma, self.delta = (nn.Linear(width, width // 2, bias=False) for _ in range(2))
        speeds = 100 ** -(torch.arange(0, self.each, 2) / self.each)
        self.register_buffer("table", torch.outer(torch.arange(128), speeds), persistent=False)

    def angles(self, length, device):
        return self.table[:length]

    def forward(self, x):
        rows, length, _ = x.shape
        q = self.alpha(x).view(rows, length, self.many, self.each).transpose(1, 2)
        k, v = (
            w(x).view(rows, length, self.few, self.each).transpose(1, 2) for w in (self.gamma, self.delta)
        )
        angles, wide = self.angles(length, x.device), (rows, self.few, 2, length, self.each)
        k, v = (t[:, :, None].expand(wide).reshape(q.shape) for t in (rotated(k, angles), v))
        return self.beta(sdpa(rotated(q, angles), k, v).transpose(1, 2).reshape(rows, length, -1))


class CountsItself(Grouped):
    """Its first arange has a fixed size, which is the length that a cp rank holds in the tests."""

    def angles(self, length, device):
        speeds = 100 ** -(torch.arange(16, device=device)[: self.each // 2] / self.each)
        return torch.outer(torch.arange(length, device=device, dtype=torch.float32), speeds)


class Sliced(nn.Module):
    """One matrix for queries and fewer keys and values, which slices take apart."""

    def __init__(self, width, heads):
        super().__init__()
        self.alpha, self.beta = nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.wide, self.each = width, width // heads

    def forward(self, x):
        fused, cut = self.alpha(x), self.wide * 3 // 2
        parts = fused[..., : self.wide], fused[..., self.wide : cut], fused[:, :, cut:]
        q, k, v = (part.unflatten(-1, (-1, self.each)).transpose(1, 2) for part in parts)
        return self.beta(sdpa(q, k, v, enable_gqa=True).transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.alpha, self.beta = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        gate, up = self.alpha(x).chunk(2, dim=-1)
        return self.beta(functional.silu(gate) * up)


class WithResidual(nn.Module):
    """It has the names of a plain MLP, but adds its input, which must not be summed over the ranks."""

    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Rewired(Gated):
    """Its last linear has been given another forward."""

    def __init__(self, width):
        super().__init__(width)
        self.beta.forward = MethodType(lambda own, x: nn.Linear.forward(own, x.tanh()), self.beta)


class Stopped(nn.Module):
    """Its gate takes no gradient."""

    def __init__(self, width):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(2 * width, width)

    def forward(self, x):
        with torch.no_grad():
            gate = self.gate_proj(x)
        return self.down_proj(self.up_proj(x) * gate)


class Twice(nn.Module):
    """It calls one linear twice, and overwrites the first result."""

    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width, bias=False), nn.Linear(2 * width, width)

    def forward(self, x):
        return self.down(self.up(x).relu_() * self.up(x))


def sequential(width):
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(0.0))


class Layer(nn.Module):
    def __init__(self, width, mixer, feed_forward):
        super().__init__()
        self.one, self.two, self.three, self.four = (
            nn.LayerNorm(width),
            mixer,
            nn.LayerNorm(width),
            feed_forward,
        )

    def forward(self, x):
        x = x + self.two(self.one(x))
        return x + self.four(self.three(x))


class Inline(nn.Module):
    """All its linears sit directly in the layer."""

    def __init__(self, width, heads):
        super().__init__()
        self.one, self.two, self.many = nn.LayerNorm(width), nn.LayerNorm(width), heads
        self.a, self.b, self.c = nn.Linear(width, 3 * width), nn.Linear(width, width), nn.GELU()
        self.d, self.e, self.f = nn.Linear(width, 64), nn.Linear(width, 64), nn.Linear(64, width)

    def forward(self, x):
        rows, length, width = x.shape
        parts = self.a(self.one(x)).chunk(3, dim=-1)
        y = sdpa(*(part.view(rows, length, self.many, -1).transpose(1, 2) for part in parts))
        x = x + self.b(y.transpose(1, 2).reshape(rows, length, width))
        normed = self.two(x)
        return x + self.f(self.c(self.d(normed)) * self.e(normed))


LAYERS = {
    "nano": lambda width, heads, **more: Layer(
        width, SizesFromInput(width, heads, **more), sequential(width)
    ),
    "unbound": lambda width, heads: Layer(width, Unbound(width, heads), Gated(width)),
    "by_head": lambda width, heads: Layer(width, ByHead(width, heads), sequential(width)),
    "grouped": lambda width, heads: Layer(width, Grouped(width, heads), Gated(width)),
    "counting": lambda width, heads: Layer(width, CountsItself(width, heads), WithResidual(width)),
    "sliced": lambda width, heads: Layer(width, Sliced(width, heads), Gated(width)),
    "rewired": lambda width, heads: Layer(width, Grouped(width, heads), Rewired(width)),
    "stopped": lambda width, heads: Layer(width, Grouped(width, heads), Stopped(width)),
    "twice": lambda width, heads: Layer(width, Grouped(width, heads), Twice(width)),
    "inline": Inline,
}


class Gpt(nn.Module):
    """As nanoGPT, it learns its positions, ties its head, and gives all logits only if it has targets."""

    def __init__(self, style="nano", width=32, heads=4, depth=2, positions=64, vocabulary=VOCABULARY, **more):
        super().__init__()
        layers = nn.ModuleList(LAYERS[style](width, heads, **more) for _ in range(depth))
        words, places = nn.Embedding(vocabulary, width), nn.Embedding(positions, width)
        self.body = nn.ModuleDict({"a": words, "b": places, "c": layers, "d": nn.LayerNorm(width)})
        self.last, self.positions = nn.Linear(width, vocabulary, bias=False), positions
        words.weight = self.last.weight

    def places(self, length, device):
        return self.body.b(torch.arange(0, length, dtype=torch.long, device=device))

    def forward(self, idx, answers=None):
        assert idx.size(1) <= self.positions
        x = self.body.a(idx) + self.places(idx.size(1), idx.device)
        for layer in self.body.c:
            x = layer(x)
        x = self.body.d(x)
        if answers is None:
            return self.last(x[:, [-1], :]), None
        logits = self.last(x)
        return logits, functional.cross_entropy(logits.view(-1, logits.size(-1)), answers.view(-1))


def modulated(x, shift, scale):
    return x * (1 + scale.unsqueeze(1)) + shift.unsqueeze(1)


class Conditioned(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.plain = nn.LayerNorm(width, elementwise_affine=False)
        self.two, self.four = Unbound(width, heads, is_causal=False), sequential(width)
        self.knobs = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))

    def forward(self, x, condition):
        knobs = self.knobs(condition).chunk(6, dim=1)
        x = x + knobs[0].unsqueeze(1) * self.two(modulated(self.plain(x), *knobs[1:3]))
        return x + knobs[3].unsqueeze(1) * self.four(modulated(self.plain(x), *knobs[4:]))


class Diffusion(nn.Module):
    """A diffusion transformer for square images of `tokens` patches, each of 2 x 2 pixels."""

    def __init__(self, tokens, width=32, heads=4, depth=4):
        super().__init__()
        self.patches, self.classes = nn.Conv2d(3, width, 2, stride=2), nn.Embedding(11, width)
        self.places = nn.Parameter(torch.randn(1, tokens, width) * 0.02)
        self.clock = nn.Sequential(nn.Linear(16, width), nn.SiLU(), nn.Linear(width, width))
        self.stack = nn.ModuleList(Conditioned(width, heads) for _ in range(depth))
        self.knobs, self.pixels = nn.Linear(width, 2 * width), nn.Linear(width, 12)

    def forward(self, image, step, label):
        if self.training:  # Class 10 stands for no class.
            label = torch.where(torch.rand(len(label), device=label.device) < 0.1, 10, label)
        angles = step[:, None].float() * torch.exp(-torch.arange(8, device=step.device) / 2)
        condition = self.clock(torch.cat([angles.cos(), angles.sin()], dim=-1)) + self.classes(label)
        x = self.patches(image).flatten(2).transpose(1, 2) + self.places
        for layer in self.stack:
            x = layer(x, condition)
        x = self.pixels(modulated(x, *self.knobs(condition).chunk(2, dim=1)))
        side = image.shape[-1] // 2
        return x.reshape(-1, side, side, 2, 2, 3).permute(0, 5, 1, 3, 2, 4).reshape(image.shape)


def noisy_images(rows, tokens):
    side = 2 * math.isqrt(tokens)
    steps, labels = torch.randint(1000, (rows,)), torch.randint(10, (rows,))
    return {"image": torch.randn(rows, 3, side, side), "step": steps, "label": labels}


register_spec("gpt", ModelSpec("gpt", build_model_fn=lambda job: Gpt(**job.model.config_overrides)))
register_spec(
    "diffusion",
    ModelSpec(
        "diffusion",
        build_model_fn=lambda job: Diffusion(**{"tokens": job.training.seq_len} | job.model.config_overrides),
        example_inputs_fn=noisy_images,
    ),
)
