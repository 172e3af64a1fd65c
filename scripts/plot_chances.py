"""Draws the predicted chance of fitting against the share of runs that ran, for scripts/fit_errors.py."""

from collections.abc import Iterator

import numpy as np

from scripts.plot_accuracy import COLORS, SIDE, framed, text

EDGES = (0.05, 0.3, 0.6, 0.8, 0.9, 0.95, 0.99)  # Between the bins of predicted chance.


def binned(runs: list[tuple[float, bool]]) -> Iterator[tuple[float, float, int]]:
    """For each bin, its mean chance, the share that ran and its count."""
    chances, has_run = np.array(runs).T
    bins = np.digitize(chances, EDGES)
    for own in (bins == number for number in np.unique(bins)):
        yield chances[own].mean(), has_run[own].mean(), int(own.sum())


def plot(series: dict[str, list[tuple[float, bool]]]) -> str:
    """A dot's area grows with its number of runs."""
    shapes = []
    for share in np.linspace(0, 1, 6):
        at = SIDE * share
        shapes.append(f'<path stroke="#e4e4e4" d="M{at:.0f} 0V{SIDE}M0 {at:.0f}H{SIDE}"/>')
        shapes += [text(at, SIDE + 18, f"{share:.0%}"), text(-10, SIDE - at + 4, f"{share:.0%}", "end")]
    shapes.append(f'<path stroke="#666" d="M0 {SIDE}L{SIDE} 0"/>')
    shapes += [text(SIDE / 2, SIDE + 38, "predicted chance of fitting"), text(0, -18, "share that ran")]
    for index, (name, runs) in enumerate(series.items()):
        points = [(SIDE * chance, SIDE * (1 - share), count) for chance, share, count in binned(runs)]
        line = " ".join(f"{x:.0f},{y:.0f}" for x, y, _ in points)
        shapes.append(f'<polyline fill="none" stroke="{COLORS[index]}" points="{line}"/>')
        paint = f'fill="{COLORS[index]}" opacity="0.7"'
        shapes += [
            f'<circle cx="{x:.0f}" cy="{y:.0f}" r="{2 + count**0.5 / 4:.1f}" {paint}/>'
            for x, y, count in (*points, (SIDE + 24, 30 + 20 * index, 64))
        ]
        shapes.append(text(SIDE + 34, 34 + 20 * index, name, "start"))
    return framed(shapes)
