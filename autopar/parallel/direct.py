"""Context parallelism and packing for a forward that attends and counts its positions by itself."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from autopar.errors import AutoparError
from autopar.models import direct
from autopar.models.attention import Attend
from autopar.models.blocks import PositionRead
from autopar.parallel.state import RuntimeState


class Redirection(TorchFunctionMode):
    """Serves one call of a layer, or of the forward outside the layers.

    It sends SDPA to `attend`, and gives the `reads` of the first T positions those that this cp rank holds.
    """

    def __init__(self, reads: Iterable[tuple[Any, ...]], positions: Tensor, attend: Attend | None) -> None:
        super().__init__()
        self.positions, self.attend = positions, attend
        known = [PositionRead(*read) for read in reads]  # A generated modeling file spells plain tuples.
        self.tables = [read for read in known if read.op == "slice"]
        # An arange of a fixed size, such as half a head's width, may equal the length. Their order tells.
        sizes = [read.shape[0] for read in known if read.op == "arange"]
        self.counts_positions = [size == 0 for size in sizes if size in (0, len(positions))]
        self.ranges_seen = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is direct.SDPA and self.attend:
            if (call := direct.attention_call(*args, **kwargs)) is None:
                raise AutoparError(
                    "the model gives its attention a mask or shapes that it did not when traced"
                )
            return self.attend(*call)
        found = direct.prefix_read(func, args, kwargs)
        if found is None or found[1] != len(self.positions):
            return func(*args, **kwargs)
        read = found[0]
        if read in self.tables:
            return args[0].index_select(read.dim, self.positions.to(args[0].device))[args[1]]
        result = func(*args, **kwargs)
        if read.op != "arange" or not self.counts_positions:
            return result
        if self.ranges_seen == len(self.counts_positions):
            raise AutoparError("the model calls arange more often than when traced, so cp cannot place it")
        self.ranges_seen += 1
        return self.positions.to(result, copy=True) if self.counts_positions[self.ranges_seen - 1] else result


def run_redirected(
    runtime: RuntimeState, kind: str, attend: Attend, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Runs a layer of the type `kind`, and redirects its calls if the micro-batch is split or packed."""
    if runtime.mesh.cp.size == 1 and runtime.batch.packed_positions is None:
        return forward(*args, **kwargs)
    # Such reads rule out packing, so all rows have the same positions.
    with Redirection(runtime.blueprint.position_reads.get(kind, ()), runtime.batch.position_ids[0], attend):
        return forward(*args, **kwargs)
