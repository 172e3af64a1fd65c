"""Runs gpu.py's measurements in one process, as starting one takes longer than most of them do.

Usage: gpu_worker.py DEVICE CARD FOLDER TASK... It prints a line of JSON for each task. After a failure it
exits, as the device may be left in any state.
"""

import gc
import json
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import autopar
from autopar.config.files import dump_yaml, write_atomically
from autopar.config.loading import with_values
from autopar.errors import InputError, one_line
from autopar.hardware.catalog import catalog_name, hardware_of
from autopar.launch.local_rank import BACKENDS, select_device
from autopar.launch.shortage import shortage_in
from autopar.measuring.profiling import profile
from autopar.measuring.timed_run import timed_steps
from autopar.measuring.timings import Timer
from autopar.models.attention import Attention, Pattern, attend
from scripts.checks.gpu_plans import NEEDING_TORCHAO, job_of

Result = dict[str, Any]
_BACK_ENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
_MOST_LEFT_BYTES = 1 << 27  # More than this, left by one task, would distort the next one's peak.
_LIKELY = 0.95  # The search's default chance of fitting.


class Worker:
    def __init__(self, device: str, card: str, folder: Path) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise InputError("this machine has no GPU that PyTorch can use; try --device cpu")
        self.device, self.profile_path = select_device(device, 0), folder / "profile.yaml"
        self.is_cpu = device == "cpu"
        self.title = "cpu" if self.is_cpu else torch.cuda.get_device_name()
        self.card = catalog_name("cpu" if self.is_cpu else card or self.title) or ""
        if not self.card:
            raise InputError(f"{card or self.title} is not in the catalog; name the nearest card with --card")
        dist.init_process_group(BACKENDS[device], store=dist.HashStore(), rank=0, world_size=1)

    def job(self, plan: str = "dense, plain") -> autopar.Job:
        tree, values = job_of(plan, self.card)
        return with_values(autopar.load_job(tree), values)

    def run(self, task: str) -> Result:
        kind, _, variant = task.partition(", ")
        if kind == "attention":
            return self.attention(variant)
        return (
            self.machine() if kind == "machine" else self.profile() if kind == "profile" else self.plan(task)
        )

    def machine(self) -> Result:
        software = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
        return {"text": f"{self.title}, priced as {self.card}; {software}"}

    def profile(self) -> Result:
        found = profile(self.job(), quick=self.is_cpu)
        assert found
        write_atomically(self.profile_path, dump_yaml(found.to_dict()))
        rates = found.rates.model_dump(exclude_none=True)
        return {"text": ", ".join(f"{name} {rate:.4g}" for name, rate in rates.items())} | found.to_dict()

    def attention(self, variant: str) -> Result:
        """Times causal attention with grouped queries, forward and backward, at two lengths."""
        heads, width, dtype = (4, 16, torch.float32) if self.is_cpu else (32, 128, torch.bfloat16)
        peak, timer = hardware_of(self.job().cluster).flops_per_s, Timer(self.device, 0.02, 3)
        rates = {}
        for tokens in (64, 128) if self.is_cpu else (4096, 16384):
            window = tokens // 4 if variant == "autopar with a window" else None
            call = Attention(
                Pattern(window=window),
                width**-0.5,
                softcap=50.0 if variant == "autopar soft-capped" else None,
            )
            # The efficient kernel has no grouped queries.
            kv_heads = heads if variant == "efficient" else heads // 4
            *inputs, gradient = (
                torch.randn(1, tokens, count, width, device=self.device, dtype=dtype).transpose(1, 2)
                for count in (heads, kv_heads, kv_heads, heads)
            )
            forward: Callable[..., torch.Tensor] = partial(attend, call=call)
            if variant in _BACK_ENDS:
                forward = partial(
                    functional.scaled_dot_product_attention, is_causal=True, enable_gqa=kv_heads < heads
                )
            work = partial(_both_ways, forward, [each.requires_grad_() for each in inputs], gradient)
            try:
                with sdpa_kernel(_BACK_ENDS[variant]) if variant in _BACK_ENDS else nullcontext():
                    seconds = timer.seconds(work)
            except RuntimeError as error:
                if variant in _BACK_ENDS and any(
                    words in str(error) for words in ("No available", "No viable")
                ):
                    return {"status": "skipped", "text": "this device has no such kernel"}
                raise
            reach = window or tokens
            pairs = reach * (tokens - reach / 2)
            # Forward has two matmuls for each visible pair, and backward five, as FlashAttention counts.
            rates[tokens] = 7 * 2 * pairs * heads * width / seconds
        text = "; ".join(
            f"{rate / 1e12:.3g} TFLOP/s at {tokens} tokens, {rate / peak:.2f} of nominal"
            for tokens, rate in rates.items()
        )
        return {"text": text, "flops_per_s": rates}

    def plan(self, name: str) -> Result:
        if name in NEEDING_TORCHAO and not find_spec("torchao"):
            return {"status": "skipped", "text": "it needs torchao"}
        job = self._fullest(self.job(name)) if name.endswith("fullest") else self.job(name)
        guesses = {"nominal": autopar.estimate(job)}
        if not guesses["nominal"].fits:
            return {"status": "skipped", "text": "it is not expected to fit this device"}
        if self.profile_path.exists():
            guesses["profiled"] = autopar.estimate(
                with_values(job, {"cluster.profile": str(self.profile_path)})
            )
        real = timed_steps(job, steps=1 if self.is_cpu else 3)
        if not (real.step_time_s and real.peak_memory_gib):
            return {"status": "out of memory", "text": real.reason}
        errors = {f"{key} time": guess.step_time_s / real.step_time_s - 1 for key, guess in guesses.items()}
        errors["memory"] = guesses["nominal"].peak_memory_gib / real.peak_memory_gib - 1
        listed = ", ".join(f"{key} {error:+.1%}" for key, error in errors.items())
        return {
            "text": f"{real.describe()}; predicted {listed}",
            "errors": errors,
            "step_time_s": real.step_time_s,
            "peak_memory_gib": real.peak_memory_gib,
            "peak_allocated_bytes": None if self.is_cpu else torch.cuda.max_memory_allocated(),
            "job": job.to_dict(),
            "estimates": {key: guess.to_dict() for key, guess in guesses.items()},
        }

    def _fullest(self, job: autopar.Job) -> autopar.Job:
        for rows in range(2, 4 if self.is_cpu else 64):
            larger = with_values(job, {"training.micro_batch_size": rows, "training.global_batch_size": rows})
            if autopar.estimate(larger).fit_probability < _LIKELY:
                break
            job = larger
        return job

    def is_clean(self) -> bool:
        torch.compiler.reset()
        gc.collect()
        if self.is_cpu:
            return True
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated() <= _MOST_LEFT_BYTES


def _both_ways(
    forward: Callable[..., torch.Tensor], inputs: list[torch.Tensor], gradient: torch.Tensor
) -> None:
    torch.autograd.grad(forward(*inputs), inputs, gradient)


def outcome_of(task: Callable[[], Result]) -> Result:
    try:
        return {"status": "ok"} | task()
    except Exception as error:
        traceback.print_exc()
        return {"status": "out of memory" if shortage_in(error) else "failed", "text": one_line(error)}


def main(device: str, card: str, folder: str, *tasks: str) -> None:
    results = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever a library prints goes to the log.
    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0")  # So `profile` runs in this process.
    warnings.filterwarnings("ignore", category=UserWarning, module="torch")
    try:
        worker = Worker(device, card, Path(folder))
    except InputError as error:
        print(json.dumps({"status": "failed", "text": str(error)}), file=results)
        return
    gc.freeze()  # Collecting after each task then need not walk the libraries' objects.
    for task in tasks:
        outcome = outcome_of(partial(worker.run, task))
        is_last = outcome["status"] not in ("ok", "skipped") or not worker.is_clean()
        print(json.dumps(outcome | {"is_last": is_last}), file=results)
        if is_last:
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
