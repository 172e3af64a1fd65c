"""A user's module whose model fails on rank 1. Every rank leaves its process id beside the job."""

import os
from pathlib import Path

import torch.distributed as dist

import autopar
from tests.helpers.plain_model import Model


class Failing(Model):
    def forward(self, input_ids):
        if dist.is_initialized() and not input_ids.is_meta:
            Path(self.folder, f"{os.getpid()}.pid").touch()
            dist.barrier()
            if dist.get_rank() == 1:
                raise ZeroDivisionError("planted on rank 1")
        return super().forward(input_ids)


def build(job):
    model = Failing()
    model.folder = job.model.config_overrides["folder"]
    return model


autopar.register_spec("failing", autopar.ModelSpec("failing", build_model_fn=build))
