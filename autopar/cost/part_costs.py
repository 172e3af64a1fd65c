"""What each part costs at each candidate, under each recompute policy. A plan adds up its parts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Annotated, Any, get_args

import numpy as np

from autopar.cost.candidates import Candidates
from autopar.cost.lengths import Weights
from autopar.cost.terms import Pricer, Term
from autopar.hardware.collectives import Array

Items = Mapping[str, Array]
TOTAL = "total"
# How many of the axes [candidates, parts, policies] a figure has.
ByCandidate = Annotated[Array, 1]
ByPart = Annotated[Array, 2]
ByPolicy = Annotated[Array, 3]
# Figures by the name of an item in an estimate's breakdown.
ItemsByPart = Annotated[Items, 2]
ItemsByPolicy = Annotated[Items, 3]


@dataclass(frozen=True)
class Costs:
    """Of one rank. A term gives those that it contributes to, and the terms' contributions add up."""

    micro_items_s: ItemsByPolicy = field(default_factory=dict)  # For each micro-batch.
    step_items_s: ItemsByPart = field(default_factory=dict)  # Once a step.
    forward_s: ByPart = 0.0  # The part of a micro-batch's time that is forward.
    weight_grad_s: ByPart = 0.0  # The part that a zero-bubble schedule can put off.
    held_items_bytes: ItemsByPart = field(default_factory=dict)  # All through the step.
    first_gradient_bytes: ByPart = 0.0  # The held gradients that do not yet exist while activations peak.
    activation_bytes: ByPolicy = 0.0  # For each micro-batch in flight.
    logit_bytes: ByCandidate = 0.0  # The part of the head's activations that is logits.
    # A rank needs each of these three once, at the largest size among its parts.
    gathered_bytes: ByPart = 0.0  # All through the step.
    backward_bytes: ByPolicy = 0.0  # As backward starts.
    final_bytes: ByPart = 0.0  # As backward ends.
    micro_batches: ByCandidate = 0.0  # In one run of the pipeline.
    runs: ByCandidate = 0.0  # Of the pipeline, in one step.
    extra_forwards: ByCandidate = 0.0  # By how many the warm-up exceeds the schedule's own.
    boundary_bytes: ByCandidate = 0.0  # What one micro-batch sends to the next stage.
    send_s: ByCandidate = 0.0
    fixed_s: ByCandidate = 0.0  # Once a step, whatever the rank holds.
    host_bytes: ByCandidate = 0.0  # On each node.

    @cached_property
    def micro_s(self) -> np.ndarray:
        return _sum(self.micro_items_s)

    @cached_property
    def step_s(self) -> np.ndarray:
        return _sum(self.step_items_s)

    @cached_property
    def held_bytes(self) -> np.ndarray:
        return _sum(self.held_items_bytes)


def _sum(items: Items) -> Array:
    first, *others = items.values()
    return sum(others, first)


def least_padded(pricer: Pricer, wanted: Term[Costs], candidates: Candidates) -> tuple[Costs, np.ndarray]:
    """Evaluates one term as `Pricer.evaluate` does, for rows that have the least possible padding."""
    if pricer.grid is None:
        return pricer.evaluate([wanted], candidates)[0]
    costs = _mixed(pricer, pricer.grid.least, lambda each: each.evaluate([wanted], candidates)[0][0])
    return costs, candidates.distinct(wanted.key)[1]


def total_costs(
    pricer: Pricer, terms: list[Term[Costs]], candidates: Candidates, *, itemised: bool, is_bound: bool = True
) -> Costs:
    """Adds up the terms over the data's lengths. For a lower bound, rows have the least possible padding."""
    if pricer.grid is None:
        return _at_one_length(pricer, terms, candidates, itemised)
    weights = pricer.grid.least if is_bound or not len(candidates) else pricer.grid.weights(candidates)
    return _mixed(pricer, weights, lambda each: _at_one_length(each, terms, candidates, itemised))


def _mixed(pricer: Pricer, weights: Weights, costs_at: Callable[[Pricer], Costs]) -> Costs:
    """Mixes the costs at each length. A figure's unit says whether it is a time or a size."""
    used = np.flatnonzero(np.atleast_2d(weights.time + weights.memory).any(0))[::-1]
    priced = [costs_at(pricer.by_length[index]) for index in used]

    def mix(figures: list[Any], shares: np.ndarray) -> Any:
        if isinstance(figures[0], Mapping):
            names = dict.fromkeys(name for items in figures for name in items)
            return {name: mix([items.get(name, 0.0) for items in figures], shares) for name in names}
        weighted = (
            figure * (share.reshape(-1, *[1] * (np.ndim(figure) - 1)) if share.ndim else share)
            for figure, share in zip(figures, shares.T[used], strict=True)
            if share.any()
        )
        return sum(weighted)

    by_unit = {"s": weights.time, "bytes": weights.memory}
    mixed = {
        figure.name: mix([getattr(costs, figure.name) for costs in priced], by_unit[unit])
        for figure in fields(Costs)
        if (unit := figure.name.rpartition("_")[2]) in by_unit
    }
    return replace(priced[0], **mixed)


def _at_one_length(pricer: Pricer, terms: list[Term[Costs]], candidates: Candidates, itemised: bool) -> Costs:
    """With every array at its full shape. Unless `itemised`, each set of items is a single total.

    The times of a micro-batch are summed over the step's runs of the pipeline.
    """
    results = pricer.evaluate(terms, candidates)
    full = (len(candidates), pricer.parts.count, len(pricer.policies))
    totals: dict[str, Any] = {}
    for figure in fields(Costs):
        shape, sums = full[: get_args(figure.type)[1]], dict[str, Array]()
        for result, rows in results:
            own = getattr(result, figure.name)
            items = own if isinstance(own, Mapping) else {TOTAL: own}
            for name, value in (items if itemised or len(items) < 2 else {TOTAL: _sum(items)}).items():
                if isinstance(value, np.ndarray) or value:
                    key = name if itemised else TOTAL
                    sums[key] = sums.get(key, 0) + _spread(np.asarray(value), rows, len(shape))
        sums = {name: np.broadcast_to(value, shape) for name, value in (sums or {TOTAL: 0.0}).items()}
        totals[figure.name] = sums[TOTAL] if figure.default == 0 else sums
    return _over_all_runs(Costs(**totals))


def _over_all_runs(costs: Costs) -> Costs:
    """Several runs of a pipeline take as long as one whose micro-batches are that many times slower."""
    if (costs.runs <= 1).all():
        return costs
    runs = costs.runs[:, None]
    return replace(
        costs,
        micro_items_s={name: item * runs[..., None] for name, item in costs.micro_items_s.items()},
        forward_s=costs.forward_s * runs,
        weight_grad_s=costs.weight_grad_s * runs,
        send_s=costs.send_s * costs.runs,
    )


def _spread(value: np.ndarray, rows: np.ndarray, axes: int) -> np.ndarray:
    """A term's figure with a row for each candidate. It may give a column [candidates, 1] for any figure."""
    if value.ndim == 0:
        return value
    value = value[rows] if len(value) > 1 else value
    return value[:, 0] if value.ndim > axes else value.reshape(*value.shape, *[1] * (axes - value.ndim))
