"""A job's `model.module` that drops a reduction on the ranks: tp leaves one gradient unsummed."""

import torch.distributed as dist

from autopar.parallel.gradients import SharedGradients

VICTIM = "model.layers.1.self_attn.q_norm.weight"

if dist.is_initialized():
    _construct = SharedGradients.__init__

    def _without_victim(self, slots, *rest):
        _construct(self, [slot for slot in slots if slot.name != VICTIM], *rest)

    SharedGradients.__init__ = _without_victim
