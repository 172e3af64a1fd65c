"""Engine torch's best step against Megatron's and torchtitan's, by the cost model, on three jobs.

Each job is searched at batch 256, with `compile` where the engine has it. It is searched again at the memory
limit, and again with the opt-in options that only change how fast the same numbers are computed.
"""

import argparse
import warnings
from typing import Any

import autopar
from autopar.plan.resolving import plan_of
from autopar.plan.workload import workload_of

TARGET = 1.15
ENGINES = ("torch", "torchtitan", "megatron")
# The model, the sequence length, and the nodes of eight H100s.
JOBS = (("llama-3.1-70b", 8192, 8), ("llama-3.1-8b", 65536, 4), ("qwen3-30b-a3b", 4096, 4))
SETTINGS: dict[str, dict[str, Any]] = {
    "by default": {},
    "at the memory limit": {"search": {"min_fit_probability": 0}},
    "with every faster kernel": {
        "accelerator": dict.fromkeys(("async_tp", "ep_dispatcher", "cuda_graphs"), "auto")
    },
}


def best_plan(model: str, seq_len: int, nodes: int, engine: str, sections: dict[str, Any]) -> Any:
    job = {
        "engine": engine,
        "model": {"pretrained_model_name_or_path": model},
        "cluster": {"device": "h100-sxm-80gb", "nodes": nodes},
        "training": {"seq_len": seq_len, "global_batch_size": 256, "compile": "auto"},
        "optimizer": {"name": "adamw"},
    }
    return autopar.search(autopar.load_job(job | sections), storage="memory", top=1).plans[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--plans", action="store_true", help="Also print each winner, and where its time goes."
    )
    shows_plans = parser.parse_args().plans
    warnings.simplefilter("ignore", autopar.AutoparWarning)
    for setting, sections in SETTINGS.items():
        print(f"== {setting}")
        for model, seq_len, nodes in JOBS:
            best = {engine: best_plan(model, seq_len, nodes, engine, sections) for engine in ENGINES}
            own_s, *others_s = (plan.estimate.step_time_s for plan in best.values())
            times = ", ".join(f"{engine} {plan.estimate.step_time_s:.2f} s" for engine, plan in best.items())
            ratio = own_s / min(others_s)
            print(
                f"{model}: {times}; {ratio:.2f}x (target {TARGET}{', MISSED' * (ratio > TARGET)})", flush=True
            )
            for engine, plan in best.items() if shows_plans else ():
                items = (
                    f"{name} {s:.2f}" for name, s in plan.estimate.time_breakdown_s.items() if s >= 0.005
                )
                print(f"  {engine}: {plan_of(workload_of(plan.job)).describe()}\n    {', '.join(items)}")


if __name__ == "__main__":
    main()
