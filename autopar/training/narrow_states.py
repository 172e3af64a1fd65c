"""AdamW where the moments are stored in bf16 or int8, or the weights in bf16.

The update runs in fp32, a chunk at a time. torchao's optimizers do the same, but they must be compiled for
each shape, and their states can be neither resharded nor read in parts.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from math import prod
from zlib import crc32

import torch
from torch import Tensor
from torch.nn import functional

from autopar.compat.pytorch import without_modes
from autopar.errors import InputError
from autopar.plan.residency import INT8_BLOCK
from autopar.weights.shards import EncodedShard, Index, Shard

_CHUNK_ELEMENTS = 1 << 22


@cache
def _dynamic_map(is_signed: bool) -> list[float]:
    """Returns the 256 levels of Dettmers et al., arXiv:2110.02861, in rising order."""
    try:
        from torchao.optim.quant_utils import create_dynamic_map
    except ImportError:
        raise InputError(
            "training.dtypes.optimizer_states int8 needs torchao; run: pip install torchao"
        ) from None
    with without_modes():  # A dry run's fake values would stay in the cache, and spoil a later real run.
        return create_dynamic_map(signed=is_signed)


@dataclass(frozen=True, eq=False, kw_only=True)
class Int8Shard(EncodedShard):
    """A moment whose `tensor` has a code for each element, in blocks that run through the flattened shard."""

    scales: Tensor
    levels: Tensor
    is_signed: bool

    @classmethod
    def zeros(cls, shard: Shard, is_signed: bool) -> "Int8Shard":
        count, device = -(-shard.local.numel() // INT8_BLOCK), shard.local.device
        codes = torch.zeros(count, INT8_BLOCK, dtype=torch.uint8, device=device)
        return cls(
            shard.name,
            shard.shape,
            codes,
            shard.spans,
            shard.is_primary,
            scales=torch.zeros(count, 1, device=device),
            levels=torch.tensor(_dynamic_map(is_signed), device=device),
            is_signed=is_signed,
        )

    def load(self, start: int, stop: int) -> Tensor:
        """Returns these elements of the flattened shard."""
        blocks = slice(start // INT8_BLOCK, -(-stop // INT8_BLOCK))
        values = self.levels[self.tensor[blocks].int()].mul_(self.scales[blocks])
        return values.view(-1)[start % INT8_BLOCK :][: stop - start]

    def store(self, start: int, values: Tensor) -> None:
        """Rounds to the nearest level. `values` are whole blocks, unless they end the shard."""
        values = functional.pad(values, (0, -len(values) % INT8_BLOCK)).view(-1, INT8_BLOCK)
        # The levels have 1 but not -1. With a signed scale, storing what was loaded changes nothing.
        scales = values.gather(1, values.abs().argmax(1, keepdim=True))
        middles = (self.levels[1:] + self.levels[:-1]) / 2
        codes = torch.bucketize(values / scales.masked_fill(scales == 0, 1), middles, out_int32=True)
        if not self.is_signed:  # Adam divides by this moment, so a small one must not become zero.
            codes = codes.maximum(values > 0)
        blocks = slice(start // INT8_BLOCK, start // INT8_BLOCK + len(values))
        self.tensor[blocks], self.scales[blocks] = codes, scales

    def read(self, index: Index) -> Tensor:
        rest = self.local_shape[1:]
        rows = index[0] if index else slice(0, 1)
        values = self.load(rows.start * prod(rest), rows.stop * prod(rest))
        return values.view(-1, *rest)[:, *index[1:]] if index else values.view(())

    def write(self, index: Index, values: Tensor) -> None:
        assert values.shape == self.local_shape, "blocks span rows, so only a whole shard can be written"
        for start in range(0, values.numel(), _CHUNK_ELEMENTS):
            self.store(start, values.view(-1)[start : start + _CHUNK_ELEMENTS].to(self.tensor.device))


def zero_state(shard: Shard, name: str, number_format: str) -> Shard:
    """Returns a parameter's state of this name, laid out as the parameter is."""
    named = replace(shard, name=f"{shard.name}.{name}")
    if number_format == "int8":
        return Int8Shard.zeros(named, is_signed=name != "exp_avg_sq")
    dtype = torch.bfloat16 if number_format == "bf16" else torch.float32
    zeros = torch.zeros_like(shard.local, dtype=dtype, memory_format=torch.contiguous_format)
    return replace(named, tensor=zeros)


def update_in_chunks(
    shard: Shard, gradient: Tensor, moments: list[Shard], update: Callable[..., None], label: str
) -> None:
    """Calls `update` on fp32 chunks of the weights, the gradient and each moment, and stores the results.

    `label` seeds the rounding. Ranks that hold the same elements round alike, so their copies stay equal.
    """
    generator = torch.Generator(shard.local.device)
    generator.manual_seed(crc32(f"{label} {shard.name} {shard.spans}".encode()))
    weights, gradient = shard.local.contiguous(), gradient.reshape(-1)
    stores = [
        weights.view(-1),
        *(moment if isinstance(moment, Int8Shard) else moment.local.view(-1) for moment in moments),
    ]
    for start in range(0, len(gradient), _CHUNK_ELEMENTS):
        stop = min(start + _CHUNK_ELEMENTS, len(gradient))
        chunks = [
            store.load(start, stop) if isinstance(store, Int8Shard) else store[start:stop].float()
            for store in stores
        ]
        update(chunks[0], gradient[start:stop].float(), *chunks[1:])
        for store, chunk in zip(stores, chunks, strict=True):
            if isinstance(store, Int8Shard):
                store.store(start, chunk)
            elif store.dtype == torch.bfloat16:  # One in fp32 was updated in place.
                store[start:stop] = _rounded_at_random(chunk, generator)
    if not shard.local.is_contiguous():
        shard.local.copy_(weights)


def _rounded_at_random(values: Tensor, generator: torch.Generator) -> Tensor:
    """Rounds fp32 values to those of bf16 in place, without bias.

    Rounding to the nearest would lose every change below 0.2%, such as a moment's decay by 0.999.
    """
    noise = torch.randint(1 << 16, values.shape, generator=generator, dtype=torch.int32, device=values.device)
    values.view(torch.int32).add_(noise).bitwise_and_(-(1 << 16))
    return values
