"""Recording a run in the study that its plan came from.

A process of its own does the writing, so that a study that is slow, locked or unreachable holds no run up.
"""

import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import mean, median

from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.errors import AutoparError, InputError, one_line
from autopar.plan.workload import workload_of
from autopar.search.measurement import Measurement
from autopar.search.study.family import Family, base_name
from autopar.search.study.measurements import Measurements
from autopar.search.study.problem import check_same_problem, default_name, identity
from autopar.search.study.storage import (
    DEFAULT_FOLDER,
    IN_MEMORY,
    database_errors,
    is_missing_database,
    journal_path,
    open_storage,
    quiet_optuna,
    shown,
)

LIMIT_S = 30  # After this long, the writer gives up.
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import main; main()"
_writers: list[subprocess.Popen[bytes]] = []


def with_study(resolved: Job, searched: Job, study: str | None, storage: str | None) -> Job:
    """The plan with the name of its study, and a location that holds in any working directory."""
    if storage == IN_MEMORY:
        return with_values(resolved, {"search.study": None, "search.storage": None})
    name = base_name(study or default_name(workload_of(searched)))
    if "://" not in (location := storage or DEFAULT_FOLDER):
        location = str(Path(location).expanduser().absolute())
    elif relative := re.fullmatch(r"(sqlite(?:\+\w+)?:///)(?!/|file:|:memory:)(.+)", location):
        location = relative[1] + os.path.abspath(relative[2])
    return without_secrets(with_values(resolved, {"search.study": name, "search.storage": location}))


def without_secrets(job: Job) -> Job:
    """Drops the storage's password. A database's own means, such as PGPASSWORD, then supply it."""
    if "://" not in (job.search.storage or ""):
        return job
    address, _, query = shown(job.search.storage or "").replace(":***@", "@").partition("?")
    kept = "&".join(part for part in query.split("&") if not part.endswith("=***"))
    return with_values(job, {"search.storage": f"{address}?{kept}" if kept else address})


class StudyRecorder:
    """Starts a writer for each measurement. A plan that names no study is recorded nowhere."""

    def record_steps(self, job: Job, times_s: list[float], peak_gib: float) -> None:
        # A price is of the mean step, which rows of many lengths set apart from the median.
        step_time_s = (mean if job.data.path or job.data.dataset else median)(times_s)
        self.record(
            job,
            Measurement(status="ok", step_time_s=step_time_s, peak_memory_gib=peak_gib, steps=len(times_s)),
        )

    def record(self, job: Job, measurement: Measurement) -> None:
        if not job.search.study:
            return
        try:
            with tempfile.TemporaryFile() as request:
                pickle.dump((job, measurement), request)
                request.seek(0)
                # In a session of its own, the writer outlives a rank that is killed.
                command = [sys.executable, "-c", _START, *map(str, sys.path)]
                _writers.append(
                    subprocess.Popen(
                        command, stdin=request, stdout=subprocess.DEVNULL, start_new_session=True
                    )
                )
        except OSError as error:
            _warn(job, one_line(error))

    def wait(self) -> None:
        """Call it once training is over, as a scheduler ends a job's other processes with it."""
        while _writers:
            with suppress(subprocess.TimeoutExpired):
                _writers.pop().wait(2 * LIMIT_S)


def _add(job: Job, measurement: Measurement) -> None:
    name, location = base_name(job.search.study or ""), job.search.storage
    path = journal_path(location, name)
    if (path and not path.is_file()) or is_missing_database(location or ""):
        raise InputError(f"there is no {path or shown(location or '')}")
    workload = workload_of(job)
    if measurement.status == "ok" and not workload.lengths and (job.data.path or job.data.dataset):
        raise InputError("the lengths of its rows are unknown, so it cannot be compared with a price")
    with quiet_optuna(), database_errors(location):
        family = Family(open_storage(location, name), name)
        about = next(filter(None, family.members().values()), None)
        if about is None:
            raise InputError(f"{shown(location or DEFAULT_FOLDER)} does not hold it")
        # A plan may leave some of the study's nodes idle.
        nodes = max(about["identity"]["cluster.nodes"], job.cluster.nodes)
        check_same_problem(name, about, identity(workload) | {"cluster.nodes": nodes})
        lengths = workload.lengths.fingerprint if workload.lengths else None
        Measurements(family, about, workload).add(job, replace(measurement, lengths=lengths))


def _warn(job: Job, cause: str) -> None:
    with suppress(OSError):
        os.write(2, f"warning: this run is not recorded in the study {job.search.study}: {cause}\n".encode())


def main() -> None:
    signal.alarm(2 * LIMIT_S)  # This ends the process even if it is stuck with the interpreter's lock.
    warnings.simplefilter("ignore")
    job, measurement = pickle.load(sys.stdin.buffer)

    def give_up() -> None:
        _warn(job, f"it did not answer in {LIMIT_S} s")
        os._exit(0)

    threading.Timer(LIMIT_S, give_up).start()
    try:
        _add(job, measurement)
    except Exception as error:
        cause = str(error) if isinstance(error, AutoparError) else shown(one_line(error))
        _warn(job, cause.removesuffix(" Choose another --study name, or leave it out."))
    os._exit(0)
