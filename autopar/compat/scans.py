"""The kernel packages to which Transformers hands a recurrent mixer's work, where they are installed."""

import sys
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from types import ModuleType
from typing import Any

# For each function of a family's modeling module: the package to install, and the kernel's module and name.
_KERNELS = {
    "torch_chunk_gated_delta_rule": (
        "flash-linear-attention",
        "fla.ops.gated_delta_rule",
        "chunk_gated_delta_rule",
    ),
    "mamba2_chunk_scan": ("mamba-ssm", "mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined"),
    "causal_conv1d_fn": ("causal-conv1d", "causal_conv1d", "causal_conv1d_fn"),
}
_WHOLE_MIXER = "mamba2_split_conv1d_scan_combined"


@cache
def missing_package(function: str) -> str | None:
    """Names the package that would give this function a kernel, or returns None if it has one."""
    package, module, kernel = _KERNELS[function]
    try:
        getattr(import_module(module), kernel)
    except Exception:  # A package that was built for another PyTorch fails in many ways.
        return package
    return None


def confine_kernels(model: Any) -> None:
    """Keeps the installed kernels to the calls that they are right for, in every model of these families."""
    for path in {type(module).__module__ for module in model.modules()} & sys.modules.keys():
        if path.startswith("transformers.models."):
            _confine(sys.modules[path])


@cache
def _confine(source: ModuleType) -> None:
    # This kernel multiplies by `out_proj.weight` itself, so it would skip an adapter, a quantized weight's
    # scales and tp's hooks on the norm. When it returns None, the mixer calls its modules and the scan.
    if hasattr(source, _WHOLE_MIXER):
        setattr(source, _WHOLE_MIXER, lambda *args, **kwargs: None)
    for name in _KERNELS:
        if hasattr(function := getattr(source, name, None), "__wrapped__") and not missing_package(name):
            setattr(source, name, _only_on_gpus(function))


def _only_on_gpus(function: Any) -> Callable[..., Any]:
    """Transformers 5.17 gives a kernel the tensors of any device, such as those of a trace or of a twin."""

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        first = next(item for item in (*args, *kwargs.values()) if hasattr(item, "is_cuda"))
        return (function if first.is_cuda else function.__wrapped__)(*args, **kwargs)

    return run
