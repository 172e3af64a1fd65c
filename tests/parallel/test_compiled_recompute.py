"""`training.compile` with recomputation and with MoE blocks."""

import shutil
from collections import Counter
from unittest.mock import patch

import pytest
import torch
import torch._inductor.config

import autopar
from autopar.compat.compiler import ModeOverCompiledCode
from autopar.compat.pytorch import is_fused_attention
from autopar.hardware.figures import GIB
from autopar.launch.starting import run_ranks
from autopar.parallel.blueprint import blueprint_of
from autopar.plan.workload import workload_of
from autopar.training.memory import LiveTensors
from autopar.verify import comparison
from autopar.weights.shards import local_of
from tests import helpers
from tests.helpers.compiling import without_inductor
from tests.helpers.ranks import BALANCED, cpu_job, mismatches
from tests.parallel import test_footprint
from tests.parallel.test_footprint import LONG, saved_bytes

COMPILED = LONG | {"compile": True}
CASES = {
    "selective": ("llama", {"tp": 2, "recompute": "selective"}),
    "experts under ep": ("mixtral", {"tp": 2, "ep": 2, "recompute": "moe_act", "config": BALANCED}),
    "shared experts": ("deepseek_v3", {"dp": 2, "config": {"first_k_dense_replace": 0}}),
}


class CompiledLiveTensors(ModeOverCompiledCode, LiveTensors):
    pass


def job_of(case, layers):
    family, plan = CASES[case]
    config = plan.get("config", {}) | {"num_hidden_layers": layers}
    return cpu_job(
        family, training=COMPILED | {"global_batch_size": 2 * plan.get("dp", 1)}, **plan | {"config": config}
    )


def batches_of(job):
    """Two with the same shapes and other tokens, which the routers send elsewhere."""
    batch = comparison.probe_batches(job, blueprint_of(workload_of(job)))[0]
    return [batch, batch | {"input_ids": (batch["input_ids"] * 7 + 3) % 131}]


def run_case(shallow, deep, batches):
    with without_inductor() as graphs:
        comparison._on_rank(shallow, batches[:1])
        first = len(graphs)
        outcomes = comparison._on_rank(deep, batches)
        counts, code = (first, len(graphs)), "".join(graph.code for graph in graphs)
        with patch.object(test_footprint, "LiveTensors", CompiledLiveTensors):
            return {"outcomes": outcomes, "counts": counts, "code": code, "saved": saved_bytes(deep)}


def run_cases(cases):
    return {name: run_case(*case) for name, case in cases.items()}


@pytest.fixture(scope="module")
def found():
    cases = {name: (job_of(name, 1), job_of(name, 4), batches_of(job_of(name, 4))) for name in CASES}
    return run_ranks(run_cases, 2, cases, timeout_s=600)[0]


@pytest.mark.parametrize("case", CASES)
def test_gradients_match_one_process(found, case):
    job = job_of(case, 4)
    assert mismatches(comparison._worst_errors(job, batches_of(job), found[case]["outcomes"])) == {}


@pytest.mark.parametrize("case", CASES)
def test_more_layers_and_steps_add_no_graph(found, case):
    first, last = found[case]["counts"]
    assert 0 < first == last


@pytest.mark.parametrize(
    ("case", "ops"),
    [
        ("selective", ["rsqrt", "silu"]),
        ("experts under ep", ["rsqrt", "topk", "argsort", "silu", ".sum(1)"]),
        ("shared experts", ["topk", "argsort", "shared_experts"]),
    ],
)
def test_the_elementwise_work_is_in_the_graphs(found, case, ops):
    assert [op for op in ops if op not in found[case]["code"]] == []


@pytest.mark.parametrize("case", CASES)
def test_saved_bytes_are_within_3_percent_of_the_price(found, case):
    items = autopar.estimate(job_of(case, 4)).memory_breakdown_gib
    assert found[case]["saved"] == pytest.approx((items["activations"] + items["logits"]) * GIB, rel=0.03)


class Matmuls(ModeOverCompiledCode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts["mm"] += op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm)
        self.counts["attention"] += is_fused_attention(op)
        return op(*args, **kwargs or {})


def counted_under_inductor(job, batches):
    torch._inductor.config.compile_threads = 1
    with Matmuls() as mode:
        return comparison._on_rank(job, batches), mode.counts


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_inductors_code_runs_again_only_what_the_price_says():
    training = {"compile": True, "global_batch_size": 2}
    recompute = {"0": "selective", "1": "full"}
    job = cpu_job("llama", config={"num_hidden_layers": 2}, training=training, recompute=recompute)
    batches = batches_of(job)[:1]
    outcomes, counts = run_ranks(counted_under_inductor, 1, job, batches, timeout_s=600)[0]
    assert mismatches(comparison._worst_errors(job, batches, outcomes)) == {}
    # Each of 15 linears has three matmuls. `selective` repeats k, o and up, and `full` all but the last.
    assert counts == {"mm": 3 * 15 + 3 + 6, "attention": 2 + 1}


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("policy", ["selective", "moe_act"])
def test_compiled_experts_match_eager_ones_on_a_gpu(policy):
    training = {"seq_len": 128, "global_batch_size": 2, "precision": "bf16"}
    # Every token takes every expert, so that rounding cannot change the routing.
    config = helpers.tiny("mixtral", num_hidden_layers=2, num_experts_per_tok=4)
    jobs = [
        helpers.job(config, cluster={"devices_per_node": 1}, training=training | extra, accelerator=plan)
        for extra, plan in (({}, {}), ({"compile": True}, {"recompute": policy}))
    ]
    plain, compiled = run_ranks(gradients_on_a_gpu, 1, jobs, device="cuda", timeout_s=600)[0]
    assert max(float((a - b).norm() / a.norm()) for a, b in zip(plain, compiled, strict=True)) < 0.08


def gradients_on_a_gpu(jobs):
    found = []
    for model in map(autopar.parallelize, jobs):
        model.forward_backward({"input_ids": torch.arange(256).view(2, 128)})
        found.append([local_of(parameter.grad).cpu() for parameter in model.parameters()])
    return found
