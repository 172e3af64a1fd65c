"""Recompute policies: which activations are dropped in forward and computed again in backward."""

import re
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from autopar.options.module_policies import MODULES, name_of
from autopar.options.policy import Policy, Site

MAX_LAYERS = 4096


def _all_but_costly_outputs(site: Site) -> bool:
    is_every_other_matmul = site.matmul_index is not None and site.matmul_index % 2 == 0
    is_fused_attention = site.op == "attention" and not site.holds_scores
    return site.is_saved_tensor or not (is_every_other_matmul or is_fused_attention)


NONE = Policy(name="none", recomputes=lambda site: False)
FULL = Policy(name="full", recomputes=lambda site: True, wraps_layer=True)
# Each engine has its own meaning of this name. torchtitan also keeps the results of the experts' all-to-alls.
SELECTIVE_BY_OP = Policy(
    name="selective", recomputes=_all_but_costly_outputs, wraps_layer=True, copies_if_compiled=True
)
SELECTIVE_KEEPING_DISPATCH = Policy(
    name="selective",
    recomputes=lambda site: (site.op, site.name) != ("collective", "ep") and _all_but_costly_outputs(site),
    wraps_layer=True,
)

_policies = {policy.name: policy for policy in (NONE, SELECTIVE_BY_OP, FULL)}


def register_policy(policy: Policy) -> None:
    """Makes the name legal in a job. An engine runs the policy once it lists it."""
    _policies[policy.name] = policy


def policy_names() -> tuple[str, ...]:
    return tuple(_policies)


def layer_range(text: str) -> range:
    match = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", text)
    layers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not layers or layers[-1] >= MAX_LAYERS:
        raise ValueError(f'"{text}" is not a layer or a range of layers, such as "3" or "0-7"')
    return layers


def as_ranges(by_layer: tuple[str, ...]) -> str | dict[str, str]:
    """Each layer's policy, as a job writes it."""
    if len(set(by_layer)) == 1:
        return by_layer[0]
    ranges, start = {}, 0
    for name, run in groupby(by_layer):
        stop = start + len(list(run))
        if name != NONE.name:
            ranges[f"{start}-{stop - 1}" if stop - start > 1 else str(start)] = name
        start = stop
    return ranges


def _policy_name(value: Any) -> str:
    name = str(value).strip().lower()
    name = NONE.name if name in ("false", "off", "no") else name
    if name in _policies:
        return name
    modules = [module.strip() for module in name.split("+")]
    if not set(modules) <= set(MODULES):
        raise ValueError(
            f"expected {', '.join(_policies)}, modules joined by + (of {', '.join(MODULES)}), "
            'or a mapping of layers such as {"0-7": full}'
        )
    return name_of(modules)


def _read(value: Any) -> str | dict[str, str]:
    if not isinstance(value, dict):
        return _policy_name(value)
    taken: set[int] = set()
    for key in value:
        layers = layer_range(str(key))
        if repeated := taken.intersection(layers):
            raise ValueError(f"layer {min(repeated)} is in two ranges; keep it in one")
        taken.update(layers)
    return {str(key): _policy_name(name) for key, name in value.items()}


_MODULE = f"({'|'.join(MODULES)})"
_ByModule: Any = Annotated[str, Field(pattern=rf"^{_MODULE}( *\+ *{_MODULE})*$")]
_Spelled: Any = Literal[(*_policies, "off", "no", False)] | _ByModule
RecomputeValue: Any = Annotated[str | dict[str, str], BeforeValidator(_read, _Spelled | dict[str, _Spelled])]
