"""What a rank holds only for a moment: gathered weights, scratch space and gradients on their way."""

from autopar.cost.candidates import Candidates
from autopar.cost.compute.layers import layer_activations
from autopar.cost.engines.records import Activations, States
from autopar.cost.memory.states import FORMAT_OPTIONS, STATE_OPTIONS, states
from autopar.cost.part_costs import Costs
from autopar.cost.terms import Pricer, term
from autopar.hardware.figures import GIB

_OPTIONS = ("micro_batch_size", "pp_micro_batches", "ep_overlap", "activation_offload", "cuda_graphs")


@term(*STATE_OPTIONS, *FORMAT_OPTIONS, *_OPTIONS, "sequence_parallel", needs=(states, layer_activations))
def transient_costs(pricer: Pricer, plans: Candidates, own: States, activations: Activations) -> Costs:
    workload, parts, footprint = pricer.workload, pricer.parts, pricer.hardware.footprint
    found = pricer.profile.transients(workload, parts, plans, own, activations)
    # A tower's backward comes last, when the layers' activations are gone but its own are not.
    has_tower = bool(workload.topology.towers and workload.job.training.vision_tokens)
    in_backward = activations.scratch.of_ops + activations.by_policy[..., 0]
    absent_bytes = pricer.profile.absent_gradient_bytes(workload, plans, own)
    # One more layer is alive where a forward runs beside a backward, or a layer returns from the host.
    pairs_passes = plans.ep_overlap & (not pricer.profile.overlaps_expert_groups)
    has_extra_layer = (pairs_passes & (plans.pp_size == 1)) | (plans.activation_offload > 0)
    extra_bytes = (has_extra_layer * parts.is_layer)[..., None] * activations.by_policy
    # CUDA graphs have a memory pool of their own, whose scratch space the head cannot reuse.
    pool_bytes = plans.cuda_graphs * parts.is_layer * activations.scratch.of_ops
    return Costs(
        activation_bytes=found.activation_bytes,
        first_gradient_bytes=footprint.states * absent_bytes,
        gathered_bytes=found.gathered_bytes + pool_bytes + footprint.fixed_gib * GIB,
        backward_bytes=(found.backward_bytes + extra_bytes) * ~parts.is_embedding[:, None],
        final_bytes=found.final_bytes + has_tower * parts.is_embedding * in_backward,
    )
