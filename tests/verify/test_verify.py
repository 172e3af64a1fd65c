import json

import pytest
import yaml

import autopar
from autopar.parallel.blueprint import blueprint_of
from autopar.plan.workload import workload_of
from autopar.report.verification import describe_verification
from autopar.verify.verification import TOLERANCE, verify
from tests.helpers import job, job_tree, tiny
from tests.helpers.commands import run_command
from tests.helpers.planted_fault import VICTIM


def write_job(folder, source, **sections):
    path = folder / "job.yaml"
    path.write_text(yaml.safe_dump(job_tree(source, **sections)))
    return path


def test_a_plan_for_a_cluster_is_verified_on_a_twin(tmp_path, capfd):
    sections = {"cluster": {"nodes": 16}, "training": {"seq_len": 4096, "global_batch_size": 128}}
    path = write_job(tmp_path, "qwen3-30b-a3b", accelerator={"ep_size": 16}, **sections)
    found = json.loads(run_command(capfd, "verify", path, "--json").out)
    assert found["ok"] and 0 < found["max_error"] < TOLERANCE and found["gradients"] > 10
    assert any("ep" in line for line in found["covered"])


def test_a_dropped_reduction_is_found_and_named_and_apply_writes_nothing(tmp_path, capfd):
    path = write_job(
        tmp_path,
        tiny("qwen3"),
        model={"module": "tests.helpers.planted_fault"},
        cluster={"devices_per_node": 2},
        accelerator={"tp_size": 2},
    )
    found = json.loads(run_command(capfd, "verify", path, "--json", status=1).out)
    assert not found["ok"] and found["max_error"] > 0.01
    assert (
        [name for name in found["mismatches"] if name != "the gradient norm"] == [VICTIM] == [found["worst"]]
    )
    storage = ("--storage", tmp_path / "study.journal")
    run_command(capfd, "search", path, *storage)
    said = run_command(capfd, "apply", path, *storage, "-o", tmp_path / "plan.yaml", status=1).err
    assert f"MISMATCH: {VICTIM}" in said and not (tmp_path / "plan.yaml").exists()


def test_a_plan_for_another_engine_is_unverified():
    result = verify(job(engine="megatron"))
    assert not result.ok and result.max_error is None
    assert describe_verification(result).startswith("The plan is unverified: engine is megatron")


def test_a_spec_that_is_too_large_is_unverified():
    model = {"name": "plain", "module": "tests.helpers.plain_model", "config_overrides": {"width": 1024}}
    result = verify(job(None, model=model))
    assert not result.ok and "no config to shrink" in result.reason


def test_an_encoder_decoder_is_verified_but_not_trained_on_batches_of_next_tokens():
    config = tiny("t5", decoder_start_token_id=0)
    t5 = job(config, cluster={"device": "cpu", "devices_per_node": 1}, training={"precision": "fp32"})
    assert autopar.estimate(t5).step_time_s > 0
    assert verify(t5).ok
    with pytest.raises(autopar.InputError, match="a loop of your own"):
        blueprint_of(workload_of(t5))
