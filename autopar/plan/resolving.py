"""Completes the keys that a job states into a whole plan, and checks that plan against the rules."""

from collections.abc import Mapping
from math import prod
from typing import Any

from autopar.config.choices import choices_of, section_of
from autopar.errors import InputError
from autopar.options import Option, Rule, option_named, registered_options
from autopar.options.parallelism import SINGLE_STAGE, divisors
from autopar.options.recompute import FULL, NONE, layer_range
from autopar.plan.plan import Plan
from autopar.plan.rules import BY_LAYER, DEGREES, broken_by, explain, rules_of
from autopar.plan.schedules import even_split
from autopar.plan.workload import Workload


def plan_of(workload: Workload) -> Plan:
    """The job's own plan, with a default for each free key.

    It may break a rule that is only the engine's own; `broken_engine_rules` names those.
    """
    for option in registered_options():
        if isinstance(getattr(section_of(workload.job, option), option.name), tuple):
            raise InputError(
                f"{option.key} is a list of candidates, which only `autopar search` takes; "
                f"state one value, for example with --set {option.key}=auto"
            )
    return resolve(workload, {name: listed[0] for name, listed in choices_of(workload.job).items()})


def resolve(workload: Workload, stated: Mapping[str, Any]) -> Plan:
    """Complete the `stated` options into a plan, or raise if it breaks a rule.

    `stated` has options by name, with values as a job holds them.
    """
    ones = dict.fromkeys(("tp_size", "cp_size", "ep_size", "pp_size", "micro_batch_size"), 1)
    values: dict[str, Any] = ones | {name: value for name, value in stated.items() if name not in BY_LAYER}
    # An option that the job opts in to must exist on its engine, even where it would have no effect.
    _check(workload, {name: value for name, value in values.items() if option_named(name).opt_in})
    _reset_inactive(workload, values)
    _check(workload, values)
    values["dp_size"] = _dp_size(workload, values)
    _default_schedule(values, stated.get("pp_split"))
    for option in registered_options():
        if option.name not in (*values, *BY_LAYER):
            values[option.name] = _default(workload, option, values)
    _reset_inactive(workload, values)
    _check(workload, values)
    stages, split = values["pp_size"] * values["pp_virtual_stages"], stated.get("pp_split")
    if split is not None and (fault := split_fault(workload, split.layers, stages)):
        raise InputError(fault)
    values["pp_split"] = split.layers if split else even_split(len(workload.topology.layers), stages)
    values["recompute"] = policies_by_layer(workload, stated.get("recompute", NONE.name))
    _check(workload, values, only_by_layer=True)
    return Plan(**values)


def broken_engine_rules(workload: Workload, plan: Plan) -> list[str]:
    """Why the engine itself would not start this plan, which is otherwise sound."""
    own = (rule for rule in rules_of(workload) if rule.is_engines_own)
    faults = [explain(workload, rule, values) for rule in own if (values := broken_by(rule, vars(plan)))]
    return faults + list(filter(None, [pattern_fault(workload, plan.recompute, plan.pp_split)]))


def pattern_fault(workload: Workload, by_layer: tuple[str, ...], split: tuple[int, ...]) -> str | None:
    """Why the engine cannot give these layers these policies, under this split."""
    pattern = workload.engine.recompute_pattern
    if pattern == "any" or len(set(by_layer)) == 1:
        return None
    if pattern == "leading" and any(by_layer == leading(split, depth) for depth in range(1, max(split))):
        return None
    return (
        f"accelerator.recompute differs by layer, but engine {workload.engine.name} "
        "recomputes every layer alike"
        + ", or equally many first layers of each stage in full" * (pattern == "leading")
        + ". State one policy, or write auto."
    )


def leading(split: tuple[int, ...], depth: int) -> tuple[str, ...]:
    """Each layer's policy, where the first `depth` layers of each stage are recomputed in full."""
    return tuple(FULL.name if place < depth else NONE.name for size in split for place in range(size))


def _reset_inactive(workload: Workload, values: dict[str, Any]) -> None:
    for option in registered_options():
        if option.condition and _can_test(option.condition, values) and not option.condition.holds(values):
            values[option.name] = workload.engine.plain(option)


def _can_test(rule: Rule, values: Mapping[str, Any]) -> bool:
    return all(name in values for name in rule.keys)


def _default(workload: Workload, option: Option, values: dict[str, Any]) -> Any:
    """The first of the option's defaults that is legal, or else the one that breaks the fewest rules."""
    if option.name == "dp_shard_size":
        return values["dp_size"] if values["zero_stage"] else 1
    offered = option.defaults or (workload.engine.values_of(option) if option.is_essential else None)

    def broken(value: Any) -> tuple[int, int]:
        tried = values | {option.name: value}
        rules = (rule for rule in rules_of(workload) if option.name in rule.keys and _can_test(rule, tried))
        failing = [rule for rule in rules if not rule.holds(tried)]
        return sum(not rule.is_engines_own for rule in failing), len(failing)

    return min(offered, key=broken) if offered else option.plain


def _dp_size(workload: Workload, values: dict[str, Any]) -> int:
    devices = workload.hardware.devices
    others = prod(values[key] for key in DEGREES[1:])
    dp_size = values.get("dp_size", max(devices // others, 1))
    if dp_size * others != devices:
        raise InputError(_device_count_fault(values, devices, others))
    if "dp_size" not in values and workload.global_batch_size % dp_size:
        raise InputError(
            f"accelerator.dp_size is {dp_size}, from the devices that remain, but dp must divide "
            f"training.global_batch_size {workload.global_batch_size}. Change the batch, state a tp_size, "
            "cp_size or pp_size, or let `autopar search` choose."
        )
    return int(dp_size)


def _device_count_fault(values: dict[str, Any], devices: int, others: int) -> str:
    shown = " x ".join(f"{key} {values[key]}" for key in DEGREES if key in values)
    if "dp_size" not in values:
        return (
            f"accelerator: {shown} is {others}, which does not divide the cluster's {devices} devices; "
            f"the product must be one of {', '.join(map(str, divisors(devices)))}"
        )
    way_out = "change a degree" if devices % others else f"set accelerator.dp_size to {devices // others}"
    total = values["dp_size"] * others
    return f"accelerator: {shown} is {total}, but the cluster has {devices} devices; {way_out}"


def _default_schedule(values: dict[str, Any], split: Any) -> None:
    """Fill in the schedule and the number of virtual stages, each from the other or from a stated split."""
    if split:
        values.setdefault("pp_virtual_stages", max(len(split.layers) // values["pp_size"], 1))
    values.setdefault(
        "pp_schedule", "1f1b" if values.get("pp_virtual_stages", 1) == 1 else "interleaved_1f1b"
    )
    values.setdefault("pp_virtual_stages", 1 if values["pp_schedule"] in SINGLE_STAGE else 2)


def _check(workload: Workload, values: dict[str, Any], only_by_layer: bool = False) -> None:
    for rule in rules_of(workload):
        is_due = not rule.is_engines_own and not (only_by_layer and BY_LAYER.isdisjoint(rule.keys))
        if is_due and _can_test(rule, values) and (own := broken_by(rule, values)):
            raise InputError(explain(workload, rule, own))


def split_fault(workload: Workload, sizes: tuple[int, ...], stages: int) -> str | None:
    layers = len(workload.topology.layers)
    if sum(sizes) != layers:
        fault = f"they add up to {sum(sizes)}, and the model has {layers} layers"
    elif len(sizes) != stages:
        fault = f"pp_size x pp_virtual_stages is {stages}, and each stage needs one entry"
    elif 0 in sizes[1:-1]:
        fault = "only the first and last stage may hold no layer"
    else:
        return None
    return f"accelerator.pp_split has layers {list(sizes)}, but {fault}; correct it or write auto"


def policies_by_layer(workload: Workload, recompute: str | dict[str, str]) -> tuple[str, ...]:
    layers = len(workload.topology.layers)
    if isinstance(recompute, str):
        return (recompute,) * layers
    names = [NONE.name] * layers
    for text, name in recompute.items():
        chosen = layer_range(text)
        if chosen[-1] >= layers:
            raise InputError(
                f'accelerator.recompute names layers "{text}", but the model\'s layers are 0-{layers - 1}'
            )
        names[chosen.start : chosen.stop] = [name] * len(chosen)
    return tuple(names)
