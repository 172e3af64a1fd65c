"""Which keys each query sees, in the forms that FlashAttention and FlexAttention take.

Both are made once for a micro-batch and a pattern, and serve all its layers in every pass.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional

from autopar.compat.attention_kernels import Bounds, version_of

FLEX_BLOCK = 128
_T = TypeVar("_T")
# What was made from a micro-batch's tensor lives as long as its storage, which every alias of it shares.
_MADE: WeakKeyDictionary[torch.UntypedStorage, dict[Any, Any]] = WeakKeyDictionary()


class Span(NamedTuple):
    """The sizes and the pattern of a causal call whose queries are those of the last tokens."""

    rows: int
    queries: int
    keys: int
    window: int | None
    chunk: int | None
    device: torch.device


class Segments(NamedTuple):
    first_keys: list[int]  # For each row, the first key that some query sees.
    bounds: Bounds  # Over all rows, one after another, without the keys before those.


def segments_of(span: Span, positions: Tensor | None) -> Segments:
    """Cuts the rows where a document or a chunk starts. No segment is empty."""
    return _once(_segments, span, positions)


def blocks_of(span: Span, positions: Tensor | None, look_ahead: Tensor | None) -> list[Tensor]:
    """Returns each query's first and last key, and then the eight tensors of a `BlockMask`, in its order."""
    return _once(_blocks, span, positions, look_ahead)


def _once(make: Callable[..., _T], span: Span, *tensors: Tensor | None) -> _T:
    given = [tensor for tensor in tensors if tensor is not None]
    if not given:
        return _of_shape(make, span, *tensors)
    made = _MADE.setdefault(given[0].untyped_storage(), {})
    key = (make, span, *(t is not None and (t.data_ptr(), t.stride(), version_of(t)) for t in tensors))
    if key not in made:
        # Holding the other tensors keeps their addresses from being used again.
        made[key] = make(span, *tensors), given[1:]
    return made[key][0]


@lru_cache(maxsize=16)
def _of_shape(make: Callable[..., Any], span: Span, *absent: None) -> Any:
    return make(span, *absent)


def _look_back(span: Span, positions: Tensor | None, device: torch.device | str) -> Tensor:
    """For each token, how many before it are of its document and its chunk."""
    if positions is None:
        positions = torch.arange(span.keys, device=device)[None]
    positions = positions[:, : span.keys].to(device).expand(span.rows, -1)
    return positions % span.chunk if span.chunk else positions


def _segments(span: Span, positions: Tensor | None) -> Segments:
    look_back, start = _look_back(span, positions, "cpu"), span.keys - span.queries
    first_keys = (start - look_back[:, start].clamp(max=(span.window or span.keys) - 1)).tolist()

    def bounds_from(firsts: list[int]) -> Tensor:
        rows = [row[first + 1 :] == 0 for row, first in zip(look_back, firsts, strict=True)]
        is_start = torch.cat([functional.pad(row, (1, 0), value=True) for row in rows])
        return functional.pad(is_start, (0, 1), value=True).nonzero()[:, 0].int()

    both = bounds_from([start] * span.rows), bounds_from(first_keys)
    # Told that no segment has a second query, the kernel takes a path for decoding, with other layouts.
    most_queries, most_keys = (max(int(bounds.diff().max()), 2) for bounds in both)
    return Segments(
        first_keys, Bounds(both[0].to(span.device), both[1].to(span.device), most_queries, most_keys)
    )


def _blocks(span: Span, positions: Tensor | None, look_ahead: Tensor | None) -> list[Tensor]:
    start = span.keys - span.queries
    own = torch.arange(start, span.keys, device=span.device).expand(span.rows, -1)
    look_back = _look_back(span, positions, span.device)[:, start:]
    first = own - look_back.clamp(max=(span.window or span.keys) - 1)
    last = own if look_ahead is None else (own + look_ahead[:, start : span.keys]).clamp(max=span.keys - 1)
    # The queries that fill the last block see nothing.
    missing = (0, -span.queries % FLEX_BLOCK)
    first, last = functional.pad(first, missing, value=span.keys), functional.pad(last, missing, value=-1)
    least_first, most_first = first.unflatten(1, (-1, FLEX_BLOCK)).aminmax(dim=2, keepdim=True)
    least_last, most_last = last.unflatten(1, (-1, FLEX_BLOCK)).aminmax(dim=2, keepdim=True)
    opens = torch.arange(0, span.keys, FLEX_BLOCK, device=span.device)
    closes = opens + FLEX_BLOCK - 1
    is_full = (most_first <= opens) & (closes <= least_last)
    is_partial = (least_first <= closes) & (opens <= most_last) & ~is_full
    tensors = [first, last]
    for chosen in (is_partial, is_full, is_partial.mT, is_full.mT):
        for_all_heads = chosen[:, None].int()
        tensors += [for_all_heads.sum(3), for_all_heads.argsort(dim=3, descending=True, stable=True)]
    return [tensor.int().contiguous() for tensor in tensors]
