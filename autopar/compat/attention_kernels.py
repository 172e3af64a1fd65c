"""Which attention kernels a GPU has, and the forward and backward of FlashAttention and of cuDNN.

PyTorch's public functions neither give the log-sum-exp of the scores a gradient nor take it in backward, and
`varlen_attn` has no grouped heads in torch 2.11. So these call the ops behind them.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

_aten = torch.ops.aten
# Earlier versions read out of bounds at lengths that 128 does not divide, so SDPA does not prefer them.
_LEAST_CUDNN_VERSION = 91501


class Bounds(NamedTuple):
    """Where each segment starts among the queries and among the keys, and then where the last one ends."""

    queries: Tensor
    keys: Tensor
    most_queries: int
    most_keys: int


@cache
def _capability(device: torch.device) -> tuple[int, int]:
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return torch.cuda.get_device_capability(device) if is_nvidia else (0, 0)


# A compiled layer takes these answers as constants, so asking does not split its graph.
@torch.compiler.assume_constant_result
def has_flash(device: torch.device) -> bool:
    return _capability(device) >= (8, 0) and torch.backends.cuda.is_flash_attention_available()


@torch.compiler.assume_constant_result
def has_flex(device: torch.device) -> bool:
    """Whether the GPU is of the A100's class or later. Others lack the shared memory for wide heads."""
    return _capability(device) == (8, 0) or _capability(device)[0] in (9, 10)


@torch.compiler.assume_constant_result
def is_fastest_with_cudnn(device: torch.device) -> bool:
    """Whether the GPU is a Hopper or a data-centre Blackwell, where SDPA tries a recent cuDNN first."""
    return _capability(device) in ((9, 0), (10, 0), (10, 3))


@torch.compiler.assume_constant_result
def has_recent_cudnn() -> bool:
    return (torch.backends.cudnn.version() or 0) >= _LEAST_CUDNN_VERSION


def chooses_cudnn(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether SDPA would give cuDNN these tensors of shape [batch, tokens, heads, width]."""
    grouped = query.shape[2] != key.shape[2]
    query, key, value = _swapped(query, key, value)
    choice = torch._fused_sdp_choice(query, key, value, enable_gqa=grouped)
    return choice == SDPBackend.CUDNN_ATTENTION.value


def version_of(tensor: Tensor) -> int:
    """Returns a number that changes with each write to the tensor."""
    return 0 if tensor.is_inference() else tensor._version


def flash_forward(
    query: Tensor, key: Tensor, value: Tensor, bounds: Bounds, window: int | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Causal attention within segments, in each of which the last query sees the last key.

    Tensors are [tokens, heads, width], and the log-sum-exp is [heads, tokens].
    """
    return _aten._flash_attention_forward(
        query, key, value, *bounds, 0.0, window is None, False, scale=scale, **_window(window)
    )[:2]


def flash_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sum: Tensor,
    bounds: Bounds,
    window: int | None,
    scale: float,
) -> tuple[Tensor, ...]:
    no_dropout = torch.zeros(2, dtype=torch.uint64, device=query.device), query.new_empty(0)
    tensors = (tensor.contiguous() for tensor in (gradient, query, key, value, output, log_sum))
    return _aten._flash_attention_backward(
        *tensors, *bounds, 0.0, window is None, *no_dropout, scale=scale, **_window(window)
    )


def _window(window: int | None) -> dict[str, int]:
    """The kernel counts the keys before a query's own, and takes -1 for all of them."""
    return {"window_size_left": -1 if window is None else window - 1, "window_size_right": 0}


def cudnn_forward(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """Tensors are [batch, tokens, heads, width], and the log-sum-exp is [batch, heads, tokens]."""
    output, log_sum = _aten._scaled_dot_product_cudnn_attention(
        *_swapped(query.contiguous(), key, value), None, True, 0.0, is_causal, scale=scale
    )[:2]
    return output.transpose(1, 2), log_sum.squeeze(3)


def cudnn_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sum: Tensor,
    is_causal: bool,
    scale: float,
) -> tuple[Tensor, ...]:
    # PyTorch finds a cached cuDNN plan by the layout of the inputs alone, so the others must follow from it.
    tensors = _swapped(gradient.contiguous(), query.contiguous(), key, value, output.contiguous())
    seed = torch.zeros((), dtype=torch.long, device=query.device)
    unused = seed, seed, None, None, None  # Dropout's seed and offset, a bias, and bounds.
    sizes = query.shape[1], key.shape[1]
    gradients = _aten._scaled_dot_product_cudnn_attention_backward(
        *tensors, log_sum.contiguous().unsqueeze(3), *unused, *sizes, 0.0, is_causal, scale=scale
    )
    return _swapped(*gradients)


def _swapped(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.transpose(1, 2) for tensor in tensors)
