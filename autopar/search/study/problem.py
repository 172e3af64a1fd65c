"""What a study is about, and what its stored prices depend on."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from autopar.data.patches import with_images
from autopar.errors import InputError
from autopar.graph.cache import digest, fingerprint, source_digest
from autopar.plan.padding import pads_to_longest_row
from autopar.plan.plan import PLAN_KEYS
from autopar.plan.workload import Workload
from autopar.search.frontier import Frontier
from autopar.search.grid import LAYOUT_KEYS

STUDY_FORMAT_VERSION = 2
# No price depends on these keys of `training`. Every other one counts, so a new key cannot be forgotten.
_UNPRICED = {
    *("steps", "epochs"),
    *("seed", "max_grad_norm", "router_bias_rate", "timeout_s", "output_dir", "tensorboard"),
    *("checkpoint_every", "checkpoints_kept", "validate_every", "validation_steps"),
    *("save_dtype", "save_without_overrides", "on_oom"),
    "dtypes",  # Its keys are options of the plan, except `frozen_weights`, which is added by name.
}


def identity(workload: Workload) -> dict[str, Any]:
    job = workload.job
    cluster = job.cluster.model_dump(
        exclude_defaults=True, exclude={"memory_margin", "profile", "calibration"}
    )
    cluster |= {"device": workload.hardware.device, "nodes": job.cluster.nodes}
    cluster["devices_per_node"] = job.cluster.devices_per_node
    frozen = job.training.dtypes.frozen_weights
    return {
        "model": fingerprint(workload.graph)[:16],
        "model.attn_implementation": job.model.attn_implementation,
        **{f"cluster.{key}": value for key, value in sorted(cluster.items())},
        "engine": job.engine,
        "training.seq_len": job.training.seq_len,
        "training.global_batch_size": job.training.global_batch_size,
        "training.precision": job.training.precision,
        # These defaults are left out, so that studies from before their keys keep their names.
        **({"training.reference_model": True} if job.training.reference_model else {}),
        **({} if frozen == "auto" else {"training.dtypes.frozen_weights": frozen}),
        "optimizer.name": job.optimizer.name,
    }


def run_settings(workload: Workload) -> dict[str, Any]:
    """What changes a run's time or memory, but neither its study nor its plan. Defaults are left out."""
    job = workload.job
    settings = {
        "training.vision_tokens": with_images(job).training.vision_tokens,
        "training.low_precision": job.training.low_precision.model_dump(mode="json", exclude_defaults=True),
        "optimizer.momentum": job.optimizer.name == "sgd" and bool(job.optimizer.momentum),
    }
    return {key: value for key, value in settings.items() if value}


def default_name(workload: Workload) -> str:
    """The model's type, not its path: a model that moves keeps its study."""
    graph, hardware = workload.graph, workload.hardware
    size = graph.parameter_count
    scale, unit = (1e9, "b") if size >= 1e9 else (1e6, "m")
    label = f"{graph.model_type}-{size / scale:.0f}{unit}-{hardware.devices}x{hardware.device}"
    return f"{re.sub(r'[^a-z0-9_.-]+', '_', label.lower())[:80]}-{digest(identity(workload))[:10]}"


def model_label(workload: Workload) -> str:
    model = workload.job.model
    name = model.name or model.pretrained_model_name_or_path or ""
    return Path(name).name if Path(name).is_absolute() else name


def check_format(name: str, stored: dict[str, Any]) -> None:
    if stored["format"] > STUDY_FORMAT_VERSION:
        raise InputError(
            f"the study {name!r} has format {stored['format']}, from a later autopar; upgrade it"
        )


def check_same_problem(name: str, stored: dict[str, Any], new: dict[str, Any]) -> None:
    check_format(name, stored)
    old = stored["identity"]
    changes = [
        f"the model's shape or trainable set differs (it was {stored['model']})"
        if key == "model"
        else f"{key} was {old.get(key, 'not stated')}, and is {new.get(key, 'not stated')}"
        for key in old | new
        if old.get(key) != new.get(key)
    ]
    if changes:
        raise InputError(
            f"the study {name!r} is of another problem: {'; '.join(changes)}. "
            "Choose another --study name, or leave it out."
        )


def prices_of(workload: Workload) -> dict[str, Any]:
    """All that a given plan's price depends on."""
    job = workload.job
    return {
        "code": source_digest("options", "hardware", "plan", "cost", "search"),
        "graph": repr(workload.graph),
        "unsupported": workload.unsupported,
        "conditions": workload.conditions,
        "hardware": asdict(workload.hardware),
        "training": job.training.model_dump(mode="json", exclude={*_UNPRICED, *PLAN_KEYS}),
        "others": [job.training.dtypes.frozen_weights, job.data.packing, bool(job.optimizer.momentum)],
        "lengths": workload.lengths and [workload.lengths.fingerprint, pads_to_longest_row(job)],
    }


def pricing_key(frontier: Frontier) -> str:
    """A layout's best plan stays the same while this does."""
    inner = {key: repr(values) for key, values in frontier.space.choices.items() if key not in LAYOUT_KEYS}
    return digest(prices_of(frontier.workload) | {"chance": frontier.chance, "inner": inner})[:16]


def about(frontier: Frontier, pricing: str) -> dict[str, Any]:
    """What a study records of itself. Its setting changes with the prices, and with the layouts on offer."""
    layouts = {key: repr(values) for key, values in frontier.space.choices.items() if key in LAYOUT_KEYS}
    return {
        "format": STUDY_FORMAT_VERSION,
        "identity": identity(frontier.workload),
        "model": model_label(frontier.workload),
        "setting": digest([pricing, layouts, [branch.prefix for branch in frontier.branches]])[:8],
    }
