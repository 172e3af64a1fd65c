"""One rank's training step on tensors that have shapes but no values, and the peak of their bytes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar.compat.fake_tensors import FakeTensor, FakeTensorMode, fake_group
from autopar.compat.pytorch import GROUPED_MATMUL, READ_VALUE, tree_leaves, without_modes
from autopar.config.job import Job
from autopar.measuring.routing import routed_experts, runner_of
from autopar.models import experts
from autopar.modules.head import ChunkedLoss, PendingLogits
from autopar.parallel import apply, selective_checkpoint
from autopar.parallel.blueprint import Blueprint
from autopar.parallel.model import ParallelModel, internals_of
from autopar.plan.workload import workload_of
from autopar.training.memory import LiveTensors
from autopar.training.state import TrainingState

_ATTENTION_BACKWARD = "autopar::fused_attention_backward"


def peak_bytes(job: Job, blueprint: Blueprint, rank: int) -> int:
    """Returns a rank's peak for a CPU `job`. One step is enough, as the optimizer's states precede it."""
    workload_of(job)  # The step asks for this job's graph, which cannot be traced among fake tensors.
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    tensors = _FakeTensors(fake)
    with fake_group(rank, blueprint.plan.devices), _fakes_kept_selectively(), _real_placeholders():
        model = _built(job, blueprint, fake)
        _balance_routing(model)
        rows = job.training.global_batch_size // model.dp_size
        splitter = internals_of(model).splitter
        # Cutting a batch reads its values, so that is done on real tensors.
        prepared = splitter.split({"input_ids": torch.zeros(rows, job.training.seq_len, dtype=torch.long)})
        for tensor in (
            item
            for part in prepared.micro_batches
            for item in tree_leaves(vars(part))
            if isinstance(item, Tensor)
        ):
            tensors.count(tensor.untyped_storage())
        with (
            patch.object(splitter, "split", lambda batch, **options: prepared),
            fake,
            tensors.counting(),
        ):
            TrainingState(job, model, is_pretrained=False).take_step(0, {})
    return tensors.peak_bytes


def _built(job: Job, blueprint: Blueprint, fake: FakeTensorMode) -> ParallelModel:
    """Builds the model on meta, as FSDP2 cannot shard fake tensors, and allocates its shards as fakes."""
    allocate = apply.allocate

    def allocate_fakes(*args: Any) -> None:
        with fake:
            allocate(*args)

    with patch.object(apply, "allocate", allocate_fakes):
        return apply.build_parallel_model(job, blueprint)


def _fakes_kept_selectively() -> AbstractContextManager[Any]:
    """Makes selective checkpointing treat fake tensors as plain ones, although they are a subclass."""
    chooses = selective_checkpoint.SelectingMode.chooses

    def as_if_plain(mode: Any, op: Any, types: Any, *rest: Any) -> bool:
        return chooses(mode, op, [each for each in types if each is not FakeTensor], *rest)

    return patch.object(selective_checkpoint.SelectingMode, "chooses", as_if_plain)


@contextmanager
def _real_placeholders() -> Iterator[None]:
    """Keeps a chunked loss's placeholder for the logits a meta tensor, as a fake one takes no subclass."""

    def unfaked(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            with without_modes():
                return function(*args, **kwargs)

        return run

    recording = staticmethod(unfaked(PendingLogits.__torch_function__))
    with (
        patch.object(ChunkedLoss, "forward", unfaked(ChunkedLoss.forward)),
        patch.object(PendingLogits, "__torch_function__", recording),
    ):
        yield


class _FakeTensors(LiveTensors):
    def __init__(self, mode: FakeTensorMode) -> None:
        super().__init__()
        self.mode = mode

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is READ_VALUE and DTensor not in types and _has_no_value(args[0]):
            if args[0].is_floating_point():
                return 1e6  # a loss or a norm: finite, and large enough to be clipped
        elif func is GROUPED_MATMUL and DTensor not in types:
            func = _grouped_matmul
        elif func.name() == _ATTENTION_BACKWARD:
            gradients = super().__torch_dispatch__(func, types, args, kwargs)
            self._see(_expanded_gradients(*args))
            return gradients
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _see(self, tensor: Any) -> None:
        if isinstance(tensor, FakeTensor) and tensor.fake_mode is self.mode and tensor.device.type == "cpu":
            self.count(tensor.untyped_storage())


def _has_no_value(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor) and tensor.constant is None


def _grouped_matmul(left: Tensor, right: Tensor, offsets: Tensor, *rest: Any, **options: Any) -> Tensor:
    """Gives a grouped matmul's result shape in any dtype, as PyTorch's fake kernel takes only bf16."""
    groups = (len(offsets),) if right.dim() == 2 and left.dim() == 2 else ()
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


def _expanded_gradients(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    """Stands for what a fake op leaves out: FlashAttention's gradients of keys and values by query head."""
    *_, window, chunk, _ = rest
    (rows, queries, heads, width), (keys, kv_heads) = query.shape, key.shape[1:3]
    seen = min(keys, queries + (window or chunk or keys))
    return query.new_empty(rows, seen, heads * (heads > kv_heads), width + value.shape[3])


def _balance_routing(model: ParallelModel) -> None:
    """Gives each rank and expert an even share of the tokens, since fake counts have no values."""

    def run_evenly(run: Callable[..., Tensor], *args: Any) -> Tensor:
        rows = next(item for item in args if isinstance(item, Tensor))

        def even_shares(tensor: Tensor) -> list[Any]:
            each, more = divmod(len(rows), tensor.shape[-1])
            shares = [each + (place < more) for place in range(tensor.shape[-1])]
            return shares if tensor.dim() == 1 else [shares] * len(tensor)

        with patch.object(FakeTensor, "tolist", even_shares):
            return run(*args)

    for module in routed_experts(model):
        experts.run_experts_through(module, partial(run_evenly, runner_of(module)))
        # A group of experts multiplies only its own share of the rows.
        experts.multiply_through(module, partial(run_evenly, experts.multiplier_of(module)))
