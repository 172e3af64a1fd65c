"""Where engine torch can hold a base in nf4, such that every plan has the same quantized values."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from autopar.models.blocks import Segment
from autopar.models.handlers import is_built_in
from autopar.models.nf4 import NF4_BLOCK
from autopar.models.spec import spec_of
from autopar.options import Rule
from autopar.plan.frozen import quantized_names

if TYPE_CHECKING:
    from autopar.plan.workload import Workload

_WAY_OUT = "set training.dtypes.frozen_weights to auto"


def nf4_rules(workload: "Workload") -> Iterator[Rule]:
    job, spec = workload.job, spec_of(workload.job)
    quantized = [
        (layer_type, parameter)
        for layer_type in workload.graph.layer_types
        for parameter in layer_type.parameters
        if parameter.name in quantized_names(layer_type)
    ]
    yield Rule(
        f"nf4 is for the base under training.lora; state that, or {_WAY_OUT}", lambda: bool(job.training.lora)
    )
    yield Rule(
        f"nf4 needs frozen linears with a multiple of {NF4_BLOCK} inputs, and there are none; {_WAY_OUT}",
        lambda: bool(quantized),
    )
    yield Rule(
        f"a ModelSpec's parallelize_fn cannot shard weights in nf4; {_WAY_OUT}",
        lambda: not (spec and spec.parallelize_fn),
    )
    for layer_type, parameter in quantized:
        name, split = parameter.name, parameter.split
        if any(op.matmul and op.matmul.weight == name and op.matmul.number_format for op in layer_type.ops):
            yield Rule(
                f"{name} cannot be both stored in nf4 and multiplied in float8 or another narrow format; "
                f"{_WAY_OUT}, or train in bf16 without that override",
                lambda: False,
            )
        block = next((block for block in layer_type.blocks if block.path == parameter.block), None)
        is_users = block and (block.on_dtensors or (block.handler and not is_built_in(block.handler)))
        if parameter.storage or is_users:
            yield Rule(
                f"an override or a handler places {name}, which is in nf4", lambda tp_size: tp_size == 1
            )
        if split and split.dim == 1:
            if block and block.kind == "mixer":
                yield Rule(f"cp would cut the rows of {name}, which is in nf4", lambda cp_size: cp_size == 1)
            for segment in split.segments:
                yield Rule(
                    f"tp must cut the {segment.size} columns of {name} between nf4's blocks of {NF4_BLOCK}",
                    _keeps_blocks_whole(segment),
                )


def _keeps_blocks_whole(segment: Segment) -> Callable[..., Any]:
    return lambda tp_size: (
        (tp_size == 1) | ((segment.size % (NF4_BLOCK * tp_size) == 0) & (tp_size <= segment.units))
    )
