"""Training a job: what is checked and fetched once, before any rank loads a weight."""

import warnings
from pathlib import Path

from autopar.codegen.bundle import bundle_of
from autopar.codegen.spec import as_launched
from autopar.config.job import Job
from autopar.cost.estimate import estimate
from autopar.errors import AutoparError, AutoparWarning, InputError
from autopar.parallel.apply import device_type
from autopar.parallel.blueprint import blueprint_of
from autopar.parallel.mesh import check_world_size
from autopar.plan.workload import workload_of
from autopar.training.data import Batches
from autopar.training.feedback import check_tensorboard
from autopar.training.identity import identity_of
from autopar.training.launch import is_launched, joined_group, launched_as, run_ranks
from autopar.training.output import FINAL, output_folder
from autopar.training.rank_loop import Prepared, train_rank
from autopar.training.watchdog import collective_timeout_s
from autopar.weights.pretrained import weights_folder


def train(job: Job) -> Path:
    """Train or resume. Returns the folder of the trained model."""
    with warnings.catch_warnings():
        if is_launched() and launched_as()[0] != 0:
            warnings.simplefilter("ignore", AutoparWarning)
        prepared = _prepare(job)
    device, timeout_s = device_type(prepared.job), collective_timeout_s(job.training.timeout_s)
    if is_launched():
        with joined_group(device, timeout_s):
            stop = train_rank(prepared)
    else:
        stop = run_ranks(train_rank, prepared.world_size, prepared, device=device, timeout_s=timeout_s)[0]
    if stop:
        raise AutoparError(stop)
    return output_folder(job) / FINAL


def _prepare(job: Job) -> Prepared:
    planned, job = job.cluster.devices, as_launched(job)
    if job.cluster.devices != planned:
        _warn(f"the world size is {job.cluster.devices}, not the cluster's {planned}, and dp follows it")
    if device_type(job) != "cpu" and job.cluster.nodes > 1 and not is_launched():
        raise InputError(
            f"cluster.nodes is {job.cluster.nodes}; start `autopar train` on each node with torchrun, "
            "or use the script that `autopar apply --slurm FILE` writes"
        )
    check_tensorboard(job.training)
    modeling = bundle_of(job).to_run() if job.codegen else None
    blueprint = modeling.blueprint(job) if modeling else blueprint_of(workload_of(job))
    if is_launched():
        check_world_size(blueprint.plan, launched_as()[1])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the job states no optimizer")
        predicted = estimate(job)
    if not predicted.fits:
        _warn("this plan is not expected to fit in memory; `autopar estimate` shows why")
    batches = Batches(job, blueprint.vocab_size)
    if not (job.data.path or job.data.dataset):
        _warn("the job states no data.path, so it trains on synthetic tokens")
    validation = Batches(job, blueprint.vocab_size, validation=True) if job.data.has_validation else None
    weights = weights_folder(job)
    return Prepared(
        job=job,
        world_size=blueprint.plan.devices,
        modeling=modeling,
        batches=batches,
        validation=validation,
        identity=identity_of(job, weights, batches.fingerprint),
        predicted=predicted,
        weights=weights,
    )


def _warn(message: str) -> None:
    warnings.warn(message, AutoparWarning, stacklevel=3)
