"""The arithmetic that a model needs whatever the plan, against which MFU is measured."""

from functools import lru_cache

from autopar.cost.compute.attention import flops_per_token
from autopar.cost.lengths import length_grid
from autopar.cost.parts import parts_of
from autopar.graph.records import evaluate
from autopar.graph.routed import unrouted_blocks
from autopar.plan.workload import Workload


@lru_cache(maxsize=64)
def model_flops(workload: Workload) -> float:
    """Of one step's matmuls and attention: without recomputation, masked scores or experts not chosen."""
    if grid := length_grid(workload):
        return float(grid.least.time @ [_of_full_rows(each) for each in grid.workloads])
    return _of_full_rows(workload)


def _of_full_rows(workload: Workload) -> float:
    parts, total = parts_of(workload), 0.0
    for group in parts.groups:
        useful = {block.path: block.top_k / block.experts for block in unrouted_blocks(group.layer_type)}
        for op in group.layer_type.ops if group.seq_len else ():
            if not group.has_backward:
                flops = evaluate(op.flops, 1, group.seq_len)
                flops = group.seq_len * flops_per_token(op.kind, op.core, group.seq_len) if op.core else flops
            elif op.core:
                flops = 3 * group.seq_len * flops_per_token(op.kind, op.core, group.seq_len)
            else:
                flops = evaluate(op.flops, 1, group.seq_len) * (
                    1 + (op.matmul.backward_matmuls if op.matmul else 2)
                )
            flops *= 1 if op.matmul else useful.get(op.block or "", 1)
            total += flops * group.count * parts.totals[group.part]
    return float(total * workload.global_batch_size)


def utilisation(workload: Workload, devices: int, step_time_s: float) -> float:
    """MFU, against the nominal rate of the devices in use."""
    hardware = workload.hardware
    rate = hardware.fp32_flops_per_s if workload.graph.element_bytes == 4 else hardware.flops_per_s
    return model_flops(workload.without_plan) / (step_time_s * devices * rate)
