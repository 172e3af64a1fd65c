"""ModelSpec: how a model of the user's own is registered and found."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from autopar.config.job import Job, folder_of
from autopar.errors import AutoparError, InputError, one_line, suggest

AXES = ("dp", "tp", "cp", "ep", "pp")
_ENTRY_POINT_GROUP = "autopar.specs"


@dataclass(frozen=True)
class ModelSpec:
    """A model that autopar can build, and the hooks that replace autopar's own steps for it.

    The model maps token ids [batch, sequence] to logits, or takes what `example_inputs_fn(rows, tokens)`
    gives. It keeps its layers in one `nn.ModuleList`, `nn.Sequential` or `nn.ModuleDict`. docs/models.md
    describes each hook.
    """

    name: str
    _: KW_ONLY
    build_model_fn: Callable[[Job], Any] | None = None
    model: Any = None
    parallelize_fn: Callable[..., Any] | None = None
    clip_grad_fn: Callable[..., Any] | None = None
    pipelining_fn: Callable[..., Any] | None = None
    state_dict_adapter: Any = None
    supported_axes: tuple[str, ...] | None = None
    example_inputs_fn: Callable[[int, int], Mapping[str, Any]] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise InputError(f"a ModelSpec's name must be a non-empty string, not {self.name!r}")
        if (self.build_model_fn is None) == (self.model is None):
            found = "neither" if self.model is None else "both"
            raise InputError(
                f"ModelSpec {self.name!r} needs exactly one of build_model_fn and model, and has {found}"
            )
        if self.model is not None and not callable(getattr(self.model, "build", None)):
            raise InputError(f"ModelSpec {self.name!r}: model must be a config with a build() method")
        for axis in self.supported_axes or ():
            if axis not in AXES:
                raise InputError(f"ModelSpec {self.name!r}: {axis!r} is no axis; {suggest(axis, AXES)}")


_specs: dict[str, ModelSpec] = {}


def register_spec(name: str, spec: ModelSpec) -> None:
    """Make `spec` the model that `model.name: <name>` means."""
    if not isinstance(spec, ModelSpec):
        raise InputError(f"register_spec({name!r}, ...) needs a ModelSpec, not {type(spec).__name__}")
    if _specs.setdefault(name, spec) != spec:
        raise InputError(f"another ModelSpec is already registered as {name!r}; choose another name")


def get_spec(name: str) -> ModelSpec:
    """The spec registered under `name`, here or by an entry point of the group `autopar.specs`."""
    if name in _specs:
        return _specs[name]
    installed = entry_points(group=_ENTRY_POINT_GROUP)
    for entry in installed.select(name=name):
        loaded = _run_users_code(entry.load, f"the entry point {entry.value}")
        if isinstance(loaded, ModelSpec) and name not in _specs:
            register_spec(name, loaded)
    if name not in _specs:
        raise InputError(
            f"model.name {name!r} is not a registered ModelSpec "
            f"({suggest(name, [*_specs, *installed.names])}). "
            "Set model.module to the module or .py file that registers it."
        )
    return _specs[name]


def import_job_module(job: Job) -> None:
    """Run `model.module`, which registers the job's specs and handlers."""
    if name := job.model.module:
        _run_users_code(lambda: import_beside(name, folder_of(job)), f"model.module {name}")


def import_beside(name: str, folder: Path) -> Any:
    """Import a .py file, or a module that is installed or lies in `folder`."""
    if name.endswith(".py"):
        path = (folder / name).resolve(strict=True)
        name, folder = path.stem, path.parent
    else:
        path = None
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()
    found = importlib.util.find_spec(name) if path else None
    if path and (found is None or Path(found.origin or "").resolve() != path):
        raise ImportError(f"the name {name} is taken by another module; rename the file")
    return importlib.import_module(name)


def spec_of(job: Job) -> ModelSpec | None:
    import_job_module(job)
    return get_spec(job.model.name) if job.model.name else None


def _run_users_code(load: Callable[[], Any], what: str) -> Any:
    try:
        return load()
    except AutoparError:
        raise
    except Exception as error:
        raise InputError(f"cannot import {what}: {one_line(error)}") from error


def is_installed_spec(name: str) -> bool:
    return name in _specs or name in entry_points(group=_ENTRY_POINT_GROUP).names
