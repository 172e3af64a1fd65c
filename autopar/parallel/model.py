"""A model under a plan, as one rank holds it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from autopar.models.build import DTYPES
from autopar.parallel.balance import Balancer
from autopar.parallel.batch import MicroBatch
from autopar.parallel.gradients import SharedGradients, gradient_norm
from autopar.parallel.internals import ModelInternals
from autopar.parallel.pipeline.runners import Accumulation, Pipeline, forward_only
from autopar.weights.saving import save_trained

_VERSIONS_PER_LENGTH = 8  # Dynamo's default limit, which covers the layer types in training and validation.


class ParallelModel:
    """Made by `autopar.parallelize`. Every rank must call each method, in the same order.

    A batch is a mapping with `input_ids` and, optionally, unshifted `labels` (-100 masks), an
    `attention_mask` for padding on the right, and `position_ids` that restart at each packed document.
    It holds the whole batch's rows, or only this `dp_rank`'s part of them.
    """

    def __init__(self, internals: ModelInternals, balancer: Balancer) -> None:
        self._internals, self._balancer = internals, balancer
        plan, stages = internals.blueprint.plan, internals.stages
        tied = stages[0].tied_names if plan.pp_size > 1 else set()
        self._shared = SharedGradients(internals.refs, tied, plan.schedule.head_rank, internals.mesh)
        if plan.compile:
            _allow_recompiling(internals.splitter.padding.count_lengths())
        self._pipelines: dict[tuple[int, int], Pipeline] = {}  # By their micro-batches' number and length.
        if plan.pp_size > 1:
            # NCCL opens a group's communicator in the group's first call, which then needs every rank.
            # Later, only two ranks at a time exchange batches on it, such as the ends of tied embeddings.
            internals.mesh.pp.all_reduce_no_grad(torch.zeros(1, device=internals.mesh.device))
        self._balance_loss = 0.0

    @property
    def dp_rank(self) -> int:
        """This rank's index among the `dp_size` equal, consecutive parts of a batch's rows."""
        return self._internals.mesh.dp.rank

    @property
    def dp_size(self) -> int:
        return self._internals.mesh.dp.size

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """This rank's shards, under the unmodified model's names."""
        return (
            (shard.name, shard.tensor)
            for shard in self._internals.shards
            if isinstance(shard.tensor, nn.Parameter)
        )

    def parameters(self) -> Iterator[nn.Parameter]:
        """This rank's shards, for an optimizer."""
        return (parameter for _, parameter in self.named_parameters())

    def forward_backward(self, batch: Mapping[str, Tensor], *, loss_scale: float = 1.0) -> float:
        """Add the gradients of the whole batch's mean loss, times `loss_scale`, and return that loss."""
        runtime, device = self._internals.runtime, self._internals.mesh.device
        batches, tokens = self._prepare(batch)
        runtime.loss_scale = loss_scale
        self._shared.predivide()
        with torch.random.fork_rng(devices=[] if device.type == "cpu" else [device]), torch.enable_grad():
            losses = self._run(batches, loss_scale / tokens.clamp(min=1))
        self._shared.all_reduce()
        runtime.step += 1
        return self._mean(losses, tokens) + self._balance_loss

    def evaluate(self, batch: Mapping[str, Tensor]) -> float:
        """The batch's mean loss, without dropout, gradients or a router's balance loss."""
        batches, tokens = self._prepare(batch)
        device = self._internals.mesh.device
        try:
            for stage in self._internals.stages:
                stage.eval()
            with torch.random.fork_rng(devices=[] if device.type == "cpu" else [device]):
                return self._mean(
                    forward_only(self._internals.stages, batches, self._boundary(batches)), tokens
                )
        finally:
            for stage in self._internals.stages:
                stage.train()

    def _prepare(self, batch: Mapping[str, Tensor]) -> tuple[list[MicroBatch], Tensor]:
        self._balancer.loss.zero_()
        split = self._internals.splitter.split(batch)
        return split.micro_batches, split.targets

    def _run(self, batches: list[MicroBatch], scale: Tensor) -> list[Tensor]:
        """Runs forward and backward. A pipeline takes at most the planned micro-batches at a time."""
        stages, plan = self._internals.stages, self._internals.blueprint.plan
        if plan.pp_size == 1:
            return Accumulation(stages[0]).run(batches, scale)
        losses, planned = [], plan.micro_batches(self._internals.job.training.global_batch_size)
        for start in range(0, len(batches), planned):
            run = batches[start : start + planned]
            # PyTorch's pipelines fix the number and the shape of what passes between stages.
            key = len(run), run[0].input_ids.shape[1]
            if key not in self._pipelines:
                self._pipelines[key] = Pipeline(stages, len(run), self._boundary(run))
            losses += self._pipelines[key].run(run, scale)
        return losses

    def _boundary(self, batches: list[MicroBatch]) -> Tensor:
        """Returns a meta tensor like those that pass between the stages."""
        blueprint, (rows, tokens) = self._internals.blueprint, batches[0].input_ids.shape
        tokens //= blueprint.plan.tp_size if blueprint.plan.sequence_parallel else 1
        dtype = DTYPES[self._internals.job.training.precision]
        return torch.empty(
            rows, tokens, blueprint.hidden_size, dtype=dtype, device="meta", requires_grad=True
        )

    def _mean(self, losses: list[Tensor], tokens: Tensor) -> float:
        mesh = self._internals.mesh
        own = (
            torch.stack([self._balancer.loss * 0, *losses]).double().sum()
            / mesh.tp.size
            / tokens.clamp(min=1)
        )
        loss, self._balance_loss = mesh.world.all_reduce_no_grad(
            torch.stack([own, self._balancer.loss.double()])
        ).tolist()
        return float(loss)

    def clip_grad_norm(self, max_norm: float | None) -> float:
        """Return the whole model's gradient norm, and scale the gradients down to `max_norm` if it is set."""
        norm = float(gradient_norm(self._internals.shards, self._internals.mesh))
        if max_norm and self._internals.spec and self._internals.spec.clip_grad_fn:
            own = self._internals.spec.clip_grad_fn(list(self.parameters()), max_norm)
            return norm if own is None else float(own.full_tensor() if hasattr(own, "full_tensor") else own)
        if max_norm and norm + 1e-6 > max_norm:
            self._internals.scale_gradients(max_norm / (norm + 1e-6))
        return norm

    def update_router_biases(self) -> None:
        """Update routers that balance by a bias, as DeepSeek-V3's do. Call it after each optimizer step."""
        self._balancer.update_biases(self._internals.job.training.router_bias_rate)

    def save_pretrained(
        self,
        folder: str | Path,
        *,
        progress: Callable[[str], None] | None = None,
        stop_ids: Iterable[int] = (),
        chat_template: str | None = None,
    ) -> None:
        """Write the whole model as its base is written, for `from_pretrained`; with LoRA, the adapter.

        `progress` is told what is saved next. `stop_ids` are added to the tokens that end generation, and
        `chat_template` replaces the tokenizer's.
        """
        save_trained(
            self._internals.job,
            self._internals.skeleton,
            self._internals.shards,
            Path(folder).absolute(),
            progress,
            tuple(stop_ids),
            chat_template,
        )


def _allow_recompiling(lengths: int) -> None:
    """Raises Dynamo's limits, beyond which it would leave the layers uncompiled.

    The second length makes it compile for any length, but attention by blocks still needs a version for
    each number of blocks.
    """
    config, needed = torch.compiler.config, _VERSIONS_PER_LENGTH * lengths
    config.recompile_limit = max(config.recompile_limit, needed)
    config.accumulated_recompile_limit = max(config.accumulated_recompile_limit, needed)


def internals_of(model: ParallelModel) -> ModelInternals:
    """The one way in which the rest of autopar sees inside a ParallelModel."""
    return model._internals
