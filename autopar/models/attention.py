"""The attention that autopar registers with Transformers. It never builds a sequence x sequence mask."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from autopar.compat import attention_kernels as kernels
from autopar.compat.attention import attend_lower_right, device_kernel
from autopar.errors import AutoparWarning
from autopar.models.attention_bounds import FLEX_BLOCK
from autopar.models.attention_limits import CUDNN_LENGTH_MULTIPLE, FLEX_WIDTHS, QUERY_BLOCK, fits_flash
from autopar.models.flex_attention import attend_flex
from autopar.models.fused_attention import fused_attention

IMPLEMENTATION = "autopar"
_KERNEL_DTYPES = (torch.bfloat16, torch.float16)
# Given a mask, cuDNN's backward returns NaN at some lengths once a query's scores are all far below zero.
_BACKENDS_FOR_MASKS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_HARMLESS_TENSOR_KEYWORDS = {"position_ids", "cache_position"}


class UnsupportedAttentionError(Exception):
    """The family's attention has a mask or an input that only its own code handles."""


@dataclass(frozen=True)
class Pattern:
    causal: bool = True
    window: int | None = None
    chunk: int | None = None


@dataclass(frozen=True)
class Attention:
    """The arguments of one attention call, other than its queries, keys and values."""

    pattern: Pattern
    scale: float
    dropout: float = 0.0
    softcap: float | None = None
    sinks: Tensor | None = None  # a logit for each head that takes probability and gives no value
    # [batch, keys], restarting at 0 with each packed document. Bounds are cached by this tensor's memory,
    # so it must not be one that compiled code has made, which reuses its buffers.
    positions: Tensor | None = None
    keeps_scores: bool = False  # attn_implementation: eager
    look_ahead: Tensor | None = None  # [batch, keys]: how many later tokens each sees, as within an image
    most_ahead: int = 0  # the largest of those


Attend = Callable[[Tensor, Tensor, Tensor, Attention], Tensor]


def describe_mask(
    *, local_size: int | None = None, use_vmap: bool = False, config: Any, **kwargs: Any
) -> Pattern:
    is_causal = "allow_is_bidirectional_skip" not in kwargs
    if use_vmap or (local_size and not is_causal):
        raise UnsupportedAttentionError("its mask has a rule of its own")
    if local_size is not None and local_size == getattr(config, "attention_chunk_size", None):
        return Pattern(chunk=local_size)
    return Pattern(causal=is_causal, window=local_size)


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    pattern = attention_mask
    if pattern is None and not kwargs.get("sliding_window"):
        is_causal = kwargs.get("is_causal")
        pattern = Pattern(causal=getattr(module, "is_causal", True) if is_causal is None else is_causal)
    extra = {name for name, item in kwargs.items() if isinstance(item, Tensor)} - _HARMLESS_TENSOR_KEYWORDS
    if extra or not isinstance(pattern, Pattern):
        raise UnsupportedAttentionError(f"it passes its own {', '.join(sorted(extra)) or 'mask'}")
    call = Attention(
        pattern, query.shape[-1] ** -0.5 if scaling is None else scaling, dropout, softcap, s_aux
    )
    output = getattr(module, "_autopar_attend", attend)(query, key, value, call)
    return output.transpose(1, 2).contiguous(), None


def attend_through(module: nn.Module, function: Attend) -> None:
    """Send this module's attention through `function`, which may exchange tensors between ranks."""
    module.__dict__["_autopar_attend"] = function


def attend(query: Tensor, key: Tensor, value: Tensor, call: Attention) -> Tensor:
    """Compute attention on tensors of shape [batch, heads, tokens, width].

    If there are fewer queries than keys, the queries are those of the sequence's last tokens.
    """
    queries, keys = query.shape[2], key.shape[2]
    start = keys - queries
    if call.keeps_scores:
        return _attend_unfused(query, key, value, call, _visible(call, start, keys, (0, keys), query.device))
    if kernels.is_fastest_with_cudnn(query.device) and not kernels.has_recent_cudnn():
        _note("attention runs without cuDNN, and so slower than priced; install cuDNN 9.15.1 or later")
    has_sdpa_kernel, is_late = _has_fused_kernel(query, key, value, call), call.pattern.causal and start > 0
    window, chunk = (_if_shorter(reach, keys) for reach in (call.pattern.window, call.pattern.chunk))
    if _suits_flash(query, key, value, call) and (not has_sdpa_kernel or is_late or _is_odd_for_cudnn(query)):
        tensors = (tensor.transpose(1, 2) for tensor in (query, key, value))
        output, _ = fused_attention(*tensors, call.positions, call.sinks, window, chunk, call.scale)
        return output.transpose(1, 2)
    if has_sdpa_kernel:
        if not is_late:
            return functional.scaled_dot_product_attention(
                query,
                key,
                value,
                dropout_p=call.dropout,
                is_causal=call.pattern.causal,
                scale=call.scale,
                enable_gqa=key.shape[1] != query.shape[1],
            )
        if kernel := device_kernel(query, key, value, call.dropout):
            return attend_lower_right(kernel, query, key, value, call.dropout, call.scale)
    if _suits_flex(query, key, value, call):
        ahead = call.look_ahead if call.most_ahead else None
        return attend_flex(query, key, value, call.positions, ahead, window, chunk, call.softcap, call.scale)
    if query.device.type not in ("cpu", "meta"):
        _note(
            "some attention has no fused kernel here, and runs by blocks of queries, which is slower. "
            "Kernels need an NVIDIA GPU from Ampere on, 16-bit floats, no attention dropout and heads of at "
            "most 256; soft-capping and images also need training.compile, and an A100 or better"
        )
    # Each block is recomputed in backward, so only the queries, keys and values are kept.
    blocks = [
        checkpoint(_attend_block, block, key, value, call, start + index * QUERY_BLOCK, use_reentrant=False)
        for index, block in enumerate(query.split(QUERY_BLOCK, dim=2))
    ]
    return torch.cat([block.transpose(1, 2) for block in blocks], dim=1).transpose(1, 2)


@torch.compiler.assume_constant_result  # It then runs as a layer is compiled, and does not split the graph.
def _note(text: str) -> bool:
    _warn_once(text)
    return True


@cache
def _warn_once(text: str) -> None:
    warnings.warn(text, AutoparWarning, stacklevel=1)


def _if_shorter(reach: int | None, keys: int) -> int | None:
    return reach if reach and reach < keys else None


def _suits_kernels(query: Tensor, key: Tensor, value: Tensor, call: Attention) -> bool:
    is_narrow = query.dtype in _KERNEL_DTYPES and query.dtype == key.dtype == value.dtype
    return is_narrow and call.pattern.causal and not call.dropout


def _suits_flash(query: Tensor, key: Tensor, value: Tensor, call: Attention) -> bool:
    return (
        kernels.has_flash(query.device)
        and _suits_kernels(query, key, value, call)
        and not (call.softcap or call.most_ahead)
        and fits_flash(key.shape[3], value.shape[3])
    )


def _is_odd_for_cudnn(query: Tensor) -> bool:
    return kernels.is_fastest_with_cudnn(query.device) and query.shape[2] % CUDNN_LENGTH_MULTIPLE != 0


def _suits_flex(query: Tensor, key: Tensor, value: Tensor, call: Attention) -> bool:
    return (
        torch.compiler.is_compiling()
        and kernels.has_flex(query.device)
        and _suits_kernels(query, key, value, call)
        and call.sinks is None
        and key.shape[3] == value.shape[3]
        and key.shape[3] in FLEX_WIDTHS
        and query.shape[2] >= FLEX_BLOCK  # Fewer queries would go to its kernel for decoding.
    )


def _has_fused_kernel(query: Tensor, key: Tensor, value: Tensor, call: Attention) -> bool:
    """Say whether SDPA has a fused kernel for this call.

    Without one it would save every score for backward.
    """
    reach = call.pattern.window or call.pattern.chunk or key.shape[2]
    if reach < key.shape[2] or call.softcap or call.sinks is not None or call.positions is not None:
        return False
    if call.most_ahead:
        return False
    same_width, same_heads = query.shape[-1] == value.shape[-1], query.shape[1] == key.shape[1]
    if query.device.type not in ("cpu", "meta"):
        # Asking `device_kernel` here would split the graph of every compiled layer.
        return same_heads or (same_width and query.dtype != torch.float32 and query.shape[-1] <= 256)
    return same_width and not call.dropout and (query.shape[2] == key.shape[2] or not call.pattern.causal)


def _attend_block(query: Tensor, key: Tensor, value: Tensor, call: Attention, start: int) -> Tensor:
    stop = start + query.shape[2]
    reach = call.pattern.window or call.pattern.chunk
    first, last = max(0, start - reach + 1) if reach else 0, min(stop + call.most_ahead, key.shape[2])
    if call.pattern.causal:
        key, value = key[:, :, first:last], value[:, :, first:last]
    visible = _visible(call, start, stop, (first, last), query.device)
    if call.softcap or call.sinks is not None:
        return _attend_unfused(query, key, value, call, visible)
    key, value = _repeat_heads(key, query), _repeat_heads(value, query)
    may_choose_cudnn = visible is not None and kernels.has_flash(query.device)
    with sdpa_kernel(_BACKENDS_FOR_MASKS) if may_choose_cudnn else nullcontext():
        return functional.scaled_dot_product_attention(
            query, key, value, visible, call.dropout, scale=call.scale
        )


def _visible(
    call: Attention, start: int, stop: int, keys: tuple[int, int], device: torch.device
) -> Tensor | None:
    """Return the mask of queries start..stop over a range of `keys`, or None if all are visible."""
    if not call.pattern.causal:
        return None
    index = torch.arange(start, stop, device=device)[None, :]
    look_back = index if call.positions is None else call.positions[:, start:stop]
    if call.pattern.chunk:
        look_back = look_back % call.pattern.chunk
    if call.pattern.window:
        look_back = look_back.clamp(max=call.pattern.window - 1)
    distance = index[:, None, :, None] - torch.arange(*keys, device=device)
    look_ahead = 0 if call.look_ahead is None else call.look_ahead[:, None, start:stop, None]
    return (distance >= -look_ahead) & (distance <= look_back[:, None, :, None])


def _attend_unfused(
    query: Tensor, key: Tensor, value: Tensor, call: Attention, visible: Tensor | None
) -> Tensor:
    scores = query @ _repeat_heads(key, query).transpose(2, 3) * call.scale
    if call.softcap:
        scores = torch.tanh(scores / call.softcap) * call.softcap
    if visible is not None:
        scores = scores.masked_fill(~visible, float("-inf"))
    if call.sinks is not None:
        scores = torch.cat([scores, call.sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    weights = scores.softmax(-1, dtype=torch.float32)[..., : key.shape[2]].to(value.dtype)
    return functional.dropout(weights, call.dropout) @ _repeat_heads(value, query)


def _repeat_heads(shared: Tensor, query: Tensor) -> Tensor:
    repeats = query.shape[1] // shared.shape[1]
    return shared if repeats == 1 else shared.repeat_interleave(repeats, dim=1)
