"""Comparing the loss, gradients and gradient norm of real ranks with those of one plain process."""

import math
import os
from collections.abc import Callable, Iterable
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
from autopar.models.build import DTYPES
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
from autopar.verify.rounding import DRAWS, LOSS, NORM, Judged, limits_from
from autopar.verify.verification import LOSSY_TOLERANCE, TOLERANCE
from autopar.weights import nf4
from autopar.weights.gather import gather_whole
from autopar.weights.lora import initialise_adapters
from autopar.weights.ranks import own_rank

TIMEOUT_S = 300
# Some gradients are zero but for rounding, such as a key bias's; they are judged against this
# share of the model's largest.
_NEGLIGIBLE, _NEGLIGIBLE_IN_16_BITS = 1e-3, 1e-2
_FP16_LOSS_SCALE = 1024.0  # It keeps a twin's gradients clear of both ends of fp16's range.
_HOST = torch.device("cpu")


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
    return [_worst_errors(*case) for case in _on_cpu_ranks(jobs)]


def judge_all(jobs: list[Job], device: str | None = None) -> list[dict[str, Judged]]:
    """Returns each job's errors with their limits, from local ranks that start once."""
    if device is None:
        return [_judged(*case, _HOST) for case in _on_cpu_ranks(jobs)]
    return run_ranks(judge_on_ranks, _ranks(jobs), jobs, device, device=device, timeout_s=TIMEOUT_S)[0]


def _ranks(jobs: list[Job]) -> int:
    return blueprint_of(workload_of(jobs[0]), in_own_loop=True).plan.devices


def _on_cpu_ranks(jobs: list[Job]) -> list[tuple[Job, list[dict[str, Tensor]], list[_Outcome]]]:
    cases = _with_batches(jobs)
    found = run_ranks(_on_ranks, _ranks(jobs), cases, timeout_s=TIMEOUT_S)[0]
    return [(*case, outcomes) for case, outcomes in zip(cases, found, strict=True)]


def judge_on_ranks(jobs: list[Job], device: str) -> list[dict[str, Judged]]:
    """Every rank calls it. Rank 0 then runs the plain model on its own device, and alone gets the result."""
    # TF32 keeps 10 bits of a product's inputs, and so errs by more than the limit in fp32.
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    os.environ["TRITON_F32_DEFAULT"] = "ieee"
    cases = _with_batches(jobs)
    found = _on_ranks(cases)
    if own_rank() != 0:
        return []
    own = torch.device(device)
    return [_judged(*case, outcomes, own) for case, outcomes in zip(cases, found, strict=True)]


def _with_batches(jobs: list[Job]) -> list[tuple[Job, list[dict[str, Tensor]]]]:
    return [(job, probe_batches(job, blueprint_of(workload_of(job), in_own_loop=True))) for job in jobs]


def probe_batches(job: Job, blueprint: Blueprint) -> list[dict[str, Tensor]]:
    if takes_images(job):
        return image_batches(job, probe_batch(job, blueprint.vocab_size, is_packed=False))
    if not blueprint.predicts_next_token:
        return [other_batch(job, blueprint)]
    kinds = (False,) if blueprint.packing_refusal else (False, True)
    return [probe_batch(job, blueprint.vocab_size, is_packed=is_packed) for is_packed in kinds]


def _worst_errors(job: Job, batches: list[dict[str, Tensor]], found: list[_Outcome]) -> dict[str, float]:
    return {name: each.error for name, each in _judged(job, batches, found, _HOST).items()}


def _judged(
    job: Job, batches: list[dict[str, Tensor]], found: list[_Outcome], device: torch.device
) -> dict[str, Judged]:
    expected, dtype = plain_outcomes(job, batches, device), DTYPES[job.training.precision]
    if dtype == torch.float32:
        # The least change makes a lossy format round single elements differently, hence the 2-norm.
        order, limit = (2, LOSSY_TOLERANCE) if is_lossy(job) else (math.inf, TOLERANCE)
        errors = partial(_errors, size=partial(torch.linalg.vector_norm, ord=order), negligible=_NEGLIGIBLE)
        return {name: Judged(error, limit) for name, error in _worst(map(errors, expected, found)).items()}
    errors = partial(_errors, size=_root_mean_square, negligible=_NEGLIGIBLE_IN_16_BITS)
    rounded = (plain_outcomes(job, batches, device, dtype, draw) for draw in range(DRAWS))
    plain_errors = _worst(each for outcomes in rounded for each in map(errors, expected, outcomes))
    limits = limits_from(plain_errors, torch.finfo(dtype).eps)
    return {
        name: Judged(error, limits.get(name, TOLERANCE))
        for name, error in _worst(map(errors, expected, found)).items()
    }


def _root_mean_square(tensor: Tensor) -> Tensor:
    return tensor.square().mean().sqrt()


def _worst(each_batch: Iterable[dict[str, float]]) -> dict[str, float]:
    worst: dict[str, float] = {}
    for errors in each_batch:
        for name, error in errors.items():
            worst[name] = max(worst.get(name, 0.0), error if math.isfinite(error) else math.inf)
    return worst


def _loss_scale(dtype: torch.dtype) -> float:
    return _FP16_LOSS_SCALE if dtype == torch.float16 else 1.0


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
    outcomes, scale = [], _loss_scale(DTYPES[job.training.precision])
    own_loss: dict[str, Any] = {} if blueprint.takes_token_ids else {"loss_fn": probe_loss, "group_size": 1}
    for batch in batches:
        loss = parallel.forward_backward(batch, loss_scale=scale, **own_loss)
        norm = parallel.clip_grad_norm(None) / scale
        gradients = [
            replace(s, tensor=s.tensor.grad)
            for s in internals_of(parallel).shards
            if s.tensor.grad is not None
        ]
        whole = {name: gradient.float() / scale for name, gradient in gather_whole(gradients).items()}
        outcomes.append(_Outcome(loss, norm, whole))
        for parameter in parallel.parameters():
            parameter.grad = None
    return outcomes


def plain_outcomes(
    job: Job,
    batches: list[dict[str, Tensor]],
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    draw: int = 0,
) -> list[_Outcome]:
    """Runs the plain model in `dtype`. Each `draw` after the first rounds its weights another way."""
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
    generator = torch.Generator().manual_seed(draw)
    for name, parameter in model.named_parameters():
        values = parameter.data
        if lora.is_adapter(name):
            values = lora.first_values(name, tuple(parameter.shape), job.training.seed, is_probe=True)
        if moved.get(plain := lora.plain_name(name), plain) in quantized:
            values = nf4.rounded(values)
        if draw:
            values = values * (
                1 + torch.finfo(dtype).eps * (torch.rand(values.shape, generator=generator) - 0.5)
            )
        parameter.data = values.to(dtype) if values.is_floating_point() else values
    model.to(device)
    outcomes, scale = [], _loss_scale(dtype)
    for batch in batches:
        if blueprint.predicts_next_token:
            loss = plain_backward(model, batch, blueprint.stops_after, scale)
        else:
            loss = other_backward(model, batch, blueprint, scale)
        gradients = {
            moved.get(name, name): parameter.grad.float().cpu() / scale
            for name, parameter in model.named_parameters()
            if parameter.grad is not None
        }
        outcomes.append(_Outcome(loss, float(torch.nn.utils.get_total_norm(gradients.values())), gradients))
        model.zero_grad()
    return outcomes


def is_lossy(job: Job) -> bool:
    entries = entries_in_force(job, workload_of(job).conditions)
    return any(replacement.lossy for entry in entries if (replacement := replacement_of(job, entry)))


def _errors(
    expected: _Outcome, found: _Outcome, size: Callable[[Tensor], Tensor], negligible: float
) -> dict[str, float]:
    floor = negligible * max(float(size(gradient)) for gradient in expected.gradients.values())
    errors = {}
    for name in expected.gradients | found.gradients:
        wanted, got = (outcome.gradients.get(name, torch.zeros(())) for outcome in (expected, found))
        errors[name] = float(size(got - wanted) / size(wanted).clamp(min=floor))
    return errors | {
        LOSS: abs(found.loss - expected.loss) / expected.loss,
        NORM: abs(found.norm - expected.norm) / expected.norm,
    }
