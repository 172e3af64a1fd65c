"""Finds the blocks of a user's own layer from the trace's data flow, whatever its modules are called.

A block is a region of the flow. The results of some linears, its entries, pass through ops that read
nothing else that trains, and end in one linear, its exit. The entries are column-wise and the exit is
row-wise. How an entry's rows are fused is a guess, and `structure.confirmed` tries each guess.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice, product, takewhile
from math import gcd, prod

from autopar.graph import structure
from autopar.graph.recorder import DROPOUT_OPS, Event, Value
from autopar.graph.resizes import resizes_of
from autopar.graph.roles import column_splits, row_splits, widths_of
from autopar.graph.tracing import Trace, Tracer, parameter_storages
from autopar.models.anatomy import is_linear
from autopar.models.blocks import Block, Segment, is_within, join, relative

_MOST_GUESSES = 12


@dataclass
class _Region:
    entries: list[Event]
    inner: list[Event]
    exit: Event
    members: list[str] = field(default_factory=list)  # The modules that run only within it.

    @property
    def events(self) -> list[Event]:
        return [*self.entries, *self.inner, self.exit]


def with_flow_blocks(
    named: list[Block], path: str, tracer: Tracer, traces: list[Trace], is_stated: Callable[[str], bool]
) -> list[Block]:
    """Complete the blocks that names gave for the layer at `path` with those that its data flow shows.

    A named block stays if it is right, or if a handler or an override (`is_stated`) speaks for it.
    """
    flow, blocks = _Flow(path, tracer, traces[0]), list(named)
    for region in flow.regions():
        whole = flow.block_of(region)
        overlapping = [
            block
            for block in blocks
            if not block.members and (whole.holds(block.path) or any(map(block.holds, whole.modules)))
        ]
        modules = [join(path, module) for block in (whole, *overlapping) for module in block.modules]
        if any(map(is_stated, modules)) or any(block.handler or block.kind == "moe" for block in overlapping):
            continue
        same = next((block for block in overlapping if block.path == whole.path and not whole.members), None)
        if same and same.splits and structure.confirmed(same, path, tracer, traces[0]).splits:
            continue
        found = _first_right(flow.guesses(region, whole), path, tracer, traces)
        if found or overlapping or whole.kind == "attention":
            blocks = [block for block in blocks if block not in overlapping] + [found or whole]
    return blocks


def claim_events(blocks: list[Block], path: str, tracer: Tracer, traces: list[Trace]) -> None:
    """Book the ops of each inline block to the block, since their scope is the module around it."""
    exits = {join(path, block.path) for block in blocks if block.members}
    for trace in traces if exits else ():
        for region in _Flow(path, tracer, trace).regions():
            for event in region.inner if region.exit.scope in exits else ():
                if event.core or not any(is_within(event.scope, member) for member in region.members):
                    event.scope = region.exit.scope


def _first_right(guesses: Iterator[Block], path: str, tracer: Tracer, traces: list[Trace]) -> Block | None:
    for guess in islice(guesses, _MOST_GUESSES):
        host = join(path, guess.host)
        with suppress(Exception):  # The user's forward may fail in any way on a shard.
            ranks = next(count for count in range(2, guess.units + 1) if guess.units % count == 0)
            calls = [trace.calls[host] for trace in (traces[0], traces[-1])]
            resizes = resizes_of(tracer.model.get_submodule(host), guess, calls, ranks)
            block = structure.confirmed(replace(guess, resizes=resizes), path, tracer, traces[0])
            if block.splits:
                return block
    return None


class _Flow:
    def __init__(self, path: str, tracer: Tracer, trace: Trace) -> None:
        self.path, self.model, self.trace = path, tracer.model, trace
        self.parameters = parameter_storages(tracer.model)
        self.events = [event for event in trace.recorder.events if event.part == path]
        self.matmuls = [
            event
            for event in self.events
            if event.op in ("mm", "addmm") and is_linear(self.model.get_submodule(event.scope))
        ]

    def regions(self) -> Iterator[_Region]:
        ends: dict[Event, list[tuple[Event, list[Event]]]] = {}
        for matmul in self.matmuls:
            inner, readers = self._downstream(matmul)
            if len(readers) == 1:
                ends.setdefault(readers[0], []).append((matmul, inner))
        taken: set[Event] = set()
        # A linear serves one block, and attention has the first claim on it.
        for last, sources in sorted(ends.items(), key=lambda item: not any(e.core for e in item[1][0][1])):
            reached = {event for _, inner in sources for event in inner}
            region = _Region([entry for entry, _ in sources], [e for e in self.events if e in reached], last)
            if taken.isdisjoint(region.events) and self._is_closed(region):
                taken.update(region.events)
                yield region

    def _downstream(self, matmul: Event) -> tuple[list[Event], list[Event]]:
        """Return the ops that a matmul's result passes through, and the matmuls at which it ends.

        It gives no matmuls if the result leaves the layer, as the residual stream does.
        """
        reached, inner, readers = {matmul.outputs[0].storage}, [], []
        for event in self.events[self.events.index(matmul) + 1 :]:
            if any(value.storage in reached for value in event.inputs):
                if event in self.matmuls:
                    readers.append(event)
                else:
                    inner.append(event)
                    reached.update(value.storage for value in event.outputs)
        leaves = any(value.storage in reached for value in self.trace.calls[self.path].outputs)
        return inner, [] if leaves else readers

    def _is_closed(self, region: _Region) -> bool:
        """Whether the region works by token, and all that trains enters it through its entries or members."""
        linears = [event.scope for event in (*region.entries, region.exit)]
        if any(sum(matmul.scope == scope for matmul in self.matmuls) > 1 for scope in linears):
            return False
        tokens = (self.trace.batch, self.trace.seq_len)
        if self.trace.calls[region.exit.scope].inputs[0].shape[:-1] != tokens:
            return False
        own, known = set(region.events), _made_by([*region.entries, *region.inner])
        later = self.trace.recorder.events[self.trace.recorder.events.index(region.exit) + 1 :]
        if any(value.storage in known for event in later for value in event.inputs):
            return False
        shared = {
            event.scope
            for event in self.events
            if event not in own and any(self._is_activation(value) for value in event.inputs)
        }
        scopes = {e.scope for e in region.inner if not any(is_within(other, e.scope) for other in shared)}
        scopes -= set(linears)
        region.members = sorted({*linears, *scopes} - {self.path, _common_module(linears)})
        # A member may prepare its parameters, as a norm's `1 + weight` does.
        known |= _made_by([e for e in self.events if e.scope in scopes.intersection(region.members)])
        return not any(
            value.requires_grad and value.storage not in known and not self._is_members(value.storage, region)
            for event in region.inner
            for value in event.inputs
        )

    def _is_activation(self, value: Value) -> bool:
        return value.requires_grad and value.storage not in self.parameters and len(value.shape) > 1

    def _is_members(self, storage: int, region: _Region) -> bool:
        names = self.parameters.get(storage, [])
        return len(names) == 1 and any(is_within(names[0], member) for member in region.members)

    def block_of(self, region: _Region) -> Block:
        """Return the region as an unsplit block: its module if it has one to itself, and otherwise inline."""
        host, cores = _common_module([e.scope for e in region.events]), self._heads(region)
        heads, kv_heads = cores or (0, 0)
        block = Block(
            relative(host, self.path), "attention" if cores else "mlp", heads=heads, kv_heads=kv_heads
        )
        if host != self.path and self._fills(region, host):
            return block
        members = tuple(relative(member, self.path) for member in region.members if member != host)
        return replace(
            block, path=relative(region.exit.scope, self.path), inline_in=block.path, members=members
        )

    def _heads(self, region: _Region) -> tuple[int, int] | None:
        """Return the query and KV heads, from the attention op or else from scores that the code computes."""
        if core := next((event.core for event in region.inner if event.core), None):
            return core.heads, core.kv_heads
        shapes = (value.shape for event in region.inner for value in event.outputs)
        scores = (s for s in shapes if len(s) == 4 and s[2:] == (self.trace.seq_len,) * 2)
        return next(((shape[1], shape[1]) for shape in scores), None)

    def _fills(self, region: _Region, host: str) -> bool:
        """Whether a module does nothing with its input but feed the region, and returns the region's result.

        Only then may the whole module lie between the collectives. A residual within it, for one, may not.
        """
        call, events = self.trace.calls[host], [e for e in self.events if is_within(e.scope, host)]
        if not call.inputs or any(value.requires_grad for value in call.inputs[1:]):
            return False
        if sum(event in self.matmuls for event in events) != len(region.entries) + 1:
            return False
        after = {region.exit.outputs[0].storage}
        for event in events[events.index(region.exit) + 1 :]:
            # Sequence parallelism gives these a rank's own tokens, so they must be like dropout.
            is_pointwise = not event.across and event.op not in ("view", "_unsafe_view", "expand")
            reads_more = any(value.storage not in after for value in event.inputs)
            if event.scope != region.exit.scope and (reads_more or not is_pointwise):
                return False
            after.update(value.storage for value in event.outputs)
        before = events[: events.index(region.entries[0])]
        return (
            call.inputs[0].shape == call.outputs[0].shape
            and call.outputs[0].storage in after
            and not any(event.op in DROPOUT_OPS for event in before)
        )

    def guesses(self, region: _Region, whole: Block) -> Iterator[Block]:
        """Yield the block with each likely way to split its matrices, the likeliest first."""
        first, last = (self.events.index(event) for event in (region.entries[0], region.exit))
        others = set(self.events[first:last]).difference(region.inner)
        masks = {value.storage for e in others if e.op in DROPOUT_OPS for value in e.outputs}
        if whole.members and masks - {value.storage for event in region.inner for value in event.inputs}:
            return  # Within a region each rank draws its own masks, but the residual stream's must agree.
        host, closing = join(self.path, whole.host), self.model.get_submodule(region.exit.scope)
        output, width = relative(region.exit.scope, host), widths_of(closing)[0]
        for layouts in product(*(self._layouts(entry, region, width) for entry in region.entries)):
            sizes = [size for layout in layouts for size in layout]
            units = gcd(width, *sizes)
            if whole.heads:
                # Keys that the code repeats before it attends show their true number only by their width.
                per_head = max(width // whole.heads, 1)
                units = gcd(whole.heads, whole.kv_heads, *(max(size // per_head, 1) for size in sizes))
            splits = row_splits(output, closing, units)
            for entry, layout in zip(region.entries, layouts, strict=True):
                segments = (Segment(size, units) for size in layout)
                linear = self.model.get_submodule(entry.scope)
                splits |= column_splits(relative(entry.scope, host), linear, *segments)
            if units > 1 and not any(size % units for size in sizes):
                yield replace(whole, splits=splits, output=output)

    def _layouts(self, entry: Event, region: _Region, width: int) -> list[tuple[int, ...]]:
        """List the ways in which an entry's rows may be fused, each as the sizes of its segments."""
        result = entry.outputs[0]
        size = result.shape[-1]
        layouts = [
            tuple(prod(piece.shape) * size // prod(result.shape) for piece in event.outputs)
            for event in region.inner
            if len(event.outputs) > 1 and not event.is_kernel and event.inputs[0].storage == result.storage
        ]
        if size > width:
            layouts += [(width,) * (size // width), (width, *[(size - width) // 2] * 2)]
        return [layout for layout in dict.fromkeys([*layouts, (size,)]) if sum(layout) == size]


def _made_by(events: list[Event]) -> set[int]:
    """Return the storages that the events allocate, which leaves out views and changes in place."""
    return {
        value.storage
        for event in events
        for value in event.outputs
        if all(value.storage != source.storage for source in event.inputs)
    }


def _common_module(paths: list[str]) -> str:
    levels = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
