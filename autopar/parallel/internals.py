"""What one rank holds of a parallel model, for autopar's own trainer, verifier and measurements."""

from pathlib import Path

from torch import nn

from autopar.config.job import Job
from autopar.models.spec import spec_of
from autopar.parallel.batch import BatchSplitter
from autopar.parallel.pipeline.stages import Stage
from autopar.parallel.reference import Reference
from autopar.weights.shards import Shard, local_of


class ModelInternals:
    """The stages and shards behind a `ParallelModel`. Unlike that class, this one is not public."""

    def __init__(self, job: Job, skeleton: nn.Module, stages: list[Stage]) -> None:
        self.job, self.spec = job, spec_of(job)
        self.skeleton = skeleton  # The unmodified model, on the meta device.
        self.stages = stages
        self.runtime = stages[0].runtime
        self.blueprint, self.mesh = self.runtime.blueprint, self.runtime.mesh
        self.refs = [ref for stage in stages for ref in stage.refs.distinct()]
        self.shards = [ref.shard(self.mesh) for ref in self.refs]
        self.pretrained: Path | None = None  # The folder whose files hold the frozen weights, if one does.
        self.frozen_names = {
            shard.name
            for shard in self.shards
            if isinstance(shard.tensor, nn.Parameter) and not shard.tensor.requires_grad
        }
        self.reference: Reference | None = None  # Made by `parallelize`, where the job declares one.
        self.splitter = BatchSplitter(job, skeleton, self.blueprint, self.mesh)

    def persistent_shards(self, *, with_frozen: bool = True) -> list[Shard]:
        """Lists the parameters, and the buffers that belong in a state dict."""
        persistent = self.skeleton.state_dict()
        return [
            shard
            for shard in self.shards
            if (isinstance(shard.tensor, nn.Parameter) or shard.name in persistent)
            and (with_frozen or shard.name not in self.frozen_names or shard.tensor.requires_grad)
        ]

    def scale_gradients(self, factor: float) -> None:
        for shard in self.shards:
            if isinstance(shard.tensor, nn.Parameter) and shard.tensor.grad is not None:
                local_of(shard.tensor.grad).mul_(factor)
