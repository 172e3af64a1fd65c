"""The private parts of PyTorch's pipelines that autopar relies on."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, stage
from torch.distributed.pipelining.schedules import _batch_p2p
from torch.distributed.pipelining.stage import _RecvInfo

from autopar.compat.targets import require

# PyTorch 2.12 rewrote the stage. Before, stages did not vote on inferring their shapes, a receive buffer
# needed its gradient from the start, and the schedules batched every message.
IS_OLD_PIPELINING = hasattr(stage, "_RootArgPlaceholder")

_SENDS_IN_FLIGHT = 2
_SCHEDULE_NAMES = {
    "gpipe": "GPipe",
    "1f1b": "1F1B",
    "interleaved_1f1b": "Interleaved1F1B",
    "interleaved_zero_bubble": "InterleavedZeroBubble",
    "zbv": "ZBVZeroBubble",
    "dualpipev": "DualPipeV",
}

# If PyTorch renamed one of these, LeanStage's version would silently never be called.
OVERRIDDEN_METHODS = (
    "_prepare_forward_infra",
    "_prepare_backward_infra",
    "_get_init_p2p_neighbors_ops",
    "get_fwd_recv_ops",
    "get_bwd_recv_ops",
    "get_fwd_send_ops",
    "get_bwd_send_ops",
    "forward_one_chunk",
    "backward_one_chunk",
    "perform_reduce_grad",
)


class LeanStage(PipelineStage):
    """A stage that holds a boundary tensor only while its micro-batch is in flight.

    PyTorch's keeps what it receives and sends for every micro-batch until the step ends. The module
    needs a `micro_batch` attribute, which is set before each forward, and a `finish` method.
    """

    sends_itself = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require(PipelineStage, *OVERRIDDEN_METHODS)
        super().__init__(*args, **kwargs)
        self._sends: deque[Any] = deque()

    @contextmanager
    def _on_meta(self) -> Iterator[None]:
        device, self.device = self.device, torch.device("meta")
        try:
            yield
        finally:
            self.device = device

    def _prepare_forward_infra(self, *args: Any, **kwargs: Any) -> Any:
        with self._on_meta():
            return super()._prepare_forward_infra(*args, **kwargs)

    def _prepare_backward_infra(self, *args: Any, **kwargs: Any) -> Any:
        with self._on_meta():
            return super()._prepare_backward_infra(*args, **kwargs)

    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        # At the turn of a V-shaped schedule, PyTorch 2.11 would greet its own rank, which gloo cannot do.
        return [op for op in super()._get_init_p2p_neighbors_ops() if op.peer != dist.get_rank()]

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        _move_buffers(self.args_recv_info[fwd_chunk_id], self.device)
        return super().get_fwd_recv_ops(fwd_chunk_id)

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        _move_buffers(self.grad_recv_info[bwd_chunk_id], self.device)
        return super().get_bwd_recv_ops(bwd_chunk_id)

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[dist.P2POp]:
        return self._send(super().get_fwd_send_ops(fwd_chunk_id))

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[dist.P2POp]:
        return self._send(super().get_bwd_send_ops(bwd_chunk_id))

    def _send(self, ops: list[dist.P2POp]) -> list[dist.P2POp]:
        if not (self.sends_itself and ops):
            return ops
        # NCCL puts batched and unbatched messages on different communicators, where they never meet.
        # The schedule posts its receives through this function, so the sends must go through it too.
        self._sends.extend(_batch_p2p(ops))
        while len(self._sends) > _SENDS_IN_FLIGHT:
            self._sends.popleft().wait()
        return []

    def finish_sends(self) -> None:
        while self._sends:
            self._sends.popleft().wait()

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self.submod.micro_batch = fwd_chunk_id  # type: ignore[assignment]
        return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
        try:
            super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)
        except RuntimeError as error:  # PyTorch wraps the cause, such as running out of memory.
            raise error.__cause__ or error from None
        self.backward_state.pop(bwd_chunk_id, None)
        if self.is_first:
            self.bwd_cache.pop(bwd_chunk_id, None)
        _move_buffers((*self.args_recv_info[bwd_chunk_id], *self.grad_recv_info[bwd_chunk_id]), "meta")

    def perform_reduce_grad(self, grad_scale_factor: int) -> None:
        self.submod.finish()  # type: ignore[operator]


def _move_buffers(infos: Any, device: torch.device | str) -> None:
    for info in infos:
        if isinstance(info, _RecvInfo) and (buffer := info.buffer) is not None:
            info.buffer = torch.empty(buffer.shape, dtype=buffer.dtype, device=device)
            info.buffer.requires_grad_(IS_OLD_PIPELINING and buffer.requires_grad)


def action_lists(
    schedule: str, ranks: int, virtual_stages: int, micro_batches: int
) -> list[list[tuple[str, int]]]:
    """Returns each rank's actions in order, each as a letter and a stage.

    F is a forward and B a backward. I and W are a backward's halves, for the input's and the weights'
    gradients.
    """
    from torch.distributed.pipelining._schedule_visualizer import get_schedule_ops

    name = _SCHEDULE_NAMES[schedule]
    return [
        [
            (part.computation_type.value, part.stage_index)
            for action in actions
            if action
            for part in action.sub_actions or [action]
            if part.computation_type.value in ("F", "B", "I", "W")
        ]
        for actions in get_schedule_ops(name, ranks, micro_batches, virtual_stages)
    ]
