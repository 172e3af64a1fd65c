"""How frozen weights are stored. The rules, the cost model and the runtime all read this."""

from typing import Any

import numpy as np

from autopar.graph.records import LayerType
from autopar.hardware.collectives import Array
from autopar.models.blocks import join
from autopar.models.nf4 import NF4_BLOCK, NF4_BLOCK_BYTES

# These three are for one element. The first is engine torch's format, and the others are bitsandbytes'.
NF4_BYTES = NF4_BLOCK_BYTES / NF4_BLOCK
CODE_BYTES = 0.5
# Double quantization keeps a byte for each block's scale, and an fp32 scale for every 256 of those.
DOUBLE_QUANTIZED_SCALE_BYTES = (1 + 4 / 256) / NF4_BLOCK


def quantized_names(layer_type: LayerType) -> tuple[str, ...]:
    """Lists the weights that `frozen_weights: nf4` quantizes: those of a layer's frozen linears.

    A router stays as it is. So does a mixer's output projection, whose weight a fused kernel reads directly.
    """
    multiplied = {op.matmul.weight for op in layer_type.ops if op.matmul}
    mixers = {block.path: block for block in layer_type.blocks if block.kind == "mixer"}
    outputs = {join(block.path, block.output, "weight") for block in mixers.values()}
    return tuple(
        parameter.name
        for parameter in (layer_type.parameters if layer_type.section == "decoder" else ())
        if parameter.name in multiplied - outputs
        and parameter.name.endswith(".weight")
        and not parameter.trainable
        and parameter.role != "router"
        and (parameter.role != "special" or parameter.block in mixers)
        and len(parameter.shape) == 2
        and parameter.shape[1] % NF4_BLOCK == 0
    )


def skips_fsdp(plan: Any, shards: Array) -> Array:
    """Whether frozen weights that need no cast are used where they lie, as FSDP2 would only copy them.

    `shards` is the number of ranks that share one copy of them.
    """
    return (shards == 1) & np.logical_not(plan.offload)
