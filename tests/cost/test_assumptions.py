import pytest

import autopar
from autopar.cost.flops import model_flops
from autopar.interop.exporting import export_job
from autopar.plan.workload import workload_of
from tests.helpers import job, job_tree, tiny

LLAMA4 = tiny("llama4_text", num_local_experts=8, num_experts_per_tok=1, intermediate_size_mlp=192)


@pytest.mark.parametrize(
    ("model", "words"),
    [(tiny("qwen3_next"), "delta rule"), (tiny("gemma2"), "soft-capping"), (LLAMA4, "every token")],
)
def test_what_lacks_a_kernel_is_named_on_that_engine_alone(model, words):
    with pytest.warns(autopar.AutoparWarning, match=words):
        autopar.estimate(job(model))
    with pytest.warns(autopar.AutoparWarning) as caught:
        autopar.estimate(job(model, engine="megatron"))
    (only,) = (str(each.message) for each in caught if each.category is autopar.AutoparWarning)
    assert "`autopar export` cannot write" in only and words not in only


def test_only_chosen_experts_count_as_work_and_other_engines_run_only_those():
    own, routed = (workload_of(job(LLAMA4, engine=engine)) for engine in ("torch", "megatron"))
    more = workload_of(job(LLAMA4 | {"num_experts_per_tok": 2}, engine="megatron"))
    one_expert = 6 * 3 * 64 * 192 * 4 * 128 * 16  # its weights, in each layer, for each token
    assert model_flops(own) == pytest.approx(model_flops(routed))
    assert model_flops(more) - model_flops(routed) == pytest.approx(one_expert)
    assert (
        "ep" in own.unsupported
        and autopar.estimate(job(LLAMA4, engine="megatron", accelerator={"ep_size": 8})).fits
    )


def test_another_engine_s_calibration_is_pointed_out(tmp_path):
    autopar.Calibration(device="h100-sxm-80gb", engine="megatron").save(path := tmp_path / "other.yaml")
    with pytest.warns(autopar.AutoparWarning, match="calibration is of engine megatron"):
        autopar.estimate(job_tree(cluster={"calibration": str(path)}))


def test_runs_in_the_wrong_unit_are_pointed_out():
    with pytest.warns(autopar.AutoparWarning, match="is in seconds"):
        autopar.calibrate([autopar.Run(job=job(), step_time_s=1000 * autopar.estimate(job()).step_time_s)])


def test_an_export_says_when_it_is_no_winner_and_does_not_fit():
    bare = job("llama-3.1-70b", engine="megatron")
    notes = " ".join(export_job(bare, "megatron").notes)
    assert "states no plan" in notes and "does not fit" in notes
    planned = job("llama-3.1-70b", engine="megatron", cluster={"nodes": 8}, accelerator={"tp_size": 8})
    assert not any("plan" in note for note in export_job(planned, "megatron").notes)
