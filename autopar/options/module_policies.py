"""Megatron's recomputation by module: `--recompute-modules`, written with "+" between the modules."""

from collections.abc import Callable, Iterable
from functools import cache
from itertools import combinations

from autopar.options.policy import Policy, Site


def _core_attention(site: Site) -> bool:
    return site.holds_scores if site.is_saved_tensor else site.op == "attention" or site.fusion == "softmax"


def _layernorm(site: Site) -> bool:
    """Select only norms that stand alone. Transformer Engine fuses the others into the next matmul."""
    if site.is_saved_tensor:
        return site.is_block_input and (site.block == "moe" or site.is_latent)
    return site.fusion == "norm" and not site.block


def _inside(block: str) -> Callable[[Site], bool]:
    return lambda site: site.block == block and not site.is_block_input


def _expert_activation(site: Site) -> bool:
    is_result = site.name.endswith("down_proj") if site.is_saved_tensor else site.fusion == "activation"
    return site.is_routed and is_result


def _latent_up_projections(site: Site) -> bool:
    if site.is_saved_tensor:
        return site.is_attention_operand
    return site.is_latent and (site.name.endswith(("q_b_proj", "kv_b_proj")) or site.fusion == "rotary")


def _shared_experts(site: Site) -> bool:
    is_shared = "shared_expert" in site.name or site.fusion == "activation"
    return _inside("moe")(site) and is_shared and not site.is_routed


MODULES: dict[str, Callable[[Site], bool]] = {
    "core_attn": _core_attention,
    "layernorm": _layernorm,
    "mlp": _inside("mlp"),
    "moe": _inside("moe"),
    "moe_act": _expert_activation,
    "mla_up_proj": _latent_up_projections,
    "shared_experts": _shared_experts,
}
# Megatron's meaning of the name: its default module.
SELECTIVE_CORE_ATTENTION = Policy(name="selective", recomputes=_core_attention)


def name_of(modules: Iterable[str]) -> str:
    """One spelling for a set of modules, in whatever order they were given."""
    wanted = set(modules)
    return "+".join(module for module in MODULES if module in wanted)


def modules_in(name: str) -> tuple[str, ...]:
    """Return the modules that a policy's name lists. A policy such as `full` lists none."""
    return tuple(module for module in name.split("+") if module in MODULES)


@cache
def module_policies() -> tuple[Policy, ...]:
    """Return Megatron's policy for every set of modules."""

    def policy(modules: tuple[str, ...]) -> Policy:
        return Policy(name=name_of(modules), recomputes=lambda site: any(MODULES[m](site) for m in modules))

    return tuple(policy(each) for size in range(len(MODULES)) for each in combinations(MODULES, size + 1))
