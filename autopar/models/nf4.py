"""The sizes of nf4, the 4-bit format of a quantized base. They load without torch."""

NF4_BLOCK = 64  # Consecutive elements of a row that share a scale, as in the QLoRA paper.
NF4_BLOCK_BYTES = NF4_BLOCK // 2 + 2  # Two codes in each byte, and then the scale in bf16.
