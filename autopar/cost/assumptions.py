"""What an estimate takes for granted that would surprise its reader."""

import warnings
from collections.abc import Iterator

from autopar.cost.compute.attention_kernels import Kernel, kernel_for
from autopar.cost.compute.scans import has_scan_kernels
from autopar.cost.engines import profile_of
from autopar.errors import AutoparWarning
from autopar.graph.routed import unrouted_blocks
from autopar.hardware.calibration import Calibration
from autopar.plan.workload import Workload


def warn_of_assumptions(workload: Workload, calibration: Calibration | None = None) -> None:
    """`calibration` takes the place of the one that the job names."""
    for message in _assumptions(workload, calibration):
        warnings.warn(message, AutoparWarning, stacklevel=3)


def _assumptions(workload: Workload, calibration: Calibration | None) -> Iterator[str]:
    job = workload.job
    if "name" not in job.optimizer.model_fields_set:
        yield "the job states no optimizer, so it is priced as AdamW; set optimizer.name to say which"
    if unwritten := _beyond_export(workload):
        yield f"`autopar export` cannot write {unwritten} for {job.engine}, so state the plan there by hand"
    fitted_to = calibration.engine if calibration else workload.hardware.calibrated_engine
    if fitted_to not in (None, job.engine):
        yield (
            f"the calibration is of engine {fitted_to}, but engine is {job.engine}, so it may mislead; "
            "calibrate on this engine, or leave the calibration out"
        )
    if not (profile_of(workload.engine).has_kernel_for_every_mixer or workload.hardware.is_cpu) and (
        slow := _without_kernels(workload)
    ):
        has_scans = {"the delta rule", "the Mamba scan"} & set(slow)
        yield (
            f"engine {job.engine} is priced with plain PyTorch for {' and '.join(slow)}, which may be many "
            "times slower than a kernel; compare with --set engine=torchtitan or --set engine=megatron"
        ) + bool(has_scans) * (
            ", or set cluster.scan_kernels if the cluster has flash-linear-attention or mamba-ssm"
        )


def _beyond_export(workload: Workload) -> str | None:
    """The trainer may well run such a job, with a model or a recipe of the user's own."""
    training, known = workload.job.training, workload.engine.model_types
    if known is not None and workload.graph.model_type not in known:
        return f"a {workload.graph.model_type} model"
    return "a job with frozen weights" if known is not None and (training.lora or training.freeze) else None


def _without_kernels(workload: Workload) -> list[str]:
    kinds = workload.graph.layer_types
    cores = [(op.kind, op.core) for kind in kinds for op in kind.ops if op.core]
    scans = set() if has_scan_kernels(workload) else {name for name, _ in cores}
    altered = {kernel_for(workload, core, workload.seq_len) for _, core in cores if core.alters_scores}
    found = {
        "the delta rule": "delta_rule" in scans,
        "the Mamba scan": "mamba2" in scans,
        "attention with sinks or soft-capping": Kernel.BLOCKS in altered
        or (Kernel.FLEX in altered and not workload.job.training.compile),
        "experts that all see every token": any(map(unrouted_blocks, kinds)),
    }
    return [name for name, is_found in found.items() if is_found]
