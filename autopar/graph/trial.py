"""Checks a block's tp split with real numbers, without allocating its weight matrices.

Every matmul is replaced by one that returns fixed random values. A rank gets its shard of each
column-parallel output. The split is right if the rank then feeds each row-parallel matmul its shard of
what the unsplit block feeds it.
"""

import copy
from functools import partial
from typing import Any
from unittest.mock import patch
from zlib import crc32

import torch
from torch import Tensor, nn

from autopar.compat.pytorch import storage_id, tree_map
from autopar.graph.tracing import Call
from autopar.models import experts
from autopar.models.anatomy import first_tensor, is_linear, output_dim
from autopar.models.blocks import Block, Split, join
from autopar.models.localize import divide_attrs, local_part
from autopar.models.resizing import resizing

_TOLERANCE = 1e-3  # relative; a wrong layout is off by about 1


def shares_add_up(module: nn.Module, block: Block, call: Call, rank_counts: set[int]) -> bool:
    whole = _Share(block, 1).run(module, call)
    for ranks in rank_counts:
        share = _Share(block, ranks)
        found = share.run(module, call)
        if found.keys() != whole.keys():
            return False
        for name, rows in found.items():
            expected = share.columns_of(whole[name], name) if name else whole[name] / ranks
            if rows.shape != expected.shape or not (rows - expected).norm() <= _TOLERANCE * expected.norm():
                return False
    return True


def _made_up(name: str, shape: tuple[int, ...]) -> Tensor:
    generator = torch.Generator().manual_seed(crc32(name.encode()))
    return torch.empty(shape, dtype=torch.float32, device="cpu").uniform_(-1, 1, generator=generator)


def _real(name: str, leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    if leaf.is_complex():
        return torch.view_as_complex(_made_up(name, (*leaf.shape, 2)))
    if leaf.is_floating_point():
        return _made_up(name, leaf.shape)
    return torch.full(leaf.shape, leaf.dtype == torch.bool, dtype=leaf.dtype, device="cpu")


class _Share:
    """The shard of a block that the last of `ranks` tp ranks holds."""

    def __init__(self, block: Block, ranks: int) -> None:
        self.block, self.ranks = block, ranks
        self.handed: dict[str, Tensor] = {}

    @torch.no_grad()
    def run(self, module: nn.Module, call: Call) -> dict[str, Tensor]:
        """Run the shard, and return the input of each row-parallel weight by name.

        A block whose own result is the partial sum returns that too, under the key "".
        """
        share = copy.deepcopy(module).eval()
        for path, part in share.named_modules():
            self._make_real(path, part)
        divide_attrs(share, self.block, self.ranks)
        args, kwargs = tree_map(partial(_real, "input"), (call.args, call.kwargs))
        with (
            patch.object(experts, "grouped_linear", partial(self._expert_matmul, share)),
            resizing(share, self.block, self.ranks),
        ):
            output = first_tensor(share(*args, **kwargs))
        return self.handed if self.block.output else self.handed | {"": output}

    def columns_of(self, rows: Tensor, weight: str) -> Tensor:
        return local_part(rows, Split(-1, self.block.splits[weight].segments), self.ranks - 1, self.ranks)

    def _make_real(self, path: str, part: Any) -> None:
        if is_linear(part):
            dim = output_dim(part)
            part.forward = partial(self._matmul, join(path, "weight"), dim, part.weight.shape[dim])
            return
        plain = [(name, item) for name, item in vars(part).items() if isinstance(item, Tensor)]
        for name, tensor in (
            *part.named_parameters(recurse=False),
            *part.named_buffers(recurse=False),
            *plain,
        ):
            is_of_experts = bool(path) and path == self.block.experts_path
            if is_of_experts and tensor.ndim == 3:
                continue
            value = _real(join(path, name), tensor)
            if split := self.block.splits.get(join(path, name)):
                value = local_part(value, split, self.ranks - 1, self.ranks)
            elif is_of_experts and name.endswith("bias"):
                value = value / self.ranks  # the ranks add it once between them
            setattr(part, name, nn.Parameter(value, False) if isinstance(tensor, nn.Parameter) else value)

    def _matmul(self, weight: str, outer_dim: int, outer: int, rows: Tensor) -> Tensor:
        result = _made_up(weight, (*rows.shape[:-1], outer))
        if weight not in self.block.splits:
            return result
        if self.block.splits[weight].dim == outer_dim:
            return self.columns_of(result, weight).contiguous()
        self.handed[weight] = rows
        return result / self.ranks

    def _expert_matmul(self, share: nn.Module, rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        stacked = share.get_submodule(self.block.experts_path)
        name = next(name for name, own in stacked.named_parameters() if storage_id(own) == storage_id(weight))
        outer_dim = 2 if stacked.is_transposed else 1
        return self._matmul(join(self.block.experts_path, name), outer_dim, weight.shape[2], rows)
