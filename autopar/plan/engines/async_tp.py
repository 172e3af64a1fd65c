"""Where engine torch can run async tp, as it is priced."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from autopar.graph.records import LayerType
from autopar.models.blocks import Block, join
from autopar.options import Rule
from autopar.options.recompute import SELECTIVE_BY_OP
from autopar.plan.engines.shared_rules import tp_overlap_needs_sp

if TYPE_CHECKING:
    from autopar.plan.workload import Workload

_PCIE_BYTES_PER_S = 64e9  # PCIe 5.0 x16, each way. An NVIDIA device with faster links has NVLink.
_NVLINK_ARCHITECTURES = ("ampere", "hopper", "blackwell")


def async_tp_rules(workload: "Workload") -> Iterator[Rule]:
    hardware, graph = workload.hardware, workload.graph
    yield tp_overlap_needs_sp()
    yield Rule(
        "async_tp fuses the matmuls whose outputs selective recomputation would keep; use another policy",
        lambda async_tp, recompute: ~async_tp | (recompute != SELECTIVE_BY_OP.name),
    )
    # CPU ranks run plain collectives instead, at their price, so that a GPU's plan can be tried on them.
    if not hardware.is_cpu:
        is_linked = hardware.intra_node_bytes_per_s > _PCIE_BYTES_PER_S
        if not (is_linked and hardware.architecture in _NVLINK_ARCHITECTURES):
            yield Rule(f"async_tp needs NVLink, which {hardware.device} lacks", lambda async_tp: ~async_tp)
        yield Rule(
            "async_tp needs each tp group within a node",
            lambda async_tp, tp_size: ~async_tp | (hardware.devices_per_node % tp_size == 0),
        )
    if workload.job.training.dtypes.frozen_weights == "nf4":
        yield Rule("async_tp cannot multiply by weights in nf4", lambda async_tp: ~async_tp)
    kinds = map(graph.layer_type, dict.fromkeys(layer.kind for layer in graph.layers))
    unfused = [block for kind in kinds for block in kind.blocks if not _is_fused(kind, block)]
    if dense := next((block for block in unfused if block.kind != "moe"), None):
        yield Rule(
            f"async_tp needs blocks that begin and end with plain linears, and train one of the first; "
            f"{dense.path} does not",
            lambda async_tp: ~async_tp,
        )
    elif unfused:  # Under ep, an MoE block has no tp traffic.
        yield Rule("async_tp needs ep for MoE blocks", lambda async_tp, ep_size: ~async_tp | (ep_size > 1))


def _is_fused(layer_type: LayerType, block: Block) -> bool:
    """Whether async tp can fuse both ends of a block. An adapter on its last linear prevents that."""
    last = join(block.path, block.output)
    return bool(block.entries) and sum(bool(op.matmul) and op.name == last for op in layer_type.ops) == 1
