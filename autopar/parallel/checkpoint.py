"""The checkpoint of a user's own loop, which any plan resumes.

Each save goes to a new subfolder, and then replaces the manifest, which names it. A save that is cut off
therefore leaves the last one whole, and the folder's other files are never touched.
"""

import io
import pickle
import re
import shutil
import uuid
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from autopar.errors import AutoparError, InputError, one_line
from autopar.parallel.internals import ModelInternals
from autopar.parallel.optimizer_state import OptimizerState
from autopar.weights import checksums
from autopar.weights.distributed import read_shards, stored_names
from autopar.weights.files import fingerprint_of, flush_to_disk
from autopar.weights.ranks import by_first_rank, on_every_rank
from autopar.weights.shards import Shard

LOOP_CHECKPOINT_FORMAT_VERSION = 1
_MANIFEST, _UNSHARDED = "checkpoint.json", "unsharded.pt"
_SUBFOLDER = re.compile(r"autopar-[0-9a-f]{32}")


def save_checkpoint(
    internals: ModelInternals, folder: Path, state: OptimizerState | None, extra: Any
) -> None:
    states, unsharded_states = state.to_save() if state else ([], None)
    base = _base_fingerprint(internals)
    shards = _model_shards(internals, with_frozen=base is None) + _reference_shards(internals) + states
    unsharded = {"optimizer": unsharded_states, "extra": extra}
    subfolder = by_first_rank(partial(_begin, folder, unsharded))
    try:
        written = checksums.write_checked(shards, subfolder)
        by_first_rank(partial(_commit, subfolder, written, {"step": internals.runtime.step, "base": base}))
    except AutoparError as error:
        by_first_rank(partial(_remove_all_but_current, folder))
        raise AutoparError(
            f"cannot write a checkpoint in {folder}: {error}. An earlier one is kept"
        ) from None


def load_checkpoint(internals: ModelInternals, folder: Path, state: OptimizerState | None) -> Any:
    try:
        manifest = by_first_rank(partial(_read_manifest, folder))
        subfolder = folder / manifest["subfolder"]
        checksums.check_files(subfolder, manifest["checksums"])
    except checksums.DamagedError as error:
        raise InputError(f"{folder} holds no whole checkpoint from save_checkpoint: {error}") from None
    unsharded = torch.load(subfolder / _UNSHARDED, map_location="cpu", weights_only=True)
    try:
        if manifest["base"] not in (None, _base_fingerprint(internals)):
            raise InputError("its frozen weights are those of pretrained files that this model did not load")
        stored = stored_names(subfolder)
        shards = _model_shards(internals, with_frozen=manifest["base"] is None)
        reference = _reference_shards(internals)
        has_reference = any(name.startswith("reference.") for name in stored)
        _check_same_tensors(shards, stored)
        if state:
            on_every_rank(partial(state.check, unsharded["optimizer"]))
        read_shards(shards + (reference if has_reference else []), subfolder)
        if state:
            read_shards(state.allocate(unsharded["optimizer"]), subfolder)
    except InputError as error:
        raise InputError(f"{folder} belongs to another model or optimizer: {error}") from None
    if internals.reference and not has_reference:
        internals.reference.update()
    if manifest["base"] is None:
        internals.pretrained = None
    internals.runtime.step = manifest["step"]  # It seeds dropout.
    return unsharded["extra"]


def _base_fingerprint(internals: ModelInternals) -> str | None:
    """Identifies the files that hold the frozen weights, which a checkpoint then leaves out. Collective."""
    has_frozen = any(on_every_rank(lambda: bool(internals.frozen_names)))
    if not (has_frozen and internals.pretrained):
        return None
    return by_first_rank(partial(fingerprint_of, internals.pretrained))


def _model_shards(internals: ModelInternals, with_frozen: bool) -> list[Shard]:
    return [
        replace(shard, name=f"model.{shard.name}")
        for shard in internals.persistent_shards(with_frozen=with_frozen)
    ]


def _reference_shards(internals: ModelInternals) -> list[Shard]:
    shards = internals.reference.shards if internals.reference else []
    return [replace(shard, name=f"reference.{shard.name}") for shard in shards]


def _check_same_tensors(shards: list[Shard], stored: set[str]) -> None:
    held = set().union(*on_every_rank(lambda: {shard.name for shard in shards}))
    if surplus := sorted(name for name in stored - held if name.startswith("model.")):
        raise InputError(
            f"it has {surplus[0].removeprefix('model.')}, which this model lacks or keeps frozen"
        )


def _read_manifest(folder: Path) -> dict[str, Any]:
    return checksums.read_manifest(folder / _MANIFEST, LOOP_CHECKPOINT_FORMAT_VERSION)


def _begin(folder: Path, unsharded: dict[str, Any]) -> Path:
    """Makes the new subfolder, with the values that are not sharded."""
    buffer = io.BytesIO()
    try:
        torch.save(unsharded, buffer)
        # Loading runs no code, so only what it will accept may be saved.
        torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise InputError(
            "`extra` and the optimizer's settings may hold only tensors, numbers, strings, and lists and "
            f"dicts of them ({one_line(error)})"
        ) from None
    if (folder / _MANIFEST).exists():
        try:
            _read_manifest(folder)
        except checksums.DamagedError:
            raise InputError(
                f"{folder / _MANIFEST} is damaged or not autopar's; remove it, or choose another folder"
            ) from None
    subfolder = folder / f"autopar-{uuid.uuid4().hex}"
    with checksums.plain_errors(subfolder):
        subfolder.mkdir(parents=True)
        (subfolder / _UNSHARDED).write_bytes(buffer.getvalue())
    return subfolder


def _commit(subfolder: Path, written: dict[str, Any], fields: dict[str, Any]) -> None:
    folder, written = subfolder.parent, written | {_UNSHARDED: checksums.checksum_of(subfolder / _UNSHARDED)}
    with checksums.plain_errors(folder):
        flush_to_disk([subfolder / _UNSHARDED, subfolder])
        fields = fields | {"subfolder": subfolder.name, "checksums": written}
        checksums.write_manifest(folder / _MANIFEST, LOOP_CHECKPOINT_FORMAT_VERSION, fields)
        flush_to_disk([folder])
    _remove_all_but_current(folder)


def _remove_all_but_current(folder: Path) -> None:
    current = _read_manifest(folder)["subfolder"] if (folder / _MANIFEST).exists() else None
    for path in folder.iterdir():
        if _SUBFOLDER.fullmatch(path.name) and path.name != current:
            shutil.rmtree(path, ignore_errors=True)
