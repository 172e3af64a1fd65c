"""Giving a GPU rank expandable segments, which grow in place, so that tensors of new sizes leave no gaps.

Only autopar's own ranks get them. A user's loop may share tensors between processes by CUDA IPC, which
expandable segments break in many containers.
"""

import os
import warnings

import torch

from autopar.compat.allocator import ALLOCATOR_VARIABLES, set_expandable_segments
from autopar.errors import AutoparWarning, one_line
from autopar.launch.shortage import shortage_in

# PyTorch would drop this registration of the allocator's memory with NCCL if the segments were expandable.
_NCCL_REGISTRATION = "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"


def use_expandable_segments(device: torch.device) -> None:
    """Call it before the first allocation. It leaves alone an allocator that the user has configured."""
    if any(os.environ.get(name) for name in ALLOCATOR_VARIABLES):
        return
    if torch.version.hip or os.environ.get(_NCCL_REGISTRATION, "0") != "0":  # ROCm lacks them before 7.0.
        return
    set_expandable_segments(True)
    try:
        torch.empty(1, device=device)
    except RuntimeError as error:
        if shortage_in(error):  # The run's own checks report a full device.
            return
        set_expandable_segments(False)  # Some virtual GPUs cannot map virtual memory.
        if os.environ.get("LOCAL_RANK", "0") == "0":
            message = f"this device has no expandable segments ({one_line(error)}), so memory may fragment"
            warnings.warn(message, AutoparWarning, stacklevel=2)
