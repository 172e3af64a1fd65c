"""Loading, changing and saving jobs."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from autopar.config.files import MAX_DEPTH, dump_yaml, parse_yaml, read_yaml
from autopar.config.job import JOB_FORMAT_VERSION, RANDOM_WEIGHTS, Job, Origin, file_name_of, folder_of
from autopar.config.validation import validate
from autopar.errors import InputError

_PATH_KEYS = (
    "cluster.profile",
    "cluster.calibration",
    "model.weights",
    "training.output_dir",
    "data.path",
    "data.validation_path",
    "search.storage",
)
# These hold a path only where something lies there; otherwise a name.
_NAME_OR_PATH_KEYS = (
    "model.pretrained_model_name_or_path",
    "model.model_name_or_path",
    "model.module",
    "data.dataset",
    "data.tokenizer",
    "data.chat_template",
    "search.space",
)
# The path within a SQLite URL is treated like any other, so that a plan and its database can move together.
_SQLITE_FILE = re.compile(r"(sqlite(?:\+\w+)?:///)(?!file:|:memory:)([^?%]+)")


def load_job(source: str | os.PathLike[str] | Mapping[str, Any] | Job, overrides: Iterable[str] = ()) -> Job:
    """Read and validate a job from a YAML or JSON file, or from a mapping.

    `overrides` are `key.path=value` texts, as `--set` takes them. Paths are relative to the job's
    file, or to the working directory for a mapping.
    """
    file_name = None
    if isinstance(source, Job):
        file_name = file_name_of(source)
        tree, folder, where = source.to_dict(), folder_of(source), "job"
    elif isinstance(source, Mapping):
        tree, folder, where = _plain(source), Path.cwd(), "job"
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        tree, folder, where = _plain(read_yaml(path, "job")), path.absolute().parent, str(path)
        file_name = path.name
    else:
        raise InputError(f"a job is a path or a mapping, not {type(source).__name__}")
    if isinstance(tree, dict):
        for override in overrides:
            _set(tree, *_parse_override(override))
    return _finish(tree, folder, file_name, where)


def as_job(job: Job) -> Job:
    """Return a Job, loading it first if the caller passed a path or a mapping."""
    return job if isinstance(job, Job) else load_job(job)


def with_values(job: Job, values: Mapping[str, Any]) -> Job:
    """A copy of the job with these dotted keys set, or removed where the value is None."""
    tree = job.to_dict()
    for key, value in values.items():
        parent, leaf = _parent_of(tree, key)
        if value is None:
            parent.pop(leaf, None)
        else:
            parent[leaf] = value
    return _finish(tree, folder_of(job), file_name_of(job), "job")


def with_full_rows(job: Job) -> Job:
    """Return the job without its data, so that every row is priced and run at `training.seq_len`."""
    return with_values(job, {"data": {"packing": job.data.packing}})


def job_text(job: Job, path: Path) -> str:
    """Return the job as YAML to be saved at `path`, with its paths made relative to that file."""
    folder = path.absolute().parent
    tree = {"version": JOB_FORMAT_VERSION} | job.to_dict()
    _map_paths(tree, lambda key, value: os.path.relpath(value, folder) if os.path.isabs(value) else value)
    return dump_yaml(tree)


def _finish(tree: Any, folder: Path, file_name: str | None, where: str) -> Job:
    def absolute(key: str, value: str) -> str:
        path = os.path.normpath(os.path.join(folder, os.path.expanduser(value)))
        is_path = key in _PATH_KEYS and (key, value) != ("model.weights", RANDOM_WEIGHTS)
        return path if is_path or os.path.exists(path) else value

    if isinstance(tree, dict):
        tree = {key: value for key, value in tree.items() if value is not None or key not in Job.model_fields}
        _map_paths(tree, absolute)
    job = validate(Job, tree, where)
    job._folder, job._origin = folder, Origin(file_name)
    return job


def _map_paths(tree: dict[str, Any], change: Callable[[str, str], str]) -> None:
    for key in _PATH_KEYS + _NAME_OR_PATH_KEYS:
        name, leaf = key.split(".")
        section = tree.get(name)
        value = section.get(leaf) if isinstance(section, dict) else None
        if not (section and isinstance(value, str) and value):
            continue
        if key != "search.storage" or "://" not in value:
            section[leaf] = change(key, value)
        elif database := _SQLITE_FILE.fullmatch(value):
            section[leaf] = database[1] + change(key, database[2])


def _plain(value: Any, depth: int = 0) -> Any:
    """Deep-copy into plain types, so that setting a key changes no caller's mapping or YAML alias."""
    if depth > MAX_DEPTH:
        raise InputError(f"the job is nested deeper than the limit of {MAX_DEPTH} levels")
    if isinstance(value, Mapping):
        return {key: _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not all(key.strip().split(".")):
        raise InputError(f"--set {text}: expected key=value, such as training.seq_len=4096")
    return key.strip(), parse_yaml(value, f"--set {text}")


def _set(tree: dict[str, Any], key: str, value: Any) -> None:
    parent, leaf = _parent_of(tree, key)
    parent[leaf] = value
    if key == "model.model_name_or_path":
        parent.pop("pretrained_model_name_or_path", None)


def _parent_of(tree: dict[str, Any], key: str) -> tuple[Any, str | int]:
    *parents, leaf = key.split(".")
    node: Any = tree
    for part in parents:
        slot = _slot(node, part, key)
        if isinstance(node, dict) and not isinstance(node.get(slot), dict | list):
            node[slot] = {}
        node = node[slot]
    return node, _slot(node, leaf, key)


def _slot(node: Any, part: str, key: str) -> str | int:
    if isinstance(node, dict):
        return part
    if isinstance(node, list) and part.isdecimal() and int(part) < len(node):
        return int(part)
    raise InputError(f"cannot set {key}: there is no item {part}; items of a list count from 0")
