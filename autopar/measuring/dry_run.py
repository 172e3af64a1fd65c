"""A plan's peak tensor memory at full scale, found by running it, beside the estimate's."""

import warnings
from dataclasses import dataclass
from unittest.mock import patch

from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.cost.estimate import RankEstimate, price
from autopar.errors import AutoparError, AutoparWarning, InputError, one_line
from autopar.hardware.figures import GIB
from autopar.plan.padding import Padding, pads_to_longest_row
from autopar.plan.plan import Plan
from autopar.plan.resolving import plan_of
from autopar.plan.workload import workload_of

# By then a pipeline has filled, and each of its stages has run a backward while it was full.
_PIPELINE_ROUNDS = 3


@dataclass(frozen=True, kw_only=True)
class DryRun:
    """A dry run's peak and the estimate's: of tensors only, with balanced routing and no compilation."""

    rank: int
    pp_rank: int
    micro_batches: int  # that were run
    peak_memory_gib: float
    estimated_memory_gib: float

    @property
    def estimate_error(self) -> float:
        return self.estimated_memory_gib / self.peak_memory_gib - 1

    def to_dict(self) -> dict[str, float]:
        return vars(self) | {"estimate_error": self.estimate_error}


def dry_run(job: Job, pp_rank: int | None = None) -> DryRun:
    """Runs one rank's step on fake tensors. By default, it is the rank with the highest estimate."""
    _check(job)
    plain = {"training.compile": None, "training.expert_imbalance": 1, "cluster.calibration": None}
    job = with_values(job, plain)
    workload = workload_of(job)
    plan = plan_of(workload)
    priced_gib = [_tensor_gib(stage) for stage in price(workload, plan).stages]
    if workload.lengths and pads_to_longest_row(job):  # The estimate is of the longest micro-batch.
        padding = Padding.of(job, plan.tp_size, plan.cp_size, is_coarse=plan.pp_size > 1)
        job = with_values(job, {"training.seq_len": padding.length(workload.lengths.longest)})
    pp_rank = priced_gib.index(max(priced_gib)) if pp_rank is None else pp_rank
    rank = pp_rank * plan.devices // plan.pp_size  # a stage's first rank has the largest of uneven shards
    count = _micro_batches_to_run(plan, plan.micro_batches(workload.global_batch_size))
    job = with_values(job, {"training.global_batch_size": count * plan.dp_size * plan.micro_batch_size})
    return DryRun(
        rank=rank,
        pp_rank=pp_rank,
        micro_batches=count,
        peak_memory_gib=_peak_bytes(job, rank) / GIB,
        estimated_memory_gib=priced_gib[pp_rank],
    )


def _check(job: Job) -> None:
    if job.engine != "torch":
        raise InputError(
            f"--dry-run runs autopar's own engine, but engine is {job.engine}; add --set engine=torch"
        )
    plan = plan_of(workload_of(job))
    if workload_of(job).graph.takes_images:
        raise InputError("--dry-run cannot run a vision tower on fake tensors; use `autopar measure` instead")
    if plan.offload:
        raise InputError(
            "--dry-run cannot tell offloaded tensors from the device's; add --set accelerator.offload=false"
        )
    if plan.compile:
        message = "the dry run does not compile, so it and the figure beside it are of the uncompiled plan"
        warnings.warn(message, AutoparWarning, stacklevel=3)


def _tensor_gib(stage: RankEstimate) -> float:
    return stage.peak_memory_gib - stage.memory_breakdown_gib["allocator_slack"]


def _micro_batches_to_run(plan: Plan, count: int) -> int:
    """Returns how many micro-batches reach the peak, which later ones only repeat."""
    if plan.pp_size == 1:
        # Under ZeRO-2, the first has no gradients yet, and the last frees the weights as it goes.
        return min(count, 3 if plan.zero_stage == 2 else 2)
    if plan.pp_schedule == "1f1b":
        return min(count, plan.pp_size + 2)
    is_periodic = plan.pp_schedule != "gpipe" and count % plan.pp_size == 0
    return min(count, _PIPELINE_ROUNDS * plan.pp_size) if is_periodic else count


def _peak_bytes(job: Job, rank: int) -> int:
    from autopar.compat import attention_kernels
    from autopar.measuring.fake_step import peak_bytes
    from autopar.parallel.blueprint import blueprint_of

    blueprint = blueprint_of(workload_of(job))
    has_flash = workload_of(job).hardware.has_flash_attention
    try:
        # Attention takes the path of the job's device, whose op needs no kernel on fake tensors.
        with patch.object(attention_kernels, "has_flash", lambda device: has_flash):
            return peak_bytes(
                with_values(job, {"cluster.device": "cpu", "cluster.profile": None}), blueprint, rank
            )
    except AutoparError:
        raise
    except Exception as error:
        raise AutoparError(
            f"this model cannot run on tensors without values ({one_line(error)}); "
            "`autopar measure` finds its memory on real ones"
        ) from error
