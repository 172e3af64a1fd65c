"""The blueprint: everything that the runtime needs to know in order to apply a plan."""

from dataclasses import dataclass, field, replace
from typing import Any

from autopar.config.choices import choices_of
from autopar.config.job import Job
from autopar.errors import InputError
from autopar.graph.records import Layer, ModelGraph, Parameter
from autopar.models.blocks import Block, PositionRead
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
    # How the model is called. ModelGraph describes each of these.
    takes_token_ids: bool = True
    sees_later_tokens: bool = False
    stops_after: str = ""
    carried: tuple[int, ...] = ()
    carried_tokens: int = 0
    # By layer type, or under "" outside the layers.
    position_reads: dict[str, tuple[PositionRead, ...]] = field(default_factory=dict)

    @property
    def predicts_next_token(self) -> bool:
        """If not, a batch holds the model's keyword arguments, which are passed on as they are."""
        return self.takes_token_ids and not self.sees_later_tokens


def blueprint_of(workload: Workload, *, in_own_loop: bool = False) -> Blueprint:
    graph = workload.graph
    if reason := why_untrainable(workload, in_own_loop=in_own_loop):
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
        attention=_attention_of(graph, workload.job),
        returns_tuple={kind.name: kind.tuple_length for kind in kinds if kind.tuple_length},
        has_dropout=any(op.fusion == "dropout" or (op.core and op.core.dropout) for op in ops),
        packing_refusal=_why_no_packing(graph),
        quantized={kind.name: quantized_names(kind) for kind in kinds if is_nf4},
        takes_token_ids=graph.takes_token_ids,
        sees_later_tokens=graph.sees_later_tokens,
        stops_after=graph.stops_after,
        carried=graph.carried,
        carried_tokens=graph.carried_tokens,
        position_reads={
            name: kind.position_reads
            for name, kind in {"": graph.embedding, **{kind.name: kind for kind in kinds}}.items()
            if kind.position_reads
        },
    )


def _attention_of(graph: ModelGraph, job: Job) -> str:
    """autopar's attention reads no padding mask, which only a causal model can do without."""
    needs_mask = graph.sees_later_tokens and graph.attention not in ("sdpa", "eager")
    return job.model.attn_implementation if needs_mask else graph.attention


def with_job_options(blueprint: Blueprint, job: Job) -> Blueprint:
    """Completes a modeling file's blueprint with the options that such files leave to the job.

    A file states only the essential options. With this, the runtime can read every option from the plan.
    """
    stated = {name: listed[0] for name, listed in choices_of(job).items()}
    return replace(blueprint, plan=blueprint.plan.changed(**stated | blueprint.plan.stated()))


def why_untrainable(workload: Workload, *, in_own_loop: bool = False) -> str | None:
    """Returns the reason why autopar's runtime cannot train the workload, or None if it can.

    autopar's own batches serve only a model that predicts the next token. Others need the user's own loop.
    """
    graph = workload.graph
    if workload.engine.name != "torch":
        return (
            f"engine is {workload.engine.name}, which autopar prices but does not run; "
            "run the plan in that trainer, or search again with engine: torch"
        )
    refusal, reason = f"{graph.architecture} can be planned but not trained", graph.unsupported.get("train")
    if workload.topology.layers_share_weights:
        return f"{refusal}, because its layers share weights, which FSDP2 cannot gather layer by layer"
    if reason and workload.job.model.name:
        return f"{refusal}, because {reason}; give its ModelSpec an example_inputs_fn, and pass a loss_fn"
    if (graph.sees_later_tokens or not graph.takes_token_ids) and not in_own_loop:
        reason = reason or ("it is not causal" if graph.takes_token_ids else "it takes no token ids")
        return (
            f"{refusal} on autopar's batches, because {reason}; "
            "train it in a loop of your own, with autopar.parallelize"
        )
    return None


def _why_no_packing(graph: ModelGraph) -> str | None:
    """Returns why documents cannot be packed, or None.

    Packing, like cp, must control every op that mixes tokens, so whatever rules out cp rules it out too.
    """
    if any(
        block.kind == "mixer" and block.splits and not is_built_in(block.handler) for block in graph.blocks
    ):
        return "a registered handler shards one of its mixers"
    if any(kind.position_reads for kind in (graph.embedding, *graph.layer_types)):
        return "it counts the positions from the start of the row; let its forward take position_ids"
    return graph.unsupported.get("cp")
