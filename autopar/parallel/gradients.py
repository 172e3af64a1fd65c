"""The gradient reductions that FSDP2 does not do, and the global gradient norm."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from autopar.errors import InputError
from autopar.parallel.mesh import Mesh
from autopar.parallel.parameter_refs import ParameterRef
from autopar.weights.shards import Shard, local_of

_BUCKET_ELEMENTS = 1 << 24


class SharedGradients:
    """Sums the gradients that are Partial over tp, and those of weights that two pipeline stages tie."""

    def __init__(self, refs: list[ParameterRef], tied_names: set[str], head_rank: int, mesh: Mesh) -> None:
        self.mesh, self.head_rank = mesh, head_rank
        self.partial = [ref for ref in refs if ref.is_partial]
        # FSDP2 leaves these alone, although other ranks hold copies of them.
        is_replicated = mesh.states.size() > 1
        self.frozen = [
            ref
            for ref in refs
            if is_replicated and type(ref.tensor) is nn.Parameter and not ref.tensor.requires_grad
        ]
        self.tied = {name: [ref for ref in refs if ref.name == name] for name in sorted(tied_names)}

    def mirror_tied(self) -> None:
        """Makes the head's copy of a tied weight equal to the embedding's, where one rank holds both.

        That is so under a V-shaped schedule. A user's loop then sees and updates only the embedding's.
        """
        for copies in (copies for copies in self.tied.values() if len(copies) == 2):
            first, second = (ref.tensor for ref in copies)
            local_of(second).copy_(local_of(first))
            second.requires_grad_(first.requires_grad)
            second.grad = None
            if first.grad is not None:
                second.grad = first.grad.clone()

    def predivide(self) -> None:
        """Divides earlier calls' gradients by their number of copies, as they will be summed again."""
        if thawed := next((ref for ref in self.frozen if ref.tensor.requires_grad), None):
            raise InputError(
                f"{thawed.name} was frozen when the model was split, so nothing would reduce its gradient; "
                "change training.freeze or training.lora, and call parallelize again"
            )
        for gradient in _gradients(self.partial):
            gradient /= self.mesh.tp.size
        for gradient in _gradients(ref for copies in self.tied.values() for ref in copies):
            gradient /= 2

    def all_reduce(self) -> None:
        """All-reduces the Partial gradients over tp in buckets, and sums each tied weight's two copies."""
        bucket: list[Tensor] = []
        gradients = _gradients(self.partial)
        for gradient in gradients:
            bucket.append(gradient)
            if gradient is gradients[-1] or sum(part.numel() for part in bucket) >= _BUCKET_ELEMENTS:
                total = self.mesh.tp.all_reduce_no_grad(
                    torch.cat([part.flatten() for part in bucket]).to(self.mesh.device)
                )
                for part, summed in zip(bucket, total.split([part.numel() for part in bucket]), strict=True):
                    part.copy_(summed.view_as(part))
                bucket = []
        for copies in self.tied.values():
            self._sum_copies(_gradients(copies))

    def _sum_copies(self, copies: list[Tensor]) -> None:
        if len(copies) == 2:  # A V-shaped schedule keeps the first and the last stage on one rank.
            copies[1].copy_(copies[0].add_(copies[1]))
        elif copies and copies[0].numel():
            pp, own = self.mesh.pp, copies[0].contiguous()
            peer, other = self.head_rank - pp.rank, torch.empty_like(own)
            moves = ((dist.isend, own), (dist.irecv, other))
            ops = [dist.P2POp(move, tensor, group=pp.group, group_peer=peer) for move, tensor in moves]
            for work in dist.batch_isend_irecv(ops):
                work.wait()
            copies[0].add_(other)


def _gradients(refs: Iterable[ParameterRef]) -> list[Tensor]:
    return [local_of(ref.tensor.grad) for ref in refs if ref.tensor.grad is not None]


def gradient_norm(shards: list[Shard], mesh: Mesh) -> Tensor:
    """Returns the whole model's gradient norm. Each element counts once, however many ranks hold it."""
    counted = [local_of(s.tensor.grad) for s in shards if s.is_primary and s.tensor.grad is not None]
    # A norm in bf16 would have only three digits.
    parts = [
        part if part.dtype == torch.float32 else torch.linalg.vector_norm(part, dtype=torch.float32)
        for part in counted
        if part.numel()
    ]
    own = torch.nn.utils.get_total_norm(parts)
    return mesh.world.all_reduce_no_grad(own.to(mesh.device, torch.float64).square()).sqrt().float()
