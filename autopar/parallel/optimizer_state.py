"""The state of a user's `torch.optim` optimizer, by parameter name, so that no plan is part of it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from autopar.errors import InputError
from autopar.parallel.shard_tensor import ShardTensor
from autopar.weights.ranks import on_every_rank
from autopar.weights.shards import Shard, local_of

# These keys of a parameter group say what it holds and which kernels run, and so stay as they are.
_NOT_RESTORED = ("params", "param_names", "foreach", "fused", "capturable")


class OptimizerState:
    """A state with a value for each element of its parameter is stored as shards, and any other whole."""

    def __init__(self, optimizer: Any, parameters: list[tuple[Shard, Any]]) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(f"the optimizer is a {type(optimizer).__name__}, not a torch.optim.Optimizer")
        self._optimizer, shards = optimizer, {id(parameter): shard for shard, parameter in parameters}
        groups = optimizer.param_groups
        if any(id(parameter) not in shards for group in groups for parameter in group["params"]):
            raise InputError(
                "the optimizer has a parameter that is not the model's; "
                "give that an optimizer of its own, and save both in `extra`"
            )
        self._entries = [
            (shards[id(parameter)], parameter, index)
            for index, group in enumerate(groups)
            for parameter in group["params"]
        ]

    def to_save(self) -> tuple[list[Shard], dict[str, Any]]:
        """Returns this rank's shards, and everything else from all ranks. Collective."""
        shards, own = [], {}
        for shard, parameter, group in self._entries:
            state = self._optimizer.state.get(parameter, {})
            sharded = {key: value for key, value in state.items() if _lies_as(value, parameter)}
            shards += [_shard_of(shard, key, value) for key, value in sharded.items()]
            whole = {key: _whole(value) for key, value in state.items() if key not in sharded}
            if shard.is_primary and all(spans and spans[0][0] == 0 for spans in shard.spans):
                dtypes = {key: value.dtype for key, value in sharded.items()}
                own[shard.name] = {"group": group, "sharded": dtypes, "whole": whole}
        groups = [
            {key: _whole(value) for key, value in group.items() if key not in _NOT_RESTORED}
            for group in self._optimizer.param_groups
        ]
        by_name = {name: entry for theirs in on_every_rank(lambda: own) for name, entry in theirs.items()}
        return shards, {"class": type(self._optimizer).__name__, "groups": groups, "parameters": by_name}

    def check(self, saved: dict[str, Any] | None) -> None:
        if saved is None:
            raise InputError("it was saved without an optimizer; leave that argument out")
        found = type(self._optimizer).__name__, len(self._optimizer.param_groups)
        if found != (saved["class"], len(saved["groups"])):
            raise InputError(
                f"it has {saved['class']} with {len(saved['groups'])} parameter groups, "
                f"and this optimizer is {found[0]} with {found[1]}"
            )
        for shard, parameter, group in self._entries:
            if parameter.requires_grad and saved["parameters"].get(shard.name, {}).get("group") != group:
                raise InputError(f"{shard.name} was not in parameter group {group} of its optimizer")

    def allocate(self, saved: dict[str, Any]) -> list[Shard]:
        """Gives the optimizer the saved settings and states, and returns the shards that are to be read."""
        optimizer = self._optimizer
        optimizer.state.clear()  # Otherwise the old states and the new would exist together.
        packed = optimizer.state_dict()
        indices = [index for group in packed["param_groups"] for index in group["params"]]
        entries = [saved["parameters"].get(shard.name, {}) for shard, _, _ in self._entries]
        for index, entry, (_, parameter, _) in zip(indices, entries, self._entries, strict=True):
            state = {key: _beside(parameter, value) for key, value in entry.get("whole", {}).items()}
            for key, dtype in entry.get("sharded", {}).items():
                state[key] = torch.empty_like(parameter.detach(), dtype=dtype)
            if state:
                packed["state"][index] = state
        for group, settings in zip(packed["param_groups"], saved["groups"], strict=True):
            group.update(settings)
        optimizer.load_state_dict(packed)
        return [
            _shard_of(shard, key, optimizer.state[parameter][key])
            for entry, (shard, parameter, _) in zip(entries, self._entries, strict=True)
            for key in entry.get("sharded", {})
        ]


def _shard_of(parameter: Shard, key: str, state: Tensor) -> Shard:
    return replace(parameter, name=f"optimizer.{key}.{parameter.name}", tensor=local_of(state))


def _lies_as(value: Any, parameter: Any) -> bool:
    if not (isinstance(value, Tensor) and value.ndim and value.shape == parameter.shape):
        return False
    if isinstance(parameter, ShardTensor):
        return isinstance(value, ShardTensor) and value.spread.is_split == parameter.spread.is_split
    return getattr(value, "placements", None) == getattr(parameter, "placements", None)


def _whole(value: Any) -> Any:
    value = value.full_tensor() if isinstance(value, ShardTensor | DTensor) else value
    return value.detach().cpu() if isinstance(value, Tensor) else value


def _beside(parameter: Any, value: Any) -> Any:
    """Returns a copy of a whole state that can be computed with beside its parameter."""
    if not isinstance(value, Tensor):
        return value
    if isinstance(parameter, DTensor) and value.ndim:
        return DTensor.from_local(value.clone(), parameter.device_mesh)
    return value.clone()
