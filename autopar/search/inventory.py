"""The studies in a folder, a journal or a database, read without their jobs."""

import math
import warnings
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from autopar.errors import AutoparWarning, InputError, suggest
from autopar.search.problem import check_format
from autopar.search.storage import (
    DEFAULT_FOLDER,
    MEASURED,
    database_errors,
    is_missing_database,
    journal_path,
    journals_in,
    open_storage,
    shown,
)
from autopar.search.workers import is_dead

_PLANS_SHOWN = 5


@dataclass(frozen=True)
class Entry:
    name: str
    about: dict[str, Any]
    location: str
    storage: BaseStorage

    @cached_property
    def _trials(self) -> list[FrozenTrial]:
        with database_errors(self.location):
            return self.storage.get_all_trials(self.storage.get_study_id_from_name(self.name), deepcopy=False)

    @cached_property
    def _latest(self) -> list[FrozenTrial]:
        """The layouts that fit, best first, as they were last priced."""
        priced = [trial for trial in self._trials if _kind(trial) == "trials"]
        pricing = priced and priced[-1].user_attrs["claim"]["pricing"]
        same = (trial for trial in priced if trial.user_attrs["claim"]["pricing"] == pricing)
        return sorted(
            (trial for trial in same if trial.value != math.inf), key=lambda trial: trial.value or 0
        )

    def summary(self) -> dict[str, Any]:
        check_format(self.name, self.about)
        counts = Counter(map(_kind, self._trials))
        times = [time for trial in self._trials if (time := trial.datetime_complete or trial.datetime_start)]
        return {
            "study": self.name,
            "storage": shown(self.location),
            "model": self.about["model"],
            "problem": self.about["identity"],
            **{kind: counts[kind] for kind in ("trials", "running", "interrupted", "measured")},
            "best_step_time_s": self._latest[0].value if self._latest else None,
            "updated": max(times).isoformat(timespec="seconds") if times else None,
        }

    def details(self) -> dict[str, Any]:
        summary = self.summary()
        best = [
            {"step_time_s": trial.value, "nodes": trial.user_attrs["claim"]["layout"][0]}
            | {key: value for key, value in trial.user_attrs["result"]["plan"].items() if key != "recompute"}
            for trial in self._latest[:_PLANS_SHOWN]
        ]
        return summary | {"best_trials": best}

    def check_idle(self) -> None:
        if any(_kind(trial) == "running" for trial in self._trials):
            raise InputError(f"a search is running in the study {self.name!r}; stop it first")

    def delete(self) -> None:
        """A journal goes with its last study."""
        with database_errors(self.location):
            self.storage.delete_study(self.storage.get_study_id_from_name(self.name))
        if (path := journal_path(self.location, self.name)) and not self.storage.get_all_studies():
            path.unlink(missing_ok=True)
            Path(f"{path}.flock").unlink(missing_ok=True)


def _kind(trial: FrozenTrial) -> str | None:
    claim = trial.user_attrs.get("claim")
    if MEASURED in trial.user_attrs:
        return "measured"
    if not claim or trial.user_attrs.get("released"):
        return None
    if trial.state == TrialState.COMPLETE:
        return "trials"
    return "running" if trial.state == TrialState.RUNNING and not is_dead(claim) else "interrupted"


def list_studies(location: str | None) -> list[Entry]:
    """Only autopar's own: a database may hold others. A folder's unreadable journals are warned of."""
    if location and journal_path(location, "any") is None:
        return [] if is_missing_database(location) else _entries(location)
    entries = []
    for path in journals_in(location):
        try:
            entries += _entries(str(path))
        except InputError as error:
            if path == journal_path(location, "any"):
                raise
            warnings.warn(str(error), AutoparWarning, stacklevel=2)
    return entries


def find_study(location: str | None, name: str) -> Entry:
    """Where `search` would put it, else in any journal of the folder."""
    path = journal_path(location, name)
    entries = _entries(str(path)) if path and path.is_file() else []
    if all(entry.name != name for entry in entries):
        entries = list_studies(location)
    found = [entry for entry in entries if entry.name == name]
    if len(found) > 1:
        places = " and ".join(entry.location for entry in found)
        raise InputError(f"the study {name!r} is in {places}; choose one with --storage")
    if not found:
        known = suggest(name, (entry.name for entry in entries))
        raise InputError(f"there is no study {name!r} in {shown(location or DEFAULT_FOLDER)}; {known}")
    return found[0]


def _entries(location: str) -> list[Entry]:
    with database_errors(location):
        storage = open_storage(location, "any")
        studies = sorted(storage.get_all_studies(), key=lambda study: study.study_name)
    return [
        Entry(study.study_name, study.user_attrs["autopar"], location, storage)
        for study in studies
        if "autopar" in study.user_attrs
    ]
