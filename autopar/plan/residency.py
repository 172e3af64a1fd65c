"""Facts about a plan's memory that the cost model and the runtime share.

`plan` is a Plan, or columns of plans under the same names.
"""

from typing import Any

import numpy as np

from autopar.hardware.collectives import Array

FP32 = 4  # bytes
# The elements of an 8-bit optimizer state that share an fp32 scale, as in torchao and bitsandbytes.
INT8_BLOCK = 256
LOSS_CHUNK_LOGITS = 1 << 24  # The loss of engine torch upcasts this many logits at a time.


def format_bytes(name: Array) -> Array:
    """Return the bytes of one element in a format of `training.dtypes`, with its share of any scale."""
    return np.where(name == "bf16", 2, np.where(name == "int8", 1 + FP32 / INT8_BLOCK, FP32))


def is_adapter_input(name: str) -> bool:
    """Whether a weight is the first of a LoRA adapter's two matrices, which peft names lora_A."""
    return ".lora_A." in name


def has_one_micro_batch(plan: Any, global_batch_size: int) -> Array:
    return global_batch_size == plan.dp_size * plan.micro_batch_size


def pipeline_runs(plan: Any, global_batch_size: int) -> Array:
    """How often a step fills and drains the pipeline."""
    micro_batches = global_batch_size // (plan.dp_size * plan.micro_batch_size)
    return np.where(plan.pp_micro_batches > 0, micro_batches // np.maximum(plan.pp_micro_batches, 1), 1)


def uses_fsdp(plan: Any, element_bytes: int, offloads: Array = False) -> Array:
    """Whether engine torch applies FSDP2, which it omits where nothing is reduced, cast or offloaded."""
    return (plan.dp_size * plan.cp_size > 1) | (plan.ep_size > 1) | (element_bytes < FP32) | offloads


def keeps_weights_gathered(plan: Any) -> Array:
    return (plan.pp_size > 1) | (plan.zero_stage == 2)


def defers_weight_gradients(plan: Any) -> bool:
    """Whether the schedule delays weight gradients, as zero-bubble schedules do.

    It does not under recomputation: a delayed gradient keeps its matmul's operands, which undoes the saving.
    """
    return bool(plan.schedule.defers_weight_gradients) and set(plan.recompute) == {"none"}


def offloaded_layers(plan: Any, layers: int) -> Array:
    """How many layers' activations wait on the host. The last layer's are needed at once, so they stay."""
    share = np.round(plan.activation_offload * layers, 9)  # In floating point, 0.07 x 100 is just over 7.
    return np.minimum(np.ceil(share), layers - 1).astype(int)
