"""Train exports with Transformers' Trainer and with TRL on two CPU ranks, and compare them with autopar.

    pip install --no-deps --target FOLDER trl==1.20.0 deepspeed==0.20.4 einops hjson msgpack py-cpuinfo
    PYTHONPATH=FOLDER scripts/python -m scripts.checks.trainer_steps [CASE ...]

The `smol` cases download SmolLM2-135M-Instruct. The others use its tokenizer with a small random Llama.
accelerate keeps FSDP and DeepSpeed for accelerators, so `run_rank` tells it that the CPU ranks have them.
"""

import json
import math
import os
import runpy
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import autopar
from autopar.config.files import dump_yaml
from autopar.interop.exporting import export_job

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 2e-4
_LORA = {"rank": 4, "target_modules": ["q_proj", "down_proj"], "use_rslora": True, "merge": True}
_LORA["modules_to_save"] = ["embed_tokens", "norm"]
# The targets, and what each case adds to the job.
CASES: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {
    "smol": (("accelerate", "trl"), {"training": {"steps": 2}, "optimizer": {"lr": 1e-4}}),
    "lora": (("trl",), {"training": {"lora": _LORA, "seq_len": 128}, "data": {"packing": True}}),
    "fsdp": (("accelerate",), {"accelerator": {"zero_stage": 3}}),
    "zero": (("deepspeed",), {"accelerator": {"zero_stage": 3}}),
    "ulysses": (("deepspeed",), {"accelerator": {"zero_stage": 2, "dp_size": 1, "cp_size": 2}}),
    "frozen": (
        ("accelerate",),
        {
            "training": {"freeze": ["model.layers.0"], "steps": None, "epochs": 2},
            "optimizer": {"name": "sgd", "momentum": 0.9, "schedule": "linear"},
            "data": {"validation_fraction": 0.2},
            "accelerator": {"recompute": "full"},
        },
    ),
}


def make_inputs(folder: Path) -> None:
    """Saves conversations whose answers differ in length, so that a wrong average shows, and a model."""
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    chats = [
        [
            {"role": "system", "content": "Count."},
            {"role": "user", "content": f"Up to {last}."},
            {"role": "assistant", "content": " ".join(map(str, range(last + 1)))},
        ]
        for last in range(10)
    ]
    (folder / "it's [rows].jsonl").write_text("".join(json.dumps({"messages": c}) + "\n" for c in chats))
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.save_pretrained(folder / "small")
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, initializer_range=0.2, **shape)
    config.tie_word_embeddings = True
    LlamaForCausalLM(config).save_pretrained(folder / "small")


def job_tree(name: str, folder: Path) -> dict[str, Any]:
    tree: dict[str, Any] = {
        "model": {"pretrained_model_name_or_path": SMOL if name == "smol" else str(folder / "small")},
        "cluster": {"device": "cpu", "devices_per_node": 2},
        "training": {"seq_len": 48, "global_batch_size": 4, "micro_batch_size": 1, "steps": 4}
        | {"precision": "fp32", "seed": 3, "checkpoint_every": 0, "output_dir": str(folder / name)},
        "optimizer": {"lr": 1e-2, "min_lr": 1e-5, "weight_decay": 0.5, "no_decay": ["embedding"]}
        | {"warmup_steps": 2, "schedule": "cosine"},
        "data": {"path": str(folder / "it's [rows].jsonl")},
        "accelerator": {"dp_size": 2, "zero_stage": 0},
    }
    for section, values in CASES[name][1].items():
        tree[section] = {key: value for key, value in (tree[section] | values).items() if value is not None}
    return tree


def run(*command: str) -> None:
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"}
    done = subprocess.run(
        [sys.executable, "-m", *command], env=os.environ | settings, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout[-2000:]}{done.stderr[-8000:]}")


def run_rank(script: str) -> None:
    from accelerate import DistributedType, PartialState
    from accelerate.state import AcceleratorState

    usual_init = AcceleratorState.__init__

    def init(state: Any, *arguments: Any, fsdp_plugin: Any = None, **keywords: Any) -> None:
        usual_init(state, *arguments, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState().distributed_type = DistributedType.FSDP

    with ExitStack() as stack:
        if script.endswith("deepspeed.py"):
            import deepspeed

            deepspeed.ops.__compatible_ops__.clear()  # So that it compiles nothing, and uses gloo.
            backend = ("gloo", DistributedType.MULTI_CPU)
            stack.enter_context(patch.object(PartialState, "_prepare_backend", return_value=backend))
        elif "fsdp" in Path(script).name:
            stack.enter_context(patch.object(AcceleratorState, "__init__", init))
        runpy.run_path(script, run_name="__main__")


def largest_difference(first: Path, second: Path) -> float:
    """Of two saved models, relative to the size of each tensor."""
    from safetensors.torch import load_file

    ours, theirs = (load_file(folder / "model.safetensors") for folder in (first, second))
    assert {key: each.dtype for key, each in ours.items()} == {
        key: each.dtype for key, each in theirs.items()
    }
    return max(float((ours[key] - theirs[key]).float().norm() / ours[key].float().norm()) for key in ours)


def check(name: str, folder: Path) -> bool:
    (path := folder / f"{name}.yaml").write_text(dump_yaml(job_tree(name, folder)))
    run("autopar", "train", str(path))
    metrics = map(json.loads, (folder / name / "metrics.jsonl").read_text().splitlines())
    expected = [(row["loss"], row["grad_norm"]) for row in metrics if "loss" in row]
    print(f"{name}, autopar: {expected}", flush=True)
    is_right = True
    for target in CASES[name][0]:
        text = export_job(autopar.load_job(path), target).text
        # Ulysses gathers the ranks' rows, and gloo, unlike NCCL, needs them to be equally long.
        (script := folder / f"{name}_{target}.py").write_text(
            text.replace("PAD_MULTIPLE = 2", "PAD_MULTIPLE = 48")
        )
        run(
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
            "-m",
            __spec__.name,
            str(script),
        )
        history = json.loads((folder / name / target / "trainer_state.json").read_text())["log_history"]
        found = [(row["loss"], row["grad_norm"]) for row in history if "loss" in row]
        final = "final-merged" if name == "lora" else "final"
        difference = largest_difference(folder / name / final, folder / name / target / "model")
        is_same = difference < 10 * TOLERANCE and all(
            math.isclose(ours, theirs, rel_tol=TOLERANCE)
            for pair in zip(expected, found, strict=True)
            for ours, theirs in zip(*pair, strict=True)
        )
        verdict = "the same" if is_same else "DIFFERENT"
        print(f"{name}, {target}: {found}; saved weights differ by {difference:.1e}: {verdict}", flush=True)
        is_right &= is_same
    return is_right


def main() -> None:
    if "RANK" in os.environ:
        return run_rank(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        make_inputs(Path(scratch))
        results = [check(name, Path(scratch)) for name in sys.argv[1:] or CASES]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
