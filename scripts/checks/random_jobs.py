"""Seeded random search jobs, for the search's tests, checks and benchmark.

The plan's keys are drawn from the registry, so a new option is covered as soon as it is declared.
"""

import json
import random
import zlib
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import autopar
from autopar.models.source import presets
from autopar.options import registered_options
from autopar.plan.engines import ENGINES, Engine

_WIDE = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 32768,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 1024}
_LINEAR = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "shared_expert_intermediate_size": 512}
MODELS: list[dict[str, Any]] = [
    {"model_type": "llama", "num_hidden_layers": 9, **_WIDE},
    {"model_type": "qwen3_moe", "num_hidden_layers": 13, "mlp_only_layers": [0, 1, 7], **_WIDE, **_EXPERTS},
    {"model_type": "gemma2", "num_hidden_layers": 18, "sliding_window": 512, **_WIDE, "vocab_size": 131072},
    {"model_type": "qwen3_next", "num_hidden_layers": 8, **_WIDE, **_EXPERTS, **_LINEAR},
]


# With fewer layers, an exhaustive search takes a fraction of a second.
SHALLOW_MODELS: list[dict[str, Any]] = [
    MODELS[0] | {"num_hidden_layers": 5},
    MODELS[1] | {"num_hidden_layers": 4, "mlp_only_layers": [0, 2]},
    MODELS[2] | {"num_hidden_layers": 4},
    MODELS[3] | {"num_hidden_layers": 4},
]
_STATED_SHARE = 0.08  # How often a job lists the candidates of an option that every plan has.


def random_job(
    seed: int, folder: Path, *, is_small: bool = False, engines: Sequence[str] = ()
) -> autopar.Job:
    """Its model's config is written to `folder`. Some leave no legal plan, or none that fits."""
    source, model = random.Random(seed), (SHALLOW_MODELS if is_small else MODELS)[seed % len(MODELS)]
    engine = ENGINES[source.choice(engines or list(ENGINES))]
    tree = _job_tree(source, model, engine, folder, is_small)
    if "pp_schedule" not in engine.supports:
        return autopar.load_job(_as_fine_tuning(source, tree, model))
    layers = model["num_hidden_layers"]
    cuts = sorted(set(source.choices(range(layers + 1), k=source.choice([1, 3]))))
    split = {"layers": [end - start for start, end in zip([0, *cuts], [*cuts, layers], strict=True)]}
    by_layer = {"0-1": "full", "3": "selective"} if engine.recompute_pattern == "any" else "full"
    stated: list[dict[str, Any]] = [
        {"pp_split": split},
        {"recompute": source.choice([["none", "full"], "selective", by_layer])},
        {"pp_schedule": "1f1b", "pp_size": [4, 6, 8]},
        {"pp_size": [2, 3, 4]},
    ]
    tree["accelerator"] |= source.choice([{}, {}, {}, {}, *stated])
    if "pp_split" in tree["accelerator"]:  # A split rules out most schedules.
        tree["accelerator"].pop("pp_schedule", None)
    return autopar.load_job(tree)


def _as_fine_tuning(source: random.Random, tree: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
    """The engines without a pipeline have no float8 either, and often train adapters on a frozen base."""
    training = tree["training"]
    training |= {"precision": "bf16", "global_batch_size": 4 * training["global_batch_size"]}
    if source.random() < 0.6:
        training["lora"] = {"rank": source.choice([8, 64])}
        formats = ["auto"] if any("experts" in key for key in model) else ["auto", "nf4"]
        training.setdefault("dtypes", {})["frozen_weights"] = source.choice(formats)
    tree["cluster"]["device"] = source.choice([tree["cluster"]["device"], "rtx-4090"])
    return tree


def exportable_job(seed: int, folder: Path, engine: str) -> autopar.Job:
    """A job whose model and optimizer the engine's exporter can write, and that names no search space."""
    source = random.Random(seed)
    llama = SHALLOW_MODELS[0] | {"num_attention_heads": 16}  # torchtitan's heads make up the hidden size.
    experts = presets()["qwen3-30b-a3b"] | {"num_hidden_layers": 4}
    models = [llama, experts, llama | {"tie_word_embeddings": True, "num_key_value_heads": 2}]
    tree = _job_tree(source, models[seed % len(models)], ENGINES[engine], folder, is_small=True)
    tree["cluster"]["devices_per_node"] = source.choice([2, 4])
    tree["training"]["seq_len"] += source.choice([0, 0, 4])  # Then only some degrees divide it.
    if source.random() < 0.5:
        tree["optimizer"] |= {"weight_decay": 0.1, "no_decay": ["norm", "bias"]}
    if engine in ("megatron", "torchtitan"):
        tree["accelerator"] |= source.choice([{}, {}, {"pp_size": [2, 4]}, {"tp_size": [2, 4]}])
    elif tree["training"].get("precision") == "fp8":
        tree["training"]["precision"] = "bf16"
    return autopar.load_job(tree)


def _job_tree(
    source: random.Random, model: dict[str, Any], engine: Engine, folder: Path, is_small: bool
) -> dict[str, Any]:
    pick, text = source.choice, json.dumps(model)
    path = folder / f"{model['model_type']}-{zlib.crc32(text.encode()):08x}.json"
    path.write_text(text)
    device, precision = pick([("a100-sxm-80gb", "bf16"), ("h100-sxm-80gb", "bf16"), ("h100-sxm-80gb", "fp8")])
    optimizers = {"torch": ["adamw", "sgd", "muon"], "megatron": ["adamw", "adamw", "sgd"]}
    tree: dict[str, Any] = {
        "model": {"pretrained_model_name_or_path": str(path)},
        "engine": engine.name,
        "cluster": {
            "device": device,
            "nodes": pick([1, 2, 2] if is_small else [2, 2, 3, 4]),
            "devices_per_node": 2,
            "memory_gib": pick([7, 9, 12, 18, 80] if is_small else [11, 14, 18, 28, 80]),
            "inter_node_gb_per_s": pick([2, 12, 50]),
        },
        "training": {
            "seq_len": pick([512, 4096, 16384]),
            "global_batch_size": pick([2, 4, 12] if is_small else [2, 12, 32]),
            "precision": precision,
        },
        "optimizer": {"name": pick(optimizers.get(engine.name, ["adamw"]))},
        "accelerator": {},
    }
    for option in registered_options():
        values = list(engine.values_of(option) or ())
        if len(values) < 2 or option.level == "layer":
            continue
        section = reduce(lambda parent, name: parent.setdefault(name, {}), option.section.split("."), tree)
        if not option.is_essential:
            # One value alone is rare, since several of them together seldom leave a legal plan.
            kinds = ["auto", values, option.plain, pick(values)]
            section[option.name] = source.choices(kinds, weights=(6, 3, 10, 1))[0]
        elif source.random() < _STATED_SHARE:
            section[option.name] = source.sample(values, 2)
    return tree
