"""Everything that is given before a plan is chosen."""

from dataclasses import dataclass
from functools import cached_property

from autopar.config.job import Job
from autopar.errors import InputError
from autopar.graph.cache import graph_of
from autopar.graph.records import ModelGraph
from autopar.graph.routed import with_routed_experts
from autopar.hardware.catalog import Hardware, hardware_of
from autopar.models.spec import AXES, spec_of
from autopar.modules.entries import NoMatchError, stated_conditions
from autopar.plan.engines import Engine, engine_named


@dataclass(frozen=True, eq=False)
class Workload:
    job: Job
    graph: ModelGraph
    hardware: Hardware
    engine: Engine
    conditions: dict[str, bool]  # which of the overrides' `when` the graph takes to hold

    @property
    def offloads(self) -> bool:
        return self.job.accelerator.offload is True

    @property
    def seq_len(self) -> int:
        return self.job.training.seq_len

    @property
    def global_batch_size(self) -> int:
        return self.job.training.global_batch_size

    @cached_property
    def refusals(self) -> dict[str, str]:
        return refusals_of(self.job, self.graph)


def refusals_of(job: Job, graph: ModelGraph) -> dict[str, str]:
    """The axes and options that this model cannot use, each with its reason."""
    refusals = dict(graph.refusals)
    spec = spec_of(job)
    if spec is None:
        return refusals
    # A hook replaces autopar's own step, so what the trace found against that step does not apply.
    hooked = (("tp", "cp", "ep") if spec.parallelize_fn else ()) + (("pp",) if spec.pipelining_fn else ())
    for axis in AXES:
        is_declared = axis in (spec.supported_axes or ())
        if axis in hooked and is_declared:
            refusals.pop(axis, None)
        elif not is_declared and (axis in hooked or spec.supported_axes is not None):
            refusals[axis] = f"ModelSpec {spec.name!r} does not list {axis} in supported_axes"
    if spec.parallelize_fn:
        reason = f"ModelSpec {spec.name!r} has its own parallelize_fn"
        refusals |= dict.fromkeys(("sequence_parallel", "loss_parallel"), reason)
    return refusals


def workload_of(job: Job, conditions: dict[str, bool] | None = None) -> Workload:
    """`conditions` are by default those of the job's own plan."""
    hardware, engine = hardware_of(job.cluster), engine_named(job.engine)
    has_fp8 = hardware.fp8_flops_per_s is not None or hardware.is_cpu  # which emulates it
    if job.training.precision == "fp8" and not has_fp8:
        raise InputError(
            f"training.precision is fp8, but {hardware.device} has no float8 units; "
            "use bf16, or state cluster.fp8_tflops"
        )
    if job.accelerator.async_tp and not engine.has_async_tp:
        raise InputError(
            f"accelerator.async_tp is true, but engine {engine.name} cannot overlap tp traffic; "
            "set it to false, or choose engine torchtitan or megatron"
        )
    holding = stated_conditions(job) if conditions is None else conditions
    graph = graph_of(job, holding)
    graph = with_routed_experts(graph) if engine.has_own_models else graph
    if conditions is None and holding.get("sequence_parallel") and "sequence_parallel" in graph.refusals:
        return workload_of(job, holding | {"sequence_parallel": False})
    products = (op.product for kind in graph.kinds for op in kind.ops if op.product)
    if not has_fp8 and any(product.number_format == "fp8" for product in products):
        raise NoMatchError(
            f"plan_overrides ask for float8, but {hardware.device} has no float8 units; "
            "remove that entry, or use a scheme with is_fake_quantize"
        )
    if graph.max_positions is not None and job.training.seq_len > graph.max_positions:
        raise InputError(
            f"training.seq_len is {job.training.seq_len}, but the model learns only {graph.max_positions} "
            "positions; shorten it, or raise max_position_embeddings in model.config_overrides"
        )
    return Workload(job, graph, hardware, engine, holding)
