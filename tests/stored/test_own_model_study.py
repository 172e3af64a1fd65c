"""A study of a user's own model keeps the name that release 0.1 gave it, however its blocks are found now."""

import torch
from torch import nn
from torch.nn import functional

import autopar
from autopar.plan.workload import workload_of
from autopar.search.study.problem import default_name
from tests.helpers import job


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_attn, self.c_proj = nn.Linear(64, 192), nn.Linear(64, 64)

    def forward(self, x):
        heads = (each.unflatten(2, (4, 16)).transpose(1, 2) for each in self.c_attn(x).split(64, 2))
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        return self.c_proj(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_fc, self.c_proj = nn.Linear(64, 256), nn.Linear(256, 64)

    def forward(self, x):
        return self.c_proj(functional.gelu(self.c_fc(x)))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.attn, self.ln_2, self.mlp = nn.LayerNorm(64), Attention(), nn.LayerNorm(64), Mlp()

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(256, 64), nn.Embedding(128, 64)
        self.h = nn.ModuleList(Layer() for _ in range(4))
        self.ln_f, self.lm_head = nn.LayerNorm(64), nn.Linear(64, 256, bias=False)

    def forward(self, input_ids):
        x = self.wte(input_ids) + self.wpe(torch.arange(input_ids.shape[1], device=input_ids.device))
        for layer in self.h:
            x = layer(x)
        return self.lm_head(self.ln_f(x))


def test_the_study_keeps_its_name():
    autopar.register_spec("g", autopar.ModelSpec("g", build_model_fn=lambda job: Gpt()))
    stated = job(None, model={"name": "g"}, training={"seq_len": 64})
    assert default_name(workload_of(stated)) == "gpt-0m-8xh100-sxm-80gb-86f82c989a"
