"""Where one rank's part of a tensor lies in the unmodified model's tensor."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, product

from torch import Tensor
from torch.distributed.tensor import DTensor

Spans = tuple[tuple[int, int], ...]  # starts and lengths along one dim, in the order that they are stored
Index = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class Shard:
    name: str  # in the unmodified model; for a tied parameter, the first of its names
    shape: tuple[int, ...]  # of the whole tensor
    tensor: Tensor  # a parameter, a buffer, a gradient or an optimizer state
    spans: tuple[Spans, ...]  # for each dim
    is_primary: bool = True  # of the ranks and stages that hold these elements, exactly one

    @classmethod
    def whole(cls, name: str, tensor: Tensor, is_primary: bool = True) -> "Shard":
        return cls(
            name, tuple(tensor.shape), tensor, tuple(((0, size),) for size in tensor.shape), is_primary
        )

    @property
    def local(self) -> Tensor:
        """A view that may be written to."""
        return local_of(self.tensor)

    def boxes(self) -> Iterator[tuple[Index, Index]]:
        """Each block's index in the whole tensor, and in `local`."""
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


def local_of(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def narrowed(spans: Spans, start: int, length: int) -> Spans:
    """The spans of the stored elements `start` to `start + length`."""
    kept = []
    for origin, size in spans:
        first, stop = max(start, 0), min(start + length, size)
        if first < stop:
            kept.append((origin + first, stop - first))
        start -= size
    return tuple(kept)
