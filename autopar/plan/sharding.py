"""The sharding table: what each mesh axis does to a parameter, an op or a saved tensor.

The cost model and the runtime both read it. `plan` is a Plan, or columns of plans under the same names.
"""

from typing import Any

import numpy as np

from autopar.graph.records import INPUT, KEY_VALUE, LOGITS, SPLIT, STREAM, LayerType, Parameter
from autopar.hardware.collectives import Array
from autopar.models.blocks import Block, Split

OVERLAPPED_EXPERT_GROUPS = 2  # Under ep_overlap, engine torch runs a rank's experts in this many groups.


def block_allows(block: Block, ranks: Array) -> Array:
    distinct, index = np.unique(ranks, return_inverse=True)
    return np.array([block.allows(int(count)) for count in distinct], bool)[index].reshape(np.shape(ranks))


def routes_own_tokens(plan: Any, block: Block | None) -> Array:
    """Whether each tp rank holds the whole block and runs it on its own tokens, as for MoE under ep."""
    if block is None:
        return np.False_
    return ((plan.ep_size > 1) & (block.kind == "moe")) | block.on_own_tokens


def mixer_cp_ways(plan: Any, block: Block) -> Array:
    """Count the cp ranks that share out a mixer's heads. A recurrence cannot be split by token."""
    if not block.splits:
        return 1
    return np.where(block_allows(block, plan.tp_size * plan.cp_size), plan.cp_size, 1)


def ulysses_ranks(cp_method: Array, cp_size: Array, tp_size: Array, devices_per_node: int) -> Array:
    """How many cp ranks exchange heads for tokens. Under `hierarchical`, they are those of one node."""
    on_a_node = np.gcd(cp_size, np.maximum(devices_per_node // tp_size, 1))
    return np.where(cp_method == "ulysses", cp_size, np.where(cp_method == "hierarchical", on_a_node, 1))


def is_latent_attention(layer_type: LayerType, block: Block | None) -> bool:
    """Whether the block expands its keys and values from a low-rank vector (MLA)."""
    ops = (op for op in layer_type.ops if block and op.block == block.path)
    return any(op.name.endswith("kv_b_proj") for op in ops)


def work_ways(
    plan: Any, block: Block | None, sharding: str, regathers_inputs: bool = False
) -> tuple[Array, Array]:
    """Return the number of shards along the tokens, and along the width, of an op or a saved tensor."""
    tp, cp = plan.tp_size, plan.cp_size
    stream = cp * np.where(plan.sequence_parallel, tp, 1)
    if sharding == STREAM or (sharding == INPUT and regathers_inputs):
        return np.where(routes_own_tokens(plan, block), cp * tp, stream), 1
    if sharding == LOGITS:
        return cp, np.where(plan.loss_parallel, tp, 1)
    width = tp if sharding == SPLIT else 1
    if block is None:
        return cp, width
    if block.kind == "mixer":
        return 1, width * (mixer_cp_ways(plan, block) if sharding == SPLIT else 1)
    if sharding == KEY_VALUE:
        width = np.minimum(tp, max(block.kv_heads, 1))
    is_routing = routes_own_tokens(plan, block)
    return np.where(is_routing, cp * tp, cp), np.where(is_routing, 1, width)


def is_stored_split(plan: Any, split: Split | None, block: Block | None) -> Array:
    """Whether a tp rank stores only its shard. Ranks that share a KV head store the whole matrix."""
    if split is None:
        return np.zeros(np.shape(plan.tp_size), bool)
    fewest = min((segment.units for segment in split.segments if segment.shared), default=np.inf)
    return (plan.tp_size <= fewest) & ~routes_own_tokens(plan, block)


def is_on_ep(plan: Any, parameter: Parameter) -> Array:
    return (plan.ep_size > 1) & (parameter.role == "expert")


def state_groups(plan: Any, on_ep: Array) -> tuple[Array, Array, Array]:
    """How many ranks share one copy of a parameter's states, how many copies exist, and the ranks' stride."""
    inner = np.where(on_ep, plan.ep_size * plan.etp_size, plan.tp_size)
    holders = plan.dp_size * plan.cp_size * plan.tp_size // inner
    shards = np.where(plan.zero_stage > 0, plan.dp_shard_size * plan.cp_size * plan.tp_size // inner, 1)
    return shards, holders // shards, inner


def local_shape(
    plan: Any, parameter: Parameter, block: Block | None, splits_kv_heads: bool = False
) -> list[Array]:
    """Return a parameter's shape on the first tp and ep rank, before dp shards it.

    With `splits_kv_heads`, ranks that share a KV head each store a part of its matrix.
    """
    shape: list[Array] = list(parameter.shape or (1,))
    if parameter.stored_dim is not None:
        shape[parameter.stored_dim] = shape[parameter.stored_dim] // np.where(
            is_on_ep(plan, parameter), 1, plan.tp_size
        )
    elif (split := parameter.split) and not parameter.storage:
        part = sum(-(-segment.size // plan.tp_size) for segment in split.segments)
        is_split = ~routes_own_tokens(plan, block) if splits_kv_heads else is_stored_split(plan, split, block)
        whole = shape[split.dim] // plan.etp_size if parameter.role == "expert" else shape[split.dim]
        shape[split.dim] = np.where(is_split, part, whole)
    if parameter.role == "expert":
        shape[0] = shape[0] // plan.ep_size
    return shape


def shards_second_dim(parameter: Parameter, shape: list[Array], shards: Array) -> Array:
    """Whether FSDP2 shards stacked experts along their second dim.

    It pads the first dim to a multiple of the ranks, which wastes much memory if there are few experts.
    """
    if parameter.role != "expert" or len(shape) < 2:
        return np.False_
    return (shape[0] % shards != 0) & (shape[1] % shards == 0)
