"""A few timed steps of one plan on synthetic tokens, as each rank takes them.

The rows have the lengths of the job's data, so that a run measures what the estimate prices.

Ranks report through files in a folder, which works under any launcher and outlives a rank that dies.
"""

import json
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import mean, median

import numpy as np
import torch
import torch.distributed as dist

from autopar.config.files import write_atomically
from autopar.config.job import RANDOM_WEIGHTS, Job
from autopar.config.loading import load_job, with_values
from autopar.data import Batches
from autopar.data.lengths import Lengths, lengths_of
from autopar.data.patches import patches_of
from autopar.errors import AutoparError, InputError, one_line
from autopar.hardware.figures import GIB
from autopar.launch.local_rank import abort
from autopar.launch.shortage import shortage_in
from autopar.launch.starting import joined_group
from autopar.launch.threads import use_threads_for_offload
from autopar.launch.watchdog import Watchdog, collective_timeout_s
from autopar.measuring.routing import Skew
from autopar.models.images import IMAGE_FAMILIES
from autopar.parallel.apply import device_type, parallelize
from autopar.parallel.model import internals_of
from autopar.plan.workload import Workload, workload_of
from autopar.search.measurement import Measurement
from autopar.training.memory import PeakMemory
from autopar.training.state import TrainingState
from autopar.weights.pretrained import find_weights
from autopar.weights.ranks import by_first_rank

WARM_UP_STEPS = PeakMemory.COUNTED_STEPS
JOB_FILE, STARTED_FILE, RESULT_FILE = "job.json", "started", "result.json"


def timed_steps(job: Job, steps: int, watchdog: Watchdog | None = None) -> Measurement:
    """Times `steps` training steps after a warm-up. Every rank calls it."""
    if find_weights(job) is None:  # Nothing is kept of these steps, so random weights are no mistake.
        job = with_values(job, {"model.weights": RANDOM_WEIGHTS})
    lengths, is_packed = by_first_rank(partial(_lengths, job)), job.data.packing
    patches = by_first_rank(partial(patches_of, job))
    job = with_values(job, {"data": {"synthetic": True}})
    typical = job
    if patches:  # As with the lengths, the warm-up has the most, and the timed steps have typical numbers.
        counts = (patches.most, math.ceil(patches.mean) or 1)
        job, typical = (with_values(job, {"training.vision_tokens": count}) for count in counts)
    workload, model = workload_of(job), parallelize(job)
    internals = internals_of(model)
    if internals.blueprint.plan.offload:
        use_threads_for_offload()
    state, skew = TrainingState(job, model, is_pretrained=False), Skew(model)
    warm_up, timed = (Batches(each, internals.blueprint.vocab_size) for each in (job, typical))
    memory = PeakMemory(internals.mesh.device)
    times_s, peak_bytes = [], 0.0
    rows = _row_lengths(job, lengths, steps).reshape(WARM_UP_STEPS + steps, model.dp_size, -1)
    document_tokens = None
    if is_packed and not internals.blueprint.packing_refusal:
        longest = job.training.seq_len - 1
        document_tokens = max(min((lengths and lengths.document_tokens) or longest, longest), 1)
    for step in range(WARM_UP_STEPS + steps):
        if watchdog:
            may_compile = internals.blueprint.plan.compile and (step < WARM_UP_STEPS or lengths is not None)
            watchdog.expect(f"step {step + 1}", is_slow=may_compile)
        batch = (warm_up if step < WARM_UP_STEPS else timed).at(step, model.dp_rank, model.dp_size)
        _shape_rows(batch, workload, rows[step, model.dp_rank], document_tokens)
        if lengths and internals.blueprint.plan.compile and step >= WARM_UP_STEPS:
            state.take_step(step, batch)  # Compiling for its lengths is no part of a step's time.
            state.largest(0)
        started = time.perf_counter()
        with memory.step():
            state.take_step(step, batch)
        (peak_bytes,) = state.largest(memory.bytes)  # which also waits for the device
        times_s.append(time.perf_counter() - started)
        # No allocator holds a CPU rank to its share of the machine.
        if workload.hardware.is_cpu and peak_bytes > workload.hardware.memory_bytes:
            limit_gib = workload.hardware.memory_bytes / GIB
            reason = f"a rank held {peak_bytes / GIB:.4g} GiB of tensors, and has {limit_gib:.4g}"
            return Measurement(status="oom", peak_memory_gib=peak_bytes / GIB, reason=reason)
    average = mean if lengths else median  # A price is of the mean step, and long rows skew the times.
    step_time_s, seen = state.largest(average(times_s[WARM_UP_STEPS:]), skew.seen())
    return Measurement(
        status="ok",
        step_time_s=step_time_s,
        peak_memory_gib=peak_bytes / GIB,
        expert_skew=seen or None,
        steps=steps,
    )


def _shape_rows(
    batch: dict[str, torch.Tensor], workload: Workload, lengths: np.ndarray, document_tokens: int | None
) -> None:
    """Mask a batch's full rows down to these lengths, and cut packed ones into documents of one size."""
    places = torch.arange(workload.seq_len).expand_as(batch["input_ids"])
    batch["attention_mask"] = (places < torch.from_numpy(lengths)[:, None]).long()
    if "pixel_values" in batch:  # A row is at least long enough for its images, which come first.
        is_image = batch[IMAGE_FAMILIES[workload.graph.model_type].token_types_key]
        batch["attention_mask"] |= is_image.flip(1).cummax(1).values.flip(1)
    if document_tokens:
        batch["position_ids"] = places % document_tokens


def _lengths(job: Job) -> Lengths | None:
    found = lengths_of(job, workload_of(job).graph.vocab_size)
    if isinstance(found, str):
        raise InputError(f"rank 0 cannot read the lengths of the data that the plan was priced for: {found}")
    return found


def _row_lengths(job: Job, lengths: Lengths | None, steps: int) -> np.ndarray:
    """The warm-up has the longest rows, which set the peak memory. The timed steps have typical ones."""
    batch_size = job.training.global_batch_size
    if lengths is None:
        return np.full((WARM_UP_STEPS + steps) * batch_size, job.training.seq_len)
    return np.append(
        np.full(WARM_UP_STEPS * batch_size, lengths.longest), lengths.quantiles(steps * batch_size)
    )


def run_in(folder: Path, steps: int) -> None:
    job, rank = load_job(folder / JOB_FILE), dist.get_rank()

    def give_up(verdict: AutoparError) -> None:
        _note_failure(folder, "hang" if " did not end in " in str(verdict) else "crash", str(verdict))
        abort(verdict)

    watchdog = Watchdog(job.training.timeout_s, give_up)
    (folder / STARTED_FILE).touch()
    with watchdog.watching(), _noting_failure(folder):
        measurement = timed_steps(job, steps, watchdog)
    if rank == 0:
        write_atomically(folder / RESULT_FILE, json.dumps(asdict(measurement)))


@contextmanager
def _noting_failure(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = f"rank {dist.get_rank()}: {one_line(error)}"
        if shortage_in(error):
            _note_failure(folder, "oom", reason)
            # NCCL's own lack of memory would look to the watchdog like a lost peer.
            raise AutoparError(reason) from error
        if isinstance(error, InputError):
            _note_failure(folder, "refused", str(error))
        else:
            _note_failure(folder, "crash", reason)
        raise


def _note_failure(folder: Path, status: str, reason: str) -> None:
    write_atomically(folder / f"{status}-{time.time_ns()}-{dist.get_rank()}.txt", reason)


if __name__ == "__main__":  # as a launcher starts it
    _job = load_job(Path(sys.argv[1], JOB_FILE))
    with joined_group(device_type(_job), collective_timeout_s(_job.training.timeout_s)):
        run_in(Path(sys.argv[1]), int(sys.argv[2]))
