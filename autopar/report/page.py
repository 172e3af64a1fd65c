"""A study's report: one HTML file that needs no network."""

from collections import Counter
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

import autopar
from autopar.plan.plan import Plan
from autopar.plan.resolving import plan_of
from autopar.plan.workload import Workload, workload_of
from autopar.report import charts
from autopar.report.diagnosis import bottleneck, difference, rank_times_s
from autopar.report.findings import Findings
from autopar.report.placement import axes_of, coordinates, nodes_spanned
from autopar.report.timeline import simulate
from autopar.search.describing import describe_plan
from autopar.search.study.measurements import MeasuredPlan, plan_key
from autopar.search.study.problem import model_label

_MOST_NODES, _MOST_DEVICES_A_NODE = 8, 16  # that are drawn


def render(found: Findings) -> str:
    workload, estimate = workload_of(found.winner.job), found.winner.estimate
    plan = plan_of(workload)
    timeline, is_cut = charts.timeline(simulate(workload, plan), plan.pp_size)
    winner_key = plan_key(found.winner.job)
    runners_up = [each for each in found.best if plan_key(each.job) != winner_key]
    is_baseline = found.baseline is not None and plan_key(found.baseline.job) == winner_key
    baseline = None if is_baseline else found.baseline
    others = {"the next plan": runners_up[0] if runners_up else None, "plain FSDP": baseline}
    ranked = [(str(number), one) for number, one in enumerate([found.winner, *runners_up], 1)]
    ranked += [("FSDP", baseline)] if baseline else []
    labels = charts.rank_labels(plan.pp_size)
    memory = [stage.memory_breakdown_gib for stage in estimate.stages]
    figures = {
        "time": charts.stacked(rank_times_s(workload, plan), labels, "seconds"),
        "memory": charts.stacked(memory, labels, "GiB", estimate.usable_memory_gib),
        "plans": charts.stacked(
            [one.estimate.time_breakdown_s for _, one in ranked],
            [f"plan {name}" if name.isdigit() else name for name, _ in ranked],
            "seconds",
        ),
        "trials": charts.trials(found),
        "timeline": timeline,
        **_measured_figures(found.measured),
    }
    environment = Environment(
        loader=PackageLoader("autopar.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.get_template("report.html").render(
        version=autopar.__version__,
        found=found,
        model=model_label(workload),
        workload=workload,
        plan=plan,
        estimate=estimate,
        run=found.winner.measurement if isinstance(found.winner, MeasuredPlan) else None,
        reasons=[
            *(difference(estimate, other.estimate, name) for name, other in others.items() if other),
            bottleneck(workload, plan, estimate).sentence,
        ],
        ranked=ranked,
        describe_plan=describe_plan,
        is_baseline=is_baseline,
        is_cut=is_cut,
        axes=_axes(workload, plan),
        nodes=_nodes(workload, plan),
        stack=_stack(workload, plan),
        figures=figures,
        plotly=get_plotlyjs(),
    )


def _measured_figures(plans: list[MeasuredPlan]) -> dict[str, charts.Figure]:
    figures = {}
    for name, field, unit in (("time", "step_time_s", "seconds"), ("memory", "peak_memory_gib", "GiB")):
        pairs = [
            (number, getattr(plan.estimate, field), measured)
            for number, plan in enumerate(plans, 1)
            if (measured := getattr(plan.measurement, field))
        ]
        if pairs:
            figures[f"measured-{name}"] = charts.against_measured(pairs, unit)
    return figures


def _axes(workload: Workload, plan: Plan) -> list[dict[str, Any]]:
    spans = nodes_spanned(plan, workload.hardware.devices_per_node)
    return [
        {"name": name, "size": size, "stride": stride, "nodes": spans[name]}
        for name, (size, stride) in axes_of(plan).items()
        if size > 1
    ]


def _nodes(workload: Workload, plan: Plan) -> list[dict[str, Any]]:
    """Choose the nodes to draw. Of many, they are the first, those where pp rank 1 starts, and the last."""
    count, each = workload.hardware.nodes, workload.hardware.devices_per_node
    shown = list(range(count))
    if count > _MOST_NODES:
        middle = min(max(count // plan.pp_size - 1, 4), count - 4)
        shown = [0, 1, 2, 3, middle, middle + 1, count - 2, count - 1]
    ranks = {node: range(node * each, node * each + min(each, _MOST_DEVICES_A_NODE)) for node in shown}
    return [
        {"number": node, "ranks": {rank: coordinates(plan, rank) for rank in own}}
        for node, own in ranks.items()
    ]


def _stack(workload: Workload, plan: Plan) -> dict[str, Any]:
    kinds = [layer.kind for layer in workload.graph.layers]
    counts = Counter(kinds)
    return {
        "kinds": kinds,
        "counts": counts,
        "letters": {kind: chr(ord("a") + index) for index, kind in enumerate(counts)},
        "ranks": plan.schedule.rank_of_stage.tolist(),
    }
