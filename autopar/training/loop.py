"""Training a job: what is checked and fetched once, before any rank loads a weight."""

import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from socket import gethostname

from autopar.codegen.bundle import bundle_of
from autopar.codegen.spec import as_launched
from autopar.config.job import Job
from autopar.config.launcher import is_launched, launched_as
from autopar.cost.estimate import Estimate, estimate
from autopar.data import Batches
from autopar.data.epochs import with_steps
from autopar.data.patches import vocab_size_of, with_images
from autopar.errors import AutoparError, AutoparWarning, InputError
from autopar.graph.no_decay import undecayed_names
from autopar.launch.leaders import by_leader
from autopar.launch.local_rank import abort
from autopar.launch.shortage import TooLargeError
from autopar.launch.starting import joined_group, run_ranks
from autopar.launch.time_limit import slurm_job_id
from autopar.launch.watchdog import Watchdog, collective_timeout_s
from autopar.models.images import reads_images
from autopar.parallel.apply import device_type
from autopar.parallel.blueprint import blueprint_of
from autopar.parallel.mesh import check_world_size
from autopar.plan.resolving import plan_of
from autopar.plan.workload import workload_of
from autopar.training.feedback import check_tensorboard, say
from autopar.training.identity import Beginning, identity_of
from autopar.training.output import FINAL, last_saved_step, output_folder
from autopar.training.rank_loop import Prepared, train_rank
from autopar.training.resuming import as_started, batches_as_started
from autopar.training.stopping import stopped_at_once
from autopar.training.timing import Recorder
from autopar.verify.fidelity import check_overrides_can_be_saved
from autopar.weights.files import is_complete
from autopar.weights.origin import resolve_weights
from autopar.weights.ranks import on_every_rank, own_rank


def train(
    job: Job, checks_memory: bool = True, requeues: bool = False, recorder: Recorder | None = None
) -> Path:
    """Train or resume under the job's own plan. Returns the folder of the trained model.

    A lack of memory raises a ShortageError, which `recovery` answers with another plan.
    With `requeues`, the run saves before the time limit of its Slurm job, and requeues that job.
    """
    if requeues:
        slurm_job_id()
    timeout_s = collective_timeout_s(job.training.timeout_s)
    try:
        check_launch(job)
        if is_launched():
            with joined_group(device_type(job), timeout_s):
                stop = train_rank(_prepare_for_all_ranks(job, checks_memory), requeues, recorder)
        else:
            run = _prepare(job, checks_memory)
            stop = run_ranks(
                train_rank,
                run.world_size,
                run,
                requeues,
                recorder,
                device=device_type(job),
                timeout_s=timeout_s,
                stops_gently=True,
            )[0]
    except KeyboardInterrupt:
        raise stopped_at_once(output_folder(job)) from None
    if stop:
        raise stop
    return output_folder(job) / FINAL


def check_launch(job: Job) -> None:
    """Refuses what each process can find wrong by itself, before it waits for the others."""
    job = as_launched(job)
    if device_type(job) != "cpu" and job.cluster.nodes > 1 and not is_launched():
        raise InputError(
            f"cluster.nodes is {job.cluster.nodes}; start `autopar train` with torchrun or srun, "
            "or use the script that `autopar apply --slurm FILE` writes"
        )
    if is_launched() and launched_as()[1] != job.cluster.devices:
        check_world_size(plan_of(workload_of(job)), launched_as()[1])
    check_tensorboard(job.training)


def _prepare_for_all_ranks(job: Job, checks_memory: bool) -> Prepared:
    """Rank 0 alone asks the hub and builds the data's index. A node that cannot see them makes its own."""
    watchdog = Watchdog(job.training.timeout_s, abort)
    with watchdog.watching(), warnings.catch_warnings():
        if own_rank() != 0:
            warnings.simplefilter("ignore", AutoparWarning)
        prepare = partial(_prepare, job, checks_memory)
        run = by_leader(prepare, 0, watchdog, "fetching the model and the data")
        # For each rank, its node if it lacks the files.
        lacking = on_every_rank(lambda: None if _sees_files(run) else gethostname())
        if not any(lacking):
            return run
        node = lacking[own_rank()]
        task = partial(prepare, run.identity.beginning) if node else lambda: run
        own = by_leader(task, lacking.index(node), watchdog, "fetching each node's copy")
        on_every_rank(partial(_check_is_same_run, own, run))
        return own


def _sees_files(run: Prepared) -> bool:
    try:
        for batches in (run.batches, run.validation):
            if batches is not None:
                batches.at(0, 0, run.job.training.global_batch_size)
    except (AutoparError, OSError):
        return False
    return run.weights is None or is_complete(run.weights)


def _check_is_same_run(own: Prepared, first: Prepared) -> None:
    if differing := [
        key for key, value in first.identity.fixed.items() if own.identity.fixed.get(key) != value
    ]:
        raise InputError(
            f"{gethostname()} and rank 0's node differ in {differing[0]}; give every node the same files"
        )


def _prepare(job: Job, checks_memory: bool = True, of_rank_0: Beginning | None = None) -> Prepared:
    """Fetches and checks all that a run needs. `of_rank_0` gives another node rank 0's commit and date."""
    job, beginning = as_started(job)
    beginning = of_rank_0 or beginning
    weights = resolve_weights(job, beginning.hub_pin)
    say(weights.sentence)
    planned, job = job.cluster.devices, as_launched(weights.job)
    if job.cluster.devices != planned:
        _warn(f"the world size is {job.cluster.devices}, not the cluster's {planned}, and dp follows it")
    if reads_images(job):  # Only its rows tell whether the model has its tower, so they are indexed first.
        beginning = batches_as_started(job, vocab_size_of(job), beginning)[1]
        if job.data.has_validation:
            Batches(job, vocab_size_of(job), True, beginning.rows_version, beginning.date)
    modeling = bundle_of(job).to_run() if job.codegen else None
    blueprint = modeling.blueprint(job) if modeling else blueprint_of(workload_of(job))
    if job.optimizer.no_decay:  # An entry that matches nothing is refused here, before any rank starts.
        undecayed_names(workload_of(job).graph, job.optimizer.no_decay)
    check_overrides_can_be_saved(job)
    if job.data.packing and not job.data.synthetic and blueprint.packing_refusal:
        raise InputError(
            "data.packing is on, but this model cannot keep packed documents apart, because "
            f"{blueprint.packing_refusal}; set data.packing=false"
        )
    batches, beginning = batches_as_started(job, blueprint.vocab_size, beginning)
    validation = None
    if job.data.has_validation:
        validation = Batches(job, blueprint.vocab_size, True, beginning.rows_version, beginning.date)
    predicted = _estimate(job, checks_memory)  # Only now is the longest row known.
    epochs, job = job.training.epochs, with_steps(with_images(job), batches.sequences)
    if batches.sequences:
        steps = batches.sequences / job.training.global_batch_size
        say(
            f"Training for {job.training.steps:,} steps. An epoch has {steps:,.1f} steps, "
            f"and is predicted to take {steps * predicted.step_time_s / 3600:.3g} hours"
        )
    return Prepared(
        job=job,
        duration_key="training.epochs" if epochs else "training.steps",
        world_size=blueprint.plan.devices,
        modeling=modeling,
        batches=batches,
        validation=validation,
        identity=identity_of(
            job, weights.folder, batches.fingerprint, replace(beginning, hub_pin=weights.pin)
        ),
        predicted=predicted,
        weights=weights.folder,
        checks_memory=checks_memory,
    )


def _estimate(job: Job, checks_memory: bool) -> Estimate:
    """Prices the plan, and refuses to begin a new run if it is not expected to fit."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the job states no optimizer")
        predicted = estimate(job)
    if checks_memory and not predicted.fits:
        host = (
            f", and {predicted.host_memory_gib:.4g} GiB of host memory" if predicted.host_memory_gib else ""
        )
        message = (
            f"this plan is not expected to fit: it needs {predicted.peak_memory_gib:.4g} of a device's "
            f"{predicted.usable_memory_gib:.4g} usable GiB{host}"
        )
        # A run that has saved may have done so under this very plan, which counts for more than an estimate.
        if not last_saved_step(output_folder(job)):
            raise TooLargeError(message, "estimate")
        _warn(message)
    return predicted


def _warn(message: str) -> None:
    warnings.warn(message, AutoparWarning, stacklevel=3)
