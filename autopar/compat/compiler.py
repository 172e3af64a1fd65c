"""The private parts of `torch.compile`."""

import torch
import torch._dynamo

from autopar.compat.pytorch import TorchDispatchMode

# A forward has a graph for each layer type, with and without gradients, packing and a dynamic length.
_GRAPHS_PER_FUNCTION = 64
# With these options, Inductor runs a graph's matmuls in the order in which the model calls them.
IN_PROGRAM_ORDER = {"reorder_for_peak_memory": False}


class ModeOverCompiledCode(TorchDispatchMode):
    """A mode under which Dynamo still compiles. It sees only the ops that compiled code leaves to ATen."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def keep_graphs_stable() -> None:
    """Makes a recomputation run the graph that its forward ran.

    By default Dynamo tries its newest graph first, which may be a dynamic one that saves other tensors. It
    also stops compiling a function after eight graphs.
    """
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _GRAPHS_PER_FUNCTION)


def mark_rows_dynamic(tensor: torch.Tensor) -> None:
    """Has the first graph serve any number of rows, where Dynamo would wait to see a second number."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
