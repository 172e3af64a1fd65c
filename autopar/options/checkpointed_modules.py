"""Recomputation by module in autopar's own runtime, where a module keeps its input and nothing else.

The names are Megatron's (see module_policies.py), whose kernels keep other tensors.
"""

from collections.abc import Callable
from functools import cache

from autopar.options.module_policies import MODULES, module_policies, modules_in
from autopar.options.policy import Policy, Site

_BLOCKS = ("mlp", "moe")


def _core_attention(site: Site) -> bool:
    is_exchange = (site.op, site.name, site.block) == ("collective", "cp", "attention")
    return is_exchange or MODULES["core_attn"](site)


def expert_activation(site: Site) -> bool:
    is_result = site.is_saved_tensor and site.name.endswith("down_proj")
    return site.is_routed and (is_result or (site.fusion == "activation" and not site.is_op_input))


_RECOMPUTES: dict[str, Callable[[Site], bool]] = MODULES | {
    "core_attn": _core_attention,
    "layernorm": lambda site: site.fusion == "norm" and not site.block and not site.is_op_input,
    "mlp": lambda site: site.block == "mlp",
    "moe": lambda site: site.block == "moe",
    "moe_act": expert_activation,
}


@cache
def checkpoint_policies() -> tuple[Policy, ...]:
    """Return engine torch's policy for every set of modules."""

    def policy(name: str) -> Policy:
        modules = modules_in(name)
        return Policy(
            name=name,
            recomputes=lambda site: any(_RECOMPUTES[module](site) for module in modules),
            wraps_blocks=tuple(module for module in modules if module in _BLOCKS),
            wraps_norms="layernorm" in modules,
            wraps_activation="moe_act" in modules and "moe" not in modules,
        )

    return tuple(policy(each.name) for each in module_policies())
