"""Judging 16-bit gradients, by how far rounding alone takes the plain model from its fp32 gradients."""

import math
import re
from collections import defaultdict
from statistics import median
from typing import NamedTuple

# A plan may err this many times as much as the plain model does in the same precision.
MARGIN = 4.0
# The plain model runs this often, with weights that are rounded differently, as one run may be lucky.
DRAWS = 3
# A reduction that is dropped between two ranks gives an error of about 0.7, which a looser limit may miss.
BLUNT_LIMIT = 0.5
# Where rounding picks other experts, only a missing or unrelated gradient stands out, as it errs by 1.
GROSS_LIMIT = 0.9
LOSS, NORM = "the loss", "the gradient norm"


class Judged(NamedTuple):
    error: float
    limit: float

    @property
    def share(self) -> float:
        return self.error / self.limit


def limits_from(plain_errors: dict[str, float], epsilon: float) -> dict[str, float]:
    """Returns each error's limit, given the plain model's worst errors and the format's machine epsilon.

    One error may be small by chance. So a parameter takes the worst of its namesakes in all layers, and at
    least the median of all.
    """
    # Where the plain model overflows, it says nothing of rounding, and must not lift the limit.
    finite = {name: error for name, error in plain_errors.items() if math.isfinite(error)}
    worst: dict[str, float] = defaultdict(float)
    for name, error in finite.items():
        worst[_in_any_layer(name)] = max(worst[_in_any_layer(name)], error)
    typical = max(median(finite.values()) if finite else 0.0, epsilon / 2)
    return {
        name: MARGIN * max(worst[_in_any_layer(name)], epsilon / 2 if name == LOSS else typical)
        for name in plain_errors
    }


def _in_any_layer(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)
