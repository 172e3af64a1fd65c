"""Finds the modules that each override selects. If several select one module, the later one's fields win."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from autopar.config.job import Job
from autopar.config.overrides import PlanOverride
from autopar.errors import suggest
from autopar.models import anatomy
from autopar.models.experts import is_experts
from autopar.models.localize import read_attr
from autopar.models.rules import rules
from autopar.modules import families
from autopar.modules.entries import Entries, NoMatchError, effects_of, replacement_of
from autopar.modules.families import FLOAT8_ALIGNMENT
from autopar.modules.fused import fusable_names
from autopar.modules.targets import ReplacementTarget
from autopar.modules.wrapping import find_inner

_SUITED = {
    families.LINEAR: f"a layer's linear (for float8, with widths that {FLOAT8_ALIGNMENT} divides)",
    families.EXPERTS: "a module of stacked experts",
    families.CHUNKED_LOSS: "the head",
    families.FUSED: "an attention with q_proj, k_proj and v_proj, or an MLP with gate_proj and up_proj",
}


@dataclass
class Matched:
    """All that the overrides state about one module."""

    fields: dict[str, Any] = field(default_factory=dict)
    params: list[tuple[int, str, dict[Any, str]]] = field(default_factory=list)  # entry, glob, placements
    replacement: ReplacementTarget | None = None
    wrappers: list[tuple[str, dict[str, Any]]] = field(default_factory=list)

    def add(self, entry: PlanOverride, replacement: ReplacementTarget | None) -> None:
        self.fields |= {key: value for key, value in effects_of(entry).items() if key != "params"}
        self.replacement = replacement or self.replacement
        if entry.inner_target and entry.inner_wrapper:
            self.wrappers.append((entry.inner_target, entry.inner_wrapper))

    def built_in(self, baseline: str) -> ReplacementTarget | None:
        return self.replacement if self.replacement and self.replacement.baseline == baseline else None


def match_modules(model: nn.Module, job: Job, entries: Entries) -> dict[str, Matched]:
    matched: dict[str, Matched] = {}
    for number, (entry, paths) in enumerate(zip(entries, paths_by_entry(model, job, entries), strict=True)):
        if not effects_of(entry):
            continue
        replacement = replacement_of(job, entry)
        for path in paths:
            matched.setdefault(path, Matched()).add(entry, replacement)
        for glob, by_axis in (entry.params or {}).items():
            # A name need not be in every module, as a bias is not. One that is in none is refused later.
            owners = [path for path in paths if parameters_named(model.get_submodule(path), glob)]
            for path in owners or paths:
                matched[path].params.append((number, glob, by_axis))
    return matched


def parameters_named(module: nn.Module, glob: str) -> list[str]:
    """List the module's parameters that match a glob. A child module's name selects its weight."""
    names = [name for name, _ in module.named_parameters()]
    return [name for name in names if fnmatchcase(name, glob)] or [
        name for name in names if fnmatchcase(name, f"{glob}.weight")
    ]


def paths_by_entry(model: nn.Module, job: Job, entries: Entries) -> list[list[str]]:
    if not entries:
        return []
    modules = {path: module for path, module in model.named_modules() if path}
    in_layers = {id(module) for layer in anatomy.layers_of(model).values() for module in layer.modules()}
    return [_paths(entry, job, modules, in_layers) for entry in entries]


def _paths(entry: PlanOverride, job: Job, modules: dict[str, nn.Module], in_layers: set[int]) -> list[str]:
    where = f"the override with match {entry.match!r}"
    paths = [path for path in modules if any(fnmatchcase(path, glob) for glob in entry.globs)]
    if not paths:
        raise NoMatchError(f"{where} matches no module; {_near_names(entry.globs[0], list(modules))}")
    typed = [path for path in paths if _has_type(modules[path], entry)]
    if not typed:
        types = {type(modules[path]).__name__ for path in paths}
        raise NoMatchError(
            f"{where} matches no {entry.module_type}; {suggest(entry.module_type or '', types)}"
        )
    replacement = replacement_of(job, entry)
    if replacement is None:
        # A star crosses dots, so it also reaches modules that lack what the entry names.
        return [path for path in typed if _has_what_is_named(modules[path], entry)] or typed
    if replacement.baseline == families.FUSED and job.training.lora:
        raise NoMatchError(f"{where} fuses projections, which training.lora adapts one by one; keep one")
    if not families.is_built_in(replacement.baseline):
        return typed
    outside = (module for module in reversed(modules.values()) if id(module) not in in_layers)
    head = next(filter(anatomy.is_linear, outside), None)
    suited = [
        path
        for path in typed
        if _suits(replacement, path, modules[path], id(modules[path]) in in_layers, head)
        and (path in entry.globs or not _needs_padding(replacement, modules[path]))
    ]
    if not suited:
        raise NoMatchError(
            f"{where} matches nothing that {replacement.baseline} can replace, "
            f"which is {_SUITED[replacement.baseline]}"
        )
    return suited


def _has_what_is_named(module: nn.Module, entry: PlanOverride) -> bool:
    return (
        (not entry.params or any(parameters_named(module, name) for name in entry.params))
        and all(read_attr(module, name) is not None for name in entry.tp_divide_attrs or ())
        and (entry.inner_target is None or find_inner(module, entry.inner_target) is not None)
    )


def _has_type(module: nn.Module, entry: PlanOverride) -> bool:
    """Compare a module's class with `module_type` by name and packages, so that matching imports nothing."""
    if entry.module_type is None:
        return True
    *packages, name = entry.module_type.split(".")
    types = type(module).__mro__[: 1 if entry.exact_type else None]
    return any(cls.__name__ == name and set(packages) <= set(cls.__module__.split(".")) for cls in types)


def _suits(
    replacement: ReplacementTarget, path: str, module: Any, in_layer: bool, head: nn.Module | None
) -> bool:
    if replacement.baseline == families.CHUNKED_LOSS:
        return module is head
    if replacement.baseline == families.EXPERTS:
        return is_experts(module)
    if replacement.baseline == families.FUSED:
        return in_layer and bool(fusable_names(module))
    return in_layer and anatomy.is_linear(module) and path.rpartition(".")[2] not in rules()["moe"]["router"]


def _needs_padding(replacement: ReplacementTarget, module: Any) -> bool:
    is_float8 = replacement.baseline == families.LINEAR and not replacement.selectors["is_fake_quantize"]
    return is_float8 and any(size % FLOAT8_ALIGNMENT for size in module.weight.shape)


def _near_names(glob: str, paths: list[str]) -> str:
    """Suggest module paths near a glob that matched nothing, written with a star for each layer number."""
    general = {".".join("*" if part.isdecimal() else part for part in path.split(".")) for path in paths}
    parts = glob.rpartition("*")[2].count(".")
    tails = (
        {"*." + ".".join(path.split(".")[-parts:]) for path in general}
        if glob.startswith("*") and parts
        else set()
    )
    return suggest(glob, general | tails, 12)
