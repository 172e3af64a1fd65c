"""`loss_fn` and `log_probs` under each plan, against one plain process that runs each row alone."""

import math
import runpy
import sys
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import pytest
import torch

import autopar
from autopar.launch.starting import run_ranks
from autopar.parallel.model import internals_of
from autopar.verify.reference import plain_backward, probe_model
from autopar.weights.gather import gather_whole
from tests.helpers import ROOT
from tests.helpers.ranks import BALANCED, cpu_job

CHUNKED = {"loss_kernel": "chunked"}
PLANS = {
    "dp": {"dp": 2},
    "tp": {"tp": 2, "loss_parallel": True, "sequence_parallel": True},
    "cp": {"cp": 2, "training": CHUNKED},
    "pp": {"pp": 2, "pp_schedule": "1f1b", "training": {"global_batch_size": 4}},
    "pairs split over micro-batches": {"dp": 2, "training": {"micro_batch_size": 1}},
    "interleaved": {"pp": 2, "pp_schedule": "interleaved_1f1b", "pp_virtual_stages": 2},
    "gpipe": {"pp": 2, "pp_schedule": "gpipe", "training": {"global_batch_size": 2}},
    "zero bubble": {"pp": 2, "pp_schedule": "interleaved_zero_bubble", "pp_virtual_stages": 2},
    "zbv": {"pp": 2, "pp_schedule": "zbv"},
    "dualpipev": {"pp": 2, "pp_schedule": "dualpipev"},
}
WIDTH = 24


def ragged_batch(rows, seed=0):
    """Rows of different lengths, padded on the left, the right or both, with masked prompts."""
    generator = torch.Generator().manual_seed(seed)
    input_ids, places = torch.randint(3, 131, (rows, WIDTH), generator=generator), torch.arange(WIDTH)
    starts, ends = torch.arange(rows)[:, None] % 3 * 3, WIDTH - torch.arange(rows)[:, None] % 4 * 2
    is_real = (places >= starts) & (places < ends)
    labels = input_ids.masked_fill(places < starts + torch.arange(rows)[:, None] % 2 * 4, -100)
    return {"input_ids": input_ids, "labels": labels, "attention_mask": is_real.long()}


def plain_log_probs(model, batch):
    rows = []
    for ids, labels, mask in zip(batch["input_ids"], batch["labels"], batch["attention_mask"], strict=True):
        places = mask.nonzero()[:, 0]
        logits = model(input_ids=ids[None, places]).logits[0, :-1]
        own = -torch.nn.functional.cross_entropy(logits, labels[places[1:]], reduction="none")
        rows.append(torch.zeros(len(ids)).index_put((places[1:],), own))
    return torch.stack(rows)


def coupled_loss(log_probs, batch):
    """Every row's gradient depends on all the others, and on an extra column of each kind."""
    scores = (log_probs * batch["token_weights"]).mean(1) * torch.tensor([len(n) for n in batch["name"]])
    return -(scores.log_softmax(0) * batch["reward"]).sum()


@cache
def dpo_loss():
    return runpy.run_path(str(ROOT / "examples" / "dpo.py"))["dpo_loss"]


def with_columns(batch):
    rows = len(batch["input_ids"])
    generator = torch.Generator().manual_seed(1)
    return batch | {
        "token_weights": torch.rand(rows, WIDTH, generator=generator),
        "reward": torch.rand(rows, generator=generator),
        "name": ["x" * (1 + row % 2) for row in range(rows)],
    }


def taken_gradients(model):
    shards = [
        replace(s, tensor=s.tensor.grad) for s in internals_of(model).shards if s.tensor.grad is not None
    ]
    gradients = gather_whole(shards)
    for parameter in model.parameters():
        parameter.grad = None
    return gradients


def under_a_plan(job):
    model, found = autopar.parallelize(job, probe_model(job)), {}

    def step(name, batch, **options):
        found[name] = model.forward_backward(batch, **options), taken_gradients(model)

    step("one row", ragged_batch(1))
    step("coupled", with_columns(ragged_batch(5)), loss_fn=coupled_loss)
    own = slice(0, 5) if model.dp_size == 1 else [slice(0, 1), slice(1, 5)][model.dp_rank]
    part = {key: value[own] for key, value in with_columns(ragged_batch(5)).items()}
    step("coupled, in parts", part, loss_fn=coupled_loss)
    figures = model.log_probs(part), own, model.evaluate(part, loss_fn=coupled_loss)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.05)
    pairs = ragged_batch(6)
    pairs["reference_log_probs"] = model.log_probs(pairs, reference=True)
    step("dpo", pairs, loss_fn=dpo_loss(), group_size=2)
    return found, figures


def as_mean(log_probs, batch):
    return -log_probs.sum() / (log_probs != 0).sum()


def with_dropout_and_routers(job):
    """The built-in loss, and the same as a loss_fn in two passes, each from a fresh model."""
    found = []
    for options in ({}, {"loss_fn": as_mean}, {"loss_fn": lambda *given: as_mean(*given) ** 2 / 2}):
        model = autopar.parallelize(job)
        loss = model.forward_backward(ragged_batch(5), **options)
        loads = [load.clone() for _, load in model._balancer._biased]
        found.append((loss, taken_gradients(model), loads))
    return found


def balanced(job):
    model = autopar.parallelize(job, probe_model(job))
    return model.forward_backward(right_padded(), loss_fn=as_mean), taken_gradients(model)


def right_padded():
    return {key: value[::3] for key, value in ragged_batch(9).items()}


def refusals(job):
    model, batch, scale = autopar.parallelize(job), ragged_batch(4), torch.ones((), requires_grad=True)
    calls = {
        "one element": lambda: model.forward_backward(batch, loss_fn=lambda p, _: p.sum(1)),
        "has no gradient": lambda: model.forward_backward(batch, loss_fn=lambda p, _: p.sum().detach()),
        "no multiple of group_size": lambda: model.forward_backward(batch, loss_fn=as_mean, group_size=3),
        "needs a loss_fn": lambda: model.forward_backward(batch, group_size=2),
        "training.reference_model": lambda: model.log_probs(batch, reference=True),
        "leave out group_size": lambda: model.forward_backward(
            batch, loss_fn=lambda p, _: p.sum() * scale, group_size=1
        ),
    }
    for words, call in calls.items():
        with pytest.raises(autopar.InputError, match=words):
            call()
    return len(calls)


def job_of(plan):
    return cpu_job("llama", **plan | {"training": plan.get("training", {}) | {"reference_model": True}})


def on_ranks():
    noisy = cpu_job("deepseek_v3", dp=2, ep=2, recompute="full", config={"attention_dropout": 0.3})
    arguments = patch.object(sys, "argv", ["dpo.py", str(ROOT / "studies" / "tiny-cpu.yaml")])
    with arguments, patch.object(torch.distributed, "destroy_process_group"):
        example = runpy.run_path(str(ROOT / "examples" / "dpo.py"), run_name="__main__")["losses"]
    return {name: under_a_plan(job_of(plan)) for name, plan in PLANS.items()} | {
        "example": example,
        "noisy": with_dropout_and_routers(noisy),
        "balanced": balanced(cpu_job("qwen3_moe", dp=2, ep=2, config=BALANCED)),
        "refusals": refusals(cpu_job("llama", tp=2)),
    }


@pytest.fixture(scope="module")
def by_rank():
    return run_ranks(on_ranks, 2, timeout_s=300)


def gradients_of(model):
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    return gradients


@pytest.fixture(scope="module")
def plain():
    model, expected = probe_model(cpu_job("llama")), {}

    def step(name, batch, loss_fn):
        loss = loss_fn(plain_log_probs(model, batch), batch)
        loss.backward()
        expected[name] = loss.item(), gradients_of(model)

    step("one row", ragged_batch(1), as_mean)
    step("coupled", with_columns(ragged_batch(5)), coupled_loss)
    expected["coupled, in parts"], pairs = expected["coupled"], ragged_batch(6)
    with torch.no_grad():
        log_probs = plain_log_probs(model, ragged_batch(5))
        pairs["reference_log_probs"] = plain_log_probs(model, pairs)
        for parameter in model.parameters():
            parameter.mul_(1.05)
    step("dpo", pairs, dpo_loss())
    return expected, log_probs


def assert_same_step(found, expected):
    assert found[0] == pytest.approx(expected[0], rel=1e-5)
    assert found[1].keys() == expected[1].keys()
    for name, gradient in expected[1].items():
        assert (found[1][name] - gradient).abs().max() <= 1e-4 * gradient.abs().max(), name


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("step", ["one row", "coupled", "coupled, in parts", "dpo"])
def test_the_loss_and_every_gradient_match_one_process(by_rank, plain, plan, step):
    first, second = (results[plan][0][step] for results in by_rank)
    assert first[0] == second[0]
    assert_same_step(first, plain[0][step])


@pytest.mark.parametrize("plan", PLANS)
def test_log_probs_lie_where_their_labels_do(by_rank, plain, plan):
    for log_probs, rows, loss in (results[plan][1] for results in by_rank):
        torch.testing.assert_close(log_probs, plain[1][rows])
        assert torch.equal(log_probs == 0, plain[1][rows] == 0)
        assert loss == pytest.approx(plain[0]["coupled"][0], rel=1e-5)


def test_two_passes_draw_the_same_dropout_and_count_the_routers_tokens_once(by_rank):
    built_in, own, squared = by_rank[0]["noisy"]
    assert_same_step(own, built_in)
    # The gradient of half the square is the first pass's loss times the second pass's gradient.
    assert_same_step(squared, (own[0] ** 2 / 2, {name: own[0] * value for name, value in own[1].items()}))
    assert own[2] and all(map(torch.equal, own[2], built_in[2]))


def test_the_balance_loss_is_added_once_and_averaged_over_the_real_rows(by_rank):
    model = probe_model(cpu_job("qwen3_moe", config=BALANCED))
    assert_same_step(by_rank[0]["balanced"], (plain_backward(model, right_padded()), gradients_of(model)))


def test_a_loss_that_cannot_be_right_is_refused(by_rank):
    assert [results["refusals"] for results in by_rank] == [6, 6]


def test_the_dpo_example_starts_at_its_reference_and_learns(by_rank):
    first, *_, last = by_rank[0]["example"]
    assert first == pytest.approx(math.log(2)) and last < first / 2


def image_job(**plan):
    model = {"name": "diffusion", "module": "tests.helpers.own_models"}
    return cpu_job(None, model=model, training={"seq_len": 16}, **plan)


def image_batch():
    """Class 10 stands for no class, so the model's dropping of classes changes nothing."""
    image, noise = torch.randn(2, 5, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return {"image": image, "step": torch.arange(5), "label": torch.full((5,), 10), "noise": noise}


def worst_rows_loss(output, batch):
    return (output - batch["noise"]).square().mean((1, 2, 3)).logsumexp(0)


def denoise(jobs):
    models = (autopar.parallelize(job, probe_model(job)) for job in jobs)
    return [(m.forward_backward(image_batch(), loss_fn=worst_rows_loss), taken_gradients(m)) for m in models]


def test_without_token_ids_the_loss_gets_the_whole_batchs_output():
    model, batch = probe_model(image_job()), image_batch()
    loss = worst_rows_loss(model(batch["image"], batch["step"], batch["label"]), batch)
    loss.backward()
    expected = loss.item(), gradients_of(model)
    for found, gradients in run_ranks(denoise, 2, [image_job(dp=2), image_job(pp=2)], timeout_s=200)[0]:
        assert found == pytest.approx(expected[0], rel=1e-5)
        torch.testing.assert_close(gradients, expected[1], rtol=1e-4, atol=1e-6)
