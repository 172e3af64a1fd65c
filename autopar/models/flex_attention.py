"""FlexAttention, for the soft-capping and the images that no prebuilt kernel of PyTorch's has.

It is a fused kernel only within a compiled layer. Anywhere else it would keep every score.
"""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from autopar.models.attention_bounds import FLEX_BLOCK, Span, blocks_of


def attend_flex(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor | None,
    look_ahead: Tensor | None,
    window: int | None,
    chunk: int | None,
    softcap: float | None,
    scale: float,
) -> Tensor:
    """Causal attention on [batch, heads, tokens, width], for the queries of the last tokens."""
    rows, queries, keys = query.shape[0], query.shape[2], key.shape[2]
    first, last, *blocks = _blocks(positions, look_ahead, rows, queries, keys, window, chunk, query.device)

    def sees(row: Tensor, head: Tensor, own: Tensor, other: Tensor) -> Tensor:
        return (first[row, own] <= other) & (other <= last[row, own])

    def capped(score: Tensor, row: Tensor, head: Tensor, own: Tensor, other: Tensor) -> Tensor:
        return torch.tanh(score / softcap) * softcap  # type: ignore[operator]

    mask = BlockMask((queries, keys), *blocks, BLOCK_SIZE=(FLEX_BLOCK, FLEX_BLOCK), mask_mod=sees)  # type: ignore[misc]
    is_grouped = query.shape[1] != key.shape[1]
    return flex_attention(query, key, value, capped if softcap else None, mask, scale, is_grouped)


@torch.library.custom_op("autopar::attention_blocks", mutates_args=())
def _blocks(
    positions: Tensor | None,
    look_ahead: Tensor | None,
    rows: int,
    queries: int,
    keys: int,
    window: int | None,
    chunk: int | None,
    device: torch.device,
) -> list[Tensor]:
    """An op, so that a compiled layer finds the micro-batch's blocks instead of making them again."""
    made = blocks_of(Span(rows, queries, keys, window, chunk, device), positions, look_ahead)
    # Compiled code may overwrite what an op returns.
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in made]


@_blocks.register_fake
def _(
    positions: Tensor | None,
    look_ahead: Tensor | None,
    rows: int,
    queries: int,
    keys: int,
    window: int | None,
    chunk: int | None,
    device: torch.device,
) -> list[Tensor]:
    down, across = ((count + FLEX_BLOCK - 1) // FLEX_BLOCK for count in (queries, keys))
    shapes: list[tuple[int, ...]] = [(rows, down * FLEX_BLOCK)] * 2
    shapes += [(rows, 1, down), (rows, 1, down, across)] * 2 + [
        (rows, 1, across),
        (rows, 1, across, down),
    ] * 2
    return [torch.empty(shape, dtype=torch.int32, device=device) for shape in shapes]
