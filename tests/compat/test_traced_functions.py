"""A compiled autograd function has its eager gradients, under every supported release of PyTorch."""

import pytest
import torch

from autopar.compat.traced_functions import keep_gradients_of_traced_functions

ENDINGS = {
    "in place": lambda result: result.add_(1),
    "a cast that changes nothing": lambda result: result.to(result.dtype),
    "already contiguous": lambda result: result.contiguous(),
    "a new tensor": lambda result: result + 1,
}


def weighted_sum(ending):
    class WeightedSum(torch.autograd.Function):
        @staticmethod
        def forward(ctx, left, right):
            return ending(2 * left + 3 * right)

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient, 3 * gradient

    return WeightedSum


def compiled_gradient(function):
    keep_gradients_of_traced_functions()
    torch.compiler.reset()
    rows = torch.ones(4, requires_grad=True)
    torch.compile(function, backend="aot_eager")(rows).sum().backward()
    return rows.grad.tolist()


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_result_keeps_its_gradient(ending):
    function = weighted_sum(ENDINGS[ending])
    assert compiled_gradient(lambda rows: function.apply(rows, 10 * rows)) == [32] * 4


def test_a_tensor_that_is_passed_twice_gets_both_gradients():
    function = weighted_sum(ENDINGS["a new tensor"])
    assert compiled_gradient(lambda rows: function.apply(rows, rows)) == [5] * 4
