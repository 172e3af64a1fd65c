"""What passes between pipeline stages, and the few collectives that every step ends with."""

import numpy as np

from autopar.cost.candidates import Candidates
from autopar.cost.compute.layers import boundary_bytes
from autopar.cost.part_costs import Costs
from autopar.cost.terms import Pricer, term
from autopar.hardware.collectives import Array, Group
from autopar.plan.residency import FP32, pipeline_runs


def stage_group(pricer: Pricer, plans: Candidates) -> Group:
    return Group.of(pricer.hardware, plans.pp_size, plans.dp_size * plans.cp_size * plans.tp_size)


def contention_s(pricer: Pricer, plans: Candidates) -> Array:
    """A pipeline's waiting transfers delay each hop of a tp ring. A block passes round it four times."""
    groups = pricer.parts.groups
    rings = [4 * group.count * len(group.layer_type.blocks) * bool(group.seq_len) for group in groups]
    hops = np.bincount([group.part for group in groups], rings) * (plans.tp_size - 1) * (plans.pp_size > 1)
    return hops * pricer.hardware.efficiency.contended_hop_s


_OPTIONS = ("sequence_parallel", "micro_batch_size", "pp_micro_batches", "ep_overlap")


@term("tp_size", "cp_size", "pp_size", "dp_size", *_OPTIONS)
def stage_costs(pricer: Pricer, plans: Candidates) -> Costs:
    hardware, contended_s, sent = pricer.hardware, contention_s(pricer, plans), boundary_bytes(pricer, plans)
    everyone = Group.of(hardware, np.full((1, 1), hardware.devices), 1)
    batch = pricer.workload.global_batch_size
    runs = pipeline_runs(plans, batch)
    return Costs(
        micro_items_s={"tp": contended_s},
        forward_s=contended_s / 2,
        micro_batches=batch // (plans.dp_size * plans.micro_batch_size * runs),
        runs=runs,
        extra_forwards=(plans.ep_overlap & (plans.pp_size > 1))
        * int(not pricer.profile.overlaps_expert_groups),
        boundary_bytes=sent,
        send_s=stage_group(pricer, plans).send_s(sent),
        # The loss and the gradient norm are each summed over all ranks.
        fixed_s=2 * everyone.all_reduce_s(FP32) + hardware.efficiency.step_s,
    )
