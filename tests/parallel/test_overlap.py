"""cp, ep and FSDP2 traffic beside work: its gradients, the order of its calls, and what it holds."""

import gc
from contextlib import ExitStack
from functools import partial
from itertools import product
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

import autopar
from autopar.compat.pytorch import GROUPED_MATMUL, TorchDispatchMode, is_in_backward
from autopar.hardware.figures import GIB
from autopar.launch.starting import run_ranks
from autopar.measuring.routing import Skew
from autopar.models.attention import Attention, Pattern, attend
from autopar.parallel import context
from autopar.parallel.async_collectives import AllGather, AllToAll
from autopar.parallel.blueprint import blueprint_of
from autopar.parallel.collectives import Axis
from autopar.parallel.mesh import build_mesh
from autopar.parallel.model import internals_of
from autopar.plan.resolving import plan_of
from autopar.plan.workload import workload_of
from autopar.training.memory import LiveTensors
from autopar.verify import comparison
from tests.helpers.ranks import BALANCED, cpu_job, mismatches

GATHER = {"cp": 2, "cp_method": "gather_kv"}
GROUPS = {"ep": 2, "ep_overlap": True}
EACH_POLICY = {"recompute": {"0": "full", "2": "selective"}}
TWO_LAYERS = {"num_hidden_layers": 2}
COMPILED = {"config": TWO_LAYERS, "training": {"compile": True}}
# Four tokens choose two of 32 experts each, so most experts and some whole groups get no rows.
SPARSE = {
    "config": TWO_LAYERS | {"num_local_experts": 32},
    "training": {"seq_len": 8, "global_batch_size": 2, "micro_batch_size": 1},
}
PARITY = {
    "each policy": ("mixtral", GATHER | GROUPS | EACH_POLICY | {"dp": 2, "config": BALANCED}),
    "sinks, windows and biases": ("gpt_oss", GATHER | GROUPS | {"cp": 4, "ep": 4}),
    "a pipeline, unequal widths": ("deepseek_v3", GATHER | GROUPS | {"pp": 2}),
    "empty experts": ("mixtral", GROUPS | SPARSE | {"dp": 2, "tp": 2, "ep": 4, "zero_stage": 2}),
    "compiled": ("mixtral", GATHER | GROUPS | COMPILED | {"dp": 2}),
}


def outcomes(cases):
    with patch.object(torch, "compile", partial(torch.compile, backend="aot_eager")):
        return comparison._on_ranks(cases), counters["stats"]["unique_graphs"]


@pytest.fixture(scope="module")
def compared():
    jobs = [cpu_job(family, **plan) for family, plan in PARITY.values()]
    cases = [(job, comparison.probe_batches(job, blueprint_of(workload_of(job)))) for job in jobs]
    found, graphs = run_ranks(outcomes, 4, cases, timeout_s=600)[0]
    return dict(zip(PARITY, zip(cases, found, strict=True), strict=True)), graphs


@pytest.mark.parametrize("name", PARITY)
def test_every_gradient_matches_one_process_on_padded_and_packed_rows(compared, name):
    (job, batches), found = compared[0][name]
    assert len(batches) == 2 and mismatches(comparison._worst_errors(job, batches, found)) == {}


def test_the_compiled_case_was_compiled(compared):
    assert compared[1] > 0


class Timeline(TorchDispatchMode):
    """Records, for each pass, when asynchronous collectives start and end, and when work runs."""

    def __init__(self, is_work):
        super().__init__()
        self.is_work, self.passes, self.started = is_work, ([], []), [0, 0]

    def note(self, event):
        events = self.passes[is_in_backward()]
        if events[-1:] != [event]:
            events.append(event)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if self.is_work(op):
            self.note("work")
        return op(*args, **kwargs or {})

    def watching(self, method):
        def start(*args):
            work = method(*args)
            self.started[is_in_backward()] += 1
            self.note(f"start {self.started[is_in_backward()]}")
            return Watched(work, partial(self.note, f"wait {self.started[is_in_backward()]}"))

        return start


class Gathers(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op.namespace == "c10d" and "gather" in str(op)
        return op(*args, **kwargs or {})


class Watched:
    def __init__(self, work, note):
        self.work, self.note = work, note

    def wait(self):
        self.note()
        self.work.wait()


def batch_of(rows, tokens):
    return {"input_ids": torch.randint(131, (rows, tokens), generator=torch.Generator().manual_seed(0))}


def is_attention(op):
    return "scaled_dot_product" in str(op)


def timeline(is_work, **plan):
    job = cpu_job("mixtral", config={"num_hidden_layers": 1}, training={"global_batch_size": 2}, **plan)
    model = autopar.parallelize(job)
    seen = Timeline(is_work)
    (stage,), reads, host_waits, tolist = internals_of(model).stages, [], [], torch.Tensor.tolist

    def counted(tensor):
        reads.append(tensor.shape)
        return tolist(tensor)

    with ExitStack() as stack:
        for route, name in product((AllGather, AllToAll), ("send", "send_back")):
            stack.enter_context(patch.object(route, name, seen.watching(getattr(route, name))))
        stack.enter_context(patch.object(torch.Tensor, "tolist", counted))
        stage.register_forward_pre_hook(lambda *_: reads.clear())
        stage.register_forward_hook(lambda *_: host_waits.append(len(reads)))
        with seen:
            model.forward_backward(batch_of(2, 32))
    return *(", ".join(events) for events in seen.passes), host_waits


def gathers_before_each_layer():
    """How many all-gathers FSDP2 has started when each layer's work begins, in forward and in backward."""
    job = cpu_job("mixtral", config={"num_hidden_layers": 3}, training={"global_batch_size": 8}, dp=4, ep=2)
    model, counts = autopar.parallelize(job), []
    (stage,) = internals_of(model).stages
    with Gathers() as gathers:

        def count(*_):
            counts.append(gathers.count)

        def count_in_backward(module, inputs, output):
            output.register_hook(count)

        stage.register_forward_pre_hook(lambda *_: setattr(gathers, "count", 0), prepend=True)
        for layer in stage.model.model.layers:
            layer.self_attn.register_forward_pre_hook(count)
            layer.mlp.register_forward_hook(count_in_backward)
        model.forward_backward(batch_of(8, 32))
    return counts


def shared_communicators():
    """For plans whose FSDP2 ranks are also those of cp or ep, whether they share ranks, and a group."""
    found = []
    for plan, axis, states in (
        ({"cp": 4, "cp_method": "gather_kv"}, "cp", "states"),
        ({"dp": 4, "ep": 4}, "ep", "states"),
        ({"tp": 2, "ep": 2} | GATHER, "cp", "expert_states"),
    ):
        mesh = build_mesh(plan_of(workload_of(cpu_job("mixtral", **plan))), torch.device("cpu"))
        own, other = getattr(mesh, states).get_group("shard"), getattr(mesh, axis).group
        found.append((dist.get_process_group_ranks(own) == dist.get_process_group_ranks(other), own is other))
    return found


def routing(overlaps):
    """The measured imbalance, and the routers' counts of each expert's tokens."""
    job = cpu_job("deepseek_v3", config=TWO_LAYERS, dp=4, ep=2, ep_overlap=overlaps)
    model = autopar.parallelize(job)
    skew = Skew(model)
    model.forward_backward(batch_of(16, 32))
    return skew.seen(), [load.tolist() for _, load in model._balancer._biased]


LONG = {"seq_len": 256, "global_batch_size": 2, "micro_batch_size": 2}
SAVED = {
    "gather_kv": cpu_job("llama", training=LONG, cp=4, cp_method="gather_kv"),
    "expert groups": cpu_job("mixtral", training=LONG | {"expert_imbalance": 1}, cp=4, **GROUPS),
}


def saved_bytes(job):
    model, tensors, sizes = autopar.parallelize(job), LiveTensors(), []
    (stage,) = internals_of(model).stages
    stage.register_forward_pre_hook(lambda *_: sizes.append(tensors.live_bytes))
    stage.register_forward_hook(lambda *_: sizes.append(tensors.live_bytes))
    gc.collect()
    with tensors.counting():
        model.forward_backward(batch_of(2, 256))
    return sizes[1] - sizes[0]


def observe():
    return {
        "cp": timeline(is_attention, cp=4, cp_method="gather_kv"),
        "ep": timeline(lambda op: op is GROUPED_MATMUL, tp=2, cp=2, **GROUPS),
        "gathers": gathers_before_each_layer(),
        "communicators": shared_communicators(),
        "routing": [routing(overlaps) for overlaps in (False, True)],
        "saved": {name: saved_bytes(job) for name, job in SAVED.items()},
    }


@pytest.fixture(scope="module")
def observed():
    return run_ranks(observe, 4, timeout_s=600)


def test_the_late_keys_and_their_gradients_travel_while_the_early_queries_attend(observed):
    for forward, backward, _ in (rank["cp"] for rank in observed):
        assert forward == "start 1, start 2, wait 1, work, wait 2, work"
        assert backward == "work, start 1, work, start 2, wait 2, wait 1"


def test_one_group_of_experts_works_while_the_other_groups_rows_travel(observed):
    order = "start 1, start 2, wait 1, work, start 3, wait 2, work, start 4"
    for forward, backward, host_waits in (rank["ep"] for rank in observed):
        assert forward == f"{order}, wait 3, wait 4" and backward == f"{order}, wait 4, wait 3"
        assert host_waits == [1]


def test_under_ep_a_layer_starts_with_the_next_layers_gathers_under_way(observed):
    # The root and the embedding come first. Each layer then has two groups: its experts, and the rest.
    assert [rank["gathers"] for rank in observed] == [[6, 8, 8, 12, 14, 14]] * 4


def test_fsdp_has_its_own_communicator_beside_cp_and_ep(observed):
    assert observed[0]["communicators"] == [(True, False)] * 3


def test_groups_change_neither_the_measured_imbalance_nor_the_routers_counts(observed):
    plain, grouped = observed[0]["routing"]
    assert grouped == plain and plain[0] > 1 and len(set(plain[1][0])) > 2


@pytest.mark.parametrize("name", SAVED)
def test_saved_activations_are_within_3_percent_of_the_price(observed, name):
    items = autopar.estimate(SAVED[name]).memory_breakdown_gib
    mean = sum(rank["saved"][name] for rank in observed) / len(observed)  # Routing is not quite even.
    assert mean / ((items["activations"] + items["logits"]) * GIB) == pytest.approx(1, abs=0.03)


def errors_without_a_causal_mask():
    cp, call = Axis(dist.group.WORLD, 2, dist.get_rank()), Attention(Pattern(causal=False), 0.5)
    *whole, gradient = torch.randn(4, 2, 2, 8, 4, generator=torch.Generator().manual_seed(0))
    own = torch.arange(8).view(4, 2)[[cp.rank, 3 - cp.rank]].flatten()
    parts = [tensor[:, :, own].requires_grad_() for tensor in whole]
    expected = torch.autograd.grad(attend(*(each.requires_grad_() for each in whole), call), whole, gradient)
    found = torch.autograd.grad(context._gather_kv(cp, *parts, call), parts, gradient[:, :, own])
    return [float((a - b[:, :, own]).abs().max()) for a, b in zip(found, expected, strict=True)]


def test_gather_kv_without_a_causal_mask_waits_for_both_halves():
    assert max(map(max, run_ranks(errors_without_a_causal_mask, 2))) < 1e-5
