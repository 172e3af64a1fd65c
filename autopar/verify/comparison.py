"""Comparing the loss, gradients and gradient norm of real ranks with those of one plain process."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autopar.codegen.modeling import Modeling
from autopar.codegen.render import render
from autopar.config.job import Job
from autopar.launch.starting import run_ranks
from autopar.models import lora
from autopar.models.blocks import join
from autopar.models.images import takes_images
from autopar.modules.entries import entries_in_force, replacement_of
from autopar.parallel.apply import build_parallel_model, fill
from autopar.parallel.blueprint import Blueprint, blueprint_of
from autopar.parallel.model import internals_of
from autopar.parallel.modifying import modify
from autopar.plan.workload import workload_of
from autopar.verify.images import image_batches
from autopar.verify.other_inputs import other_backward, other_batch, probe_loss
from autopar.verify.reference import plain_backward, probe_batch, probe_model, without_dropout
from autopar.weights import nf4
from autopar.weights.gather import gather_whole
from autopar.weights.lora import initialise_adapters

_TIMEOUT_S = 300
# Some gradients are zero but for rounding, such as a key bias's; they are judged against this
# share of the model's largest.
_NEGLIGIBLE = 1e-3


@dataclass(frozen=True)
class _Outcome:
    loss: float
    norm: float
    gradients: dict[str, Tensor]


def compare(job: Job) -> dict[str, float]:
    """Returns the relative errors of the loss, the norm and each gradient, at their worst over the batches.

    The job must be small. One batch is padded; another is packed, where the model allows that.
    """
    return compare_all([job])[0]


def compare_all(jobs: list[Job]) -> list[dict[str, float]]:
    """As `compare`, on ranks that start once. The jobs must all need the same number of them."""
    blueprints = [blueprint_of(workload_of(job), in_own_loop=True) for job in jobs]
    cases = [(job, probe_batches(job, blueprint)) for job, blueprint in zip(jobs, blueprints, strict=True)]
    found = run_ranks(_on_ranks, blueprints[0].plan.devices, cases, timeout_s=_TIMEOUT_S)[0]
    return [_worst_errors(*case, outcomes) for case, outcomes in zip(cases, found, strict=True)]


def probe_batches(job: Job, blueprint: Blueprint) -> list[dict[str, Tensor]]:
    if takes_images(job):
        return image_batches(job, probe_batch(job, blueprint.vocab_size, is_packed=False))
    if not blueprint.predicts_next_token:
        return [other_batch(job, blueprint)]
    kinds = (False,) if blueprint.packing_refusal else (False, True)
    return [probe_batch(job, blueprint.vocab_size, is_packed=is_packed) for is_packed in kinds]


def _worst_errors(job: Job, batches: list[dict[str, Tensor]], found: list[_Outcome]) -> dict[str, float]:
    errors: dict[str, float] = {}
    for batch, outcome in zip(batches, found, strict=True):
        for name, error in _errors(_plain(job, batch), outcome, 2 if is_lossy(job) else math.inf).items():
            errors[name] = max(errors.get(name, 0.0), error if math.isfinite(error) else math.inf)
    return errors


def _on_ranks(cases: list[tuple[Job, list[dict[str, Tensor]]]]) -> list[list[_Outcome]]:
    return [_on_rank(job, batches) for job, batches in cases]


def _on_rank(job: Job, batches: list[dict[str, Tensor]]) -> list[_Outcome]:
    blueprint = blueprint_of(workload_of(job), in_own_loop=True)
    if job.codegen:  # so that the generator is checked too; a twin has no bundle of its own
        blueprint = Modeling(render(job, blueprint)).blueprint(job)
    parallel = build_parallel_model(job, blueprint)
    fill(parallel, probe_model(job))
    initialise_adapters(internals_of(parallel).shards, job.training.seed, is_probe=True)
    for stage in internals_of(parallel).stages:
        without_dropout(stage)
    outcomes = []
    own_loss: dict[str, Any] = {} if blueprint.takes_token_ids else {"loss_fn": probe_loss, "group_size": 1}
    for batch in batches:
        loss, norm = parallel.forward_backward(batch, **own_loss), parallel.clip_grad_norm(None)
        gradients = [
            replace(s, tensor=s.tensor.grad)
            for s in internals_of(parallel).shards
            if s.tensor.grad is not None
        ]
        outcomes.append(_Outcome(loss, norm, gather_whole(gradients)))
        for parameter in parallel.parameters():
            parameter.grad = None
    return outcomes


def _plain(job: Job, batch: dict[str, Tensor]) -> _Outcome:
    model, entries = probe_model(job), entries_in_force(job, workload_of(job).conditions)
    moved, blueprint = (
        modify(model, job, entries, only_lossy=True),
        blueprint_of(workload_of(job), in_own_loop=True),
    )
    without_dropout(model)  # That of the adapters.
    # The graph names a weight as the ranks do, after users' code has moved it.
    quantized = {
        join(layer.path, name)
        for layer in blueprint.layers
        for name in blueprint.quantized.get(layer.kind, ())
    }
    if quantized and entries:
        originals = modify(probe_model(job), job, entries)
        quantized = {originals.get(name, name) for name in quantized}
    for name, parameter in model.named_parameters():
        if moved.get(plain := lora.plain_name(name), plain) in quantized:
            parameter.data = nf4.rounded(parameter.data)
        if lora.is_adapter(name):
            parameter.data = lora.first_values(name, tuple(parameter.shape), job.training.seed, is_probe=True)
    if blueprint.predicts_next_token:
        loss = plain_backward(model, batch, blueprint.stops_after)
    else:
        loss = other_backward(model, batch, blueprint)
    gradients = {moved.get(name, name): p.grad for name, p in model.named_parameters() if p.grad is not None}
    return _Outcome(loss, float(torch.nn.utils.get_total_norm(gradients.values())), gradients)


def is_lossy(job: Job) -> bool:
    entries = entries_in_force(job, workload_of(job).conditions)
    return any(replacement.lossy for entry in entries if (replacement := replacement_of(job, entry)))


def _errors(expected: _Outcome, found: _Outcome, order: float) -> dict[str, float]:
    """Returns relative errors in the vector norm of this `order`.

    Lossy jobs use the 2-norm, as the least change makes a narrow format round single elements differently.
    """
    size = partial(torch.linalg.vector_norm, ord=order)
    floor = _NEGLIGIBLE * max(float(size(gradient)) for gradient in expected.gradients.values())
    errors = {}
    for name in expected.gradients | found.gradients:
        wanted, got = (outcome.gradients.get(name, torch.zeros(())) for outcome in (expected, found))
        errors[name] = float(size(got - wanted) / size(wanted).clamp(min=floor))
    return errors | {
        "the loss": abs(found.loss - expected.loss) / expected.loss,
        "the gradient norm": abs(found.norm - expected.norm) / expected.norm,
    }
