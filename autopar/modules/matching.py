"""Finding the modules that each override names. Where several name one, the later's fields win."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from autopar.config.job import Job
from autopar.config.overrides import TARGET_KEY, PlanOverride
from autopar.errors import suggest
from autopar.models import anatomy
from autopar.models.experts import is_experts
from autopar.models.rules import rules
from autopar.modules import families
from autopar.modules.entries import Entries, NoMatchError, replacement_of
from autopar.modules.fused import fusable_names
from autopar.modules.targets import ReplacementTarget

_SELECTING = {"match", "when", "module_type", "exact_type"}
_FLOAT8_ALIGNMENT = 16
_SUITED = {
    families.LINEAR: f"a layer's linear (for float8, with widths that {_FLOAT8_ALIGNMENT} divides)",
    families.EXPERTS: "a module of stacked experts",
    families.CHUNKED_LOSS: "the head",
    families.FUSED: "an attention with q_proj, k_proj and v_proj, or an MLP with gate_proj and up_proj",
}


@dataclass
class Matched:
    """All that the overrides state about one module."""

    fields: dict[str, Any] = field(default_factory=dict)
    replacement: ReplacementTarget | None = None
    wrappers: list[tuple[str, dict[str, Any]]] = field(default_factory=list)

    def add(self, entry: PlanOverride, replacement: ReplacementTarget | None) -> None:
        stated = {key: value for key, value in entry if value is not None and key not in _SELECTING}
        self.fields |= stated | {"params": self.fields.get("params", {}) | (entry.params or {})}
        self.replacement = replacement or self.replacement
        if entry.inner_target and entry.inner_wrapper:
            self.wrappers.append((entry.inner_target, entry.inner_wrapper))

    def built_in(self, baseline: str) -> ReplacementTarget | None:
        return self.replacement if self.replacement and self.replacement.baseline == baseline else None


def match_modules(model: nn.Module, job: Job, entries: Entries) -> dict[str, Matched]:
    if not entries:
        return {}
    modules = {path: module for path, module in model.named_modules() if path}
    in_layers = {id(module) for layer in anatomy.layers_of(model).values() for module in layer.modules()}
    matched: dict[str, Matched] = {}
    for entry in entries:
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
        if replacement and replacement.baseline == families.FUSED and job.training.lora:
            raise NoMatchError(f"{where} fuses projections, which training.lora adapts one by one; keep one")
        if replacement and families.is_built_in(replacement.baseline):
            head = next(
                (m for m in reversed(modules.values()) if anatomy.is_linear(m) and id(m) not in in_layers),
                None,
            )
            typed = [
                p for p in typed if _suits(replacement, p, modules[p], id(modules[p]) in in_layers, head)
            ]
            if not typed:
                raise NoMatchError(
                    f"{where} matches nothing that {entry.replace_module[TARGET_KEY]} can replace, "  # type: ignore[index]
                    f"which is {_SUITED[replacement.baseline]}"
                )
        for path in typed:
            matched.setdefault(path, Matched()).add(entry, replacement)
    return matched


def _has_type(module: nn.Module, entry: PlanOverride) -> bool:
    """By name, or by a path that ends in it, so that matching imports nothing."""
    if entry.module_type is None:
        return True
    package, _, name = entry.module_type.rpartition(".")
    types = type(module).__mro__[: 1 if entry.exact_type else None]
    return any(
        kind.__name__ == name and (not package or f"{kind.__module__}.".startswith(f"{package}."))
        for kind in types
    )


def _suits(
    replacement: ReplacementTarget, path: str, module: Any, in_layer: bool, head: nn.Module | None
) -> bool:
    if replacement.baseline == families.CHUNKED_LOSS:
        return module is head
    if replacement.baseline == families.EXPERTS:
        return is_experts(module)
    if replacement.baseline == families.FUSED:
        return in_layer and bool(fusable_names(module))
    if not (in_layer and anatomy.is_linear(module)) or path.rpartition(".")[2] in rules()["moe"]["router"]:
        return False
    is_aligned = all(size % _FLOAT8_ALIGNMENT == 0 for size in module.weight.shape)
    return is_aligned or replacement.selectors["is_fake_quantize"]


def _near_names(glob: str, paths: list[str]) -> str:
    """With each layer's number as a star, and as many parts as the glob has after its last star."""
    general = {".".join("*" if part.isdecimal() else part for part in path.split(".")) for path in paths}
    parts = glob.rpartition("*")[2].count(".")
    tails = (
        {"*." + ".".join(path.split(".")[-parts:]) for path in general}
        if glob.startswith("*") and parts
        else set()
    )
    return suggest(glob, general | tails, 12)
