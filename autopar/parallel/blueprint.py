"""The blueprint: everything that the runtime needs to know in order to apply a plan."""

from dataclasses import dataclass, field, replace
from typing import Any

from autopar.config.choices import choices_of
from autopar.config.job import Job
from autopar.errors import InputError
from autopar.graph.records import Layer, ModelGraph, Parameter
from autopar.models.blocks import Block
from autopar.models.handlers import is_built_in
from autopar.modules.entries import effects_of, entries_in_force
from autopar.plan.frozen import quantized_names
from autopar.plan.plan import Plan
from autopar.plan.resolving import plan_of
from autopar.plan.workload import Workload


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    """A plan, and where the model can be split. Generated modeling files spell out these fields by name.

    A layer's `kind` is the name of its layer type.
    """

    plan: Plan
    layers: tuple[Layer, ...]
    blocks: dict[str, tuple[Block, ...]]  # The blocks of each layer type.
    embedding: tuple[str, ...]  # The first stage's parameters outside the layers.
    head: tuple[str, ...]  # The last stage's parameters outside the layers.
    vocabulary: tuple[str, ...] = ()  # The paths of the embedding and the head, if tp can shard them.
    towers: tuple[str, ...] = ()
    experts: dict[str, tuple[Parameter, ...]] = field(default_factory=dict)  # By layer type.
    overrides: tuple[dict[str, Any], ...] = ()  # Those in force. Only what they replace or wrap is read.
    # The tp placements that overrides state for parameters, by layer type, or under "" outside the layers.
    storage: dict[str, dict[str, str]] = field(default_factory=dict)
    hidden_size: int
    vocab_size: int
    attention: str
    returns_tuple: dict[str, int] = field(default_factory=dict)  # The tuple's length, by layer type.
    has_dropout: bool = False
    packing_refusal: str | None = None  # Why documents cannot be packed, if they cannot.
    quantized: dict[str, tuple[str, ...]] = field(default_factory=dict)  # The weights in nf4, by layer type.


def blueprint_of(workload: Workload) -> Blueprint:
    graph = workload.graph
    if reason := why_untrainable(workload):
        raise InputError(reason)
    kinds = [graph.layer_type(name) for name in dict.fromkeys(layer.kind for layer in graph.layers)]
    ends = (graph.embedding, graph.head)
    ops = [op for kind in (*ends, *kinds) for op in kind.ops]
    entries = entries_in_force(workload.job, workload.conditions)
    is_nf4 = workload.job.training.dtypes.frozen_weights == "nf4"
    return Blueprint(
        plan=plan_of(workload),
        layers=graph.layers,
        blocks={kind.name: kind.blocks for kind in kinds},
        embedding=tuple(parameter.name for parameter in graph.embedding.parameters),
        head=tuple(parameter.name for parameter in graph.head.parameters),
        vocabulary=tuple(
            dict.fromkeys(p.name.rpartition(".")[0] for end in ends for p in end.parameters if p.split)
        ),
        towers=workload.topology.tower_paths,
        experts={kind.name: tuple(p for p in kind.parameters if p.role == "expert") for kind in kinds},
        overrides=tuple(entry.to_dict() for entry in entries if effects_of(entry)),
        storage={
            name: stated
            for name, group in {"": ends, **{kind.name: (kind,) for kind in kinds}}.items()
            if (stated := {p.name: p.storage for kind in group for p in kind.parameters if p.storage})
        },
        hidden_size=graph.hidden_size,
        vocab_size=graph.vocab_size,
        attention=graph.attention,
        returns_tuple={kind.name: kind.tuple_length for kind in kinds if kind.tuple_length},
        has_dropout=any(op.fusion == "dropout" or (op.core and op.core.dropout) for op in ops),
        packing_refusal=_why_no_packing(graph),
        quantized={kind.name: quantized_names(kind) for kind in kinds if is_nf4},
    )


def with_job_options(blueprint: Blueprint, job: Job) -> Blueprint:
    """Completes a modeling file's blueprint with the options that such files leave to the job.

    A file states only the essential options. With this, the runtime can read every option from the plan.
    """
    stated = {name: listed[0] for name, listed in choices_of(job).items()}
    return replace(blueprint, plan=blueprint.plan.changed(**stated | blueprint.plan.stated()))


def why_untrainable(workload: Workload) -> str | None:
    """Returns the reason why autopar's runtime cannot train the workload, or None if it can."""
    graph = workload.graph
    if workload.engine.name != "torch":
        return (
            f"engine is {workload.engine.name}, which autopar prices but does not run; "
            "run the plan in that trainer, or search again with engine: torch"
        )
    reason = graph.unsupported.get("train") or (
        "it is not causal" if graph.architecture.endswith("ForMaskedLM") else None
    )
    if workload.topology.layers_share_weights:
        reason = reason or "its layers share weights, which FSDP2 cannot gather layer by layer"
    return reason and f"{graph.architecture} can be planned but not trained, because {reason}"


def _why_no_packing(graph: ModelGraph) -> str | None:
    """Returns why documents cannot be packed, or None.

    Packing, like cp, must control every op that mixes tokens, so whatever rules out cp rules it out too.
    """
    if any(
        block.kind == "mixer" and block.splits and not is_built_in(block.handler) for block in graph.blocks
    ):
        return "a registered handler shards one of its mixers"
    return graph.unsupported.get("cp")
