"""Where one rank's part of a tensor lies in the unmodified model's tensor."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, product

import torch
from torch import Tensor

Spans = tuple[tuple[int, int], ...]  # Starts and lengths along one dim, in the order of their storage.
Index = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class Shard:
    """One rank's part of a tensor, with its position in the whole tensor."""

    name: str  # in the unmodified model; for a tied parameter, the first of its names
    shape: tuple[int, ...]  # of the whole tensor
    tensor: Tensor  # a parameter, a buffer, a gradient or an optimizer state
    spans: tuple[Spans, ...]  # for each dim
    is_primary: bool = True  # True on exactly one of the ranks and stages that hold these elements.

    @classmethod
    def whole(cls, name: str, tensor: Tensor, is_primary: bool = True) -> "Shard":
        return cls(
            name, tuple(tensor.shape), tensor, tuple(((0, size),) for size in tensor.shape), is_primary
        )

    @property
    def local(self) -> Tensor:
        """This rank's elements as a plain tensor. Writing to it changes the shard."""
        return local_of(self.tensor)

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(sum(length for _, length in spans) for spans in self.spans)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the values that `read` returns."""
        return self.tensor.dtype

    def read(self, index: Index) -> Tensor:
        """Returns a block of this rank's elements."""
        return self.local[index]

    def write(self, index: Index, values: Tensor) -> None:
        self.local[index].copy_(values)

    def boxes(self) -> Iterator[tuple[Index, Index]]:
        """Yields each contiguous block that the rank holds: its index in the whole, and in `local`."""
        by_dim = [
            [
                (slice(start, start + length), slice(stop - length, stop))
                for (start, length), stop in zip(
                    spans, accumulate(length for _, length in spans), strict=True
                )
                if length
            ]
            for spans in self.spans
        ]
        for box in product(*by_dim):
            yield tuple(whole for whole, _ in box), tuple(local for _, local in box)


@dataclass(frozen=True, eq=False)
class EncodedShard(Shard):
    """A shard whose `tensor` holds codes. Its values are in fp32, and only `read` and `write` reach them."""

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32


def local_of(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def narrowed(spans: Spans, start: int, length: int) -> Spans:
    """Returns the spans that hold the stored elements from `start` to `start + length`."""
    kept = []
    for origin, size in spans:
        first, stop = max(start, 0), min(start + length, size)
        if first < stop:
            kept.append((origin + first, stop - first))
        start -= size
    return tuple(kept)
