"""What the commands say of the options that tuned recipes use."""

import pytest

import autopar
from autopar.errors import InputError
from autopar.plan.workload import workload_of
from autopar.report.charts import stacked
from tests.helpers import job
from tests.helpers.commands import run_command

TRAINING = {"seq_len": 8192, "global_batch_size": 8}
MEGATRON = {"source": "llama-3.1-8b", "engine": "megatron", "training": TRAINING}
TORCHTITAN = MEGATRON | {"engine": "torchtitan"}


def test_offloaded_activations_are_an_overhead_that_the_winner_need_not_pay(command):
    plan = {"activation_offload": True, "zero_stage": 1}
    found = command("estimate", "--json", "--compare", **MEGATRON, accelerator=plan)
    assert found["bottleneck"]["part"] == "offload" and "from the host" in found["bottleneck"]["sentence"]
    assert found["comparison"]["time_breakdown_s"]["offload"]["winner"] == 0
    assert found["comparison"]["speedup"] > 1.5


def test_a_chart_shows_a_part_that_only_some_plans_have():
    rows = [{"matmul": 1.0}, {"matmul": 1.0, "offload": 2.0}]
    for order in (rows, rows[::-1]):
        bars = {bar["name"]: sorted(bar["x"]) for bar in stacked(order, ["a", "b"], "s")["data"]}
        assert bars == {"matmul": [1, 1], "offload": [0, 2]}


def test_the_shortlist_names_shared_options_once(command):
    printed = command("search", **MEGATRON | {"training": TRAINING | {"loss_kernel": "fused"}})
    shortlist = printed.partition("A riskier plan")[0]
    assert shortlist.count("loss_kernel") == 1 and "Every plan also has loss_kernel fused." in shortlist


def test_size_keeps_float8_options_to_the_float8_rows():
    float8 = {"precision": "fp8", "fp8_recipe": "blockwise", "dtypes": {"fp8_weights": True}}
    sections = MEGATRON | {"training": TRAINING | float8, "accelerator": {"pp_size": 1, "cp_size": 1}}
    rows = autopar.size(job(**sections), nodes=[1], precisions=["bf16", "fp8"]).sizes
    assert [row.plan.job.training.fp8_recipe for row in rows] == ["default", "blockwise"]


def test_apply_for_another_trainer_points_to_export(command, capfd):
    command("estimate", **MEGATRON, accelerator={"tp_size": 8})
    printed = run_command(capfd, "apply", "job.yaml", "-o", "plan.yaml").err
    assert "autopar export plan.yaml --to megatron" in printed and "bundle" not in printed


def test_a_list_of_one_chunked_loss_is_that_value():
    graphs = [
        workload_of(job(**TORCHTITAN | {"training": TRAINING | {"loss_kernel": value}})).graph
        for value in ("chunked", ["chunked"])
    ]
    assert graphs[0].loss_chunks == graphs[1].loss_chunks > 1


@pytest.mark.parametrize(
    ("training", "way_out"),
    [
        ({"dtypes": "auto"}, "such as {gradients: auto"),
        (
            {"dtypes": {"gradients": "bf16"}},
            "{master_weights: none, gradients: bf16, optimizer_states: bf16}",
        ),
    ],
)
def test_a_refusal_names_the_way_out(training, way_out):
    with pytest.raises(InputError) as refusal:
        autopar.search(job(**TORCHTITAN | {"training": TRAINING | training}), storage="memory")
    assert way_out in str(refusal.value)


def test_a_search_names_the_loss_kernels_that_the_engine_has():
    with pytest.raises(InputError, match="Legal values: plain, chunked"):
        autopar.search(job(training={"loss_kernel": "fused"}), storage="memory")
