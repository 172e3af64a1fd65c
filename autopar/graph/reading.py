"""Reads a job's model: builds it on the meta device, and traces it in the first way that it accepts."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from autopar.compat.hugging_face import is_transformers, supports_sdpa
from autopar.config.job import Job, LoraSection, folder_of
from autopar.errors import AutoparError, InputError, one_line
from autopar.graph.adapters import with_adapters
from autopar.graph.assembly import assemble
from autopar.graph.placements import Placements
from autopar.graph.records import ModelGraph
from autopar.graph.shapes import shapes_of, trace_own
from autopar.graph.towers import make_tower_traceable, with_tower_in_use
from autopar.graph.tracing import Trace, Tracer
from autopar.hardware.catalog import catalog_name
from autopar.models import anatomy, attention, direct
from autopar.models.build import DTYPES, build_model, use_kernels
from autopar.models.images import takes_images
from autopar.models.lora import adapted_paths, saved_parameters
from autopar.models.spec import spec_of
from autopar.modules.entries import Entries
from autopar.modules.matching import match_modules
from autopar.modules.replacing import apply_users_code


def read_graph(job: Job, entries: Entries = ()) -> ModelGraph:
    """Trace the job's model into a graph. `entries` are the overrides in force."""
    with _quietly(uses_transformers=job.model.name is None), torch.random.fork_rng(devices=[]):
        with torch.device("meta"):
            model = build_model(job)
            matched = match_modules(model, job, entries)
            apply_users_code(model, matched, folder_of(job))
        adapted = _train_only_adapted(model, job.training.lora) if job.training.lora else []
        for path, found in matched.items():  # Different overrides make different layer types.
            model.get_submodule(path).__dict__["_autopar_overrides"] = repr(found)
        dtype = DTYPES[job.training.precision]
        model.to("meta")
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype) if parameter.is_floating_point() else parameter.data
        if takes_images(job):
            make_tower_traceable(model)
        tracer, implementation, traces = _trace(model, job, dtype)
        try:
            graph = assemble(tracer, implementation, traces, dtype, Placements(model, matched))
        except AutoparError:
            raise
        except Exception as error:
            raise InputError(
                f"cannot make out the layers of {type(model).__name__} ({one_line(error)}); each must take "
                "the hidden state first and return it first. A ModelSpec can wrap them so."
            ) from error
    graph = with_tower_in_use(graph, model) if takes_images(job) else graph
    graph = _with_own_stages(graph, job)
    return with_adapters(graph, adapted, job.training.lora) if job.training.lora else graph


def _with_own_stages(graph: ModelGraph, job: Job) -> ModelGraph:
    """Settle what passes between stages. A `pipelining_fn` replaces the forward that the trace read."""
    if not ((spec := spec_of(job)) and spec.pipelining_fn):
        carried_bytes = graph.carried_tokens * graph.hidden_size * graph.element_bytes
        return replace(graph, carried_bytes_per_token=-(-carried_bytes // job.training.seq_len))
    reason = "its forward counts positions, and its pipelining_fn replaces that forward"
    refused = {"cp": reason} if graph.embedding.position_reads else {}
    return replace(graph, carried=(), carried_tokens=0, unsupported=refused | graph.unsupported)


def _train_only_adapted(model: nn.Module, lora: LoraSection) -> list[str]:
    """Freeze all but `modules_to_save` and the weights that get an adapter, and name those weights."""
    names = [f"{path}.weight" for path in adapted_paths(model, lora)]
    if not names:
        raise InputError(
            "training.lora finds no linear to adapt; check training.freeze and training.lora.modules_to_save"
        )
    trained = [*map(model.get_parameter, names), *saved_parameters(model, lora)]
    model.requires_grad_(False)
    for parameter in trained:
        parameter.requires_grad_()
    return names


@contextmanager
def _quietly(uses_transformers: bool) -> Iterator[None]:
    """Silence warnings, such as Transformers' about generation and missing kernels, during a trace."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if not uses_transformers:
            yield
            return
        from transformers.utils import logging

        level = logging.get_verbosity()
        logging.set_verbosity_error()
        try:
            yield
        finally:
            logging.set_verbosity(level)


def _trace(model: Any, job: Job, dtype: torch.dtype) -> tuple[Tracer, str, list[Trace]]:
    """Trace the model with autopar's attention if the family accepts it, and otherwise with its own."""
    base, implementations = _first_tracer(model, job)
    shapes = shapes_of(model)
    failure: Exception | None = None
    for skips_repeats, casts_buffers in ((True, False), (False, False), (True, True)):
        if casts_buffers:  # some families multiply by a buffer, and so need it in the weights' type
            model.to(dtype)
        for implementation in implementations:
            is_ours = implementation == attention.IMPLEMENTATION
            tracer = replace(base, masks_itself=not is_ours, skips_repeats=skips_repeats)
            if is_transformers(model):
                use_kernels(model, implementation)
            try:
                if tracer.inputs_fn or not is_transformers(model):
                    tracer, traces = trace_own(tracer, job.training.seq_len)
                    return tracer, implementation, traces
                first = tracer.run(*shapes[0])
                # A family that attends by itself may have ignored our mask, and so would see the future.
                if is_ours and not any(event.op == "attention" for event in first.recorder.events):
                    continue
                return tracer, implementation, [first] + [tracer.run(*shape) for shape in shapes[1:]]
            except AutoparError:
                raise
            except Exception as error:
                failure = error
    assert failure is not None
    raise _untraceable_error(base, job, failure) from failure


def _first_tracer(model: Any, job: Job) -> tuple[Tracer, list[str]]:
    """Return the tracer to start from, and the attention implementations to try, the preferred one first."""
    implementations = ["own"]
    if is_transformers(model):
        fused = ["sdpa"] if supports_sdpa(model) and job.model.attn_implementation == "sdpa" else []
        implementations = [attention.IMPLEMENTATION, *fused, "eager"]
    tracer = Tracer(
        model,
        anatomy.layers_of(model),
        on_cpu=catalog_name(job.cluster.device) == "cpu",
        unseen=tuple(count.match for count in job.model.op_counts),
    )
    if spec := spec_of(job):
        # A parallelize_fn does its own cp, so autopar must leave the model's attention and positions alone.
        is_direct = not is_transformers(model) and not spec.parallelize_fn
        tracer = replace(tracer, is_direct=is_direct, inputs_fn=spec.example_inputs_fn)
        implementations = [direct.IMPLEMENTATION] if is_direct else implementations
    if tracer.inputs_fn:
        anatomy.cast_inputs_to_weights(model)
        implementations = [name for name in implementations if name != attention.IMPLEMENTATION]
    return tracer, implementations


def _untraceable_error(tracer: Tracer, job: Job, failure: Exception) -> InputError:
    name = type(tracer.model).__name__
    if tracer.inputs_fn:
        return InputError(
            f"cannot trace {name} on the meta device with example_inputs_fn's inputs "
            f"({one_line(failure)}). `tokens` is the length that its layers get, and training.seq_len "
            f"({job.training.seq_len}) must be one that it takes."
        )
    return InputError(
        f"cannot trace {name} on token ids on the meta device ({one_line(failure)}). "
        "Correct its config with model.config_overrides, or declare the module that fails in model.op_counts."
        + " If it takes other inputs, give its ModelSpec an example_inputs_fn."
        * bool(spec_of(job))
    )
