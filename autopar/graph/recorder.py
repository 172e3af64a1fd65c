"""Records the ops that code runs on the meta device, and the tensors that it saves for backward."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from torch import Tensor

from autopar.compat import pytorch
from autopar.compat.pytorch import storage_id, tree_leaves, tree_map
from autopar.graph.records import CoreShape
from autopar.models.blocks import PositionRead

DROPOUT_OPS = {"native_dropout", "bernoulli"}
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "lift_fresh"}
_READS_WHAT_IT_WRITES = {"embedding", "index", "index_select", "gather"}
_NOT_ACROSS_ITS_DIM = {"unsqueeze", "squeeze", "stack", "transpose", "permute", "sym_size"}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "pow"}
_ACROSS_EVERYTHING = {"sum", "mean", "max", "min", "amax", "amin", "var", "std", "linalg_vector_norm"}


@dataclass(frozen=True)
class Value:
    storage: int
    shape: tuple[int, ...]
    bytes: int  # of this view
    storage_bytes: int
    element_bytes: int
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Value":
        stored = tensor.untyped_storage().nbytes()
        return cls(
            storage=storage_id(tensor),
            shape=tuple(tensor.shape),
            bytes=min(tensor.numel() * tensor.element_size(), stored),
            storage_bytes=stored,
            element_bytes=tensor.element_size(),
            requires_grad=tensor.requires_grad,
        )


@dataclass(eq=False)
class Event:
    op: str
    part: str  # the layer that was running, or "embedding" or "head"
    scope: str  # the innermost module that was running
    inputs: list[Value]
    outputs: list[Value]
    across: tuple[int, ...] = ()  # sizes of the dims along which the op mixes or picks elements
    is_kernel: bool = True
    flops: float = 0.0
    scalars: tuple[float, ...] = ()  # the plain numbers that arithmetic takes
    core: CoreShape | None = None
    reads_positions: bool = False  # It takes the first positions in a way that cp can replace.
    backward: list["Event"] = field(default_factory=list)

    @property
    def bytes(self) -> int:
        written = sum(value.bytes for value in self.outputs)
        if not self.is_kernel:
            return 0
        return (
            2 * written if self.op in _READS_WHAT_IT_WRITES else written + sum(v.bytes for v in self.inputs)
        )


@dataclass(frozen=True)
class SavedValue:
    value: Value
    part: str
    node: int  # the autograd node that keeps it


class Recorder(pytorch.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.part = "embedding"
        self.scopes = [""]
        self.events: list[Event] = []
        self.saved: list[SavedValue] = []
        self.event_of_node: dict[int, Event] = {}
        self.prefix_reads: list[tuple[str, PositionRead, int]] = []  # Each with its part and its length.
        self._is_paused = False
        self._scalar_sources: dict[int, str] = {}
        self._alive: list[Any] = []  # a freed storage's id would be used again

    @contextmanager
    def recording(self) -> Iterator[None]:
        with torch.autograd.graph.saved_tensors_hooks(self._pack, lambda tensor: tensor), self:
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def value(self, tensor: Tensor) -> Value:
        self._alive.append(tensor.untyped_storage())
        return Value.of(tensor)

    def values(self, tree: Any) -> list[Value]:
        return [self.value(leaf) for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]

    def add(self, op: str, inputs: Any, outputs: Any, **details: Any) -> None:
        event = Event(op, self.part, self.scopes[-1], self.values(inputs), self.values(outputs), **details)
        node = pytorch.running_autograd_node()
        if node is None:
            self.events.append(event)
            self.event_of_node.setdefault(pytorch.newest_autograd_node(), event)
        elif node in self.event_of_node:
            self.event_of_node[node].backward.append(event)

    def _pack(self, tensor: Tensor) -> Tensor:
        self.saved.append(SavedValue(self.value(tensor), self.part, pytorch.newest_autograd_node()))
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.rstrip("_")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if any(tensor.is_meta for tensor in tensors):
            if func is pytorch.READ_VALUE or name == "equal":
                return self._guess_scalar(name, args[0])
            if not all(tensor.is_meta or tensor.ndim == 0 for tensor in tensors):
                args = tree_map(lambda leaf: leaf.to("meta") if isinstance(leaf, Tensor) else leaf, args)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.ndim == 0:
            self._scalar_sources[storage_id(result)] = name
        if not self._is_paused:
            outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
            is_view = {storage_id(out) for out in outputs} <= {storage_id(tensor) for tensor in tensors}
            named = dict(zip(pytorch.argument_names(func), args, strict=False)) | kwargs
            self.add(
                name,
                tensors,
                outputs,
                across=_across(name, named, tensors, outputs),
                is_kernel=name not in _NO_KERNEL and (not is_view or pytorch.mutates_input(func)),
                flops=_flops(name, named, tensors, outputs),
                scalars=tuple(arg for arg in args if name in _ARITHMETIC and isinstance(arg, int | float)),
            )
        return result

    def _guess_scalar(self, name: str, tensor: Tensor) -> bool | int | float:
        """Guess the value of a meta tensor, which has none.

        Models mostly read one as a sanity check, so `all` and `eq` are true and other conditions are
        false.
        """
        if name == "equal":
            return True
        if tensor.dtype == torch.bool:
            return self._scalar_sources.get(storage_id(tensor)) in ("all", "eq")
        return 1.0 if tensor.is_floating_point() else 1


def _across(name: str, named: dict[str, Any], inputs: list[Tensor], outputs: list[Tensor]) -> tuple[int, ...]:
    if not inputs:
        return tuple(outputs[0].shape) if name in ("arange", "linspace", "eye") else ()
    shape = inputs[0].shape
    if "normalized_shape" in named:
        return tuple(named["normalized_shape"])
    if name in ("convolution", "native_group_norm", "native_batch_norm"):
        return tuple(shape[1:])
    if name in ("tril", "triu"):
        return tuple(shape[-2:])
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        return (inputs[-1].shape[-2],)
    if name == "index" and any(index is not None for index in named["indices"]):
        return tuple(shape[dim] for dim, index in enumerate(named["indices"]) if index is not None)
    if name == "constant_pad_nd":
        ends = zip(shape[::-1], named["pad"][::2], named["pad"][1::2], strict=False)
        return tuple(size for size, before, after in ends if before or after)
    if name == "repeat":
        return tuple(
            size for size, times in zip(shape[::-1], named["repeats"][::-1], strict=False) if times > 1
        )
    default = {"topk": -1, "sort": -1, "cat": 0, "split": 0, "split_with_sizes": 0, "slice": 0, "unbind": 0}
    dims = named.get("dim", named.get("dims", default.get(name)))
    if name in _NOT_ACROSS_ITS_DIM or not shape or (name == "slice" and outputs[0].shape == shape):
        return ()
    if dims is None or dims == []:
        return tuple(shape) if name in _ACROSS_EVERYTHING else ()
    return tuple(shape[dim % len(shape)] for dim in ([dims] if isinstance(dims, int) else dims))


def _flops(name: str, named: dict[str, Any], inputs: list[Tensor], outputs: list[Tensor]) -> float:
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        return 2.0 * outputs[0].numel() * inputs[-1].shape[-2]
    if name == "convolution":
        return 2.0 * outputs[0].numel() * prod(named["weight"].shape[1:])
    if name == "convolution_backward":
        return 2.0 * inputs[0].numel() * prod(named["weight"].shape[1:]) * sum(named["output_mask"][:2])
    return 0.0
