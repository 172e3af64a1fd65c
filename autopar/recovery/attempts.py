"""Training a job in as many attempts as its memory calls for. Each has new processes for its ranks."""

import pickle
from functools import partial
from itertools import count
from pathlib import Path

import torch.distributed as dist

from autopar.config.job import Job
from autopar.errors import AutoparError
from autopar.launch.keeper import joined_attempt
from autopar.launch.leaders import by_leader
from autopar.launch.local_rank import abort
from autopar.launch.shortage import ShortageError
from autopar.launch.watchdog import Watchdog, collective_timeout_s
from autopar.parallel.apply import device_type
from autopar.recovery.recording import StudyRecorder
from autopar.recovery.stepping import first_plan, next_plan
from autopar.training.loop import check_launch, train
from autopar.weights.ranks import on_every_rank

_RUNNING = "running"  # In the keepers' store: the job that is training, and the steps down that led to it.


def train_locally(job: Job, checks_memory: bool, requeues: bool) -> Path:
    recorder, steps_down = StudyRecorder(), count()
    check_launch(job)
    job = first_plan(job, checks_memory)
    try:
        while True:
            try:
                return train(job, checks_memory, requeues, recorder if job.search.study else None)
            except ShortageError as shortage:
                job = next_plan(job, shortage, next(steps_down))
    except AutoparError:
        recorder.wait()
        raise


def launched_attempt(job: Job, checks_memory: bool, requeues: bool, shortage: ShortageError | None) -> Path:
    """One rank's part in an attempt. `shortage` is what ended the one before."""
    check_launch(job)
    with joined_attempt(device_type(job), collective_timeout_s(job.training.timeout_s)) as store:
        watchdog = Watchdog(job.training.timeout_s, abort)
        with watchdog.watching():
            if shortage:
                shortage.was_stopping = any(on_every_rank(lambda: shortage.was_stopping))
            choose = partial(_choose, job, checks_memory, shortage, store)
            job = by_leader(choose, 0, watchdog, "choosing the plan")
        return train(job, checks_memory, requeues, StudyRecorder() if job.search.study else None)


def _choose(job: Job, checks_memory: bool, shortage: ShortageError | None, store: dist.Store) -> Job:
    if shortage is None:
        job, steps_down = first_plan(job, checks_memory), 0
    elif not store.check([_RUNNING]):
        raise AutoparError(f"{shortage}, before any plan had begun")
    else:
        job, steps_down = pickle.loads(store.get(_RUNNING))
        store.delete_key(_RUNNING)
        try:
            job, steps_down = next_plan(job, shortage, steps_down), steps_down + 1
        except AutoparError:
            StudyRecorder().wait()  # The launcher ends every process once one rank has failed.
            raise
    store.set(_RUNNING, pickle.dumps((job, steps_down)))  # type: ignore[arg-type]
    return job
