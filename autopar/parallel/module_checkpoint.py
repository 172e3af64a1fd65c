"""Recomputation by module: a checkpoint around each of the named modules of a layer."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from autopar.models import anatomy, attention, experts
from autopar.models.blocks import Block
from autopar.options.module_policies import modules_in
from autopar.parallel.compiling import compiled
from autopar.parallel.state import RuntimeState
from autopar.plan.recomputing import is_compiled, shared_experts_in

CHECKPOINTED_MODULES = frozenset({"core_attn", "layernorm", "mlp", "moe", "moe_act", "shared_experts"})


def checkpoint_modules(layer: nn.Module, index: int, runtime: RuntimeState) -> None:
    """Applies the layer's policy if it is by module. Call it after the layer is split, before compiling."""
    blueprint = runtime.blueprint
    plan, blocks = blueprint.plan, blueprint.blocks[blueprint.layers[index].kind]
    names = modules_in(plan.recompute[index])

    def checkpointed(function: Callable[..., Any], module: nn.Module, compiles: bool) -> Callable[..., Any]:
        run = partial(_run, runtime, module, compiled(function, module, plan) if compiles else function)
        # Dynamo would drop the checkpoint's replay of the runtime state, so the graph breaks here.
        return torch.compiler.disable(run) if plan.compile else run

    def wrap(module: nn.Module, compiles: bool) -> None:
        module.__dict__["forward"] = checkpointed(module.forward, module, compiles)

    for block in blocks:
        module, compiles = layer.get_submodule(block.host), plan.compile and is_compiled(block)
        if block.kind in names:
            wrap(module, compiles and block.kind != "moe")  # An MoE block's pieces are compiled already.
        elif block.kind == "moe":
            if "moe_act" in names and block.experts_path:
                experts.activate_through(module.get_submodule(block.experts_path), _run_activation)
            if "shared_experts" in names:
                for name in shared_experts_in(name for name, _ in module.named_parameters()):
                    wrap(module.get_submodule(name), compiles)
        elif block.kind == "attention" and "core_attn" in names:
            for part in module.modules():
                attention.attend_through(part, checkpointed(vars(part)["_autopar_attend"], part, compiles))
    if "layernorm" in names and not plan.compile:  # A compiled norm keeps only its input as it is.
        for norm in _norms_between(layer, blocks):
            wrap(norm, False)


def _norms_between(module: nn.Module, blocks: tuple[Block, ...]) -> Iterator[nn.Module]:
    for path, part in module.named_modules():
        if anatomy.is_norm(part) and not any(block.holds(path) for block in blocks):
            yield part


def _run_activation(activate_and_project: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """The recomputation stops once the matmul's inputs are rebuilt, so the matmul does not run again."""
    return checkpoint(activate_and_project, rows, use_reentrant=False)


def _run(
    runtime: RuntimeState, module: nn.Module, function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Calls `function` in a checkpoint, whose recomputation finds the runtime as the forward found it."""
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    state = runtime.batch, runtime.layer
    masks_drawn = Counter(runtime.masks_drawn)
    # Under tp, a block's forward hides some parameters behind this rank's views, but only while it runs.
    views = [
        (part, shown)
        for part in module.modules()
        if (shown := {name: item for name, item in vars(part).items() if isinstance(item, Tensor)})
    ]
    # `checkpoint` finds the device's generator, and watches for writes, only among positional tensors.
    names = [name for name, item in kwargs.items() if isinstance(item, Tensor)]
    tensors, given = [kwargs.pop(name) for name in names], len(args)

    def body(*inputs: Any) -> Any:
        runtime.batch, runtime.layer = state
        runtime.masks_drawn = Counter(masks_drawn)
        own_args, own_kwargs = inputs[:given], kwargs | dict(zip(names, inputs[given:], strict=True))
        if getattr(module, "jitter_noise", 0):  # The block then scales its input in place.
            own_args, own_kwargs = anatomy.map_hidden_input(Tensor.clone, own_args, own_kwargs)
        with ExitStack() as stack:
            for part, shown in views:
                stack.enter_context(_showing(part, shown))
            return function(*own_args, **own_kwargs)

    return checkpoint(body, *args, *tensors, use_reentrant=False)


@contextmanager
def _showing(module: nn.Module, views: dict[str, Tensor]) -> Iterator[None]:
    absent = views.keys() - vars(module).keys()
    vars(module).update({name: views[name] for name in absent})
    try:
        yield
    finally:
        for name in absent:
            vars(module).pop(name, None)
