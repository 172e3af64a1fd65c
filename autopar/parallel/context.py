"""Context parallelism: attention over a sequence whose tokens are spread over the cp ranks."""

from dataclasses import replace
from functools import partial
from math import lcm

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from autopar.models import attention, direct
from autopar.models.attention import Attention
from autopar.parallel.async_collectives import AllGather, Exchange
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


@torch.compiler.disable(recursive=False)  # In a compiled layer, `attend` is still compiled.
def _gather_kv(cp: Axis, query: Tensor, key: Tensor, value: Tensor, call: Attention) -> Tensor:
    """All-gathers the keys and values, and attends to them with this rank's queries.

    A rank holds the chunks `rank` and `2 cp - 1 - rank`. Each chunk attends to the keys up to its own end.
    The early chunk thus needs only the ranks' early chunks, and the late ones travel while it attends.
    """
    keys = _GatheredKeys(cp, key, value)
    if not call.pattern.causal:
        key, value = keys.first(2 * cp.size)
        return attention.attend(query, key, value, call)
    outputs = []
    for chunk, count in zip(query.chunk(2, _TOKENS), (cp.rank + 1, 2 * cp.size - cp.rank), strict=True):
        key, value = keys.first(count)
        outputs.append(attention.attend(chunk, key, value, call))
    return torch.cat(outputs, _TOKENS)


class _GatheredKeys:
    """The sequence's keys and values, which arrive in two all-gathers: its first half, then its second."""

    @torch.compiler.disable
    def __init__(self, cp: Axis, key: Tensor, value: Tensor) -> None:
        self._ranks, self._widths = cp.size, [key.shape[-1], value.shape[-1]]
        self._dtypes = key.dtype, value.dtype
        halves = torch.cat(torch.cat([key, value], -1).chunk(2, _TOKENS))
        self._exchange = Exchange(halves, [AllGather(cp, len(key))] * 2)
        self._chunks: tuple[list[Tensor], list[Tensor]] = [], []  # Of keys and of values, in order.

    @torch.compiler.disable
    def first(self, count: int) -> tuple[Tensor, Tensor]:
        """Returns the keys and values of the sequence's first `count` chunks, and waits only for those."""
        while (known := len(self._chunks[0])) < count:
            is_late = known > 0
            arrived = self._exchange.receive(int(is_late)).split(self._widths, -1)
            for chunks, tensor in zip(self._chunks, arrived, strict=True):
                chunks.extend(tensor.chunk(self._ranks)[:: -1 if is_late else 1])
        key, value = (torch.cat(chunks[:count], _TOKENS) for chunks in self._chunks)
        return key.to(self._dtypes[0]), value.to(self._dtypes[1])
