"""What failures cost a long run, and how often it should write a checkpoint.

The model is Daly's ("A higher order estimate of the optimum checkpoint interval for restart dumps", 2006),
which refines Young's (1974). Devices fail independently and at a constant rate, and any failure stops the
whole run, even while it writes a checkpoint or restarts. Training waits while a checkpoint is written.
"""

import math
from dataclasses import dataclass

from autopar.cost.candidates import Candidates
from autopar.cost.memory.states import states
from autopar.cost.terms import Pricer
from autopar.hardware.figures import GIB
from autopar.models.spec import AXES
from autopar.plan.plan import Plan
from autopar.plan.workload import Workload

# Llama 3's file system sustained 2 TB/s for 16,384 GPUs ("The Llama 3 Herd of Models", section 3.3.1).
STORAGE_GB_PER_S_PER_DEVICE = 2000 / 16_384
# MegaScale takes up to 10 minutes to detect and diagnose a failure (Jiang et al., 2024, section 6.3).
RESTART_MINUTES = 10.0
_LEAST_GOODPUT = 1e-12  # It keeps the days finite where a run would never reach its next checkpoint.


@dataclass(frozen=True, kw_only=True)
class Checkpointing:
    checkpoint_gib: float
    write_s: float
    interval_steps: int  # The best value of training.checkpoint_every.
    interval_s: float  # Of training, between two checkpoints.
    cluster_mtbf_hours: float
    goodput: float  # The share of the run's time that goes to steps which are kept.


@dataclass(frozen=True, kw_only=True)
class Reliability:
    mtbf_hours: float  # The mean time between failures of one device.
    restart_minutes: float  # From a failure until the checkpoint starts to be read.
    storage_gb_per_s: float | None  # Of the whole cluster. By default it grows with the devices.

    def checkpointing(
        self, size_bytes: float, devices: int, step_time_s: float, steps: float
    ) -> Checkpointing:
        """Choose the best whole number of steps between checkpoints, for a run of this many steps."""
        write_s = size_bytes / 1e9 / (self.storage_gb_per_s or STORAGE_GB_PER_S_PER_DEVICE * devices)
        mtbf_s = self.mtbf_hours * 3600 / devices
        restart_s = self.restart_minutes * 60 + write_s  # Reading is taken to be as fast as writing.

        def goodput_at(count: int) -> float:
            return goodput(count * step_time_s, write_s, restart_s, mtbf_s)

        ideal = min(best_interval_s(write_s, mtbf_s) / step_time_s, math.ceil(steps))
        count = max(max(math.floor(ideal), 1), max(math.ceil(ideal), 1), key=goodput_at)
        return Checkpointing(
            checkpoint_gib=size_bytes / GIB,
            write_s=write_s,
            interval_steps=count,
            interval_s=count * step_time_s,
            cluster_mtbf_hours=mtbf_s / 3600,
            goodput=max(goodput_at(count), _LEAST_GOODPUT),
        )


def best_interval_s(write_s: float, mtbf_s: float) -> float:
    """Daly's estimate. Its leading term is Young's, sqrt(2 x write x MTBF)."""
    ratio = write_s / (2 * mtbf_s)
    if ratio >= 1:
        return mtbf_s
    return math.sqrt(2 * write_s * mtbf_s) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - write_s


def goodput(interval_s: float, write_s: float, restart_s: float, mtbf_s: float) -> float:
    """Return the share of time that is useful: an interval over the expected time to finish and save it.

    That time is MTBF x exp(restart / MTBF) x (exp((interval + write) / MTBF) - 1). It is written with
    negative exponents here, which cannot overflow.
    """
    exposure = (interval_s + write_s) / mtbf_s
    return interval_s / mtbf_s * math.exp(-restart_s / mtbf_s - exposure) / -math.expm1(-exposure)


def checkpoint_bytes(workload: Workload, plan: Plan) -> float:
    """One copy of the trained weights and of the optimizer's states, in the dtypes that the engine keeps."""
    pricer, degrees = Pricer(workload), {f"{axis}_size": 1 for axis in (*AXES, "etp", "dp_shard")}
    # The float8 weights and the fp32 copy of 16-bit gradients are working copies, which are not saved.
    whole = plan.changed(**degrees, zero_stage=0, offload=False, fp8_weights=False, gradients="fp32")
    ((held, _),) = pricer.evaluate([states], Candidates.of(vars(whole)))
    # Frozen weights are read again from the base model, so a checkpoint leaves them out.
    return float((held.parameter_bytes - held.frozen_bytes + held.optimizer_bytes)[0] @ pricer.parts.totals)
