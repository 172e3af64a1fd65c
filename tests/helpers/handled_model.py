"""A user's module: a model with a mixer of its own, under a handler with a declaration and one without."""

import torch
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

import autopar
from tests.helpers.plain_model import Model

DIMS = {"expand.weight": 0, "expand.bias": 0, "project.weight": 1}


class RunningMean(nn.Module):
    def __init__(self, width, rate_name):
        super().__init__()
        self.expand, self.project = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.rate_name = rate_name
        self.register_parameter(rate_name, nn.Parameter(torch.ones(2 * width)))

    def forward(self, x):
        return self.project(torch.tanh(self.expand(x).cumsum(1) * getattr(self, self.rate_name) / 8))


def build(job):
    model = Model(depth=2)
    for layer in model.layers:
        layer.attention = RunningMean(32, **job.model.config_overrides)
    return model


def shard(module, name, mesh):
    dim = (DIMS | {module.rate_name: 0}).get(name)
    if dim is not None:
        owner, _, leaf = name.rpartition(".")
        placed = distribute_tensor(module.get_parameter(name), mesh, [Shard(dim)])
        module.get_submodule(owner).register_parameter(leaf, nn.Parameter(placed))


def declare(module):
    dims = DIMS | {module.rate_name: 0}
    splits = {name: autopar.Split.plain(dim, 64, 64) for name, dim in dims.items()}
    return autopar.MixerSharding(splits, output="project")


def shard_crosswise(module, name, mesh):
    if name == "expand.weight":
        module.expand.weight = nn.Parameter(distribute_tensor(module.expand.weight, mesh, [Shard(1)]))


autopar.register_spec("handled", autopar.ModelSpec("handled", build_model_fn=build))
autopar.register_handler("declared", shard, declare=declare)
autopar.register_handler("bare", shard)
autopar.register_handler("crosswise", shard_crosswise, declare=declare)
for name in ("declared", "bare", "crosswise"):
    autopar.register_handler_pattern(f"{name}_RATE", name)
