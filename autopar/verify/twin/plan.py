"""Finding the smallest plan that runs the same code paths as a large one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from autopar.graph.records import ModelGraph
from autopar.options.parallelism import divisors
from autopar.plan.plan import Plan
from autopar.plan.schedules import even_split
from autopar.plan.sharding import state_groups

MOST_RANKS, PREFERRED_RANKS = 32, 16
# Traits that are worth keeping only within the preferred number of ranks.
_MINOR = ("kv_groups", "ep_within_tp", "expert_copies")


@dataclass(frozen=True)
class Counts:
    """The counts of a model that decide how a degree shards it. Each is 0 where it has no such block."""

    kv_heads: int
    splits_attention: bool
    mixer_groups: int


def counts_of(graph: ModelGraph) -> Counts:
    attentions = [block for block in graph.blocks if block.heads]
    return Counts(
        min((block.kv_heads or block.heads for block in attentions), default=0),
        any(block.splits for block in attentions),
        min((block.units for block in graph.blocks if block.kind == "mixer" and block.splits), default=0),
    )


def traits_of(plan: Plan, counts: Counts) -> dict[str, str]:
    """Describes, by topic, the code paths that a plan takes and that its degrees alone do not show."""
    dp, shard, tp, cp, ep = plan.dp_size, plan.dp_shard_size, plan.tp_size, plan.cp_size, plan.ep_size
    traits = {}
    if dp > 1:
        traits["dp"] = "replicated dp" if shard == 1 else "sharded dp" if shard == dp else "hybrid sharding"
    kv_heads, head_ways = counts.kv_heads, tp if counts.splits_attention else 1
    if kv_heads and head_ways > 1:
        traits["kv"] = "KV heads fewer than tp" if tp > kv_heads else "KV heads split by tp"
        if tp > kv_heads > 1:
            traits["kv_groups"] = "several groups of tp ranks that each share a KV head"
    if kv_heads and cp > 1 and plan.cp_method == "ulysses":
        traits["cp_kv"] = f"KV heads {'shared' if kv_heads % (head_ways * cp) else 'split'} by cp ranks"
    if counts.mixer_groups and cp > 1:
        is_whole = counts.mixer_groups % (tp * cp)
        traits["mixer"] = "mixers whole on each cp rank" if is_whole else "mixer heads split by cp"
    if ep > 1:
        spanned = {"tp": tp > 1, "cp": cp > 1 and ep > tp, "dp": ep > tp * cp}
        traits["ep"] = f"ep across {' and '.join(axis for axis in spanned if spanned[axis])} ranks"
        if ep < tp:
            traits["ep_within_tp"] = "ep over a part of the tp ranks"
        shards, copies, _ = state_groups(plan, True)
        if shards > 1:
            traits["expert_shards"] = "experts sharded beyond ep"
        if copies > 1:
            traits["expert_copies"] = "replicated experts"
    if plan.pp_size > 1:
        ends = {"first_stage": plan.pp_split[0], "last_stage": plan.pp_split[-1]}
        traits |= {end: f"an empty {end.replace('_', ' ')}" for end, layers in ends.items() if not layers}
    return traits


def least_degrees(
    real: Plan, graph: ModelGraph, *, can_shrink: bool, available: int = MOST_RANKS
) -> tuple[Plan, Counts] | None:
    """Finds the smallest degrees that keep the real plan's traits, and the counts that they need.

    The plan's `pp_split` only marks which stages are empty; `with_layers` fills it in. It has more than the
    `available` ranks only if a major trait needs them.
    """
    real_counts = counts_of(graph)
    wanted = traits_of(real, real_counts)
    models = list(_smaller_counts(real_counts, graph)) if can_shrink else [real_counts]

    def shortfall(option: tuple[Plan, Counts]) -> tuple[int, ...]:
        plan, counts = option
        traits = traits_of(plan, counts)
        lost = [topic for topic in wanted if traits.get(topic) != wanted[topic]]
        major = sum(topic not in _MINOR for topic in lost)
        added = len(traits.keys() - wanted.keys())
        return major, plan.devices > available, plan.devices > PREFERRED_RANKS, len(lost), plan.devices, added

    options = [
        (plan, counts)
        for plan, counts in product(_smaller_plans(real, graph, can_shrink), models)
        if counts.mixer_groups % plan.tp_size == 0
    ]
    return min(options, key=shortfall, default=None)


def _smaller_counts(real: Counts, graph: ModelGraph) -> Iterator[Counts]:
    """Yields the counts to try, best first. Without grouped queries, each degree divides the KV heads."""
    is_grouped = any(0 < block.kv_heads < block.heads for block in graph.blocks)
    kv_heads = [real.kv_heads] if real.kv_heads < 2 else [4, 2, 8, 1] if is_grouped else [16]
    mixer_groups = [real.mixer_groups] if real.mixer_groups < 2 else [4, 2, 8]
    for kv, groups in product(kv_heads, mixer_groups):
        yield replace(real, kv_heads=kv, mixer_groups=groups)


def _smaller_plans(real: Plan, graph: ModelGraph, can_shrink: bool) -> Iterator[Plan]:
    def degrees(size: int, powers: tuple[int, ...]) -> list[int]:
        return [1] if size == 1 else [n for n in (powers if can_shrink else divisors(size)[1:]) if n <= size]

    tps = [
        tp for tp in degrees(real.tp_size, (2, 4)) if can_shrink or all(b.allows(tp) for b in graph.blocks)
    ]
    dps = range(min(real.dp_size, 2), min(real.dp_size, 8) + 1)
    pps = range(min(real.pp_size, 2), min(real.pp_size, 3) + 1)
    virtual_stages = min(real.pp_virtual_stages, 2)
    for dp, tp, cp, pp in product(dps, tps, degrees(real.cp_size, (2,)), pps):
        if dp * tp * cp * pp > MOST_RANKS:
            continue
        split = [min(real.pp_split[0], 1), *[1] * (pp * virtual_stages - 2), min(real.pp_split[-1], 1)]
        split[-1] = split[-1] if any(split) else 1
        shards = [shard for shard in divisors(dp) if (shard > 1) == (real.dp_shard_size > 1)]
        for shard, ep in product(shards, degrees(real.ep_size, (2, 4, 8, 16))):
            if (shard if real.zero_stage else dp) * cp * tp % ep == 0:
                sizes = {"dp_size": dp, "dp_shard_size": shard, "tp_size": tp, "cp_size": cp, "ep_size": ep}
                yield real.changed(
                    **sizes,
                    pp_size=pp,
                    pp_virtual_stages=virtual_stages,
                    pp_split=tuple(split) if pp > 1 else (1,),
                    # Engine torch shards the gradients wherever it shards the optimizer's states.
                    zero_stage=2 if real.zero_stage == 1 else real.zero_stage,
                    micro_batch_size=min(real.micro_batch_size, 2),
                )


def _is_uneven(plan: Plan) -> bool:
    """Whether the stages that hold layers hold different numbers of them."""
    return len(set(plan.pp_split) - {0}) > 1


def layer_choices(
    real: Plan, outline: Plan, graph: ModelGraph, overrides: list[str]
) -> list[tuple[int, ...]]:
    """Lists the sets of real layers that the twin might keep, the smallest first.

    Each set has every combination of layer type, recompute policy and `overrides`. Where a layer's type
    follows from its number, only an unbroken run from the first layer will do.
    """
    total = len(graph.layers)
    uses = list(zip((layer.kind for layer in graph.layers), real.recompute, overrides, strict=True))
    needed = {uses.index(use) for use in uses}
    filled = sum(outline.pp_split)
    count = min(max(len(needed), filled + _is_uneven(real), 2), total)
    spare = [layer for layer in range(total) if layer not in needed]
    fewest = tuple(sorted([*needed, *spare[: count - len(needed)]]))
    return list(dict.fromkeys([fewest, tuple(range(fewest[-1] + 1)), tuple(range(total))]))


def with_layers(real: Plan, outline: Plan, kept: tuple[int, ...]) -> Plan:
    filled = sum(outline.pp_split)
    sizes = list(even_split(len(kept), filled))
    if _is_uneven(real) and filled > 1 and min(sizes) == max(sizes) > 1:
        sizes[0], sizes[-1] = sizes[0] + 1, sizes[-1] - 1
    split = tuple(sizes.pop(0) if is_filled else 0 for is_filled in outline.pp_split)
    return outline.changed(pp_split=split, recompute=tuple(real.recompute[layer] for layer in kept))
