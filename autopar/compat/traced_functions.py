"""Mends two faults by which older releases of `torch.compile` silently lose an autograd function's gradient.

They strike autopar's collectives, and equally a model's own functions and those of kernel libraries.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch._dynamo.exc import unimplemented
from torch._dynamo.variables import higher_order_ops

from autopar.compat.targets import require


@cache
def keep_gradients_of_traced_functions() -> None:
    """Gives this process the behaviour of later releases. Call it before any graph is compiled."""
    # A build from between two releases, such as 2.12.0a0, counts as the earlier one.
    if torch.__version__ < "2.12":
        _return_each_result_once()
    if torch.__version__ < "2.13":
        _run_eagerly_with_a_repeated_input()


def _return_each_result_once() -> None:
    """Dynamo also returns a forward's intermediate tensors, and ignores the gradients of those.

    After an in-place op, or a cast that changes nothing, one of them is the result itself, and autograd sends
    the result's gradient there (pytorch/pytorch#180642).
    """
    require(higher_order_ops, "speculate_subgraph_with_auto_output_flattening")
    speculate = higher_order_ops.speculate_subgraph_with_auto_output_flattening

    def without_aliases(tx: Any, function: Any, args: Any, kwargs: Any, name: str, **options: Any) -> Any:
        if name == "autograd.Function":
            options["filter_aliased_intermediates"] = True
        return speculate(tx, function, args, kwargs, name, **options)

    higher_order_ops.speculate_subgraph_with_auto_output_flattening = without_aliases  # type: ignore[assignment]


def _run_eagerly_with_a_repeated_input() -> None:
    """Of a tensor that is passed twice, Dynamo keeps only one gradient (pytorch/pytorch#181146)."""
    variable = higher_order_ops.AutogradFunctionApplyVariable
    require(variable, "call_function")
    trace = variable.call_function

    def unless_repeated(self: Any, tx: Any, args: Sequence[Any], kwargs: Any) -> Any:
        tensors = [id(arg.as_proxy().node.meta["example_value"]) for arg in args if arg.is_tensor()]
        if len(set(tensors)) < len(tensors):
            unimplemented(
                gb_type="An autograd function is given one tensor twice",
                context="",
                explanation="This release of PyTorch would keep only one of the tensor's gradients.",
                hints=[],
            )
        return trace(self, tx, list(args), kwargs)

    variable.call_function = unless_repeated  # type: ignore[method-assign]
