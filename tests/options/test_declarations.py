"""What is declared holds: a rule over any options, the options that a term reads, and an option's ranking."""

from contextlib import suppress
from itertools import combinations, pairwise, product

import pytest

import autopar
from autopar.cost.candidates import UndeclaredOptionError
from autopar.cost.model import COST_TERMS
from autopar.cost.part_costs import Costs
from autopar.cost.placed import Placed
from autopar.cost.terms import Pricer, term
from autopar.interop.exporting import export_job
from autopar.models.source import presets
from autopar.options import registered_options
from autopar.options.rule import rule_over
from autopar.plan.engines import ENGINES
from autopar.plan.resolving import resolve
from autopar.plan.rules import BY_LAYER, RULE_SOURCES, rules_of
from autopar.plan.workload import workload_of
from autopar.search.frontier import Frontier
from autopar.search.grid import NoLegalPlanError
from autopar.search.space.space import space_of
from tests.helpers import job, tiny
from tests.search.test_solver import DENSE, TWO_KINDS


@pytest.fixture
def planted():
    rules = []
    RULE_SOURCES.append(source := lambda workload: iter(rules))
    yield rules
    RULE_SOURCES.remove(source)
    rules_of.cache_clear()


def offered(stated, top):
    rules_of.cache_clear()
    with suppress(NoLegalPlanError):
        return [found.plan for found in Frontier(stated, space_of(stated), top).settle()]
    return []


def values_in(plan, key):
    return getattr(plan, key) if key in BY_LAYER else (getattr(plan, key),)


def test_a_rule_over_any_pair_of_options_is_broken_by_no_offered_plan(planted):
    """Each rule forbids just what the winner has, so a rule that is skipped leaves that plan on offer."""
    stated = job(
        TWO_KINDS,
        cluster={"devices_per_node": 4, "memory_gib": 9},
        training={"seq_len": 4096, "global_batch_size": 4, "compile": "auto"},
        accelerator={"pp_size": [1, 2], "pp_virtual_stages": [1, 2]},
    )
    (winner,), replaced = offered(stated, 1), 0
    free = [each.name for each in registered_options() if each.is_essential] + ["offload", "compile"]
    for keys in combinations(free, 2):
        first, second = banned = tuple(values_in(winner, key)[0] for key in keys)
        planted[:] = [rule_over(keys, "it is planted", lambda a, b, x=first, y=second: (a != x) | (b != y))]
        plans = offered(stated, 2)
        replaced += bool(plans)
        for plan in plans:
            assert banned not in product(*(values_in(plan, key) for key in keys)), (keys, plan)
    assert replaced >= len(free) * (len(free) - 1) // 2 - 1


@pytest.mark.parametrize("engine", [name for name in ENGINES if "pp_schedule" in ENGINES[name].supports])
@pytest.mark.parametrize(
    ("keys", "test"),
    [
        (("recompute", "pp_size"), lambda recompute, pp_size: (recompute != "none") | (pp_size == 1)),
        (("pp_split", "micro_batch_size"), lambda layers, size: (layers != 2) | (size > 1)),
        (("recompute", "pp_split"), lambda recompute, layers: (recompute != "none") | (layers != 2)),
    ],
)
def test_rules_by_layer_hold_in_an_exhaustive_search_and_for_stated_plans(planted, engine, keys, test):
    stated = job(
        DENSE,
        engine=engine,
        cluster={"devices_per_node": 2},
        training={"seq_len": 4096, "global_batch_size": 4},
        accelerator={"pp_size": 2},
    )
    planted.append(rule_over(keys, "it is planted", test))
    rules_of.cache_clear()
    found = autopar.search(stated, storage="memory", exhaustive=True).plans
    assert found and all(autopar.estimate(plan.job) == plan.estimate for plan in found)
    with pytest.raises(autopar.InputError, match="it is planted"):
        resolve(workload_of(stated), {"pp_size": 2})


@pytest.mark.parametrize(
    ("read", "error"),
    [
        (lambda pricer, plans: plans.cp_size, UndeclaredOptionError),
        (lambda pricer, plans: pricer.workload.job.accelerator.cp_size, AttributeError),
        (lambda pricer, plans: pricer.workload.job.training.compile, AttributeError),
    ],
)
@pytest.mark.parametrize("command", [autopar.estimate, lambda each: autopar.search(each, storage="memory")])
def test_a_cost_term_that_reads_an_undeclared_option_raises(read, error, command):
    COST_TERMS.append(term("tp_size")(lambda pricer, plans: Costs(fixed_s=1.0 * read(pricer, plans))))
    try:
        with pytest.raises(error, match=r"cp_size|compile"):
            command(job(accelerator={"cp_size": 2}))
    finally:
        COST_TERMS.pop()


def test_a_cost_term_whose_result_cannot_be_split_by_candidate_raises():
    pair = term("tp_size", is_kept=True)(lambda pricer, plans: (plans.tp_size, plans.tp_size))
    COST_TERMS.append(term(needs=(pair,))(lambda pricer, plans, given: Costs(fixed_s=1.0 * given[0])))
    try:
        with pytest.raises(TypeError, match="holds a tuple"):
            autopar.search(job(), storage="memory")
    finally:
        COST_TERMS.pop()


@pytest.mark.parametrize("preset", presets())
def test_a_plan_has_the_same_price_among_others_as_alone(preset):
    config = presets()[preset]
    model_type = config["model_type"]
    # With long rows, a layer's scratch space outweighs its gradients.
    training = {"seq_len": config.get("n_positions", 32768), "global_batch_size": 64}
    for engine in (each for each in ENGINES.values() if model_type in (each.model_types or [model_type])):
        workload = workload_of(job(preset, engine=engine.name, training=training))
        plans = [
            resolve(workload, {"micro_batch_size": size, "zero_stage": stage})
            for size, stage in product((8, 1), (0, 3))
        ]
        pricer = Pricer(workload, plans[0].recompute)
        # The pricer keeps the first plan's results, and must add the others' to them.
        for together in (*Placed.each_of(pricer, plans[:1]), *Placed.each_of(pricer, plans)):
            alone = Placed.of(Pricer(workload, together.plan.recompute), together.plan)
            assert together.step_time_s == pytest.approx(alone.step_time_s, rel=1e-9)
            assert together.costs.backward_bytes[together.candidate] == pytest.approx(
                alone.costs.backward_bytes[0], rel=1e-9
            )
            assert together.peak_memory_gib == pytest.approx(alone.peak_memory_gib, rel=1e-9)


@pytest.mark.parametrize(("model", "precision"), [(DENSE, "fp8"), (TWO_KINDS, "bf16"), (TWO_KINDS, "fp8")])
def test_a_better_ranked_value_never_costs_time_or_memory(model, precision):
    others = {"tp_size": (2, 8), "pp_size": (1, 2), "cp_size": (1, 2), "zero_stage": (0, 3)}
    others |= {"sequence_parallel": (False, True), "recompute": ("none", "selective", "full")}
    others |= {"ep_size": (1, 2) if model is TWO_KINDS else (1,)}
    data_parallel_only = {"zero_stage": (0, 2, 3), "offload": (False, True), "recompute": ("none", "full")}
    compared = set()
    for engine, seq_len in product(ENGINES.values(), (64, 8192)):
        training = {"seq_len": seq_len, "precision": precision}
        wide = model | {"num_attention_heads": 16, "num_key_value_heads": 8}
        cluster = {"nodes": 4 if "pp_schedule" in engine.supports else 2}
        workload = workload_of(job(wide, engine=engine.name, cluster=cluster, training=training))
        own = others if "pp_schedule" in engine.supports else data_parallel_only
        every = list(product(*own.values()))
        bases = [resolve(workload, dict(zip(own, each, strict=True))) for each in every[::5]]
        pricer = Pricer(workload, own["recompute"])
        for option in registered_options():
            ranking = [value for value in option.ranking if value in engine.values_of(option)]
            # `chunked` is legal only in a workload whose loss is in chunks, where no value changes the price.
            ranking = [value for value in ranking if value != "chunked"]
            if len(ranking) < 2:
                continue
            plans = [plan.changed(**{option.name: value}) for plan in bases for value in ranking]
            priced = list(Placed.each_of(pricer, plans))
            for start in range(0, len(priced), len(ranking)):
                for better, worse in pairwise(priced[start : start + len(ranking)]):
                    case = option.name, engine.name, better.plan
                    assert better.step_time_s <= worse.step_time_s * (1 + 1e-9), case
                    assert better.peak_memory_gib <= worse.peak_memory_gib * (1 + 1e-9), case
            compared.add(option)
    assert compared == {option for option in registered_options() if option.ranking}


@pytest.mark.parametrize(
    ("engine", "model", "sections", "words"),
    [
        ("megatron", tiny("mixtral"), {"tp_size": 2, "sequence_parallel": False}, "sequence parallelism"),
        ("megatron", tiny("llama"), {"pp_size": 2, "zero_stage": 3}, "without a pipeline"),
        ("megatron", tiny("llama"), {"cp_size": 4, "cp_method": "ulysses"}, "2 KV heads"),
        ("megatron", tiny("llama"), {"recompute": {"1": "selective"}}, "differs by layer"),
        ("torchtitan", tiny("llama"), {"tp_size": 2, "loss_parallel": False}, "splits the logits"),
        ("torchtitan", tiny("llama", tie_word_embeddings=True), {"pp_size": 2}, "tied embeddings"),
        ("torchtitan", tiny("llama"), {"recompute": {"0": "full"}}, "differs by layer"),
    ],
)
def test_a_plan_that_breaks_only_the_engine_s_own_rule_is_priced_but_not_offered(
    engine, model, sections, words
):
    stated = job(model, engine=engine, accelerator=sections)
    with pytest.warns(autopar.AutoparWarning, match=words):
        found = autopar.estimate(stated)
    assert found.step_time_s > 0 and len(found.broken_rules) == 1 and words in found.broken_rules[0]
    with pytest.raises(autopar.InputError, match=words):
        autopar.search(stated, storage="memory")
    with pytest.raises(autopar.InputError, match=words):
        export_job(stated, engine)


@pytest.mark.parametrize(
    ("plan", "is_legal"),
    [
        ({"tp_size": 2}, True),
        ({"tp_size": 2, "cp_size": 2, "sequence_parallel": False}, True),
        ({"tp_size": 2, "cp_size": 2, "sequence_parallel": True}, False),
    ],
)
def test_torchtitan_divides_the_sequence_only_by_the_degrees_that_split_it(plan, is_legal):
    training = {"seq_len": 132 if "cp_size" in plan else 130}
    found = autopar.estimate(job(tiny("llama"), engine="torchtitan", training=training, accelerator=plan))
    assert (not found.broken_rules) == is_legal
