"""The settings of PyTorch's caching allocator."""

import torch

# Every supported version reads all of these. The second is the older name, and the third is ROCm's.
ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


def set_expandable_segments(is_on: bool) -> None:
    """Applies to all later allocations.

    The variables would not do, as they are read only once, and importing a model may already start CUDA.
    """
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{is_on}")
