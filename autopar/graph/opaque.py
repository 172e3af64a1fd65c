"""Makes attention, expert matmuls and scans single ops of a trace, which save what their kernels save."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from autopar.compat.hugging_face import scan_functions
from autopar.graph.recorder import Recorder
from autopar.graph.records import CoreShape
from autopar.models import attention, direct, experts
from autopar.models.rules import rules

# Gives an op's output, and the tensors that it saves besides its inputs.
_Allocate = Callable[[], tuple[Tensor, tuple[Tensor, ...]]]


class _Opaque(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, recorder: Recorder, op: str, allocate: _Allocate, details: Any, *inputs: Tensor
    ) -> Tensor:
        with recorder.paused():
            output, also_saved = allocate()
        recorder.add(op, inputs, (output, *(t for t in also_saved if t is not output)), **details)
        ctx.recorder, ctx.layouts = recorder, [(tensor.shape, tensor.dtype) for tensor in inputs]
        ctx.save_for_backward(*inputs, *also_saved)
        return output

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        with ctx.recorder.paused():
            gradients = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in ctx.layouts]
        return (None, None, None, None, *(g if g.is_floating_point() else None for g in gradients))


class _StandIns(TorchFunctionMode):
    """Holds the replacements for those kernels.

    It is a function mode so that it also catches an SDPA that a model imported by name, which no patch
    reaches.
    """

    def __init__(self, recorder: Recorder, direct_length: int | None) -> None:
        super().__init__()
        self.recorder, self.direct_length = recorder, direct_length
        self._depth = 0  # A function mode at runtime cannot see calls that PyTorch's own functions make.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, events = kwargs or {}, self.recorder.events
        if func is direct.SDPA:
            return self.sdpa(*args, **kwargs)
        first, length = len(events), self.direct_length
        self._depth += 1
        try:
            result = func(*args, **kwargs)
        finally:
            self._depth -= 1
        if length and (found := direct.prefix_read(func, args, kwargs)):
            read, stop = found
            if read.op == "arange" or all(size % length for size in read.shape):
                self.recorder.prefix_reads.append((self.recorder.part, read, stop))
                for event in events[first:]:
                    event.reads_positions = stop == length
        return result

    def _attention(self, op: str, inputs: tuple[Tensor, ...], **pattern: Any) -> Tensor:
        query, key, value = inputs[:3]

        def allocate() -> tuple[Tensor, tuple[Tensor, ...]]:
            same_width = query.shape[-1] == value.shape[-1]
            output = torch.empty_like(query) if same_width else _by_token(query, value.shape[-1])
            return output, (output, query.new_empty(query.shape[:-1], dtype=torch.float32))

        heads, kv_heads = (query.shape[1], key.shape[1]) if query.ndim == 4 else (1, 1)
        core = CoreShape(heads, kv_heads, query.shape[-1], value.shape[-1], **pattern)
        return _Opaque.apply(self.recorder, op, allocate, {"core": core}, *inputs)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, call: attention.Attention) -> Tensor:
        return self._attention(
            "attention",
            (query, key, value) if call.sinks is None else (query, key, value, call.sinks),
            causal=call.pattern.causal,
            window=call.pattern.window,
            chunk=call.pattern.chunk,
            dropout=call.dropout > 0,
            alters_scores=bool(call.softcap) or call.sinks is not None,
            has_sinks=call.sinks is not None,
            caps_scores=bool(call.softcap),
        )

    def sdpa(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        **_: Any,
    ) -> Tensor:
        call = direct.attention_call(query, key, value, attn_mask, dropout_p, is_causal)
        if call and not self._depth and query.shape[2] == self.direct_length:
            output = self.attend(*call)
            self.recorder.events[-1].scalars = (scale,) if scale else ()  # It may depend on the length.
            return output
        inputs = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
        return self._attention("sdpa", inputs, causal=is_causal, dropout=dropout_p > 0)

    def grouped_linear(self, rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        def allocate() -> tuple[Tensor, tuple[Tensor, ...]]:
            return rows.new_empty(len(rows), weight.shape[2]), ()

        details = {"flops": 2.0 * len(rows) * weight.shape[1] * weight.shape[2]}
        return _Opaque.apply(self.recorder, "experts", allocate, details, rows, weight)

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **kwargs: Any
    ) -> Any:
        chunk = kwargs.get("chunk_size", 64)
        core = CoreShape(value.shape[2], key.shape[2], key.shape[3], value.shape[3], chunk=chunk)
        inputs = (query, key, value, g, beta)
        output = _Opaque.apply(
            self.recorder, "delta_rule", lambda: (value.new_empty(value.shape), ()), {"core": core}, *inputs
        )
        return output, None

    def mamba2(
        self, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, chunk_size: int, **kwargs: Any
    ) -> Any:
        core = CoreShape(x.shape[2], b.shape[2], b.shape[3], x.shape[3], chunk=chunk_size)
        inputs = (x, dt, a, b, c, *(item for item in kwargs.values() if isinstance(item, Tensor)))

        def allocate() -> tuple[Tensor, tuple[Tensor, ...]]:
            return x.new_empty(x.shape, dtype=torch.float32), ()

        return _Opaque.apply(self.recorder, "mamba2", allocate, {"core": core}, *inputs)


def _by_token(query: Tensor, width: int) -> Tensor:
    return query.new_empty(*query.transpose(1, -2).shape[:-1], width).transpose(1, -2)


def _gpu_dropout(tensor: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Apply dropout with a one-byte mask, as a GPU does.

    The meta device, like the CPU, would save a float.
    """
    return torch.native_dropout(tensor, p, True)[0] if training and p else tensor


@contextmanager
def opaque_ops(
    model: nn.Module, recorder: Recorder, on_cpu: bool, direct_length: int | None
) -> Iterator[None]:
    """`direct_length` is the traced length, if the model's own calls of SDPA are to count as attention."""
    stand_ins = _StandIns(recorder, direct_length)
    with ExitStack() as stack:
        stack.enter_context(patch.object(attention, "attend", stand_ins.attend))
        stack.enter_context(patch.object(experts, "grouped_linear", stand_ins.grouped_linear))
        stack.enter_context(patch.object(functional, "scaled_dot_product_attention", stand_ins.sdpa))
        if not on_cpu:
            stack.enter_context(patch.object(functional, "dropout", _gpu_dropout))
        for source, name in scan_functions(model):
            stand_in = getattr(stand_ins, rules()["scans"][name]["formula"])
            stack.enter_context(patch.object(source, name, stand_in))
        with stand_ins:
            yield
