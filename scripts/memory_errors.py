"""Fits the errors of one engine's memory estimates to measured runs, for scripts/fit_errors.py."""

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import minimize
from scipy.stats import norm

from autopar.cost.placed import Placed
from autopar.cost.terms import Pricer
from autopar.cost.uncertainty.evidence import MEMORY_ITEMS
from autopar.cost.uncertainty.headroom import NO_HEADROOM, Headroom
from autopar.cost.uncertainty.memory import needed_bytes
from autopar.hardware.figures import GIB
from autopar.plan.plan import Plan
from autopar.plan.resolving import plan_of
from autopar.plan.workload import Workload, workload_of
from scripts.measured_runs import Cells, job_of

# What one standard deviation of each item is taken to be before any run is seen, as a share of the item.
PRIOR_WEIGHTS = {"states": 0.02, "activations": 0.06, "logits": 0.1, "buffers": 0.1}
PRIOR_WIDTH = 0.5  # Of their logarithms.
MOST_WEIGHT = 10  # A source counts as at most this many runs, since its runs share their errors.
LEAST_PEAKS = 10  # An engine with fewer measured peaks takes another's errors.


@dataclass(frozen=True)
class Outcome:
    """One run: what was measured, and its estimate's items in GiB."""

    source: str
    cells: Cells
    workload: Workload
    plan: Plan
    items: np.ndarray
    excess: float | None  # Of the measured peak over the estimate.
    room: float  # Between the estimate and the usable memory.

    @property
    def has_run(self) -> bool:
        return self.cells["status"] == "ok"


def outcome_of(source: str, cells: Cells, folder: Path) -> Outcome:
    workload = workload_of(job_of(cells, folder))
    plan = plan_of(workload)
    placed = Placed.of(Pricer(workload, plan.recompute), plan)
    peak = needed_bytes(placed, NO_HEADROOM)[0] / GIB
    nudged = 1 + 0.01 * np.eye(len(MEMORY_ITEMS))
    items = (needed_bytes(placed, Headroom(*nudged, routed=nudged[1]), len(nudged)) / GIB - peak) / 0.01
    # An allocator with room to spare reserves more than it needs, so the live tensors tell more.
    if cells.get("peak_allocated_gib"):
        excess = peak * (float(cells["peak_allocated_gib"]) * GIB / placed.tensor_bytes.max() - 1)
    elif cells.get("peak_memory_gib"):
        excess = peak * (float(cells["peak_memory_gib"]) / placed.peak_memory_gib - 1)
    else:
        excess = None
    return Outcome(source, cells, workload, plan, items, excess, workload.hardware.usable_bytes / GIB - peak)


def unpacked(unknowns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weights, and a mixture of two: trainers that are as priced, and those that differ."""
    weights = np.array(list(PRIOR_WEIGHTS.values())) * np.exp(PRIOR_WIDTH * unknowns[:4])
    mean, odds, other_mean, other_sd = unknowns[4:]
    share = 1 / (1 + 6 * np.exp(-odds))
    return weights, np.array(
        [[1 - share, 0.5 * mean, 1], [share, 5 * other_mean, 2.5 * np.exp(0.5 * other_sd)]]
    )


def chance_below(weights: np.ndarray, mixture: np.ndarray, items: np.ndarray, gib: np.ndarray) -> np.ndarray:
    shares, means, sds = mixture.T
    return norm.cdf((gib / (items @ weights))[:, None], means, sds) @ shares


def fit_memory(outcomes: list[Outcome]) -> tuple[np.ndarray, np.ndarray]:
    """The most probable errors. A run without a peak shows only on which side of the limit it lay."""
    items, room = np.array([each.items for each in outcomes]), np.array([each.room for each in outcomes])
    excess = np.array([np.nan if each.excess is None else each.excess for each in outcomes])
    has_run, sources = np.array([each.has_run for each in outcomes]), np.array([e.source for e in outcomes])
    is_measured = ~np.isnan(excess)

    def loss(unknowns: np.ndarray) -> float:
        weights, mixture = unpacked(unknowns)
        shares, means, sds = mixture.T
        unit = (items @ weights)[:, None]
        density = norm.logpdf(np.nan_to_num(excess)[:, None] / unit, means, sds) - np.log(unit)
        side = norm.logcdf(np.where(has_run, 1, -1)[:, None] * (room[:, None] / unit - means) / sds)
        # No one run may rule the fit: a table may state it wrongly.
        by_run = np.logaddexp(np.where(is_measured[:, None], density, side), np.log(1e-4))
        total = 0.0
        for source in np.unique(sources):  # All of a source's runs come from one part of the mixture.
            own = sources == source
            counted = min(1, MOST_WEIGHT / max((is_measured | ~has_run)[own].sum(), 1))
            total += np.logaddexp.reduce(np.log(shares) + counted * by_run[own].sum(0))
        return float(unknowns @ unknowns / 2 - total)

    starts = (np.append(np.zeros(6), [sign, 0]) for sign in (-1, 0, 1))
    return unpacked(min((minimize(loss, start) for start in starts), key=lambda found: found.fun).x)


def read_outcomes(folder: Path) -> list[Outcome]:
    return [
        outcome_of(table.stem, cells, folder)
        for table in sorted(folder.glob("*.csv"))
        for cells in csv.DictReader(table.read_text().splitlines())
    ]
