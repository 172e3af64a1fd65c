import json

import pytest

import autopar
from tests.helpers import job, tiny

WIDE = tiny("llama", hidden_size=4096, intermediate_size=14336, head_dim=128)
WIDE |= {"num_attention_heads": 32, "num_key_value_heads": 8}
LONG = {"seq_len": 8192}


def priced(source=WIDE, **sections):
    return autopar.estimate(job(source, **{"training": LONG} | sections))


@pytest.mark.parametrize("engine", ["torch", "torchtitan", "megatron"])
@pytest.mark.parametrize(
    "plan",
    [
        {},
        {"tp_size": 2, "cp_size": 2, "recompute": "selective"},
        {"ep_size": 4, "zero_stage": 0, "recompute": "full"},
        {"pp_size": 2, "pp_split": {"layers": [3, 1]}, "recompute": {"0": "full"}},
        {"pp_size": 2, "pp_virtual_stages": 2, "ep_size": 2},
    ],
)
def test_breakdowns_add_up(engine, plan):
    found = priced(tiny("deepseek_v3"), accelerator=plan, engine=engine)
    assert sum(found.time_breakdown_s.values()) == pytest.approx(found.step_time_s)
    assert min(found.time_breakdown_s.values()) >= 0
    assert found.tokens_per_s == pytest.approx(16 * 8192 / found.step_time_s)
    for rank in (found, *found.stages):
        assert sum(rank.memory_breakdown_gib.values()) == pytest.approx(rank.peak_memory_gib)
        assert min(rank.memory_breakdown_gib.values()) >= 0
    assert json.loads(json.dumps(found.to_dict())) == found.to_dict()


def test_mfu_counts_six_flops_a_weight_and_causal_attention():
    weights = 4 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336) + 4096 * 256
    per_token = 6 * weights + 4 * 6 * 8192 * 4096
    found = priced(cluster={"tflops": 1000}, accelerator={"recompute": "full"})
    assert found.mfu == pytest.approx(per_token * found.tokens_per_s / 8e15, rel=1e-3)


@pytest.mark.parametrize(
    ("plan", "local", "remote"),
    [({"tp_size": 8}, "tp", "dp"), ({"tp_size": 8, "cp_size": 2}, "tp", "cp"), ({"pp_size": 2}, "dp", "pp")],
)
def test_each_group_pays_for_the_links_that_it_crosses(plan, local, remote):
    fast, slow = (
        priced(cluster={"nodes": 2, "inter_node_gb_per_s": rate}, accelerator=plan).time_breakdown_s
        for rate in (50, 5)
    )
    assert slow[local] == fast[local] > 0
    assert slow[remote] > 4 * fast[remote] > 0


def test_recomputation_trades_time_for_memory():
    none, selective, full = (priced(accelerator={"recompute": m}) for m in ("none", "selective", "full"))
    assert none.step_time_s < selective.step_time_s < full.step_time_s < 4 / 3 * none.step_time_s
    kept = [found.memory_breakdown_gib["activations"] for found in (none, selective, full)]
    assert kept[0] > kept[1] > kept[2]


def test_the_bubble_is_the_textbook_share_and_better_schedules_shrink_it():
    def bubble(schedule):
        found = priced(accelerator={"pp_size": 2, "pp_schedule": schedule})
        return found.time_breakdown_s["bubble"] / found.stages[0].micro_batch_s

    assert bubble("1f1b") == pytest.approx(1, rel=0.03)
    assert bubble("interleaved_1f1b") == pytest.approx(1 / 2, rel=0.05)
    assert 0 < bubble("zbv") < 1 / 3


def test_a_window_makes_attention_cheaper():
    whole, windowed = (
        priced(WIDE | {"model_type": "mistral", "sliding_window": window}, engine="megatron")
        for window in (None, 512)
    )
    assert windowed.time_breakdown_s["attention"] < whole.time_breakdown_s["attention"] / 4


def test_multi_token_prediction_is_priced_only_where_it_is_built():
    def extra_s(engine):
        without, with_one = (
            priced(tiny("deepseek_v3", num_nextn_predict_layers=count), engine=engine) for count in (0, 1)
        )
        return with_one.step_time_s - without.step_time_s

    assert extra_s("torch") == 0 < extra_s("megatron")


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"cluster": {"device": "a100-sxm-80gb"}, "training": {"precision": "fp8"}}, "no float8 units"),
        ({"accelerator": {"cuda_graphs": True}}, "cuda_graphs is true, but engine torch does not run that"),
        ({"source": tiny("gpt2")}, "learns only 512 positions"),
    ],
)
def test_what_cannot_run_is_refused(sections, message):
    with pytest.raises(autopar.InputError, match=message):
        priced(**sections)


def test_packed_documents_cost_more_only_where_they_take_a_slower_kernel():
    def attention_s(engine, packing):
        return priced(engine=engine, data={"packing": packing}).time_breakdown_s["attention"]

    assert attention_s("torch", True) > 1.2 * attention_s("torch", False)
    assert attention_s("megatron", True) == attention_s("megatron", False)


def test_ranks_that_shard_the_states_share_muons_work():
    def extra_s(zero_stage):
        muon, sgd = (
            priced(optimizer={"name": name, "momentum": 0.9}, accelerator={"zero_stage": zero_stage})
            for name in ("muon", "sgd")
        )
        return muon.time_breakdown_s["optimizer"] - sgd.time_breakdown_s["optimizer"]

    assert extra_s(0) / 8 < extra_s(3) < extra_s(0) / 3


def test_an_expert_parallel_plan_stops_fitting_at_the_imbalance_that_it_states():
    def at(imbalance, memory_gib=80.0):
        return priced(
            tiny("qwen3_moe", hidden_size=1024, moe_intermediate_size=2048),
            accelerator={"ep_size": 4},
            training=LONG | {"expert_imbalance": imbalance},
            cluster={"memory_gib": memory_gib, "memory_margin": 0},
        )

    roomy = at(2.0)
    assert (roomy.expert_imbalance, roomy.max_expert_imbalance) == (2, 4)
    exact_gib = 80 - roomy.usable_memory_gib + roomy.peak_memory_gib
    most = at(1.1, exact_gib).max_expert_imbalance
    assert most == pytest.approx(2, rel=0.02)
    assert at(0.99 * most, exact_gib).fits and not at(1.03 * most, exact_gib).fits
    assert at(1.1, 2.0).max_expert_imbalance is None
    assert priced().expert_imbalance is None
