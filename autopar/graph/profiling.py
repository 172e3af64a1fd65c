"""Fits the FLOPs, bytes and saved tensors of a few small traces to curves that hold at every shape."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from autopar.compat.pytorch import storage_id
from autopar.graph.declared import is_matched
from autopar.graph.recorder import DROPOUT_OPS, Event
from autopar.graph.records import (
    INPUT,
    KEY_VALUE,
    LOGITS,
    SPLIT,
    STREAM,
    WHOLE,
    Curve,
    Matmul,
    Op,
    Parameter,
    Saved,
)
from autopar.graph.tracing import Trace
from autopar.models.anatomy import is_norm
from autopar.models.blocks import Block, is_within, join, relative

TRACED_BATCHES = (2, 3)  # At a batch of 1, some copies would become views.
_LEAST_TO_MOST_SHARDED = (STREAM, INPUT, WHOLE, KEY_VALUE, SPLIT, LOGITS)
# When fused, these ops save only their inputs, and recompute the rest in backward.
_KEEP_INPUTS = ("norm", "activation")


@dataclass(frozen=True)
class _Place:
    block: str | None
    sharding: str
    routed: bool = False


@dataclass
class _Tally:
    figures: dict[Any, dict[str, float]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(float))
    )
    quadratic: set[Any] = field(default_factory=set)

    def add(self, key: Any, **amounts: float) -> None:
        for name, amount in amounts.items():
            self.figures[key][name] += amount


@dataclass(frozen=True)
class Part:
    """The piece of a model to profile: a traced layer, the embedding or the head."""

    name: str
    root: nn.Module
    prefix: str  # the path of `root`
    parameters: tuple[Parameter, ...]
    blocks: tuple[Block, ...] = ()
    declared: tuple[str, ...] = ()  # modules whose ops keep their own names, for op counts to find


def profile(part: Part, traces: list[Trace]) -> tuple[tuple[Op, ...], tuple[Saved, ...]]:
    """Return a part's ops and saved tensors.

    `traces` must be four: each of TRACED_BATCHES at a short length, then each at a longer one.
    """
    tallies = [_Walk(part, trace).tally() for trace in traces]
    records = []
    for key in dict.fromkeys(key for tally in tallies for key in tally.figures):
        names = {name for tally in tallies for name in tally.figures[key]}
        curves: dict[str, Any] = {
            name: _fit([tally.figures[key][name] for tally in tallies], traces, key in tallies[0].quadratic)
            for name in names
        }
        records.append(replace(key, **curves))
    return (
        tuple(record for record in records if isinstance(record, Op)),
        tuple(record for record in records if isinstance(record, Saved)),
    )


def _fit(values: list[float], traces: list[Trace], is_quadratic: bool) -> Curve:
    short, long = traces[0].seq_len, traces[2].seq_len
    per_sequence = values[1] - values[0], values[3] - values[2]
    if short == long:  # The model takes only one length, so all that varies with the batch is by token.
        return (
            max(values[0] - TRACED_BATCHES[0] * per_sequence[0], 0.0),
            0.0,
            max(per_sequence[0], 0.0) / short,
            0.0,
        )
    fixed = [
        value - TRACED_BATCHES[0] * slope for value, slope in zip(values[::2], per_sequence, strict=True)
    ]
    per_pair = (per_sequence[1] / long - per_sequence[0] / short) / (long - short) if is_quadratic else 0.0
    per_position = max((fixed[1] - fixed[0]) / (long - short), 0.0)
    terms = (fixed[1] - per_position * long, per_position, per_sequence[1] / long - per_pair * long, per_pair)
    c0, c1, c2, c3 = (max(round(term, 6), 0.0) + 0.0 for term in terms)
    return c0, c1, c2, c3


class _Walk:
    """Follows one part's tensors through one trace, to find the sharding of each op and tensor."""

    def __init__(self, part: Part, trace: Trace) -> None:
        self.part, self.trace = part, trace
        self.events = [event for event in trace.recorder.events if event.part == part.name]
        self.weights = {storage_id(part.root.get_parameter(p.name)): p for p in part.parameters}
        self.stored = {storage_id(t) for t in (*part.root.parameters(), *part.root.buffers())}
        self.norms = [join(part.prefix, name) for name, m in part.root.named_modules() if is_norm(m)]
        self.outside = _Place(None, STREAM if part.prefix else WHOLE)
        self.places: dict[int, _Place] = {}
        self.makers: dict[int, Op] = {}
        self.ops: dict[Event, Op] = {}
        self.entering: dict[Op, list[int]] = {}
        self.result = _Tally()

    def tally(self) -> _Tally:
        for event in self.events:
            self._count(event, self._op_of(event))
        for block in self.part.blocks:
            call = self.trace.calls.get(join(self.part.prefix, block.path))
            if call and call.inputs and self.places.get(call.inputs[0].storage, self.outside).block is None:
                self.places[call.inputs[0].storage] = _Place(block.path, INPUT)
        self._count_boundaries()
        self._count_saved()
        return self.result

    def _op_of(self, event: Event) -> Op:
        scope = relative(event.scope, self.part.prefix)
        block = next((block for block in self.part.blocks if block.holds(scope)), None)
        weight = next(
            (self.weights[v.storage] for v in event.inputs[::-1] if v.storage in self.weights), None
        )
        if weight and all(value.storage in self.weights for value in event.inputs):
            self.weights.update({value.storage: weight for value in event.outputs})  # It casts the weight.
        kind, matmul = "elementwise", None
        if event.core:
            kind = "attention" if event.op == "sdpa" else event.op
        elif event.op in ("mm", "addmm", "experts") and event.inputs[-1].storage in self.weights and weight:
            kind, matmul = "experts" if event.op == "experts" else "matmul", self._matmul(event, weight)
        place = self._place_of(event, block, scope, weight)
        fusion, name = "", weight.name.removesuffix(".weight") if matmul and weight else scope
        if kind == "elementwise":
            fusion, name = self._fusion_of(event, block, place, scope)
            if any(is_matched(scope, glob) and not is_matched(name, glob) for glob in self.part.declared):
                name = scope
        op = Op(name, kind, place.block, place.sharding, fusion, place.routed, matmul=matmul, core=event.core)
        if matmul and matmul.splits_inner and block:
            is_exit = scope == join(block.host, block.output)
            place = self.outside if is_exit else replace(place, sharding=WHOLE)
        elif matmul and weight and weight.role == "head":
            place = replace(place, sharding=LOGITS if weight.split else WHOLE)
        for value in event.outputs:
            if event.is_kernel or value.storage not in {source.storage for source in event.inputs}:
                self.places[value.storage] = place
                self.makers[value.storage] = op
        self.ops[event] = op
        return op

    def _matmul(self, event: Event, weight: Parameter) -> Matmul:
        rows, matrix = event.inputs[-2:]
        inner, outer = matrix.shape[-2:]
        return Matmul(
            weight=weight.name,
            inner=inner,
            outer=outer,
            splits_inner=bool(weight.split) and self.places.get(rows.storage, self.outside).sharding == SPLIT,
            backward_matmuls=rows.requires_grad + weight.trainable,
            is_fp32=matrix.element_bytes == 4,
        )

    def _place_of(self, event: Event, block: Block | None, scope: str, weight: Parameter | None) -> _Place:
        sources = [self.places[value.storage] for value in event.inputs if value.storage in self.places]
        if block is None:
            if weight and weight.split and weight.role == "head":
                return _Place(None, SPLIT)
            return (
                _Place(None, LOGITS) if any(source.sharding == LOGITS for source in sources) else self.outside
            )
        shardings = [WHOLE] + [source.sharding for source in sources if source.block == block.path]
        if weight and weight.split:
            shardings.append(KEY_VALUE if all(segment.shared for segment in weight.split.segments) else SPLIT)
        has_left = any(self._is_past_exit(v.storage, block) for v in event.inputs if v.storage in self.makers)
        if has_left and shardings == [WHOLE]:
            return self.outside
        routed = bool(block.experts_path) and scope.startswith(join(block.path, block.experts_path))
        return _Place(block.path, max(shardings, key=_LEAST_TO_MOST_SHARDED.index), routed)

    def _is_past_exit(self, storage: int, block: Block) -> bool:
        return self.places[storage].block is None and is_within(self.makers[storage].name, block.path)

    def _fusion_of(self, event: Event, block: Block | None, place: _Place, scope: str) -> tuple[str, str]:
        norm = next((path for path in self.norms if is_within(event.scope, path)), None)
        if norm is not None:
            return "norm", relative(norm, self.part.prefix)
        if event.op in DROPOUT_OPS:
            return "dropout", scope
        if self._is_quadratic(event):
            return "softmax", scope
        if block is None or place.block is None:
            return "loss" if place.sharding == LOGITS else "residual", scope
        if block.kind == "attention":
            return "rotary", block.path
        name = join(block.path, block.experts_path) if place.routed else block.path
        return (
            "routing" if block.kind == "moe" and place.sharding == WHOLE and block.splits else "activation",
            name,
        )

    def _is_quadratic(self, event: Event) -> bool:
        return any(self.trace.token_dims(value.shape) > 1 for value in event.inputs + event.outputs)

    def _count(self, event: Event, op: Op) -> None:
        backward = [step for step in event.backward if step.is_kernel]
        if op.matmul:
            # The backward matmuls are priced from the shape, so only the bias's gradient is counted.
            backward = [step for step in backward if not step.flops]
            self.result.add(op, flops=event.flops, kernels=1, output_bytes=event.outputs[0].bytes)
            op = Op(op.name, "elementwise", op.block, op.sharding, "bias", op.routed)
        elif event.is_kernel:
            output_bytes = event.outputs[0].bytes if op.core else 0
            self.result.add(op, flops=event.flops, bytes=event.bytes, kernels=1, output_bytes=output_bytes)
        if backward:
            self.result.add(
                op,
                backward_flops=sum(step.flops for step in backward),
                backward_bytes=sum(step.bytes for step in backward),
                backward_kernels=len(backward),
            )
        if self._is_quadratic(event):
            self.result.quadratic.add(op)

    def _count_boundaries(self) -> None:
        """Count the bytes that each op would move as one fused kernel: its inputs and outputs, once each."""
        read_within: set[int] = set()
        crossing: dict[Op, dict[int, int]] = defaultdict(dict)
        for event in self.events:
            op = self.ops[event]
            for value in event.inputs if event.is_kernel else ():
                maker = self.makers.get(value.storage)
                read_within.add(value.storage)
                if maker != op and value.storage not in self.weights:
                    size = min(crossing[op].get(value.storage, 0) + value.bytes, value.storage_bytes)
                    crossing[op][value.storage] = min(size, event.bytes)
                    if maker:
                        crossing[maker][value.storage] = value.storage_bytes
        for event in self.events:
            for value in event.outputs:
                if event.is_kernel and value.storage not in read_within:
                    crossing[self.ops[event]][value.storage] = value.bytes
        self.entering = {
            op: [storage for storage in sizes if self.makers.get(storage) != op]
            for op, sizes in crossing.items()
        }
        for op, sizes in crossing.items():
            if op.kind == "elementwise":
                self.result.figures[op]["fused_bytes"] += sum(sizes.values())

    def _count_saved(self) -> None:
        values = {v.storage: v for event in self.events for v in event.inputs + event.outputs}
        call = next((call for call in self.trace.layer_calls if call.path == self.part.name), None)
        context = {value.storage for value in call.inputs[1:]} if call else set()
        keepers: dict[int, Op] = {}
        keeps_anything: dict[Op, None] = {}
        for saved in self.trace.recorder.saved:
            op = self.ops.get(self.trace.recorder.event_of_node.get(saved.node))  # type: ignore[arg-type]
            storage = saved.value.storage
            if op is None or storage in self.stored or storage in context:
                continue
            values[storage] = saved.value
            keeps_anything[op] = None
            # What a matmul needs is kept however the ops before it are fused.
            if storage not in keepers or (keepers[storage].fusion and not op.fusion):
                keepers[storage] = op
        fused_keepers = {storage: op for storage, op in keepers.items() if op.fusion not in _KEEP_INPUTS}
        for op in keeps_anything:
            for storage in self.entering.get(op, ()) if op.fusion in _KEEP_INPUTS else ():
                if storage not in context and storage not in self.stored:
                    fused_keepers.setdefault(storage, op)
        for figure, kept in (("bytes", keepers), ("fused_bytes", fused_keepers)):
            for storage, op in kept.items():
                place = self.places.get(storage, self.outside)
                key = Saved(op.name, place.block, place.sharding, op.fusion, place.routed)
                self.result.figures[key][figure] += values[storage].storage_bytes
                if self.trace.token_dims(values[storage].shape) > 1:
                    self.result.quadratic.add(key)
