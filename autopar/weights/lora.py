"""Filling adapters, and saving them as peft does."""

from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from autopar.config.job import LoraSection
from autopar.models import lora
from autopar.weights.companions import copy_companions
from autopar.weights.files import ADAPTER_FILE
from autopar.weights.fill import fill
from autopar.weights.gather import gather_whole
from autopar.weights.ranks import by_first_rank
from autopar.weights.shards import Shard
from autopar.weights.staging import StagedFolder


def initialise_adapters(shards: list[Shard], seed: int, *, is_probe: bool = False) -> None:
    for shard in (shard for shard in shards if lora.is_adapter(shard.name)):
        fill([shard], lora.first_values(shard.name, shard.shape, seed, is_probe=is_probe))


def save_adapters(
    shards: list[Shard], settings: LoraSection, folder: Path, base: str, source: Path | None
) -> None:
    """Collective. `base` is where peft will look for the frozen model; `source` may hold a tokenizer."""
    tensors = gather_whole([shard for shard in shards if lora.is_adapter(shard.name)])
    by_first_rank(lambda: _write(tensors, settings, folder, base, source))


def _write(
    tensors: dict[str, Tensor], settings: LoraSection, folder: Path, base: str, source: Path | None
) -> None:
    paths = sorted({name.removesuffix(f".{lora.DOWN}") for name in tensors if name.endswith(lora.DOWN)})
    config = lora.lora_config(paths, settings, base_model_name_or_path=base, task_type="CAUSAL_LM")
    named = {f"base_model.model.{name.replace('.default.', '.')}": tensor for name, tensor in tensors.items()}
    staged = StagedFolder(folder, "adapter", (ADAPTER_FILE,))
    try:
        with staged.plain_errors():
            staged.start()
            config.save_pretrained(staged.partial)
            save_file(named, staged.partial / ADAPTER_FILE, {"format": "pt"})
            copy_companions(source, staged.partial)
            staged.finish()
    finally:
        staged.discard()
