"""One micro-batch's pass through each part, with its tp, cp and ep traffic, under each recompute policy."""

from dataclasses import dataclass

import numpy as np

from autopar.cost.candidates import Candidates
from autopar.cost.communication.model_parallel import Traffic, traffic
from autopar.cost.communication.overlap import exposed_s, hidden_share
from autopar.cost.compute.ops import Ops, ops
from autopar.cost.engines.records import Activations, Scratch
from autopar.cost.part_costs import Costs
from autopar.cost.terms import Pricer, term
from autopar.graph.records import STREAM
from autopar.hardware.collectives import Array
from autopar.plan.residency import offloaded_layers
from autopar.plan.sharding import work_ways

OP_ITEMS = ("matmul", "attention", "elementwise")  # The items of a time that are the ops' own work.
_BOUNDARY_OPTIONS = ("micro_batch_size", "tp_size", "cp_size", "sequence_parallel")
_COPY_PASSES = 4  # A kept output is read and written once in forward, and once in recomputation.


@dataclass(frozen=True)
class Passes:
    """How long forward and backward take, each with its traffic and its waits for the host."""

    forward_s: np.ndarray
    backward_s: np.ndarray
    weight_grad_s: np.ndarray  # The part of backward that is the weights' own matmuls.
    recompute_s: np.ndarray  # [candidates, parts, policies]
    launch_s: np.ndarray  # The part of the first two in which the device waits for the host.


def boundary_bytes(pricer: Pricer, plans: Candidates) -> Array:
    """What one micro-batch passes from a layer to the next, on one rank."""
    tokens = plans.micro_batch_size * pricer.workload.seq_len / work_ways(plans, None, STREAM)[0]
    return tokens * pricer.workload.topology.cut_bytes_per_token


def _wraps_layer(pricer: Pricer) -> np.ndarray:
    return np.array([policy.wraps_layer for policy in pricer.policies])


def _wrapped_blocks(pricer: Pricer) -> np.ndarray:
    """How many blocks have a checkpoint of their own, as [parts, policies]."""
    counts = np.zeros((pricer.parts.count, len(pricer.policies)))
    for index, policy in enumerate(pricer.policies):
        for group in pricer.parts.groups if policy.wraps_blocks else ():
            blocks = sum(block.kind in policy.wraps_blocks for block in group.layer_type.blocks)
            counts[group.part, index] += group.count * blocks
    return counts


@term("cuda_graphs", "ep_overlap", "compile", needs=(ops, traffic))
def layer_passes(pricer: Pricer, plans: Candidates, work: Ops, links: dict[str, Traffic]) -> Passes:
    efficiency, total = pricer.hardware.efficiency, work.total
    # A CUDA graph needs fixed shapes, so it leaves out the kernels of routed experts.
    routed_share = total.routed_kernels / np.maximum(total.forward_kernels, 1)
    launched = np.where(plans.cuda_graphs & pricer.parts.is_layer, routed_share, 1)
    launch_s = efficiency.launch_s * pricer.profile.launches_per_kernel * launched
    dispatch_s = links["ep"].host_s * (1 - plans.cuda_graphs * pricer.profile.graphed_dispatch_share)
    sent_s = sum(link.forward_s for link in links.values())
    forward_s = total.forward_s + sent_s
    backward_s = total.input_grad_s + total.weight_grad_s + sum(link.backward_s for link in links.values())
    # The host issues kernels ahead of the device, so it shows only where it is the slower of the two.
    # Reading the experts' token counts makes it wait for the device, which then runs out of work.
    # Under ep_overlap, another micro-batch's backward fills as much of that gap as it hides of the traffic.
    filled = plans.ep_overlap * pricer.profile.ep_overlap * (not pricer.profile.overlaps_expert_groups)
    stall = efficiency.count_stall * (1 - filled)
    hidden = np.maximum(1 - stall * (links["ep"].host_s > 0), 0)
    forward_wait_s, backward_wait_s = (
        exposed_s(kernels * launch_s + dispatch_s, busy_s, share) + efficiency.layer_s
        for kernels, busy_s, share in (
            (total.forward_kernels, forward_s, hidden),
            (total.backward_kernels, backward_s, 1),
        )
    )
    resent_s = sum(link.forward_s[..., None] * link.resent_share for link in links.values())
    # The host waits again where a whole layer or a whole MoE block is recomputed.
    waits_again = np.maximum(_wraps_layer(pricer), links["ep"].resent_share)
    recompute_s = total.rerun_s + resent_s + forward_wait_s[..., None] * waits_again
    copies = plans.compile[..., None] * np.array([policy.copies_if_compiled for policy in pricer.policies])
    if copies.any():
        pass_s = total.output_bytes / np.asarray(pricer.hardware.achieved_bytes_per_s)[..., None]
        recompute_s = recompute_s + copies * _COPY_PASSES * pass_s
    return Passes(
        forward_s=forward_s + forward_wait_s,
        backward_s=backward_s + backward_wait_s,
        weight_grad_s=total.weight_grad_s,
        recompute_s=recompute_s * pricer.parts.is_layer[:, None],
        launch_s=forward_wait_s + backward_wait_s,
    )


@term(*_BOUNDARY_OPTIONS, "cuda_graphs", "cp_method", needs=(ops, traffic))
def layer_activations(pricer: Pricer, plans: Candidates, work: Ops, links: dict[str, Traffic]) -> Activations:
    parts, total, boundary = pricer.parts, work.total, boundary_bytes(pricer, plans)
    share = np.asarray(pricer.hardware.footprint.activations)
    # A checkpoint around a layer or a block keeps its input, and so does a CUDA graph, in a copy.
    inputs = _wraps_layer(pricer) + (plans.cuda_graphs & parts.is_layer)[..., None]
    inputs = boundary[..., None] * (inputs + _wrapped_blocks(pricer))
    beside = inputs + sum(link.kept_bytes for link in links.values())
    by_policy = share[..., None] * (total.saved_bytes + total.output_bytes + beside)
    kept = by_policy[..., 0] + work.loss.kept_bytes * parts.is_head
    # Only layers are recomputed, and never so that they keep more.
    least = np.where(parts.is_layer, np.minimum(share * boundary, kept), kept)
    # The peak may lie at attention instead, where `freed_by_attention` already allows for the experts.
    attention = work.attention.scratch_bytes + (plans.cp_method == "gather_kv") * work.gathered_gradient_bytes
    spare = np.maximum(work.freed_by_attention_bytes - attention, 0)
    return Activations(
        by_policy=np.clip(by_policy, least[..., None], kept[..., None]),
        least=least,
        brief=share[..., None] * (total.brief_bytes + np.minimum(total.late_bytes, spare[..., None])),
        scratch=Scratch(
            matmul=work.matmul.scratch_bytes,
            attention=attention,
            elementwise=work.elementwise.scratch_bytes,
            loss=work.loss.scratch_bytes * parts.is_head,
            freed_by_attention=work.freed_by_attention_bytes,
            freed_by_first_matmul=work.freed_by_first_matmul_bytes,
            combine=work.combine_bytes,
            combine_cast=work.combine_cast_bytes,
        ),
    )


@term("activation_offload", needs=(ops, traffic, layer_passes, layer_activations))
def layer_costs(
    pricer: Pricer,
    plans: Candidates,
    work: Ops,
    links: dict[str, Traffic],
    passes: Passes,
    activations: Activations,
) -> Costs:
    hardware, total = pricer.hardware, work.total
    items = {name: getattr(work, name).total_s for name in OP_ITEMS}
    items["stragglers"] = total.total_s * hardware.efficiency.straggling * np.log2(hardware.nodes)
    items["launch"] = passes.launch_s
    items = {name: item[..., None] for name, item in items.items()} | {"recompute": passes.recompute_s}
    items |= {axis: (link.forward_s + link.backward_s)[..., None] for axis, link in links.items()}
    # Only a plan without a pipeline offloads, so the layers that do can be spread over all as a share.
    layers = len(pricer.parts.of_layer)
    offloaded = (offloaded_layers(plans, layers) / layers * pricer.parts.is_layer)[..., None]
    moved_bytes = offloaded * activations.by_policy
    if moved_bytes.any():
        items["offload"] = _offload_s(pricer, moved_bytes, passes)
    # The host's share must be known before a layer's policy is, so each engine offloads under one policy.
    kept = activations.least if pricer.profile.offloads_only_checkpoints else activations.by_policy[..., 0]
    return Costs(
        host_bytes=(offloaded[..., 0] * kept) @ pricer.parts.totals * hardware.devices_per_node,
        micro_items_s=items,
        forward_s=passes.forward_s,
        weight_grad_s=total.weight_grad_s,
        activation_bytes=activations.by_policy - moved_bytes,
        logit_bytes=work.loss.kept_bytes,
    )


def _offload_s(pricer: Pricer, moved_bytes: np.ndarray, passes: Passes) -> np.ndarray:
    """Activations leave for the host during forward, and return during backward."""
    hardware = pricer.hardware
    link = np.asarray(hardware.achieved_host_bytes_per_s)[..., None]
    hidden = np.asarray(hidden_share(hardware, pricer.profile.offload_overlap))[..., None]
    leaving_s, returning_s = (
        exposed_s(moved_bytes / link, beside_s[..., None], hidden)
        for beside_s in (passes.forward_s, passes.backward_s)
    )
    return leaving_s + returning_s
