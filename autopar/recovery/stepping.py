"""Deciding which plan the next attempt takes. One process does this, and tells the user."""

import warnings
from itertools import count
from pathlib import Path

from autopar.codegen.bundle import bundle_of
from autopar.codegen.spec import as_launched
from autopar.config.job import Job, without_file_name
from autopar.config.loading import job_text, with_values
from autopar.config.outputs import Output
from autopar.cost.estimate import Estimate, price
from autopar.errors import AutoparError, AutoparWarning, InputError, NoPlanFitsError
from autopar.hardware.catalog import catalog_name
from autopar.launch.shortage import ShortageError
from autopar.options import registered_options
from autopar.plan.resolving import plan_of
from autopar.plan.workload import workload_of
from autopar.recovery.chosen import as_asked, fixed_keys, stated_options, with_choices
from autopar.recovery.history import GivenUp, History
from autopar.recovery.recording import StudyRecorder, without_secrets
from autopar.recovery.safer import StepDown
from autopar.search.describing import describe_plan
from autopar.search.measurement import Measurement
from autopar.training.feedback import say, warn
from autopar.training.output import last_saved_step, output_folder

MOST_STEPS_DOWN = 4  # In one command.
_SAFER_PLAN = "safer-plan"
_OVERRULING = "To try this plan all the same, add --no-memory-check"


class _NoWayDownError(Exception):
    """Its text says why the plan stays, and what the user can do."""


def first_plan(job: Job, checks_memory: bool) -> Job:
    """The job's own plan, or the one that an earlier start stepped down to."""
    history, tried = History(output_folder(job)), list[GivenUp]()
    if not history.path.is_file():
        return job
    while (entry := history.of(launched := as_launched(job))) and entry not in tried:
        # Only a price spoke against such a plan, and a calibration or a margin may have changed that since.
        if entry.cause == "estimate" and (not checks_memory or _price(launched).fits):
            break
        tried.append(entry)
        earlier = f"at an earlier start, as {history.path} records, {entry.reason}"
        shortage = ShortageError(entry.reason, entry.cause, entry.peak_gib)
        try:
            _check_may_change(launched)
            if successor := _successor(launched, entry):
                say(f"Not taking {entry.plan}: {earlier}. Taking {describe_plan(successor)}")
            job = successor or _step_down(launched, shortage, history, len(tried) == 1)
        except _NoWayDownError as why:
            # A run that has saved got far under this plan, and only the user can choose another.
            if checks_memory and not last_saved_step(output_folder(job)):
                raise NoPlanFitsError(f"{earlier}. {why}. {_OVERRULING}") from None
            warn(f"{earlier}; the same plan is tried again")
    return job


def next_plan(job: Job, shortage: ShortageError, steps_down: int) -> Job:
    """Records that the job's plan lacked memory, and returns a safer one or raises."""
    job, history = as_launched(job), History(output_folder(job))
    _record(job, shortage, history)
    try:
        if shortage.was_stopping:
            raise _NoWayDownError("The run had been asked to stop; the same command goes on")
        _check_may_change(job)
        if steps_down >= MOST_STEPS_DOWN:
            raise _NoWayDownError(
                f"It has stepped down {steps_down} times; the same command steps down further"
            )
        return _step_down(job, shortage, history, steps_down == 0)
    except _NoWayDownError as why:
        if isinstance(shortage, NoPlanFitsError):
            raise NoPlanFitsError(f"{shortage}. {why}. {_OVERRULING}") from None
        raise AutoparError(f"{shortage}. {why}") from None


def runs_edited_code(job: Job) -> bool:
    return bool(job.codegen and bundle_of(job).drift().edited)


def _check_may_change(job: Job) -> None:
    if job.training.on_oom == "stop":
        raise _NoWayDownError("With training.on_oom=step_down, the run would look for a safer plan")
    if runs_edited_code(job):
        raise _NoWayDownError(
            f"{bundle_of(job).path} was edited by hand, and another plan would run without the edit; "
            "apply another plan, and edit its code"
        )


def _is_of_gpu_host(job: Job, shortage: ShortageError) -> bool:
    return shortage.cause == "host" and catalog_name(job.cluster.device) != "cpu"


def _is_beyond_the_plan(job: Job, shortage: ShortageError) -> bool:
    """Whether a GPU's host ran out of memory under a plan that offloads nothing, so no plan would help."""
    return _is_of_gpu_host(job, shortage) and not plan_of(workload_of(job)).offload


def _record(job: Job, shortage: ShortageError, history: History) -> None:
    """Only the plan's own failure is evidence. What another process holds today may be free tomorrow."""
    if shortage.cause not in ("device", "host") or _is_beyond_the_plan(job, shortage):
        return
    history.add(job, _given_up(job, shortage))
    if not runs_edited_code(job):
        # A host's shortage rules the plan out, but says nothing of what a device can hold.
        status = "crash" if _is_of_gpu_host(job, shortage) else "oom"
        failed = Measurement(status=status, peak_memory_gib=shortage.peak_gib, reason=str(shortage))
        StudyRecorder().record(job, failed)


def _given_up(job: Job, shortage: ShortageError, successor: Job | None = None) -> GivenUp:
    return GivenUp(
        plan=describe_plan(job),
        reason=str(shortage),
        cause=shortage.cause,
        peak_gib=shortage.peak_gib,
        successor=stated_options(successor) if successor else None,
    )


def _step_down(job: Job, shortage: ShortageError, history: History, is_first: bool) -> Job:
    if _is_beyond_the_plan(job, shortage):
        raise _NoWayDownError(
            "That was the memory of the node, of which this plan takes no more than any other"
        )
    search = StepDown(job, shortage, is_first)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", AutoparWarning)
        if (safer := search.safer_job()) is None:
            raise _NoWayDownError(_advice(search.keys_to_free()))
    if shortage.cause != "taken":
        history.add(job, _given_up(job, shortage, safer))
    old, new = _price(job), _price(safer)
    say(
        f"Stepping down, because {shortage}\n"
        f"  from {describe_plan(job)} ({old.peak_memory_gib:.4g} GiB, {old.step_time_s:.3g} s a step)\n"
        f"  to   {describe_plan(safer)} ({new.peak_memory_gib:.4g} GiB, {new.step_time_s:.3g} s a step)\n"
        f"The new plan is in {_write(safer)}"
    )
    return without_file_name(safer)


def _price(job: Job) -> Estimate:
    workload = workload_of(job)
    return price(workload, plan_of(workload))


def _advice(keys: list[str]) -> str:
    if not keys:
        return (
            "No plan with the same batch, dtypes and devices needs clearly less; "
            "`autopar estimate` shows what takes the memory, and `autopar search` what would help"
        )
    return (
        f"A safer plan would change {', '.join(keys)}, which the job fixes; "
        "remove them from it or set them to auto, and run the same command"
    )


def _successor(job: Job, entry: GivenUp) -> Job | None:
    """The recorded successor, unless the user has since fixed a key that it changes."""
    if not isinstance(entry.successor, dict):
        return None
    asked = as_asked(job)
    stated, fixed = stated_options(asked), fixed_keys(asked)
    for key, value in stated.items():
        allowed = value if isinstance(value, list) else [value]
        if (key in fixed or isinstance(value, list)) and entry.successor.get(key) not in allowed:
            return None
    values = {option.key: entry.successor.get(option.key) for option in registered_options()}
    return without_file_name(with_choices(with_values(job, values), asked))


def _write(job: Job) -> Path:
    """Saves the plan in the output folder, under the first name that holds no file of the user's."""
    folder = output_folder(job)
    job = without_secrets(with_values(job, {"training.output_dir": str(folder)}))
    for number in count(1):
        output = Output(folder / f"{_SAFER_PLAN}{f'-{number}' * (number > 1)}.yaml", "safer plan")
        try:
            output.check()
            break
        except InputError:
            if not output.path.exists():
                raise
    output.write(job_text(job, output.path))
    return output.path
