"""Chooses the batches and lengths to trace a model at, and the way to call a model of the user's own."""

from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from autopar.errors import AutoparError, InputError
from autopar.graph.profiling import TRACED_BATCHES
from autopar.graph.tracing import Trace, Tracer
from autopar.models import anatomy

_LENGTHS = (37, 41, 43, 47, 53, 59, 61, 67, 71, 73, 79, 83)
_SHORT_LENGTHS = (11, 13, 7, 17, 19, 23)  # For a model that holds fewer positions than those.


def shapes_of(model: nn.Module, primes: tuple[int, ...] = _LENGTHS) -> list[tuple[int, int]]:
    """Choose the batches and lengths to trace.

    Each length is a prime that divides none of the model's widths.
    """
    widths = {size for parameter in model.parameters() for size in parameter.shape}
    widths |= {
        value for m in model.modules() for value in vars(m).values() if type(value) is int and value > 200
    }
    lengths = [prime for prime in primes if all(width % prime for width in widths if width)]
    return [(batch, length) for length in sorted((*lengths, *primes)[:2]) for batch in TRACED_BATCHES]


def trace_own(tracer: Tracer, seq_len: int) -> tuple[Tracer, list[Trace]]:
    """Trace a model of the user's own in the first way that it accepts. It raises the last way's error."""
    failure: Exception | None = None
    for attempt, shapes in _attempts(tracer, seq_len):
        try:
            if attempt.passes_targets:
                attempt = replace(attempt, stops_after=_head_of(attempt.run(*shapes[0])))
            return attempt, [_checked(attempt.run(*shape), attempt) for shape in shapes]
        except AutoparError:
            raise
        except Exception as error:
            # That the model's second argument is not its targets says nothing of why it failed.
            failure = failure if attempt.passes_targets else error
    assert failure is not None
    raise failure


def _attempts(tracer: Tracer, seq_len: int) -> Iterator[tuple[Tracer, list[tuple[int, int]]]]:
    for primes in (_LENGTHS, _SHORT_LENGTHS):
        yield tracer, shapes_of(tracer.model, primes)
        if not tracer.inputs_fn and anatomy.has_second_argument(tracer.model):
            yield replace(tracer, passes_targets=True), shapes_of(tracer.model, primes)
    if tracer.inputs_fn:  # An image model often takes a square of patches, or only the size it was built for.
        yield replace(tracer, has_one_length=True), [(batch, seq_len) for batch in TRACED_BATCHES * 2]


def _checked(trace: Trace, tracer: Tracer) -> Trace:
    assert trace.logits is not None
    wanted, hidden = (trace.batch, trace.seq_len), trace.layer_calls[0].inputs[0].shape
    if not tracer.inputs_fn and trace.logits.shape[:-1] != wanted:
        raise RuntimeError(f"for ids of shape {wanted}, it gives logits of shape {trace.logits.shape}")
    if tracer.inputs_fn and len(hidden) == 3 and hidden[0] == trace.batch and hidden[1] != trace.seq_len:
        raise RuntimeError(f"for {trace.seq_len} tokens, its layers get {hidden[1]}")
    return trace


def _head_of(trace: Trace) -> str:
    """Name the linear whose result the model's own cross-entropy takes, as in `forward(idx, targets)`."""
    events = [event for event in trace.recorder.events if event.part == "head"]
    loss = [event.op for event in events].index("_log_softmax")
    last = [event for event in events[:loss] if event.is_kernel and event.op != "_to_copy"][-1]
    if last.op not in ("mm", "addmm") or not last.scope:
        raise InputError(
            f"the model changes its logits ({last.op}) only on the way to its own loss; "
            "let its forward return the logits of every position when it is given no targets"
        )
    return last.scope
