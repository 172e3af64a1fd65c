"""What a user can do about an axis that the model rules out: the override or the hook that would allow it."""

import json

from autopar.config.job import Job
from autopar.graph.records import ModelGraph
from autopar.models.blocks import join
from autopar.models.images import NO_CP_WITH_IMAGES
from autopar.models.spec import AXES

TEXT_ALONE = "train on text alone, with training.vision_tokens=0 and data.images=false"


def with_ways_out(job: Job, graph: ModelGraph, unsupported: dict[str, str]) -> dict[str, str]:
    """Follow each reason with its way out, where there is one.

    A study's identity covers the bare reasons, so the ways out are added only for display.
    """
    ways = {axis: _way_out(job, graph, axis, reason) for axis, reason in unsupported.items()}
    return {
        axis: f"{reason}. To allow it, {ways[axis]}" if ways[axis] else reason
        for axis, reason in unsupported.items()
    }


def _way_out(job: Job, graph: ModelGraph, axis: str, reason: str) -> str | None:
    if reason.endswith("supported_axes"):
        return "list it there"
    if reason.startswith(("an override", "overrides")):
        return "remove that entry of plan_overrides"
    if reason.endswith("no module of its own"):
        return "move the block's linears, and nothing else, into a module"
    if reason == NO_CP_WITH_IMAGES:
        return TEXT_ALONE
    if axis == "train":
        own_loop = "use a loop of your own, with autopar.parallelize"
        return (
            f"give its ModelSpec an example_inputs_fn, and {own_loop}"
            if job.model.name
            else f"{own_loop}, under dp"
        )
    if axis not in AXES or graph.sees_later_tokens or reason == "it has no experts":
        return None
    hook = "pipelining_fn" if axis == "pp" else "parallelize_fn"
    spec = "give its ModelSpec" if job.model.name else "build the model in a ModelSpec with"
    way = f"{spec} a {hook}, and list {axis} in supported_axes"
    if axis == "cp" and job.model.name and reason.endswith(("(bmm)", "(sdpa)", "(_softmax)")):
        return f"call scaled_dot_product_attention with is_causal=True and no mask, or {way}"
    if axis == "tp" and reason.startswith("none of its blocks") and (entry := _tp_override(graph)):
        return f"state a module's split in plan_overrides, such as {entry}, or {way}"
    return way


def _tp_override(graph: ModelGraph) -> str | None:
    """Draft the override that splits the last module with several matrices, as if it were an MLP."""
    layer_type, modules = graph.layer_type(graph.layers[0].kind), dict[str, list[str]]()
    for weight in (op.matmul.weight for op in layer_type.ops if op.matmul):
        *owners, linear, leaf = ["", *weight.split(".")]
        modules.setdefault(join(*owners), []).append(join(linear, leaf))
    for module, (*columns, row) in reversed(modules.items()):
        if module and columns:
            params = dict.fromkeys(columns, "shard(0)") | {row: "shard(1)"}
            match = join(graph.layers[0].path.rpartition(".")[0], "*", module)
            return json.dumps({"match": match, "params": params, "out_src": "partial"})
    return None
