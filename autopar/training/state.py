"""All that changes as a rank trains, and one step of it."""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autopar.config.job import Job
from autopar.errors import InputError
from autopar.parallel.model import ParallelModel, internals_of
from autopar.training.checkpoints import Checkpoint
from autopar.training.optimizer import LossScaler, Optimizer
from autopar.weights.distributed import stored_names
from autopar.weights.shards import Shard

_MODEL, _OPTIMIZER = "model.", "optimizer."


def restored_names(checkpoint: Checkpoint | None) -> list[str]:
    """The model's tensors that the checkpoint will fill."""
    names = stored_names(checkpoint.folder) if checkpoint else ()
    return [name.removeprefix(_MODEL) for name in names if name.startswith(_MODEL)]


class TrainingState:
    def __init__(self, job: Job, model: ParallelModel, is_pretrained: bool) -> None:
        if job.training.reference_model:
            raise InputError(
                "training.reference_model is for a loop of your own, and these steps would not run it; "
                "set it to false here, or see examples/dpo.py"
            )
        internals_of(model).splitter.compares_ranks = False
        self.model, self.optimizer, self.scaler = model, Optimizer(job, model), LossScaler(job)
        self.scales_loss = job.training.precision == "fp16"
        self._max_grad_norm, self._is_pretrained = job.training.max_grad_norm, is_pretrained

    def take_step(self, step: int, batch: dict[str, Tensor]) -> tuple[float, float]:
        """Takes one step, counted from 0, and returns the loss and the gradient norm.

        The weights are updated only if both are finite.
        """
        model, scale = self.model, self.scaler.scale
        loss = model.forward_backward(batch, loss_scale=scale)
        if scale != 1:
            internals_of(model).scale_gradients(1 / scale)
        norm = model.clip_grad_norm(self._max_grad_norm)
        if math.isfinite(loss) and math.isfinite(norm):
            self.optimizer.step(step)
        self.optimizer.zero_grad()
        self.scaler.update(math.isfinite(norm))
        model.update_router_biases()
        return loss, norm

    def shards(self) -> list[Shard]:
        """Lists what a checkpoint stores. Constant buffers and frozen pretrained weights are left out."""
        own = {
            _MODEL: internals_of(self.model).persistent_shards(with_frozen=not self._is_pretrained),
            _OPTIMIZER: self.optimizer.state_shards(),
        }
        return [
            replace(shard, name=prefix + shard.name) for prefix, shards in own.items() for shard in shards
        ]

    def scalars(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.scalars(), "scaler": self.scaler.scalars()}

    def restore(self, checkpoint: Checkpoint) -> None:
        checkpoint.load(self.shards())
        self.optimizer.load_scalars(checkpoint.manifest.scalars["optimizer"])
        self.scaler.load_scalars(checkpoint.manifest.scalars["scaler"])
        internals_of(self.model).runtime.step = checkpoint.manifest.step  # which seeds dropout

    def is_finite(self) -> bool:
        """Whether the trained weights are finite on every rank. Collective."""
        trained = [shard.local for shard in self.shards() if shard.tensor.requires_grad]
        is_finite = all(
            torch.stack(values.aminmax()).isfinite().all() for values in trained if values.numel()
        )
        return not self.largest(float(not is_finite))[0]

    def largest(self, *values: float) -> list[float]:
        """Returns the maximum of each value over all ranks. Collective."""
        mesh = internals_of(self.model).mesh
        own = torch.tensor(values, dtype=torch.float64, device=mesh.device)
        return mesh.world.all_reduce_no_grad(own, dist.ReduceOp.MAX).tolist()
