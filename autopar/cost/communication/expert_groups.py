"""What `ep_overlap` hides, and what it adds, on an engine that runs a rank's experts in groups."""

from dataclasses import dataclass

import numpy as np

from autopar.cost.candidates import Candidates
from autopar.cost.compute.matmul import matmul_s
from autopar.cost.compute.tables import block_of, imbalance
from autopar.cost.parts import LayerGroup
from autopar.cost.terms import Pricer
from autopar.graph.records import Op
from autopar.hardware.collectives import Array, Group
from autopar.plan.residency import FP32
from autopar.plan.sharding import OVERLAPPED_EXPERT_GROUPS

# In each pass, for a further group: two all-to-alls, two sorts and their copies, the matmuls with their
# offsets, and the activation.
GROUP_KERNELS = 20


@dataclass(frozen=True)
class ExpertGroups:
    """Of one micro-batch, as [candidates, parts]."""

    beside_forward_s: np.ndarray  # The experts' matmuls, which are the work that traffic can hide behind.
    beside_backward_s: np.ndarray
    added_forward_s: np.ndarray  # What running in groups costs the device.
    added_backward_s: np.ndarray
    host_s: np.ndarray  # And the host, in each pass.


def expert_groups(pricer: Pricer, plans: Candidates) -> ExpertGroups:
    hardware, further = pricer.hardware, OVERLAPPED_EXPERT_GROUPS - 1
    totals = np.zeros((5, len(plans), pricer.parts.count))
    # A further group's all-to-alls, there and back, each pay the latency again.
    latency_s = further * 2 * Group.of(hardware, plans.ep_size, plans.etp_size).all_to_all_s(1)
    host_s = further * GROUP_KERNELS * hardware.efficiency.launch_s
    for layers in (layers for layers in pricer.parts.groups if layers.seq_len):
        blocks = sum(block.kind == "moe" for block in layers.layer_type.blocks)
        ops = [op for op in layers.layer_type.ops if op.kind == "experts" and op.matmul]
        rows = [(0, 0, blocks * latency_s, blocks * latency_s, blocks * host_s)]
        for figures in rows + [_of_matmul(pricer, plans, layers, op) for op in ops]:
            for total, figure in zip(totals, figures, strict=False):
                total[:, layers.part, None] += layers.count * figure
    return ExpertGroups(*totals)


def _of_matmul(pricer: Pricer, plans: Candidates, layers: LayerGroup, op: Op) -> tuple[Array, ...]:
    """Returns the first four figures of `ExpertGroups` for one of the experts' matmuls."""
    hardware, size, block = pricer.hardware, pricer.workload.graph.element_bytes, block_of(layers, op)
    assert op.matmul and block
    inner, outer, local = op.matmul.inner, op.matmul.outer, block.experts / plans.ep_size
    tokens = plans.micro_batch_size * layers.seq_len / (plans.cp_size * plans.tp_size)
    rows = tokens * max(block.top_k, 1) * imbalance(pricer.workload, plans) / local
    rate = (hardware.fp32_flops_per_s if size == FP32 else hardware.flops_per_s) * hardware.efficiency.matmul
    trains = any(each.trainable for each in layers.layer_type.parameters if each.name == op.matmul.weight)

    def passes_s(groups: int) -> tuple[Array, Array]:
        forward_s, input_grad_s, weight_grad_s = (
            groups * matmul_s(hardware, height, depth, breadth, local / groups, rate, size)
            for height, depth, breadth in ((rows, inner, outer), (rows, outer, inner), (inner, rows, outer))
        )
        return forward_s, input_grad_s + trains * weight_grad_s

    (forward_s, backward_s), whole_s = passes_s(OVERLAPPED_EXPERT_GROUPS), passes_s(1)
    # The groups' weight gradients are copied into one tensor.
    joining_s = trains * 2 * local * inner * outer * size / hardware.achieved_bytes_per_s
    return forward_s, backward_s, forward_s - whole_s[0], backward_s - whole_s[1] + joining_s
