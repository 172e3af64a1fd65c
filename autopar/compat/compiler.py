"""The private parts of `torch.compile`."""

import torch
import torch._dynamo
import torch._functorch.config
from torch._ops import HigherOrderOperator

from autopar.compat.pytorch import TorchDispatchMode

# A forward has a graph for each layer type, with and without gradients, packing and a dynamic length.
_GRAPHS_PER_FUNCTION = 64
# With these options, Inductor runs a graph's matmuls in the order in which the model calls them.
IN_PROGRAM_ORDER = {"reorder_for_peak_memory": False}


class ModeOverCompiledCode(TorchDispatchMode):
    """A mode under which Dynamo still compiles. It sees only the ops that compiled code leaves to ATen."""

    # A graph with a checkpoint inside wraps its random ops, SDPA among them, in such an operator.
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def is_higher_order(op: object) -> bool:
    """Whether the op runs another that it is given. It then has no schema."""
    return isinstance(op, HigherOrderOperator)


def keep_graphs_stable() -> None:
    """Makes a recomputation run the graph that its forward ran, with the same random numbers.

    By default Dynamo tries its newest graph first, which may be a dynamic one that saves other tensors. It
    also stops compiling a function after eight graphs. On a GPU, dropout in a checkpoint within a graph draws
    from generators of the graph's own, which no seed and no checkpoint around the graph resets.
    """
    torch._functorch.config.graphsafe_rng_functionalization = False
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _GRAPHS_PER_FUNCTION)


def mark_rows_dynamic(tensor: torch.Tensor) -> None:
    """Has the first graph serve any number of rows, where Dynamo would wait to see a second number."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
