"""Which modules of a model autopar's own runtime can recompute or compile, for the price and the run."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from autopar.graph.records import LayerType
from autopar.models.blocks import Block, relative
from autopar.options import Rule
from autopar.options.checkpointed_modules import checkpoint_policies
from autopar.options.module_policies import MODULES, modules_in

if TYPE_CHECKING:
    from autopar.plan.workload import Workload

_SHARED_EXPERTS = ("shared_expert", "shared_experts")


def is_compiled(block: Block) -> bool:
    """Whether `compile` covers the block. An MoE block must run on autopar's kernel, with its own sizes."""
    return block.kind != "moe" or _is_plain_moe(block)


def shared_experts_in(parameters: Iterable[str]) -> set[str]:
    """The children of an MoE block that every token passes through, from its parameters' names."""
    return {name.partition(".")[0] for name in parameters}.intersection(_SHARED_EXPERTS)


def module_rules(workload: "Workload") -> Iterator[Rule]:
    """Refuses each module that the model lacks, or that cannot be recomputed by itself."""
    for module in MODULES:
        if reason := _why_not_recomputed(workload, module):
            names = [policy.name for policy in checkpoint_policies() if module in modules_in(policy.name)]
            yield _refusing(f"{module} cannot be recomputed, because {reason}", names)


def searched_modules(workload: "Workload") -> list[str]:
    """The policies by module that are worth a search's time, which each further policy lengthens.

    The others trade time for memory at about the rate of a mix of `selective` and `none`. So does `moe_act`,
    unless the activation is a long chain of ops, which then keeps several times its input.
    """
    saved = (item for layer_type in workload.graph.layer_types for item in layer_type.saved)
    activations = [item for item in saved if item.routed and item.fusion == "activation"]
    is_costly = any(sum(item.bytes) > 2 * sum(item.fused_bytes) for item in activations)
    return ["moe_act"] if is_costly and not _why_not_recomputed(workload, "moe_act") else []


def _why_not_recomputed(workload: "Workload", module: str) -> str | None:
    graph, way_out = workload.graph, "; name another module, or use selective or full"
    layer_types = [graph.layer_type(name) for name in {layer.kind for layer in graph.layers}]
    blocks = [block for each in layer_types for block in each.blocks]
    moes = [block for block in blocks if block.kind == "moe"]
    # Their wrappers lie around the whole layer, and would be gone by the time of a module's recomputation.
    if graph.attention == "direct" or any(block.members for block in blocks):
        return "the model's layers do a block's work in their own forward; use selective or full"
    if module == "mla_up_proj":
        return f"Transformers has no module for latent attention's expansion{way_out}"
    if module == "core_attn" and workload.job.model.attn_implementation != "eager":
        return f"only model.attn_implementation eager keeps the scores{way_out}"
    if module == "core_attn" and (graph.attention != "autopar" or not all(map(_attends_plainly, blocks))):
        return f"the model's attention runs on code of its own{way_out}"
    if module in ("moe_act", "shared_experts") and not all(map(_is_plain_moe, moes)):
        return f"the model's experts run on code of their own{way_out}"
    is_present = {
        "core_attn": any(block.kind == "attention" for block in blocks),
        "layernorm": any(op.fusion == "norm" and not op.block for each in layer_types for op in each.ops),
        "mlp": any(block.kind == "mlp" for block in blocks),
        "moe": bool(moes),
        "moe_act": bool(moes),
        "shared_experts": any(map(_has_shared_experts, layer_types)),
    }
    return None if is_present[module] else f"no layer of the model has it{way_out}"


def _refusing(reason: str, names: list[str]) -> Rule:
    return Rule(reason, lambda recompute: ~np.isin(recompute, names))


def _is_plain_moe(block: Block) -> bool:
    return bool(block.experts_path) and not (block.resizes or block.on_dtensors or block.members)


def _attends_plainly(block: Block) -> bool:
    return block.kind != "attention" or not block.resizes


def _has_shared_experts(layer_type: LayerType) -> bool:
    return any(
        shared_experts_in(relative(p.name, block.path) for p in layer_type.parameters if block.holds(p.name))
        for block in layer_type.blocks
        if block.kind == "moe"
    )
