"""AdamW's moments in int8 and bf16, against torchao and against fp32."""

import pytest
import torch

from autopar.training import narrow_states
from autopar.training.narrow_states import Int8Shard, update_in_chunks, zero_state
from autopar.weights.fill import everything
from autopar.weights.shards import Shard

optim = pytest.importorskip("torchao.optim.subclass_8bit")


def stored(values, is_signed):
    state = Int8Shard.zeros(Shard.whole("w", values), is_signed)
    state.write(everything(values.shape), values)
    return state


def test_int8_gives_torchao_s_values():
    values = torch.rand(8, 512, generator=torch.Generator().manual_seed(0)) + 0.01
    theirs = optim.OptimState8bit.zeros(values.shape, signed=False).copy_(values)
    assert stored(values, False).read(everything(values.shape)).equal(theirs.dequantize())


@pytest.mark.parametrize("shape", [(), (7,), (9, 100), (3, 5, 41)])
def test_int8_is_close_and_stores_what_it_read_unchanged(shape, monkeypatch):
    monkeypatch.setattr(narrow_states, "_CHUNK_ELEMENTS", 256)
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    state = stored(values, True)
    read = state.read(everything(shape))
    assert (read - values).abs().max() <= 0.01 * values.abs().max()
    assert stored(read.contiguous(), True).read(everything(shape)).equal(read)
    if len(shape) > 1:
        block = (slice(1, 3), slice(2, 4), *everything(shape[2:]))
        assert state.read(block).equal(read[block])


def test_a_small_second_moment_does_not_become_zero():
    read = stored(torch.tensor([1.0, 1e-12, 0.0]), False).read((slice(0, 3),))
    assert read[1] > 0 == read[2]


def test_bf16_keeps_changes_that_are_below_its_resolution(monkeypatch):
    monkeypatch.setattr(narrow_states, "_CHUNK_ELEMENTS", 1024)
    shard = Shard.whole("w", torch.ones(64, 64, dtype=torch.bfloat16).t())
    moment = zero_state(shard, "exp_avg_sq", "bf16")
    moment.local.fill_(1)

    def decay(weights, gradient, squares):
        weights.mul_(0.999)
        squares.mul_(0.999)

    for step in range(100):
        update_in_chunks(shard, torch.zeros(64, 64), [moment], decay, str(step))
    for each in (shard, moment):
        assert each.local.float().mean().item() == pytest.approx(0.999**100, rel=0.002)
