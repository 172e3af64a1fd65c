"""What memory buys: the fastest plan under each of several lower memory limits."""

from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.errors import InputError
from autopar.hardware.catalog import hardware_of
from autopar.hardware.figures import GIB
from autopar.search.frontier import Frontier
from autopar.search.shortlist import Found
from autopar.search.space.space import space_of

_MOST_PLANS = 6
_SHRINK = 0.87  # Each limit is this share of the peak of the plan before.
_MOST_TRIALS = 12  # For each limit. The best plan usually comes first, and the rest only prove it.


def leaner_plans(job: Job, peak_memory_gib: float) -> list[Found]:
    """Plans that need less and less memory than this peak, until none fits. No study is stored."""
    found: list[Found] = []
    while len(found) < _MOST_PLANS and (best := _fastest_within(job, _SHRINK * peak_memory_gib)):
        found.append(best)
        peak_memory_gib = best.peak_memory_gib
    return found


def _fastest_within(job: Job, limit_gib: float) -> Found | None:
    hardware = hardware_of(job.cluster)
    margin = 1 - (limit_gib * GIB + hardware.reserved_bytes) / hardware.memory_bytes
    try:
        limited = with_values(job, {"cluster.memory_margin": margin})
        frontier = Frontier(limited, space_of(limited), 1, chance=0.0)
    except InputError:
        return None
    while frontier.tried < _MOST_TRIALS and (layout := frontier.next_by_bound()):
        frontier.record(layout, layout.solve())
    return next(iter(frontier.best()), None)
