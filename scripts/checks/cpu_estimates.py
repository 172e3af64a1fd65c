"""Profile this machine, then compare estimates with runs on 2 CPU ranks: cpu_estimates.py [WORD ...]

Words choose the runs whose names hold them all. Times mean something only on an idle machine. Exits with 1
if a target is missed.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import yaml

import autopar
from autopar.config.loading import with_values
from autopar.launch.starting import run_ranks
from autopar.measuring.profiling import profile
from autopar.measuring.timed_run import timed_steps
from autopar.search.measurement import Measurement

STEPS = 9
TARGETS = {"median time error": 0.12, "worst memory error": 0.05, "worst regret": 0.05}
_DENSE = {
    "vocab_size": 2048,
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
MODELS = {
    "dense": _DENSE | {"model_type": "llama"},
    "moe": _DENSE
    | {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256},
    "hybrid": _DENSE
    | {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"] * 2}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
}
# micro-batch, accelerator
PLANS = {
    "dp zero 0": (2, {"zero_stage": 0}),
    "dp zero 2": (1, {"zero_stage": 2}),
    "dp zero 3": (2, {"zero_stage": 3}),
    "dp zero 3 full": (2, {"zero_stage": 3, "recompute": "full"}),
    "tp": (2, {"tp_size": 2, "sequence_parallel": False}),
    "tp sp selective": (4, {"tp_size": 2, "recompute": "selective"}),
    "cp ulysses": (4, {"cp_size": 2, "cp_method": "ulysses"}),
    "cp gather_kv": (2, {"cp_size": 2, "cp_method": "gather_kv", "zero_stage": 0}),
    "pp 1f1b": (1, {"pp_size": 2}),
    "pp interleaved": (1, {"pp_size": 2, "pp_schedule": "interleaved_1f1b"}),
    "ep": (2, {"ep_size": 2}),
    "ep tp": (2, {"ep_size": 2, "tp_size": 2}),
}


def jobs_in(folder: Path, words: list[str]) -> dict[str, autopar.Job]:
    jobs = {}
    for model, config in MODELS.items():
        (folder / f"{model}.json").write_text(json.dumps(config))
        for plan, (micro_batch, accelerator) in PLANS.items():
            name = f"{model} {plan}"
            if ("ep_size" in accelerator and model != "moe") or not all(word in name for word in words):
                continue
            jobs[name] = autopar.load_job(
                {
                    "model": {"pretrained_model_name_or_path": str(folder / f"{model}.json")},
                    "cluster": {"device": "cpu", "devices_per_node": 2},
                    "training": {"seq_len": 256, "global_batch_size": 4, "micro_batch_size": micro_batch}
                    | {"precision": "fp32"},
                    "optimizer": {"name": "adamw", "lr": 0},
                    "accelerator": accelerator,
                }
            )
    return jobs


def measured(job: autopar.Job) -> Measurement:
    return run_ranks(timed_steps, 2, job, STEPS)[0]


def main(words: list[str]) -> int:
    started, rows = time.monotonic(), []
    print(f"load average {os.getloadavg()[0]:.1f} at the start")
    with tempfile.TemporaryDirectory() as name:
        jobs, path = jobs_in(Path(name), words), Path(name, "cluster.yaml")
        found = profile(next(iter(jobs.values())))
        assert found
        path.write_text(yaml.safe_dump(found.to_dict()))
        print(path.read_text())
        for label, job in jobs.items():
            guess, real = autopar.estimate(with_values(job, {"cluster.profile": str(path)})), measured(job)
            assert real.step_time_s and real.peak_memory_gib
            errors = (
                guess.step_time_s / real.step_time_s - 1,
                guess.peak_memory_gib / real.peak_memory_gib - 1,
            )
            rows.append((label.split()[0], guess.step_time_s, real.step_time_s, *map(abs, errors)))
            print(
                f"{label:24} {real.step_time_s:6.3f} s, estimate {errors[0]:+6.1%}   "
                f"{1024 * real.peak_memory_gib:6.1f} MiB, estimate {errors[1]:+6.1%}",
                flush=True,
            )
    regrets = {}
    for model in dict.fromkeys(row[0] for row in rows):
        rivals = [row for row in rows if row[0] == model]
        regrets[model] = min(rivals, key=lambda row: row[1])[2] / min(row[2] for row in rivals) - 1
        print(f"{model}: the predicted best takes {regrets[model]:.1%} longer than the measured best")
    figures = median(row[3] for row in rows), max(row[4] for row in rows), max(regrets.values())
    print(
        f"{len(rows)} plans in {time.monotonic() - started:.0f} s; "
        f"median memory error {median(row[4] for row in rows):.1%}"
    )
    for (label, target), figure in zip(TARGETS.items(), figures, strict=True):
        print(f"{label} {figure:.1%} (target {target:.0%})")
    return int(any(figure > target for figure, target in zip(figures, TARGETS.values(), strict=True)))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
