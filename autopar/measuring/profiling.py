"""Profiling the machines that the command runs on: local ranks, or those that torchrun started."""

import os
import socket
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from autopar.config.job import Job
from autopar.config.launcher import is_launched
from autopar.config.loading import load_job, with_values
from autopar.cost.estimate import price
from autopar.errors import InputError
from autopar.hardware.catalog import catalog_name, hardware_of
from autopar.hardware.figures import Hardware
from autopar.hardware.profile import PROFILE_FORMAT_VERSION, Overheads, Profile, Rates
from autopar.launch.starting import joined_group, run_ranks
from autopar.measuring.figures import Figures
from autopar.measuring.machine import visible_cards
from autopar.measuring.timings import Timer, Timing, collective_timings, kernel_timings
from autopar.models.build import DTYPES
from autopar.parallel.apply import device_type, parallelize
from autopar.plan.resolving import plan_of
from autopar.plan.workload import workload_of
from autopar.training.feedback import say
from autopar.training.state import TrainingState

_TIMEOUT_S = 600.0
_PROBE_TOKENS = 16
_PROBE_MICRO_BATCHES = (1, 4)
_WORKING_MODEL = {"num_hidden_layers": 3, "hidden_size": 384, "intermediate_size": 1024, "head_dim": 96}
_WORKING_TOKENS = (64, 320)


@dataclass(frozen=True)
class _Timed:
    probe: Job  # on the cluster that was found
    timings: list[Timing]
    steps: list[tuple[Job, float]]


def profile(job: Job | None, ranks: int | None = None, quick: bool = False) -> Profile | None:
    """Measures the machines. Under a launcher, rank 0 gets the profile and the other ranks get None."""
    probe = _probe(job)
    device = device_type(probe)
    if not is_launched():
        ranks = ranks or probe.cluster.devices_per_node
        return _fitted(run_ranks(_time_rank, ranks, probe, quick, device=device, timeout_s=_TIMEOUT_S)[0])
    if ranks:
        raise InputError(f"--ranks is {ranks}, but the launcher has started the ranks; leave it out")
    with joined_group(device, _TIMEOUT_S):
        timed, is_first = _time_rank(probe, quick), dist.get_rank() == 0
    return _fitted(timed) if is_first else None


def _probe(job: Job | None) -> Job:
    """Makes a job whose model is so small that a step measures only the host's overhead."""
    cluster = (
        job.cluster.model_dump(exclude_unset=True, exclude={"profile", "calibration"}) if job else _here()
    )
    precision = job.training.precision if job else "fp32" if cluster["device"] == "cpu" else "bf16"
    probe = load_job(
        {
            "model": {"pretrained_model_name_or_path": "tiny-llama"},
            "cluster": cluster,
            "training": {"seq_len": _PROBE_TOKENS, "global_batch_size": 1},
            "optimizer": {"name": "adamw", "lr": 0},
        }
    )
    hardware_of(probe.cluster)  # refuses an unknown device
    return with_values(probe, {"training.precision": "bf16" if precision == "fp8" else precision})


def _here() -> dict[str, Any]:
    cards = visible_cards()
    if cards is None:
        return {"device": "cpu", "devices_per_node": 2}
    name = catalog_name(cards.title)
    if name is None:
        raise InputError(
            f"this machine's {cards.title} is not in the catalog; give a JOB that states the cluster"
        )
    return {"device": name, "devices_per_node": cards.count}


def _time_rank(probe: Job, quick: bool) -> _Timed:
    is_cpu = device_type(probe) == "cpu"
    device = torch.device("cpu") if is_cpu else torch.device("cuda", torch.cuda.current_device())
    per_node, world_size = _ranks_per_node(), dist.get_world_size()
    probe = with_values(
        probe, {"cluster.nodes": world_size // per_node, "cluster.devices_per_node": per_node}
    )
    timer = Timer(device, 0.005, 3) if quick else Timer(device, 0.05 if is_cpu else 0.1, 5)
    has_fp8 = not is_cpu and hardware_of(probe.cluster).fp8_flops_per_s is not None
    # ROCm's float8 is of another format.
    has_fp8 = has_fp8 and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 9)
    say("Timing matmuls, attention and memory")
    timings = list(kernel_timings(timer, DTYPES[probe.training.precision], has_fp8))
    say("Timing collectives")
    timings += collective_timings(timer, per_node)
    say("Timing training steps")
    jobs = [
        with_values(probe, {"training.global_batch_size": count * world_size, "accelerator.zero_stage": 0})
        for count in _PROBE_MICRO_BATCHES
    ]
    jobs += _working_probes(probe) if is_cpu and not quick else []
    return _Timed(probe, timings, [(job, _step_s(job, timer)) for job in jobs])


def _working_probes(probe: Job) -> list[Job]:
    """Makes larger CPU jobs, whose steps include cold caches and waits for the other ranks' threads."""
    ranks = probe.cluster.devices
    plans: list[dict[str, Any]] = [{"zero_stage": 0}, {"zero_stage": 2}, {"zero_stage": 3}]
    if ranks % 2 == 0:
        plans += [{"tp_size": 2, "sequence_parallel": split} for split in (False, True)]
        plans += [{"cp_size": 2}, {"pp_size": 2}]
    model = {"model.config_overrides": _WORKING_MODEL, "training.global_batch_size": 2 * ranks}
    return [
        with_values(probe, model | {"training.seq_len": tokens, "accelerator": plan})
        for tokens in _WORKING_TOKENS
        for plan in plans
    ]


def _ranks_per_node() -> int:
    """Counts the ranks on each node. A launcher's nodes count separately, even on one host."""
    own = (socket.gethostname(), os.environ.get("GROUP_RANK"))
    nodes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(nodes, own)
    sizes = sorted(set(Counter(nodes).values()))
    if len(sizes) > 1:
        raise InputError(f"the nodes have {sizes[0]} to {sizes[-1]} ranks; start the same number on each")
    if any(node != nodes[rank - rank % sizes[0]] for rank, node in enumerate(nodes)):
        raise InputError("ranks do not fill the nodes in order; launch them by node, as torchrun does")
    return sizes[0]


def _step_s(job: Job, timer: Timer) -> float:
    model = parallelize(job)
    rows = job.training.global_batch_size // model.dp_size
    batch = {"input_ids": (torch.arange(job.training.seq_len) % _PROBE_TOKENS).repeat(rows, 1)}
    return timer.seconds(partial(TrainingState(job, model, is_pretrained=False).take_step, 0, batch))


def _fitted(timed: _Timed) -> Profile:
    nominal = hardware_of(timed.probe.cluster)
    figures = Figures(nominal, DTYPES[timed.probe.training.precision].itemsize)
    figures.fit_timings(timed.timings)
    # A GPU's host issues kernels ahead of it; a CPU's core does both jobs in turn.
    names = ["kernel_s", "step_s"] if nominal.is_cpu else ["launch_s"]
    if len(timed.steps) > len(_PROBE_MICRO_BATCHES):
        amid_steps = ("memory_gb_per_s", "gather_share", "collective_s", "intra_node_latency_s")
        names += ["hooks_s", figures.main_matmul, *(name for name in amid_steps if name in figures.values)]
    figures.fit("steps", names, timed.steps, _priced_s)
    return Profile(
        version=PROFILE_FORMAT_VERSION,
        device=nominal.device,
        nodes=nominal.nodes,
        devices_per_node=nominal.devices_per_node,
        software=f"torch {torch.__version__}, {timed.probe.training.precision}",
        rates=Rates(**{key: value for key, value in figures.values.items() if key in Rates.model_fields}),
        overheads=Overheads(**{k: v for k, v in figures.values.items() if k in Overheads.model_fields}),
        fit_errors=figures.errors,
    )


def _priced_s(hardware: Hardware, job: Job) -> float:
    workload = workload_of(job)
    return price(workload, plan_of(workload), hardware).step_time_s
