"""Compiling each layer so that all layers of a kind share their code."""

from collections.abc import Sequence

import torch
from torch import nn

from autopar.models.blocks import Block


def compile_layer(layer: nn.Module, blocks: Sequence[Block]) -> None:
    for module in layer.modules():
        if "forward" in vars(module):
            _as_function(module)
    # Their shapes follow the routing, and Dynamo traces the grouped kernel in bf16 only.
    for module in (layer.get_submodule(block.path) for block in blocks if block.kind == "moe"):
        module.__dict__["forward"] = torch.compiler.disable(module.forward)
    layer.__dict__["forward"] = torch.compile(layer.forward)


def _as_function(module: nn.Module) -> None:
    """Dynamo knows a function by its code, but other callables by identity, and so anew in each layer."""
    forward = module.forward
    module.__dict__["forward"] = lambda *args, **kwargs: forward(*args, **kwargs)
