"""Plot predicted against measured step times: plot_accuracy.py FOLDER PLOT.svg

FOLDER holds the tables that docs/accuracy.md describes. A setup with `fit` rows is calibrated on those.
"""

import math
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from xml.sax.saxutils import escape

import autopar
from autopar.config.files import write_atomically
from scripts.measured_runs import Cells, run_of, tables

SIDE, MARGIN, LEGEND = 440, 56, 150  # pixels
DECADES = (-1, 3)  # of seconds
COLORS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#56b4e9",
    "#cc79a7",
    "#e69f00",
    "#bbb",
    "#000",
    "#7b3294",
    "#8c510a",
    "#b2182b",
    "#808000",
    "#004d40",
    "#ff6db6",
    "#490092",
    "#24b324",
    "#555",
)


@dataclass(frozen=True)
class Outcome:
    source: str
    measured: autopar.Run
    predicted_s: float


def outcomes_of(source: str, rows: list[Cells], folder: Path) -> list[Outcome]:
    setups: dict[str, dict[str, list[autopar.Run]]] = defaultdict(lambda: defaultdict(list))
    for cells in rows:
        setups[cells["setup"]][cells["role"]].append(run_of(cells, folder))
    found = []
    for runs in setups.values():
        calibration = autopar.calibrate(runs["fit"]) if runs["fit"] else None
        for run in runs["test"]:
            found.append(Outcome(source, run, autopar.estimate(run.job, calibration).step_time_s))
    return found


def place(seconds: float) -> float:
    return SIDE * (math.log10(seconds) - DECADES[0]) / (DECADES[1] - DECADES[0])


def text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def dots(points: set[tuple[int, int]], color: str) -> str:
    path = "".join(f"M{x - 2} {y}a2 2 0 1 0 4 0a2 2 0 1 0-4 0" for x, y in sorted(points))
    return f'<path fill="{color}" d="{path}"/>'


def plot(outcomes: list[Outcome]) -> str:
    shapes = []
    for seconds in (10.0**decade for decade in range(DECADES[0], DECADES[1] + 1)):
        at = place(seconds)
        shapes.append(f'<path stroke="#e4e4e4" d="M{at:.0f} 0V{SIDE}M0 {at:.0f}H{SIDE}"/>')
        shapes += [text(at, SIDE + 18, f"{seconds:g}"), text(-6, SIDE - at + 4, f"{seconds:g}", "end")]
    shapes.append(f'<path stroke="#666" d="M0 {SIDE}L{SIDE} 0"/>')
    shapes += [text(SIDE / 2, SIDE + 38, "measured step, s"), text(0, -14, "predicted step, s")]
    by_source = defaultdict(set)
    for each in outcomes:
        by_source[each.source].add(
            (round(place(each.measured.step_time_s)), SIDE - round(place(each.predicted_s)))
        )
    # The largest source lies beneath the others.
    for index, source in sorted(enumerate(by_source), key=lambda pair: -len(by_source[pair[1]])):
        points = by_source[source] | {(SIDE + 20, 10 + 20 * index)}
        shapes += [
            dots(points, COLORS[index % len(COLORS)]),
            text(SIDE + 30, 14 + 20 * index, source, "start"),
        ]
    return framed(shapes)


def framed(shapes: list[str]) -> str:
    width, height = MARGIN + SIDE + LEGEND, SIDE + 2 * MARGIN - 24
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" '
        f'font-size="12">\n<rect width="{width}" height="{height}" fill="white"/>\n'
        f'<g transform="translate({MARGIN} 36)">\n' + "\n".join(shapes) + "\n</g>\n</svg>\n"
    )


if __name__ == "__main__":
    measured = Path(sys.argv[1]).resolve()
    everything = [each for table in tables(measured) for each in outcomes_of(*table, measured)]
    write_atomically(Path(sys.argv[2]), plot(everything))
