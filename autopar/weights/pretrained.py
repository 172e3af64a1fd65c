"""Finding a job's pretrained weights, and reading each rank's slices of them."""

import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autopar.compat.hugging_face import ignored_keys, optional_keys
from autopar.config.job import RANDOM_WEIGHTS, Job
from autopar.errors import AutoparWarning, InputError
from autopar.models.source import source_of
from autopar.weights.adapters import adapt, no_values
from autopar.weights.companions import download
from autopar.weights.conversion import Stored, locate
from autopar.weights.files import INDEX_FILE, SINGLE_FILE, Reader, has_safetensors
from autopar.weights.fill import by_layer, by_name, fill, first_names, overlaps
from autopar.weights.initial import initialise
from autopar.weights.ranks import own_rank
from autopar.weights.shards import Index, Shard

_OTHER_WEIGHTS = ("*model*.bin", "*.pt", "*.pth", "*.ckpt", "*.gguf", "*.h5", "*.msgpack", "*.safetensors")
_STALE_BUFFERS = r"(^|\.)(inv_freq|position_ids|masked_bias|(attn|attention)\.bias)$"
_FROM_SCRATCH = f"to train from scratch, set model.weights={RANDOM_WEIGHTS}"
_TO_SAFETENSORS = (
    "load the model with from_pretrained, write it with save_pretrained, and give that folder; "
    f"{_FROM_SCRATCH}"
)
_TO_UNQUANTISED = f"give a bf16 or fp32 copy of the model, with no quantization_config; {_FROM_SCRATCH}"


def weights_folder(job: Job) -> Path | None:
    """The folder of the job's weights, downloaded if need be; None if it starts from scratch.

    A job that looks like fine-tuning and has no weights is refused, unless it asks for random ones.
    """
    folder = find_weights(job)
    if folder is not None or job.model.weights == RANDOM_WEIGHTS:
        return folder
    if job.model.pretrained_model_name_or_path and (empty := source_of(job.model).folder):
        raise InputError(
            f"{empty} has no weights (neither {SINGLE_FILE} nor {INDEX_FILE}); "
            f"copy or download them again, or, {_FROM_SCRATCH}"
        )
    if job.training.lora or job.training.freeze:  # A ModelSpec is as much without weights as a preset is.
        key = "training.lora" if job.training.lora else "training.freeze"
        raise InputError(
            f"{key} keeps weights fixed, but {job.model.name or job.model.pretrained_model_name_or_path} "
            "comes without any, so they would stay random. Name a hub id or a model's folder, or set "
            f"model.weights to a checkpoint folder; {_FROM_SCRATCH}"
        )
    return None


def find_weights(job: Job) -> Path | None:
    """Returns the folder of the job's weights, as `weights_folder` does, but never refuses their absence."""
    if job.model.weights == RANDOM_WEIGHTS:
        return None
    if job.model.weights:
        if not has_safetensors(Path(job.model.weights)):
            raise InputError(
                f"model.weights {job.model.weights} is no folder with {SINGLE_FILE} or {INDEX_FILE}"
            )
        return Path(job.model.weights)
    if job.model.pretrained_model_name_or_path is None:
        return None
    source = source_of(job.model)
    if source.folder is not None and not has_safetensors(source.folder):
        for pattern in _OTHER_WEIGHTS:
            for path in sorted(source.folder.glob(pattern)):
                raise InputError(
                    f"{source.folder} keeps its weights in {path.name}, and autopar reads only "
                    f"{SINGLE_FILE} or {INDEX_FILE}: {_TO_SAFETENSORS}"
                )
        return None
    if (source.folder or source.hub_id) and source.config.get("quantization_config"):
        raise InputError(
            f"the weights of {source.name} are quantised, and cannot be trained: {_TO_UNQUANTISED}"
        )
    if source.hub_id is None:
        return source.folder
    folder = download(source, "model*.safetensors", INDEX_FILE)
    if not has_safetensors(folder):
        raise InputError(
            f"{source.name} has no {SINGLE_FILE} on the hub, or the hub cannot be reached and none is "
            f"cached. If its weights are in another format, {_TO_SAFETENSORS}"
        )
    return folder


@torch.no_grad()
def load_pretrained(
    skeleton: nn.Module,
    shards: list[Shard],
    folder: Path,
    adapter: Any = None,
    build: Callable[[], nn.Module] | None = None,
) -> None:
    """Fill shards from a checkpoint. Every rank checks all names and shapes, and reads its own part."""
    reader, groups = Reader(Path(folder)), by_name(skeleton, shards)
    if adapter is not None:
        loaded = _load_adapted(skeleton, groups, reader, adapter)
    else:
        loaded = _load_slices(skeleton, groups, reader)
    # What no checkpoint holds, such as rotary frequencies; `build` is as for `initialise`.
    initialise(skeleton, [shard for name in groups.keys() - loaded for shard in groups[name]], 0, build)


def _load_slices(skeleton: nn.Module, groups: dict[str, list[Shard]], reader: Reader) -> set[str]:
    state = skeleton.state_dict()
    stored = {name: entry for name, entry in locate(skeleton, reader).items() if name in state}
    for name, entry in stored.items():
        for key in entry.keys:
            _check_dtype(reader, key, reader.headers[key], state[name])
    sources = _match(skeleton, {name: entry.shape for name, entry in stored.items()}, reader.folder)
    _warn_of_unused(
        skeleton, reader, set(reader.headers).difference(*(each.keys for each in stored.values()))
    )
    for name in groups.keys() & sources.keys():
        first, *tied = sources[name]
        for shard in groups[name]:
            for values, index in _slices(shard, stored[first]):
                shard.write(index, values)
            for other in tied:
                if not all(
                    torch.equal(values.to(shard.local), shard.read(index))
                    for values, index in _slices(shard, stored[other])
                ):
                    raise InputError(
                        f"the model ties {other} to {first}, but they differ in {reader.folder}; "
                        "set model.config_overrides.tie_word_embeddings=false"
                    )
    return set(sources)


def _slices(shard: Shard, stored: Stored) -> Iterable[tuple[Tensor, Index]]:
    for part in stored.parts:
        for within, local in overlaps(shard, part.block):
            yield part.read(within), local


def _load_adapted(
    skeleton: nn.Module, groups: dict[str, list[Shard]], reader: Reader, adapter: Any
) -> set[str]:
    state, headers = skeleton.state_dict(), adapt(adapter, "from_hf", reader.headers)
    for name in headers.keys() & state.keys():
        _check_dtype(reader, name, headers[name], state[name])
    sources = _match(skeleton, {name: tuple(header.shape) for name, header in headers.items()}, reader.folder)
    _warn_of_unused(skeleton, reader, headers.keys() - state.keys())
    waiting = {sources[name][0]: group for name, group in groups.items() if name in sources}
    for keys in by_layer(reader.headers):
        adapted = adapt(adapter, "from_hf", reader.headers | {key: reader.read(key).clone() for key in keys})
        for name in [name for name in waiting if not adapted[name].is_meta]:
            fill(waiting.pop(name), adapted[name])
        del adapted
    if waiting:
        raise no_values("from_hf", next(iter(waiting)))
    return set(sources)


def _check_dtype(reader: Reader, key: str, stored: Tensor, expected: Tensor) -> None:
    if expected.is_floating_point() and not (stored.is_floating_point() and stored.itemsize > 1):
        raise InputError(f"{reader.folder}: {key} is quantised, and cannot be trained: {_TO_UNQUANTISED}")


def _match(skeleton: nn.Module, shapes: dict[str, tuple[int, ...]], folder: Path) -> dict[str, list[str]]:
    """Maps each tensor's first name to its names in the checkpoint. Raises on a wrong or missing one."""
    first, state = first_names(skeleton), skeleton.state_dict()
    names = [name for name in state if name in first]
    sources: dict[str, list[str]] = {}
    for name in filter(shapes.__contains__, names):
        if shapes[name] != tuple(state[name].shape):
            raise InputError(
                f"{folder}: {name} has shape {list(shapes[name])}, and the model needs "
                f"{list(state[name].shape)}; check the model's config and model.config_overrides"
            )
        sources.setdefault(first[name], []).append(name)
    optional = optional_keys(skeleton)
    if missing := [name for name in names if first[name] not in sources and not _matches(name, optional)]:
        raise InputError(
            f"{folder} lacks {_some(missing)}; check that the weights belong to this config, "
            "and check model.config_overrides"
        )
    return sources


def _warn_of_unused(skeleton: nn.Module, reader: Reader, keys: set[str]) -> None:
    expected = [_STALE_BUFFERS, *ignored_keys(skeleton)]
    if own_rank() == 0 and (unused := sorted(key for key in keys if not _matches(key, expected))):
        message = f"the model has no place for {_some(unused)} in {reader.folder}, so they are not trained"
        warnings.warn(message, AutoparWarning, stacklevel=2)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def _some(names: list[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
