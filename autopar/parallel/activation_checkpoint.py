"""Activation checkpointing: each layer drops and recomputes its activations as its policy says."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, noop_context_fn

from autopar.compat.hugging_face import scan_functions
from autopar.errors import InputError
from autopar.options.recompute import FULL, NONE, SELECTIVE_BY_OP
from autopar.parallel.module_checkpoint import CHECKPOINTED_MODULES
from autopar.parallel.selective_checkpoint import selective_contexts
from autopar.parallel.state import RuntimeState, wrap_forward


def apply_recompute_policy(layer: nn.Module, index: int, runtime: RuntimeState) -> None:
    """Wraps a layer so that it runs under its recompute policy, with its own micro-batch and dropout seed."""
    plan = runtime.blueprint.plan
    policy = plan.recompute[index]
    # The `context_fn` of each checkpoint around a whole layer. Modules have checkpoints of their own.
    contexts: dict[str, Any] = {
        FULL.name: noop_context_fn,
        SELECTIVE_BY_OP.name: partial(selective_contexts, plan.compile),
    }
    if policy not in (NONE.name, *contexts) and not set(policy.split("+")) <= CHECKPOINTED_MODULES:
        raise InputError(f"accelerator.recompute is {policy}, which autopar's runtime does not implement")

    def run(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batch = runtime.batch  # Other micro-batches run before this one is recomputed.

        def body(*args: Any, **kwargs: Any) -> Any:
            runtime.batch, runtime.layer = batch, index
            runtime.masks_drawn.clear()
            if runtime.blueprint.has_dropout:
                runtime.reseed(0, is_tp_shard=plan.sequence_parallel)
            return forward(*args, **kwargs)

        if policy not in contexts or not torch.is_grad_enabled():
            return body(*args, **kwargs)
        return checkpoint(partial(body, **kwargs), *args, use_reentrant=False, context_fn=contexts[policy])

    wrap_forward(layer, run)


def checkpoint_fallback_scans(layer: nn.Module) -> Callable[..., Any] | None:
    """Returns a wrapper for `wrap_forward` that checkpoints a mixer's scans, or None if it has none.

    Without their kernel packages, Transformers runs scans in plain PyTorch, which would save many times their
    inputs for backward. A kernel is checkpointed too, so that memory does not depend on what is installed.
    """
    scans = scan_functions(layer)

    def run(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        originals = [getattr(source, name) for source, name in scans]
        for (source, name), scan in zip(scans, originals, strict=True):
            setattr(source, name, _checkpointed(scan))
        try:
            return forward(*args, **kwargs)
        finally:
            for (source, name), scan in zip(scans, originals, strict=True):
                setattr(source, name, scan)

    return run if scans else None


def _checkpointed(scan: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(scan)
    def run(*args: Any, **kwargs: Any) -> Any:
        # `checkpoint` saves only positional tensors through autograd, where an outer one can drop them.
        names = [name for name, item in kwargs.items() if isinstance(item, torch.Tensor)]
        tensors, given = [kwargs.pop(name) for name in names], len(args)

        def call(*inputs: Any) -> Any:
            return scan(*inputs[:given], **dict(zip(names, inputs[given:], strict=True)), **kwargs)

        return checkpoint(call, *args, *tensors, use_reentrant=False, preserve_rng_state=False)

    return run
