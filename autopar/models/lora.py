"""Adds LoRA through peft: chooses the linears that get an adapter, and names the adapters' tensors."""

import warnings
from fnmatch import fnmatchcase
from typing import Any
from zlib import crc32

import torch
from torch import Tensor, nn

from autopar.config.job import LoraSection
from autopar.errors import InputError, suggest
from autopar.models import anatomy
from autopar.models.blocks import is_within
from autopar.models.rules import rules

DOWN, UP = "lora_A.default.weight", "lora_B.default.weight"
DROPOUT = "lora_dropout.default"


def adapted_paths(model: nn.Module, lora: LoraSection) -> list[str]:
    """List the linears to adapt: those of the layers that LoRA targets and `training.freeze` leaves alone.

    One that `modules_to_save` trains in full gets no adapter.
    """
    modules, saved = dict(model.named_modules()), set(saved_parameters(model, lora))
    linears = [
        path
        for layer_path, layer in anatomy.layers_of(model).items()
        for path, module in layer.named_modules(prefix=layer_path)
        if anatomy.is_linear(module) and module.weight.requires_grad and _can_adapt(path, modules)
    ]
    for target in lora.target_modules or ():
        if not any(_is_target(path, target) for path in linears):
            names = {path.rpartition(".")[2] for path in linears}
            raise InputError(
                f"training.lora.target_modules has {target!r}, "
                f"which is no linear of a layer; {suggest(target, names)}"
            )
    return [
        path
        for path in linears
        if any(_is_target(path, target) for target in lora.target_modules or ("*",))
        and modules[path].weight not in saved
    ]


def saved_parameters(model: nn.Module, lora: LoraSection) -> list[nn.Parameter]:
    """List the parameters that `modules_to_save` trains in full. Call it before the base is frozen."""
    modules = {
        path: m for path, m in model.named_modules() if path and next(m.parameters(), None) is not None
    }
    parameters = []
    for target in lora.modules_to_save:
        if not (paths := [path for path in modules if _is_target(path, target)]):
            names = {path.rpartition(".")[2] for path in modules}
            raise InputError(
                f"training.lora.modules_to_save has {target!r}, "
                f"which is no module with parameters; {suggest(target, names)}"
            )
        for name, parameter in (pair for path in paths for pair in modules[path].named_parameters(path)):
            if parameter.requires_grad:
                parameters.append(parameter)
            elif parameter.numel():
                raise InputError(
                    f"training.lora.modules_to_save has {target!r}, but {name} is frozen; "
                    "take it out of that key or of training.freeze"
                )
    return parameters


def outermost(paths: set[str]) -> list[str]:
    return sorted(path for path in paths if not any(is_within(path, other) for other in paths - {path}))


def scaling_of(lora: LoraSection) -> float:
    """Return the factor on an adapter's product."""
    return (lora.alpha or 2 * lora.rank) / (lora.rank**0.5 if lora.use_rslora else lora.rank)


def _is_target(path: str, target: str) -> bool:
    return fnmatchcase(path, target) or fnmatchcase(path, f"*.{target}")


def _can_adapt(path: str, modules: dict[str, nn.Module]) -> bool:
    parent, _, name = path.rpartition(".")
    if not modules[path].get_parameter("weight").numel():
        return False
    # Mamba's fused kernel reads its output projection's weight without calling it.
    return name not in rules()["moe"]["router"] and not (name == "out_proj" and hasattr(modules[parent], "D"))


def lora_config(paths: list[str], lora: LoraSection, **more: Any) -> Any:
    try:
        from peft import LoraConfig
    except ImportError:
        raise InputError("training.lora needs peft; run: pip install peft") from None
    return LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        lora_dropout=lora.dropout,
        use_rslora=lora.use_rslora,
        target_modules=paths,
        **more,
    )


def add_adapters(model: nn.Module, paths: list[str], lora: LoraSection) -> None:
    """Add an adapter to each of these linears, and freeze all else but `modules_to_save`.

    Those modules are trained where they are. peft would keep a frozen copy of each, and untie it.
    """
    config, saved = lora_config(paths, lora), saved_parameters(model, lora)
    from peft import inject_adapter_in_model

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # peft warns that it transposes GPT-2's weights.
        inject_adapter_in_model(config, model)
    for parameter in saved:
        parameter.requires_grad_()
    model.train()


def plain_name(name: str) -> str:
    """Return a tensor's name without the `base_layer` that peft inserts."""
    return name.replace(".base_layer.", ".")


def is_adapter(name: str) -> bool:
    return name.endswith((DOWN, UP))


def first_values(name: str, shape: tuple[int, ...], seed: int, *, is_probe: bool = False) -> Tensor:
    """Initialize an adapter's matrix as peft does, but seeded by its name, so that no plan changes it.

    B starts at zero, unless `is_probe` asks for values that give A a gradient to compare.
    """
    if name.endswith(UP) and not is_probe:
        return torch.zeros(shape, device="cpu")
    generator = torch.Generator().manual_seed(crc32(f"{seed} {name}".encode()))
    bound = shape[1] ** -0.5 * (0.1 if name.endswith(UP) else 1)
    return torch.empty(shape, device="cpu").uniform_(-bound, bound, generator=generator)
