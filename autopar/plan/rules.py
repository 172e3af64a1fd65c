"""The legality rules of a workload. The same ones serve `estimate`, `search`, `export` and `train`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np

from autopar.config.overrides import TARGET_KEY
from autopar.hardware.collectives import Array
from autopar.options import Rule, option_named, registered_options
from autopar.options.parallelism import LOOPED, SINGLE_STAGE, V_SHAPED
from autopar.options.rule import column_of, is_among, rule_over
from autopar.plan.sharding import block_allows, ulysses_ranks
from autopar.plan.ways_out import with_ways_out
from autopar.plan.workload import Workload

_NOT_CHUNKED = "no ChunkedLoss override is in force"
DEGREES = ("dp_size", "tp_size", "cp_size", "pp_size")
BY_LAYER = frozenset(option.name for option in registered_options("layer"))


def job_key(name: str) -> str:
    return option_named(name).key


def domain(workload: Workload, name: str) -> list[Any]:
    """The values of an option that may be legal in some plan, and that a search tries."""
    option = option_named(name)
    if name == "recompute":
        return workload.engine.searched_policies(workload)
    supported = workload.engine.values_of(option)
    return list(supported or (option.domain(workload) if option.domain else option.values))


@lru_cache(maxsize=64)
def rules_of(workload: Workload) -> tuple[Rule, ...]:
    return tuple(rule for source in RULE_SOURCES for rule in source(workload))


def broken_by(rule: Rule, values: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Return the plan's values if they break the rule, and otherwise None.

    Of an option that has a value for each layer or stage, only the offending value is returned.
    """
    several = [name for name in rule.keys if name in BY_LAYER]
    for each in product(*(dict.fromkeys(values[name]) for name in several)):
        if not rule.holds(own := {**values, **dict(zip(several, each, strict=True))}):
            return own
    return None


def _declared(workload: Workload) -> Iterator[Rule]:
    for option in registered_options():
        if supported := workload.engine.values_of(option):
            yield rule_over(
                (option.name,),
                f"engine {workload.engine.name} does not run that",
                lambda value, supported=supported: is_among(value, supported),
            )
        yield from option.rules


def _of_engine(workload: Workload) -> Iterator[Rule]:
    engine = workload.engine
    for rule in (*engine.rules(workload), *_replacements(workload)):
        text = f"on engine {engine.name}, {rule.text}" if rule.keys else rule.text
        yield replace(rule, text=text, is_engines_own=engine.is_external)


def _replacements(workload: Workload) -> Iterator[Rule]:
    known = workload.engine.replacements
    for index, entry in enumerate(workload.job.plan_overrides if known is not None else ()):
        target = entry.replace_module or entry.local_compute_fn or entry.inner_wrapper
        name = target[TARGET_KEY] if target else "which states placements"
        if name not in (known or ()):
            yield Rule(
                f"it has nothing like plan_overrides.{index}, {name}; remove that entry", lambda: False
            )


def _unsupported(workload: Workload) -> Iterator[Rule]:
    unused: dict[str, Callable[..., Array]] = {
        "dp": lambda dp_size: dp_size == 1,
        "tp": lambda tp_size: tp_size == 1,
        "cp": lambda cp_size: cp_size == 1,
        "ep": lambda ep_size: ep_size == 1,
        "pp": lambda pp_size: pp_size == 1,
        "sequence_parallel": lambda sequence_parallel, tp_size: ~sequence_parallel | (tp_size == 1),
        "loss_parallel": lambda loss_parallel, tp_size: ~loss_parallel | (tp_size == 1),
    }
    reasons = with_ways_out(workload.job, workload.graph, workload.unsupported)
    for name, test in unused.items():
        if name in reasons:
            yield Rule(f"this model cannot use {name}, because {reasons[name]}", test)
    if workload.graph.sees_later_tokens and workload.engine.name == "torch":
        for name in ("tp", "cp", "ep", "pp"):
            yield Rule(
                "engine torch trains a bidirectional or encoder-decoder model under dp only", unused[name]
            )


def _overridden(workload: Workload) -> Iterator[Rule]:
    graph, holds = workload.graph, workload.conditions
    tests: dict[str, Callable[..., Array]] = {
        "cp": lambda cp_size: (cp_size > 1) == holds["cp"],
        "ep": lambda ep_size: (ep_size > 1) == holds["ep"],
        "sequence_parallel": lambda sequence_parallel, tp_size: (
            (sequence_parallel & (tp_size > 1)) == holds["sequence_parallel"]
        ),
    }
    for name, value in holds.items():
        yield Rule(f"the overrides with `when: {name}` are {'in' if value else 'out of'} force", tests[name])
    if reason := graph.needs_sequence_parallel:
        yield Rule(reason, lambda sequence_parallel, tp_size: sequence_parallel | (tp_size == 1))
    for layer_type in (graph.embedding, *graph.layer_types, graph.head):
        for parameter in (
            parameter for parameter in layer_type.parameters if parameter.stored_dim is not None
        ):
            size = parameter.shape[parameter.stored_dim or 0]
            yield Rule(f"an override shards {parameter.name}, so tp must divide its {size}", _divides(size))
        for op in layer_type.ops:
            if op.matmul and op.matmul.block_size and op.matmul.splits_inner:
                blocks, rest = divmod(op.matmul.inner, op.matmul.block_size)
                yield Rule(
                    f"tp must not cut a block of {op.name} that shares a scale",
                    _divides(1 if rest else blocks),
                )
    for block in (block for block in graph.blocks if block.on_dtensors and block.kv_heads):
        yield Rule(
            f"with region_dispatch, tp must divide the {block.kv_heads} KV heads", _divides(block.kv_heads)
        )


def _divides(size: int) -> Callable[..., Array]:
    return lambda tp_size: size % tp_size == 0


def _tensor(workload: Workload) -> Iterator[Rule]:
    seq_len, vocab_size = workload.seq_len, workload.graph.vocab_size
    for block in workload.graph.blocks:
        if block.heads:
            shared = block.kv_heads or block.heads
            counts = f"{block.heads} heads and divide, or be a multiple of, its {shared} KV heads"
        else:
            counts = f"{block.units} {'heads or groups' if block.kind == 'mixer' else 'columns'}"
        yield Rule(f"tp must divide {block.path}'s {counts}", _allowed_by(block))
    yield Rule(
        f"every tp rank needs a part of the vocabulary of {vocab_size}",
        lambda tp_size: (
            (-(-vocab_size // tp_size) * (tp_size - 1) < vocab_size) | (not workload.graph.takes_token_ids)
        ),
    )
    yield Rule(
        f"sequence parallelism needs tp x cp to divide training.seq_len {seq_len}",
        lambda sequence_parallel, tp_size, cp_size: ~sequence_parallel | (seq_len % (tp_size * cp_size) == 0),
    )


def _allowed_by(block: Any) -> Callable[..., Array]:
    return lambda tp_size: block_allows(block, tp_size)


def _context(workload: Workload) -> Iterator[Rule]:
    seq_len = workload.seq_len
    yield Rule(f"cp must divide training.seq_len {seq_len}", lambda cp_size: seq_len % cp_size == 0)
    yield Rule(
        f"this cp_method gives each rank two chunks, so 2 x cp must divide training.seq_len {seq_len}",
        lambda cp_size, cp_method: (cp_size == 1) | (cp_method == "ulysses") | (seq_len % (2 * cp_size) == 0),
    )
    node = workload.hardware.devices_per_node

    def has_two_levels(cp_method: Array, cp_size: Array, tp_size: Array) -> Array:
        inner = ulysses_ranks(cp_method, cp_size, tp_size, node)
        return (cp_method != "hierarchical") | (cp_size == 1) | ((inner > 1) & (inner < cp_size))

    yield Rule("hierarchical cp needs several nodes, and several cp ranks on each", has_two_levels)
    for heads, is_split in sorted({(b.heads, bool(b.splits)) for b in workload.graph.blocks if b.heads}):
        yield Rule(
            f"ulysses needs {'tp x cp' if is_split else 'cp'} to divide the {heads} attention heads",
            _heads_divide(heads, is_split),
        )


def _heads_divide(heads: int, is_split: bool) -> Callable[..., Array]:
    return lambda cp_size, cp_method, tp_size: (
        (cp_size == 1) | (cp_method != "ulysses") | (heads % (cp_size * tp_size**is_split) == 0)
    )


def _expert(workload: Workload) -> Iterator[Rule]:
    seq_len = workload.seq_len
    experts = int(np.gcd.reduce([0, *(block.experts for block in workload.graph.blocks)]))
    yield Rule(f"ep must divide the {experts} experts", lambda ep_size: experts % ep_size == 0)
    yield Rule(
        f"with ep, each tp rank routes its own tokens, so tp x cp must divide training.seq_len {seq_len}",
        lambda ep_size, tp_size, cp_size: (ep_size == 1) | (seq_len % (tp_size * cp_size) == 0),
    )
    yield Rule(
        "ep reuses ranks, so it must divide dp x cp x tp",
        lambda ep_size, dp_size, cp_size, tp_size: dp_size * cp_size * tp_size % ep_size == 0,
    )
    yield Rule(
        "etp x ep must divide dp x cp x tp",
        lambda etp_size, ep_size, dp_size, cp_size, tp_size: (
            dp_size * cp_size * tp_size % (ep_size * etp_size) == 0
        ),
    )
    yield Rule(
        "from zero_stage 1, ep x etp must divide dp_shard_size x cp x tp",
        lambda ep_size, etp_size, dp_shard_size, cp_size, tp_size, zero_stage: (
            (zero_stage == 0) | (dp_shard_size * cp_size * tp_size % (ep_size * etp_size) == 0)
        ),
    )
    if not workload.engine.splits_experts_under_ep:
        yield Rule(f"engine {workload.engine.name} keeps each expert whole", lambda etp_size: etp_size == 1)


def _number_formats(workload: Workload) -> Iterator[Rule]:
    precision = workload.job.training.precision
    if precision != "fp8":
        reason = f"that needs training.precision fp8, which is {precision}"
        yield Rule(reason, lambda fp8_weights: ~fp8_weights)
        yield Rule(reason, lambda fp8_recipe: fp8_recipe == "default")
    if precision not in ("bf16", "fp8"):
        reason = f"that needs training.precision bf16 or fp8, which is {precision}"
        yield Rule(reason, lambda master_weights: master_weights == "fp32")
        yield Rule(reason, lambda gradients: gradients == "fp32")
        yield Rule(reason, lambda optimizer_states: optimizer_states != "bf16")
    if workload.hardware.architecture != "blackwell":
        yield Rule("only Blackwell devices multiply in MXFP8", lambda fp8_recipe: fp8_recipe != "mxfp8")
    if not workload.graph.loss_chunks:
        # A job that states `chunked` alone always has the override. A search adds it where it may pay.
        yield Rule(_NOT_CHUNKED, lambda loss_kernel: loss_kernel != "chunked")


def _data(workload: Workload) -> Iterator[Rule]:
    batch = workload.global_batch_size
    yield Rule(f"dp must divide training.global_batch_size {batch}", lambda dp_size: batch % dp_size == 0)
    yield Rule(
        f"dp x micro_batch_size must divide training.global_batch_size {batch}",
        lambda micro_batch_size, dp_size: batch % (dp_size * micro_batch_size) == 0,
    )
    yield Rule("dp_shard_size must divide dp", lambda dp_shard_size, dp_size: dp_size % dp_shard_size == 0)
    yield Rule(
        "zero_stage 0 shards nothing, so its shard size is 1",
        lambda dp_shard_size, zero_stage: (zero_stage > 0) | (dp_shard_size == 1),
    )


def _pipeline(workload: Workload) -> Iterator[Rule]:
    layers = len(workload.topology.layers)
    too_many = f"only the first and last stage may be without one of the {layers} layers"
    yield Rule(too_many, lambda pp_size: pp_size <= layers + 2)
    batch = workload.global_batch_size
    if workload.engine.repeats_pipeline:
        yield Rule(
            f"dp x micro_batch_size x pp_micro_batches must divide training.global_batch_size {batch}",
            lambda pp_micro_batches, micro_batch_size, dp_size: (
                batch % (dp_size * micro_batch_size * np.maximum(pp_micro_batches, 1)) == 0
            ),
        )
    else:
        yield Rule(
            f"engine {workload.engine.name} runs its pipeline once a step",
            lambda pp_micro_batches: pp_micro_batches == 0,
        )

    def has_its_stages(pp_virtual_stages: Array, pp_schedule: Array, pp_size: Array) -> Array:
        wanted = np.where(np.isin(pp_schedule, SINGLE_STAGE), 1, 2)
        is_legal = (pp_virtual_stages == wanted) | (np.isin(pp_schedule, LOOPED) & (pp_virtual_stages > 2))
        return (pp_size == 1) | is_legal

    yield Rule(
        f"a rank has 1 stage under {' and '.join(SINGLE_STAGE)}, 2 under {' and '.join(V_SHAPED)}, "
        "and 2 or more under the interleaved schedules",
        has_its_stages,
    )
    yield Rule(
        too_many,
        lambda pp_virtual_stages, pp_size: (pp_size == 1) | (pp_size * pp_virtual_stages <= layers + 2),
    )


# Each gives the rules of one concern. A message names the first that a plan breaks.
RULE_SOURCES: list[Callable[[Workload], Iterator[Rule]]] = [
    _unsupported,
    _overridden,
    _tensor,
    _context,
    _expert,
    _declared,
    _number_formats,
    _data,
    _pipeline,
    _of_engine,
]


def explain(workload: Workload, rule: Rule, values: Mapping[str, Any], key: str | None = None) -> str:
    """Write a broken rule's message: the key, its value, the rule, and the values that would be legal."""
    if not rule.keys:
        return f"engine is {workload.engine.name}, but {rule.text}."
    key = key or rule.keys[0]
    options = column_of(domain(workload, key))
    is_legal = np.ones(len(options), bool)
    for other in rules_of(workload):
        # Stating `chunked` brings its override, so the lack of that override does not make it illegal.
        if key in other.keys and set(other.keys) <= set(rule.keys) and other.text != _NOT_CHUNKED:
            is_legal &= other.holds({**values, key: options})
    legal = [_show(value) for value in options[is_legal]]
    context = ", ".join(f"{name} {_show(values[name])}" for name in rule.keys if name != key)
    way_out = (
        f"Legal values: {', '.join(legal[:24])}{', ...' * (len(legal) > 24)}"
        if legal
        else "No value is legal"
    )
    way_out += f" (with {context})" * bool(context)
    return f"{job_key(key)} is {_show(values[key])}, but {rule.text}. {way_out}."


def _show(value: Any) -> str:
    return str(value).lower()
