"""How safe a search's plans must be where none is as safe as asked, and what more risk would gain."""

import math

from autopar.config.job import Job
from autopar.cost.uncertainty.headroom import UNKNOWN_HOST_CHANCE
from autopar.search.frontier import Frontier
from autopar.search.shortlist import Found
from autopar.search.space.space import Space

_STEPS = 100  # The likeliest plans are found to within one percent.
_LEAST_GAIN = 0.005  # Of the step time. A riskier plan that gains less is not worth a line.


def safest_frontier(job: Job, space: Space, top: int) -> Frontier:
    """The job's search. Where no plan is as safe as it asks, a search of the likeliest plans."""
    asked = Frontier(job, space, top)
    if asked.chance == 0 or asked.has_plan():
        return asked
    if not asked.with_chance(0.0).has_plan():
        return asked.with_chance(0.0)
    likeliest = _likeliest(asked)
    # Where an unknown host is what limits the chance, that is no reason to risk the devices' memory too.
    if likeliest.chance == UNKNOWN_HOST_CHANCE:
        return _likeliest(asked.with_chance(asked.chance, trusts_host=True))
    return likeliest


def _likeliest(asked: Frontier) -> Frontier:
    """The search with the highest chance, up to the asked one, at which some plan fits."""
    reached, missed = 0, math.floor(asked.chance * _STEPS + 1e-6) + 1
    while missed - reached > 1:
        middle = (reached + missed) // 2
        if asked.with_chance(middle / _STEPS).has_plan():
            reached = middle
        else:
            missed = middle
    return asked.with_chance(reached / _STEPS)


def riskier_plan(frontier: Frontier) -> Found | None:
    """The fastest plan that fits on the winner's nodes, if it is clearly faster than the winner."""
    best = frontier.best()
    if not best or frontier.chance == 0:
        return None
    limit = frontier.with_chance(0.0, top=1)
    nodes = best[0].layout.branch.workload.hardware.nodes
    limit.branches = [branch for branch in limit.branches if branch.workload.hardware.nodes == nodes]
    limit.shortlist.ceiling_s = best[0].step_time_s * (1 - _LEAST_GAIN)
    return next(iter(limit.settle()), None)
