"""Recognises attention and positions in a forward that does not go through Transformers.

Such a forward calls `scaled_dot_product_attention` directly, and takes its positions from the length of its
input: by `arange(T)`, or by slicing a table, as in `cos[:T]`. The trace and the runtime both find these calls
here, so that what cp rewrites is exactly what the trace saw.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from autopar.models.attention import Attention, Pattern
from autopar.models.blocks import PositionRead
from autopar.models.resizing import slices_by_dim

IMPLEMENTATION = "direct"
SDPA = functional.scaled_dot_product_attention


def attention_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Attention] | None:
    """Translate SDPA's arguments for autopar's attention, or return None if that cannot stand in for it."""
    if attn_mask is not None or query.ndim != 4 or query.shape[::2] != key.shape[::2]:
        return None
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return query, key, value, Attention(Pattern(causal=is_causal), scale, dropout_p)


def prefix_read(func: Any, args: Any, kwargs: Any) -> tuple[PositionRead, int] | None:
    """If the call counts from 0 to n, or takes the first n rows of a tensor, describe it and return n."""
    if func is torch.arange:
        named = dict(zip(("end",) if len(args) == 1 and "end" not in kwargs else _RANGE, args, strict=False))
        start, end, step = ((named | kwargs).get(name, default) for name, default in _RANGE.items())
        if all(type(number) in (int, float) for number in (start, end, step)) and (start, step) == (0, 1):
            return PositionRead("arange", (int(end),)), int(end)
    elif func is Tensor.__getitem__:
        slices = slices_by_dim(args[1], args[0].ndim)
        cuts = [(dim, cut) for dim, (_, cut) in slices.items() if cut.stop is not None]
        if len(cuts) == 1:
            dim, cut = cuts[0]
            if cut.start in (None, 0) and cut.step in (None, 1) and type(cut.stop) is int:
                return PositionRead("slice", tuple(args[0].shape), dim), cut.stop
    return None


_RANGE = {"start": 0, "end": None, "step": 1}
