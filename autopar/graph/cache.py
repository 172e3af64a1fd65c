"""Finds a job's graph: among the presets' graphs, in the cache on disk, or else by tracing the model."""

import gc
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path
from pydantic import TypeAdapter

from autopar.config.files import write_atomically
from autopar.config.job import Job
from autopar.config.overrides import TARGET_KEY
from autopar.errors import InputError
from autopar.graph.declared import with_mtp_layers, with_op_counts
from autopar.graph.presets import shipped_jobs, shipped_text
from autopar.graph.records import ModelGraph
from autopar.hardware.catalog import catalog_name
from autopar.models.handlers import has_user_patterns
from autopar.models.images import takes_images
from autopar.models.source import overrides_of, source_of
from autopar.models.spec import import_job_module
from autopar.modules.entries import (
    Entries,
    effects_of,
    entries_in_force,
    replacement_of,
    runs_users_code,
    stated_conditions,
)
from autopar.modules.families import CHUNKED_LOSS

_loaded: dict[str, ModelGraph] = {}


def graph_of(job: Job, conditions: Mapping[str, bool] | None = None) -> ModelGraph:
    """Return the graph of the job's model, with its overrides applied.

    `conditions` says which of the overrides' `when` clauses hold. By default the job's own plan decides.
    """
    import_job_module(job)
    entries = entries_in_force(job, stated_conditions(job) if conditions is None else conditions)
    if job.model.name:
        return with_op_counts(_trace(job, entries), job.model.op_counts)
    config, overrides = source_of(job.model).config, overrides_of(job.model)
    # No key can cover what a user's own code does, so such graphs are traced each time.
    is_traced = job.model.module or has_user_patterns() or runs_users_code(entries)
    graph = _trace(job, entries) if is_traced else _stored(job, config, entries)
    return with_mtp_layers(with_op_counts(graph, job.model.op_counts), config, overrides)


def cache_folder() -> Path:
    return Path(os.environ.get("AUTOPAR_CACHE_DIR") or user_cache_path("autopar")).absolute()


def digest(tree: Any) -> str:
    return hashlib.sha256(json.dumps(tree, sort_keys=True).encode()).hexdigest()


def fingerprint(graph: ModelGraph) -> str:
    """Hash the model's shapes, and none of its traced costs, so that a better trace keeps a study's name."""
    layer_types = {
        layer_type.name: layer_type for layer_type in (graph.embedding, *graph.layer_types, graph.head)
    }
    shapes = {
        name: (
            [(p.name, p.shape, p.trainable, p.tied_to) for p in layer_type.parameters],
            [(block.heads, block.kv_heads, block.top_k) for block in layer_type.blocks]
            if layer_type.named_block_counts is None
            else layer_type.named_block_counts,
            [(op.core.window, op.core.chunk, op.core.dropout) for op in layer_type.ops if op.core],
        )
        for name, layer_type in layer_types.items()
    }
    stack = [digest(shapes[layer.kind]) for layer in graph.towers + graph.layers]
    return digest([graph.model_type, shapes["embedding"], stack, graph.mtp_layers, shapes["head"]])


def fresh_preset_graphs() -> Iterator[tuple[Job, str, bytes]]:
    """Trace each graph that ships with the package, and yield its job, its key and its JSON."""
    for job in shipped_jobs():
        entries = entries_in_force(job, {})
        yield job, _key(job, source_of(job.model).config, entries), _json_of(_trace(job, entries))


def _trace(job: Job, entries: Entries) -> ModelGraph:
    # Importing PyTorch and Transformers makes millions of lasting objects, which the garbage collector
    # would otherwise scan again and again.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        from autopar.graph.reading import read_graph

        return read_graph(job, entries)
    finally:
        if was_collecting:
            gc.enable()


def _stored(job: Job, config: dict[str, Any], entries: Entries) -> ModelGraph:
    """Return a shipped or cached graph, and trace and cache it if there is none."""
    if graph := _with_chunked_loss(job, config, entries):
        return graph
    key = _key(job, config, entries)
    if key not in _loaded:
        if text := shipped_text(key):
            _loaded[key] = _adapter().validate_json(text)
        else:
            path = cache_folder() / "graphs" / f"{digest([key, _tracer_version()])}.json"
            _loaded[key] = _read(path) or _write(path, _trace(job, entries))
    return _loaded[key]


def _with_chunked_loss(job: Job, config: dict[str, Any], entries: Entries) -> ModelGraph | None:
    """Derive the graph of a job that chunks its loss from the graph without, to save a second trace.

    ChunkedLoss changes only `loss_chunks`. This gives None wherever it takes the model to tell whether the
    override applies, or what else it changes.
    """
    chunking = [entry for entry in entries if (entry.replace_module or {}).get(TARGET_KEY) == CHUNKED_LOSS]
    if len(chunking) != 1:
        return None
    (entry,) = chunking
    if list(entry.globs) != ["*"] or entry.module_type or list(effects_of(entry)) != ["replace_module"]:
        return None
    graph = _stored(job, config, tuple(other for other in entries if other is not entry))
    replacement = replacement_of(job, entry)
    if replacement is None or graph.unsupported.keys() & {"loss_parallel", "tp"}:
        return None
    return replace(graph, loss_chunks=replacement.selectors["chunks"])


def _key(job: Job, config: dict[str, Any], entries: Entries) -> str:
    """Hash all that a trace depends on, except autopar's own code."""
    return digest(
        {
            "libraries": _library_versions(),
            "config": config,
            "model": job.model.model_dump(mode="json", include={"config_overrides", "attn_implementation"}),
            "unseen": [count.match for count in job.model.op_counts],
            "is_fp32": job.training.precision == "fp32",
            "is_cpu": catalog_name(job.cluster.device) == "cpu",
            "overrides": [(entry.to_dict(), repr(replacement_of(job, entry))) for entry in entries],
            "lora": job.training.lora and job.training.lora.model_dump(exclude={"merge", "use_rslora"}),
            "freeze": job.training.freeze,
            **({"takes_images": True} if takes_images(job) else {}),
        }
    )


def _json_of(graph: ModelGraph) -> bytes:
    return _adapter().dump_json(graph, exclude_defaults=True)


def _read(path: Path) -> ModelGraph | None:
    """Read a cached graph. A missing or damaged file gives None, and the caller traces the model again."""
    with suppress(OSError, ValueError):
        checksum, _, text = path.read_bytes().partition(b"\n")
        if checksum.decode() == hashlib.sha256(text).hexdigest():
            return _adapter().validate_json(text)
    return None


def _write(path: Path, graph: ModelGraph) -> ModelGraph:
    text = _json_of(graph)
    with suppress(InputError):  # a cache that cannot be written costs only time
        write_atomically(path, f"{hashlib.sha256(text).hexdigest()}\n{text.decode()}")
    return _adapter().validate_json(text)


@cache
def _adapter() -> TypeAdapter[ModelGraph]:
    return TypeAdapter(ModelGraph)


@cache
def _library_versions() -> list[str]:
    # A build's suffix, such as +cu128, names kernels, and a trace on the meta device runs none.
    return [version(name).partition("+")[0] for name in ("torch", "transformers")]


def _tracer_version() -> str:
    return source_digest("compat", "graph", "models", "modules")


@cache
def source_digest(*folders: str) -> str:
    """Hash the code and data in these folders of the package. Unlike a version number, it cannot lag."""
    package = Path(__file__).parents[1]
    files = sorted(path for folder in folders for path in (package / folder).rglob("*.*"))
    texts = (path.read_bytes() for path in files if path.suffix in (".py", ".yaml"))
    return hashlib.sha256(b"\0".join(texts)).hexdigest()
