"""Find, check and run the fastest way to split a model's training over a cluster.

The names below are the public interface; every module of the package is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Importing the subpackage binds its name here once. Doing so now frees the name for the function.
import_module("autopar.search")
del globals()["search"]

if TYPE_CHECKING:
    from autopar.codegen.spec import CodegenSpec, project_codegen_spec
    from autopar.config.job import Job
    from autopar.config.loading import load_job
    from autopar.cost.estimate import Estimate, estimate
    from autopar.cost.fitting import Run, calibrate
    from autopar.errors import AutoparError, AutoparWarning, InputError, NoPlanFitsError
    from autopar.hardware.calibration import Calibration
    from autopar.models.blocks import MixerSharding, Segment, Split
    from autopar.models.handlers import register_handler, register_handler_pattern
    from autopar.models.spec import ModelSpec, get_spec, register_spec
    from autopar.modules.families import ModuleFamily, Selector, Variant, register_family
    from autopar.modules.targets import ReplacementTarget
    from autopar.parallel.apply import parallelize
    from autopar.parallel.model import ParallelModel
    from autopar.search.result import RankedPlan, SearchResult
    from autopar.search.study import search

__version__ = "0.1.0"
__all__ = [
    "AutoparError",
    "AutoparWarning",
    "Calibration",
    "CodegenSpec",
    "Estimate",
    "InputError",
    "Job",
    "MixerSharding",
    "ModelSpec",
    "ModuleFamily",
    "NoPlanFitsError",
    "ParallelModel",
    "RankedPlan",
    "ReplacementTarget",
    "Run",
    "SearchResult",
    "Segment",
    "Selector",
    "Split",
    "Variant",
    "calibrate",
    "estimate",
    "get_spec",
    "load_job",
    "parallelize",
    "project_codegen_spec",
    "register_family",
    "register_handler",
    "register_handler_pattern",
    "register_spec",
    "search",
]

# Loaded on first use, so that planning never waits for torch, nor training for Optuna.
_HOMES = {
    "codegen.spec": ("CodegenSpec", "project_codegen_spec"),
    "config.job": ("Job",),
    "config.loading": ("load_job",),
    "cost.estimate": ("Estimate", "estimate"),
    "cost.fitting": ("Run", "calibrate"),
    "hardware.calibration": ("Calibration",),
    "errors": ("AutoparError", "AutoparWarning", "InputError", "NoPlanFitsError"),
    "models.blocks": ("MixerSharding", "Segment", "Split"),
    "models.handlers": ("register_handler", "register_handler_pattern"),
    "models.spec": ("ModelSpec", "get_spec", "register_spec"),
    "modules.families": ("ModuleFamily", "Selector", "Variant", "register_family"),
    "modules.targets": ("ReplacementTarget",),
    "parallel.apply": ("parallelize",),
    "parallel.model": ("ParallelModel",),
    "search.result": ("RankedPlan", "SearchResult"),
    "search.study": ("search",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"autopar.{home}"), name)
    raise AttributeError(f"module 'autopar' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
