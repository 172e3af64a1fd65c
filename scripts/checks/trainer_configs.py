"""Give the exports of random jobs to the config classes of DeepSpeed, axolotl, TRL and Transformers.

    scripts/python -m scripts.checks.trainer_configs [JOBS]

It installs those trainers from PyPI into a temporary folder, without the GPU libraries that they would
train with, and reads the exports in a process that sees that folder.
"""

import json
import os
import random
import runpy
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any
from unittest.mock import patch

PACKAGES = """
    deepspeed==0.20.4 einops hjson msgpack py-cpuinfo trl==1.20.0
    axolotl==0.19.0 addict colorama nvidia-ml-py requests urllib3 certifi charset-normalizer
"""
TARGETS = ("accelerate", "deepspeed", "trl", "axolotl")
_PURE_BF16 = {"master_weights": "none", "gradients": "bf16", "optimizer_states": "bf16"}


def random_tree(chance: random.Random, folder: Path) -> dict[str, Any]:
    pick = chance.choice
    lora = pick([None, {"rank": 4}, {"dropout": 0.1, "use_rslora": True, "target_modules": ["q_proj"]}])
    dtypes = pick([{}, _PURE_BF16, {"optimizer_states": "int8"}, {"gradients": "bf16"}])
    rows = str(folder / "rows.jsonl")
    return {
        "model": {"pretrained_model_name_or_path": "tiny-llama"},
        "cluster": {"device": "h100-sxm-80gb", "devices_per_node": pick([1, 4, 4])},
        "engine": pick(["transformers", "deepspeed"]),
        "training": {
            **{"seq_len": 16, "global_batch_size": 16, "steps": 10, "lora": lora, "output_dir": str(folder)},
            "micro_batch_size": pick([1, 2]),
            "precision": pick(["bf16", "bf16", "fp16", "fp32"]),
            "dtypes": dtypes | {"frozen_weights": pick(["auto", "nf4"]) if lora else "auto"},
            "kernels": pick(["none", "liger"]),
            "loss_kernel": pick(["plain", "fused", "chunked"]),
            "compile": pick([False, False, True]),
            "checkpoint_every": pick([0, 5]),
            "max_grad_norm": pick([None, 0.5]),
        },
        "optimizer": {
            **pick([{"name": "adamw"}, {"name": "adamw"}, {"name": "sgd", "momentum": 0.9}]),
            **pick([{}, {"weight_decay": 0.1, "no_decay": ["norm", "bias"]}]),
            "schedule": pick(["constant", "linear", "cosine", "wsd"]),
            "min_lr": pick([0, 1e-5]),
            "warmup_steps": pick([0, 2]),
        },
        "data": pick([{"synthetic": True}, {"path": rows}, {"path": rows, "validation_path": rows}]),
        "accelerator": {
            "zero_stage": pick([0, 1, 2, 3]),
            "dp_shard_size": pick(["auto", "auto", 2]),
            "cp_size": pick([1, 1, 2]),
            "offload": pick([False, False, "optimizer", True]),
            "recompute": pick(["none", "full"]),
            "activation_offload": pick([False, False, True]),
        },
    }


def write_exports(folder: Path, count: int) -> None:
    """Writes so many exports for each target, each with what its trainer must arrive at."""
    import autopar
    from autopar.interop.exporting import export_job
    from autopar.plan.resolving import plan_of
    from autopar.plan.workload import workload_of
    from autopar.training.optimizer import rate_at

    (folder / "rows.jsonl").write_text('{"input_ids": [1, 2, 3]}\n')
    chance, cases = random.Random(0), []
    for target in TARGETS:
        wanted = len(cases) + count
        while len(cases) < wanted:
            try:
                job = autopar.load_job(random_tree(chance, folder))
                plan, text = plan_of(workload_of(job)), export_job(job, target).text
            except autopar.InputError:
                continue
            (path := folder / f"export-{len(cases)}").write_text(text)
            case = {key: getattr(plan, key) for key in ("dp_size", "zero_stage", "offload")}
            case |= {"target": target, "path": str(path), "devices": job.cluster.devices}
            cases.append(case | {"rates": [rate_at(job, step) for step in range(job.training.steps)]})
    (folder / "cases.json").write_text(json.dumps(cases, default=int))


def check_deepspeed(config: dict[str, Any], case: dict[str, Any]) -> None:
    from deepspeed.runtime.config import DeepSpeedConfig

    with patch.multiple("deepspeed.comm", get_rank=lambda: 0, get_world_size=lambda: case["dp_size"]):
        read = DeepSpeedConfig(json.loads(json.dumps(config)))
    zero = read.zero_config
    assert read.train_batch_size == 16
    assert zero.stage == max(case["zero_stage"], case["devices"] == 1)
    assert bool(zero.offload_optimizer) == bool(case["offload"])
    assert bool(zero.offload_param) == (case["offload"] is True)


def check_script(case: dict[str, Any]) -> None:
    """Runs the script's settings, and gives them to its class of arguments as if a GPU were there."""
    script = runpy.run_path(case["path"])
    settings = script["ARGUMENTS"]
    if config := settings.pop("deepspeed", None):
        check_deepspeed(config, case)
    # Its check for bf16 would ask the device.
    with patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True):
        arguments = script["ARGUMENTS_CLASS"](**settings)
    if arguments.fsdp:
        assert arguments.fsdp_plugin_args["reshard_after_forward"] == (case["zero_stage"] == 3)
        assert arguments.fsdp_plugin_args.get("cpu_offload", False) == case["offload"]
    if script["LORA"]:
        from peft import LoraConfig

        LoraConfig(**script["LORA"])
    for step, rate in enumerate(case["rates"]):
        assert abs(arguments.learning_rate * script["rate_factor"](step) - rate) < 1e-12


def check_axolotl(case: dict[str, Any]) -> None:
    import torch
    import yaml
    from axolotl.integrations.liger.args import LigerArgs
    from axolotl.utils.schemas.config import AxolotlConfigWCapabilities
    from transformers import get_scheduler

    class Config(AxolotlConfigWCapabilities, LigerArgs):  # As axolotl joins a plugin's keys to its own.
        pass

    tree = yaml.safe_load(Path(case["path"]).read_text())
    known = {name for key, field in Config.model_fields.items() for name in (key, field.alias)}
    assert not tree.keys() - known, f"axolotl would ignore {tree.keys() - known}"
    gpus = {"bf16": True, "n_gpu": case["devices"], "compute_capability": "sm_90"}
    read = Config(**tree, capabilities=gpus, env_capabilities={"torch_version": "2.13.0"})
    assert read.micro_batch_size * read.gradient_accumulation_steps * case["dp_size"] == 16
    if read.deepspeed:
        check_deepspeed(tree["deepspeed"], case)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=read.learning_rate)
    scheduler = get_scheduler(
        read.lr_scheduler, optimizer, read.warmup_steps, read.max_steps, read.lr_scheduler_kwargs
    )
    for step, rate in list(enumerate(case["rates"]))[read.warmup_steps :]:
        assert abs(read.learning_rate * scheduler.lr_lambdas[0](step) - rate) < 1e-12


def read_exports(folder: Path) -> int:
    accepted: Counter[str] = Counter()
    cases = json.loads((folder / "cases.json").read_text())
    for case in cases:
        try:
            (check_axolotl if case["target"] == "axolotl" else check_script)(case)
            accepted[case["target"]] += 1
        except (AssertionError, TypeError, ValueError) as error:
            print(f"REFUSED: {case['target']}: {error!r}\n{Path(case['path']).read_text()[:300]}")
    print(f"Accepted, of {len(cases) // len(TARGETS)} for each target: {dict(accepted)}")
    return int(accepted.total() != len(cases))


def main() -> int:
    if sys.argv[1:2] == ["--read"]:
        return read_exports(Path(sys.argv[2]))
    with tempfile.TemporaryDirectory() as scratch:
        packages = f"{scratch}/packages"
        install = ["pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", packages]
        subprocess.run([sys.executable, "-m", *install, *PACKAGES.split()], check=True)
        write_exports(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 50)
        settings = {"PYTHONPATH": packages, "DS_ACCELERATOR": "cpu", "AXOLOTL_DO_NOT_TRACK": "1"}
        command = [sys.executable, __file__, "--read", scratch]
        return subprocess.run(command, env=os.environ | settings).returncode


if __name__ == "__main__":
    sys.exit(main())
