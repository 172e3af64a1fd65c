"""A model under a plan, as one rank holds it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.optim import Optimizer

from autopar.errors import InputError
from autopar.parallel import checkpoint
from autopar.parallel.balance import Balancer
from autopar.parallel.gradients import gradient_norm
from autopar.parallel.internals import ModelInternals
from autopar.parallel.optimizer_state import OptimizerState
from autopar.parallel.own_loss import LossFn
from autopar.parallel.reference import Reference
from autopar.parallel.state_dict import NamedTensors
from autopar.parallel.steps import Steps
from autopar.weights.saving import save_trained

_MODULE_ATTRIBUTES = frozenset(dir(nn.Module()))


class ParallelModel:
    """Made by `autopar.parallelize`. Every rank must call each method, in the same order.

    A batch is a mapping with `input_ids` and, optionally, unshifted `labels` (-100 masks), an
    `attention_mask` for padding on either side, and `position_ids` that restart at each packed document.
    Every rank passes the same whole batch, of any number of rows, or each `dp_rank` passes its own part.
    """

    def __init__(self, internals: ModelInternals, balancer: Balancer) -> None:
        self._internals, self._balancer = internals, balancer
        self._steps, self._tensors = Steps(internals, balancer), NamedTensors(internals)
        self._is_training = True

    def __getattr__(self, name: str) -> NoReturn:
        """Explains itself to code that takes it for a module, as PyTorch's `get_state_dict` does."""
        reason = f"ParallelModel has no attribute {name!r}"
        if name in _MODULE_ATTRIBUTES:
            reason += (
                ", as it is no nn.Module. For checkpoints, use its state_dict and load_state_dict, "
                "or save_checkpoint and load_checkpoint"
            )
        raise AttributeError(reason)

    @property
    def dp_rank(self) -> int:
        """This rank's index among the `dp_size` equal, consecutive parts of a batch's rows."""
        return self._internals.mesh.dp.rank

    @property
    def dp_size(self) -> int:
        return self._internals.mesh.dp.size

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """The parameters of this rank's stages, under the unmodified model's names and in its shapes."""
        return ((shard.name, parameter) for shard, parameter in self._tensors.parameters)

    def parameters(self) -> Iterator[nn.Parameter]:
        """The parameters of this rank's stages, for an optimizer."""
        return (parameter for _, parameter in self.named_parameters())

    def train(self, mode: bool = True) -> "ParallelModel":
        """Allow `forward_backward` again after `eval`."""
        self._is_training = mode
        return self

    def eval(self) -> "ParallelModel":
        """Refuse `forward_backward` until `train`. `evaluate` and `log_probs` have no dropout in any mode."""
        return self.train(False)

    def forward_backward(
        self,
        batch: Mapping[str, Any],
        *,
        loss_fn: LossFn | None = None,
        group_size: int | None = None,
        loss_scale: float = 1.0,
    ) -> float:
        """Add the gradients of the whole batch's loss, times `loss_scale`, and return that loss.

        By default it is the mean cross-entropy. `loss_fn(log_probs, batch)` replaces that, and is called as
        it would be in one process: with all rows, which costs a second forward pass. With `group_size`, the
        loss is the mean of `loss_fn` over each run of that many rows, and one pass is enough if a micro-batch
        holds whole groups. For a model without token ids, the first argument is the model's output.
        """
        if not self._is_training:
            raise InputError(
                "forward_backward runs with dropout, so it cannot follow eval(); call train() first. "
                "To train without dropout, set the model's rates to 0"
            )
        return self._steps.forward_backward(batch, loss_fn, group_size, loss_scale)

    def evaluate(
        self, batch: Mapping[str, Any], *, loss_fn: LossFn | None = None, group_size: int | None = None
    ) -> float:
        """The batch's loss, without dropout, gradients or a router's balance loss."""
        return self._steps.evaluate(batch, loss_fn, group_size)

    def log_probs(self, batch: Mapping[str, Any], *, reference: bool = False) -> Tensor:
        """Each label's log-probability, in the shape of `labels` and 0 where it is masked. No dropout.

        With `reference`, they are those of the frozen model that `training.reference_model` declares.
        """
        with self._reference().in_place_of_the_model() if reference else nullcontext():
            return self._steps.log_probs(batch)

    def update_reference(self) -> None:
        """Make the model as it is now the reference, in place of the one that `parallelize` made."""
        self._reference().update()

    def _reference(self) -> Reference:
        if self._internals.reference is None:
            raise InputError(
                "the plan left no room for a reference model; set training.reference_model to true"
            )
        return self._internals.reference

    def clip_grad_norm(self, max_norm: float | None) -> float:
        """Return the whole model's gradient norm, and scale the gradients down to `max_norm` if it is set."""
        norm = float(gradient_norm(self._internals.shards, self._internals.mesh))
        if max_norm and self._internals.spec and self._internals.spec.clip_grad_fn:
            shards = [each.tensor for each in self._internals.shards if isinstance(each.tensor, nn.Parameter)]
            own = self._internals.spec.clip_grad_fn(shards, max_norm)
            return norm if own is None else float(own.full_tensor() if hasattr(own, "full_tensor") else own)
        if max_norm and norm + 1e-6 > max_norm:
            self._internals.scale_gradients(max_norm / (norm + 1e-6))
        return norm

    def update_router_biases(self) -> None:
        """Update routers that balance by a bias, as DeepSeek-V3's do. Call it after each optimizer step."""
        self._balancer.update_biases(self._internals.job.training.router_bias_rate)

    def state_dict(self, *, full: bool = False) -> dict[str, Tensor]:
        """This rank's parameters and buffers, for `torch.distributed.checkpoint`. They are not copies.

        With `full`, rank 0 gets copies of the whole model's on its CPU, and the other ranks an empty dict.
        """
        return self._tensors.whole_state_dict() if full else self._tensors.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Take what `state_dict` gave, or an unsharded model's, on every rank or on rank 0 alone."""
        self._tensors.load(state_dict)
        self._internals.pretrained = None

    def save_checkpoint(
        self, folder: str | Path, optimizer: Optimizer | None = None, *, extra: Any = None
    ) -> None:
        """Write a checkpoint that any plan resumes. It replaces the folder's last one only once it is whole.

        Rank 0's `extra` is stored too, such as the step and a scheduler's state dict.
        """
        checkpoint.save_checkpoint(self._internals, Path(folder).absolute(), self._state_of(optimizer), extra)

    def load_checkpoint(self, folder: str | Path, optimizer: Optimizer | None = None) -> Any:
        """Restore what `save_checkpoint` wrote under any plan, and return its `extra`."""
        return checkpoint.load_checkpoint(self._internals, Path(folder).absolute(), self._state_of(optimizer))

    def _state_of(self, optimizer: Optimizer | None) -> OptimizerState | None:
        return None if optimizer is None else OptimizerState(optimizer, self._tensors.parameters)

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


def internals_of(model: ParallelModel) -> ModelInternals:
    """The one way in which the rest of autopar sees inside a ParallelModel."""
    return model._internals
