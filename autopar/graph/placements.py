"""Applies the placements that overrides state to the blocks that the trace found.

An override's `params` say only how a tensor is stored. A block stays tensor-parallel unless all its
matrices are replicated, or the placements of its input and output say that it works on the whole hidden
state or on a sequence shard.
"""

import inspect
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import product
from math import gcd
from typing import Any

from torch import nn

from autopar.config.overrides import BOUNDARIES
from autopar.errors import InputError, suggest
from autopar.graph.records import Parameter
from autopar.models.anatomy import is_linear, output_dim
from autopar.models.blocks import Block, Split, is_within, join, relative, sharded_dim
from autopar.models.experts import is_experts
from autopar.models.localize import read_attr
from autopar.modules.matching import Matched, parameters_named

REPLICATE, PARTIAL, TOKENS, WIDTH = "replicate", "partial", "shard(1)", "shard(2)"
_HIDDEN_NAMES = ("hidden_states", "input", "output", "x", "logits", "0")


@dataclass
class Placements:
    """Applies the stated placements while the graph is read, and collects the axes that they rule out."""

    model: nn.Module
    matched: dict[str, Matched]
    unsupported: dict[str, str] = field(default_factory=dict)
    needs_sequence_parallel: str | None = None
    insists_on_split: set[str] = field(default_factory=set)
    stored: dict[str, str] = field(default_factory=dict)  # by parameter name

    def __post_init__(self) -> None:
        for (name, axis), placement in self._stated_params().items():
            where = f"an override places {name} as {placement} on {axis}"
            is_expert = is_experts(self.model.get_submodule(name.rpartition(".")[0]))
            if placement == PARTIAL:
                raise InputError(f"{where}, but a parameter is never a partial sum; shard or replicate it")
            if axis == "tp":
                self.stored[name] = placement
            elif axis == "ep" and is_expert and placement == REPLICATE:
                self.unsupported["ep"] = where
            elif placement != ("shard(0)" if axis == "ep" and is_expert else REPLICATE):
                raise InputError(
                    f"{where}; only experts lie on ep, by dim 0, and zero_stage shards over dp and cp"
                )

    def _stated_params(self) -> dict[tuple[str, str], str]:
        """Return the placement of each parameter on each axis.

        A later entry wins. The globs within one entry have no order, so they must agree.
        """
        stated = [(path, *item) for path, found in self.matched.items() for item in found.params]
        placements: dict[tuple[str, str], str] = {}
        globs: dict[tuple[int, str, str], str] = {}
        for path, entry, glob, by_axis in sorted(stated, key=lambda item: item[1]):
            for name, (axis, written) in product(self._parameters_named(path, glob), by_axis.items()):
                where = f"an override places {name} as {written} on {axis}"
                placement = _positive(written, self.model.get_parameter(name).ndim, where)
                if (other := globs.get((entry, name, axis))) and placements[name, axis] != placement:
                    raise InputError(
                        f"{where} by params {glob!r}, and as {placements[name, axis]} by {other!r}; "
                        "move the one that should win to a later entry"
                    )
                placements[name, axis], globs[entry, name, axis] = placement, glob
        return placements

    def _parameters_named(self, path: str, glob: str) -> list[str]:
        module = self.model.get_submodule(path)
        if names := parameters_named(module, glob):
            return [join(path, name) for name in names]
        own = dict(module.named_parameters())
        raise InputError(f"an override's params name {glob!r}, which {path} lacks; {suggest(glob, own)}")

    def with_storage(self, prefix: str, parameters: tuple[Parameter, ...]) -> tuple[Parameter, ...]:
        def placed(parameter: Parameter) -> Parameter:
            stated = self.stored.get(join(prefix, parameter.name), "")
            derived = f"shard({parameter.split.dim})" if parameter.split else REPLICATE
            return replace(parameter, storage="" if stated == derived else stated)

        return tuple(map(placed, parameters))

    def is_stated(self, path: str) -> bool:
        """Whether an override places a module at or within `path`, or a parameter within it."""
        keys = (*BOUNDARIES, "tp_divide_attrs", "region_dispatch")
        placed = [own for own, found in self.matched.items() if any(map(found.fields.get, keys))]
        return any(is_within(name, path) for name in (*placed, *self.stored))

    def blocks(self, layer_path: str, blocks: list[Block]) -> list[Block]:
        by_path = {join(layer_path, block.path): block for block in blocks}
        for path in (path for path in self.matched if is_within(path, layer_path)):
            fields = self.matched[path].fields
            edges = {name: self._edge(path, name) for name in BOUNDARIES if name in fields}
            owner = next((own for own in by_path if is_within(path, own)), None)
            is_around = any(is_within(own, path) for own in by_path) or path == layer_path
            if (
                owner is None
                and not is_around
                and (edges.get("out_src") == PARTIAL or edges.get("in_dst") == REPLICATE)
            ):
                owner = path
                by_path[path] = Block(relative(path, layer_path), "other")
            if owner == path:
                by_path[path] = self._at_block(path, by_path[path], edges)
            elif owner:
                by_path[owner] = self._inside_block(path, owner, by_path[owner], edges)
            else:
                self._on_stream(path, edges)
            if fields.get("tp_divide_attrs") or fields.get("region_dispatch"):
                if owner is None:
                    raise InputError(
                        f"tp_divide_attrs and region_dispatch need a block that tp splits, not {path}"
                    )
                by_path[owner] = self._with_options(path, owner, by_path[owner])
        return [
            _whole(block) if self._is_replicated(path, block) else block for path, block in by_path.items()
        ]

    def _is_replicated(self, path: str, block: Block) -> bool:
        if block.members:  # No override places an inline block.
            return False
        matrices = [name for name in block.splits if self.model.get_parameter(join(path, name)).ndim > 1]
        return bool(matrices) and all(self.stored.get(join(path, name)) == REPLICATE for name in matrices)

    def _edge(self, path: str, edge: str) -> str | None:
        """Return the tp placement stated for the hidden state at one boundary.

        Other tensors must be replicated.
        """
        arguments = list(inspect.signature(type(self.model.get_submodule(path)).forward).parameters)[1:]
        found, stated = None, self.matched[path].fields[edge]
        # Results have no names of their own, so the first that is listed is the hidden state.
        own = [name for name in stated if not name.isdecimal()] if edge.startswith("out") else arguments
        for name, by_axis in stated.items():
            where = f"an override's {edge} places {name} of {path}"
            if name not in (*_HIDDEN_NAMES, *own[:1]):
                if edge.startswith("in") and name not in arguments:
                    raise InputError(f"{where}, which is no argument of it; {suggest(name, arguments)}")
                if by_axis.get("tp", REPLICATE) != REPLICATE:
                    raise InputError(f"{where} as {by_axis['tp']}, but tp can place only the hidden state")
                continue
            for axis, placement in by_axis.items():
                placement = _positive(placement, 3, where)
                if axis == "tp":
                    found = placement
                elif placement != {"dp": "shard(0)", "cp": TOKENS, "ep": REPLICATE}[axis]:
                    self.unsupported[axis] = f"{where} as {placement} on {axis}"
        return found

    def _on_stream(self, path: str, edges: dict[str, str | None]) -> None:
        for edge, placement in edges.items():
            where = f"an override's {edge} of {path} is {placement}"
            if placement == TOKENS:
                self.needs_sequence_parallel = where
            elif placement == REPLICATE:
                self.unsupported["sequence_parallel"] = where
            elif placement:
                raise InputError(f"{where}, but between blocks the hidden state is replicate or {TOKENS}")

    def _at_block(self, path: str, block: Block, edges: dict[str, str | None]) -> Block:
        self._on_stream(path, {edge: edges.get(edge) for edge in ("in_src", "out_dst")})
        entering, leaving = edges.get("in_dst"), edges.get("out_src")
        if entering == TOKENS:
            if block.kind not in ("mlp", "other"):
                raise InputError(
                    f"an override's in_dst of {path} is {TOKENS}, but {block.kind} needs every token"
                )
            self.needs_sequence_parallel = f"an override's in_dst of {path} is {TOKENS}"
            block = replace(_whole(block), on_own_tokens=True)
        elif entering not in (None, REPLICATE):
            raise InputError(
                f"an override's in_dst of {path} is {entering}; a block takes replicate or {TOKENS}"
            )
        elif leaving == PARTIAL and not block.splits:
            block = self._split_as_stated(path, block)
        is_split = bool(block.splits) and not self._is_replicated(path, block)
        given = TOKENS if block.on_own_tokens else PARTIAL if is_split else REPLICATE
        if leaving not in (None, given):
            raise InputError(
                f"an override's out_src of {path} is {leaving}, but with its params it gives {given}, "
                "so the result would be wrong; change out_src or params"
            )
        if leaving == PARTIAL:
            self.insists_on_split.add(path)
        return block

    def _split_as_stated(self, path: str, block: Block) -> Block:
        module = self.model.get_submodule(path)
        stated = (
            (name, self.stored.get(join(path, name), REPLICATE)) for name, _ in module.named_parameters()
        )
        dims = {name: dim for name, placement in stated if (dim := sharded_dim(placement)) is not None}
        outputs = []
        for name, child in ((name, child) for name, child in module.named_modules() if is_linear(child)):
            if dims.get(join(name, "weight")) == 1 - output_dim(child):
                outputs.append(name)
            elif join(name, "weight") in dims and child.bias is not None:
                dims[join(name, "bias")] = 0
        if len(outputs) != 1 or not outputs[0]:
            raise InputError(
                f"an override's out_src of {path} is partial, so its params must shard exactly one linear "
                "inside it along its inputs, and those before that along their outputs"
            )
        sizes = {name: module.get_parameter(name).shape[dim] for name, dim in dims.items()}
        counts = [read_attr(module, name) for name in self.matched[path].fields.get("tp_divide_attrs", ())]
        units = reduce(
            gcd, [*sizes.values(), *(count for count in counts if isinstance(count, int))], block.heads
        )
        splits = {name: Split.plain(dim, sizes[name], units) for name, dim in dims.items()}
        return replace(
            block, splits=splits, output=outputs[0], kind="mlp" if block.kind == "other" else block.kind
        )

    def _inside_block(self, path: str, owner: str, block: Block, edges: dict[str, str | None]) -> Block:
        """Check the placements of a module inside a block.

        If it needs the full width, the block is not split.
        """
        module: Any = self.model.get_submodule(path)
        split = block.splits.get(join(relative(path, owner), "weight"))
        derived: dict[str, tuple[str, ...]]
        if not (split and is_linear(module)):
            derived = dict.fromkeys(BOUNDARIES, (REPLICATE,))
        elif split.dim == output_dim(module):
            derived = {
                "in_src": (REPLICATE, TOKENS),
                "in_dst": (REPLICATE,),
                "out_src": (WIDTH,),
                "out_dst": (WIDTH,),
            }
        else:
            derived = {
                "in_src": (WIDTH,),
                "in_dst": (WIDTH,),
                "out_src": (PARTIAL,),
                "out_dst": (REPLICATE, TOKENS),
            }
        for edge, placement in edges.items():
            if placement is None or placement in derived[edge]:
                self._on_stream(path, {edge: placement} if len(derived[edge]) > 1 else {})
            elif placement == REPLICATE and edge != "out_src":
                block = _whole(block)
            elif self.stored.get(join(path, "weight")) != REPLICATE or placement != REPLICATE:
                raise InputError(
                    f"an override's {edge} of {path} is {placement}, but its neighbours in {owner} work with "
                    f"{' or '.join(derived[edge])}; state that, or place the whole block"
                )
        return block

    def _with_options(self, path: str, owner: str, block: Block) -> Block:
        fields, module = self.matched[path].fields, self.model.get_submodule(path)
        for name in fields.get("tp_divide_attrs", ()):
            if type(read_attr(module, name)) is not int:
                counts = [key for key, value in vars(module).items() if type(value) is int]
                raise InputError(
                    f"tp_divide_attrs names {name!r}, no whole number of {path}; {suggest(name, counts)}"
                )
            attrs = (*block.divide_attrs, join(relative(path, owner), name))
            counted = (
                (*block.divided_counts, read_attr(module, name))
                if attrs[-1] not in attrs[:-1]
                else block.divided_counts
            )
            block = replace(block, divide_attrs=tuple(dict.fromkeys(attrs)), divided_counts=counted)
        if fields.get("region_dispatch"):
            is_plain = all(len(split.segments) == 1 for split in block.splits.values())
            if path != owner or block.kind not in ("mlp", "attention") or not is_plain or block.handler:
                raise InputError(
                    f"region_dispatch needs a whole attention or MLP without fused weights, "
                    f"which {path} is not: a DTensor cannot describe its shards"
                )
            block = replace(block, on_dtensors=True)
        self.insists_on_split.add(owner)
        return block

    def check_confirmed(self, layer_path: str, blocks: list[Block]) -> None:
        for path in (join(layer_path, block.path) for block in blocks if not block.splits):
            if path in self.insists_on_split:
                raise InputError(
                    f"with the overrides of {path}, its ranks' shares do not add up to its result; "
                    "check its params, that its linears are called, and that tp_divide_attrs names just "
                    "what counts its heads or width"
                )

    def ends(self, layer_paths: list[str], head_path: str | None) -> None:
        for path, found in self.matched.items():
            if any(is_within(path, layer) for layer in layer_paths):
                continue
            if found.fields.get("tp_divide_attrs") or found.fields.get("region_dispatch"):
                raise InputError(f"tp_divide_attrs and region_dispatch need a block of a layer, not {path}")
            for edge, placement in (
                (edge, self._edge(path, edge)) for edge in BOUNDARIES if edge in found.fields
            ):
                where = f"an override's {edge} of {path} is {placement}"
                if path == head_path and edge == "out_dst" and placement == REPLICATE:
                    self.unsupported["loss_parallel"] = where
                elif placement == TOKENS:
                    self.needs_sequence_parallel = where
                elif placement not in (None, REPLICATE, WIDTH if path == head_path else PARTIAL) or (
                    placement != REPLICATE and placement and edge.startswith("in")
                ):
                    raise InputError(f"{where}, which the modules beside it cannot work with; use replicate")


def _whole(block: Block) -> Block:
    return replace(
        block, splits={}, output="", divide_attrs=(), resizes=(), divided_counts=(), on_dtensors=False
    )


def _positive(placement: str, dims: int, where: str) -> str:
    if (dim := sharded_dim(placement)) is None:
        return placement
    if not -dims <= dim < dims:
        raise InputError(f"{where}, but it has only {dims} dims")
    return f"shard({dim % dims})"
