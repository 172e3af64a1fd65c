"""Finds the linears through which a block reads its input, so that tp can treat them as one."""

from torch import nn

from autopar.graph.tracing import Trace
from autopar.models import anatomy
from autopar.models.blocks import Block, is_within, join, relative


def entry_linears(block: Block, layer: nn.Module, layer_path: str, trace: Trace) -> tuple[str, ...]:
    """Lists the linears that a split block calls on its input, by their paths within the block.

    The list is empty if any other op reads that input, or if none of them trains and so needs it in backward.
    """
    path = join(layer_path, block.path)
    call = trace.calls.get(path)
    is_special = block.members or block.handler or block.on_dtensors or block.on_own_tokens
    if is_special or block.kind in ("moe", "mixer") or not (block.splits and call and call.inputs):
        return ()
    hidden, module = call.inputs[0], layer.get_submodule(block.path)
    readers = {
        relative(event.scope, path): trace.calls.get(event.scope)
        for event in trace.recorder.events
        if is_within(event.scope, path) and any(value.storage == hidden.storage for value in event.inputs)
    }
    linears = [module.get_submodule(name) for name in readers]
    is_plain = (
        hidden.shape[:-1] == (trace.batch, trace.seq_len)
        and all(value.storage != hidden.storage for value in (*call.inputs[1:], *call.outputs))
        and all(anatomy.is_linear(linear) and "forward" not in vars(linear) for linear in linears)
        and all(reader and reader.inputs == [hidden] for reader in readers.values())
    )
    return tuple(readers) if is_plain and any(linear.weight.requires_grad for linear in linears) else ()
