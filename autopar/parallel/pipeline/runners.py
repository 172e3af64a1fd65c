"""Running a rank's stages over the micro-batches of a step."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

from autopar.compat.fsdp import fold_gradients, reduce_gradients
from autopar.compat.pipelining import LeanStage
from autopar.options.parallelism import SINGLE_STAGE
from autopar.parallel.batch import MicroBatch
from autopar.parallel.fsdp import fsdp_modules
from autopar.parallel.pipeline.stages import Stage

_SCHEDULES: dict[str, Any] = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved_1f1b": pipelining.ScheduleInterleaved1F1B,
    "interleaved_zero_bubble": pipelining.ScheduleInterleavedZeroBubble,
    "zbv": pipelining.ScheduleZBVZeroBubble,
    "dualpipev": pipelining.ScheduleDualPipeV,
}


class Accumulation:
    """Plain gradient accumulation, for a plan without a pipeline."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage

    def run(self, batches: list[MicroBatch], scale: Tensor) -> list[Tensor]:
        """Runs forward and backward, and returns each micro-batch's summed loss. `scale` scales gradients."""
        stage, losses, modules = self.stage, [], fsdp_modules(self.stage)
        stays_gathered = stage.runtime.blueprint.plan.zero_stage == 2
        for stage.runtime.batch in batches:
            is_last = stage.runtime.batch is batches[-1]
            for module in modules:
                module.set_requires_all_reduce(is_last, recurse=False)
                module.set_reshard_after_backward(is_last or not stays_gathered, recurse=False)
            # On a GPU, FSDP2 of PyTorch 2.11 fails on a call without arguments.
            losses.append(stage(None))
            losses[-1].backward(scale)
            losses[-1] = losses[-1].detach()
        return losses


class _Scheduled(nn.Module):
    """A stage as PyTorch's schedule sees it.

    It hides the stage's FSDP2, as the schedule would otherwise reshard all but three stages between their
    turns.
    """

    def __init__(self, stage: Stage, pipeline: "Pipeline") -> None:
        super().__init__()
        self.stage, self.pipeline, self.micro_batch = stage, pipeline, 0

    def forward(self, hidden: Tensor) -> Tensor:
        self.stage.runtime.batch = self.pipeline.batches[self.micro_batch]
        output = self.stage(None if self.stage.info.is_first else hidden)
        if not self.stage.info.is_last:
            # PyTorch 2.11 checks the strides even of dims of size 1, and only a view resets those.
            return output.to(self.pipeline.boundary.dtype).view(output.shape)
        self.pipeline.losses.append(output.detach())
        return output * self.pipeline.scale

    def take_weight_gradients(self) -> Callable[[], None]:
        """Returns the function that computes the weight gradients which the last backward deferred."""
        runtime = self.stage.runtime
        waiting, runtime.weight_gradients = runtime.weight_gradients, []

        def run() -> None:
            while waiting:
                waiting.pop()()
            fold_gradients(fsdp_modules(self.stage))

        return run

    def finish(self) -> None:
        reduce_gradients(fsdp_modules(self.stage))


class Pipeline:
    """Runs this rank's stages, which are its virtual stages, under one of PyTorch's pipeline schedules."""

    def __init__(self, stages: list[Stage], micro_batches: int, boundary: Tensor) -> None:
        """`boundary` is a meta tensor like those that pass between stages."""
        self.stages, self.boundary, runtime = stages, boundary, stages[0].runtime
        plan, mesh = runtime.blueprint.plan, runtime.mesh
        self.batches: list[MicroBatch] = []
        self.losses: list[Tensor] = []
        self.scale = torch.ones(())
        self._placeholder = torch.zeros(micro_batches, device=mesh.device)
        is_single = plan.pp_schedule in SINGLE_STAGE
        wrapped = []
        for stage in stages:
            module, info = _Scheduled(stage, self), stage.info
            wrapped.append(
                LeanStage(
                    module,
                    info.index,
                    info.count,
                    mesh.device,
                    input_args=self._placeholder[:1] if info.is_first else boundary,
                    output_args=self.scale.clone().requires_grad_() if info.is_last else boundary,
                    group=mesh.pp.group,
                    dw_builder=module.take_weight_gradients,
                )
            )
            wrapped[-1].sends_itself = not is_single
        self._wrapped, schedule = wrapped, _SCHEDULES[plan.pp_schedule]
        self.schedule = schedule(
            wrapped[0] if is_single else wrapped,
            micro_batches,
            loss_fn=lambda loss, _: loss,
            scale_grads=False,
        )

    def run(self, batches: list[MicroBatch], scale: Tensor) -> list[Tensor]:
        self.batches, self.scale, self.losses = batches, scale, []
        for module in (module for stage in self.stages for module in fsdp_modules(stage)):
            module.set_is_last_backward(False)
            module.set_requires_gradient_sync(False, recurse=False)
            module.set_reshard_after_backward(False, recurse=False)
        inputs = (self._placeholder,) if self.stages[0].info.is_first else ()
        self.schedule.step(*inputs, target=self._placeholder, return_outputs=False)
        for wrapped in self._wrapped:
            wrapped.finish_sends()
        self.batches = []
        return self.losses


@torch.no_grad()
def forward_only(stages: list[Stage], batches: list[MicroBatch], boundary: Tensor) -> list[Tensor]:
    """Evaluates one micro-batch after another, and returns their summed losses on the last stage's rank."""
    runtime = stages[0].runtime
    mesh, schedule = runtime.mesh, runtime.blueprint.plan.schedule
    owners = schedule.stages_by_rank.ravel().argsort() // schedule.virtual_stages
    losses, hidden = [], None
    for batch in batches:
        for stage in stages:
            info, runtime.batch = stage.info, batch
            if not info.is_first and owners[info.index - 1] != mesh.pp.rank:
                hidden = torch.empty_like(boundary, device=mesh.device)
                dist.recv(hidden, group=mesh.pp.group, group_src=int(owners[info.index - 1]))
            hidden = stage(None if info.is_first else hidden)
            if info.is_last:
                losses.append(hidden)
            elif owners[info.index + 1] != mesh.pp.rank:
                dist.send(
                    hidden.to(boundary.dtype), group=mesh.pp.group, group_dst=int(owners[info.index + 1])
                )
    # Weights that stayed gathered would be stale after the next optimizer step.
    for module in (module for stage in stages for module in fsdp_modules(stage)):
        module.reshard()
    return losses
