"""Checking that the scans have the kernels that the job is priced with."""

import warnings

from torch import nn

from autopar.compat.hugging_face import scan_functions
from autopar.compat.scans import missing_package
from autopar.errors import AutoparWarning


def warn_of_missing_kernels(model: nn.Module) -> None:
    for package in sorted({missing_package(name) or "" for _, name in scan_functions(model)} - {""}):
        warnings.warn(
            f"cluster.scan_kernels is true, but {package} cannot be imported, so the scans run in plain "
            "PyTorch, which is far slower than priced; install it, or remove the key and plan again",
            AutoparWarning,
            stacklevel=2,
        )
