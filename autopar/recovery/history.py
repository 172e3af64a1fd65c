"""The plans that a run has given up, kept in its output folder so that no later start takes them again."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from autopar.config.files import read_text, write_atomically
from autopar.config.job import Job
from autopar.errors import InputError
from autopar.graph.cache import digest
from autopar.launch.shortage import Cause
from autopar.plan.workload import workload_of
from autopar.search.study.measurements import plan_key
from autopar.search.study.problem import identity, run_settings

HISTORY_FILE = "out-of-memory.json"
HISTORY_FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class GivenUp:
    plan: str  # In words, for the reader.
    reason: str
    cause: Cause
    peak_gib: float | None = None
    successor: dict[str, Any] | None = None  # The options of the plan that took its place, by dotted key.


class History:
    def __init__(self, folder: Path) -> None:
        self.path = folder / HISTORY_FILE
        self._entries = self._read() if self.path.is_file() else {}

    def of(self, job: Job) -> GivenUp | None:
        return self._entries.get(_key(job)) if self._entries else None

    def add(self, job: Job, entry: GivenUp) -> None:
        self._entries[_key(job)] = entry
        plans = {key: asdict(each) for key, each in self._entries.items()}
        write_atomically(self.path, json.dumps({"version": HISTORY_FORMAT_VERSION, "plans": plans}, indent=1))

    def _read(self) -> dict[str, GivenUp]:
        text = read_text(self.path, "record of failed plans")
        try:
            tree = json.loads(text)
            if tree["version"] <= HISTORY_FORMAT_VERSION:
                return {key: GivenUp(**entry) for key, entry in tree["plans"].items()}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(
                f"{self.path} is damaged; remove it, and the run starts from the job's plan"
            ) from None
        raise InputError(f"{self.path} has format {tree['version']}, from a later autopar; upgrade it")


def _key(job: Job) -> str:
    """Hash the plan and what else sets its memory, but not the number of steps or the learning rate."""
    workload = workload_of(job)
    rows = [job.data.packing, Path(job.data.path or job.data.dataset or "").name]
    return digest([identity(workload) | run_settings(workload), plan_key(job), rows])[:16]
