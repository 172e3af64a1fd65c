"""QLoRA's 4-bit NormalFloat format (Dettmers et al., arXiv:2305.14314), with torchao's levels and rounding.

A matrix is packed into one plain tensor of bytes, in which each block of a row is followed by its scale. So
whole blocks can be cut out along either dim, and no plan changes a value. torchao's own NF4Tensor cannot be
cut so, because it quantizes the scales a second time, across rows and around the whole matrix's mean.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from autopar.compat.pytorch import without_modes
from autopar.errors import InputError
from autopar.models.nf4 import NF4_BLOCK, NF4_BLOCK_BYTES
from autopar.weights.shards import EncodedShard, Index

_CODE_BYTES = NF4_BLOCK // 2
_CHUNK_ELEMENTS = 1 << 24  # This many are converted at a time, which bounds the temporary tensors.


@cache
def _torchao() -> tuple[Any, list[float]]:
    """Returns torchao's function that rounds and packs blocks, and the format's 16 levels."""
    try:
        from torchao.quantization import to_nf4
    except ImportError:
        raise InputError(
            "training.dtypes.frozen_weights nf4 needs torchao; run: pip install torchao"
        ) from None
    with without_modes():  # A dry run's fake values would stay in the cache, and spoil a later real run.
        sample = to_nf4(torch.ones(NF4_BLOCK, device="cpu"), NF4_BLOCK, 1)
        return type(sample).convert_to_norm_float_weight, sample.nf4.tolist()


def level_pairs(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns the two levels that each of the 256 bytes stands for."""
    levels = torch.tensor(_torchao()[1], dtype=dtype, device=device)
    return torch.cartesian_prod(levels, levels)


def packed_width(width: int) -> int:
    return width // NF4_BLOCK * NF4_BLOCK_BYTES


def quantize(matrix: Tensor) -> Tensor:
    pack, levels = _torchao()
    blocks = matrix.float().reshape(-1, NF4_BLOCK)
    codes = pack(blocks, len(blocks), NF4_BLOCK, blocks.new_tensor(levels))
    scales = blocks.abs().amax(1, keepdim=True).bfloat16()
    return torch.cat([codes.view(-1, _CODE_BYTES), scales.view(torch.uint8)], 1).view(len(matrix), -1)


def dequantize(packed: Tensor, pairs: Tensor) -> Tensor:
    """Returns the matrix in the dtype of `pairs`, which `level_pairs` gives."""
    blocks = packed.reshape(-1, NF4_BLOCK_BYTES)
    values = pairs.new_empty(len(blocks), NF4_BLOCK)
    step = _CHUNK_ELEMENTS // NF4_BLOCK
    for start in range(0, len(blocks), step):
        part = blocks[start : start + step]
        scales = part[:, _CODE_BYTES:].clone().view(torch.bfloat16).to(pairs.dtype)
        levels = functional.embedding(part[:, :_CODE_BYTES].int(), pairs).flatten(1)
        values[start : start + step] = levels.mul_(scales)
    return values.view(len(packed), packed.shape[1] // NF4_BLOCK_BYTES * NF4_BLOCK)


def rounded(matrix: Tensor) -> Tensor:
    """Returns the values that the matrix has in nf4."""
    return dequantize(quantize(matrix), level_pairs(matrix.dtype, matrix.device))


@dataclass(frozen=True, eq=False)
class Nf4Shard(EncodedShard):
    """A rank's part of a matrix whose `tensor` is packed."""

    device: torch.device | None = None  # Where values are quantized, as the shard may be offloaded.

    def read(self, index: Index) -> Tensor:
        rows = self.local[index[0]]
        return dequantize(rows, level_pairs(torch.float32, rows.device))[:, index[1]]

    def write(self, index: Index, values: Tensor) -> None:
        rows, columns = index
        if columns.start % NF4_BLOCK or columns.stop % NF4_BLOCK:
            raise InputError(
                f"{self.name} comes in parts that cut nf4's blocks of {NF4_BLOCK} elements; "
                "set training.dtypes.frozen_weights to auto"
            )
        target = self.local[rows, packed_width(columns.start) : packed_width(columns.stop)]
        step = max(_CHUNK_ELEMENTS // values.shape[1], 1)
        for source, part in zip(values.split(step), target.split(step), strict=True):
            part.copy_(quantize(source.to(self.device)))
