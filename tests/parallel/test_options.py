"""The runtime reads each option from the plan, whether that comes from a job or from a modeling file."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from torch import nn

from autopar.codegen.modeling import Modeling
from autopar.codegen.render import render
from autopar.config.loading import with_values
from autopar.errors import InputError
from autopar.parallel.activation_checkpoint import apply_recompute_policy
from autopar.parallel.blueprint import blueprint_of
from autopar.plan.workload import workload_of
from tests.helpers.ranks import cpu_job


@pytest.mark.parametrize("is_edited", [False, True])
@pytest.mark.parametrize(
    ("values", "offloads", "compiles"),
    [
        ({"accelerator.offload": True}, True, False),
        ({"training.compile": True}, False, True),
        ({"training.compile": "auto", "accelerator.offload": "auto"}, False, False),
    ],
)
def test_a_modeling_file_takes_the_options_that_it_omits_from_the_job(values, offloads, compiles, is_edited):
    job = with_values(cpu_job("llama"), values)
    priced = blueprint_of(workload_of(job))
    plan = Modeling(render(job, priced), is_edited=is_edited).blueprint(job).plan
    assert (plan.offload, plan.compile) == (offloads, compiles)
    assert plan == priced.plan


@pytest.mark.parametrize("policy", ["half", "mlp+mla_up_proj"])
def test_a_policy_that_the_runtime_lacks_is_not_run_as_another(policy):
    blueprint = blueprint_of(workload_of(cpu_job("llama")))
    runtime = SimpleNamespace(blueprint=replace(blueprint, plan=blueprint.plan.changed(recompute=(policy,))))
    with pytest.raises(InputError, match="runtime does not implement") as refusal:
        apply_recompute_policy(nn.Identity(), 0, runtime)
    assert f"recompute is {policy}" in str(refusal.value)
