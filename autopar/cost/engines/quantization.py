"""How each library stores a frozen weight in four bits, and what it costs to multiply by one."""

from dataclasses import dataclass

from autopar.graph.records import LayerType
from autopar.plan.frozen import CODE_BYTES, DOUBLE_QUANTIZED_SCALE_BYTES, NF4_BYTES, quantized_names
from autopar.plan.workload import Workload


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """The figures in bytes are for one element of a weight."""

    sharded_bytes: float  # What dp shards and gathers.
    replicated_bytes: float = 0.0  # The scales, where every rank keeps all of them.
    traffic_bytes: float  # Read and written to dequantize it, which each matmul does anew.
    kernels: int  # Launched to dequantize one weight.
    covers_experts: bool

    def names(self, workload: Workload, layer_type: LayerType) -> set[str]:
        """Returns the weights of a layer that the job stores in four bits."""
        if workload.job.training.dtypes.frozen_weights not in ("nf4", "int4"):
            return set()
        multiplied = {op.matmul.weight for op in layer_type.ops if op.matmul and op.kind == "experts"}
        experts = {p.name for p in layer_type.parameters if p.name in multiplied and not p.trainable}
        return {*quantized_names(layer_type), *(experts if self.covers_experts else ())}


# Engine torch looks the codes up and scales them with plain PyTorch ops.
OWN_NF4 = Quantization(sharded_bytes=NF4_BYTES, traffic_bytes=10.5, kernels=6, covers_experts=False)
# One kernel reads the codes and writes 16 bits. GPTQ's int4, in groups of 128, is within 1% of this size.
BITSANDBYTES = Quantization(
    sharded_bytes=CODE_BYTES,
    replicated_bytes=DOUBLE_QUANTIZED_SCALE_BYTES,
    traffic_bytes=2.6,
    kernels=4,
    covers_experts=True,
)
