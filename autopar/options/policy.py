"""What a recompute policy is, and what it may ask about the ops of a layer."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Site:
    """What a policy may ask about one op of a layer, or about a tensor that the op saves for backward."""

    name: str  # The op's module, within its layer. A collective has its mesh axis here.
    op: str  # matmul, experts, attention, delta_rule, mamba2, elementwise or collective.
    fusion: str  # Of an elementwise op: norm, activation, rotary, softmax and so on.
    block: str  # The kind of block that holds it: attention, mlp, moe or mixer; "" between blocks.
    is_routed: bool  # It works on the tokens that were sent to experts.
    is_saved_tensor: bool = False
    holds_scores: bool = False  # It is, or it builds, a matrix of queries by keys.
    is_latent: bool = False  # Its block is multi-head latent attention (MLA).
    is_block_input: bool = False  # It is a saved tensor that a block was called with.
    is_op_input: bool = False  # It is a saved tensor that a norm or the experts' activation was called with.
    is_attention_operand: bool = False  # It holds the queries, keys and values that MLA has expanded.
    matmul_index: int | None = None  # Its place among the layer's matmuls, from 0.


@dataclass(frozen=True, kw_only=True)
class Policy:
    """A name, and a predicate that says which sites are recomputed.

    Such an op runs again in backward, and such a saved tensor is not kept. A policy that `wraps_layer` is one
    checkpoint around the whole layer: it keeps the layer's input, and the output of each op or collective
    that it does not recompute. One that `wraps_blocks` has a checkpoint around each block of those kinds and
    its collectives, which keeps the block's input as the residual stream holds it.
    """

    name: str
    recomputes: Callable[[Site], bool]
    wraps_layer: bool = False
    wraps_blocks: tuple[str, ...] = ()
    wraps_norms: bool = False  # Each norm between blocks is rebuilt alone, and freed before the next block.
    wraps_activation: bool = False  # The experts' activation is rebuilt after their outputs are freed.
    copies_if_compiled: bool = False  # It copies the outputs that it keeps out of compiled code, and back.
