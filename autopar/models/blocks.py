"""Describes how tp splits the blocks of a layer, along their heads or their width. It imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from math import gcd
from typing import NamedTuple


@dataclass(frozen=True)
class Segment:
    """A run of `size` rows that holds `units` indivisible units, such as heads.

    With fewer units than ranks, a `shared` segment gives one unit to several ranks (KV heads).
    """

    size: int
    units: int
    shared: bool = False


@dataclass(frozen=True)
class Split:
    """How tp splits a parameter: the dim, and its segments in order.

    Each rank takes a part of every segment.
    """

    dim: int
    segments: tuple[Segment, ...]

    @classmethod
    def plain(cls, dim: int, size: int, units: int) -> "Split":
        """A split of one segment."""
        return cls(dim, (Segment(size, units),))


@dataclass(frozen=True)
class MixerSharding:
    """What a handler shards in a mixer, for the cost model and the runtime alike.

    `splits` is by parameter name within the mixer; what it leaves out is replicated. `output` is
    the row-wise linear whose result is summed over the ranks.
    """

    splits: Mapping[str, Split]
    output: str
    divide_attrs: tuple[str, ...] = ()


class Resize(NamedTuple):
    """A call in a block's forward that states sizes of a tensor which tp splits (see resizing.py).

    Sizes are the unsplit block's. A 0 stands for one that varies with the batch or the length.
    """

    op: str  # reshape, expand, unflatten, split or slice
    shape: tuple[int, ...]  # of the input
    dim: int  # the input's split dim
    sizes: tuple[int, ...]  # the result's shape, the sizes of the pieces, or the slice's bounds
    at: int = 0  # the result's split dim, within `sizes`


class PositionRead(NamedTuple):
    """A call by which a forward of the user's own takes the first positions (see direct.py)."""

    op: str  # arange or slice
    shape: tuple[int, ...]  # The table's; or the arange's, where 0 stands for the sequence's length.
    dim: int = 0  # The table's dim of positions.


@dataclass(frozen=True)
class Block:
    """A part of a layer, such as attention or an MLP, that tp splits or replicates as a whole.

    Most blocks are a module. An inline block shares a module's forward with other work, as linears that
    sit directly in the layer do. Its `path` is then that of its last linear.
    """

    path: str
    kind: str  # attention, mlp, moe, mixer or other
    splits: dict[str, Split] = field(default_factory=dict)  # empty: every tp rank computes all of it
    output: str = ""  # the module whose result is a partial sum; "" is the block itself
    divide_attrs: tuple[str, ...] = ()
    handler: str | None = None
    heads: int = 0
    kv_heads: int = 0
    experts: int = 0
    experts_path: str = ""  # set when the experts run on autopar's kernel, which ep needs
    top_k: int = 0
    resizes: tuple[Resize, ...] = ()
    entries: tuple[str, ...] = ()  # the linears that read its input, if nothing else does
    # Only inline blocks have these. The paths are within the layer.
    inline_in: str = ""  # the module whose forward runs it
    members: tuple[str, ...] = ()  # its linears, and the modules between them
    # Only overrides set these.
    divided_counts: tuple[int, ...] = ()  # the values of the attributes that they add to divide_attrs
    on_own_tokens: bool = False  # It is replicated over tp, and runs on each rank's sequence shard.
    on_dtensors: bool = False

    @property
    def host(self) -> str:
        """The module whose forward runs the block. `splits` and `output` are named within it."""
        return self.inline_in if self.members else self.path

    @property
    def modules(self) -> tuple[str, ...]:
        return self.members or (self.path,)

    def holds(self, path: str) -> bool:
        """Whether a module or a parameter, named within the layer, belongs to the block."""
        return any(is_within(path, module) for module in self.modules)

    def allows(self, ranks: int) -> bool:
        segments = [segment for split in self.splits.values() for segment in split.segments]
        counts = (self.heads, *self.divided_counts)
        return all(count % ranks == 0 for count in counts) and all(
            s.units % ranks == 0 or (s.shared and ranks % s.units == 0) for s in segments
        )

    @property
    def units(self) -> int:
        """The number of indivisible units in the block. Every legal tp size divides it."""
        counts = [s.units for split in self.splits.values() for s in split.segments if not s.shared]
        return reduce(gcd, (*counts, *self.divided_counts), self.heads)


def spans_of(split: Split, rank: int, ranks: int) -> list[tuple[int, int]]:
    """Return the start and length of a rank's part of each segment.

    Where the ranks do not divide a vocabulary, the last ones get fewer rows.
    """
    spans, start = [], 0
    for segment in split.segments:
        ways = min(ranks, segment.units) if segment.shared else ranks
        length = -(-segment.size // ways)
        offset = min(rank * ways // ranks * length, segment.size)
        spans.append((start + offset, min(length, segment.size - offset)))
        start += segment.size
    return spans


def divided(split: Split, ranks: int) -> Split:
    """Return the split that describes one rank's shard."""
    return Split(split.dim, tuple(Segment(s.size // ranks, s.units // ranks) for s in split.segments))


def sharded_dim(placement: str) -> int | None:
    """Return the N of `shard(N)`, or None for any other placement."""
    return int(placement[len("shard(") : -1]) if placement.startswith("shard") else None


def join(*parts: str) -> str:
    return ".".join(part for part in parts if part)


def is_within(path: str, ancestor: str) -> bool:
    return not ancestor or path == ancestor or path.startswith(ancestor + ".")


def relative(path: str, ancestor: str) -> str:
    return path[len(ancestor) :].lstrip(".")
