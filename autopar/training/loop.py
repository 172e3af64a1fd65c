"""Training a job: the checks before launch, and each rank's loop."""

import json
import sys
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

from autopar.config.files import write_atomically
from autopar.config.job import Job, folder_of
from autopar.errors import AutoparWarning, InputError
from autopar.hardware.catalog import GIB
from autopar.parallel.apply import device_type, parallelize
from autopar.parallel.blueprint import blueprint_of
from autopar.plan.workload import workload_of
from autopar.training.data import Batches
from autopar.training.launch import is_launched, joined_group, run_ranks
from autopar.training.memory import PeakMemory
from autopar.training.optimizer import build_optimizer


def train(job: Job) -> Path:
    """Returns the folder of the trained model."""
    blueprint, device = blueprint_of(workload_of(job)), device_type(job)
    batches = Batches(job, blueprint.vocab_size)
    if job.data.path is None:
        warnings.warn("the job states no data.path, so it trains on synthetic tokens", AutoparWarning, stacklevel=2)
    if is_launched():
        with joined_group(device):
            _train_rank(job, batches)
    elif device != "cpu" and job.cluster.nodes > 1:
        raise InputError(f"cluster.nodes is {job.cluster.nodes}; start `autopar train` on each node with torchrun")
    else:
        run_ranks(_train_rank, blueprint.plan.devices, job, batches, device=device)
    return output_folder(job) / "final"


def output_folder(job: Job) -> Path:
    return folder_of(job) / job.training.output_dir


def _train_rank(job: Job, batches: Batches) -> None:
    model, training = parallelize(job), job.training
    optimizer, mesh = build_optimizer(job, model), model._mesh
    memory, metrics = PeakMemory(mesh.device), output_folder(job) / "metrics.jsonl"
    if mesh.world.rank == 0 and not metrics.exists():
        write_atomically(metrics, "")
    for step in range(1, training.steps + 1):
        batch = batches.at(step - 1, model.dp_rank, model.dp_size)
        with memory.step():
            started = time.perf_counter()
            loss = model.forward_backward(batch)
            norm = model.clip_grad_norm(training.max_grad_norm)
            optimizer.step()
            optimizer.zero_grad()
            model.update_router_biases()
        peak = mesh.world.summed(torch.tensor(memory.bytes, device=mesh.device), dist.ReduceOp.MAX).item()
        record = {"step": step, "loss": loss, "grad_norm": norm}
        record |= {"step_time_s": time.perf_counter() - started, "peak_memory_gib": peak / GIB}
        if mesh.world.rank == 0:
            with metrics.open("a") as file:
                file.write(json.dumps(record) + "\n")
            print(f"step {step}/{training.steps}  loss {loss:.4f}  grad norm {norm:.3f}", file=sys.stderr)
    model.save_pretrained(output_folder(job) / "final")
