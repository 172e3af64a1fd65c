"""The solver and its bounds against brute force, which knows only how to resolve and price a whole plan."""

from contextlib import suppress
from dataclasses import replace
from itertools import combinations, product

import numpy as np
import pytest

from autopar.config.choices import stated_choices
from autopar.cost.candidates import Candidates
from autopar.cost.estimate import price
from autopar.cost.memory.allocator import allocator_slack
from autopar.cost.model import costs_of
from autopar.cost.pipeline import Pipelines
from autopar.cost.placed import Placed
from autopar.cost.terms import Pricer
from autopar.errors import InputError
from autopar.hardware.figures import GIB
from autopar.options import recompute as policies
from autopar.plan.engines import ENGINES
from autopar.plan.resolving import broken_engine_rules, pattern_fault, resolve
from autopar.plan.rules import rules_of
from autopar.plan.workload import workload_of
from autopar.search.grid import LAYOUT_KEYS, Grid
from autopar.search.solver import knapsack, splits, stages
from autopar.search.solver.solver import Solver
from autopar.search.space.space import default_choices
from tests.helpers import job, tiny

WIDE = {"hidden_size": 2048, "intermediate_size": 8192, "head_dim": 128, "vocab_size": 32768}
DENSE = tiny("llama", **WIDE)
TWO_KINDS = tiny("qwen3_moe", **WIDE, moe_intermediate_size=1024, mlp_only_layers=[0, 2])
POLICIES = ("none", "selective", "full")
STACKS = list(product(POLICIES, repeat=4))


def workload_for(model, devices, batch, engine="torch", **plan):
    training = {"seq_len": 4096, "global_batch_size": batch}
    training["micro_batch_size"] = plan.pop("micro_batch_size", 1)
    cluster, plan = {"devices_per_node": devices}, {"offload": False} | plan
    return workload_of(job(model, cluster=cluster, training=training, accelerator=plan, engine=engine))


def all_splits(layers, count):
    cuts = combinations(range(layers + 1), count - 1)
    return [tuple(np.diff([0, *cut, layers]).tolist()) for cut in cuts]


def variants_of(workload, plans, stacks):
    """Every split, with those of the policies by layer that the engine runs."""
    return [
        plan.changed(pp_split=split, recompute=stack)
        for plan in plans
        for split in all_splits(len(plan.recompute), plan.schedule.stages)
        for stack in stacks
        if not pattern_fault(workload, stack, split)
        and not (workload.engine.name == "megatron" and plan.ep_overlap and "full" in stack)
    ]


def priced_variants(workload, plans, stacks):
    """[plan, (seconds, GiB)]"""
    variants = variants_of(workload, plans, stacks)
    pricer = Pricer(workload, {name for stack in stacks for name in stack})
    return np.array([(each.step_time_s, each.peak_memory_gib) for each in Placed.each_of(pricer, variants)])


def uniform_stacks(workload):
    """Each policy that a search tries, on all layers."""
    layers = len(workload.topology.layers)
    return {(name,) * layers for name in workload.engine.searched_policies(workload)}


def solver_for(workload):
    grid = Grid(workload, default_choices(workload.job))
    return Solver(grid, Pricer(workload, grid.by_layer.policies), 0.0)


def check_at_every_memory(workload, table, layout=0):
    """From too little for any plan, through each step of the trade-off, to enough for all.

    Returns the winners' policies by layer.
    """
    times_s, peaks_gib = table[np.lexsort(table.T)].T
    is_step = times_s < np.minimum.accumulate(np.append(np.inf, times_s[:-1]))
    roomy, used = solver_for(workload), set()
    for limit_gib in np.outer(peaks_gib[is_step], (1 - 1e-7, 1 + 1e-7)).ravel():
        hardware = replace(workload.hardware, memory_bytes=limit_gib * GIB, reserved_bytes=0, memory_margin=0)
        solver, best_s = (
            Solver(roomy.grid, roomy.pricer.on(hardware), 0.0),
            times_s[peaks_gib <= limit_gib].min(initial=np.inf),
        )
        solution, bounds = solver.solve(layout), solver.bounds.tight(np.array([layout]))
        assert solution.step_time_s == pytest.approx(best_s, rel=1e-8)
        assert max(bounds.time_s[0], solver.bounds.quick_s()[layout]) <= best_s
        assert bounds.tensor_bytes[0] * (1 + allocator_slack(roomy.pricer)) / GIB <= peaks_gib[0] + 1e-9
        if solution.plan:
            again = price(workload, solution.plan, hardware)
            assert again.fits and again.step_time_s == pytest.approx(solution.step_time_s, rel=1e-9)
            assert not again.broken_rules
            used.add(solution.plan.recompute)
    return used


def list_only_the_even_split(monkeypatch):
    monkeypatch.setattr(stages, "lists_every_split", lambda *_: False)
    monkeypatch.setattr(
        splits, "candidate_splits", lambda count, each: (splits.even_split(count, each.stages),)
    )
    monkeypatch.setattr(stages, "rank_rows", splits.rank_rows.__wrapped__)


def stated_plan(workload):
    return resolve(workload, {key: values[0] for key, values in stated_choices(workload.job).items()})


@pytest.mark.parametrize("model", [DENSE, TWO_KINDS], ids=["dense", "two kinds"])
@pytest.mark.parametrize(
    ("engine", "pp_size", "schedule"),
    [
        ("torch", 1, "1f1b"),
        ("torch", 3, "gpipe"),
        ("torch", 3, "1f1b"),
        ("torch", 2, "interleaved_1f1b"),
        ("torch", 2, "interleaved_zero_bubble"),
        ("torch", 2, "zbv"),
        ("torch", 2, "dualpipev"),
        ("torchtitan", 2, "zbv"),
        ("megatron", 1, "1f1b"),
        ("megatron", 2, "1f1b"),
        ("megatron", 2, "interleaved_1f1b"),
    ],
)
def test_split_and_recomputation_equal_brute_force(monkeypatch, model, engine, pp_size, schedule):
    plan = {"pp_size": pp_size, "dp_size": 1, "zero_stage": 0, "pp_schedule": schedule}
    plan["pp_virtual_stages"] = 1 if schedule in ("gpipe", "1f1b") else 2
    workload = workload_for(model, pp_size, 6, engine, **plan)
    table = priced_variants(workload, [stated_plan(workload)], sorted({*STACKS, *uniform_stacks(workload)}))
    check_at_every_memory(workload, table)
    monkeypatch.setattr(knapsack, "_PRUNE_ABOVE", 0)  # as in a large model
    check_at_every_memory(workload, table)


@pytest.mark.parametrize("model", [DENSE, TWO_KINDS], ids=["dense", "two kinds"])
@pytest.mark.parametrize(("layers", "recompute"), [(4, None), (11, "none"), (11, {"0-2": "full"})])
@pytest.mark.parametrize(("schedule", "batch"), [("1f1b", 4), ("1f1b", 32), ("gpipe", 1)])
def test_the_path_search_equals_brute_force(monkeypatch, model, layers, recompute, schedule, batch):
    """It takes over where there are too many splits to list."""
    list_only_the_even_split(monkeypatch)
    plan = {"pp_size": 4, "dp_size": 1, "zero_stage": 0, "pp_schedule": schedule, "recompute": recompute}
    workload = workload_for(model | {"num_hidden_layers": layers}, 4, batch, **plan)
    even = stated_plan(workload)
    check_at_every_memory(
        workload, priced_variants(workload, [even], [even.recompute] if recompute else STACKS)
    )


@pytest.mark.parametrize("model", [DENSE, TWO_KINDS], ids=["dense", "two kinds"])
@pytest.mark.parametrize("batch", [3, 24])
@pytest.mark.parametrize("search", ["listed", "paths"])
def test_megatron_s_first_layers_of_each_stage_equal_brute_force(monkeypatch, model, batch, search):
    if search == "paths":
        list_only_the_even_split(monkeypatch)
    plan = {"pp_size": 3, "dp_size": 1, "zero_stage": 0, "pp_schedule": "1f1b"}
    workload = workload_for(model | {"num_hidden_layers": 11}, 3, batch, "megatron", **plan)
    stacks = {
        tuple("full" if place < depth else "none" for size in split for place in range(size))
        for split, depth in product(all_splits(11, 3), range(12))
    }
    table = priced_variants(workload, [stated_plan(workload)], sorted(stacks | uniform_stacks(workload)))
    assert any(len(set(winner)) == 2 for winner in check_at_every_memory(workload, table))


@pytest.fixture
def five_policies(monkeypatch):
    planted = (
        policies.Policy(name="norms", recomputes=lambda site: site.fusion == "norm"),
        policies.Policy(name="feed_forward", recomputes=lambda site: site.block in ("mlp", "moe")),
    )
    monkeypatch.setattr(policies, "_policies", dict(policies._policies))
    for policy in planted:
        policies.register_policy(policy)
    monkeypatch.setattr(type(ENGINES["torch"]), "policies", (*ENGINES["torch"].policies, *planted))
    rules_of.cache_clear()
    yield ["none", "selective", "full", *(policy.name for policy in planted)]
    rules_of.cache_clear()


@pytest.mark.parametrize("model", [DENSE, TWO_KINDS], ids=["dense", "two kinds"])
@pytest.mark.parametrize("pp_size", [1, 2])
def test_a_fourth_and_a_fifth_policy_are_solved_by_layer(monkeypatch, five_policies, model, pp_size):
    plan = {"pp_size": pp_size, "dp_size": 1, "zero_stage": 0, "pp_schedule": "1f1b"}
    workload = workload_for(model, pp_size, 6, **plan)
    table = priced_variants(workload, [stated_plan(workload)], list(product(five_policies, repeat=4)))
    winners = check_at_every_memory(workload, table)
    assert {"norms", "feed_forward"} <= {
        name for winner in winners if len(set(winner)) > 1 for name in winner
    }
    monkeypatch.setattr(knapsack, "_PRUNE_ABOVE", 0)
    check_at_every_memory(workload, table)


@pytest.mark.parametrize("engine", ["torch", "megatron"])
def test_every_layout_s_inner_choices_equal_brute_force(engine):
    choices = {"micro_batch_size": [1, 2], "pp_virtual_stages": [1, 2], "recompute": ["none", "full"]}
    workload = workload_for(TWO_KINDS | {"num_hidden_layers": 3}, 4, 4, engine, **choices)
    layouts = solver_for(workload).grid.layouts
    inner = {key: choices[key] for key in ("micro_batch_size", "pp_virtual_stages")}
    inner |= {key: workload.engine.supports[key] for key in ("pp_schedule", "cp_method")}
    inner |= dict.fromkeys(("sequence_parallel", "loss_parallel"), (True, False))
    inner["ep_overlap"] = workload.engine.supports.get("ep_overlap", (False,))
    for layout in range(0, len(layouts["tp_size"]), 5):
        outer, plans = {key: layouts[key][layout].item() for key in LAYOUT_KEYS}, set()
        for values in product(*inner.values()):
            with suppress(InputError):
                plans.add(resolve(workload, outer | dict(zip(inner, values, strict=True))))
        plans = [plan for plan in plans if not broken_engine_rules(workload, plan)]
        table = priced_variants(workload, plans, [("none",) * 3, ("full",) * 3])
        check_at_every_memory(workload, table, layout)


@pytest.mark.parametrize("model", [DENSE, TWO_KINDS])
def test_the_enumeration_counts_distinct_plans_and_prices_them_as_estimate_does(model):
    workload = workload_for(model, 2, 4, pp_size=2, pp_schedule="1f1b", zero_stage=0, ep_size=1)
    plan, solver = stated_plan(workload), solver_for(workload)
    pricer, kinds = solver.pricer, solver.pricer.parts.of_layer.tolist()

    def stack(split, depth, mode):
        starts = np.repeat([0, split[0]], split)
        places = (kinds[start:layer].count(kinds[layer]) for layer, start in enumerate(starts))
        return tuple(mode if place < depth else "none" for place in places)

    plans = {
        replace(plan, pp_split=split, recompute=stack(split, depth, mode))
        for split, depth, mode in product(all_splits(4, 2), range(5), POLICIES)
    }
    prices = {each: price(workload, each) for each in plans}
    costs = costs_of(pricer, Candidates.of(vars(plan)))
    pipelines = Pipelines(costs, np.arange(1), plan.schedule, pricer.parts, pricer.profile)
    for limit_gib in {found.peak_memory_gib * (1 + 1e-7) for found in prices.values()}:
        solver.limit_bytes = limit_gib * GIB / (1 + allocator_slack(pricer))
        found = [each for _, each in solver.enumerated(pipelines)]
        best = min((each.staging for each in found), key=lambda staging: staging.step_time_s)
        assert sum(each.count for each in found) == len(plans)
        fastest_s = min(each.step_time_s for each in prices.values() if each.peak_memory_gib <= limit_gib)
        names = tuple(pricer.policies[index].name for index in best.policies)
        chosen = prices[replace(plan, pp_split=best.split, recompute=names)]
        assert [best.step_time_s, chosen.step_time_s] == pytest.approx([fastest_s] * 2, rel=1e-9)
