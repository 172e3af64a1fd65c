"""Compiling each layer, in such a way that all layers of one type share their compiled code.

An MoE block is compiled in pieces: its own forward, with the router and the shared experts, and then the
steps around the experts' matmuls. The matmuls, the collectives and the load balancing run between them.
"""

from collections.abc import Callable, Sequence
from functools import cache
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from autopar.compat.compiler import IN_PROGRAM_ORDER, keep_graphs_stable, mark_rows_dynamic
from autopar.models import anatomy, experts
from autopar.models.blocks import Block
from autopar.modules.linear import LowPrecisionLinear
from autopar.options.module_policies import modules_in
from autopar.options.recompute import NONE, SELECTIVE_BY_OP
from autopar.plan.plan import Plan


def compiled(function: Callable[..., Any], owner: nn.Module, plan: Plan) -> Callable[..., Any]:
    """Compiles a function that belongs to a module, once for all modules of that class."""
    # `selective` keeps every second matmul's output, so their order decides how many bytes it keeps.
    options: Any = IN_PROGRAM_ORDER if SELECTIVE_BY_OP.name in plan.recompute else None
    return torch.compile(_as_function(function, owner), options=options)


def compile_moe(module: nn.Module, block: Block, plan: Plan) -> None:
    """Compiles the pieces of an MoE block. Call it before anything wraps the block's forward."""
    module.__dict__["forward"] = compiled(module.forward, module, plan)
    steps = experts.Steps()
    experts.run_steps_through(
        module.get_submodule(block.experts_path),
        experts.Steps(
            permute=torch.compile(steps.permute),
            activate=_for_any_rows(steps.activate),
            add_bias=_for_any_rows(steps.add_bias),
            combine=torch.compile(steps.combine),
        ),
    )


def _leave_last_matmul_eager(module: nn.Module, block: Block) -> None:
    """Breaks the graph before a block's last linear, so that a recomputation can stop there.

    Backward does not need that matmul's output, but a compiled graph always runs to its end. A linear that
    casts or has adapters stays in the graph, for the sake of its elementwise work.
    """
    linear = module.get_submodule(block.output)
    is_plain = anatomy.is_linear(linear) and not isinstance(linear, LowPrecisionLinear)
    if block.kind != "moe" and is_plain and not any(linear.children()):
        linear.__dict__["forward"] = torch.compiler.disable(linear.forward)


def compile_layer(layer: nn.Module, blocks: Sequence[Block], index: int, plan: Plan) -> None:
    """Compiles the layer's forward. Its graph breaks at each MoE block and each checkpointed module."""
    keep_graphs_stable()
    for module in layer.modules():
        if "forward" in vars(module) and not isinstance(module.forward, FunctionType):
            module.__dict__["forward"] = _as_function(module.forward, module)
    policy = plan.recompute[index]
    recomputed = modules_in(policy)
    for block in blocks:
        if block.kind in recomputed or (block is blocks[-1] and policy != NONE.name and not recomputed):
            _leave_last_matmul_eager(layer.get_submodule(block.host), block)
    for block in (block for block in blocks if block.kind == "moe"):
        # Under ep the experts' rows depend on the routing, and Dynamo traces the grouped kernel in bf16 only.
        moe = layer.get_submodule(block.path)
        for module in {moe, moe.get_submodule(block.experts_path)}:
            # Given a compiled function itself, `disable` would undo its compilation.
            module.__dict__["forward"] = torch.compiler.disable(_as_function(module.forward, module))
    layer.__dict__["forward"] = compiled(layer.forward, layer, plan)


def _for_any_rows(step: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compiles one graph for a step whose first two arguments have a row for each routed token."""
    fused = torch.compile(step)

    def run(rows: Tensor, expert_of_row: Tensor | None, *rest: Any) -> Tensor:
        if len(rows) < 2:  # Dynamo would compile a graph for each of these sizes.
            return step(rows, expert_of_row, *rest)
        mark_rows_dynamic(rows)
        if expert_of_row is not None:
            mark_rows_dynamic(expert_of_row)
        return fused(rows, expert_of_row, *rest)

    return run


def _as_function(function: Callable[..., Any], owner: nn.Module) -> Callable[..., Any]:
    """Wraps a callable in a plain function, whose code is named after the owner's class.

    Dynamo recognises a function by its code, but other callables by identity, so it would compile each layer
    anew. It also keeps graphs and the sizes seen by code, which unlike modules must therefore not share.
    """

    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    forward.__code__ = _renamed(forward.__code__, type(owner).__name__)
    return forward


@cache
def _renamed(code: CodeType, name: str) -> CodeType:
    return code.replace(co_name=name)
