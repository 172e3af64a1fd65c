"""The cost model: the terms whose contributions add up to each part's costs."""

from autopar.cost.candidates import Candidates
from autopar.cost.communication.data_parallel import data_parallel_costs
from autopar.cost.communication.stages import stage_costs
from autopar.cost.compute.layers import layer_costs
from autopar.cost.memory.states import state_costs
from autopar.cost.memory.transients import transient_costs
from autopar.cost.part_costs import Costs, total_costs
from autopar.cost.reference import reference_costs
from autopar.cost.terms import Pricer, Term

# No contribution is negative, so any of them alone gives a lower bound.
# An estimate lists its items in this order.
COST_TERMS: list[Term[Costs]] = [
    layer_costs,
    stage_costs,
    data_parallel_costs,
    state_costs,
    transient_costs,
    reference_costs,
]


def costs_of(pricer: Pricer, candidates: Candidates, *, itemised: bool = False) -> Costs:
    return total_costs(pricer, COST_TERMS, candidates, itemised=itemised, is_bound=False)
