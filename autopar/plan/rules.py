"""The legality rules. Each tests one plan or whole columns of them, by the job's own key names."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import isqrt
from typing import Any

import numpy as np

from autopar.hardware.collectives import Array
from autopar.plan.schedules import LOOPED, SINGLE_STAGE, V_SHAPED, micro_batches_per_round
from autopar.plan.sharding import block_allows
from autopar.plan.workload import Workload

DEGREES = ("dp_size", "tp_size", "cp_size", "pp_size")


@dataclass(frozen=True)
class Rule:
    text: str
    test: Callable[..., Array]  # its arguments name the keys that it reads, the one to blame first

    @cached_property
    def keys(self) -> tuple[str, ...]:
        return tuple(inspect.signature(self.test).parameters)

    def holds(self, values: Mapping[str, Any]) -> Array:
        return self.test(*(np.asarray(values[key]) for key in self.keys))


def job_key(key: str) -> str:
    return f"{'training' if key == 'micro_batch_size' else 'accelerator'}.{key}"


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def domain(workload: Workload, key: str) -> list[Any]:
    """The values of a key that may be legal in some plan."""
    layers, engine = len(workload.graph.layers), workload.engine
    if key in ("dp_size", "dp_shard_size", "micro_batch_size"):
        return divisors(workload.global_batch_size)
    if key == "cp_size":
        return divisors(workload.seq_len)
    if key in ("tp_size", "ep_size"):
        blocks = workload.graph.blocks
        counts = {block.units if key == "tp_size" else block.experts for block in blocks} - {0}
        return divisors(min(counts, default=workload.hardware.devices))
    if key in ("pp_size", "pp_virtual_stages"):
        return list(range(1, layers + 3))
    listed = {
        "zero_stage": engine.zero_stages,
        "cp_method": engine.cp_methods,
        "pp_schedule": engine.schedules,
    }
    return list(listed.get(key, (True, False)))


@lru_cache(maxsize=64)
def rules_of(workload: Workload) -> tuple[Rule, ...]:
    parts = (_refused, _overridden, _tensor, _context, _expert, _data, _pipeline)
    return tuple(rule for part in parts for rule in part(workload))


def _refused(workload: Workload) -> Iterator[Rule]:
    unused: dict[str, Callable[..., Array]] = {
        "dp": lambda dp_size: dp_size == 1,
        "tp": lambda tp_size: tp_size == 1,
        "cp": lambda cp_size: cp_size == 1,
        "ep": lambda ep_size: ep_size == 1,
        "pp": lambda pp_size: pp_size == 1,
        "sequence_parallel": lambda sequence_parallel, tp_size: ~sequence_parallel | (tp_size == 1),
        "loss_parallel": lambda loss_parallel, tp_size: ~loss_parallel | (tp_size == 1),
    }
    for name, test in unused.items():
        if name in workload.refusals:
            yield Rule(f"this model cannot use {name}, because {workload.refusals[name]}", test)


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
    for kind in (graph.embedding, *graph.kinds, graph.head):
        for parameter in (parameter for parameter in kind.parameters if parameter.stored_dim is not None):
            size = parameter.shape[parameter.stored_dim or 0]
            yield Rule(f"an override shards {parameter.name}, so tp must divide its {size}", _divides(size))
        for op in kind.ops:
            if op.product and op.product.block_size and op.product.splits_inner:
                blocks, rest = divmod(op.product.inner, op.product.block_size)
                yield Rule(
                    f"tp must not cut a block of {op.name} that shares a scale",
                    _divides(1 if rest else blocks),
                )
    for block in (block for block in graph.blocks if block.on_dtensors and block.kv_heads):
        yield Rule(
            f"with region_dispatch, tp must divide the {block.kv_heads} KV heads", _divides(block.kv_heads)
        )
    if workload.offloads:
        can = workload.engine.shards_master_weights
        yield Rule(
            "accelerator.offload needs an FSDP2 engine and no pipeline", lambda pp_size: can & (pp_size == 1)
        )


def _divides(size: int) -> Callable[..., Array]:
    return lambda tp_size: size % tp_size == 0


def _tensor(workload: Workload) -> Iterator[Rule]:
    engine, seq_len, vocab_size = workload.engine, workload.seq_len, workload.graph.vocab_size
    for block in workload.graph.blocks:
        if block.heads:
            shared = block.kv_heads or block.heads
            counts = f"{block.heads} heads and divide, or be a multiple of, its {shared} KV heads"
        else:
            counts = f"{block.units} {'heads or groups' if block.kind == 'mixer' else 'columns'}"
        yield Rule(f"tp must divide {block.path}'s {counts}", _allowed_by(block))
    kv_heads = min((block.kv_heads for block in workload.graph.blocks if block.kv_heads), default=0)
    if kv_heads and not engine.replicates_kv_heads:
        yield Rule(
            f"on engine {engine.name}, tp must divide the {kv_heads} KV heads",
            lambda tp_size: kv_heads % tp_size == 0,
        )
    yield Rule(
        f"every tp rank needs a part of the vocabulary of {vocab_size}",
        lambda tp_size: -(-vocab_size // tp_size) * (tp_size - 1) < vocab_size,
    )
    yield Rule(
        f"sequence parallelism needs tp x cp to divide training.seq_len {seq_len}",
        lambda sequence_parallel, tp_size, cp_size: ~sequence_parallel | (seq_len % (tp_size * cp_size) == 0),
    )


def _allowed_by(block: Any) -> Callable[..., Array]:
    return lambda tp_size: block_allows(block, tp_size)


def _context(workload: Workload) -> Iterator[Rule]:
    engine, seq_len = workload.engine, workload.seq_len
    yield Rule(f"cp must divide training.seq_len {seq_len}", lambda cp_size: seq_len % cp_size == 0)
    yield Rule(
        f"engine {engine.name} has no such cp method",
        lambda cp_method, cp_size: (cp_size == 1) | np.isin(cp_method, engine.cp_methods),
    )
    yield Rule(
        f"gather_kv gives each rank two chunks, so 2 x cp must divide training.seq_len {seq_len}",
        lambda cp_size, cp_method: (
            (cp_size == 1) | (cp_method != "gather_kv") | (seq_len % (2 * cp_size) == 0)
        ),
    )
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
        "from zero_stage 1, ep must divide dp_shard_size x cp x tp",
        lambda ep_size, dp_shard_size, cp_size, tp_size, zero_stage: (
            (zero_stage == 0) | (dp_shard_size * cp_size * tp_size % ep_size == 0)
        ),
    )


def _data(workload: Workload) -> Iterator[Rule]:
    engine, batch = workload.engine, workload.global_batch_size
    yield Rule(f"dp must divide training.global_batch_size {batch}", lambda dp_size: batch % dp_size == 0)
    yield Rule(
        f"dp x micro_batch_size must divide training.global_batch_size {batch}",
        lambda micro_batch_size, dp_size: batch % (dp_size * micro_batch_size) == 0,
    )
    yield Rule(
        f"engine {engine.name} does not run that stage",
        lambda zero_stage: np.isin(zero_stage, engine.zero_stages),
    )
    if not engine.shards_master_weights:
        yield Rule(
            f"engine {engine.name} shards gradients and parameters only without a pipeline",
            lambda zero_stage, pp_size: (zero_stage < 2) | (pp_size == 1),
        )
    yield Rule("dp_shard_size must divide dp", lambda dp_shard_size, dp_size: dp_size % dp_shard_size == 0)
    yield Rule(
        "zero_stage 0 shards nothing, so its shard size is 1",
        lambda dp_shard_size, zero_stage: (zero_stage > 0) | (dp_shard_size == 1),
    )


def _pipeline(workload: Workload) -> Iterator[Rule]:
    engine, batch, layers = workload.engine, workload.global_batch_size, len(workload.graph.layers)
    too_many = f"only the first and last stage may be without one of the {layers} layers"
    yield Rule(too_many, lambda pp_size: pp_size <= layers + 2)
    yield Rule(
        f"engine {engine.name} has no such schedule",
        lambda pp_schedule, pp_size: (pp_size == 1) | np.isin(pp_schedule, engine.schedules),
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

    def has_micro_batches(
        pp_schedule: Array, pp_size: Array, micro_batch_size: Array, dp_size: Array
    ) -> Array:
        m = np.maximum(batch // (dp_size * micro_batch_size), 1)
        is_looped = np.isin(pp_schedule, LOOPED)
        if engine.shards_master_weights:
            in_rounds = micro_batches_per_round(pp_size, m) * np.maximum(m // pp_size, 1) == m
            least = pp_size * ((pp_schedule == "1f1b") + 2 * (pp_schedule == "dualpipev"))
            return (pp_size == 1) | ((m >= least) & (~is_looped | in_rounds))
        return ~is_looped | (m % pp_size == 0)

    needs = (
        "1f1b needs m >= pp, dualpipev m >= 2 x pp, and the interleaved schedules m divisible by m // pp"
        if engine.shards_master_weights
        else "interleaved_1f1b needs m divisible by pp"
    )
    yield Rule(f"with m = {batch} / (dp x micro_batch_size) micro-batches, {needs}", has_micro_batches)


def explain(workload: Workload, rule: Rule, values: Mapping[str, Any], key: str | None = None) -> str:
    """Names the key, its value, the rule, and the values that would satisfy the rules like it."""
    key = key or rule.keys[0]
    options = np.array(domain(workload, key))
    is_legal = np.ones(len(options), bool)
    for other in rules_of(workload):
        if key in other.keys and set(other.keys) <= set(rule.keys):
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
