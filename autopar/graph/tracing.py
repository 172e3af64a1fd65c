"""Traces one forward and backward of a model on the meta device, running only one layer of each type."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property, partial
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from autopar.compat.pytorch import storage_id, tree_leaves, tree_map
from autopar.errors import InputError
from autopar.graph.opaque import opaque_ops
from autopar.graph.recorder import Recorder, Value
from autopar.models import anatomy
from autopar.models.attention import Pattern
from autopar.models.blocks import join, relative


@dataclass
class Call:
    """One call of a module."""

    path: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Value]  # the hidden state first
    outputs: list[Value] = field(default_factory=list)
    tuple_length: int = 0


@dataclass
class Trace:
    batch: int
    seq_len: int
    recorder: Recorder
    layer_calls: list[Call] = field(default_factory=list)
    traced_as: dict[str, str] = field(default_factory=dict)  # layer -> the one that ran in its place
    calls: dict[str, Call] = field(default_factory=dict)  # the first of each module
    logits: Value | None = None
    inputs: list[Value] = field(default_factory=list)  # the model's
    has_one_length: bool = False  # The model takes only the job's length, which may divide its widths.

    def token_dims(self, shape: tuple[int, ...]) -> int:
        """Count the dims of a shape that hold tokens. The traced length is a prime that divides no width."""
        if self.has_one_length:
            return int(self.seq_len in shape or self.batch * self.seq_len in shape)
        return sum(size > 0 and size % self.seq_len == 0 for size in shape)


@dataclass(frozen=True)
class Tracer:
    model: nn.Module
    layers: Mapping[str, nn.Module]
    on_cpu: bool
    masks_itself: bool = False
    skips_repeats: bool = True
    unseen: tuple[str, ...] = ()  # modules whose op counts the job declares
    # These concern only a model of the user's own.
    is_direct: bool = False  # Its calls of SDPA count as attention, and its reads of positions are noted.
    inputs_fn: Callable[[int, int], Mapping[str, Any]] | None = None  # It takes these, and no token ids.
    has_one_length: bool = False
    passes_targets: bool = False
    stops_after: str = ""  # The head, if the forward must be given targets and left before its own loss.

    @cached_property
    def ties(self) -> dict[str, dict[str, str | None]]:
        """Map a layer's shared parameters to their names in the first layer that holds them (None there)."""
        holders: dict[int, list[tuple[str, str]]] = {}
        for path, layer in self.layers.items():
            for name, parameter in layer.named_parameters():
                holders.setdefault(id(parameter), []).append((path, name))
        ties: dict[str, dict[str, str | None]] = {path: {} for path in self.layers}
        for first, *others in holders.values():
            for path, name in others:
                ties[first[0]][first[1]], ties[path][name] = None, join(*first)
        return ties

    def run(self, batch: int, seq_len: int) -> Trace:
        trace = Trace(batch, seq_len, Recorder(), has_one_length=self.has_one_length)
        input_ids = torch.zeros(batch, seq_len, dtype=torch.long, device="meta")
        positions = torch.arange(seq_len, device="meta").expand(batch, -1)
        examples = self._examples(batch, seq_len)
        trace.inputs = trace.recorder.values([input_ids, positions, examples])
        with self.watching(trace, self.model), self._one_of_each_type(trace):
            if self.inputs_fn:
                logits = anatomy.main_output(self.model(**examples))
            elif self.passes_targets and not self.stops_after:
                logits = anatomy.main_output(self.model(input_ids, input_ids))
            else:
                logits = anatomy.logits_of(
                    self.model, input_ids, positions, masks_itself=self.masks_itself, head=self.stops_after
                )
            if not trace.layer_calls:
                raise RuntimeError("none of its layers was called")
            trace.logits = trace.recorder.value(logits)
            with trace.recorder.paused():
                gradient = torch.empty_like(logits)
            logits.backward(gradient)
        self.model.zero_grad()
        return trace

    def _examples(self, batch: int, seq_len: int) -> dict[str, Any]:
        if self.inputs_fn is None:
            return {}
        with torch.device("meta"):
            examples = self.inputs_fn(batch, seq_len)
        if not isinstance(examples, Mapping):
            raise InputError(
                f"example_inputs_fn gives a {type(examples).__name__}; "
                "it must give a dict of the keyword arguments of the model's forward"
            )
        return tree_map(lambda leaf: leaf.to("meta") if isinstance(leaf, Tensor) else leaf, dict(examples))

    def run_layer(self, path: str, batch: int, seq_len: int, width: int, dtype: torch.dtype) -> Trace:
        """Trace one layer by itself. This serves towers, which a forward on text never reaches."""
        trace = Trace(batch, seq_len, Recorder())
        trace.recorder.part = path
        layer = self.layers[path]
        hidden = torch.empty(batch, seq_len, width, dtype=dtype, device="meta", requires_grad=True)
        with self.watching(trace, self.model):
            try:
                output = layer(hidden)
            except TypeError:  # it wants a mask
                output = layer(hidden, None)
            anatomy.first_tensor(output).backward(hidden.detach())
        self.model.zero_grad()
        return trace

    @contextmanager
    def watching(self, trace: Trace, root: nn.Module, prefix: str = "") -> Iterator[None]:
        recorder = trace.recorder

        def enter(path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
            recorder.scopes.append(path)
            if path not in trace.calls:
                trace.calls[path] = _call(recorder, path, args, kwargs)

        def leave(module: nn.Module, args: Any, output: Any) -> None:
            call = trace.calls[recorder.scopes.pop()]
            call.outputs = call.outputs or recorder.values(output)

        with ExitStack() as stack:
            for path, module in root.named_modules(prefix=prefix):
                stack.enter_context(module.register_forward_pre_hook(partial(enter, path), with_kwargs=True))
                stack.enter_context(module.register_forward_hook(leave, always_call=True))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(
                opaque_ops(self.model, recorder, self.on_cpu, trace.seq_len if self.is_direct else None)
            )
            stack.enter_context(recorder.recording())
            yield

    @contextmanager
    def _one_of_each_type(self, trace: Trace) -> Iterator[None]:
        recorder = trace.recorder
        first_of_type: dict[Any, str] = {}
        outputs: dict[str, Any] = {}

        def run_layer(path: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            _reassign_to_embedding(trace)
            if not anatomy.hidden_input(args, kwargs).requires_grad:  # nothing before it trains
                with recorder.paused():
                    args, kwargs = anatomy.map_hidden_input(
                        lambda x: x.detach().requires_grad_(), args, kwargs
                    )
            call = _call(recorder, path, args, kwargs)
            trace.layer_calls.append(call)
            signature = _signature(self.layers[path], args, kwargs), tuple(self.ties[path].items())
            traced = trace.traced_as.setdefault(path, first_of_type.setdefault(signature, path))
            recorder.part = path
            if traced == path or not self.skips_repeats:
                output = outputs[path] = forward(*args, **kwargs)
            else:
                with recorder.paused():
                    output = anatomy.with_first_tensor(
                        outputs[traced], anatomy.hidden_input(args, kwargs).clone()
                    )
            recorder.part = "head"
            call.outputs = recorder.values(output)
            call.tuple_length = len(output) if isinstance(output, tuple | list) else 0
            return output

        with ExitStack() as stack:
            for path, layer in self.layers.items():
                stack.enter_context(forward_replaced(layer, partial(run_layer, path, layer.forward)))
                for name, module in layer.named_modules(prefix=path) if self.unseen else ():
                    if name != path and any(fnmatchcase(relative(name, path), glob) for glob in self.unseen):
                        stack.enter_context(
                            forward_replaced(module, partial(_run_unseen, recorder, module.forward))
                        )
            yield


def _reassign_to_embedding(trace: Trace) -> None:
    """Give the embedding the ops since the last layer. They were booked to the head, but a layer follows."""
    for event in reversed(trace.recorder.events):
        if event.part != "head":
            break
        event.part = "embedding"


def _run_unseen(recorder: Recorder, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a module whose op counts the job declares.

    If it fails without real data, assume that it keeps the hidden state's shape and mixes along every
    dim.
    """
    with suppress(Exception):
        return forward(*args, **kwargs)
    output = anatomy.hidden_input(args, kwargs).clone()
    recorder.events[-1].op, recorder.events[-1].across = "unseen", tuple(output.shape)
    return output


@contextmanager
def forward_replaced(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = module.__dict__.get("forward")
    module.__dict__["forward"] = forward
    try:
        yield
    finally:
        del module.__dict__["forward"]
        if own is not None:
            module.__dict__["forward"] = own


def _call(recorder: Recorder, path: str, args: Any, kwargs: Any) -> Call:
    hidden = anatomy.hidden_input(args, kwargs) if args or kwargs else None
    others = [leaf for leaf in tree_leaves((args, kwargs)) if leaf is not hidden]
    return Call(path, args, kwargs, recorder.values([hidden, others]))


def structure_of(layer: nn.Module) -> tuple[Any, ...]:
    """Return a key that is equal for layers with the same parameter shapes and settings."""
    parameters = tuple((name, p.shape, p.requires_grad) for name, p in layer.named_parameters())
    settings = tuple(
        (type(module), name, getattr(value, "__code__", value))
        for module in layer.modules()
        for name, value in vars(module).items()
        if isinstance(value, int | str | FunctionType | BuiltinFunctionType)
        and not any(word in name for word in ("idx", "index", "_id", "number"))
    )
    return parameters, settings


def _signature(layer: nn.Module, args: Any, kwargs: Any) -> tuple[Any, ...]:
    leaves = tree_leaves((args, kwargs))
    shapes = tuple(
        leaf.shape if isinstance(leaf, Tensor) else leaf
        for leaf in leaves
        if isinstance(leaf, Tensor | Pattern)
    )
    return structure_of(layer), shapes


def parameter_storages(model: nn.Module) -> dict[int, list[str]]:
    """Map each parameter's storage to its names. A tied parameter has several."""
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(storage_id(parameter), []).append(name)
    return names
