"""What the published runs cover, and how far they lay from their estimates.

scripts/fit_errors.py writes evidence.yaml, and docs/accuracy.md gives the method.
"""

from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np

from autopar.config.files import read_packaged_yaml

EVIDENCE_PATH = Path(__file__).with_name("evidence.yaml")
# An engine without enough runs of its own takes those of the engine that is most like it.
NEAREST_ENGINE = {"torch": "torchtitan", "deepspeed": "transformers"}
MEMORY_ITEMS = ("states", "activations", "logits", "buffers")
NORMAL = NormalDist()
MOST_SCORE = 4.0  # A normal score beyond this counts as certainty.
Mixture = tuple[tuple[float, float, float], ...]  # Each normal part's share, mean and standard deviation.


@dataclass(frozen=True)
class MemoryErrors:
    """A run's true peak is its estimate plus `deviation` times the weighted sum of its items.

    So all items err together, which overstates the spread a little. In return, a peak at any one level of
    confidence is a sum over layers, as the exact search needs.
    """

    weights: tuple[float, ...]  # For each of MEMORY_ITEMS. Fragmentation is a part of each.
    mixture: Mixture  # The deviation's distribution.

    def deviation(self, score: Any) -> Any:
        """Return the deviation at the quantile where a standard normal variable equals `score`."""
        return np.interp(score, *_quantiles(self.mixture))


@lru_cache(maxsize=16)
def _quantiles(mixture: Mixture) -> tuple[np.ndarray, np.ndarray]:
    """Tabulate the mixture's quantiles. Return normal scores, and the deviation at each."""
    steps = np.linspace(-MOST_SCORE - 1, MOST_SCORE + 1, 81)
    deviations = np.unique([mean + sd * steps for _, mean, sd in mixture])
    below = (
        sum(share * NORMAL.cdf((deviation - mean) / sd) for share, mean, sd in mixture)
        for deviation in deviations.tolist()
    )
    return np.array([score_of(chance) for chance in below]), deviations


def score_of(chance: float) -> float:
    """The value that a standard normal variable stays below with this chance."""
    return NORMAL.inv_cdf(min(max(chance, 1e-9), 1 - 1e-9))


@dataclass(frozen=True)
class Evidence:
    devices: tuple[str, ...]  # Those that have runs.
    reach: dict[str, dict[str, float]]  # By engine, the largest value of each feature among its runs.
    time_spread: float  # The standard deviation of a step time's logarithm, on a source left out of the fit.
    memory: dict[str, MemoryErrors]  # By engine.


@cache
def shipped_evidence() -> Evidence:
    stored: dict[str, Any] = read_packaged_yaml(EVIDENCE_PATH)
    memory = {
        engine: MemoryErrors(
            tuple(errors["weights"][item] for item in MEMORY_ITEMS),
            tuple((part["share"], part["mean"], part["sd"]) for part in errors["mixture"]),
        )
        for engine, errors in stored["memory"].items()
    }
    return Evidence(tuple(stored["devices"]), stored["reach"], stored["time_spread"], memory)
