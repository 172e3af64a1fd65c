"""Fit the shipped errors to tables of measured runs: fit_errors.py FOLDER PLOT.svg

Writes autopar/cost/uncertainty/evidence.yaml. It also leaves each source out in turn, prints how many of its
runs then lie within the stated ranges, and plots the predicted chance against the share that ran.
Run it after scripts/fit_constants.py; docs/accuracy.md describes the tables.
"""

import math
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import brentq

import autopar
from autopar.config.files import dump_yaml, write_atomically
from autopar.cost.uncertainty.evidence import EVIDENCE_PATH, MEMORY_ITEMS, Evidence, shipped_evidence
from autopar.cost.uncertainty.memory import RANGE_SCORE
from autopar.cost.uncertainty.time import features_of, gaps_of
from scripts import fit_constants
from scripts.measured_runs import UNTYPICAL, run_of
from scripts.memory_errors import LEAST_PEAKS, Outcome, chance_below, fit_memory, read_outcomes
from scripts.plot_chances import plot

_HEADER = "# scripts/fit_errors.py writes this file from published runs. evidence.py says what it means.\n"


def _grouped(outcomes: list[Outcome], key: Any) -> dict[str, list[Outcome]]:
    groups = defaultdict(list)
    for each in outcomes:
        groups[key(each)].append(each)
    return dict(sorted(groups.items()))


def _by_engine(outcomes: list[Outcome]) -> dict[str, list[Outcome]]:
    return _grouped(outcomes, lambda each: each.workload.engine.name)


def _has_enough_peaks(outcomes: list[Outcome]) -> bool:
    return sum(each.excess is not None for each in outcomes) >= LEAST_PEAKS


def coverage_of(outcomes: list[Outcome]) -> Evidence:
    """The devices and the plans that these runs cover, without their errors."""
    reach = {}
    for engine, own in _by_engine(outcomes).items():
        features = [features_of(each.workload, each.plan) for each in own if each.has_run]
        reach[engine] = {name: max(each[name] for each in features) for name in features[0]}
    return Evidence(tuple(sorted({each.workload.hardware.device for each in outcomes})), reach, 0.0, {})


@dataclass(frozen=True)
class LeftOut:
    """One source's step times, priced with constants and evidence that know nothing of it."""

    errors: np.ndarray  # In logarithms.
    gap_spreads: np.ndarray

    def share_within(self, time_spread: float) -> float:
        return float(np.mean(np.abs(self.errors) <= RANGE_SCORE * np.hypot(time_spread, self.gap_spreads)))


def left_out_times(outcomes: list[Outcome], folder: Path) -> Iterator[tuple[str, LeftOut]]:
    rows = fit_constants.read_rows(folder)
    found = fit_constants.fitted(rows)
    for source, own in _grouped(outcomes, lambda each: each.source).items():
        without = found.solution(np.array([row.source != source for row in rows]))
        values = fit_constants.values_of(found.columns(without[None]))
        evidence, errors, spreads = coverage_of([e for e in outcomes if e.source != source]), [], []
        for each in (each for each in own if each.cells["step_time_s"]):
            row = fit_constants.Row(source, "", each.workload, each.plan, float(each.cells["step_time_s"]))
            errors.append(fit_constants.residuals(row, values, 1)[0])
            gaps = gaps_of(each.workload, each.plan, each.workload.hardware, evidence)
            spreads.append(math.hypot(*(gap.spread for gap in gaps)))
        yield source, LeftOut(np.array(errors), np.array(spreads))


def time_spread_of(sources: dict[str, LeftOut]) -> float:
    """The spread at which four in five runs of an average source lie within the range."""
    return brentq(lambda s: np.mean([each.share_within(s) for each in sources.values()]) - 0.8, 0.0, 2.0)


def memory_tree(outcomes: list[Outcome]) -> dict[str, Any]:
    weights, mixture = (np.round(figures, 3).tolist() for figures in fit_memory(outcomes))
    mixture[0][0] = round(1 - mixture[1][0], 3)
    return {
        "weights": dict(zip(MEMORY_ITEMS, weights, strict=True)),
        "mixture": [dict(zip(("share", "mean", "sd"), part, strict=True)) for part in mixture],
    }


def left_out_chances(outcomes: list[Outcome], source: str) -> Iterator[tuple[Outcome, float, float | None]]:
    """Each run of the source, its chance of fitting, and the predicted chance of a peak below its own."""
    others = [each for each in outcomes if each.source != source]
    for engine, own in _by_engine([each for each in outcomes if each.source == source]).items():
        alike = _by_engine(others).get(engine, [])
        errors = fit_memory(alike if _has_enough_peaks(alike) else others)
        for each in own:
            sizes = np.array([each.room, each.excess or 0.0])
            chance, below = chance_below(*errors, np.array([each.items] * 2), sizes).tolist()
            yield each, chance, None if each.excess is None else below


def calibrated_estimates(own: list[Outcome], folder: Path) -> Iterator[tuple[Outcome, autopar.Estimate]]:
    """The test runs of those setups that have runs to calibrate on."""
    for runs in _grouped(own, lambda each: each.cells["setup"]).values():
        if fitted := [run_of(each.cells, folder) for each in runs if each.cells["role"] == "fit"]:
            calibration = autopar.calibrate(fitted)
            for each in (each for each in runs if each.cells["role"] == "test"):
                yield each, autopar.estimate(each.workload.job, calibration)


def _is_within(cell: str, bounds: tuple[float, float]) -> bool:
    return bounds[0] <= float(cell) <= bounds[1]


def report(outcomes: list[Outcome], times: dict[str, LeftOut], folder: Path, plot_path: Path) -> None:
    """A source that has runs to calibrate on is judged with its calibration, as a user would have it."""
    chances: dict[str, list[tuple[float, bool]]] = defaultdict(list)
    pooled = np.zeros((2, 2))  # [time or memory, runs within the range or all runs]
    print(f"{'source':18}time in range  uncalibrated  memory in range")
    for source, own in _grouped(outcomes, lambda each: each.source).items():
        others = {name: each for name, each in times.items() if name not in (source, *UNTYPICAL)}
        alone, count = times[source].share_within(time_spread_of(others)), len(times[source].errors)
        left_out, fitted = list(left_out_chances(outcomes, source)), list(calibrated_estimates(own, folder))
        in_time, in_memory = (
            [alone] * count,
            [0.1 <= below <= 0.9 for *_, below in left_out if below is not None],
        )
        if fitted:
            in_time, in_memory = (
                [
                    _is_within(each.cells[key], getattr(found, name))
                    for each, found in fitted
                    if each.cells.get(key)
                ]
                for key, name in (
                    ("step_time_s", "step_time_range_s"),
                    ("peak_memory_gib", "peak_memory_range_gib"),
                )
            )
        pooled += [[sum(in_time), len(in_time)], [sum(in_memory), len(in_memory)]]
        memory = f"{np.mean(in_memory):17.0%}" if in_memory else ""
        print(f"{source:18}{np.mean(in_time):13.0%}{alone:14.0%}{memory}")
        if not all(each.has_run for each in own):  # A source that publishes no failure says nothing here.
            shipped = ((autopar.estimate(each.workload.job).fit_probability, each.has_run) for each in own)
            chances["as shipped"] += shipped
            chances["source left out"] += ((chance, each.has_run) for each, chance, _ in left_out)
            chances["calibrated"] += ((found.fit_probability, each.has_run) for each, found in fitted)
    print(f"{'all runs':18}{pooled[0, 0] / pooled[0, 1]:13.0%}{'':14}{pooled[1, 0] / pooled[1, 1]:17.0%}")
    write_atomically(plot_path, plot(chances))


def main(folder: Path, plot_path: Path) -> None:
    outcomes = read_outcomes(folder)
    times, covered = dict(left_out_times(outcomes, folder)), coverage_of(outcomes)
    tree = {
        "devices": list(covered.devices),
        "time_spread": round(time_spread_of({k: v for k, v in times.items() if k not in UNTYPICAL}), 3),
        "reach": covered.reach,
        "memory": {
            name: memory_tree(own) for name, own in _by_engine(outcomes).items() if _has_enough_peaks(own)
        },
    }
    write_atomically(EVIDENCE_PATH, _HEADER + dump_yaml(tree))
    shipped_evidence.cache_clear()
    report(outcomes, times, folder, plot_path)


if __name__ == "__main__":
    warnings.simplefilter("ignore", autopar.AutoparWarning)
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]))
