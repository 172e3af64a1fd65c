"""A GPU's attention kernels on the CPU, as the arithmetic that their documentation gives.

They are registered with the dispatcher, which checks each call against the op's schema. Like the real ones,
a backward rebuilds the probabilities from the log-sum-exp and the output that it is handed.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from unittest.mock import patch

import torch
from torch.nn.attention import flex_attention

from autopar.compat import attention_kernels
from autopar.models import attention
from tests.helpers import fake_device

CALLS = Counter()


def _scores(query, key, visible, scale):
    """Tensors are [..., heads, tokens, width] from here on."""
    return (query @ _repeated(key, query).mT * scale).masked_fill(~visible, -torch.inf)


def _repeated(shared, query):
    return shared.repeat_interleave(query.shape[-3] // shared.shape[-3], -3)


def _forward(query, key, value, visible, scale):
    scores = _scores(query, key, visible, scale)
    return scores.softmax(-1) @ _repeated(value, query), scores.logsumexp(-1)


def _backward(gradient, query, key, value, output, log_sum, visible, scale):
    weights = (_scores(query, key, visible, scale) - log_sum[..., None]).exp()
    centred = gradient @ _repeated(value, query).mT - (gradient * output).sum(-1, keepdim=True)
    for_scores = weights * centred * scale
    shared = (for_scores.mT @ query, weights.mT @ gradient)
    return for_scores @ _repeated(key, query), *(t.unflatten(-3, (key.shape[-3], -1)).sum(-3) for t in shared)


def _within_segments(query, key, value, bounds, is_causal, window_size_left, window_size_right):
    """Query i of a segment sees its keys from i + keys - queries - left to i + keys - queries + right."""
    of_queries, of_keys, most_queries, most_keys = bounds
    assert query.shape[2] == key.shape[2] == value.shape[2] and query.shape[2] % 8 == 0
    assert of_queries.dtype == of_keys.dtype == torch.int32
    # The kernel leaves the rows of tokens outside every segment as it found them in memory.
    assert of_queries[[0, -1]].tolist() == [0, len(query)] and of_keys[[0, -1]].tolist() == [0, len(key)]
    visible = torch.zeros(len(query), len(key), dtype=torch.bool)
    for (a, b), (c, d) in zip(pairwise(of_queries.tolist()), pairwise(of_keys.tolist()), strict=True):
        assert 0 < b - a <= most_queries and 0 < d - c <= most_keys
        shift = (d - c) - (b - a)
        band = torch.ones(b - a, d - c, dtype=torch.bool).tril(
            shift + (0 if is_causal else window_size_right)
        )
        visible[a:b, c:d] = band if window_size_left < 0 else band.triu(shift - window_size_left)
    return visible


def _flash(query, key, value, *arguments, scale, **window):
    CALLS["flash"] += 1
    *bounds, dropout, is_causal, _ = arguments
    assert not dropout
    visible = _within_segments(query, key, value, bounds, is_causal, **window)
    output, log_sum = _forward(*(tensor.transpose(0, 1) for tensor in (query, key, value)), visible, scale)
    return output.transpose(0, 1).contiguous(), log_sum, *(torch.empty(0) for _ in range(3))


def _flash_backward(gradient, query, key, value, output, log_sum, *arguments, scale, **window):
    assert log_sum.is_contiguous()
    visible = _within_segments(query, key, value, arguments[:4], arguments[5], **window)
    tensors = (tensor.transpose(0, 1) for tensor in (gradient, query, key, value, output))
    return tuple(tensor.transpose(0, 1) for tensor in _backward(*tensors, log_sum, visible, scale))


def _upper_left(query, key, is_causal):
    assert query.shape[2] % 128 == 0 and key.shape[2] % 128 == 0, "cuDNN would plan for another length"
    visible = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool)
    return visible.tril() if is_causal else visible


def _cudnn(query, key, value, bias, wants_log_sum, dropout=0.0, is_causal=False, *, scale):
    CALLS["cudnn"] += 1
    assert bias is None and wants_log_sum and not dropout
    output, log_sum = _forward(query, key, value, _upper_left(query, key, is_causal), scale)
    unused = [torch.empty(0) for _ in range(5)]
    return output, log_sum[..., None], *unused[:2], query.shape[2], key.shape[2], *unused[2:]


def _cudnn_backward(gradient, query, key, value, output, log_sum, *arguments, scale):
    assert all(tensor.transpose(1, 2).is_contiguous() for tensor in (gradient, query, output))
    assert log_sum.is_contiguous() and log_sum.shape == (*query.shape[:3], 1)
    visible = _upper_left(query, key, is_causal=arguments[-1])
    return _backward(gradient, query, key, value, output, log_sum[..., 0], visible, scale)


def _answering(answer):
    return lambda *asked: answer


def capabilities(cudnn):
    """What makes autopar take any device for a GPU, as arguments of `patch.object`."""
    answers = {"has_flash": True, "has_flex": True, "has_recent_cudnn": True}
    answers |= {"is_fastest_with_cudnn": cudnn, "chooses_cudnn": cudnn}
    return [(attention_kernels, name, _answering(answer)) for name, answer in answers.items()]


@contextmanager
def on_the_cpu(cudnn=False):
    """Gives the CPU these kernels, for fp32. Yields the count of each one's forward calls."""
    CALLS.clear()
    with ExitStack() as stack:
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        library.impl("_flash_attention_forward", _flash, "CPU")
        library.impl("_flash_attention_backward", _flash_backward, "CPU")
        library.impl("_scaled_dot_product_cudnn_attention", _cudnn, "CPU")
        library.impl("_scaled_dot_product_cudnn_attention_backward", _cudnn_backward, "CPU")
        for stand_in in capabilities(cudnn):
            stack.enter_context(patch.object(*stand_in))
        stack.enter_context(patch.object(attention, "_KERNEL_DTYPES", (torch.float32,)))
        # FlexAttention's reference form has a backward on the CPU. Only its generated kernel lacks one.
        stack.enter_context(patch.object(flex_attention, "_validate_device", _answering(None)))
        yield CALLS


def with_kernels(function, *arguments):
    """Runs a rank's work on these kernels, which it must use."""
    with on_the_cpu(cudnn=True) as calls:
        result = function(*arguments)
    assert calls["flash"] and calls["cudnn"]
    return result


def fake_step_with_kernels(**case):
    with patch.object(attention_kernels, "has_flash", _answering(True)):
        return fake_device.train_step(**case)
