"""A rank's peak memory: what the allocator reserves on a GPU, and the live tensors' bytes on a CPU."""

import gc
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar.compat.pytorch import TorchDispatchMode, tree_leaves


class LiveTensors(TorchDispatchMode):
    """Counts each storage from the op that makes it until it is freed. It slows every op down."""

    def __init__(self, device_type: str = "cpu") -> None:
        super().__init__()
        self.device_type = device_type
        self.live_bytes = self.peak_bytes = 0
        self._sizes: dict[int, tuple[Any, int]] = {}

    @contextmanager
    def counting(self) -> Iterator[None]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for tensor in (item for item in gc.get_objects() if issubclass(type(item), Tensor)):
                self._see(tensor)
                self._see(tensor.grad)
        resize = torch.UntypedStorage.resize_

        def resized(storage: Any, size: int) -> Any:  # how FSDP2 frees and restores gathered weights
            resize(storage, size)
            self.count(storage)
            return storage

        with patch.object(torch.UntypedStorage, "resize_", resized), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # its local ops come back here
        result = func(*args, **kwargs or {})
        for leaf in tree_leaves(result):
            self._see(leaf)
        return result

    def _see(self, tensor: Any) -> None:
        if type(tensor) in (Tensor, torch.nn.Parameter) and tensor.device.type == self.device_type:
            self.count(tensor.untyped_storage())

    def count(self, storage: Any) -> None:
        key = id(storage)
        watcher, before = self._sizes.get(key) or (weakref.ref(storage, lambda _: self._forget(key)), 0)
        self._sizes[key] = watcher, storage.nbytes()
        self.live_bytes += storage.nbytes() - before
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _forget(self, key: int) -> None:
        self.live_bytes -= self._sizes.pop(key)[1]


class PeakMemory:
    """Tracks a rank's peak memory over its steps.

    On a CPU, counting is slow, so after two steps it is done only for a step whose longest row is longer
    than any since the first. Other steps hold no more than those did.
    """

    COUNTED_STEPS = 2

    def __init__(self, device: torch.device) -> None:
        self.device, self.bytes, self._steps, self._longest_row = device, 0, 0, 0
        gc.collect()  # What loading or an earlier model left behind is no part of a step's peak.
        if device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)

    def counts(self, longest_row: int) -> bool:
        """Whether the next step's tensors will be counted, which slows it down."""
        is_due = self._steps < self.COUNTED_STEPS or longest_row > self._longest_row
        return self.device.type == "cpu" and is_due

    @contextmanager
    def step(self, longest_row: int = 0) -> Iterator[None]:
        counts = self.counts(longest_row)
        if self._steps:  # The first step does not yet hold the optimizer's states.
            self._longest_row = max(self._longest_row, longest_row)
        self._steps += 1
        if self.device.type != "cpu":
            yield
            self.bytes = torch.cuda.max_memory_reserved(self.device)
        elif counts:
            tensors = LiveTensors()
            with tensors.counting():
                yield
            self.bytes = max(self.bytes, tensors.peak_bytes)
        else:
            yield
