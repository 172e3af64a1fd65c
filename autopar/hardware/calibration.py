"""A calibration: how one cluster and its software differ from the shipped constants."""

import math
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from autopar.config.files import dump_yaml, read_yaml, write_atomically
from autopar.config.validation import validate
from autopar.config.values import Count, NonNegative, Section, Text, Whole
from autopar.errors import InputError, suggest
from autopar.hardware.figures import Efficiency, Footprint, Hardware

CALIBRATION_FORMAT_VERSION = 1
ADDED = ("fixed_gib",)  # it starts from nothing, so a calibration adds to it; the rest are multiplied


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """Made by `autopar.calibrate`. The errors are medians over its runs, each held out of the fit in turn."""

    device: str
    engine: str
    factors: dict[str, float] = field(default_factory=dict)
    runs: int = 0
    time_error_before: float | None = None
    time_error_after: float | None = None
    memory_error_before: float | None = None
    memory_error_after: float | None = None

    def to_dict(self) -> dict[str, Any]:
        return {"version": CALIBRATION_FORMAT_VERSION} | vars(self)

    def save(self, path: str | Path) -> None:
        write_atomically(Path(path), dump_yaml(self.to_dict()))

    @classmethod
    def load(cls, path: str | Path) -> "Calibration":
        tree = read_yaml(Path(path), "calibration")
        version = tree.get("version") if isinstance(tree, dict) else None
        if isinstance(version, int) and version > CALIBRATION_FORMAT_VERSION:
            raise InputError(f"the calibration {path} has format {version}, from a later autopar; upgrade it")
        stored = validate(_File, tree, f"the calibration {path}")
        known = [figure.name for figure in (*fields(Efficiency), *fields(Footprint))]
        for name, factor in stored.factors.items():
            if name not in known:
                raise InputError(
                    f"the calibration {path} has an unknown factor {name}; {suggest(name, known)}"
                )
            if not math.isfinite(factor) or (factor <= 0 and name not in ADDED):
                raise InputError(f"the calibration {path} has {name}: {factor}; it must be above 0")
        return cls(**stored.model_dump(exclude={"version"}))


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


def calibrated(hardware: Hardware, calibration: Calibration) -> Hardware:
    def changed(figures: Any) -> Any:
        values = {
            name: max(value + factor, 0.0) if name in ADDED else value * factor
            for name, value in vars(figures).items()
            if (factor := calibration.factors.get(name)) is not None
        }
        return replace(figures, **values)

    return replace(
        hardware,
        efficiency=changed(hardware.efficiency),
        footprint=changed(hardware.footprint),
        basis="calibrated",
        time_error=calibration.time_error_after,
        memory_error=calibration.memory_error_after,
    )
