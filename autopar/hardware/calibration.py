"""A calibration: how one cluster and its software differ from the shipped constants."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from autopar.config.files import dump_yaml, read_stored_yaml
from autopar.config.outputs import Output
from autopar.config.validation import validate
from autopar.errors import InputError, suggest
from autopar.hardware.collectives import Array
from autopar.hardware.figures import Efficiency, Footprint, Hardware
from autopar.options.values import Count, NonNegative, Positive, Section, Text, Whole

CALIBRATION_FORMAT_VERSION = 2
# These figures are near zero by default, so a calibration adds to them. It multiplies all others.
ADDED = ("fixed_gib", "held_gathers", "fabric_decay", "straggling")
ATTENTION_RATES = ("attention", "tuned_attention", "cudnn_attention")
RATES = ("matmul", "fp8_matmul", *ATTENTION_RATES, "memory", "intra_node", "inter_node")
MOST_EFFICIENCY = 0.99
_WIDEST_FACTOR = 1e30
_SPREAD_PER_MEDIAN = 1.48  # Of normal errors, the standard deviation is this many median errors.
_LEAST_SPREAD = 0.02
# The kernels' figures that the factors of format 1 multiply, by today's entry in efficiency.yaml.
_FORMAT_1_FIGURES = ("matmul", "fp8_matmul", "attention", "tuned_attention", "matmul_ramp", "softmax_width")
_FORMAT_1_KERNELS = {
    "ampere": (0.755, 0.60, 0.48, 0.72, 190, 62),
    "hopper": (0.62, 0.60, 0.31, 0.77, 190, 62),
    "blackwell": (0.62, 0.60, 0.31, 0.77, 190, 62),
    "cdna3": (0.45, 0.43, 0.22, 0.40, 190, 62),
    "ascend": (0.56, 0.60, 0.36, 0.36, 190, 62),
}


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """The correction factors that `autopar.calibrate` fits to measured runs.

    Each error is a median over those runs, with each run held out of the fit in turn. Each spread is the
    relative standard deviation that a new run is expected to have.
    """

    version: int = CALIBRATION_FORMAT_VERSION  # It says which figures the factors multiply.
    device: str
    engine: str
    factors: dict[str, float] = field(default_factory=dict)
    runs: int = 0
    time_error_before: float | None = None
    time_error_after: float | None = None
    memory_error_before: float | None = None
    memory_error_after: float | None = None
    time_spread: float | None = None
    memory_spread: float | None = None

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def save(self, path: str | Path) -> None:
        Output(Path(path), "calibration", force=True).write(dump_yaml(self.to_dict()))

    @classmethod
    def load(cls, path: str | Path) -> "Calibration":
        tree = read_stored_yaml(path, "calibration", CALIBRATION_FORMAT_VERSION)
        return cls.from_dict(tree, f"the calibration {path}")

    @classmethod
    def from_dict(cls, tree: Any, where: str = "cluster.calibration") -> "Calibration":
        """The inverse of `to_dict`. `where` names the source in messages."""
        stored = validate(_File, tree, where)
        if stored.version > CALIBRATION_FORMAT_VERSION:
            raise InputError(f"{where} has format {stored.version}, from a later autopar; upgrade it")
        known = [figure.name for figure in (*fields(Efficiency), *fields(Footprint))]
        for name, factor in stored.factors.items():
            if name not in known:
                raise InputError(f"{where} has an unknown factor {name}; {suggest(name, known)}")
            if not (abs(factor) < _WIDEST_FACTOR and (name in ADDED or factor > 1 / _WIDEST_FACTOR)):
                raise InputError(f"{where} has {name}: {factor}; it must be above 0 and of a likely size")
        return cls(**stored.model_dump())


class _File(Section):
    version: Count
    device: Text
    engine: Text
    factors: Annotated[dict[str, float], Field(strict=False)]
    runs: Whole = 0
    time_error_before: NonNegative | None = None
    time_error_after: NonNegative | None = None
    memory_error_before: NonNegative | None = None
    memory_error_after: NonNegative | None = None
    time_spread: Positive | None = None
    memory_spread: Positive | None = None


def stated_calibration(stated: str | Mapping[str, Any]) -> Calibration:
    """A job's `cluster.calibration` is a file's path, or the calibration itself."""
    return Calibration.load(stated) if isinstance(stated, str) else Calibration.from_dict(stated)


def as_fitted_on(hardware: Hardware, kernels: str, calibration: Calibration) -> Hardware:
    """The catalog's figures as they were when the calibration was fitted, since its factors correct those."""
    if calibration.version > 1 or kernels not in _FORMAT_1_KERNELS:
        return hardware
    figures = dict(zip(_FORMAT_1_FIGURES, _FORMAT_1_KERNELS[kernels], strict=True))
    return replace(hardware, efficiency=replace(hardware.efficiency, **figures))


def calibrated(hardware: Hardware, calibration: Calibration) -> Hardware:
    hardware = with_factors(hardware, calibration.factors)
    if calibration.version == 1 and hardware.efficiency.cudnn_gain:
        # Format 1 has one rate for all of PyTorch's attention, which holds whatever cuDNN gained in its runs.
        one_rate = replace(hardware.efficiency, cudnn_attention=hardware.efficiency.attention, cudnn_gain=1.0)
        hardware = replace(hardware, efficiency=one_rate)
    return replace(
        hardware,
        basis="calibrated",
        calibrated_engine=calibration.engine,
        time_spread=calibration.time_spread or _spread_from(calibration.time_error_after),
        memory_spread=calibration.memory_spread or _spread_from(calibration.memory_error_after),
    )


def _spread_from(median_error: float | None) -> float | None:
    """For a calibration of format 1, which states only its errors."""
    return None if median_error is None else max(_SPREAD_PER_MEDIAN * median_error, _LEAST_SPREAD)


def with_factors(hardware: Hardware, factors: Mapping[str, Array]) -> Hardware:
    """Apply calibration factors. A factor may be an array of candidates, which makes its figure an array."""

    def changed(name: str, value: float, factor: Array) -> Array:
        moved = np.maximum(value + factor, 0.0) if name in ADDED else value * factor
        # No kernel beats a data sheet. A CPU's figures are only assumed, so it may.
        if name in RATES and not hardware.is_cpu:
            moved = np.minimum(moved, max(value, MOST_EFFICIENCY))
        return moved if np.ndim(moved) else float(moved)

    def all_changed(figures: Any) -> Any:
        stated = {name: value for name, value in vars(figures).items() if name in factors}
        return replace(
            figures, **{name: changed(name, value, factors[name]) for name, value in stated.items()}
        )

    efficiency, footprint = all_changed(hardware.efficiency), all_changed(hardware.footprint)
    return replace(hardware, efficiency=efficiency, footprint=footprint)
