"""Describing what a twin exercises and what it leaves out, from the twin that was really built."""

from autopar.graph.records import ModelGraph
from autopar.plan.plan import Plan
from autopar.plan.resolving import plan_of
from autopar.plan.workload import Workload
from autopar.verify.twin.plan import counts_of, traits_of

_REACHES = {"window": "a sliding window", "chunk": "an attention chunk", "scan": "a scan's chunk"}


def reaches_of(graph: ModelGraph) -> dict[str, int]:
    """The shortest window, attention chunk and scan chunk, where the model has them."""
    reaches: dict[str, int] = {}
    for op in (op for kind in graph.layer_types if kind.section != "tower" for op in kind.ops):
        if op.core:
            lengths = {"window": op.core.window, "chunk" if op.kind == "attention" else "scan": op.core.chunk}
            reaches |= {name: min(size, reaches.get(name, size)) for name, size in lengths.items() if size}
    return reaches


def coverage(real: Workload, twin: Workload) -> tuple[list[str], list[str]]:
    plan, graph = plan_of(twin), twin.graph
    kinds = ", ".join(dict.fromkeys(layer.kind for layer in graph.layers))
    exercised = _exercised(twin, plan)
    covered = [
        f"{graph.model_type} with {graph.parameter_count:,} parameters, {len(graph.layers)} layers: {kinds}",
        f"{plan.devices} rank{'s' * (plan.devices > 1)}: {plan.describe()}",
        f"{plan.micro_batches(twin.global_batch_size)} micro-batches, sequences of {twin.seq_len} tokens",
        ", ".join(exercised),
    ]
    lost = [
        f"{trait}, dropped to keep the twin small"
        for trait in _exercised(real, plan_of(real))
        if trait not in exercised
    ]
    return [line for line in covered if line], _out_of_reach(real, twin) + lost


def _exercised(workload: Workload, plan: Plan) -> list[str]:
    graph, has_tp, has_pp = workload.graph, plan.tp_size > 1, plan.pp_size > 1
    is_tied = any(parameter.tied_to for parameter in graph.head.parameters)
    options = {
        f"zero stage {plan.zero_stage}": plan.dp_size * plan.cp_size > 1 and workload.engine.name == "torch",
        "sequence parallelism": plan.sequence_parallel,
        "loss parallelism": plan.loss_parallel,
        "a vocabulary that tp does not divide": has_tp and graph.vocab_size % plan.tp_size,
        f"cp by {plan.cp_method}": plan.cp_size > 1,
        f"the {plan.pp_schedule} schedule": has_pp,
        "rows with images and without, through the vision tower": graph.takes_images,
        "uneven stages": len(set(plan.pp_split)) > 1,
        f"embeddings tied{' across stages' * has_pp}": is_tied,
    }
    for name, length in reaches_of(graph).items():
        options[f"sequences longer than {_REACHES[name]}"] = length < workload.seq_len
    return [*traits_of(plan, counts_of(graph)).values(), *(text for text in options if options[text])]


def _out_of_reach(real: Workload, twin: Workload) -> list[str]:
    job, graph = real.job, real.graph
    ops = [op for kind in (graph.embedding, *graph.layer_types, graph.head) for op in kind.ops]
    has_dropout = any(op.fusion == "dropout" or (op.core and op.core.dropout) for op in ops)
    gaps = {
        f"engine {job.engine}: the twin runs on engine torch": job.engine != "torch",
        f"{job.training.precision} arithmetic: the twin runs in fp32": (
            job.training.precision != twin.job.training.precision
        ),
        "GPU kernels and NCCL: the twin runs on the CPU": (twin.hardware.is_cpu and not real.hardware.is_cpu),
        "torch.compile": plan_of(real).compile and not plan_of(twin).compile,
        "dropout, which is off": has_dropout,
        "the vision or audio tower, which text does not reach": graph.towers and not graph.takes_images,
    }
    return [gap for gap, applies in gaps.items() if applies]
