"""Putting replacements, local functions and inner wrappers into a model."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from autopar.config.overrides import TARGET_KEY
from autopar.errors import InputError, suggest
from autopar.modules.families import is_built_in
from autopar.modules.matching import Matched
from autopar.modules.targets import arguments_of, call_target, check_keywords, import_target, keywords_of


def apply_users_code(model: nn.Module, matched: dict[str, Matched], folder: Path) -> dict[str, str]:
    """Gives the original name of each tensor that a replacement has moved."""
    original_names = replace_modules(model, matched, lambda found: not is_built_in(found.baseline))
    for path, found in matched.items():
        module = _find(model, path)
        for name, wrapper in found.wrappers:
            _wrap_inner(module, path, name, wrapper, folder)
        if target := found.fields.get("local_compute_fn"):
            _compute_with(module, target, folder)
    return original_names


def replace_modules(
    model: nn.Module, matched: dict[str, Matched], is_wanted: Callable[[Any], bool]
) -> dict[str, str]:
    before = _tensors(model)
    # Inner modules first, so that an outer replacement takes them in.
    for path in sorted(matched, key=lambda path: -path.count(".")):
        replacement = matched[path].replacement
        if replacement and is_wanted(replacement):
            built = replacement.build(_find(model, path))
            if not isinstance(built, nn.Module):
                raise InputError(
                    f"{replacement.variant} must give an nn.Module for {path}, not {type(built).__name__}"
                )
            model.set_submodule(path, built)
    return _follow_tensors(before, _tensors(model))


def _find(model: nn.Module, path: str) -> nn.Module:
    try:
        return model.get_submodule(path)
    except AttributeError:
        raise InputError(
            f"an override names {path}, which another's replace_module has moved; keep one"
        ) from None


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(
        (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    )


def _follow_tensors(before: dict[str, Tensor], after: dict[str, Tensor]) -> dict[str, str]:
    """Checkpoints hold the original tensors, so each must still be there: itself, or under its name."""
    first_names = {id(tensor): name for name, tensor in reversed(before.items())}
    moved = {}
    for name, tensor in after.items():
        if id(tensor) in first_names and name not in before:
            moved[name] = first_names[id(tensor)]
        elif name not in before or before[name].shape != tensor.shape:
            raise InputError(
                f"a replacement adds {name}, which no checkpoint has; use the original module's tensors"
            )
        elif tensor is not before[name]:
            if sum(other is before[name] for other in before.values()) > 1:
                raise InputError(f"a replacement unties {name}; keep the original module's parameter")
            tensor.requires_grad_(before[name].requires_grad)
    kept = {id(before[moved.get(name, name)]) for name in after}
    for name in (name for name, tensor in before.items() if id(tensor) not in kept):
        raise InputError(f"a replacement drops {name}; keep the original module's tensors")
    return moved


def _wrap_inner(module: nn.Module, path: str, name: str, wrapper: dict[str, Any], folder: Path) -> None:
    owner_path, _, leaf = name.rpartition(".")
    try:
        owner = attrgetter(owner_path)(module) if owner_path else module
        inner = getattr(owner, leaf)
    except AttributeError:
        inner = None
    if not callable(inner):
        own = [
            *dict(module.named_children()),
            *(key for key, item in vars(module).items() if callable(item)),
            "forward",
        ]
        raise InputError(f"inner_target {name!r} is no callable of {path}; {suggest(name, own)}")
    if isinstance(inner, nn.Module):
        owner, leaf, inner = inner, "forward", inner.forward
    function = import_target(wrapper[TARGET_KEY], folder)
    wrapped = call_target(wrapper[TARGET_KEY], function, inner, **arguments_of(wrapper, folder))
    if not callable(wrapped):
        raise InputError(
            f"inner_wrapper {wrapper[TARGET_KEY]} must return a callable, not {type(wrapped).__name__}"
        )
    owner.__dict__[leaf] = _Rewrapped(inner, partial(function, **arguments_of(wrapper, folder)), wrapped)


class _Rewrapped:
    """A wrapper's closure would still call the original module from a copy of it, so a copy wraps anew."""

    def __init__(self, inner: Any, wrap: Callable[[Any], Any], wrapped: Any = None) -> None:
        self.inner, self.wrap, self.wrapped = inner, wrap, wrapped

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.wrapped is None:
            self.wrapped = self.wrap(self.inner)
        return self.wrapped(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Rewrapped, (self.inner, self.wrap)


def _compute_with(module: nn.Module, target: dict[str, Any], folder: Path) -> None:
    function, arguments = import_target(target[TARGET_KEY], folder), arguments_of(target, folder)
    check_keywords(target[TARGET_KEY], arguments, keywords_of(function, 1))
    module.__dict__["forward"] = _LocalCompute(module, module.forward, partial(function, **arguments))


class _LocalCompute:
    """From inside the function, `module.forward` is the module's own."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any], function: Callable[..., Any]) -> None:
        self.module, self.forward, self.function = module, forward, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer, self.module.__dict__["forward"] = self.module.forward, self.forward
        try:
            return self.function(self.module, *args, **kwargs)
        finally:
            self.module.__dict__["forward"] = outer
