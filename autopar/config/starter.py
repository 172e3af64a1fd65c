"""A first job, with a comment on each key that a newcomer will want to change."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from autopar.config.device_names import catalog_name, device_entries, is_lone_card
from autopar.config.job import Job
from autopar.config.loading import load_job

SCHEMA_PATH = Path(__file__).parents[1] / "job.schema.json"
_JOB: dict[str, Any] = {
    "model": {"pretrained_model_name_or_path": "llama-3.1-8b"},
    "cluster": {"device": "h100-sxm-80gb", "nodes": 1, "devices_per_node": 8},
    "engine": "torch",
    "training": {"seq_len": 8192, "global_batch_size": 64, "precision": "bf16", "steps": 1000},
    "optimizer": {"name": "adamw", "lr": 3e-4},
}
# On cards that cannot hold the model's 120 GiB of states, the first job is a fine-tune.
_FULL_TRAINING_GIB = 300
_LORA_CARD_GIB = 22
_FINE_TUNE = _JOB["training"] | {"seq_len": 2048, "global_batch_size": 16, "lora": {"rank": 16}}
_COMMENTS = {
    "model.pretrained_model_name_or_path": "A preset, a hub id, a folder or a config.json.",
    "cluster.device": "Such as rtx-4090, a100, h100, b200 or mi300x; cpu is processes on this machine.",
    "cluster.host_memory_gib": "Of each node. Offloading needs it.",
    "engine": "What runs the plan: torch (autopar), transformers, deepspeed, torchtitan or megatron.",
    "training.seq_len": "Tokens in a sequence.",
    "training.global_batch_size": "Sequences in a step. The search never changes it.",
    "training.precision": "fp32, bf16, fp16 or fp8.",
    "training.lora": "Trains adapters on a frozen base. Remove it to train every weight.",
    "optimizer.name": "adamw, muon or sgd.",
}
_OPTIONAL = {
    "data": """\
# Training needs rows of text, messages or input_ids, or `synthetic: true` for random tokens.
# data:
#   path: train.jsonl
""",
    "accelerator": """\
# The search fills in the plan. A value here is fixed, and a list gives the candidates.
# accelerator:
#   tp_size: [1, 2, 4, 8]
#   pp_size: 1
#   recompute: auto
""",
}


def starter_job(overrides: Iterable[str]) -> Job:
    overrides = list(overrides)
    job = load_job(_JOB, overrides)
    if not is_lone_card(job.cluster.device):
        return job
    cluster = {"device": job.cluster.device, "nodes": 1, "devices_per_node": 1}
    cluster["devices_per_node"] = load_job(_JOB | {"cluster": cluster}, overrides).cluster.devices_per_node
    return starter_job_for(cluster, overrides)


def starter_job_for(cluster: dict[str, Any], overrides: Iterable[str]) -> Job:
    """A first job that fits these cards, with a batch that they can share evenly."""
    card = device_entries()[str(catalog_name(cluster["device"]))]
    cards, card_gib = cluster["devices_per_node"], card["memory_gib"]
    training: dict[str, Any] = dict(
        _JOB["training"] if cards * card_gib >= _FULL_TRAINING_GIB else _FINE_TUNE
    )
    training["global_batch_size"] = -(-training["global_batch_size"] // cards) * cards
    if card_gib < _LORA_CARD_GIB:
        training["dtypes"] = {"frozen_weights": "nf4"}
    if card["architecture"] == "turing":  # It has no bf16.
        training["precision"] = "fp16"
    return load_job(_JOB | {"cluster": cluster, "training": training}, overrides)


def commented(job: Job, text: str) -> str:
    """Add the explanatory comments to `text`, which is the job's YAML."""
    lines, section = [f"# yaml-language-server: $schema={SCHEMA_PATH.as_uri()}\n"], ""
    for line in text.splitlines(keepends=True):
        if match := re.match(r"(  )?(\w+):", line):
            indent, name = match[1] or "", match[2]
            section = section if indent else name
            comment = _COMMENTS.get(f"{section}.{name}" if indent else name)
            lines += ["\n"] * (not indent) + [f"{indent}# {comment}\n"] * bool(comment)
        lines.append(line)
    absent = [example for name, example in _OPTIONAL.items() if name not in job.model_fields_set]
    return "\n".join(["".join(lines), *absent])
