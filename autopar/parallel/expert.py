"""Expert parallelism: each rank holds consecutive experts, and tokens travel to them and back.

Under `ep_overlap` a rank's experts form groups, and one group's rows travel while another group works.
Groups of experts, unlike chunks of tokens, keep each expert's matmul whole and its gradient in one piece.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autopar.models import experts
from autopar.models.blocks import Block, Split, join
from autopar.parallel.async_collectives import AllToAll, Exchange
from autopar.parallel.collectives import Axis
from autopar.parallel.parameter_refs import ParameterRefs
from autopar.plan.sharding import OVERLAPPED_EXPERT_GROUPS


def shard_experts(
    module: nn.Module, block: Block, path: str, refs: ParameterRefs, ep: Axis, overlaps: bool
) -> None:
    """Keeps this rank's experts of an MoE block, and routes the block's tokens through all-to-alls."""
    for _, ref in refs.within(join(path, block.experts_path)):
        ref.cut(Split.plain(0, block.experts, block.experts), ep.rank, ep.size)
        ref.on_ep = True
    routed, groups = module.get_submodule(block.experts_path), OVERLAPPED_EXPERT_GROUPS if overlaps else 1
    experts.run_experts_through(routed, partial(_dispatch, ep, groups))
    if overlaps:
        experts.sort_rows_by(routed, partial(_by_group, ep.size, groups, block.experts // ep.size // groups))


def _by_group(ranks: int, groups: int, group_size: int, chosen: Tensor) -> Tensor:
    """Numbers the experts by group and then by rank, so that each group's rows lie together with no copy."""
    rank, group = chosen // (groups * group_size), chosen // group_size % groups
    return (group * ranks + rank) * group_size + chosen % group_size


@torch.compiler.disable
def _dispatch(ep: Axis, groups: int, module: Any, rows: Tensor, counts: Tensor) -> Tensor:
    """Dispatches rows to their experts' ranks, runs the local experts, and returns the results.

    A rank that receives no rows runs the same steps on empty tensors, so that its backward joins every
    collective.
    """
    leaving, one_each = counts.view(groups, ep.size, -1), [1] * ep.size
    arriving = ep.all_to_all_rows_no_grad(leaving.transpose(0, 1), one_each, one_each).transpose(0, 1)
    # This is the host's only wait for the device.
    sent, received = torch.stack([leaving, arriving]).sum(3).flatten(1).tolist()
    ranks_of = [slice(group * ep.size, (group + 1) * ep.size) for group in range(groups)]
    routes = [AllToAll(ep, sent[ranks], received[ranks]) for ranks in ranks_of]
    exchange = Exchange(rows, routes)
    # Rows arrive by sender, then by expert; the kernel wants them by expert.
    local_experts = torch.arange(arriving.shape[2], device=rows.device).repeat(ep.size)
    for index, group in enumerate(_groups_of(module, groups)):
        own, total = arriving[index], routes[index].arriving_rows
        order = local_experts.repeat_interleave(own.flatten(), output_size=total).argsort(stable=True)
        # Each step replaces the one before, so that no more than two copies of the rows exist at a time.
        moving = exchange.receive(index).index_select(0, order)
        moving = experts.run_experts(group, moving, own.sum(0)).index_select(0, order.argsort())
        exchange.send_back(index, moving)
    return exchange.collect()


def _groups_of(module: Any, groups: int) -> list[Any]:
    if groups == 1:
        return [module]
    parts = {name: weight.chunk(groups) for name, weight in module.named_parameters()}
    return [_ExpertGroup(module, {name: parts[name][index] for name in parts}) for index in range(groups)]


class _ExpertGroup:
    """Stands in for an experts module, with the weights of only some of its experts."""

    def __init__(self, module: Any, weights: dict[str, Tensor]) -> None:
        self._module = module
        vars(self).update(weights)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
