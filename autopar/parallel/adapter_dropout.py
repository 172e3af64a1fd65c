"""LoRA's dropout, with masks that follow the sharding of each adapter's input.

The ranks that share a column-parallel linear see one input, and must drop the same elements of it. Within a
tensor-parallel region the default generator differs between them, so each adapter has a seed of its own.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autopar.models.blocks import Block, join, relative
from autopar.models.lora import DOWN, DROPOUT
from autopar.parallel.state import RuntimeState, wrap_forward
from autopar.plan import sharding


def seed_adapter_dropout(layer: nn.Module, blocks: tuple[Block, ...], runtime: RuntimeState) -> None:
    plan = runtime.blueprint.plan
    for site, (path, module) in enumerate(layer.named_modules()):
        if not (path.endswith(DROPOUT) and isinstance(module, nn.Dropout)):
            continue
        block = next((block for block in blocks if block.holds(path)), None)
        if block is None:
            is_tp_shard, is_cp_shard = plan.sequence_parallel, True
        else:
            is_row_wise = join(relative(path.removesuffix(f".{DROPOUT}"), block.host), DOWN) in block.splits
            is_tp_shard = is_row_wise or bool(sharding.routes_own_tokens(plan, block))
            is_cp_shard = is_row_wise or block.kind != "mixer"  # A mixer is given the whole sequence.
        wrap_forward(module, partial(_drop, module, partial(_mask, runtime, site, is_tp_shard, is_cp_shard)))


def _drop(
    module: nn.Dropout, mask: Callable[[Tensor, float], Tensor], _: Callable[..., Tensor], rows: Tensor
) -> Tensor:
    if not (module.training and module.p):
        return rows
    is_dropped = mask(rows, module.p)
    return rows.masked_fill(is_dropped, 0) * (1 / (1 - module.p))


@torch.compiler.disable  # Compiled code would keep one step's seed as a constant.
def _mask(
    runtime: RuntimeState, site: int, is_tp_shard: bool, is_cp_shard: bool, rows: Tensor, share: float
) -> Tensor:
    # A mixer calls its linears once for each packed document.
    runtime.masks_drawn[site] += 1
    seed = runtime.seed_of(
        (site, runtime.masks_drawn[site]), is_tp_shard=is_tp_shard, is_cp_shard=is_cp_shard
    )
    local = rows.to_local() if isinstance(rows, DTensor) else rows
    mask = torch.empty(local.shape, dtype=torch.bool, device=local.device)
    mask.bernoulli_(share, generator=torch.Generator(local.device).manual_seed(seed))
    return DTensor.from_local(mask, rows.device_mesh, rows.placements) if isinstance(rows, DTensor) else mask
