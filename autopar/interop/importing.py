"""Recognising a file's format, and making a job of what its parser found."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from math import prod
from pathlib import Path
from typing import Any

from autopar.config.device_names import is_lone_card
from autopar.config.files import parse_yaml, read_bytes
from autopar.config.job import MAX_DEVICES, ClusterSection, Job, ModelSection
from autopar.config.loading import load_job, with_values
from autopar.config.validation import validate
from autopar.errors import InputError
from autopar.graph.no_decay import ROLES, matching_names
from autopar.hardware.catalog import hardware_of
from autopar.interop import (
    from_axolotl,
    from_hyper_parallel,
    from_megatron,
    from_mindformers,
    from_torchtitan,
)
from autopar.interop.draft import Draft, Parser
from autopar.interop.fields import count_of, layer_count, stated
from autopar.interop.leftovers import sort_unread
from autopar.interop.shapes import COUNTS, config_of, model_section, shape_count
from autopar.interop.target import CLUSTER_COMMENT
from autopar.plan.resolving import plan_of
from autopar.plan.workload import workload_of

PARSERS: tuple[Parser, ...] = (
    from_axolotl,
    from_mindformers,
    from_hyper_parallel,
    from_torchtitan,
    from_megatron,
)
_ASSUMED_DEVICE, _ASSUMED_NODE = "h100-sxm-80gb", 8
_BATCH = "training.global_batch_size"
_SECTIONS = (
    "model",
    "model.config_overrides",
    "cluster",
    "training",
    "training.dtypes",
    "training.lora",
    "data",
    "optimizer",
    "accelerator",
)
_MAX_CHARACTERS = 128 << 10  # published configs stay under 40 KiB


@dataclass(frozen=True)
class Imported:
    format: str
    job: Job
    notes: list[str]  # what was assumed or changed
    ignored: list[str]  # The file's settings that have no place in the job, and are known to be harmless.


def import_job(path: Path, sets: Iterable[str] = (), function: str | None = None) -> Imported:
    """Read another trainer's config into a job, and check that its plan is legal and so can be priced."""
    sets = list(sets)
    imported = read_job(path, sets, function)
    try:
        workload = workload_of(imported.job)
        plan_of(workload)
    except InputError as error:
        raise InputError(f"{path} cannot be priced as it stands: {error} Change it with --set.") from None
    if "no_decay" in _section(_given(sets), "optimizer"):
        return imported
    # Another trainer lets a keyword match nothing, which in a job would be an error.
    entries = imported.job.optimizer.no_decay
    kept = [entry for entry in entries if matching_names(workload.graph, entry)]
    if len(kept) == len(entries) or (kept and set(entries) - set(kept) <= set(ROLES)):
        return imported
    return replace(imported, job=with_values(imported.job, {"optimizer.no_decay": kept}))


def read_job(path: Path, sets: Iterable[str] = (), function: str | None = None) -> Imported:
    text, sets = _as_typed(_text_of(path)), list(sets)
    if len(text) > _MAX_CHARACTERS:
        raise InputError(f"the config {path} is over the limit of {_MAX_CHARACTERS >> 10} KiB")
    if not text.strip():
        raise InputError(f"the config {path} is empty")
    parser = next((parser for parser in PARSERS if parser.recognises(text)), None)
    if parser is None:
        raise InputError(f"{path} is in none of these formats: {', '.join(known.NAME for known in PARSERS)}")
    try:
        draft = parser.parse(text, function, _given(sets))
        job = _job(draft, _exported_cluster(text), path.parent, sets)
        ignored, warnings = sort_unread(draft.fields, parser.NAME)
    except InputError as error:
        raise InputError(f"{path}, read as {parser.NAME}: {error}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None
    return Imported(parser.NAME, job, draft.notes + warnings, ignored)


def _text_of(path: Path) -> str:
    raw = read_bytes(path, "config")
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise InputError(f"the config {path} is not text at byte {error.start}; save it as UTF-8") from None


def _as_typed(text: str) -> str:
    """Remove what Windows or a web page adds: carriage returns, code fences and no-break spaces."""
    text = re.sub(r"(?m)^```\w*$", "", re.sub(r"\r\n?", "\n", text))
    return re.sub(r"(?<=[:=])\xa0", " ", text)


def _exported_cluster(text: str) -> dict[str, Any]:
    line = re.search(rf"(?m)^# {re.escape(CLUSTER_COMMENT)}(\{{.*)", text)
    try:
        return json.loads(line[1]) if line else {}
    except ValueError:
        raise InputError(
            f"the comment `{CLUSTER_COMMENT.strip()}` is not JSON; correct or delete it"
        ) from None


def _job(draft: Draft, exported: dict[str, Any], folder: Path, sets: list[str]) -> Job:
    """Make a job of the draft. The values of `--set` are applied last, and so win."""
    given = draft.given
    _take_given(draft)
    chosen = given.get("model.pretrained_model_name_or_path", given.get("model.model_name_or_path"))
    if isinstance(chosen, str) and Path(chosen).exists():
        chosen = str(Path(chosen).absolute())
    others = prod(count_of(key, draft.plan.get(key) or 1) for key in ("tp_size", "cp_size", "pp_size"))
    cluster = _cluster(draft, exported, _section(given, "cluster"), others)
    dp_size = max(validate(ClusterSection, cluster, "cluster").devices // others, 1)
    model = model_section(draft, folder, chosen) | draft.model
    training = _training(draft, dp_size, others)
    _settle_by_layer(draft, model)
    plan = _plan(draft, dp_size, training)
    tree = {
        "model": model,
        "cluster": cluster,
        "engine": draft.engine,
        "training": training,
        "optimizer": draft.optimizer,
        **({"data": draft.data} if draft.data else {}),
        "accelerator": plan,
        "plan_overrides": draft.plan_overrides or None,
    }
    return _with_memory_cap(_with_trainers_steps(load_job(tree, sets), draft, training), draft)


def _take_given(draft: Draft) -> None:
    """Put into the draft those values of `--set` from which other settings follow."""
    given = draft.given
    for key, reason in draft.undecided.items():
        if key not in given:
            raise InputError(reason)
    if _section(given, "optimizer").keys() & {"warmup_steps", "warmup_ratio"}:
        draft.set_warmup_ratio(0, math.ceil)  # The user's warm-up replaces the file's, in either form.
    for name, value in _section(given, "model.config_overrides").items():
        if name in COUNTS and value is not None:
            draft.shape[name] = shape_count(name, f"model.config_overrides.{name}", value)
    draft.plan |= _section(given, "accelerator")
    for key, value in draft.plan.items():
        if callable(value) and f"accelerator.{key}" in given:  # The user has left it open.
            draft.plan[key] = None


def _training(draft: Draft, dp_size: int, others: int) -> dict[str, Any]:
    """Return the job's `training` section. `others` is tp x cp x pp."""
    training = stated(**draft.training)
    if draft.replica_batch and "global_batch_size" not in training:
        own_dp_size = max(draft.devices // others, 1) if draft.devices else dp_size
        training["global_batch_size"] = draft.replica_batch * own_dp_size
    for key in ("seq_len", "global_batch_size"):
        if key not in training and f"training.{key}" not in draft.given:
            raise InputError(f"it does not state {key}; add --set training.{key}=N")
    return training


def _plan(draft: Draft, dp_size: int, training: dict[str, Any]) -> dict[str, Any]:
    """Return the job's `accelerator` section, with the options that follow from dp."""
    given = draft.given
    plan = {"dp_size": dp_size} | stated(**draft.plan)
    run_batch = dp_size * training.get("micro_batch_size", 1) * (draft.run_length or 0)
    if run_batch and run_batch < count_of("the batch", given.get(_BATCH) or training["global_batch_size"]):
        plan.setdefault("pp_micro_batches", draft.run_length)
    if draft.copies and "dp_shard_size" not in plan:
        if dp_size % draft.copies:
            raise InputError(
                f"its {draft.copies} copies of the states do not divide dp {dp_size}; set cluster.nodes"
            )
        plan["dp_shard_size"] = dp_size // draft.copies if plan.get("zero_stage") else 1
    return plan


def _with_trainers_steps(job: Job, draft: Draft, training: dict[str, Any]) -> Job:
    """Note a number of steps that is only assumed, or else round the warm-up as the file's trainer does."""
    if job.training.epochs:
        return job
    if "steps" not in training | _section(draft.given, "training"):
        draft.notes.append(
            f"the file states no number of steps; {job.training.steps:,} are assumed (--set training.steps=N)"
        )
    elif ratio := draft.optimizer.get("warmup_ratio"):
        steps = job.training.steps
        if (own := draft.round_warmup(ratio * steps)) != job.optimizer.warmup_of(steps):
            job = with_values(job, {"optimizer.warmup_ratio": None, "optimizer.warmup_steps": own})
    return job


def _given(sets: list[str]) -> dict[str, Any]:
    """The values of `--set` by dotted key. A section that is set whole is listed key by key as well."""
    given: dict[str, Any] = {}

    def add(key: str, value: Any) -> None:
        given[key] = value
        if isinstance(value, dict) and key in _SECTIONS:
            for name, inner in value.items():
                add(f"{key}.{name}", inner)

    for key, _, value in (text.partition("=") for text in sets):
        add(key.strip(), parse_yaml(value, f"--set {key}"))
    return given


def _with_memory_cap(job: Job, draft: Draft) -> Job:
    """The cap holds on the file's own device, unless the user states the memory."""
    if not draft.memory_cap_gib or job.cluster.memory_gib:
        return job
    hardware = hardware_of(job.cluster)
    if (
        hardware.device != draft.cluster.get("device")
        or draft.memory_cap_gib >= hardware.memory_bytes / 2**30
    ):
        return job
    return with_values(job, {"cluster.memory_gib": draft.memory_cap_gib})


def _section(given: dict[str, Any], name: str) -> dict[str, Any]:
    keys = {key.removeprefix(f"{name}."): value for key, value in given.items() if key.startswith(f"{name}.")}
    return {key: value for key, value in keys.items() if "." not in key and value != "auto"}


def _cluster(draft: Draft, exported: dict[str, Any], given: dict[str, Any], others: int) -> dict[str, Any]:
    own = exported | stated(**draft.cluster)
    if "device" in given:  # the file's figures describe its own device
        own = {key: value for key, value in own.items() if key in ("nodes", "devices_per_node")}
    cluster = own | given
    if "device" not in cluster:
        cluster["device"] = _ASSUMED_DEVICE
        draft.notes.append(
            f"the file names no device; {_ASSUMED_DEVICE} is assumed (--set cluster.device=NAME)"
        )
    least = others * draft.least_dp
    usual = (
        min(draft.devices or least, _ASSUMED_NODE) if is_lone_card(str(cluster["device"])) else _ASSUMED_NODE
    )
    width = count_of("cluster.devices_per_node", cluster.get("devices_per_node", usual))
    if (needed := draft.devices or least) > MAX_DEVICES:
        raise InputError(f"its degrees need {needed:,} devices, over the limit of {MAX_DEVICES:,}")
    if "nodes" in cluster:
        devices = count_of("cluster.nodes", cluster["nodes"]) * width
        if "nodes" in given or (devices == draft.devices if draft.devices else devices % least == 0):
            return cluster | {"devices_per_node": width}
        draft.notes.append(f"the layout does not fit the {devices} devices that the file states")
    devices = draft.devices or (width if width % least == 0 else least)
    if "devices_per_node" not in given:
        width = next(size for size in range(min(width, devices, 1024), 0, -1) if devices % size == 0)
    cluster |= {"nodes": -(-devices // width), "devices_per_node": width}
    if not draft.devices or devices > width:
        draft.notes.append(
            f"the cluster is taken as {cluster['nodes']} x {width} devices, "
            f"{'as the layout needs' if draft.devices else 'the fewest nodes that hold the layout'} "
            "(--set cluster.nodes=N, --set cluster.devices_per_node=N)"
        )
    return cluster


def _settle_by_layer(draft: Draft, model: dict[str, Any]) -> None:
    """Works out the values that depend on the model's depth. The split is first, as others follow from it."""
    plan = draft.plan
    if waiting := [key for key, value in plan.items() if callable(value)]:
        config = config_of(validate(ModelSection, model, "model"))
        layers = layer_count("num_hidden_layers", getattr(config, "num_hidden_layers", None))
        for key in sorted(waiting, key=lambda key: key != "pp_split"):
            plan[key] = draft.read(f"accelerator.{key}", partial(plan[key], layers))
    if isinstance(plan.get("recompute"), tuple):
        plan["recompute"] = _ranges(plan["recompute"])
    if isinstance(plan.get("pp_split"), list):
        plan["pp_split"] = {"layers": plan["pp_split"]}


def _ranges(modes: tuple[str, ...]) -> str | dict[str, str]:
    if len(set(modes)) == 1:
        return modes[0]
    runs = [(mode, list(run)) for mode, run in groupby(range(len(modes)), modes.__getitem__)]
    return {f"{run[0]}-{run[-1]}": mode for mode, run in runs if mode != "none"}
