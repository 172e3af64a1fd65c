"""Everything that is given before a plan is chosen."""

from dataclasses import dataclass, replace
from functools import cached_property

from autopar.config.choices import without_options
from autopar.config.job import Job
from autopar.data.lengths import Lengths, lengths_of
from autopar.data.patches import Patches, graph_for_data, patches_of
from autopar.errors import InputError
from autopar.graph.network import network_of
from autopar.graph.records import ModelGraph
from autopar.graph.routed import with_routed_experts
from autopar.graph.topology import Topology, topology_of
from autopar.hardware.catalog import hardware_of
from autopar.hardware.figures import Hardware
from autopar.models.spec import AXES, spec_of
from autopar.modules.entries import NoMatchError, stated_conditions
from autopar.plan.engines import ENGINES, Engine
from autopar.plan.ways_out import TEXT_ALONE


@dataclass(frozen=True, eq=False)
class Workload:
    job: Job
    graph: ModelGraph
    hardware: Hardware
    topology: Topology
    engine: Engine
    conditions: dict[str, bool]  # which of the overrides' `when` the graph takes to hold

    @property
    def seq_len(self) -> int:
        return self.job.training.seq_len

    @property
    def global_batch_size(self) -> int:
        return self.job.training.global_batch_size

    @cached_property
    def lengths(self) -> Lengths | None:
        """The lengths of the data's sequences, or None where every row is taken to be full."""
        found = lengths_of(self.job, self.graph.vocab_size)
        return found if isinstance(found, Lengths) else None

    @cached_property
    def patches(self) -> Patches | None:
        """The tower's tokens in the data's sequences, or None where the data is not known to have images."""
        return patches_of(self.job) if self.graph.takes_images else None

    @property
    def tokens_per_step(self) -> float:
        """The mean number of tokens in a step, without padding."""
        return self.global_batch_size * (self.lengths.mean if self.lengths else self.seq_len)

    @cached_property
    def without_plan(self) -> "Workload":
        """The workload with the job's options hidden, so that a cost term can read only its candidates'."""
        return replace(self, job=without_options(self.job))

    @cached_property
    def unsupported(self) -> dict[str, str]:
        return unsupported_of(self.job, self.graph)


def unsupported_of(job: Job, graph: ModelGraph) -> dict[str, str]:
    """The axes and options that this model cannot use, each with its reason."""
    unsupported = dict(graph.unsupported)
    spec = spec_of(job)
    if spec is None:
        return unsupported
    # A hook replaces autopar's own step, so what the trace found against that step does not apply.
    hooked = (("tp", "cp", "ep") if spec.parallelize_fn else ()) + (("pp",) if spec.pipelining_fn else ())
    for axis in AXES:
        is_declared = axis in (spec.supported_axes or ())
        if axis in hooked and is_declared:
            unsupported.pop(axis, None)
        elif not is_declared and (axis in hooked or spec.supported_axes is not None):
            unsupported[axis] = f"ModelSpec {spec.name!r} does not list {axis} in supported_axes"
    if spec.parallelize_fn:
        reason = f"ModelSpec {spec.name!r} has its own parallelize_fn"
        unsupported |= dict.fromkeys(("sequence_parallel", "loss_parallel"), reason)
    return unsupported


def workload_of(job: Job, conditions: dict[str, bool] | None = None) -> Workload:
    """Find the job's graph, hardware and engine, and check that they go together.

    `conditions` says which of the overrides' `when` clauses hold. By default the job's own plan decides.
    """
    hardware, engine = hardware_of(job.cluster), ENGINES[job.engine]
    has_fp8 = hardware.fp8_flops_per_s is not None or hardware.is_cpu  # which emulates it
    if job.training.precision == "fp8" and not has_fp8:
        raise InputError(
            f"training.precision is fp8, but {hardware.device} has no float8 units; "
            "use bf16, or state cluster.fp8_tflops"
        )
    if job.training.precision == "bf16" and not hardware.has_bf16:
        raise InputError(
            f"training.precision is bf16, but {hardware.device} has no bf16 units; use fp16 or fp32"
        )
    holding = stated_conditions(job) if conditions is None else conditions
    graph = graph_for_data(job, holding)
    if graph.takes_images and job.data.packing:
        raise InputError(
            "data.packing is on, but rows with images cannot be packed; "
            f"set data.packing=false, or {TEXT_ALONE}"
        )
    if graph.takes_images and not job.training.vision_tokens and job.engine != "torch":
        raise InputError(
            f"the data has images, which autopar gives only to engine torch, not {job.engine}; set "
            "engine=torch, or state training.vision_tokens to price the tower on that engine"
        )
    graph = with_routed_experts(graph) if engine.has_own_models else graph
    if conditions is None and holding.get("sequence_parallel") and "sequence_parallel" in graph.unsupported:
        return workload_of(job, holding | {"sequence_parallel": False})
    matmuls = (op.matmul for each in graph.layer_types for op in each.ops if op.matmul)
    if not has_fp8 and any(matmul.number_format == "fp8" for matmul in matmuls):
        raise NoMatchError(
            f"plan_overrides ask for float8, but {hardware.device} has no float8 units; "
            "remove that entry, or use a scheme with is_fake_quantize"
        )
    if graph.max_positions is not None and job.training.seq_len > graph.max_positions:
        raise InputError(
            f"training.seq_len is {job.training.seq_len}, but the model learns only {graph.max_positions} "
            "positions; shorten it, or raise max_position_embeddings in model.config_overrides"
        )
    return Workload(job, graph, hardware, topology_of(network_of(graph)), engine, holding)
