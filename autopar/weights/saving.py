"""What a job's run leaves behind: a whole model, an adapter, or an adapter and the base that it needs."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.data.patches import with_images
from autopar.models.build import build_model
from autopar.models.lora import is_adapter
from autopar.models.source import source_of
from autopar.models.spec import spec_of
from autopar.weights.base import Base
from autopar.weights.companions import Companions, companions_folder
from autopar.weights.export import Progress, save_pretrained
from autopar.weights.files import Reader
from autopar.weights.gather import Amend
from autopar.weights.layout import layout_of
from autopar.weights.lora import merging, save_adapters
from autopar.weights.nf4 import Nf4Shard
from autopar.weights.pretrained import find_weights
from autopar.weights.ranks import on_every_rank
from autopar.weights.restoring import Originals
from autopar.weights.shards import Shard


def save_trained(
    job: Job,
    skeleton: nn.Module,
    shards: list[Shard],
    folder: Path,
    progress: Progress | None = None,
    stop_ids: tuple[int, ...] = (),
    chat_template: str | None = None,
) -> None:
    """Saves the model or its adapter. Collective.

    Beside an adapter go a base that exists nowhere else, and the merged model if the job asks for it.
    """
    weights, spec = find_weights(job), spec_of(job)
    base = Base.of(
        job, weights, Companions(companions_folder(job, weights), weights, chat_template, stop_ids)
    )
    adapter, own = spec and spec.state_dict_adapter, [shard for shard in shards if not is_adapter(shard.name)]
    quantized = set().union(*on_every_rank(lambda: {s.name for s in shards if isinstance(s, Nf4Shard)}))
    amends: list[Amend] = [Originals(skeleton, weights, adapter, quantized).restore] if weights else []
    save = partial(save_pretrained, skeleton, own, adapter=adapter, progress=progress, amends=amends)
    if not job.training.lora:
        save(folder, base)
        return
    if weights is None or base.is_overridden:
        # An adapter is of use only on the model that it was trained on, which exists nowhere else.
        beside = folder.with_name(f"{folder.name}-base")
        save(beside, replace(base, dtype=None))
        name, commit = str(beside), None
    else:
        name, commit = _name_and_commit(job, weights)
    if progress:
        progress("saving the adapter")
    save_adapters(skeleton, shards, job.training.lora, folder, base, name, commit)
    if job.training.lora.merge:
        # It has a folder of its own, as Transformers would add an adapter that lay beside it once more.
        merge = merging(skeleton, shards, job.training.lora)
        save(folder.with_name(f"{folder.name}-merged"), base, amends=[*amends, merge])


def check_can_be_saved(job: Job, weights: Path) -> None:
    """Refuse now what would fail after the last step: a damaged file, or a layout with no way back."""
    if job.model.name:
        Reader(weights)
        return
    # What is frozen does not change the layout, and may name a tower that only indexed rows will bring.
    with torch.device("meta"):
        skeleton = build_model(with_values(with_images(job), {"training.freeze": None}))
    layout_of(skeleton, Base.of(job, weights))


def _name_and_commit(job: Job, weights: Path) -> tuple[str, str | None]:
    """Returns how an adapter names its base: a hub id holds on any machine, unlike a cache folder."""
    source = None if job.model.name else source_of(job.model)
    if source and source.hub_id and (job.model.weights is None or weights.name == source.commit):
        return source.hub_id, source.commit
    return str(weights), None
