"""Compare the dry run's peak tensor memory with the estimate's, on clusters of H100s.

Exits with 1 if any two figures differ by more than 2%.
"""

import argparse
import sys
import time

import autopar
from autopar.config.loading import with_values
from autopar.measuring.dry_run import dry_run

TOLERANCE = 0.02
GATHER_KV = {"cp_method": "gather_kv"}
FULL, SELECTIVE = {"recompute": "full"}, {"recompute": "selective"}
BF16_GRADIENTS = {"dtypes": {"gradients": "bf16"}}
# model, nodes of 8 H100s, sequence length, batch, accelerator, and any further keys of training
PLANS = {
    "llama fsdp": ("llama-3.1-70b", 16, 8192, 128, FULL),
    "llama tp8": ("llama-3.1-70b", 64, 8192, 256, {"tp_size": 8}),
    "llama tp4 cp2": ("llama-3.1-70b", 16, 16384, 64, {"tp_size": 4, "cp_size": 2} | SELECTIVE),
    "llama tp8 pp4": ("llama-3.1-70b", 16, 8192, 256, {"tp_size": 8, "pp_size": 4}),
    "llama mlp": ("llama-3.1-8b", 1, 32768, 4, {"tp_size": 2, "recompute": "layernorm+mlp"}),
    "llama gather_kv": ("llama-3.1-8b", 2, 131072, 2, {"cp_size": 8} | GATHER_KV | SELECTIVE),
    "llama chunked": ("llama-3.1-8b", 1, 8192, 8, {}, {"loss_kernel": "chunked"}),
    "llama zero2 bf16": ("llama-3.1-8b", 1, 2048, 32, {"zero_stage": 2}, BF16_GRADIENTS),
    "llama hsdp bf16": ("llama-3.1-8b", 2, 2048, 32, {"dp_shard_size": 4} | FULL, BF16_GRADIENTS),
    "llama ddp pp4": ("llama-3.1-8b", 1, 2048, 16, {"zero_stage": 0, "pp_size": 4} | FULL),
    "llama ddp tied": ("llama-3.2-1b", 1, 1024, 16, {"zero_stage": 0}),
    "mistral gather_kv": ("mistral-7b", 1, 32768, 2, {"cp_size": 4} | GATHER_KV),
    "mixtral ep8": ("mixtral-8x7b", 4, 4096, 32, {"ep_size": 8} | FULL),
    "mixtral ep_overlap": (
        "mixtral-8x7b",
        8,
        4096,
        64,
        {"ep_size": 4, "ep_overlap": True, "recompute": "moe"},
    ),
    "gpt-oss fsdp": ("gpt-oss-20b", 2, 8192, 16, SELECTIVE),
    "gpt-oss ep8": ("gpt-oss-20b", 2, 4096, 16, {"ep_size": 8}),
    "gpt-oss moe_act": ("gpt-oss-20b", 1, 4096, 8, {"ep_size": 8, "recompute": "layernorm+moe_act"}),
    "deepseek ep64": ("deepseek-v3", 64, 4096, 512, {"ep_size": 64} | FULL),
    "qwen fsdp": ("qwen3-30b-a3b", 4, 4096, 64, FULL),
    "qwen ep8": ("qwen3-30b-a3b", 4, 4096, 128, {"ep_size": 8} | SELECTIVE),
    "qwen tp2 ep16": ("qwen3-30b-a3b", 8, 4096, 32, {"tp_size": 2, "ep_size": 16}),
    "qwen ep8 pp4x2": ("qwen3-30b-a3b", 8, 4096, 512, {"ep_size": 8, "pp_size": 4, "pp_virtual_stages": 2}),
}


def job_of(
    model: str, nodes: int, seq_len: int, batch: int, accelerator: dict, training: dict | None = None
) -> autopar.Job:
    return autopar.load_job(
        {
            "model": {"pretrained_model_name_or_path": model},
            "cluster": {"device": "h100-sxm-80gb", "nodes": nodes},
            "training": {"seq_len": seq_len, "global_batch_size": batch} | (training or {}),
            "optimizer": {"name": "adamw"},
            "accelerator": accelerator,
        }
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the plans whose names hold one of these")
    parser.add_argument("--layers", type=int, help="cut each model to this many layers, which is quicker")
    arguments = parser.parse_args()
    words, cut = arguments.words, {"model.config_overrides": {"num_hidden_layers": arguments.layers}}
    errors = []
    for name, plan in PLANS.items():
        if not words or any(word in name for word in words):
            started = time.process_time()
            job = job_of(*plan)
            found = dry_run(with_values(job, cut) if arguments.layers else job)
            errors.append(abs(found.estimate_error))
            print(
                f"{name:18} rank {found.rank:3}  dry run {found.peak_memory_gib:6.2f} GiB  "
                f"estimate {found.estimated_memory_gib:6.2f} GiB  {found.estimate_error:+6.1%}  "
                f"({time.process_time() - started:.0f} CPU s)",
                flush=True,
            )
    return int(not errors or max(errors) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
