"""The job's optimizer, on a rank's shards."""

import torch

from autopar.config.job import Job
from autopar.errors import InputError
from autopar.parallel.model import ParallelModel


def build_optimizer(job: Job, model: ParallelModel) -> torch.optim.Optimizer:
    settings = job.optimizer
    # One group, even where a stage has nothing to train.
    groups = [{"params": [parameter for parameter in model.parameters() if parameter.requires_grad]}]
    if settings.name == "sgd":
        return torch.optim.SGD(groups, settings.lr, momentum=settings.momentum or 0, weight_decay=settings.weight_decay)
    if settings.name == "adamw":
        return torch.optim.AdamW(groups, settings.lr, settings.betas, settings.eps, settings.weight_decay, fused=True)
    raise InputError(f"optimizer.name is {settings.name}, which autopar prices but does not run; use adamw or sgd")
