"""The code and config that a job's model comes from, by content."""

import hashlib
import sys
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import Any

from autopar.compat.hugging_face import PROVENANCE_KEYS
from autopar.config.job import Job, ModelSection, folder_of
from autopar.config.overrides import TARGET_KEY
from autopar.graph.cache import digest
from autopar.graph.records import ModelGraph
from autopar.models.source import presets, source_of
from autopar.models.spec import import_beside, spec_of
from autopar.modules.entries import Entries, replacement_of
from autopar.modules.targets import import_target

# A resumed run reads its preset's earlier config from a file that has the preset's name and this suffix.
OLD_PRESET_SUFFIX = ".as-started.json"


def source_fields(job: Job, graph: ModelGraph) -> dict[str, Any]:
    if spec := spec_of(job):
        builder = spec.build_model_fn or spec.model
        home = getattr(getattr(builder, "func", builder), "__module__", "")
        name, config, file_digest = job.model.name, None, _job_module_digest(job) or _module_digest(home)
    else:
        source = source_of(_as_stated(job.model))
        config = digest({key: value for key, value in source.config.items() if key not in PROVENANCE_KEYS})
        name, file_digest = source.name, _modeling_digest(graph.model_type, graph.architecture)
    return {
        "model_id": name,
        "architecture": graph.architecture,
        "model_type": graph.model_type,
        "source_sha256": file_digest,
        "config_sha256": config,
        "transformers_version": version("transformers"),
    }


def _as_stated(model: ModelSection) -> ModelSection:
    """Names the preset in place of its earlier config, so that a resumed run keeps its job's bundle."""
    file_name = Path(model.pretrained_model_name_or_path or "").name
    preset = file_name.removesuffix(OLD_PRESET_SUFFIX)
    if preset != file_name and preset in presets():
        return model.model_copy(update={"pretrained_model_name_or_path": preset})
    return model


def target_digests(job: Job, entries: Entries) -> dict[str, list[str]]:
    """Returns digests of the files that `model.module` and each `_target_` outside autopar lead to."""
    paths = {path for entry in entries for path in _target_paths(entry.to_dict())}
    paths |= {found.variant for entry in entries if (found := replacement_of(job, entry))}
    digests = {"model.module": [own]} if (own := _job_module_digest(job)) else {}
    for path in sorted(path for path in paths if not path.startswith("autopar.")):
        defined_in = getattr(import_target(path, folder_of(job)), "__module__", "")
        named = [name for name in accumulate(path.split("."), "{}.{}".format) if name in sys.modules]
        digests[path] = sorted(set(filter(None, map(_module_digest, (defined_in, *named[-1:])))))
    return digests


def _target_paths(tree: Any) -> Iterator[str]:
    if isinstance(tree, dict) and isinstance(tree.get(TARGET_KEY), str):
        yield tree[TARGET_KEY]
    for item in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from _target_paths(item)


def _job_module_digest(job: Job) -> str | None:
    name = job.model.module
    return _module_digest(import_beside(name, folder_of(job)).__name__) if name else None


def _module_digest(name: str) -> str | None:
    """Returns a digest of a module's file, or None if it has none, as in a notebook."""
    try:
        return hashlib.sha256(Path(sys.modules[name].__file__ or "").read_bytes()).hexdigest()
    except (KeyError, AttributeError, OSError):
        return None


@cache
def _modeling_digest(model_type: str, architecture: str) -> str | None:
    """Returns a digest of the Transformers file that defines the class, without importing Transformers."""
    package = find_spec("transformers")
    assert package and package.origin
    files = sorted(Path(package.origin).parent.glob("models/*/modeling_*.py"))
    family = model_type.replace("-", "_")
    # The folder that the type's name starts with is almost always the one.
    files.sort(key=lambda path: -len(path.parent.name) * family.startswith(path.parent.name))
    texts = (path.read_bytes() for path in files)
    text = next((text for text in texts if f"\nclass {architecture}(".encode() in text), None)
    return hashlib.sha256(text).hexdigest() if text else None
