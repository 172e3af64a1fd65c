"""A frozen reference model: a second copy of the trained weights' shards, and a forward pass of its own."""

import numpy as np

from autopar.cost.candidates import Candidates
from autopar.cost.communication.overlap import exposed_s, hidden_share
from autopar.cost.compute.layers import Passes, layer_passes
from autopar.cost.engines.records import States
from autopar.cost.memory.states import STATE_OPTIONS, states
from autopar.cost.part_costs import Costs
from autopar.cost.terms import Pricer, term
from autopar.options.execution import offloads_parameters
from autopar.plan.residency import FP32, keeps_weights_gathered


@term(*STATE_OPTIONS, "master_weights", needs=(states, layer_passes))
def reference_costs(pricer: Pricer, plans: Candidates, own: States, passes: Passes) -> Costs:
    """The reference takes the model's place while it runs, so it needs no gathered copies of its own."""
    workload, hardware = pricer.workload, pricer.hardware
    if not workload.job.training.reference_model:
        return Costs()
    widening = np.where(plans.master_weights == "none", 1, FP32 / workload.graph.element_bytes)
    copy_bytes, on_host = own.shard_weight_bytes * widening, offloads_parameters(plans.offload)
    gathers_each = ~keeps_weights_gathered(plans)
    hidden = hidden_share(hardware, pricer.profile.dp_overlap, hardware.efficiency.dp_exposure)
    micro_s = passes.forward_s + exposed_s(gathers_each * own.gather_s, passes.forward_s, hidden)
    # Changing places, there and back, makes six copies, each of which reads and writes.
    exchange_s = 12 * copy_bytes / hardware.achieved_bytes_per_s
    return Costs(
        micro_items_s={"reference": micro_s[..., None]},
        step_items_s={"reference": exchange_s + ~gathers_each * own.gather_s},
        forward_s=micro_s,
        held_items_bytes={"reference": ~on_host * copy_bytes},
        host_bytes=((on_host * copy_bytes) @ pricer.parts.totals)[:, None]
        / plans.pp_size
        * hardware.devices_per_node,
    )
