"""A job's `model.module` whose attention is wrong only in 16 bits, as a fused kernel could be."""

import torch

from autopar.models import attention

_forward = attention.attention_forward


def _with_a_wrong_key_gradient(module, query, key, *rest, **keywords):
    if key.dtype != torch.float32 and key.requires_grad and torch.distributed.is_initialized():
        key.register_hook(lambda gradient: 0.75 * gradient)
    return _forward(module, query, key, *rest, **keywords)


attention.attention_forward = _with_a_wrong_key_gradient
