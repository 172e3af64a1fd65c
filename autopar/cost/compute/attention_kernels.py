"""Which kernel engine torch gives an attention op, as `attend` chooses at run time, and how fast that is."""

from enum import IntEnum

import numpy as np

from autopar.graph.records import CoreShape
from autopar.hardware.collectives import Array
from autopar.hardware.figures import Hardware
from autopar.models.attention_limits import FLEX_WIDTHS, fits_flash
from autopar.models.images import IMAGE_FAMILIES
from autopar.plan.workload import Workload

_WIDEST_CUDNN_HEAD, _CUDNN_WIDTH_MULTIPLE = 128, 8  # What it takes on both Hopper and Blackwell.


class Kernel(IntEnum):
    SDPA = 0  # FlashAttention-2, or whatever else SDPA has on the device.
    CUDNN = 1
    SEGMENTS = 2  # FlashAttention-2 on documents, windows or chunks, or with sinks.
    FLEX = 3  # FlexAttention in a compiled layer, and otherwise blocks.
    BLOCKS = 4  # Blocks of queries, which backward redoes.


def kernel_for(workload: Workload, core: CoreShape, seq_len: int) -> Kernel:
    graph, hardware = workload.graph, workload.hardware
    is_narrow, has_one_width = graph.element_bytes == 2, core.key_width == core.value_width
    # An image's tokens attend both ways.
    looks_ahead = core.causal and graph.takes_images and not IMAGE_FAMILIES[graph.model_type].has_grids
    is_local = (core.window or core.chunk or seq_len) < seq_len
    if not (core.alters_scores or is_local or workload.job.data.packing or looks_ahead):
        if hardware.is_cpu and (core.dropout or not has_one_width):
            return Kernel.BLOCKS
        fits = core.key_width <= _WIDEST_CUDNN_HEAD and core.key_width % _CUDNN_WIDTH_MULTIPLE == 0
        is_measured = hardware.efficiency.cudnn_gain and is_narrow and has_one_width and not core.dropout
        return Kernel.CUDNN if fits and is_measured else Kernel.SDPA
    if not (hardware.has_flash_attention and is_narrow and core.causal) or core.dropout:
        return Kernel.BLOCKS
    if not (core.caps_scores or looks_ahead):
        return Kernel.SEGMENTS if fits_flash(core.key_width, core.value_width) else Kernel.BLOCKS
    fits = has_one_width and core.key_width in FLEX_WIDTHS and not core.has_sinks
    return Kernel.FLEX if fits and hardware.efficiency.flex_share else Kernel.BLOCKS


def rate_share(kernels: np.ndarray, hardware: Hardware) -> Array:
    """Of the nominal rate. That of FlexAttention is a share of this one."""
    efficiency = hardware.efficiency
    if not efficiency.cudnn_gain:
        return efficiency.attention
    # A profile of such a device has timed cuDNN, and so overstates the other kernels.
    other = np.minimum(efficiency.attention, efficiency.cudnn_attention / efficiency.cudnn_gain)
    return np.where(kernels == Kernel.CUDNN, efficiency.cudnn_attention, other)
