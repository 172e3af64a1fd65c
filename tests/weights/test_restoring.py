"""Taking a base's own values back for weights that a run holds rounded."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from autopar.weights.restoring import Originals


class Transposing:
    def from_hf(self, state):
        return {key.replace(".matrix", ".weight"): tensor.t() for key, tensor in state.items()}


@pytest.mark.parametrize("adapter", [None, Transposing()])
def test_rounded_values_are_restored_and_changed_ones_stay(tmp_path, adapter):
    model = nn.Sequential(nn.Linear(6, 4, bias=False), nn.Linear(4, 2, bias=False))
    state = model.state_dict()
    renamed = {key.replace(".weight", ".matrix"): tensor.t().contiguous() for key, tensor in state.items()}
    save_file(renamed if adapter else state, tmp_path / "model.safetensors")
    originals, block = Originals(model, tmp_path, adapter, {"1.weight"}), (slice(1, 2), slice(1, 4))
    expected = state["0.weight"][block].clone()
    expected[0, 0] = 5
    assert originals.restore("0.weight", block, expected.bfloat16()).equal(expected)
    assert originals.restore("1.weight", block, torch.zeros(1, 3)).equal(state["1.weight"][block])
