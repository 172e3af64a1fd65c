"""The report's charts, as Plotly's JSON. Plotly reads tags in its text, so no user's text enters one."""

from typing import Any

from autopar.cost.estimate import Estimate
from autopar.report.diagnosis import spelled, with_same_parts
from autopar.report.findings import Findings
from autopar.report.timeline import Event
from autopar.search.shortlist import Found

Figure = dict[str, Any]

_BLUE, _ORANGE, _GREEN, _RED, _GREY = "#3b6fb6", "#e58a2e", "#4a9c6d", "#cf4f4f", "#c3c9d1"
_PART_COLORS = {
    "dp": _ORANGE,
    "tp": _RED,
    "cp": "#d982b5",
    "ep": "#8a63b8",
    "pp": "#96694f",
    "bubble": _GREY,
    "recompute": "#e6c445",
    "offload": "#f0b9a0",
    "optimizer": _GREEN,
    "launch": "#6b7480",
    "stragglers": "#a9b83f",
    "optimizer_states": _GREEN,
    "activations": _ORANGE,
    "logits": _RED,
    "buffers": "#8a63b8",
    "allocator_slack": _GREY,
}
_WORK_COLORS = ("#27497c", _BLUE, "#7fa8db", "#58b5c0", "#b5d0ee", "#2b7f8a")  # for the other parts, in order
_EVENT_COLORS = {
    "forward": "#7fa8db",
    "backward": "#27497c",
    "input_gradient": "#27497c",
    "weight_gradient": _ORANGE,
    "update": _GREEN,
}
_MOST_EVENTS, _MOST_EVENTS_A_RANK = 6000, 120  # beyond either, the middle of the step is left out
_MOST_LABELS = 16
_LEGEND_HEIGHT = 50  # pixels for a breakdown's further rows of parts


def stacked(rows: list[dict[str, float]], labels: list[str], unit: str, limit: float | None = None) -> Figure:
    """Draw one stacked bar for each breakdown."""
    rows = with_same_parts(*rows)
    others = [part for part in rows[0] if part not in _PART_COLORS]
    colors = _PART_COLORS | {part: _WORK_COLORS[i % len(_WORK_COLORS)] for i, part in enumerate(others)}
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "name": spelled(part),
            "y": labels,
            "x": [_short(row[part]) for row in rows],
            "marker": {"color": colors[part]},
            "hovertemplate": f"%{{y}}: %{{x:.3g}} {unit}",
        }
        for part in rows[0]
        if any(row[part] for row in rows)
    ]
    axes = {"xaxis": _axis(unit), "yaxis": _rows_axis(), "barmode": "stack", "bargap": 0.3}
    return _figure(bars, _height(len(rows)) + _LEGEND_HEIGHT, axes | _limit(limit))


def trials(found: Findings) -> Figure:
    """Time against memory: the study's trials, and the fastest plans that need less memory."""
    winner = found.winner.estimate
    size = 8 if len(found.trials) < 1000 else 4
    traces = [_points("a layout's best plan", found.trials, {"color": _BLUE, "opacity": 0.55, "size": size})]
    if found.leaner:
        curve = _points("fastest in less memory", found.leaner, {"color": _GREEN, "size": 9})
        for key, first in (("x", winner.peak_memory_gib), ("y", winner.step_time_s), ("text", "winner")):
            curve[key].insert(0, first)
        traces.append(curve | {"mode": "lines+markers", "line": {"color": _GREEN, "width": 1.5}})
    if found.baseline:
        traces.append(_mark("plain FSDP", found.baseline.estimate, "diamond", _GREY))
    traces.append(_mark("winner", winner, "star", _ORANGE))  # last, so that nothing covers it
    is_wide = max(time_s for trace in traces for time_s in trace["y"]) > 10 * winner.step_time_s
    axes = {
        "xaxis": _axis("peak GiB"),
        "yaxis": _axis("seconds a step") | {"type": "log" if is_wide else "linear"},
    }
    return _figure(traces, 340, axes | _limit(winner.usable_memory_gib))


def _points(name: str, plans: list[Found], marker: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "scatter",
        "mode": "markers",
        "name": name,
        "x": [_short(each.peak_memory_gib) for each in plans],
        "y": [_short(each.step_time_s) for each in plans],
        "text": [f"{each.plan.describe()}<br>{each.plan.describe_options()}" for each in plans],
        "marker": marker,
        "hovertemplate": "%{text}<br>%{y:.4g} s, %{x:.4g} GiB<extra></extra>",
    }


def against_measured(pairs: list[tuple[int, float, float]], unit: str) -> Figure:
    """Plot estimates against measurements. Each of `pairs` is a plan's number and those two figures."""
    numbers, estimated, measured = zip(*pairs, strict=True)
    ends = [0.9 * min(*estimated, *measured), 1.1 * max(*estimated, *measured)]
    equal = {"mode": "lines", "x": ends, "y": ends, "name": "equal", "line": {"color": _GREY, "dash": "dash"}}
    runs: dict[str, Any] = {
        "mode": "markers+text",
        "x": measured,
        "y": estimated,
        "text": numbers,
        "name": "plans",
    }
    runs |= {"textposition": "top center", "marker": {"color": _BLUE, "size": 9}}
    axes = {"xaxis": _axis(f"measured {unit}"), "yaxis": _axis(f"estimated {unit}")}
    return _figure([equal, runs], 300, axes)


def timeline(events: list[Event], ranks: int) -> tuple[Figure, bool]:
    """Draw a step's events. Also return whether the middle of the step was left out."""
    end_s = max(event.end_s for event in events)
    most = min(_MOST_EVENTS, max(_MOST_EVENTS_A_RANK, 8 * ranks) * ranks)  # enough to see it fill
    windows = [(0.0, end_s)]
    if len(events) > most:
        starts_s = sorted(event.start_s for event in events)
        windows = [(0.0, starts_s[most // 2]), (starts_s[-most // 2], end_s)]
    labelled = list(enumerate(rank_labels(ranks)))[:: -(-ranks // _MOST_LABELS)]
    ticks = {"tickvals": [rank for rank, _ in labelled], "ticktext": [f"{text} " for _, text in labelled]}
    layout: dict[str, Any] = {"yaxis": _rows_axis() | ticks, "barmode": "overlay", "bargap": 0.15}
    bars: list[dict[str, Any]] = []
    for index, (first_s, last_s) in enumerate(windows):
        suffix = "2" * index
        domain = [0.51 * index, 0.49 + 0.51 * index] if len(windows) > 1 else [0, 1]
        layout[f"xaxis{suffix}"] = _axis("seconds") | {"range": [first_s, last_s], "domain": domain}
        for kind in _EVENT_COLORS:
            own = [e for e in events if e.kind == kind and e.end_s > first_s and e.start_s < last_s]
            if own:
                is_first = all(bar["legendgroup"] != kind for bar in bars)
                bars.append(_event_bars(kind, own) | {"xaxis": f"x{suffix}", "showlegend": is_first})
    return _figure(bars, _height(ranks), layout), len(windows) > 1


def rank_labels(ranks: int) -> list[str]:
    return [f"pp rank {rank}" for rank in range(ranks)] if ranks > 1 else ["each rank"]


def _event_bars(kind: str, events: list[Event]) -> dict[str, Any]:
    return {
        "type": "bar",
        "orientation": "h",
        "name": spelled(kind),
        "legendgroup": kind,
        "y": [event.rank for event in events],
        "base": [float(f"{event.start_s:.7g}") for event in events],
        "x": [_short(event.end_s - event.start_s) for event in events],
        "customdata": [(event.stage, event.micro_batch) for event in events],
        "marker": {"color": _EVENT_COLORS[kind], "line": {"color": "white", "width": 0.4}},
        "hovertemplate": "stage %{customdata[0]}, micro-batch %{customdata[1]}" * (kind != "update") + " ",
    }


def _mark(name: str, estimate: Estimate, symbol: str, color: str) -> dict[str, Any]:
    marker = {"symbol": symbol, "color": color, "size": 15, "line": {"color": "#1c2430", "width": 1}}
    place = {"x": [estimate.peak_memory_gib], "y": [estimate.step_time_s]}
    return {"type": "scatter", "mode": "markers", "name": name, "marker": marker, **place}


def _limit(usable_gib: float | None) -> dict[str, Any]:
    line: dict[str, Any] = {
        "type": "line",
        "x0": usable_gib,
        "x1": usable_gib,
        "yref": "paper",
        "y0": 0,
        "y1": 1,
    }
    line |= {"line": {"color": _RED, "dash": "dot", "width": 1.5}, "name": "usable", "showlegend": True}
    return {"shapes": [line]} if usable_gib else {}


def _axis(title: str) -> dict[str, Any]:
    return {
        "title": {"text": title, "standoff": 6},
        "gridcolor": "#e8ebef",
        "zeroline": False,
        "automargin": True,
    }


def _rows_axis() -> dict[str, Any]:
    return {
        "autorange": "reversed",
        "automargin": True,
        "ticksuffix": " ",
        "showgrid": False,
        "zeroline": False,
    }


def _height(rows: int) -> int:
    return 100 + min(26 * rows, max(320, 8 * rows))


def _figure(data: list[dict[str, Any]], height: int, layout: dict[str, Any]) -> Figure:
    common = {
        "height": height,
        "margin": {"l": 10, "r": 10, "t": 10, "b": 40},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#1c2430"},
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "traceorder": "normal"},
        "hovermode": "closest",
    }
    return {"data": data, "layout": common | layout}


def _short(value: float) -> float:
    return float(f"{value:.5g}")
