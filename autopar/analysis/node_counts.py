"""Which numbers of nodes are worth a search. `days_on` gives None for a count on which no plan fits."""

from collections.abc import Callable, Sequence

from autopar.config.job import Job

COUNTED_NODES = 64  # Beyond this many, the count is doubled until one fits, and then those below are tried.
MOST_DEVICES = 16_384  # The doubling gives up here.
_DEFAULT_GROWTH = 8  # The default rows end at this many times the fewest nodes.
# A round count has at most this many significant bits: 8, 10, 12, 14, 16, 20 and so on.
_ROUND_COUNT_BITS = 3
_MOST_TRIED = 16  # For a deadline, in either direction. That many round counts span a factor of 16.
_ONE_DOUBLING = 1 << (_ROUND_COUNT_BITS - 1)  # In round counts.
DaysOn = Callable[[int], float | None]


def fewest_fitting(days_on: DaysOn, job: Job, asked: Sequence[int]) -> int | None:
    """Return the fewest nodes on which a plan fits, or None.

    A count may fit where the next does not, so every count below a fitting one is tried.
    """
    most = MOST_DEVICES // job.cluster.devices_per_node
    doubled = (1 << power for power in range(most.bit_length()))
    probes = sorted({*range(1, min(COUNTED_NODES, most) + 1), *doubled, job.cluster.nodes, *asked})
    fitting = next((count for count in probes if days_on(count)), None)
    return fitting and next(count for count in range(1, fitting + 1) if days_on(count))


def default_counts(job: Job, fewest: int | None) -> list[int]:
    if fewest is None:
        return [job.cluster.nodes]
    doubled = (1 << power for power in range((fewest * _DEFAULT_GROWTH).bit_length()))
    return [count for count in (fewest, job.cluster.nodes, *doubled) if count >= fewest]


def counts_near_deadline(days_on: DaysOn, job: Job, known: Sequence[int], deadline_days: float) -> list[int]:
    """Return the cheapest and the smallest round count that meet the deadline, and the nearest miss.

    The walk starts where the most efficient of the `known` counts would meet it, if scaling were perfect. A
    count that suits the batch can be far better than its neighbours, so in either direction the walk goes on
    for one doubling after the answer has changed.
    """
    node_days = {count: count * days for count in known if (days := days_on(count))}
    if not node_days:
        return []
    most = max(MOST_DEVICES // job.cluster.devices_per_node, *node_days)
    heads, shifts = range(1, 1 << _ROUND_COUNT_BITS), range(most.bit_length())
    round_counts = sorted({head << shift for head in heads for shift in shifts})
    round_counts = [count for count in round_counts if min(node_days) <= count <= most]
    ideal = min(node_days.values()) / deadline_days
    above, below = (
        [count for count in round_counts if count >= ideal],
        [count for count in round_counts if count < ideal],
    )
    met: dict[int, float] = {}
    missed: dict[int, float] = {}
    for counts, sought in ((above, met), (below[::-1], missed)):
        stop = _MOST_TRIED
        for place, count in enumerate(counts):
            if place >= stop:
                break
            if days := days_on(count):
                (met if days <= deadline_days else missed)[count] = days
            if count in sought:
                stop = min(stop, place + _ONE_DOUBLING)
    chosen = {min(met), min(met, key=lambda count: count * met[count])} if met else set()
    return sorted(chosen | ({min(missed, key=missed.__getitem__)} if missed else set()))
