"""What data parallelism adds to a part's time: traffic that no work hides, and copies within the device."""

import numpy as np

from autopar.cost.candidates import Candidates
from autopar.cost.communication.overlap import exposed_s, hidden_share
from autopar.cost.communication.stages import stage_group
from autopar.cost.compute.layers import Passes, layer_passes
from autopar.cost.engines.records import States
from autopar.cost.memory.states import STATE_OPTIONS, states
from autopar.cost.part_costs import Costs
from autopar.cost.terms import Pricer, term
from autopar.options.execution import offloads_parameters
from autopar.plan.residency import pipeline_runs
from autopar.plan.sharding import state_groups


@term(
    *STATE_OPTIONS,
    "micro_batch_size",
    "pp_micro_batches",
    "dp_overlap",
    "gradients",
    "master_weights",
    needs=(states, layer_passes),
)
def data_parallel_costs(pricer: Pricer, plans: Candidates, own: States, passes: Passes) -> Costs:
    workload, hardware, profile = pricer.workload, pricer.hardware, pricer.profile
    is_piped, offloads = plans.pp_size > 1, offloads_parameters(plans.offload)
    # Which collectives each micro-batch makes. The others are made once a step.
    regathers = ((plans.zero_stage == 3) | (offloads & (plans.zero_stage == 0))) & ~is_piped
    gathers_each = regathers | ((plans.zero_stage == 2) & ~is_piped & profile.gathers_each_micro_batch)
    scatters_each = ((plans.zero_stage >= 2) | offloads) & ~is_piped
    # A lone rank's only traffic is with the host, and those copies take no processors from its work.
    exposure = np.where(plans.dp_size * plans.cp_size > 1, hardware.efficiency.dp_exposure, 1)
    hidden = plans.dp_overlap * hidden_share(hardware, profile.dp_overlap, exposure)
    hidden = hidden * (~offloads | (state_groups(plans, False)[0] > 1) | profile.prefetches_unsharded)

    in_backward_s = regathers * own.gather_s + scatters_each * own.scatter_s
    beside_s = passes.backward_s[..., None] + passes.recompute_s
    by_policy_s = exposed_s(in_backward_s[..., None], beside_s, np.asarray(hidden)[..., None])
    micro_s = exposed_s(gathers_each * own.gather_s, passes.forward_s, hidden)

    overlaps = ~is_piped | profile.overlaps_dp_in_pipeline
    idle_s = overlaps * np.maximum(passes.backward_s - in_backward_s, 0)
    step_s = exposed_s(~gathers_each * own.gather_s, overlaps * passes.forward_s, hidden)
    step_s = step_s + exposed_s(~scatters_each * own.scatter_s + own.replicate_s, idle_s, hidden)

    copy_out_s, copy_in_s, summing_s = profile.copy_times_s(workload, hardware, plans, own)
    micro_s = micro_s + (1 * gathers_each + regathers) * copy_out_s + ~is_piped * copy_in_s + summing_s
    # The matmul of a weight's gradient may itself add to the sum so far. With few tokens for each weight, as
    # an expert has, reading and writing that sum takes longer than the arithmetic.
    adding_s = profile.accumulated_bytes(plans, own) / hardware.achieved_bytes_per_s
    adding_s = exposed_s(adding_s, passes.weight_grad_s, profile.accumulation_overlap)
    hooks_s = 2 * hardware.efficiency.hooks_s * profile.computes_with_copies(workload, plans)
    # The two ends of a pipeline each hold a tied embedding, and exchange its gradient.
    tied_s = stage_group(pricer, plans).send_s(own.shard_gradient_bytes[:, pricer.parts.head, None])
    runs = pipeline_runs(plans, workload.global_batch_size)
    return Costs(
        micro_items_s={
            "matmul": adding_s[..., None],
            "launch": np.asarray(hooks_s)[..., None],
            "dp": micro_s[..., None] + by_policy_s,
        },
        # Each run of a pipeline gathers the weights and reduces the gradients anew.
        step_items_s={"dp": runs * (step_s + ~gathers_each * copy_out_s + is_piped * copy_in_s)},
        weight_grad_s=summing_s,
        fixed_s=workload.topology.trains_tied_ends * tied_s,
    )
