"""Passes over a batch: forward and backward, or forward alone, with the built-in loss or the user's own."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from autopar.errors import InputError
from autopar.models.build import DTYPES
from autopar.parallel import own_loss
from autopar.parallel.balance import Balancer
from autopar.parallel.batch import MicroBatch, SplitBatch
from autopar.parallel.gradients import SharedGradients
from autopar.parallel.internals import ModelInternals
from autopar.parallel.own_loss import LossFn
from autopar.parallel.pipeline.runners import Accumulation, Pipeline, forward_only

_VERSIONS_PER_LENGTH = 8  # Dynamo's default limit, which covers the layer types in training and validation.


class Steps:
    """Runs a rank's stages over whole batches. Every method is collective."""

    def __init__(self, internals: ModelInternals, balancer: Balancer) -> None:
        self.internals, self.balancer = internals, balancer
        self.runtime, self.mesh = internals.runtime, internals.mesh
        plan = internals.blueprint.plan
        tied = internals.stages[0].tied_names if plan.pp_size > 1 else set()
        self._shared = SharedGradients(internals.refs, tied, plan.schedule.head_rank, self.mesh)
        if plan.compile:
            _allow_recompiling(internals.splitter.padding.count_lengths())
        self._pipelines: dict[tuple[int, int], Pipeline] = {}  # By their micro-batches' number and length.
        if plan.pp_size > 1:
            # NCCL opens a group's communicator in the group's first call, which then needs every rank.
            # Later, only two ranks at a time exchange batches on it, such as the ends of tied embeddings.
            self.mesh.pp.all_reduce_no_grad(torch.zeros(1, device=self.mesh.device))

    def forward_backward(
        self, batch: Mapping[str, Any], loss_fn: LossFn | None, group_size: int | None, loss_scale: float
    ) -> float:
        split = self._split(batch, loss_fn, group_size)
        self.runtime.loss_scale = loss_scale
        with self._own_random_state(), torch.enable_grad():
            if loss_fn is None:
                losses = self._run(split, loss_scale / split.targets.clamp(min=1))
                share = self._share_of_mean(losses, split)
            else:
                share = self._run_own_loss(batch, split, loss_fn, group_size)
        self.runtime.step += 1
        return float(self.mesh.world.all_reduce_no_grad(share + self.balancer.loss.double()))

    def evaluate(self, batch: Mapping[str, Any], loss_fn: LossFn | None, group_size: int | None) -> float:
        split = self._split(batch, loss_fn, group_size)
        with self._evaluating():
            if loss_fn:
                results = self._all_results(self._results_for(batch), split)
                return float(self._whole_loss(batch, split, results, loss_fn, group_size))
            share = self._share_of_mean(self._forward(split), split)
        return float(self.mesh.world.all_reduce_no_grad(share))

    def log_probs(self, batch: Mapping[str, Any]) -> Tensor:
        if not self.internals.blueprint.predicts_next_token:
            raise InputError(
                "log_probs needs a model that predicts the next token; use evaluate with a loss_fn"
            )
        split = self.internals.splitter.split(batch, has_own_loss=True)
        with self._evaluating():
            whole = self._all_results(self._results_for(batch), split)
        given, input_ids = split.deal.given, batch["input_ids"]
        return whole[given.start : given.stop, : input_ids.shape[1]].to(input_ids.device)

    def _split(self, batch: Mapping[str, Any], loss_fn: LossFn | None, group_size: int | None) -> SplitBatch:
        if loss_fn is None and not self.internals.blueprint.takes_token_ids:
            raise InputError("a model that takes no token ids has no built-in loss; pass a loss_fn")
        if group_size is not None and not (loss_fn and isinstance(group_size, int) and group_size > 0):
            raise InputError(f"group_size is {group_size!r}; it needs a loss_fn, and a whole number of rows")
        return self.internals.splitter.split(batch, has_own_loss=loss_fn is not None, unit=group_size or 1)

    def _run_own_loss(
        self, batch: Mapping[str, Any], split: SplitBatch, loss_fn: LossFn, group_size: int | None
    ) -> Tensor:
        """Returns this rank's share of the loss. It takes two passes, unless micro-batches hold groups."""
        results, one = self._results_for(batch), torch.ones((), device=self.mesh.device)
        if group_size and self.internals.blueprint.plan.micro_batch_size % group_size == 0:
            grouped = own_loss.GroupedLoss(results, loss_fn, group_size)
            with self._objective(grouped):
                self._run(split, one)
            return grouped.share
        # Dropout is seeded by the step and the row, so both passes draw the same masks.
        leaves = own_loss.as_leaves(self._all_results(results, split))
        loss = self._whole_loss(batch, split, leaves, loss_fn, group_size)
        with self._objective(own_loss.WholeBatchLoss(results, loss, leaves)):
            self._run(split, one)
        return loss.detach().to(one.device, torch.float64) * (self.mesh.world.rank == 0)

    def _whole_loss(
        self,
        batch: Mapping[str, Any],
        split: SplitBatch,
        results: Any,
        loss_fn: LossFn,
        group_size: int | None,
    ) -> Tensor:
        rows, columns = split.deal.total, own_loss.whole_columns(batch, split.deal, self.runtime)
        size = group_size or rows
        return own_loss.summed_groups(loss_fn, results, columns, range(rows), size, self.runtime) * (
            size / rows
        )

    def _results_for(self, batch: Mapping[str, Any]) -> own_loss.Results:
        if self.internals.blueprint.predicts_next_token:
            return own_loss.LogProbs(self.runtime, batch["input_ids"].shape[1])
        return own_loss.Outputs(self.runtime)

    def _all_results(self, results: own_loss.Results, split: SplitBatch) -> Any:
        recorder = own_loss.Recorder(results)
        with self._objective(recorder):
            self._forward(split)
        return results.gathered(recorder.by_rows, split.deal)

    def _forward(self, split: SplitBatch) -> list[Tensor]:
        self._shared.mirror_tied()
        return forward_only(self.internals.stages, split.micro_batches, self._boundary(split.micro_batches))

    def _run(self, split: SplitBatch, scale: Tensor) -> list[Tensor]:
        """Runs forward and backward, and returns each micro-batch's objective, which `scale` multiplies."""
        self.balancer.loss.zero_()
        self._shared.mirror_tied()
        self._shared.predivide()
        if self.mesh.pp.size == 1:
            losses = Accumulation(self.internals.stages[0]).run(split.micro_batches, scale)
        else:
            losses = self._run_pipeline(split.micro_batches, scale)
        self._shared.all_reduce()
        return losses

    def _run_pipeline(self, batches: list[MicroBatch], scale: Tensor) -> list[Tensor]:
        """Runs at most the planned number of micro-batches at a time, as more could need more memory."""
        internals, losses = self.internals, []
        planned = internals.blueprint.plan.micro_batches(internals.job.training.global_batch_size)
        for start in range(0, len(batches), planned):
            run = batches[start : start + planned]
            # PyTorch's pipelines fix the number and the shape of what passes between stages.
            key = len(run), run[0].input_ids.shape[1]
            if key not in self._pipelines:
                self._pipelines[key] = Pipeline(internals.stages, len(run), self._boundary(run))
            losses += self._pipelines[key].run(run, scale)
        return losses

    def _boundary(self, batches: list[MicroBatch]) -> Tensor:
        """Returns a meta tensor like those that pass between the stages."""
        blueprint, (rows, tokens) = self.internals.blueprint, batches[0].input_ids.shape
        tokens //= blueprint.plan.tp_size if blueprint.plan.sequence_parallel else 1
        tokens += blueprint.carried_tokens
        dtype = DTYPES[self.internals.job.training.precision]
        return torch.empty(
            rows, tokens, blueprint.hidden_size, dtype=dtype, device="meta", requires_grad=True
        )

    def _share_of_mean(self, losses: list[Tensor], split: SplitBatch) -> Tensor:
        total = torch.stack([torch.zeros((), device=self.mesh.device), *losses]).double().sum()
        return total / self.mesh.tp.size / split.targets.clamp(min=1)

    def _own_random_state(self) -> Any:
        device = self.mesh.device
        return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)

    @contextmanager
    def _objective(self, objective: Callable[[Any], Tensor]) -> Iterator[None]:
        self.runtime.objective = objective
        try:
            yield
        finally:
            self.runtime.objective = None

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        try:
            for stage in self.internals.stages:
                stage.eval()
            with self._own_random_state(), torch.no_grad():
                yield
        finally:
            for stage in self.internals.stages:
                stage.train()


def _allow_recompiling(lengths: int) -> None:
    """Raises Dynamo's limits, beyond which it would leave the layers uncompiled.

    The second length makes it compile for any length, but attention by blocks still needs a version for
    each number of blocks.
    """
    config, needed = torch.compiler.config, _VERSIONS_PER_LENGTH * lengths
    config.recompile_limit = max(config.recompile_limit, needed)
    config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, needed)
