"""The delta rule and the Mamba-2 scan, which are priced by chunk."""

import numpy as np

from autopar.cost.candidates import Candidates
from autopar.cost.compute.attention import FUSED_BACKWARD, MixerTable
from autopar.cost.compute.tables import Work
from autopar.cost.engines import CostProfile
from autopar.hardware.figures import Hardware
from autopar.plan.workload import Workload

# Counted in Transformers' plain PyTorch delta rule. Its backward fills a whole sequence's gradient for
# each chunk, so its traffic grows with their number. Floats are per element of a key or a value.
FALLBACK_KERNELS, FALLBACK_KERNELS_PER_CHUNK = 70, 14
FALLBACK_FORWARD_FLOATS, FALLBACK_BACKWARD_FLOATS, FALLBACK_BACKWARD_FLOATS_PER_CHUNK = 57, 100, 12


def has_scan_kernels(workload: Workload) -> bool:
    """Only the job can say so, as the machine that plans need not be of the cluster."""
    return workload.job.cluster.scan_kernels and not workload.hardware.is_cpu


class Scans(MixerTable):
    def __init__(self, workload: Workload, profile: CostProfile) -> None:
        super().__init__(workload, profile, "delta_rule", "mamba2")
        self.chunk = self.row(lambda _, op: op.core.chunk or 1)
        self.is_mamba = self.row(lambda _, op: op.kind == "mamba2", bool)
        self.has_kernels = profile.has_kernel_for_every_mixer or has_scan_kernels(workload)

    def price(self, plans: Candidates, hardware: Hardware) -> Work:
        tokens, width = self.ways(plans)
        chunks = np.ceil(self.seq_len / self.chunk)
        share = plans.micro_batch_size * chunks * self.chunk / tokens / width
        states = self.key_width * self.value_width / self.chunk
        redone = int(not self.profile.has_kernel_for_every_mixer)  # autopar redoes any scan in backward.
        per_head = 8 * self.chunk + 4 * states + 6 * (self.key_width + self.value_width)
        fallback_scratch = share * self.heads * 4 * per_head
        if self.has_kernels:
            rate, kernels = hardware.flops_per_s * self.efficiency(hardware), np.full(1, 6)
            scratch = share * self.heads * 4 * states
        else:
            # The fallbacks work in fp32 on whole chunks.
            rate = hardware.fp32_flops_per_s * hardware.efficiency.matmul
            kernels = np.where(self.is_mamba, 60, FALLBACK_KERNELS + FALLBACK_KERNELS_PER_CHUNK * chunks)
            scratch = fallback_scratch
        moved = self.at("bytes", plans, tokens) / width + 2 * scratch
        is_counted = ~self.is_mamba & (not self.has_kernels)
        operands = 4 * share * self.heads * (self.key_width + self.value_width)
        moved = np.where(is_counted, FALLBACK_FORWARD_FLOATS * operands, moved)
        backward_floats = FALLBACK_BACKWARD_FLOATS + FALLBACK_BACKWARD_FLOATS_PER_CHUNK * chunks
        moved_back = np.where(is_counted, backward_floats * operands, FUSED_BACKWARD * moved)
        work_s = share * self.flops / rate + kernels * hardware.efficiency.kernel_s
        forward_s = work_s + moved / hardware.achieved_bytes_per_s
        backward_s = FUSED_BACKWARD * work_s + moved_back / hardware.achieved_bytes_per_s
        return Work(
            forward_s=forward_s,
            input_grad_s=backward_s + redone * forward_s,
            forward_kernels=kernels,
            backward_kernels=(2 + redone) * kernels,
            rerun_s=forward_s,
            # autopar falls back where a kernel is missing, and the plan must still fit then.
            scratch_bytes=fallback_scratch if redone else scratch,
        )
