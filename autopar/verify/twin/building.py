"""A job's twin: a model and a plan small enough for a laptop that do all that the real ones do."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from math import lcm
from pathlib import Path
from typing import Any

from autopar.config.files import write_atomically
from autopar.config.job import RANDOM_WEIGHTS, Job
from autopar.config.loading import with_values
from autopar.errors import AutoparError, InputError
from autopar.graph.cache import graph_of
from autopar.graph.records import LayerType, ModelGraph
from autopar.models.blocks import join
from autopar.models.configs import load_config
from autopar.models.images import takes_images
from autopar.models.nf4 import NF4_BLOCK
from autopar.options import registered_options
from autopar.options.option import Option
from autopar.plan.plan import Plan
from autopar.plan.resolving import plan_of
from autopar.plan.workload import Workload, workload_of
from autopar.verify.twin.config import (
    Sizes,
    Tree,
    shrink_config,
    with_every_expert_chosen,
    with_small_images,
    without_noise,
)
from autopar.verify.twin.coverage import coverage, reaches_of
from autopar.verify.twin.overrides import RealMatches
from autopar.verify.twin.plan import MOST_RANKS, Counts, layer_choices, least_degrees, with_layers

# Every rank holds fp32 weights and gradients, beside those of the one process that it is compared with.
MOST_PARAMETERS = 20_000_000
SMALL_PARAMETERS = 2_000_000  # shrinking a config below this would save nothing
_SEQ_LEN, _LONGEST_SEQ_LEN = 32, 256
_MOST_PATCHES = 256
# A GPU picks its 16-bit kernels by shape. So a twin in 16 bits keeps the real heads' width, which takes more
# parameters. Its other widths are aligned as real ones are, and its sequences span several kernel tiles.
_MOST_WIDE_PARAMETERS, _ALIGNMENT, _TILED_SEQ_LEN = 200_000_000, 16, 256
# The twin has too few micro-batches for the first of these options, and has the second as an override.
_NEVER_KEPT = ("pp_micro_batches", "loss_kernel")


class CannotShrinkError(AutoparError):
    """No small job stands for this one, so its plan stays unverified."""


@dataclass(frozen=True)
class Twin:
    job: Job
    covered: list[str]
    not_covered: list[str]


@dataclass(frozen=True)
class Setting:
    """Where and how a twin runs."""

    device: str = "cpu"  # as `cluster.device`
    available_ranks: int = MOST_RANKS
    is_as_run: bool = False  # In the job's precision and with its opt-in options, such as compile.

    def is_in_16_bits(self, job: Job) -> bool:
        return self.is_as_run and job.training.precision != "fp32"


_IN_FP32_ON_CPU = Setting()


def twin_of(job: Job, folder: Path, setting: Setting = _IN_FP32_ON_CPU) -> Twin:
    """Builds the job's twin. Its config, and whatever its job writes, go under `folder`."""
    real = workload_of(job)
    plan, graph, folder = plan_of(real), real.graph, folder.absolute()
    if job.model.name and graph.parameter_count > MOST_PARAMETERS:
        raise CannotShrinkError(
            f"ModelSpec {job.model.name!r} has {graph.parameter_count:,} parameters, over the limit of "
            f"{MOST_PARAMETERS:,}, and no config to shrink; verify the plan on a spec of a smaller size"
        )
    config = None if job.model.name else without_noise(load_config(job.model).to_dict())
    if config is None or graph.parameter_count <= SMALL_PARAMETERS:
        twin_job = _as_it_is(real, plan, config, folder, setting)
        return Twin(twin_job, *coverage(real, workload_of(twin_job)))
    if setting.is_in_16_bits(job):
        with suppress(CannotShrinkError):
            twin_job = _shrunk(real, plan, config, folder, setting, keeps_head_width=True)
            covered, not_covered = coverage(real, workload_of(twin_job))
            return Twin(twin_job, [*covered, "attention heads of the real width"], not_covered)
    twin_job = _shrunk(real, plan, config, folder, setting)
    covered, not_covered = coverage(real, workload_of(twin_job))
    narrow = ["the kernels for heads of the real width"] if setting.is_in_16_bits(job) else []
    return Twin(twin_job, covered, not_covered + narrow)


def without_routing_ties(twin: Job) -> Job | None:
    """Returns the twin with every expert chosen, or None if it has no experts or no config that says so.

    In 16 bits, rounding sends some tokens to other experts, which moves gradients as much as a fault would.
    """
    if twin.model.name or not any(block.kind == "moe" for block in graph_of(twin).blocks):
        return None
    path = Path(str(twin.model.pretrained_model_name_or_path))
    config, path = with_every_expert_chosen(json.loads(path.read_text())), path.with_stem("every-expert")
    write_atomically(path, json.dumps(config, indent=1))
    job = with_values(twin, {"model.pretrained_model_name_or_path": str(path)})
    with suppress(InputError):
        plan_of(workload_of(job))
        if all(block.top_k == block.experts for block in graph_of(job).blocks if block.kind == "moe"):
            return job
    return None


def _as_it_is(real: Workload, plan: Plan, config: Tree | None, folder: Path, setting: Setting) -> Job:
    outline, _ = _degrees(plan, real.graph, setting, can_shrink=False)
    twin_plan = with_layers(plan, outline, tuple(range(len(real.graph.layers))))
    # The model's own code may be built for no more than the real length, or, without token ids, for no other.
    seq_len = (
        min(_seq_len(real, real.graph, twin_plan, setting), real.seq_len)
        if real.graph.takes_token_ids
        else real.seq_len
    )
    return with_values(_job(real.job, twin_plan, config, folder, setting), {"training.seq_len": seq_len})


def _shrunk(
    real: Workload, plan: Plan, config: Tree, folder: Path, setting: Setting, keeps_head_width: bool = False
) -> Job:
    outline, counts = _degrees(plan, real.graph, setting, can_shrink=True)
    most_parameters = _MOST_WIDE_PARAMETERS if keeps_head_width else MOST_PARAMETERS
    faults, matches = [], RealMatches(real)
    for kept in layer_choices(plan, outline, real.graph, matches.by_layer()):
        twin_plan = with_layers(plan, outline, kept)
        sizes = _sizes(real, plan, twin_plan, counts, kept)
        if setting.is_in_16_bits(real.job):
            sizes = replace(sizes, keeps_head_width=keeps_head_width, most_tokens=_TILED_SEQ_LEN)
        if keeps_head_width:
            sizes = replace(sizes, block=max(sizes.block, _ALIGNMENT))
        small = shrink_config(config, sizes)
        carried = {"training.freeze": _freeze_patterns(real, kept), "plan_overrides": matches.for_twin(kept)}
        job = with_values(_job(real.job, twin_plan, small, folder, setting), carried)
        try:
            graph = graph_of(job)
            if not (fault := _difference(real.graph, graph, kept, most_parameters)):
                job = with_values(job, {"training.seq_len": _seq_len(real, graph, twin_plan, setting)})
                plan_of(workload_of(job))
                return job
        except InputError as error:
            fault = str(error)
        faults.append(fault)
    raise CannotShrinkError(f"this {real.graph.model_type} config does not shrink faithfully: {faults[-1]}")


def _degrees(plan: Plan, graph: ModelGraph, setting: Setting, *, can_shrink: bool) -> tuple[Plan, Counts]:
    if found := least_degrees(plan, graph, can_shrink=can_shrink, available=setting.available_ranks):
        return found
    raise CannotShrinkError(f"no plan of at most {MOST_RANKS} ranks has every dimension of {plan.describe()}")


def _sizes(real: Workload, plan: Plan, twin_plan: Plan, counts: Counts, kept: tuple[int, ...]) -> Sizes:
    graph = real.graph
    is_grouped = any(0 < block.kv_heads < block.heads for block in graph.blocks)
    # Two heads on a rank show a wrong order that one would hide.
    heads = max(2 * twin_plan.tp_size * twin_plan.cp_size, 2 * counts.kv_heads * is_grouped, 4)
    return Sizes(
        heads=heads,
        # The config may group its queries where the graph does not show it.
        kv_heads=counts.kv_heads if is_grouped else heads // 2,
        mixer_groups=counts.mixer_groups or 4,
        experts=max(2 * twin_plan.ep_size, 8),
        vocab_size=136 if plan.tp_size > 1 and graph.vocab_size % plan.tp_size == 0 else 131,
        layers=kept,
        real_layers=len(graph.layers),
        real_vocab_size=graph.vocab_size,
        real_seq_len=real.seq_len,
        block=NF4_BLOCK if real.job.training.dtypes.frozen_weights == "nf4" else 1,
        tp_size=twin_plan.tp_size,
    )


def _job(job: Job, plan: Plan, config: Tree | None, folder: Path, setting: Setting) -> Job:
    # Twice the pipeline's ranks suits every schedule, and brings each to its steady state.
    micro_batches = 2 * plan.pp_size
    opt_in = {option: option.plain for option in registered_options() if not _is_kept(option, job, setting)}
    plan = plan.changed(**{option.name: plain for option, plain in opt_in.items()})
    values: dict[str, Any] = {option.key: None for option in opt_in} | {
        "engine": "torch",
        "cluster": {"device": setting.device, "nodes": 1, "devices_per_node": plan.devices},
        "data": None,
        "model.weights": RANDOM_WEIGHTS,
        "model.revision": None,
        "training.precision": job.training.precision if setting.is_as_run else "fp32",
        "training.global_batch_size": plan.dp_size * plan.micro_batch_size * micro_batches,
        "training.output_dir": str(folder / "out"),
    }
    if config is not None:
        if takes_images(job):  # The twin's rows have images of its own choosing, for which there is room.
            config, values["training.vision_tokens"] = with_small_images(config), _MOST_PATCHES
        path = folder / "twin-config.json"
        write_atomically(path, json.dumps(config, indent=1))
        values |= {"model.pretrained_model_name_or_path": str(path), "model.config_overrides": None}
    return with_values(job, values | plan.job_values())


def _is_kept(option: Option, job: Job, setting: Setting) -> bool:
    """An opt-in option changes numbers or needs software that may be absent, so most twins go without."""
    if not option.opt_in:
        return True
    if option.key.startswith("training.dtypes."):
        return setting.is_in_16_bits(job)
    return setting.is_as_run and option.name not in _NEVER_KEPT


def _seq_len(real: Workload, graph: ModelGraph, plan: Plan, setting: Setting) -> int:
    """Picks a length above each scan's chunk, and above each window that the real sequence exceeds."""
    passed = [
        length
        for name, length in reaches_of(graph).items()
        if length < _LONGEST_SEQ_LEN and (name == "scan" or reaches_of(real.graph)[name] < real.seq_len)
    ]
    step = lcm(2 * plan.cp_size * plan.tp_size, 8)
    tiled = min(real.seq_len, _TILED_SEQ_LEN) if setting.is_in_16_bits(real.job) else 0
    return -(-max([_SEQ_LEN, tiled, *(length + 8 for length in passed)]) // step) * step


def _freeze_patterns(real: Workload, kept: tuple[int, ...]) -> list[str]:
    """Carries `training.freeze` over. A pattern that picks layers by number becomes a list of names."""
    graph = real.graph
    names = {p.name: p.name for p in graph.embedding.parameters + graph.head.parameters}
    pairs = [(graph.layers[place], graph.layers[layer]) for place, layer in enumerate(kept)]
    pairs += [(layer, layer) for layer in graph.towers if layer.path.endswith(".0")]
    for twin, layer in pairs:
        names |= {
            join(twin.path, p.name): join(layer.path, p.name) for p in graph.layer_type(layer.kind).parameters
        }
    patterns = []
    for pattern in real.job.training.freeze:
        frozen = [name for name in names if _matches(names[name], pattern)]
        is_same = frozen and frozen == [name for name in names if _matches(name, pattern)]
        patterns += [pattern] if is_same else frozen
    return patterns


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _difference(
    real: ModelGraph, twin: ModelGraph, kept: tuple[int, ...], most_parameters: int
) -> str | None:
    """Says how the twin's graph differs from the real one in anything but size, or returns None."""
    if twin.parameter_count > most_parameters:
        return f"it keeps {twin.parameter_count:,} parameters, over the limit of {most_parameters:,}"
    if len(twin.layers) != len(kept):
        return f"it has {len(twin.layers)} layers where {len(kept)} were meant"
    pairs = [(real.embedding, twin.embedding), (real.head, twin.head)]
    pairs += [
        (real.layer_type(real.layers[layer].kind), twin.layer_type(own.kind))
        for layer, own in zip(kept, twin.layers, strict=True)
    ]
    for wanted, found in pairs:
        if changed := _features(wanted) ^ _features(found):
            return f"in its {wanted.name} part, only one of the two has {min(changed)}"
    if changed := real.unsupported.keys() ^ twin.unsupported.keys():
        axis = min(changed)
        return f"only one of the two refuses {axis}, because {(real.unsupported | twin.unsupported)[axis]}"
    if real.attention != twin.attention:
        return f"its attention is {twin.attention}, not {real.attention}"
    return None


def _features(kind: LayerType) -> set[str]:
    """Lists every property of a layer type that the runtime treats specially, apart from its sizes."""
    features = {
        f"{p.name} ({p.role}{', frozen' * (not p.trainable)}{', tied' * bool(p.tied_to)}"
        f"{f', split in {len(p.split.segments)} along dim {p.split.dim}' if p.split else ''})"
        for p in kind.parameters
    }
    for block in kind.blocks:
        features.add(f"the {'split' if block.splits else 'whole'} {block.kind} {block.path}")
        quirks = {
            "grouped queries": 0 < block.kv_heads < block.heads,
            "several experts for a token": block.top_k > 1,
            "stacked experts": block.experts_path,
            f"handler {block.handler}": block.handler,
        }
        features |= {f"{quirk} in {block.path}" for quirk, applies in quirks.items() if applies}
    for op in kind.ops:
        if op.core:
            flags = ("causal", "window", "chunk", "alters_scores")
            features.add(f"{op.kind} ({', '.join(flag for flag in flags if getattr(op.core, flag))})")
        elif op.fusion == "rotary":
            features.add("rotary positions")
    return features
