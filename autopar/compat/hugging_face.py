"""The private and undocumented parts of Transformers. Importing this module does not import Transformers."""

import logging
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import ModuleType
from typing import Any

from autopar.compat.targets import require

# Saving a config writes these keys into it. They say where it came from, and nothing about the model.
PROVENANCE_KEYS = ("_name_or_path", "transformers_version")
# A generation config with this key is replaced on loading by one that is derived from the model's config.
DERIVED_FROM_MODEL_CONFIG = "_from_model_config"
# The plain PyTorch scans that autopar patches by name, each with the families that are known to define it.
SCAN_FAMILIES = {
    "torch_chunk_gated_delta_rule": ("olmo_hybrid", "qwen3_5", "qwen3_5_moe", "qwen3_next"),
    "mamba2_chunk_scan": ("bamba", "falcon_h1", "granitemoehybrid", "mamba2", "nemotron_h", "zamba2"),
}


def is_transformers(model: Any) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(model).__mro__)


def silence_torchao() -> None:
    """Hides the warnings about CUDA kernels that torchao logs when Transformers imports it."""
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).setLevel(logging.ERROR)


def hub_snapshot(hub_id: str, **options: Any) -> str:
    """Calls `snapshot_download`, and takes the cached snapshot if the hub does not answer.

    huggingface_hub 2 does that by itself. Release 1, which Transformers 5.17 needs, raises if it is given a
    commit whose list of files it has not cached. Both refuse a snapshot that they know to be incomplete.
    """
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(hub_id, **options)
    except Exception:
        with suppress(Exception):
            return snapshot_download(hub_id, local_files_only=True, **options)
        raise


def auto_image_processor() -> Any:
    """Returns `AutoImageProcessor`, whose public name in 5.17 demands torchvision even for Pillow."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor


def config_of(module: Any) -> Any:
    """Returns the Transformers config from which a module reads its choice of kernels, or None."""
    from transformers import PreTrainedConfig

    require(PreTrainedConfig, "_attn_implementation", "_experts_implementation")
    config = getattr(module, "config", None)
    return config if hasattr(config, "_attn_implementation") else None


def set_attention_implementation(config: Any, name: str) -> None:
    config._attn_implementation = name


def set_experts_implementation(config: Any, name: str) -> None:
    config._experts_implementation = name


def supports_sdpa(model: Any) -> bool:
    return bool(model._supports_sdpa)


def can_build(auto_class: Any, config: Any) -> bool:
    """Whether an `AutoModelFor...` class has a model for this config."""
    return type(config) in auto_class._model_mapping


def apply_gate(experts: Any, gate_and_up: Any) -> Any:
    """Applies a family's own gated activation to the output of its experts' fused first projection."""
    return experts._apply_gate(gate_and_up)


def weight_initialiser(model: Any) -> Callable[[Any], None]:
    """Returns the method with which a Transformers model draws the first values of one of its modules."""
    return model._init_weights


def optional_keys(model: Any) -> Iterable[str]:
    """Returns patterns for the model's tensors that a checkpoint may lack."""
    return _declared_patterns(model, "_keys_to_ignore_on_load_missing")


def ignored_keys(model: Any) -> Iterable[str]:
    """Returns patterns for the keys of a checkpoint that the model is known to have no use for."""
    return _declared_patterns(model, "_keys_to_ignore_on_load_unexpected")


def fp32_keys(model: Any) -> Iterable[str]:
    """Returns patterns for the tensors that Transformers loads in fp32, whatever the model's dtype."""
    return _declared_patterns(model, "_keep_in_fp32_modules_strict")


def _declared_patterns(model: Any, name: str) -> Iterable[str]:
    if is_transformers(model):
        require(type(model), name)
    return getattr(model, name, None) or ()


def scan_functions(model: Any) -> list[tuple[ModuleType, str]]:
    """Finds the plain PyTorch scans that a model's modules call, each as a Python module and a name in it.

    Raises if a family has lost its scan, which would otherwise be priced and run without its patch.
    """
    found = []
    for path in sorted({type(module).__module__ for module in model.modules()} & sys.modules.keys()):
        for name, families in SCAN_FAMILIES.items():
            if any(path == f"transformers.models.{family}.modeling_{family}" for family in families):
                require(sys.modules[path], name)
            if hasattr(sys.modules[path], name):
                found.append((sys.modules[path], name))
    return found


def checkpoint_transforms(model: Any) -> tuple[list[Any], list[Any]]:
    """Returns the renamings and the converters through which `from_pretrained` reads a checkpoint."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming

    mapping = get_model_conversion_mapping(model)
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    return renamings, [entry for entry in mapping if isinstance(entry, WeightConverter)]


def model_loading() -> Any:
    """Returns Transformers' module of checkpoint conversions, with the functions that autopar calls."""
    from transformers import core_model_loading

    require(core_model_loading, "dot_natural_key", "rename_source_key", "revert_weight_conversion")
    return core_model_loading
