"""Turning the frozen weights that a run holds, which may be rounded, back into those of its base."""

from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autopar.weights.adapters import adapt
from autopar.weights.conversion import Part, locate
from autopar.weights.files import Reader
from autopar.weights.fill import by_layer, everything, first_names, intersection, moved
from autopar.weights.shards import Index


class Originals:
    """The base's tensors by the model's names. `adapter` is a ModelSpec's `state_dict_adapter`."""

    def __init__(self, skeleton: nn.Module, weights: Path, adapter: Any, quantized: set[str]) -> None:
        self._skeleton, self._weights, self._adapter, self._quantized = skeleton, weights, adapter, quantized

    def restore(self, name: str, block: Index, held: Tensor) -> Tensor:
        """Returns a block of a tensor with the base's own values, wherever `held` has them rounded."""
        is_quantized = name in self._quantized
        if not (is_quantized or held.dtype in (torch.bfloat16, torch.float16)):
            return held
        restored = held.float()
        for part in self._parts.get(name, ()):
            if (common := intersection(part.block, block)) is not None:
                original, index = part.read(moved(common, part.block)), moved(common, block)
                # The caller may have given or set other values, and those stay.
                is_same = is_quantized or original.to(held.dtype) == held[index]
                restored[index] = torch.where(torch.as_tensor(is_same), original, restored[index])
        return restored

    @cached_property
    def _parts(self) -> dict[str, tuple[Part, ...]]:
        reader, first = Reader(self._weights), first_names(self._skeleton)
        if self._adapter is None:
            parts = {name: stored.parts for name, stored in locate(self._skeleton, reader).items()}
        else:
            parts = _adapted_parts(reader, self._adapter)
        return {first[name]: own for name, own in parts.items() if name in first}


def _adapted_parts(reader: Reader, adapter: Any) -> dict[str, tuple[Part, ...]]:
    """Finds the tensors that the adapter makes of each layer's keys. One layer is in memory at a time."""
    layers = by_layer(reader.headers)

    @lru_cache(maxsize=1)
    def adapted(layer: int) -> dict[str, Tensor]:
        return adapt(
            adapter, "from_hf", reader.headers | {key: reader.read(key).clone() for key in layers[layer]}
        )

    def read(layer: int, name: str, index: Index) -> Tensor:
        return adapted(layer)[name][index]

    return {
        name: (Part(everything(tensor.shape), partial(read, layer, name)),)
        for layer in range(len(layers))
        for name, tensor in adapted(layer).items()
        if not tensor.is_meta
    }
