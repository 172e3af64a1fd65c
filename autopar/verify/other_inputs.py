"""Batches and single-process gradients for models that do not predict the next token."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from autopar.compat.pytorch import tree_leaves, tree_map
from autopar.config.job import Job
from autopar.models.spec import spec_of
from autopar.parallel.batch import IGNORED
from autopar.parallel.blueprint import Blueprint
from autopar.verify.reference import beside_weights, probe_batch, use_plain_kernels


def other_batch(job: Job, blueprint: Blueprint) -> dict[str, Any]:
    """Makes a batch of `example_inputs_fn`'s, or one whose labels differ from its tokens."""
    spec = spec_of(job)
    if not (spec and spec.example_inputs_fn):
        batch = probe_batch(job, blueprint.vocab_size, is_packed=False)
        return batch | {"labels": batch["labels"].roll(3, 1)}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(job.training.seed)
        batch = dict(spec.example_inputs_fn(job.training.global_batch_size, job.training.seq_len))
        # Examples are often zeros. Rows that are all alike would hide a mix-up of micro-batches.
        return {key: _varied(value) for key, value in batch.items()}


def _varied(value: Any) -> Any:
    is_float = isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 1
    return torch.randn(value.shape) if is_float and (value == 0).all() else value


def probe_loss(output: Any, batch: Mapping[str, Any]) -> Tensor:
    """A mean over the rows that weights each element of the output differently, so that order matters."""
    results = [x for x in tree_leaves(output) if isinstance(x, Tensor) and x.is_floating_point() and x.ndim]
    wanted = (torch.arange(result[0].numel(), device=result.device).sin() for result in results)
    return torch.stack(
        [(x.reshape(len(x), -1) - goal).square().mean() for x, goal in zip(results, wanted, strict=True)]
    ).sum()


def other_backward(
    model: Any, batch: Mapping[str, Any], blueprint: Blueprint, loss_scale: float = 1.0
) -> float:
    """Runs forward and backward on the whole batch at once."""
    use_plain_kernels(model)
    batch = tree_map(partial(beside_weights, model), dict(batch))
    output = model(**batch)
    if blueprint.takes_token_ids:
        labels = batch["labels"].flatten()
        loss = functional.cross_entropy(output.logits.flatten(0, 1).float(), labels, ignore_index=IGNORED)
    else:
        loss = probe_loss(output, batch)
    (loss * loss_scale).backward()
    return loss.item()
