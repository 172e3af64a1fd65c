"""Module families and replacements. The four baselines below are what a job's `_target_` names."""

from importlib import import_module
from typing import Any

_BASELINES = {
    "LowPrecisionLinear": "linear",
    "Experts": "experts",
    "ChunkedLoss": "head",
    "FusedProjections": "fused",
}


def __getattr__(name: str) -> Any:
    if name not in _BASELINES:
        raise AttributeError(f"module 'autopar.modules' has no attribute {name!r}")
    return getattr(import_module(f"autopar.modules.{_BASELINES[name]}"), name)
