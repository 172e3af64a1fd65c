"""Causal attention that SDPA has no kernel for, on the same kernels and as one op.

Packed documents, windows and chunks are segments for FlashAttention. Queries that follow earlier keys take
two calls of cuDNN where it is the faster, and sinks rescale the result of either. Since it is one op, a
compiler sees no shape that depends on the documents, and selective recomputation keeps one output.

Backward needs no formula of its own for the merging. A kernel rebuilds each probability from the log-sum-exp
that it is given, so with the final one and the final output it gives the final gradients.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from autopar.compat import attention_kernels as kernels
from autopar.models.attention_bounds import Segments, Span, segments_of
from autopar.models.attention_limits import CUDNN_LENGTH_MULTIPLE

_FLASH_WIDTH_MULTIPLE = 8


@torch.library.custom_op("autopar::fused_attention", mutates_args=())
def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor | None,
    sinks: Tensor | None,
    window: int | None,
    chunk: int | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Tensors are [batch, tokens, heads, width]. The second result is the log-sum-exp, with no gradient."""
    if segments := _segments(query, key, value, positions, window, chunk):
        output, log_sum = _flash_forward(query, key, value, segments, window, scale)
    else:
        output, log_sum = _cudnn_forward(query, key, value, scale)
    if sinks is not None:
        total = torch.logaddexp(log_sum, sinks.float()[:, None])
        output, log_sum = output.mul_(_share(log_sum, total)), total
    return _dense(output), _dense(log_sum)


@torch.library.custom_op("autopar::fused_attention_backward", mutates_args=())
def _input_gradients(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sum: Tensor,
    positions: Tensor | None,
    window: int | None,
    chunk: int | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    if segments := _segments(query, key, value, positions, window, chunk):
        found = _flash_backward(gradient, query, key, value, output, log_sum, segments, window, scale)
    else:
        found = _cudnn_backward(gradient, query, key, value, output, log_sum, scale)
    return _dense(found[0]), _dense(found[1]), _dense(found[2])


@fused_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    rows, tokens, heads, _ = query.shape
    log_sum = query.new_empty(rows, heads, tokens, dtype=torch.float32)
    return query.new_empty(rows, tokens, heads, value.shape[3]), log_sum


@_input_gradients.register_fake
def _(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in (query, key, value))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:5])
    ctx.mark_non_differentiable(output[1])
    ctx.settings = inputs[5:]


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value, output, log_sum, positions, sinks = ctx.saved_tensors
    for_sinks = None
    if ctx.needs_input_grad[4]:
        # What a sink takes of the probability shrinks the whole output.
        taken = (sinks.float()[:, None] - log_sum).exp().transpose(1, 2)
        for_sinks = -(taken * (gradient.float() * output).sum(3)).sum((0, 1)).to(sinks.dtype)
    found = _input_gradients(gradient, query, key, value, output, log_sum, positions, *ctx.settings)
    return *found, None, for_sinks, None, None, None


fused_attention.register_autograd(_backward, setup_context=_save)
FUSED_ATTENTION = torch.ops.autopar.fused_attention.default  # As a dispatch mode sees it.


def _segments(
    query: Tensor, key: Tensor, value: Tensor, positions: Tensor | None, window: int | None, chunk: int | None
) -> Segments | None:
    """Returns the segments for FlashAttention, or None if the call is for cuDNN."""
    if positions is None and not (window or chunk) and kernels.chooses_cudnn(query, key, value):
        return None
    return segments_of(Span(len(query), query.shape[1], key.shape[1], window, chunk, query.device), positions)


def _flash_forward(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, window: int | None, scale: float
) -> tuple[Tensor, Tensor]:
    width, (rows, tokens) = _flash_width(key, value), query.shape[:2]
    seen = (_flat(tensor, width, segments.first_keys) for tensor in (key, value))
    output, log_sum = kernels.flash_forward(_flat(query, width), *seen, segments.bounds, window, scale)  # type: ignore[arg-type, call-arg]
    return _by_row(output, rows, tokens, value.shape[3]), log_sum.unflatten(1, (rows, tokens)).transpose(0, 1)


def _flash_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sum: Tensor,
    segments: Segments,
    window: int | None,
    scale: float,
) -> list[Tensor]:
    width, firsts = _flash_width(key, value), segments.first_keys
    for_query, for_key, for_value = kernels.flash_backward(
        _flat(gradient, width),
        _flat(query, width),
        _flat(key, width, firsts),
        _flat(value, width, firsts),
        _flat(output, width),
        log_sum.transpose(0, 1).flatten(1),
        segments.bounds,
        window,
        scale,
    )
    (rows, queries), keys = query.shape[:2], key.shape[1]
    return [
        _by_row(for_query, rows, queries, query.shape[3]),
        _by_row(for_key, rows, keys, key.shape[3], firsts),
        _by_row(for_value, rows, keys, value.shape[3], firsts),
    ]


def _flash_width(key: Tensor, value: Tensor) -> int:
    """The kernel needs keys and values of one width, which zeros give them."""
    width = max(key.shape[3], value.shape[3])
    return width + -width % _FLASH_WIDTH_MULTIPLE


def _flat(tensor: Tensor, width: int, firsts: list[int] | None = None) -> Tensor:
    """Puts the rows one after another, each from its first token on, and widens the heads."""
    if firsts and any(firsts):
        flat = torch.cat([row[first:] for row, first in zip(tensor, firsts, strict=True)])
    else:
        flat = tensor.flatten(0, 1)
    return (functional.pad(flat, (0, width - flat.shape[2])) if width > flat.shape[2] else flat).contiguous()


def _by_row(flat: Tensor, rows: int, tokens: int, width: int, firsts: list[int] | None = None) -> Tensor:
    """Undoes `_flat`, with zeros for the tokens that it left out."""
    flat = flat[..., :width]
    if not (firsts and any(firsts)):
        return flat.unflatten(0, (rows, tokens))
    whole = flat.new_zeros(rows, tokens, *flat.shape[1:])
    for row, part in zip(whole, flat.split([tokens - first for first in firsts]), strict=True):
        row[tokens - len(part) :] = part
    return whole


def _cudnn_forward(query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """cuDNN's causal mask is aligned upper left, so the earlier keys take a call of their own."""
    cut, own = _diagonal(query, key)
    query = _lengthened(query, own.start)
    output, log_sum = kernels.cudnn_forward(
        query, _lengthened(key[:, cut:]), _lengthened(value[:, cut:]), True, scale
    )
    if cut:
        earlier, earlier_log_sum = kernels.cudnn_forward(query, key[:, :cut], value[:, :cut], False, scale)
        total = torch.logaddexp(log_sum, earlier_log_sum)
        merged = (output * _share(log_sum, total)).addcmul_(earlier, _share(earlier_log_sum, total))
        output, log_sum = merged.to(output.dtype), total
    return output[:, own], log_sum[:, :, own]


def _cudnn_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sum: Tensor, scale: float
) -> list[Tensor]:
    cut, own = _diagonal(query, key)
    gradient, query, output = (_lengthened(tensor, own.start) for tensor in (gradient, query, output))
    log_sum = functional.pad(log_sum, (own.start, query.shape[1] - own.stop))

    def over(key: Tensor, value: Tensor, is_causal: bool) -> tuple[Tensor, ...]:
        return kernels.cudnn_backward(gradient, query, key, value, output, log_sum, is_causal, scale)

    for_query, *others = over(_lengthened(key[:, cut:]), _lengthened(value[:, cut:]), True)
    others = [part[:, : own.stop] for part in others]
    if cut:
        from_earlier, *earlier = over(key[:, :cut], value[:, :cut], False)
        for_query = for_query.add_(from_earlier)
        others = [torch.cat(parts, 1) for parts in zip(earlier, others, strict=True)]
    return [for_query[:, own], *others]


def _diagonal(query: Tensor, key: Tensor) -> tuple[int, slice]:
    """Returns the key at which the causal call starts, and where the queries lie in that call.

    Its other queries are zeros, whose outputs are dropped, and its other keys are later than any real query.
    """
    start = key.shape[1] - query.shape[1]
    before = start % CUDNN_LENGTH_MULTIPLE
    return start - before, slice(before, before + query.shape[1])


def _lengthened(tensor: Tensor, before: int = 0) -> Tensor:
    after = -(before + tensor.shape[1]) % CUDNN_LENGTH_MULTIPLE
    return (functional.pad(tensor, (0, 0, 0, 0, before, after)) if before or after else tensor).contiguous()


def _share(log_part: Tensor, log_total: Tensor) -> Tensor:
    """The share of each query's probability that a part has, shaped to scale that part's output."""
    return (log_part - log_total).exp().transpose(1, 2)[..., None]


def _dense(tensor: Tensor) -> Tensor:
    """Gives a result the strides that a compiler was promised, even along a dimension of size 1."""
    return tensor.contiguous().view(-1).view(tensor.shape)
