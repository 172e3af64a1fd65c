"""A job that declares a reference model is priced with that model's copy of the weights and its forward."""

import pytest

import autopar
from tests.helpers.ranks import cpu_job


def estimates(**training):
    plan = {"dp": 2, "zero_stage": 3}
    return [
        autopar.estimate(cpu_job("llama", training=training | {"reference_model": is_kept}, **plan))
        for is_kept in (False, True)
    ]


def test_the_plan_holds_the_weights_twice_and_runs_one_more_forward():
    plain, declared = estimates()
    memory, times = declared.memory_breakdown_gib, declared.time_breakdown_s
    assert "reference" not in plain.memory_breakdown_gib | plain.time_breakdown_s
    assert memory["reference"] == pytest.approx(memory["parameters"])
    assert declared.peak_memory_gib >= plain.peak_memory_gib + 0.999 * memory["reference"]
    assert declared.step_time_s == pytest.approx(plain.step_time_s + times["reference"])
    assert 0.15 < times["reference"] / plain.step_time_s < 0.5


def test_with_lora_only_the_adapters_are_held_twice():
    memory = estimates(lora={"r": 2})[1].memory_breakdown_gib
    assert memory["reference"] == pytest.approx(memory["gradients"])
    assert memory["reference"] < memory["parameters"] / 5


def test_another_engine_is_refused():
    tree = cpu_job("llama", training={"reference_model": True}).to_dict()
    with pytest.raises(autopar.InputError, match="needs engine torch"):
        autopar.load_job(tree | {"engine": "megatron"})
