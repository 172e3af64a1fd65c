"""Each fused path of attention gives the values and all the gradients of attention with a whole mask."""

import gc
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from autopar.compat import attention_kernels
from autopar.errors import AutoparWarning
from autopar.models import attention, attention_bounds
from autopar.models.attention import Attention, Pattern
from autopar.models.attention_bounds import FLEX_BLOCK, Span
from autopar.models.fused_attention import fused_attention
from autopar.parallel.selective_checkpoint import selective_contexts
from tests.helpers.attention_kernels import on_the_cpu

KEYS = 300
DOCUMENTS = ([1, 140, 1, 30, 128], [290, 10])
CASES = {
    "packed": {"packed": True},
    "window": {"window": 50},
    "chunk": {"chunk": 64},
    "sinks": {"sinks": True},
    "packed window with sinks": {"packed": True, "window": 50, "sinks": True},
    "packed chunks": {"packed": True, "chunk": 64},
    "packed with narrow values": {"packed": True, "widths": (20, 12), "kv_heads": 4},
    "plain": {},
}
FOR_FLEX = {
    "soft-capping in packed windows": {"packed": True, "window": 200, "softcap": 2.0, "widths": (64, 64)},
    "images": {"images": True, "widths": (64, 64)},
}


def positions_of(documents):
    return torch.stack([torch.cat([torch.arange(length) for length in row]) for row in documents])


def drawn(queries, keys=KEYS, device="cpu", dtype=torch.float32, **case):
    """Returns the tensors that get gradients, and the call."""
    torch.manual_seed(0)
    (key_width, value_width), kv_heads = case.get("widths", (16, 16)), case.get("kv_heads", 2)
    shapes = [(2, 4, queries, key_width), (2, kv_heads, keys, key_width), (2, kv_heads, keys, value_width)]
    shapes += [(4,)] * case.get("sinks", 0)
    inputs = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
    call = Attention(Pattern(True, case.get("window"), case.get("chunk")), 0.3, softcap=case.get("softcap"))
    if case.get("packed"):
        call = replace(call, positions=positions_of(DOCUMENTS).to(device))
    if case.get("images"):
        ahead = torch.zeros(2, KEYS, dtype=torch.long, device=device)
        ahead[1, 120:160] = torch.arange(39, -1, -1)
        call = replace(call, look_ahead=ahead, most_ahead=39)
    return inputs, call


def results(inputs, call, attend=attention.attend):
    output = attend(*inputs[:3], replace(call, sinks=inputs[3] if inputs[3:] else None))
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    return output, *torch.autograd.grad(output, inputs, weights)


def assert_as_with_a_whole_mask(found, inputs, call, tolerance=2e-5):
    exact = [tensor.detach().float().requires_grad_() for tensor in inputs]
    for got, wanted in zip(found, results(exact, replace(call, keeps_scores=True)), strict=True):
        assert got.shape == wanted.shape
        assert (got - wanted).abs().max() <= tolerance * wanted.abs().max()


def counting_graphs(graphs):
    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    return torch.compile(attention.attend, backend=backend, fullgraph=True)


@pytest.mark.parametrize("cudnn", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(300, 300), (150, 300), (1, 142), (128, 256)])
@pytest.mark.parametrize("name", CASES)
def test_kernels_give_the_values_and_gradients_of_a_whole_mask(name, queries, keys, cudnn):
    inputs, call = drawn(queries, keys, **CASES[name])
    with on_the_cpu(cudnn) as calls:
        found = results(inputs, call)
    assert_as_with_a_whole_mask(found, inputs, call)
    if cudnn and name in ("plain", "sinks"):
        assert calls == {"cudnn": 1 + (queries < keys)}
    else:  # Only the plainest call is left to SDPA.
        assert calls == ({} if name == "plain" and queries == keys else {"flash": 1})


@pytest.mark.parametrize("name", ["packed window with sinks", "packed with narrow values", "plain"])
def test_the_op_has_the_shapes_and_strides_that_it_promises_a_compiler(name):
    inputs, call = drawn(150, **CASES[name])
    tensors = [tensor.detach().transpose(1, 2).requires_grad_() for tensor in inputs[:3]]
    arguments = (*tensors, call.positions, inputs[3] if inputs[3:] else None, call.pattern.window, None, 0.3)
    checks = ("test_schema", "test_faketensor", "test_autograd_registration")
    with on_the_cpu(cudnn=True):
        assert set(torch.library.opcheck(fused_attention, arguments, test_utils=checks).values()) == {
            "SUCCESS"
        }


def test_other_documents_do_not_compile_a_layer_again():
    graphs = []
    inputs, call = drawn(150, **CASES["packed window with sinks"])
    attend = counting_graphs(graphs)
    with on_the_cpu():
        for documents in (DOCUMENTS, ([100, 100, 100], [300])):
            call = replace(call, positions=positions_of(documents))
            assert_as_with_a_whole_mask(results(inputs, call, attend), inputs, call)
    assert len(graphs) == 1


def test_selective_recomputation_runs_the_kernel_once():
    def attend(*arguments):
        return checkpoint(attention.attend, *arguments, use_reentrant=False, context_fn=selective_contexts)

    inputs, call = drawn(150, **CASES["packed window with sinks"])
    with on_the_cpu() as calls:
        assert_as_with_a_whole_mask(results(inputs, call, attend), inputs, call)
    assert calls == {"flash": 1}


def test_bounds_are_made_once_for_a_micro_batch_and_go_with_it():
    inputs, call = drawn(300, packed=True)
    known = len(attention_bounds._MADE)
    with (
        on_the_cpu(),
        patch.object(attention_bounds, "_look_back", wraps=attention_bounds._look_back) as made,
    ):
        for _ in range(3):
            results(inputs, replace(call, positions=call.positions.detach()))
        assert made.call_count == 1
        call.positions[1] = torch.arange(KEYS)
        assert_as_with_a_whole_mask(results(inputs, call), inputs, call)
        assert made.call_count == 2
        made.reset_mock()
    del call
    gc.collect()
    assert len(attention_bounds._MADE) <= known


@pytest.mark.parametrize(("name", "queries"), list(zip(FOR_FLEX, (150, 300), strict=True)))
def test_a_compiled_layer_gives_flex_attention_the_same_mask_and_scores(name, queries):
    graphs = []
    inputs, call = drawn(queries, **FOR_FLEX[name])
    with on_the_cpu():
        found = results(inputs, call, counting_graphs(graphs))
    assert_as_with_a_whole_mask(found, inputs, call)
    assert len(graphs) == 1 and "higher_order.flex_attention" in graphs[0].code


@pytest.mark.parametrize("queries", [300, 150])
@pytest.mark.parametrize("case", [*FOR_FLEX.values(), {"chunk": 256}])
def test_flex_skips_only_hidden_blocks_and_leaves_only_visible_ones_unmasked(case, queries):
    """Only the generated kernel reads these lists, so the reference form cannot check them."""
    _, call = drawn(queries, **case)
    span = Span(2, queries, KEYS, call.pattern.window, call.pattern.chunk, torch.device("cpu"))
    _, _, *lists = attention_bounds.blocks_of(span, call.positions, call.look_ahead)
    visible = attention._visible(call, KEYS - queries, KEYS, (0, KEYS), span.device).expand(2, 1, -1, -1)
    visible = torch.nn.functional.pad(visible, (0, -KEYS % FLEX_BLOCK, 0, -queries % FLEX_BLOCK))
    seen = visible.unflatten(3, (-1, FLEX_BLOCK)).unflatten(2, (-1, FLEX_BLOCK)).sum((3, 5))
    full = seen == FLEX_BLOCK**2
    partial = (seen > 0) & ~full
    for counts, places, wanted in zip(
        lists[::2], lists[1::2], (partial, full, partial.mT, full.mT), strict=True
    ):
        is_listed = torch.arange(places.shape[3]) < counts[..., None]
        assert torch.equal(torch.zeros_like(is_listed).scatter(3, places.long(), is_listed), wanted)


@pytest.mark.parametrize(
    "case", [FOR_FLEX["images"], {"softcap": 2.0}, {"packed": True, "widths": (200, 200)}]
)
def test_a_call_that_no_kernel_takes_goes_by_blocks(case):
    inputs, call = drawn(300, **case)
    with on_the_cpu() as calls:
        assert_as_with_a_whole_mask(results(inputs, call), inputs, call)
    assert not calls


def test_blocks_of_queries_do_not_split_a_graph():
    graphs = []
    inputs, call = drawn(300, images=True)
    with on_the_cpu():
        assert_as_with_a_whole_mask(results(inputs, call, counting_graphs(graphs)), inputs, call)
    assert len(graphs) == 1 and "flex_attention" not in graphs[0].code


def test_cudnn_is_never_given_a_mask():
    allowed, sdpa = [], torch.nn.functional.scaled_dot_product_attention

    def watched(*args, **kwargs):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return sdpa(*args, **kwargs)

    with on_the_cpu(cudnn=True), patch.object(torch.nn.functional, "scaled_dot_product_attention", watched):
        results(*drawn(300, images=True))
    assert allowed == [False, False] and torch.backends.cuda.cudnn_sdp_enabled()


def test_an_old_cudnn_is_noted_once_and_splits_no_graph():
    graphs = []
    attention._warn_once.cache_clear()
    inputs, call = drawn(128, 128)
    with (
        patch.object(attention_kernels, "_capability", lambda device: (9, 0)),
        patch.object(torch.backends.cuda, "is_flash_attention_available", lambda: False),
        patch.object(torch.backends.cudnn, "version", lambda: 91002),
        pytest.warns(AutoparWarning, match="install cuDNN") as notes,
    ):
        results(inputs, call, counting_graphs(graphs))
        results(inputs, call)
    assert len(graphs) == 1 and [note.category for note in notes].count(AutoparWarning) == 1


def skip_unless_a_gpu(has_kernel):
    if not (torch.cuda.is_available() and has_kernel(torch.device("cuda", 0))):
        pytest.skip("needs a GPU with this kernel")


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "keys"), [(300, 300), (150, 300), (128, 256)])
@pytest.mark.parametrize("name", CASES)
def test_a_gpus_kernels_agree_with_a_whole_mask(name, queries, keys):
    skip_unless_a_gpu(attention_kernels.has_flash)
    inputs, call = drawn(queries, keys, "cuda", torch.bfloat16, **{"widths": (64, 64)} | CASES[name])
    assert_as_with_a_whole_mask(results(inputs, call), inputs, call, tolerance=0.04)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*FOR_FLEX.values(), CASES["packed window with sinks"]])
def test_a_gpus_compiled_kernels_agree_with_a_whole_mask(case):
    skip_unless_a_gpu(attention_kernels.has_flex)
    torch.compiler.reset()
    inputs, call = drawn(300, 300, "cuda", torch.bfloat16, **case)
    found = results(inputs, call, torch.compile(attention.attend, fullgraph=True))
    assert_as_with_a_whole_mask(found, inputs, call, tolerance=0.04)


def test_cudnn_is_not_chosen_where_sdpa_has_none():
    tensors = (tensor.transpose(1, 2) for tensor in drawn(128, 128)[0])
    assert not attention_kernels.chooses_cudnn(*tensors)
