"""The shapes that each attention kernel is given, for the runtime and for the cost model."""

QUERY_BLOCK = 512  # The queries that are taken at a time where no fused kernel applies.
# cuDNN builds a plan for each length, which takes far longer than a call. So it gets only multiples of this.
CUDNN_LENGTH_MULTIPLE = 128
FLEX_WIDTHS = (64, 128, 256)  # Those for which PyTorch has tuned its tiles.


def fits_flash(key_width: int, value_width: int) -> bool:
    """Whether FlashAttention takes such heads on every GPU. Some lack a backward for 193 to 224."""
    width = max(key_width, value_width)
    return width <= 192 or 224 < width <= 256
