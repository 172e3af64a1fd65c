"""Compiling each layer so that all layers of a kind share their code."""

import torch
from torch import nn


def compile_layer(layer: nn.Module) -> None:
    # Dynamo knows a function by its code, but any other replaced forward by its identity. It would
    # compile that again for each layer, and give up after eight.
    for module in layer.modules():
        if "forward" in vars(module):
            _as_function(module)
    layer.__dict__["forward"] = torch.compile(layer.forward)


def _as_function(module: nn.Module) -> None:
    forward = module.forward
    module.__dict__["forward"] = lambda *args, **kwargs: forward(*args, **kwargs)
