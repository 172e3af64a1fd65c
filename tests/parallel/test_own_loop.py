"""`autopar.parallelize` in a user's loop: after three steps, each rank's copies equal one process's."""

import math
import runpy
import sys
from unittest.mock import patch

import pytest
import torch

import autopar
from autopar.launch.starting import run_ranks
from autopar.models.experts import is_experts
from autopar.parallel.balance import BIAS_NAME
from autopar.parallel.model import internals_of
from autopar.verify.reference import plain_backward, probe_batch, probe_model
from tests.helpers import ROOT
from tests.helpers.ranks import cpu_job

STEPS, LEARNING_RATE, MAX_NORM, BIAS_RATE = 3, 0.5, 0.2, 0.01
BIASED = {"training": {"router_bias_rate": BIAS_RATE, "global_batch_size": 8}}
CASES = {
    "tied": ("qwen3", {"tp": 2, "pp": 2}),
    "tied in a V": ("llama", {"dp": 2, "pp": 2, "pp_schedule": "zbv"}),
    "frozen": ("mistral", {"dp": 2, "tp": 2, "training": {"freeze": ["model.embed_tokens", "*.mlp"]}}),
    "bias with ep": ("deepseek_v3", {"dp": 2, "tp": 2, "ep": 2, "zero_stage": 2} | BIASED),
    "bias with recomputation": ("deepseek_v3", {"cp": 2, "pp": 2, "recompute": "full"} | BIASED),
    "ranks with no tokens": ("deepseek_v3", {"dp": 4, "ep": 4, "training": {"global_batch_size": 8}}),
}


def start_of(case, job):
    model = probe_model(job)
    if case == "ranks with no tokens":
        for name, buffer in model.named_buffers():
            if name.endswith(BIAS_NAME):
                buffer[:2] += 10
    return model, [probe_batch(job, 131, is_packed=is_packed) for is_packed in (False, True)]


def train_on_rank(case, job):
    start, batches = start_of(case, job)
    model = autopar.parallelize(job, start)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=0.9)
    figures = []
    for step in range(STEPS):
        if step == 1:
            figures.append(model.evaluate(batches[0]))
        figures += [model.forward_backward(batch) for batch in batches[: 1 + step % 2]]
        figures.append(model.clip_grad_norm(MAX_NORM))
        optimizer.step()
        optimizer.zero_grad()
        model.update_router_biases()
    model.log_probs(batches[0])  # Any pass updates a rank's second copy of a tied weight.
    pieces = [
        (s.name, whole, s.local[own].clone()) for s in internals_of(model).shards for whole, own in s.boxes()
    ]
    return figures, pieces, {name for name, p in model.named_parameters() if p.requires_grad}


def train_all(jobs):
    return {case: train_on_rank(case, job) for case, job in jobs.items()}


def train_plainly(case, job):
    model, batches = start_of(case, job)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=0.9)
    chosen = {block: [] for block in model.modules() if is_experts(getattr(block, "experts", None))}
    for block, seen in chosen.items():
        block.experts.register_forward_pre_hook(lambda _, args, seen=seen: seen.append(args[1].flatten()))
    figures = []
    for step in range(STEPS):
        losses = [plain_backward(model, batch) for batch in batches[: 1 + step % 2]]
        norm = float(torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM))
        assert norm > MAX_NORM
        figures += [*losses[: step == 1], *losses, norm]
        optimizer.step()
        optimizer.zero_grad()
        for block, seen in chosen.items():
            loads = torch.cat(seen).bincount(minlength=8).float()
            assert case != "ranks with no tokens" or not loads[2:].any()
            getattr(block.gate, BIAS_NAME).add_(job.training.router_bias_rate * (loads.mean() - loads).sign())
            seen.clear()
    return figures, model


@pytest.fixture(scope="module")
def runs():
    jobs = {case: cpu_job(family, **plan) for case, (family, plan) in CASES.items()}
    return jobs, run_ranks(train_all, 4, jobs, timeout_s=120)


@pytest.mark.parametrize("case", CASES)
def test_losses_norms_and_every_copy_of_every_weight_match(runs, case):
    jobs, by_rank = runs
    expected, model = train_plainly(case, jobs[case])
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    trained = set()
    for figures, pieces, names in (results[case] for results in by_rank):
        assert figures == pytest.approx(expected, rel=1e-4)
        for name, index, piece in pieces:
            limit = 2e-6 if tensors[name].requires_grad or name.endswith(BIAS_NAME) else 0
            assert (piece - tensors[name][index]).abs().max() <= limit, name
        trained |= names
    assert trained == {name for name, parameter in model.named_parameters() if parameter.requires_grad}


def unsupported_of(job, batches):
    model, messages = autopar.parallelize(job), []
    for batch in batches:
        with pytest.raises(autopar.InputError) as caught:
            model.forward_backward(batch)
        messages.append(str(caught.value))
    return messages


def test_a_batch_that_cannot_be_carried_is_refused():
    ids = torch.ones(4, 32, dtype=torch.long)
    batches = {
        "'inputs_embeds', which a plan cannot carry": {"input_ids": ids, "inputs_embeds": ids},
        "'weights', which the built-in loss would not read": {"input_ids": ids, "weights": ids},
        "did you mean labels": {"input_ids": ids, "lables": ids},
        "has no rows": {"input_ids": ids[:0]},
        "at most 32 tokens": {"input_ids": ids.repeat(1, 2)},
        "from 0 to 130": {"input_ids": ids * 131},
        "only the start and the end": {"input_ids": ids, "attention_mask": ids * (torch.arange(32) != 5)},
        "must count up from 0": {"input_ids": ids, "position_ids": ids},
    }
    (messages,) = run_ranks(unsupported_of, 1, cpu_job("llama"), list(batches.values()))
    assert [words for words, message in zip(batches, messages, strict=True) if words not in message] == []


def pass_batches_that_differ():
    rank, ids = torch.distributed.get_rank(), torch.ones(4, 32, dtype=torch.long)
    noise, own_noise = (torch.randn(4, 32, generator=torch.Generator().manual_seed(n)) for n in (9, rank))
    options = {"loss_fn": lambda log_probs, batch: (log_probs * batch["noise"]).mean()}
    for axis in ("tp", "cp", "pp"):
        model = autopar.parallelize(cpu_job("llama", **{axis: 2}))
        for batch in ({"input_ids": ids + rank}, {"input_ids": ids[rank:]}, {"noise": own_noise}):
            with pytest.raises(autopar.InputError, match="were given different batches"):
                model.forward_backward({"input_ids": ids} | batch, **options)
        rounded = {"input_ids": ids, "noise": noise.bfloat16().float() if rank else noise}
        with pytest.raises(autopar.InputError, match=r"call train\(\) first"):
            model.eval().forward_backward(rounded, **options)
        assert math.isfinite(model.train().forward_backward(rounded, **options))
    last = {"input_ids": ids[:1], "noise": noise[:1, 0]}  # A column of one row keeps its matrix's stride.
    assert math.isfinite(autopar.parallelize(cpu_job("llama", dp=2)).forward_backward(last, **options))


def test_ranks_that_run_the_same_rows_must_be_given_the_same_batch():
    run_ranks(pass_batches_that_differ, 2, timeout_s=120)


def test_the_wrong_number_of_ranks_is_refused():
    with pytest.raises(autopar.InputError, match="1 ranks were launched, but the plan needs dp 1 x tp 2"):
        run_ranks(autopar.parallelize, 1, cpu_job("llama", tp=2))


def run_example():
    with patch.object(sys, "argv", ["own_loop.py", str(ROOT / "studies" / "tiny-cpu.yaml")]):
        return runpy.run_path(str(ROOT / "examples" / "own_loop.py"))["loss"]


def test_the_example_loop_learns():
    first, second = run_ranks(run_example, 2, timeout_s=120)
    assert first == second < 0.8 * math.log(256)
