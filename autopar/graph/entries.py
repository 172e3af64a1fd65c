"""Finds the linears through which a block reads its input, so that tp can treat them as one."""

from torch import nn

from autopar.graph.tracing import Trace
from autopar.models import anatomy
from autopar.models.blocks import Block, is_within, join, relative


def entry_linears(block: Block, layer: nn.Module, layer_path: str, trace: Trace) -> tuple[str, ...]:
    """Lists the linears that a split block calls on its input, by their paths within the block.

    The list is empty if any other op reads that input, or if none of them trains and so needs it in backward.
    Async tp computes these linears and the block's last one in their place, so each must be a plain call.
    """
    path = join(layer_path, block.path)
    call = trace.calls.get(path)
    is_special = block.members or block.handler or block.on_dtensors or block.on_own_tokens
    if is_special or block.kind in ("moe", "mixer") or not (block.splits and call and call.inputs):
        return ()
    hidden, module = call.inputs[0], layer.get_submodule(block.path)
    reads = [
        event
        for event in trace.recorder.events
        if is_within(event.scope, path) and any(value.storage == hidden.storage for value in event.inputs)
    ]
    readers = {relative(event.scope, path): trace.calls.get(event.scope) for event in reads}
    linears = [module.get_submodule(name) for name in readers]
    is_plain = (
        hidden.shape[:-1] == (trace.batch, trace.seq_len)
        and all(value.storage != hidden.storage for value in (*call.inputs[1:], *call.outputs))
        and all(map(_is_plain_linear, (*linears, module.get_submodule(block.output))))
        and all(reader and reader.inputs == [hidden] for reader in readers.values())
        and sum(bool(event.flops) for event in reads) == len(readers)  # None is called twice.
        and all(
            reader and reader.outputs[0].requires_grad == (hidden.requires_grad or _trains(linear))
            for reader, linear in zip(readers.values(), linears, strict=True)
        )
    )
    return tuple(readers) if is_plain and any(linear.weight.requires_grad for linear in linears) else ()


def _is_plain_linear(module: nn.Module) -> bool:
    return anatomy.is_linear(module) and "forward" not in vars(module)


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
