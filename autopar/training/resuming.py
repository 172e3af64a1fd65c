"""Keeps a run on the weights, rows and defaults that it started with, although today's may differ."""

import datetime
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from autopar.codegen.sources import OLD_PRESET_SUFFIX
from autopar.config.files import write_atomically
from autopar.config.job import RANDOM_WEIGHTS, Job
from autopar.config.loading import with_values
from autopar.data import Batches
from autopar.data.clock import today
from autopar.graph.cache import cache_folder
from autopar.models.images import image_family
from autopar.models.source import source_of
from autopar.training.identity import DATA_KEY, FROZEN_KEY, Beginning, Identity
from autopar.training.manifest import DamagedError, Manifest
from autopar.training.output import CHECKPOINTS, FINAL, output_folder
from autopar.weights.files import has_safetensors

_WEIGHTS_KEY = "the fingerprint of the pretrained weights"


def as_started(job: Job) -> tuple[Job, Beginning]:
    """The job with the defaults that its run began under, and what else that run recorded."""
    folder = output_folder(job)
    saved = _newest_identity(folder)
    if saved is None:
        return job, Beginning()
    if saved.beginning.format == 1:
        job = with_values(job, _format_1_defaults(job, saved, folder))
    # Without pretrained weights the checkpoint is the only copy of the frozen ones, so they are not rounded.
    has_own_base = (job.training.lora or job.training.freeze) and not saved.fixed[_WEIGHTS_KEY]
    is_unstated = "frozen_weights" not in job.training.dtypes.model_fields_set
    if has_own_base and is_unstated and saved.free.get(FROZEN_KEY, "fp32") == "fp32":
        job = with_values(job, {FROZEN_KEY: "fp32"})
    return job, saved.beginning


def batches_as_started(job: Job, vocab_size: int, beginning: Beginning) -> tuple[Batches, Beginning]:
    """The run's training rows. Where its date was not recorded, it is the one that gives the saved rows."""
    folder = output_folder(job)
    saved = None if beginning.date else _newest_identity(folder)
    for date in [beginning.date] if beginning.date else _likely_dates(folder):
        batches = Batches(job, vocab_size, rows_version=beginning.rows_version, date=date)
        if not (saved and batches.is_dated) or batches.fingerprint == saved.fixed[DATA_KEY]:
            break
    return batches, replace(beginning, date=date)


def _likely_dates(folder: Path) -> list[str]:
    """The day of a format 1 run's oldest file, the earlier days of that release's indexes, and today."""
    began = min(_dates_of(folder, "*"), default=today())
    indexed = sorted(
        (date for date in _dates_of(cache_folder() / "data", "*.rows") if date < began), reverse=True
    )
    return list(dict.fromkeys([began, *indexed, today()]))


def _dates_of(folder: Path, pattern: str) -> set[str]:
    return {datetime.date.fromtimestamp(path.lstat().st_mtime).isoformat() for path in folder.glob(pattern)}


def _newest_identity(folder: Path) -> Identity | None:
    for place in (*sorted((folder / CHECKPOINTS).glob("step-*[0-9]"), reverse=True), folder / FINAL):
        with suppress(DamagedError):
            return Manifest.read(place).identity
    return None


def _format_1_defaults(job: Job, saved: Identity, folder: Path) -> dict[str, Any]:
    """Such a run saved fp32, took random weights where it found none, and had presets with fewer fields."""
    defaults = {"save_dtype": "fp32", "save_without_overrides": True}
    values: dict[str, Any] = {
        f"training.{key}": defaults[key] for key in defaults.keys() - job.training.model_fields_set
    }
    if image_family(job):  # It trained on text alone, whatever its rows or `vision_tokens` said.
        values |= {"data.images": False, "training.vision_tokens": None}
    source = None if job.model.name else source_of(job.model)
    has_weights = source and (source.hub_id or (source.folder and has_safetensors(source.folder)))
    if not (job.model.weights or has_weights or saved.fixed[_WEIGHTS_KEY]):
        values["model.weights"] = RANDOM_WEIGHTS
    if source and not (source.hub_id or Path(source.name).is_absolute()):
        # The fields that the preset has gained since are left out again. A change in any other is refused.
        had = {key.split(".")[2] for key in saved.fixed if key.startswith("model.config.")}
        old = {key: value for key, value in source.config.items() if key in had}
        if old != source.config:
            write_atomically(path := folder / f"{source.name}{OLD_PRESET_SUFFIX}", json.dumps(old, indent=1))
            values |= {"model.pretrained_model_name_or_path": str(path)}
    return values
