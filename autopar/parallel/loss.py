"""Vocabulary-parallel cross-entropy, computed without an fp32 copy of all the logits."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from autopar.modules.head import PendingLogits
from autopar.parallel.batch import IGNORED
from autopar.parallel.collectives import Axis
from autopar.parallel.state import RuntimeState
from autopar.plan.residency import LOSS_CHUNK_LOGITS


def summed_loss(output: Any, targets: Tensor, runtime: RuntimeState) -> Tensor:
    """Returns the sum of a micro-batch's token losses, or the objective that stands for a user's loss."""
    return runtime.objective(output) if runtime.objective else token_losses(output, targets, runtime).sum()


def token_losses(logits: Tensor, targets: Tensor, runtime: RuntimeState) -> Tensor:
    """Returns each target's loss, or 0 if it is ignored. `PendingLogits` are computed one chunk at a time."""
    blueprint = runtime.blueprint
    is_split = blueprint.plan.loss_parallel or (
        isinstance(logits, PendingLogits) and bool(blueprint.vocabulary)
    )
    axis = runtime.mesh.tp if is_split else Axis(None, 1, 0)
    first_id = axis.rank * -(-blueprint.vocab_size // axis.size)
    if not isinstance(logits, PendingLogits):
        return _CrossEntropy.apply(logits.flatten(0, -2), targets.flatten(), axis, first_id).view_as(targets)
    logits_of = logits.logits_of

    def of_chunk(hidden: Tensor, wanted: Tensor) -> Tensor:
        return _CrossEntropy.apply(logits_of(hidden), wanted, axis, first_id)

    losses = [
        checkpoint(of_chunk, *chunk, use_reentrant=False, preserve_rng_state=False)
        for chunk in logits.by_chunk(targets)
    ]
    return torch.cat(losses).view_as(targets)


class _CrossEntropy(torch.autograd.Function):
    """Each row's cross-entropy, of logits whose vocabulary is sharded over `axis` from `first_id` on.

    Forward all-reduces each row's maximum, and then its sum of exponentials and its target's logit. Backward
    needs no communication.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, axis: Axis, first_id: int) -> Tensor:
        rows = max(LOSS_CHUNK_LOGITS // logits.shape[1], 1)
        is_here = (targets >= first_id) & (targets < first_id + logits.shape[1])
        column = torch.where(is_here, targets - first_id, 0)[:, None]
        largest = axis.all_reduce_no_grad(logits.amax(1).float(), dist.ReduceOp.MAX)
        chunks = zip(logits.split(rows), largest.split(rows), strict=True)
        total = torch.cat([(chunk - top[:, None]).exp_().sum(1) for chunk, top in chunks])
        total, chosen = axis.all_reduce_no_grad(
            torch.stack([total, torch.where(is_here, logits.gather(1, column)[:, 0], 0)])
        )
        normaliser, counts = largest + total.log(), targets != IGNORED
        ctx.save_for_backward(logits, normaliser, column, is_here, counts)
        return torch.where(counts, normaliser - chosen, 0)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None, None, None]:
        logits, normaliser, column, is_here, counts = ctx.saved_tensors
        rows, gradient = max(LOSS_CHUNK_LOGITS // logits.shape[1], 1), torch.empty_like(logits)
        for start in range(0, len(logits), rows):
            part = slice(start, start + rows)
            chunk = (logits[part] - normaliser[part, None]).exp_()
            chunk.scatter_add_(1, column[part], -is_here[part, None].float())
            torch.mul(chunk, (scale[part] * counts[part])[:, None], out=gradient[part])
            del chunk  # Otherwise it would still be alive when the next chunk is allocated.
        return gradient, None, None, None
