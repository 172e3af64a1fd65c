"""Context parallelism: attention over a sequence whose tokens are spread over the cp ranks."""

from dataclasses import replace
from functools import partial
from math import lcm

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from autopar.models import attention, direct
from autopar.models.attention import Attention
from autopar.parallel.collectives import Axis
from autopar.parallel.direct import run_redirected
from autopar.parallel.state import RuntimeState, wrap_forward
from autopar.parallel.tensor.dtensors import own_heads

_HEADS, _TOKENS = 1, 2


def route_attention(layer: nn.Module, kind: str, runtime: RuntimeState, keeps_scores: bool) -> None:
    """Sends the layer's core attention through this module, which also keeps packed documents apart."""
    attend = partial(_attend, runtime, keeps_scores)
    for module in layer.modules():
        attention.attend_through(module, attend)
    if runtime.blueprint.attention == direct.IMPLEMENTATION:
        wrap_forward(layer, partial(run_redirected, runtime, kind, attend))


def _attend(
    runtime: RuntimeState, keeps_scores: bool, query: Tensor, key: Tensor, value: Tensor, call: Attention
) -> Tensor:
    if isinstance(query, DTensor):
        own = (own_heads(tensor, _HEADS) for tensor in (query, key, value))
        output = _attend(runtime, keeps_scores, *own, call=replace(call, sinks=own_heads(call.sinks, 0)))  # type: ignore[misc]
        return DTensor.from_local(output, query.device_mesh, [Shard(_HEADS)], run_check=False)
    call = replace(call, positions=runtime.batch.packed_positions, keeps_scores=keeps_scores)
    if images := runtime.batch.images:
        call = replace(call, look_ahead=images.look_ahead, most_ahead=images.most_ahead)
    cp = runtime.mesh.cp
    if cp.size == 1:
        return attention.attend(query, key, value, call)
    method = _ulysses if runtime.blueprint.plan.cp_method == "ulysses" else _gather_kv
    return method(cp, query, key, value, call)


def _ulysses(cp: Axis, query: Tensor, key: Tensor, value: Tensor, call: Attention) -> Tensor:
    """Runs DeepSpeed-Ulysses: an all-to-all from token shards to head shards, attention, and one back."""
    repeats = lcm(key.shape[_HEADS], cp.size) // key.shape[_HEADS]
    if repeats > 1:
        key, value = key.repeat_interleave(repeats, _HEADS), value.repeat_interleave(repeats, _HEADS)
    if call.sinks is not None:
        call = replace(call, sinks=call.sinks.chunk(cp.size)[cp.rank])
    query, key, value = (cp.all_to_all(tensor, _HEADS, _TOKENS) for tensor in (query, key, value))
    return cp.all_to_all(attention.attend(query, key, value, call), _TOKENS, _HEADS)


def _gather_kv(cp: Axis, query: Tensor, key: Tensor, value: Tensor, call: Attention) -> Tensor:
    """All-gathers the keys and values, and attends to them with this rank's queries.

    A rank holds the chunks `rank` and `2 cp - 1 - rank`. Each chunk attends to the keys up to its own end.
    """

    def whole(tensor: Tensor) -> Tensor:
        chunks = cp.all_gather(tensor, _TOKENS, gradient="partial").chunk(2 * cp.size, _TOKENS)
        return torch.cat(chunks[::2] + chunks[::-2], _TOKENS)

    key, value, size = whole(key), whole(value), query.shape[_TOKENS] // 2
    stops = ((cp.rank + 1) * size, (2 * cp.size - cp.rank) * size) if call.pattern.causal else (None, None)
    outputs = [
        attention.attend(chunk, key[:, :, :stop], value[:, :, :stop], call)
        for chunk, stop in zip(query.chunk(2, _TOKENS), stops, strict=True)
    ]
    return torch.cat(outputs, _TOKENS)
