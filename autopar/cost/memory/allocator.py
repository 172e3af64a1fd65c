"""What the caching allocator reserves for a rank's tensors."""

import numpy as np

from autopar.cost.terms import Pricer
from autopar.hardware.collectives import Array

# The allocator keeps freed blocks until a request fails, and then returns them all. So near the limit, its
# cache holds about this share of the free memory.
CACHED_SHARE_OF_FREE = 0.7


def allocator_slack(pricer: Pricer) -> float:
    """Returns what fragments take even on a full device, as a share of the tensors."""
    return 0.0 if pricer.hardware.is_cpu else pricer.profile.allocator_slack


def tensor_limit_bytes(pricer: Pricer) -> float:
    """Returns the most that the live tensors of a plan that fits may take."""
    return pricer.hardware.usable_bytes / (1 + allocator_slack(pricer))


def reserved_bytes(pricer: Pricer, tensor_bytes: Array) -> Array:
    """Returns the allocator's peak. It rises with the tensors, and is over the limit only if they are."""
    needed = tensor_bytes * (1 + allocator_slack(pricer))
    cached = tensor_bytes * (0.0 if pricer.hardware.is_cpu else pricer.profile.allocator_cache)
    return needed + np.minimum(
        cached, CACHED_SHARE_OF_FREE * np.maximum(pricer.hardware.usable_bytes - needed, 0)
    )
