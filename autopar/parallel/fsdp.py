"""Data parallelism and mixed precision, both through FSDP2."""

from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
)
from torch.distributed.tensor import DTensor, Shard

from autopar.compat.integer_shards import fully_shard
from autopar.models.blocks import join
from autopar.parallel.pipeline.stages import Stage
from autopar.plan import residency, sharding
from autopar.plan.frozen import skips_fsdp


def apply_fsdp(stage: Stage, dtype: torch.dtype) -> None:
    """Applies `fully_shard` to a stage: to experts on their own mesh, to each layer, and then to the root."""
    blueprint, mesh = stage.runtime.blueprint, stage.runtime.mesh
    plan = blueprint.plan
    is_done = any(isinstance(module, FSDPModule) for module in stage.modules())  # By a parallelize_fn.
    if not is_done and not residency.uses_fsdp(plan, dtype.itemsize, plan.offload):
        return
    reduced = torch.bfloat16 if plan.gradients == "bf16" else torch.float32
    policy = MixedPrecisionPolicy(dtype, reduced, cast_forward_inputs=False)
    ignored = _used_in_place(stage, dtype)
    reshards = not residency.keeps_weights_gathered(plan)
    experts = {
        ref.tensor: parameter
        for layer in (blueprint.layers[index] for index in stage.info.layers)
        for parameter in blueprint.experts.get(layer.kind, ())
        if (ref := stage.refs.get(join(layer.path, parameter.name)))
    }

    def group(module: nn.Module, on_ep: bool = False, reshard: bool = reshards) -> None:
        states = mesh.expert_states if on_ep else mesh.states
        shards = states["shard"].size()

        def placement(tensor: nn.Parameter) -> Shard:
            expert = experts.get(tensor)
            return Shard(int(bool(expert and sharding.shards_second_dim(expert, list(tensor.shape), shards))))

        if not isinstance(module, FSDPModule):
            fully_shard(
                module,
                mesh=states if states["replicate"].size() > 1 else states["shard"],
                reshard_after_forward=reshard,
                shard_placement_fn=placement,
                mp_policy=policy,
                ignored_params=ignored,
                offload_policy=CPUOffloadPolicy(mesh.device.type != "cpu")
                if plan.offload
                else OffloadPolicy(),
            )

    for module in dict.fromkeys(ref.places[0][0] for ref in stage.refs.distinct() if ref.on_ep):
        group(module, on_ep=True)
    for module in [] if is_done else _fsdp_units(stage):
        group(module)
    group(stage, reshard=False)
    for module in fsdp_modules(stage):
        # The loss is already divided by the whole batch's tokens.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
    # A pipeline gathers its weights only once in a run.
    if plan.ep_size > 1 and plan.pp_size == 1 and not is_done:
        _prefetch_by_layer(stage)


def _prefetch_by_layer(stage: Any) -> None:
    """Makes each layer start to gather the next one's weights, its experts' included, in both passes.

    FSDP2's own prefetching relies in forward on a host that runs ahead of the device, which ep's wait for the
    token counts prevents. In backward it looks one group ahead, and a layer with experts has two.
    """
    layers = [fsdp_modules(stage.modules_by_path[layer.path]) for layer in stage.runtime.blueprint.layers]
    layers = [groups for groups in layers if groups]
    for earlier, later in pairwise(layers):
        # The first layer's own experts must not queue behind the second's. For the others this does nothing.
        earlier[0].set_modules_to_forward_prefetch(earlier[1:] + later)
        later[0].set_modules_to_backward_prefetch(earlier)
    stage.set_modules_to_backward_prefetch(layers[-1])


def _used_in_place(stage: Stage, dtype: torch.dtype) -> set[nn.Parameter]:
    """Returns the frozen parameters that need no gathering or cast, of which FSDP2 would only make a copy."""
    mesh, plan = stage.runtime.mesh, stage.runtime.blueprint.plan
    return {
        tensor
        for ref in stage.refs.distinct()
        if type(tensor := ref.tensor) is nn.Parameter
        and not tensor.requires_grad
        and tensor.dtype in (dtype, torch.uint8)
        and skips_fsdp(plan, (mesh.expert_states if ref.on_ep else mesh.states)["shard"].size())
    }


def _fsdp_units(stage: Stage) -> list[nn.Module]:
    """Lists the modules whose weights are gathered together: each layer, and an untied embedding."""
    blueprint, held = stage.runtime.blueprint, set(stage.modules())
    paths = [blueprint.layers[index].path for index in stage.info.layers] + list(blueprint.towers)
    # Backward needs the head's weights at once, so it stays in the root, which keeps them after forward.
    paths += [
        path
        for path in blueprint.vocabulary[:1]
        if all(len(ref.places) == 1 for _, ref in stage.refs.within(path))
    ]
    modules = stage.modules_by_path
    return [modules[path] for path in paths if modules.get(path) in held and stage.refs.within(path)]


def fsdp_modules(stage: nn.Module) -> list[Any]:
    return [module for module in stage.modules() if isinstance(module, FSDPModule)]


def allocate(stage: Stage) -> None:
    """Replaces the stage's meta tensors with uninitialised ones of this rank's shapes."""
    device = stage.runtime.mesh.device
    is_managed = bool(fsdp_modules(stage))
    if is_managed:
        stage.to_empty(device="cpu" if stage.runtime.blueprint.plan.offload else device)
    for ref in stage.refs.distinct():
        tensor = ref.tensor
        if not isinstance(tensor, nn.Parameter):
            ref.put(torch.empty_like(tensor, device=device))
        elif is_managed and not isinstance(tensor, DTensor):  # `to_empty` unties what FSDP2 ignores.
            ref.put(tensor)
        elif not is_managed:
            ref.put(nn.Parameter(torch.empty_like(tensor, device=device), tensor.requires_grad))
