"""Sequence parallelism that saves shards and overlaps its traffic, and async tp."""

import gc
import warnings
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

import autopar
from autopar.errors import AutoparWarning, InputError
from autopar.hardware.figures import GIB
from autopar.launch.starting import run_ranks
from autopar.parallel.blueprint import blueprint_of
from autopar.parallel.model import internals_of
from autopar.parallel.tensor.async_tp import why_unlinked
from autopar.plan.workload import workload_of
from autopar.training.memory import LiveTensors
from autopar.verify import comparison
from tests.helpers import job
from tests.helpers.ranks import mismatches
from tests.modules.jobs import overridden

LORA = {"lora": {"r": 4}}
COMPILED = {"compile": True}
ONE_LAYER = {"num_hidden_layers": 1}
ZERO_BUBBLE = {"pp": 2, "pp_schedule": "zbv", "config": {"num_hidden_layers": 4}}
FUSED = {"async_tp": True}
PARITY = {
    "compiled": overridden("llama", tp=2, training=COMPILED),
    "compiled, LoRA": overridden("llama", config=ONE_LAYER, tp=2, training=COMPILED | LORA),
    "selective, LoRA": overridden("llama", tp=2, recompute="selective", training=LORA),
    "a frozen entry": overridden("llama", tp=2, training={"freeze": ["*.k_proj", "*.embed_tokens"]}),
    "async, biases": overridden("gpt2", tp=2, **FUSED),
    "async, recomputed": overridden("llama", tp=2, recompute="full", **FUSED),
    "async, compiled": overridden("llama", config=ONE_LAYER, tp=2, training=COMPILED, **FUSED),
    "async, LoRA": overridden(
        "llama", tp=2, training={"lora": {"r": 4, "target_modules": ["q_proj", "up_proj"]}}, **FUSED
    ),
}
DEFERRED = {
    "deferred": overridden("llama", tp=2, **ZERO_BUBBLE),
    "async, deferred": overridden("llama", tp=2, **ZERO_BUBBLE, **FUSED),
}


def fuse_on_gloo(stack, calls):
    """Gives the fused ops PyTorch's own plain forms as CPU kernels, and lets the runtime choose them."""
    from torch.distributed import _symmetric_memory as ops

    library = stack.enter_context(torch.library._scoped_library("symm_mem", "IMPL"))
    for name in ("fused_all_gather_matmul", "fused_matmul_reduce_scatter"):
        plain = getattr(ops, f"_{name}_fallback")
        library.impl(name, lambda *a, n=name, f=plain, **k: calls.append(n) or f(*a, **k), "CPU")
    stack.enter_context(patch("autopar.parallel.tensor.regions.can_fuse", lambda *_: True))


def on_ranks(cases):
    found, calls = {}, []
    with ExitStack() as stack:
        fuse_on_gloo(stack, calls)
        compile_ = torch.compile
        stack.enter_context(patch.object(torch, "compile", lambda f, **_: compile_(f, backend="aot_eager")))
        for name, (each, batches) in cases.items():
            torch.compiler.reset()
            counters.clear()
            calls.clear()
            found[name] = comparison._on_rank(each, batches), set(calls), counters["stats"]["unique_graphs"]
    return found


def compared(jobs, ranks):
    cases = {
        name: (each, comparison.probe_batches(each, blueprint_of(workload_of(each)))[:1])
        for name, each in jobs.items()
    }
    found = run_ranks(on_ranks, ranks, cases, timeout_s=600)[0]
    return {name: (comparison._worst_errors(*cases[name], found[name][0]), *found[name][1:]) for name in jobs}


@pytest.fixture(scope="module")
def results():
    return compared(PARITY, 2) | compared(DEFERRED, 4)


@pytest.mark.parametrize("case", PARITY | DEFERRED)
def test_gradients_match_one_process(results, case):
    errors, fused_ops, graphs = results[case]
    assert mismatches(errors) == {}
    assert len(fused_ops) == (2 if "async" in case else 0)
    assert graphs == ("compiled" in case)


LONG = {"seq_len": 256, "global_batch_size": 2, "micro_batch_size": 2}
WIDE = {"hidden_size": 192}  # The rotary tables, which are not priced, are then a small share.
SAVED = {
    "LoRA": overridden("llama", tp=2, training=LONG | LORA),
    "frozen": overridden("llama", tp=2, training=LONG | {"freeze": ["*.mlp", "*.q_proj"]}),
    "selective": overridden("llama", tp=2, config=WIDE, recompute="selective", training=LONG),
    "full": overridden("llama", tp=2, config=WIDE, recompute="full", training=LONG),
}
ROWS = {"input_ids": torch.arange(512).view(2, 256) % 131}


def saved_bytes(each):
    model, tensors, sizes = autopar.parallelize(each), LiveTensors(), []
    (stage,) = internals_of(model).stages
    stage.register_forward_pre_hook(lambda *_: sizes.append(tensors.live_bytes))
    stage.register_forward_hook(lambda *_: sizes.append(tensors.live_bytes))
    gc.collect()
    with tensors.counting():
        model.forward_backward(ROWS)
    return sizes[1] - sizes[0]


def hidden_sized_saves(each):
    """Of the tensors that the compiled layer saves, the sizes of those as wide as the hidden state."""
    with patch.object(torch, "compile", partial(lambda c, f, **_: c(f, backend="aot_eager"), torch.compile)):
        model = autopar.parallelize(each)
    (stage,), saved = internals_of(model).stages, []
    layer, width = stage.modules_by_path["model.layers.0"], internals_of(model).blueprint.hidden_size
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t)
    layer.register_forward_pre_hook(lambda *_: hooks.__enter__())
    layer.register_forward_hook(lambda *_: hooks.__exit__())
    model.forward_backward(ROWS)
    return {shape.numel() // width for shape in saved if shape and shape[-1] == width}


def order_of_backward(each):
    """When the last block's backward starts and awaits its collectives, and when it multiplies."""
    from autopar.parallel import collectives
    from autopar.parallel.tensor import entry

    steps, waiting, weights = [], collectives._waiting, entry._weight_gradients

    def logged(work, result):
        name, wait = f"collective {sum('start' in step for step in steps)}", waiting(work, result)
        steps.append(f"start {name}")
        return lambda: steps.append(f"await {name}") or wait()

    with (
        patch.object(collectives, "_waiting", logged),
        patch.object(entry, "_weight_gradients", lambda *a: steps.append("weights") or weights(*a)),
    ):
        autopar.parallelize(each).forward_backward(ROWS)
    return steps[:5]


def notes_of(each):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loss = autopar.parallelize(each).forward_backward(ROWS)
    return loss, [str(note.message) for note in caught if note.category is AutoparWarning]


def observe():
    plain = overridden("llama", tp=2, training=LONG)
    # With this width, no tensor within a block is as wide as the hidden state.
    narrow = ONE_LAYER | {"intermediate_size": 48}
    return {
        "saved": {name: saved_bytes(each) for name, each in SAVED.items()},
        "compiled": hidden_sized_saves(overridden("llama", config=narrow, tp=2, training=LONG | COMPILED)),
        "order": order_of_backward(plain),
        "plain": notes_of(plain),
        "fallback": notes_of(overridden("llama", tp=2, training=LONG, **FUSED)),
    }


@pytest.fixture(scope="module")
def observed():
    return run_ranks(observe, 2, timeout_s=600)


@pytest.mark.parametrize("case", SAVED)
def test_saved_bytes_are_within_3_percent_of_the_price(observed, case):
    items = autopar.estimate(SAVED[case]).memory_breakdown_gib
    priced = (items["activations"] + items["logits"]) * GIB
    assert [found["saved"][case] / priced for found in observed] == pytest.approx([1, 1], abs=0.03)


def test_a_compiled_layer_saves_shards_of_its_inputs(observed):
    assert 256 in observed[0]["compiled"]
    assert 512 not in observed[0]["compiled"]


def test_the_input_gradient_travels_while_the_weight_gradients_are_computed(observed):
    starts = ["start collective 0", "start collective 1"]
    assert observed[0]["order"] == [*starts, "await collective 0", "weights", "await collective 1"]


def test_async_tp_falls_back_with_one_note(observed):
    loss, (note,) = observed[0]["fallback"]
    assert (loss, []) == observed[0]["plain"] == observed[1]["fallback"]
    assert "async_tp has no effect" in note


@pytest.mark.parametrize(
    ("second", "reason"),
    [
        (("a", 1, [18, 0, 0]), None),
        (("b", 1, [18, 0, 0]), "several machines"),
        (("a", 0, [0]), "do not see"),
        (("a", 2, [0, 0, 0]), "does not join"),
        (("a", 1, "no NVML"), "no NVML"),
    ],
)
def test_ranks_fuse_only_over_nvlink(second, reason):
    found = why_unlinked([("a", 0, [0, 18, 0]), second])
    assert reason in found if reason else found is None


def llama_8b(cluster=None, training=None, **plan):
    return job(
        "llama-3.1-8b",
        model={"config_overrides": {"num_hidden_layers": 2}},
        cluster={"nodes": 2} | (cluster or {}),
        training={"seq_len": 4096, "global_batch_size": 16} | (training or {}),
        accelerator={"tp_size": 4} | plan,
    )


def test_async_tp_hides_some_tp_traffic():
    plain, fused = (
        autopar.estimate(llama_8b(async_tp=each)).time_breakdown_s["tp"] for each in (False, True)
    )
    assert plain / 2 < fused < plain


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"cluster": {"device": "h100-pcie-80gb"}}, "needs NVLink"),
        ({"tp_size": 16}, "within a node"),
        ({"sequence_parallel": False}, "needs sequence parallelism"),
        ({"recompute": "selective"}, "selective recomputation"),
        ({"training": LORA}, "plain linears"),
    ],
)
def test_async_tp_is_refused_where_its_price_would_be_false(settings, reason):
    with pytest.raises(InputError, match=reason):
        autopar.estimate(llama_8b(**FUSED | settings))


def fused_and_plain_on_gpus():
    from autopar.compat import symmetric_memory
    from autopar.parallel.collectives import Axis
    from autopar.parallel.tensor.async_tp import can_fuse

    device = torch.device("cuda", dist.get_rank())
    torch.cuda.set_device(device)
    tp = Axis(dist.new_group(backend="nccl"), 2, dist.get_rank())
    if not can_fuse(tp, device):
        return False
    torch.manual_seed(tp.rank)
    rows, matrix = torch.randn(2, 64, 32, device=device), torch.randn(32, 48, device=device)
    whole, (product,) = symmetric_memory.all_gather_matmul(rows, [matrix], tp.group.group_name)
    torch.testing.assert_close(whole, tp.start_all_gather(rows, 1)())
    torch.testing.assert_close(product, whole @ matrix, rtol=1e-4, atol=1e-4)
    summed = symmetric_memory.matmul_reduce_scatter(rows, matrix, tp.group.group_name)
    torch.testing.assert_close(summed, tp.start_reduce_scatter(rows @ matrix, 1)(), rtol=1e-4, atol=1e-4)
    return True


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_the_fused_ops_match_plain_collectives_on_gpus():
    if not all(run_ranks(fused_and_plain_on_gpus, 2, timeout_s=120)):
        pytest.skip("NVLink does not join the first two GPUs")
