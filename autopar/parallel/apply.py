"""Applying a plan to a model: tp, cp and ep first, then compilation and checkpointing, then FSDP2."""

import copy
import os
from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from autopar.compat.hugging_face import is_transformers
from autopar.compat.traced_functions import keep_gradients_of_traced_functions
from autopar.config.job import Job
from autopar.config.launcher import export_torch_variables
from autopar.config.overrides import PlanOverride
from autopar.data.patches import with_images
from autopar.errors import InputError
from autopar.hardware.catalog import catalog_name
from autopar.models.blocks import is_within, join
from autopar.models.build import DTYPES, build_model, use_kernels
from autopar.models.images import takes_images
from autopar.models.lora import is_adapter
from autopar.models.spec import ModelSpec, spec_of
from autopar.parallel.activation_checkpoint import apply_recompute_policy, checkpoint_fallback_scans
from autopar.parallel.adapter_dropout import seed_adapter_dropout
from autopar.parallel.balance import Balancer, balance_coefficient
from autopar.parallel.blueprint import Blueprint, blueprint_of
from autopar.parallel.compiling import compile_layer, compile_moe
from autopar.parallel.context import route_attention
from autopar.parallel.expert import shard_experts
from autopar.parallel.frozen import multiply_in_nf4, narrow_parameters, pack
from autopar.parallel.fsdp import allocate, apply_fsdp
from autopar.parallel.internals import ModelInternals
from autopar.parallel.mesh import build_mesh
from autopar.parallel.model import ParallelModel, internals_of
from autopar.parallel.modifying import modify
from autopar.parallel.module_checkpoint import checkpoint_modules
from autopar.parallel.parameter_refs import ParameterRefs
from autopar.parallel.pipeline.deferral import defer_weight_gradients
from autopar.parallel.pipeline.stages import Stage, StageInfo
from autopar.parallel.reference import Reference
from autopar.parallel.scans import warn_of_missing_kernels
from autopar.parallel.state import RuntimeState, wrap_forward
from autopar.parallel.tensor.placement import Views, place
from autopar.parallel.tensor.regions import Region
from autopar.parallel.tensor.vocabulary import shard_vocabulary
from autopar.parallel.towers import feed_images
from autopar.plan.plan import Plan
from autopar.plan.recomputing import is_compiled
from autopar.plan.residency import defers_weight_gradients
from autopar.plan.workload import workload_of
from autopar.weights.initial import copy_from, initialise
from autopar.weights.lora import initialise_adapters
from autopar.weights.pretrained import load_pretrained, weights_folder


def parallelize(job: Job, model: nn.Module | None = None) -> ParallelModel:
    """Apply the job's plan on this rank. Every rank calls it, under a launcher or in a process group.

    The weights are `model`'s on rank 0 if it is given; else the pretrained ones, where the job names
    a folder or hub id that has them; else fresh ones.
    """
    blueprint = blueprint_of(workload_of(job), in_own_loop=True)
    join_launcher(job, blueprint.plan)
    parallel = build_parallel_model(job, blueprint)
    fill(parallel, model)
    if job.training.reference_model:
        internals_of(parallel).reference = Reference(internals_of(parallel).shards)
    return parallel


def device_type(job: Job) -> str:
    if catalog_name(job.cluster.device) == "cpu":
        return "cpu"
    if not torch.cuda.is_available():
        raise InputError(
            f"cluster.device is {job.cluster.device}, but this machine has no GPU that PyTorch can use; "
            "run on the cluster, or try the job here with --set cluster.device=cpu"
        )
    return "cuda"


def join_launcher(job: Job, plan: Plan) -> None:
    """Selects this rank's GPU and starts the default process group, unless the caller has started one."""
    is_cpu = device_type(job) == "cpu"
    if dist.is_initialized():
        # A caller who chose no device would have every rank on the first, which NCCL refuses.
        if not is_cpu and not torch.cuda.is_initialized():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        return
    export_torch_variables()
    if not is_cpu:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    alone = {} if "WORLD_SIZE" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    # Offloaded shards lie on the host, where the caller's own collectives on them need gloo.
    on_gpus = "cpu:gloo,cuda:nccl" if plan.offload else "nccl"
    dist.init_process_group("gloo" if is_cpu else on_gpus, **alone)  # type: ignore[arg-type]


def build_parallel_model(job: Job, blueprint: Blueprint) -> ParallelModel:
    """Builds this rank's stages under the plan. Their shards are allocated, but have no values yet."""
    keep_gradients_of_traced_functions()  # Even without `compile`, a model may compile its own parts.
    job, plan, is_cpu = with_images(job), blueprint.plan, device_type(job) == "cpu"
    mesh = build_mesh(
        plan, torch.device("cpu") if is_cpu else torch.device("cuda", torch.cuda.current_device())
    )
    with torch.device("meta"):
        skeleton = build_model(job).to("meta")
    if job.cluster.scan_kernels and not is_cpu:
        warn_of_missing_kernels(skeleton)
    runtime = RuntimeState(blueprint, mesh, job.training.seed)
    balancer = Balancer(runtime)
    infos = [
        StageInfo(index, plan.schedule.stages, plan.layers_in(index))
        for index in plan.schedule.stages_by_rank[mesh.pp.rank].tolist()
    ]
    stages = [_build_stage(job, copy.deepcopy(skeleton), info, runtime, balancer) for info in infos]
    return ParallelModel(ModelInternals(job, skeleton, stages), balancer)


def _build_stage(
    job: Job, model: nn.Module, info: StageInfo, runtime: RuntimeState, balancer: Balancer
) -> Stage:
    """Turns a copy of the meta model into one pipeline stage, with every kind of parallelism applied."""
    blueprint, spec, dtype = runtime.blueprint, spec_of(job), DTYPES[job.training.precision]
    coefficient = balance_coefficient(model)
    if is_transformers(model):
        use_kernels(model, blueprint.attention)
    moved = modify(model, job, tuple(map(PlanOverride.model_validate, blueprint.overrides)))
    stage = Stage(model, info, ParameterRefs(model, moved), runtime)
    has_own_cut = not _cut_by_hook(stage, spec, job)
    if has_own_cut and info.count > 1:
        stage.drop_foreign_parts(dtype)
    if job.training.dtypes.frozen_weights != "fp32":
        narrow_parameters(stage, dtype, are_trained=False)
    if blueprint.plan.master_weights == "none":
        narrow_parameters(stage, dtype, are_trained=True)
    quantized = multiply_in_nf4(stage, dtype)
    if defers_weight_gradients(blueprint.plan):
        defer_weight_gradients(stage, runtime)
    if spec and spec.parallelize_fn:
        stage.model = spec.parallelize_fn(stage.model, runtime.mesh.named, job) or stage.model
    else:
        shard_vocabulary(stage)
        _store_as_stated(stage, "", "", blueprint.vocabulary, gradient_is_partial=False)
    for index in info.layers:
        _split_layer(stage, index, job, balancer, coefficient, is_hooked=bool(spec and spec.parallelize_fn))
    pack(quantized)
    apply_fsdp(stage, dtype)
    if has_own_cut:
        stage.watch_boundaries()
    if takes_images(job):
        feed_images(stage)
    allocate(stage)
    return stage


def _split_layer(
    stage: Stage, index: int, job: Job, balancer: Balancer, coefficient: float, is_hooked: bool
) -> None:
    """Applies ep, tp, cp, compilation and activation checkpointing to one layer.

    With `is_hooked`, a ModelSpec's `parallelize_fn` has sharded the layer's parameters already.
    """
    runtime = stage.runtime
    plan, layer = runtime.blueprint.plan, runtime.blueprint.layers[index]
    module = stage.modules_by_path[layer.path]
    for _, ref in stage.refs.within(layer.path):
        ref.is_partial = plan.sequence_parallel
    for site, block in enumerate(runtime.blueprint.blocks[layer.kind]):
        part, path = module.get_submodule(block.host), join(layer.path, block.host)
        if block.kind == "moe" and plan.compile and is_compiled(block):
            compile_moe(part, block, plan)
        if block.kind == "moe":
            balancer.watch(part, block, coefficient)
        if block.kind == "mixer" and (checkpointed := checkpoint_fallback_scans(part)):
            wrap_forward(part, checkpointed)
        if is_hooked:
            continue
        if block.kind == "moe" and plan.ep_size > 1:
            shard_experts(part, block, path, stage.refs, runtime.mesh.ep, plan.ep_overlap)
        Region(part, block, runtime, site).apply(
            stage.refs, path, runtime.blueprint.storage.get(layer.kind, {})
        )
    if not is_hooked:
        paths = [path for block in runtime.blueprint.blocks[layer.kind] for path in block.modules]
        _store_as_stated(stage, layer.kind, layer.path, paths, gradient_is_partial=plan.sequence_parallel)
    seed_adapter_dropout(module, runtime.blueprint.blocks[layer.kind], runtime)
    route_attention(module, layer.kind, runtime, keeps_scores=job.model.attn_implementation == "eager")
    checkpoint_modules(module, index, runtime)
    if plan.compile:
        compile_layer(module, runtime.blueprint.blocks[layer.kind], index, plan)
    apply_recompute_policy(module, index, runtime)


def _store_as_stated(
    stage: Stage, kind: str, prefix: str, placed: Sequence[str], *, gradient_is_partial: bool
) -> None:
    """Shards parameters over tp as plan overrides state, outside the modules that are `placed` already."""
    for name, storage in stage.runtime.blueprint.storage.get(kind, {}).items():
        ref, views = stage.refs.get(join(prefix, name)), Views()
        if ref and not any(is_within(name, path) for path in placed):
            place(ref, views, stage.runtime.mesh.tp, None, storage, gradient_is_partial=gradient_is_partial)
            views.show_during(stage.refs.place_of[join(prefix, name)][0])


def _cut_by_hook(stage: Stage, spec: ModelSpec | None, job: Job) -> bool:
    """Lets a ModelSpec's `pipelining_fn` build the stage. Returns whether it did."""
    if not (spec and spec.pipelining_fn and stage.info.count > 1):
        return False
    part = spec.pipelining_fn(stage.model, stage.info, job)
    if not isinstance(part, nn.Module):
        raise InputError(f"ModelSpec {spec.name!r}: pipelining_fn must return the stage as an nn.Module")
    stage.adopt(part)
    return True


def fill(parallel: ParallelModel, model: nn.Module | None = None) -> None:
    """Gives the shards their values: from `model` on rank 0, from pretrained weights, or freshly drawn."""
    internals = internals_of(parallel)
    job, skeleton = internals.job, internals.skeleton
    shards = [shard for shard in internals.shards if not is_adapter(shard.name)]
    spec, build = spec_of(job), partial(build_model, job)
    if model is not None:
        copy_from(model, shards)
    elif folder := weights_folder(job):
        load_pretrained(skeleton, shards, folder, spec and spec.state_dict_adapter, build=build)
        internals.pretrained = folder
    else:
        initialise(skeleton, shards, job.training.seed, build=build)
    initialise_adapters(internals.shards, job.training.seed)
