"""The device mesh: pp is outermost, then dp, cp and tp. ep reuses the innermost ranks."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from autopar.errors import InputError
from autopar.parallel.collectives import Axis
from autopar.plan.plan import Plan
from autopar.plan.sharding import state_groups

_groups: WeakKeyDictionary[Any, dict[tuple[int, int, bool], Any]] = WeakKeyDictionary()  # By default group.


@dataclass(frozen=True)
class Mesh:
    device: torch.device
    named: DeviceMesh  # The (pp, dp, cp, tp) mesh that users' hooks and handlers are given.
    states: DeviceMesh  # The (replicate, shard) mesh of FSDP2 for dense parameters.
    expert_states: DeviceMesh  # The same for routed experts.
    pp: Axis
    dp: Axis
    cp: Axis
    tp: Axis
    ep: Axis
    world: Axis


def build_mesh(plan: Plan, device: torch.device) -> Mesh:
    check_world_size(plan, dist.get_world_size())

    # NCCL runs a communicator's calls in order, so cp and ep traffic would wait behind FSDP2's prefetches.
    busy = {(plan.cp_size, plan.tp_size), (plan.ep_size, 1)}

    def group_of(name: str, size: int, stride: int) -> Any:
        return _own_group(
            size, stride, name in ("replicate", "shard") and size > 1 and (size, stride) in busy
        )

    def arranged(**sizes: int) -> DeviceMesh:
        ranks = torch.arange(plan.devices, device="cpu").view(*sizes.values())
        groups = list(map(group_of, sizes, ranks.shape, ranks.stride()))
        return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=tuple(sizes))

    def for_states(on_ep: bool) -> DeviceMesh:
        shards, copies, inner = map(int, state_groups(plan, on_ep))
        return arranged(pp=plan.pp_size, replicate=copies, shard=shards, inner=inner)

    named = arranged(pp=plan.pp_size, dp=plan.dp_size, cp=plan.cp_size, tp=plan.tp_size)
    dense = for_states(False)
    experts = for_states(True) if plan.ep_size > 1 else dense
    return Mesh(
        device=device,
        named=named,
        states=dense["replicate", "shard"],
        expert_states=experts["replicate", "shard"],
        pp=_axis(named, "pp"),
        dp=_axis(named, "dp"),
        cp=_axis(named, "cp"),
        tp=_axis(named, "tp"),
        ep=_axis(experts, "inner") if plan.ep_size > 1 else Axis(None, 1, 0),
        world=Axis(dist.group.WORLD, dist.get_world_size(), dist.get_rank()),
    )


def _own_group(size: int, stride: int, is_second: bool) -> Any:
    """Returns this rank's process group of `size` ranks that lie `stride` apart.

    Each group costs threads or device memory and is never freed, so axes over the same ranks share one.
    With `is_second`, it is another group of those ranks, whose calls do not queue behind the first's.
    """
    known, key = _groups.setdefault(dist.group.WORLD, {}), (size, stride if size > 1 else 1, is_second)
    if key not in known:
        members = torch.arange(dist.get_world_size(), device="cpu").view(-1, *key[:2]).transpose(1, 2)
        known[key] = dist.new_subgroups_by_enumeration(members.reshape(-1, size).tolist())[0]
    return known[key]


def _axis(mesh: DeviceMesh, name: str) -> Axis:
    return Axis(mesh.get_group(name), mesh[name].size(), mesh.get_local_rank(name))


def check_world_size(plan: Plan, world_size: int) -> None:
    if world_size != plan.devices:
        raise InputError(
            f"{world_size} ranks were launched, but the plan needs dp {plan.dp_size} x "
            f"tp {plan.tp_size} x cp {plan.cp_size} x pp {plan.pp_size} = {plan.devices}; "
            "launch that many, or plan for this cluster"
        )
