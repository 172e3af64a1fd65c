"""What `autopar train` does: it trains, and steps down as `training.on_oom` says.

A launcher's process becomes the keeper of its rank, and must not start CUDA. So the attempts, which import
Transformers, are imported only by the process that makes one.
"""

from functools import partial
from pathlib import Path

from autopar.config.job import Job
from autopar.config.launcher import is_launched
from autopar.launch.keeper import kept
from autopar.launch.shortage import ShortageError
from autopar.launch.time_limit import slurm_job_id
from autopar.training.output import output_folder
from autopar.training.stopping import stopped_at_once


def train(job: Job, checks_memory: bool = True, requeues: bool = False) -> Path:
    """Trains or resumes. Returns the folder of the trained model."""
    if requeues:
        slurm_job_id()
    try:
        if is_launched():
            return kept(partial(_attempt, job, checks_memory, requeues))
        from autopar.recovery.attempts import train_locally

        return train_locally(job, checks_memory, requeues)
    except KeyboardInterrupt:
        raise stopped_at_once(output_folder(job)) from None


def _attempt(job: Job, checks_memory: bool, requeues: bool, shortage: ShortageError | None) -> Path:
    from autopar.recovery.attempts import launched_attempt

    return launched_attempt(job, checks_memory, requeues, shortage)
