"""Filling adapters, and saving them as peft does."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

from autopar.config.job import LoraSection
from autopar.models import lora
from autopar.models.anatomy import output_dim
from autopar.models.blocks import is_within, join, relative
from autopar.models.build import build_with_towers
from autopar.weights.base import Base
from autopar.weights.conversion import locate
from autopar.weights.files import ADAPTER_FILE, Reader, narrowed_to
from autopar.weights.fill import fill, first_names
from autopar.weights.gather import Amend, gather_whole
from autopar.weights.ranks import by_first_rank, on_every_rank
from autopar.weights.shards import Index, Shard
from autopar.weights.staging import StagedFolder


def initialise_adapters(shards: list[Shard], seed: int, *, is_probe: bool = False) -> None:
    for shard in (shard for shard in shards if lora.is_adapter(shard.name)):
        fill([shard], lora.first_values(shard.name, shard.shape, seed, is_probe=is_probe))


def save_adapters(
    skeleton: nn.Module,
    shards: list[Shard],
    settings: LoraSection,
    folder: Path,
    base: Base,
    name: str,
    commit: str | None = None,
) -> None:
    """Saves a peft adapter. Collective. `name` and `commit` tell peft where the frozen model is."""
    first, state = first_names(skeleton), skeleton.state_dict()
    trained = {shard.name for shard in shards if shard.tensor.requires_grad and shard.name in first}
    trained = set().union(*on_every_rank(lambda: trained))
    # peft replaces each of these modules with a copy, so a tied weight is saved under each of its names.
    saved = lora.outermost({key.rpartition(".")[0] for key in first if first[key] in trained})
    in_full = {path: [key for key in state if key in first and is_within(key, path)] for path in saved}
    wanted = {first[key] for keys in in_full.values() for key in keys}
    tensors = gather_whole([s for s in shards if lora.is_adapter(s.name) or s.name in wanted])

    def write() -> None:
        paths = sorted(key.removesuffix(f".{lora.DOWN}") for key in tensors if key.endswith(lora.DOWN))
        # peft passes over the targets and the tensors that a model lacks, so each class finds its own.
        others = _paths_in_whole_model(skeleton, base)
        targets, modules = (
            {path: path for path in own} | {there: here for there, here in others.items() if here in own}
            for own in (paths, saved)
        )
        config = lora.lora_config(
            sorted(targets),
            settings,
            base_model_name_or_path=name,
            revision=commit,
            task_type="CAUSAL_LM",
            modules_to_save=sorted(modules) or None,
        )
        sources = {
            f"{target}.{part.replace('.default', '')}": f"{path}.{part}"
            for target, path in targets.items()
            for part in (lora.DOWN, lora.UP)
        } | {
            join(target, relative(key, path)): first[key]
            for target, path in modules.items()
            for key in in_full[path]
        }
        named = {
            f"base_model.model.{key}": _as_saved(tensors[source], base, source)
            for key, source in sources.items()
        }
        config.target_modules = sorted(targets)  # peft's set has another order in each process.
        _write_folder(folder, config, named, base, skeleton)

    by_first_rank(write)


def _write_folder(
    folder: Path, config: Any, named: dict[str, Tensor], base: Base, skeleton: nn.Module
) -> None:
    staged = StagedFolder(folder, "adapter", (ADAPTER_FILE,))
    try:
        with staged.plain_errors():
            staged.start()
            config.save_pretrained(staged.partial)
            # safetensors' own save_file makes a file that only its owner can read.
            (staged.partial / ADAPTER_FILE).write_bytes(save(named, {"format": "pt"}))
            base.companions.write(staged.partial, skeleton)
            staged.finish()
    finally:
        staged.discard()


def _as_saved(tensor: Tensor, base: Base, name: str) -> Tensor:
    dtype = (base.dtype or torch.float32) if tensor.is_floating_point() else tensor.dtype
    return narrowed_to(dtype, tensor.clone(), name)


def merging(skeleton: nn.Module, shards: list[Shard], settings: LoraSection) -> Amend:
    """Returns a function that adds each adapter's product to a block of its weight. Collective."""
    tensors = gather_whole([shard for shard in shards if lora.is_adapter(shard.name)])

    def merge(name: str, block: Index, values: Tensor) -> Tensor:
        path = name.removesuffix(".weight")
        if f"{path}.{lora.DOWN}" not in tensors:
            return values
        left, right = (tensors[f"{path}.{part}"].float() for part in (lora.UP, lora.DOWN))
        if output_dim(skeleton.get_submodule(path)) == 1:
            left, right = right.t(), left.t()
        return torch.addmm(
            values.float(), left[block[0]], right[:, block[1]], alpha=lora.scaling_of(settings)
        )

    return merge


def _paths_in_whole_model(skeleton: Any, base: Base) -> dict[str, str]:
    """Maps modules' paths in a multimodal base to those in its language model, which was trained alone."""
    if base.weights is None or base.config is None or type(base.config) is type(skeleton.config):
        return {}
    reader, whole = Reader(base.weights), build_with_towers(base.config)
    names = {stored.keys: name for name, stored in locate(whole, reader).items()} if whole else {}
    found = {names.get(stored.keys): name for name, stored in locate(skeleton, reader).items()}
    return {there.rpartition(".")[0]: here.rpartition(".")[0] for there, here in found.items() if there}
