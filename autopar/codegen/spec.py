"""CodegenSpec: the part of a job that shapes its code, and the signature of that part."""

import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from autopar.codegen.overrides import canonical_override, schemes_in_use
from autopar.codegen.sources import source_fields, target_digests
from autopar.config.job import Job, file_name_of, folder_of
from autopar.config.launcher import world_size_variable
from autopar.config.loading import as_job, with_values
from autopar.config.lora import adapter_settings
from autopar.errors import InputError
from autopar.graph.cache import digest
from autopar.models.spec import spec_of
from autopar.modules.entries import Entries, entries_in_force
from autopar.plan.plan import Plan
from autopar.plan.resolving import plan_of
from autopar.plan.workload import workload_of

MODELING_FILE = "modeling.py"
_SIGNATURE_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class CodegenSpec:
    """What shapes a job's generated code, as plain data. Make one with `autopar.project_codegen_spec`."""

    source: dict[str, Any]
    parallel_dims: dict[str, Any]
    overrides: list[dict[str, Any]]
    transform_specs: dict[str, Any]
    target: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def signature(self) -> str:
        """A SHA-256 of all but the locations: the target, and the path of a local model."""
        source = self.source | {"model_id": portable_name(self)}
        return digest([_SIGNATURE_VERSION, source, self.parallel_dims, self.overrides, self.transform_specs])


def project_codegen_spec(job: Job) -> CodegenSpec:
    """Project the job onto what shapes its code. Nothing is written beside the job."""
    job = as_job(job)
    workload = workload_of(_with_any_batch(as_launched(job)))
    plan = plan_of(workload)
    spec = CodegenSpec(
        source=source_fields(job, workload.graph),
        parallel_dims=_parallel_dims(job, plan),
        overrides=[canonical_override(job, entry) for entry in job.plan_overrides],
        transform_specs=_transforms(job, plan, entries_in_force(job, workload.conditions)),
        target={},
    )
    folder = named_folder(job) or folder_of(job) / "generated" / spec.signature[:16]
    return replace(spec, target={"enabled": job.codegen, "folder": str(folder), "file_name": MODELING_FILE})


def _parallel_dims(job: Job, plan: Plan) -> dict[str, Any]:
    """Every stated option of the plan. A new option therefore changes no signature while it is plain."""
    dims = {name: list(value) if isinstance(value, tuple) else value for name, value in plan.stated().items()}
    dims.pop("compile", None)  # It is among the transforms.
    # Signatures have always held these two as the job states them, even where they have no effect.
    stated = {
        "async_tp": bool(job.accelerator.async_tp),
        "cp_method": job.accelerator.cp_method or plan.cp_method,
    }
    return dims | stated | {"offload": plan.offload, "engine": job.engine}


def portable_name(spec: CodegenSpec) -> str | None:
    return None if os.path.isabs(spec.source["model_id"]) else spec.source["model_id"]


def named_folder(job: Job) -> Path | None:
    """Returns the bundle's folder, which is named after the job file, so that a changed job finds it."""
    name = file_name_of(job)
    if name is None:
        return None
    stem, _, suffix = name.partition(".")
    return folder_of(job) / "generated" / (stem if stem and suffix == "yaml" else f"{name}.d")


def as_launched(job: Job) -> Job:
    """Resizes the job's cluster to the launcher's world size, if the job leaves dp unstated."""
    variable = world_size_variable()
    sizes = [getattr(job.accelerator, f"{axis}_size") or 1 for axis in ("tp", "cp", "pp")]
    if not variable or job.accelerator.dp_size is not None or not all(type(size) is int for size in sizes):
        return job
    text, (tp, cp, pp) = os.environ[variable].strip(), sizes
    if not text.isdecimal() or len(text) > 9 or int(text) == 0:
        raise InputError(f"{variable} is {text!r}, not a number of ranks; correct it or unset it")
    ranks, others = int(text), tp * cp * pp
    if ranks % others:
        raise InputError(
            f"{variable} is {ranks}, which tp_size {tp} x cp_size {cp} x pp_size {pp} = {others} does not "
            f"divide ({ranks % others} left over); launch a multiple of {others} ranks, or change a degree"
        )
    if ranks == job.cluster.devices:
        return job
    per_node = ranks if ranks % job.cluster.devices_per_node else job.cluster.devices_per_node
    return with_values(job, {"cluster.nodes": ranks // per_node, "cluster.devices_per_node": per_node})


def _with_any_batch(job: Job) -> Job:
    """Replaces the global batch, which shapes no code, with one that suits every plan."""
    micro_batch = job.training.micro_batch_size
    rows = 2 * job.cluster.devices * (micro_batch if isinstance(micro_batch, int) else 1)
    return job.model_copy(update={"training": job.training.model_copy(update={"global_batch_size": rows})})


def _transforms(job: Job, plan: Plan, entries: Entries) -> dict[str, Any]:
    spec, lora = spec_of(job), job.training.lora
    adapter = spec and spec.state_dict_adapter
    adapter_type = adapter if isinstance(adapter, type) else type(adapter)
    return {
        "config_overrides": job.model.model_dump(mode="json")["config_overrides"],
        "attn_implementation": job.model.attn_implementation,
        "compile": plan.compile,
        "weights": {
            "precision": job.training.precision,
            "freeze": sorted(set(job.training.freeze)),
            "lora": lora and adapter_settings(lora) | {"alpha": float(lora.alpha or 2 * lora.rank)},
            "dtype_schemes": schemes_in_use(job, entries),
        }
        # Of the formats of frozen weights, only this one shapes the code.
        | ({"frozen_weights": "nf4"} if job.training.dtypes.frozen_weights == "nf4" else {}),
        "checkpoint": {"state_dict_adapter": adapter_type.__qualname__} if adapter else {},
        "overrides_in_force": [index for index, entry in enumerate(job.plan_overrides) if entry in entries],
        "code_sha256": target_digests(job, entries),
    }
