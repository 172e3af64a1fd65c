"""What the columns of a table of runs mean, under the names that people give them."""

import re
from collections.abc import Mapping

from autopar.errors import InputError, suggest
from autopar.plan.plan import PLAN_KEYS
from autopar.plan.rules import job_key

MEASUREMENTS = ("step_time_s", "tokens_per_s", "peak_memory_gib")
MODEL_KEY = "model.pretrained_model_name_or_path"
DEVICES = "devices"  # Of the whole run; no job key holds that number.

# Besides each key's own last part: the search's headings, and Megatron's and torchtitan's names.
_USUAL_NAMES = {
    "accelerator.dp_size": "dp data_parallel_size",
    "accelerator.tp_size": "tp tensor_parallel_size tensor_model_parallel_size tensor_parallel_degree",
    "accelerator.pp_size": "pp pipeline_parallel_size pipeline_model_parallel_size pipeline_parallel_degree",
    "accelerator.cp_size": "cp context_parallel_size context_parallel_degree",
    "accelerator.ep_size": "ep expert_parallel_size expert_model_parallel_size expert_parallel_degree",
    "accelerator.pp_virtual_stages": "vp vpp virtual_pipeline_model_parallel_size",
    "accelerator.pp_schedule": "schedule pipeline_parallel_schedule",
    "accelerator.zero_stage": "zero",
    "accelerator.sequence_parallel": "sp",
    "accelerator.recompute": "ac activation_checkpointing recompute_granularity",
    "training.micro_batch_size": "mbs micro_batch microbatch microbatch_size",
    "training.global_batch_size": "gbs global_batch",
    "training.seq_len": "seq seqlen seq_length sequence_length",
    "training.precision": "dtype",
    "cluster.device": "",
    "cluster.nodes": "num_nodes nnodes",
    "cluster.devices_per_node": "gpus_per_node nproc_per_node",
    DEVICES: "gpus num_gpus ngpus #gpus world_size",
    "step_time_s": "step_time iteration_time_s",
    "tokens_per_s": "tokens/s tokens/sec tokens_per_sec tokens_per_second",
}
_NAMES = {key: job_key(key) for key in PLAN_KEYS} | {
    name: key for key, names in _USUAL_NAMES.items() for name in (key.rpartition(".")[2], *names.split())
}
_NAMES["model.model_name_or_path"] = MODEL_KEY
# These label a run, or follow from it, so leaving them out cannot change what the run was.
_HARMLESS = re.compile(r"#?|(\w+_)?(id|index|date|loss|mfu)|run|trial|group|setup|seed|notes?|comments?")
_LOOKS_LIKE_A_SETTING = re.compile(
    r"[-+]?[\d.,' ]*\d(e[-+]?\d+)?k?|true|false|yes|no|on|off|none|selective|full|bf16|fp(8|16|32)",
    re.IGNORECASE,
)


def column_name(title: str) -> str:
    """The job key or the measurement that a title stands for; any other title, in a plain spelling."""
    name = re.sub(r"[\s-]+", "_", re.sub(r"[()\[\]]", " ", title).strip())
    name = name if name.startswith("model.config_overrides.") else name.lower()
    return _NAMES.get(name, name)


def is_job_key(name: str) -> bool:
    """Any dotted name counts, so that a misspelt section is refused."""
    return "." in name.strip(".") or name in ("engine", "plan_overrides")


def is_read(name: str) -> bool:
    return is_job_key(name) or name in (*MEASUREMENTS, DEVICES, "status")


def is_figure(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e30


def check_unread_cells(row: Mapping[str, str]) -> None:
    """Refuse an unknown column that seems to hold a setting, since ignoring it would misstate the run."""
    for name, cell in row.items():
        if not (is_read(name) or _HARMLESS.fullmatch(name)) and _LOOKS_LIKE_A_SETTING.fullmatch(cell):
            near = suggest(name, (*_NAMES, *MEASUREMENTS))
            raise InputError(
                f"the column {name} holds {cell[:40]!r}, but is neither a job key nor a measurement; "
                + (f"{near} Otherwise, " if near.startswith("did") else "")
                + f"title it with its job key, or leave it out with --ignore-column {name}"
            )
