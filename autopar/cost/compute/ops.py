"""The work of every op in each part. Few options change it, so many candidates share it."""

from dataclasses import dataclass
from functools import lru_cache, reduce
from operator import add

import numpy as np

from autopar.cost.candidates import Candidates
from autopar.cost.compute.attention import Attentions
from autopar.cost.compute.elementwise import Elementwise, SavedTensors
from autopar.cost.compute.loss import Loss, loss_of
from autopar.cost.compute.matmul import Matmuls
from autopar.cost.compute.scans import Scans
from autopar.cost.compute.tables import Work
from autopar.cost.engines import CostProfile
from autopar.cost.terms import Pricer, term
from autopar.hardware.collectives import Array
from autopar.plan.workload import Workload

# The options that shape a rank's tensors.
SHAPE_OPTIONS = (
    "micro_batch_size",
    "tp_size",
    "cp_size",
    "ep_size",
    "etp_size",
    "sequence_parallel",
    "loss_parallel",
)
_KERNEL_OPTIONS = ("compile", "kernels", "loss_kernel", "fp8_recipe", "permute_fusion", "master_weights")


@dataclass(frozen=True)
class Ops:
    total: Work
    # The times and the scratch space of each kind of op. Only the total has the figures by policy.
    matmul: Work
    attention: Work  # And scans.
    elementwise: Work  # And the loss.
    loss: Loss
    freed_by_attention_bytes: np.ndarray
    freed_by_first_matmul_bytes: np.ndarray
    combine_bytes: Array  # See `Scratch.combine`.
    combine_cast_bytes: Array
    gathered_gradient_bytes: Array  # What gather_kv would add to attention's scratch space.


@term(*SHAPE_OPTIONS, *_KERNEL_OPTIONS, is_kept=True)
def ops(pricer: Pricer, plans: Candidates) -> Ops:
    matmuls, attentions, *others, saved = _tables(pricer.workload, pricer.profile)
    tables = (matmuls, attentions, *others)
    matmul, attention, scans, elementwise = (
        table.summed(plans, pricer.policies, table.price(plans, pricer.hardware)) for table in tables
    )
    kept, loss = saved.bytes_at(plans), loss_of(pricer, plans)
    loss_time = Work(
        forward_s=loss.forward_s * pricer.parts.is_head, input_grad_s=loss.backward_s * pricer.parts.is_head
    )
    elementwise = elementwise + saved.summed(plans, pricer.policies, Work(saved_bytes=kept)) + loss_time
    kinds = matmul, attention + scans, elementwise
    matmul, attention, elementwise = (
        Work(each.forward_s, each.input_grad_s, each.weight_grad_s, scratch_bytes=each.scratch_bytes)
        for each in kinds
    )
    return Ops(
        reduce(add, kinds),
        matmul,
        attention,
        elementwise,
        loss,
        saved.freed_by_attention(kept),
        saved.freed_by_first_matmul(kept),
        *saved.combine_bytes(plans, pricer.policies, kept),
        attentions.gathered_gradient_bytes(plans) if pricer.profile.gathers_kv_by_halves else 0.0,
    )


@lru_cache(maxsize=64)
def _tables(
    workload: Workload, profile: CostProfile
) -> tuple[Matmuls, Attentions, Scans, Elementwise, SavedTensors]:
    given = workload, profile
    return Matmuls(*given), Attentions(*given), Scans(*given), Elementwise(*given), SavedTensors(*given)
