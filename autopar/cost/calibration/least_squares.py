"""Robust least squares with Gaussian priors, and its error on runs that were held out."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from autopar.cost.uncertainty.memory import RANGE_SCORE
from autopar.hardware.calibration import ADDED

Factors = dict[str, np.ndarray]  # By a factor's name, a column with a row for each trial fit.
# For each unknown, the factors that it moves and the standard deviation of its prior.
Priors = dict[tuple[str, ...], float]

_FIRST_NOISE, _LEAST_NOISE, _MOST_NOISE = 0.1, 0.015, 0.1  # The relative error of one measurement.
_STEPS = 8  # The most Gauss-Newton steps in one descent.
_NUDGE = 1e-2  # The step of the finite differences.
_WIDE, _GOOD_FIT = 2.0, 0.05  # A prior this wide gets a second start, unless the noise is this low.
# The further a fit has to move the estimates, the less the formulas describe this trainer. So this share of
# the move is added to the scatter.
_DISTRUST = 0.3
_PRIOR_RUNS = 2  # The expected scatter counts as much as this many runs that were held out.


def factors_of(priors: Priors, trials: np.ndarray) -> Factors:
    """Return the factors for `trials[trial, unknown]`, which are in standard deviations of the priors."""
    shifts: Factors = {}
    for (names, spread), unknown in zip(priors.items(), trials.T[..., None], strict=True):
        shifts |= {name: shifts.get(name, 0.0) + spread * unknown for name in names}
    return {name: shift if name in ADDED else np.exp(shift) for name, shift in shifts.items()}


class Fit:
    """Fits the unknowns to the runs in `rows`. They are in standard deviations of their priors."""

    def __init__(
        self,
        spreads: Priors,
        residual: Callable[[int, Factors], np.ndarray],
        rows: list[int],
    ) -> None:
        self.spreads, self.residual, self.rows = spreads, residual, rows
        self.best, self.noise = np.zeros(len(spreads)), _FIRST_NOISE
        self.before = self.found = self._residuals(self.best[None])[:, 0]
        self.slopes = np.zeros((len(rows), len(spreads)))
        self._unseen: dict[int, float] = {}
        if not np.any(self.found):
            return
        self._descend()
        # A wait that is too small to matter has no slope, so a poor fit starts again from large ones.
        is_wide = np.array(list(spreads.values())) >= _WIDE
        if is_wide.any() and self.noise > _GOOD_FIT:
            first = self.best, self.found, self.slopes
            self.best = np.where(is_wide, 1.3, self.best)
            self.found = self._residuals(self.best[None])[:, 0]
            self._descend()
            if self._loss(*first[:2]) < self._loss(self.best, self.found):
                self.best, self.found, self.slopes = first

    def _descend(self) -> None:
        for _ in range(_STEPS):
            if not self._improve():
                break

    def factors(self, unknowns: np.ndarray) -> dict[str, float]:
        factors = {name: float(column[0, 0]) for name, column in self.columns(unknowns[None]).items()}
        return {name: factor for name, factor in factors.items() if factor != (name not in ADDED)}

    def columns(self, trials: np.ndarray) -> Factors:
        return factors_of(self.spreads, trials)

    def _residuals(self, trials: np.ndarray) -> np.ndarray:
        """Return the residuals as [row, trial]. Pricing many trials takes little longer than pricing one."""
        factors = self.columns(trials)
        return np.array([self.residual(row, factors) for row in self.rows]).reshape(-1, len(trials))

    def _loss(self, unknowns: np.ndarray, residuals: np.ndarray) -> float:
        return float(2 * np.sqrt(1 + (residuals / self.noise) ** 2).sum() + unknowns @ unknowns)

    def solution(self, kept: Any = slice(None)) -> np.ndarray:
        """Solve the problem as linearized at the present unknowns, on the rows that are `kept`."""
        slopes, found, unknowns = self.slopes[kept], self.found[kept], self.best
        for _ in range(8):
            weights = (
                1 + ((found + slopes @ (unknowns - self.best)) / self.noise) ** 2
            ) ** -0.5 / self.noise**2
            normal = slopes.T * weights @ slopes + np.eye(len(unknowns))
            unknowns = np.linalg.solve(normal, slopes.T * weights @ (slopes @ self.best - found))
        return unknowns

    def _improve(self) -> bool:
        nudged = self._residuals(self.best + _NUDGE * np.eye(len(self.best)))
        self.slopes = (nudged - self.found[:, None]) / _NUDGE
        # The runs' scatter is what the fit cannot predict of a run that it has not seen.
        unseen = [
            self.found[place]
            + self.slopes[place] @ (self.solution(np.arange(len(self.rows)) != place) - self.best)
            for place in range(len(self.rows))
        ]
        scatter = np.median(np.abs(unseen)) if len(unseen) > 2 else _LEAST_NOISE
        self.noise = float(np.clip(scatter, _LEAST_NOISE, _MOST_NOISE))
        step, loss = self.solution() - self.best, self._loss(self.best, self.found)
        trials = self.best + np.array([[1], [0.5], [0.2]]) * step
        tried = zip(trials, self._residuals(trials).T, strict=True)
        best, found = min(tried, key=lambda pair: self._loss(*pair))
        gain = loss - self._loss(best, found)
        if gain > 0:
            self.best, self.found = best, found
        return gain > 0.1

    def _held_out(self, scored: list[int]) -> np.ndarray:
        """The residual of each of these rows after a fit without it, which needs other rows."""
        for row in scored:
            if row not in self._unseen and len(scored) > 1:
                without = self.solution(np.array(self.rows) != row)
                self._unseen[row] = float(self.residual(row, self.columns(without[None]))[0])
        return np.array([self._unseen[row] for row in scored if row in self._unseen])

    def errors(self, scored: list[int]) -> dict[str, float | None]:
        """Return the median relative error before the fit, and after fits that each leave one run out."""
        residuals = {"before": self.before[np.isin(self.rows, scored)], "after": self._held_out(scored)}
        return {
            when: float(np.median(np.abs(np.expm1(found)))) if len(found) else None
            for when, found in residuals.items()
        }

    def spread(self, scored: list[int], scatter: float) -> float:
        """The standard deviation to expect of a new run, from a prior and the errors on held-out runs."""
        moved = np.abs(self.found - self.before)
        prior = math.hypot(scatter, _DISTRUST * float(np.median(moved[moved > 0])) if moved.any() else 0.0)
        if len(scored) < 2:
            return prior
        before = self.before[np.isin(self.rows, scored)]
        # With about as many unknowns as runs, a fit without one run can land anywhere. The runs' scatter
        # around one common factor is then the better guide.
        around_one_factor = before - (before.sum() - before) / (len(before) - 1)
        # A quantile is taken since the ranges state one, and since one wild run would rule a mean square.
        seen = min(np.quantile(np.abs(errors), 0.8) for errors in (self._held_out(scored), around_one_factor))
        variance = _PRIOR_RUNS * prior**2 + len(scored) * (float(seen) / RANGE_SCORE) ** 2
        return math.sqrt(variance / (_PRIOR_RUNS + len(scored)))
