"""Filling adapters, and saving them as peft does."""

import shutil
import uuid
from pathlib import Path

from safetensors.torch import save_file

from autopar.config.job import LoraSection
from autopar.errors import AutoparError, one_line
from autopar.models import lora
from autopar.weights.fill import fill
from autopar.weights.gather import gather_whole
from autopar.weights.pretrained import COMPANION_FILES
from autopar.weights.ranks import from_first_rank, own_rank
from autopar.weights.shards import Shard

ADAPTER_FILE = "adapter_model.safetensors"


def initialise_adapters(shards: list[Shard], seed: int, *, is_probe: bool = False) -> None:
    for shard in (shard for shard in shards if lora.is_adapter(shard.name)):
        fill([shard], lora.first_values(shard.name, shard.shape, seed, is_probe=is_probe))


def save_adapters(
    shards: list[Shard], settings: LoraSection, folder: Path, base: str, source: Path | None
) -> None:
    """Collective. `base` is where peft will look for the frozen model; `source` may hold a tokenizer."""
    tensors, fault = gather_whole([shard for shard in shards if lora.is_adapter(shard.name)]), None
    if own_rank() == 0:
        paths = sorted({name.removesuffix(f".{lora.DOWN}") for name in tensors if name.endswith(lora.DOWN)})
        config = lora.lora_config(paths, settings, base_model_name_or_path=base, task_type="CAUSAL_LM")
        staging = folder.with_name(f".{folder.name}.{uuid.uuid4().hex}")
        try:
            config.save_pretrained(staging)
            named = {
                f"base_model.model.{name.replace('.default.', '.')}": tensor
                for name, tensor in tensors.items()
            }
            save_file(named, staging / ADAPTER_FILE, {"format": "pt"})
            for path in (
                path
                for pattern in COMPANION_FILES
                if source
                for path in source.glob(pattern)
                if path.is_file()
            ):
                shutil.copyfile(path, staging / path.name)
            _swap_in(staging, folder)
        except Exception as error:
            fault = f"cannot write {folder}: {one_line(error)}"
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    if fault := from_first_rank(fault):
        raise AutoparError(fault)


def _swap_in(staging: Path, folder: Path) -> None:
    if not folder.exists() or not any(folder.iterdir()):
        staging.replace(folder)
        return
    if not (folder / ADAPTER_FILE).exists():
        raise FileExistsError("it holds something other than an adapter; move that away")
    for path in staging.iterdir():
        path.replace(folder / path.name)
