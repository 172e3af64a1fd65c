"""Version 1 of an own loop's checkpoint, saved under tp 2. Every later version must resume the folder."""

from pathlib import Path

import pytest
import torch

import autopar
from autopar.launch.starting import run_ranks
from tests.helpers.ranks import cpu_job

FOLDER = Path(__file__).with_name("loop-v1")
SIZES = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "head_dim": 2, "vocab_size": 16}


def started(**plan):
    job = cpu_job("llama", config=SIZES, training={"reference_model": True}, **plan)
    model = autopar.parallelize(job)
    return model, torch.optim.AdamW(model.parameters(), 0.05)


def two_steps(model, optimizer):
    losses = []
    for _ in range(2):
        losses.append(model.forward_backward({"input_ids": torch.arange(64).view(4, 16) % 13}))
        optimizer.step()
        optimizer.zero_grad()
    return losses


def resumed():
    model, optimizer = started()
    extra = model.load_checkpoint(FOLDER, optimizer)
    return two_steps(model, optimizer), extra["next_losses"]


def test_it_resumes_with_the_losses_of_the_unbroken_run():
    ((losses, expected),) = run_ranks(resumed, 1)
    assert losses == pytest.approx(expected, rel=1e-5)
