from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from autopar.compat.compiler import keep_graphs_stable
from autopar.models.attention import Attention, Pattern, attend
from autopar.parallel.selective_checkpoint import selective_contexts


class Layer(nn.Module):
    def __init__(self, writes_in_place):
        super().__init__()
        self.linears = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(4))
        self.writes_in_place = writes_in_place

    def forward(self, x):
        for linear in self.linears:
            x = linear(x)
            x = (x.mul_(3) if self.writes_in_place else x * 3).tanh()
        return functional.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True).square()


@pytest.mark.parametrize(("writes_in_place", "recomputed"), [(False, 2), (True, 4)])
def test_every_other_matmul_is_recomputed_and_any_whose_output_was_overwritten(writes_in_place, recomputed):
    torch.manual_seed(0)
    layer, x = Layer(writes_in_place), torch.randn(2, 5, 8, requires_grad=True)
    inputs, found = [x, *layer.parameters()], []
    for output in (layer(x), checkpoint(layer, x, use_reentrant=False, context_fn=selective_contexts)):
        with FlopCounterMode(display=False) as counter:
            output.sum().backward()
        gradients = [tensor.grad for tensor in inputs]
        x.grad = None
        layer.zero_grad()
        found.append((gradients, counter.get_flop_counts()["Global"][torch.ops.aten.mm] / (2 * 10 * 8 * 8)))
    torch.testing.assert_close(found[1][0], found[0][0])
    assert found[1][1] - found[0][1] == recomputed


class AsInductorRuns(torch.autograd.Function):
    """Computes `3 x w` in one buffer, whose second write the dispatcher does not see."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        product = torch.mm(x.detach(), weight, out=torch.empty_like(x))
        product.numpy()[:] *= 3
        return product

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient @ ctx.saved_tensors[0].t(), None


def test_a_part_that_the_model_compiles_itself_may_overwrite_a_matmuls_output():
    def layer(x):
        return AsInductorRuns.apply(x, torch.eye(4)).square().sum()

    x = torch.randn(4, 4, requires_grad=True)
    checkpoint(layer, x, use_reentrant=False, context_fn=selective_contexts).backward()
    torch.testing.assert_close(x.grad, 18 * x.detach())


NEEDS_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_A_GPU)])
def test_compiled_attention_by_blocks_is_recomputed_with_the_same_dropout(device):
    call = Attention(Pattern(window=4), 0.5, dropout=0.5)

    def layer(x):
        return attend(x, x, x, call).square().sum()

    keep_graphs_stable()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    selective = partial(
        checkpoint, compiled, use_reentrant=False, context_fn=partial(selective_contexts, True)
    )
    x, found = torch.randn(1, 2, 16, 8, device=device, requires_grad=True), []
    for run in (compiled, selective):
        torch.manual_seed(0)
        found.append(torch.autograd.grad(run(x), x))
    torch.testing.assert_close(found[1], found[0])
