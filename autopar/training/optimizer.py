"""The job's optimizer on a rank's shards, its rate at each step, and fp16's loss scale."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from autopar.config.job import Job
from autopar.graph.no_decay import undecayed_names
from autopar.graph.records import ModelGraph
from autopar.models.blocks import is_within, join
from autopar.models.images import IMAGE_FAMILIES
from autopar.parallel.model import ParallelModel, internals_of
from autopar.plan.optimizers import WSD_DECAY_SHARE, is_muon_matrix
from autopar.plan.workload import workload_of
from autopar.training.muon import Muon, sharing_ranks
from autopar.training.narrow_states import update_in_chunks, zero_state
from autopar.weights.shards import Shard, local_of

_MUON_MOMENTUM = 0.95  # torch.optim.Muon's


class Optimizer:
    """The job's optimizer on one rank. It updates plain local tensors, which avoids DTensor's dispatch."""

    def __init__(self, job: Job, model: ParallelModel) -> None:
        self._job, self._model, self._updates = job, model, 0
        settings, graph = job.optimizer, workload_of(job).graph
        # Text never reaches a tower, so without images it needs no states.
        towers = () if graph.takes_images else internals_of(model).blueprint.towers
        trained = [
            shard
            for shard in internals_of(model).shards
            if shard.tensor.requires_grad and not any(is_within(shard.name, path) for path in towers)
        ]
        # A step without images leaves the tower alone, and Adam's bias correction counts only the others.
        family = IMAGE_FAMILIES[graph.model_type] if graph.takes_images else None
        self._tower = {shard for shard in trained if family and family.is_in_tower(shard.name)}
        self._tower_updates = 0
        names = muon_names(graph) if settings.name == "muon" else set()
        self._undecayed = undecayed_names(graph, settings.no_decay) if settings.no_decay else set()
        self._plain = [shard for shard in trained if shard.name not in names]
        matrices = [shard for shard in trained if shard.name in names]
        sgd_states = ("momentum_buffer",) if settings.momentum else ()
        plain_states = sgd_states if settings.name == "sgd" else ("exp_avg", "exp_avg_sq")
        plan = internals_of(model).blueprint.plan
        self._is_narrow = plan.optimizer_states != "fp32" or plan.master_weights == "none"
        self._states = {
            shard: {
                state: zero_state(shard, state, plan.optimizer_states)
                for state in (("momentum_buffer",) if shard.name in names else plain_states)
            }
            for shard in trained
        }
        self._muon = None
        if settings.name == "muon":
            device = internals_of(model).mesh.device
            is_exact = device.type == "cpu" or job.training.precision == "fp32"
            self._muon = Muon(
                [(shard, self._states[shard]["momentum_buffer"].local) for shard in matrices],
                sharing_ranks(model),
                device,
                torch.float32 if is_exact else torch.bfloat16,
            )

    def rate(self, step: int) -> float:
        return rate_at(self._job, step)

    @torch.no_grad()
    def step(self, step: int) -> None:
        """Update at the rate of `step`, which counts from 0, and clear the gradients. Every rank calls it."""
        settings, rate = self._job.optimizer, self.rate(step)
        moving = [shard for shard in self._plain if shard.tensor.grad is not None and shard.local.numel()]
        # The fused kernels walk memory in order, and misread any other layout.
        update = self._sgd if settings.name == "sgd" else self._adamw
        for is_fused, is_spared in product((True, False), repeat=2):
            shards = [
                shard
                for shard in moving
                if (shard.name in self._undecayed) == is_spared and _is_contiguous(shard) == is_fused
            ]
            if shards:
                update(shards, rate, 0.0 if is_spared else settings.weight_decay, is_fused)
        if self._muon:
            momentum = _MUON_MOMENTUM if settings.momentum is None else settings.momentum
            self._muon.step(rate, momentum, settings.weight_decay, self._undecayed)
        self._updates += 1
        self._tower_updates += any(shard.tensor.grad is not None for shard in self._tower)
        self.zero_grad()

    def _adamw(self, shards: list[Shard], rate: float, weight_decay: float, is_fused: bool) -> None:
        moments = {shard: list(self._states[shard].values()) for shard in shards}
        counts = {shard: self._tower_updates if shard in self._tower else self._updates for shard in shards}
        if not self._is_narrow:
            rows = [(shard.local, _gradient(shard), *(m.local for m in moments[shard])) for shard in shards]
            self._adamw_in_fp32(rows, list(counts.values()), rate, weight_decay, is_fused)
            return

        def update(count: int, *row: Tensor) -> None:
            self._adamw_in_fp32([row], [count], rate, weight_decay, is_fused=True)

        label = f"{self._job.training.seed} {self._updates}"
        for shard in shards:
            update_in_chunks(shard, _gradient(shard), moments[shard], partial(update, counts[shard]), label)

    def _adamw_in_fp32(
        self,
        rows: Sequence[tuple[Tensor, ...]],
        updates: list[int],
        rate: float,
        weight_decay: float,
        is_fused: bool,
    ) -> None:
        """Each row has weights, their gradient and their two moments. `updates` counts its earlier ones."""
        settings = self._job.optimizer
        weights, gradients, averages, squares = map(list, zip(*rows, strict=True))
        device = weights[0].device if is_fused else "cpu"
        counts = torch.tensor(updates, dtype=torch.float32, device=device)
        adamw(
            weights,
            gradients,
            averages,
            squares,
            [],
            list(counts.unbind()),
            foreach=False,
            fused=is_fused,
            amsgrad=False,
            beta1=settings.betas[0],
            beta2=settings.betas[1],
            lr=rate,
            weight_decay=weight_decay,
            eps=settings.eps,
            maximize=False,
        )

    def _sgd(self, shards: list[Shard], rate: float, weight_decay: float, is_fused: bool) -> None:
        settings = self._job.optimizer
        sgd(
            [shard.local for shard in shards],
            [_gradient(shard) for shard in shards],
            [self._states[shard]["momentum_buffer"].local for shard in shards] if settings.momentum else [],
            foreach=False,
            fused=is_fused,
            weight_decay=weight_decay,
            momentum=settings.momentum or 0.0,
            lr=rate,
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )

    def zero_grad(self) -> None:
        for shard in internals_of(self._model).shards:
            shard.tensor.grad = None

    def state_shards(self) -> list[Shard]:
        """Each state, laid out as its parameter is. Writing to one changes the optimizer."""
        return [state for states in self._states.values() for state in states.values()]

    def scalars(self) -> dict[str, Any]:
        return {"updates": self._updates} | ({"tower_updates": self._tower_updates} if self._tower else {})

    def load_scalars(self, scalars: dict[str, Any]) -> None:
        self._updates = int(scalars["updates"])
        self._tower_updates = int(scalars.get("tower_updates", 0))


def _gradient(shard: Shard) -> Tensor:
    assert shard.tensor.grad is not None
    return local_of(shard.tensor.grad)


def _is_contiguous(shard: Shard) -> bool:
    return shard.local.is_contiguous() and _gradient(shard).is_contiguous()


def muon_names(graph: ModelGraph) -> set[str]:
    kinds = [("", graph.embedding), ("", graph.head)]
    kinds += [(layer.path, graph.layer_type(layer.kind)) for layer in graph.layers_in_use]
    return {
        join(path, parameter.name)
        for path, kind in kinds
        for parameter in kind.parameters
        if is_muon_matrix(parameter, kind.section)
    }


def rate_at(job: Job, step: int) -> float:
    """Returns the learning rate of `step`, counted from 0.

    A decay would reach `min_lr` one step after the last, so that no step is wasted.
    """
    settings, steps = job.optimizer, job.training.steps
    start = settings.warmup_of(steps)
    if step < start:
        return settings.lr * (step + 1) / start
    if settings.schedule == "wsd":
        start = max(start, steps - round(steps * WSD_DECAY_SHARE))
    if settings.schedule == "constant" or step <= start:
        return settings.lr
    done = min((step - start) / max(steps - start, 1), 1.0)
    left = (1 + math.cos(math.pi * done)) / 2 if settings.schedule == "cosine" else 1 - done
    return settings.min_lr + (settings.lr - settings.min_lr) * left


class LossScaler:
    """Dynamic loss scaling for fp16, with the constants of torch.amp.GradScaler."""

    FIRST_SCALE = 2.0**16
    GROWTH_STEPS = 2000

    def __init__(self, job: Job) -> None:
        self._is_on = job.training.precision == "fp16"
        self.scale = self.FIRST_SCALE if self._is_on else 1.0
        self._finite_steps = 0

    def update(self, is_finite: bool) -> None:
        """Adjusts the scale after a step. It stops at 1, where an overflow is no longer due to scaling."""
        if not self._is_on:
            return
        self._finite_steps = self._finite_steps + 1 if is_finite else 0
        if not is_finite:
            self.scale = max(self.scale / 2, 1.0)
        elif self._finite_steps >= self.GROWTH_STEPS:
            self.scale, self._finite_steps = self.scale * 2, 0

    def scalars(self) -> dict[str, Any]:
        return {"scale": self.scale, "finite_steps": self._finite_steps} if self._is_on else {}

    def load_scalars(self, scalars: dict[str, Any]) -> None:
        """Restores the scale, unless the checkpoint or this run is in another precision than fp16."""
        if self._is_on and "scale" in scalars:
            self.scale, self._finite_steps = float(scalars["scale"]), int(scalars["finite_steps"])
