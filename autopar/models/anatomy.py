"""Finds the layers of a model and calls it, whatever its family."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from autopar.compat.hugging_face import is_transformers
from autopar.compat.pytorch import tree_leaves
from autopar.errors import InputError
from autopar.models.blocks import is_within, join

_WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.LayerNorm, nn.GroupNorm)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Return every parameter and buffer, under each of its names."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return parameters | dict(model.named_buffers(remove_duplicate=False))


def layers_of(model: nn.Module) -> dict[str, nn.Module]:
    """Return the layers by path. They are the children of the outermost containers that hold matrices."""
    for containers, needs_parts in (
        ((nn.ModuleList, nn.ModuleDict), True),
        ((nn.Sequential,), True),
        ((nn.ModuleList, nn.ModuleDict, nn.Sequential), False),
    ):
        layers: dict[str, nn.Module] = {}
        found: list[str] = []
        for path, module in model.named_modules():
            if not isinstance(module, containers) or any(is_within(path, outer) for outer in found):
                continue
            members = {
                join(path, name): member
                for name, member in module.named_children()
                if _has_matrix(member) and not (needs_parts and next(member.children(), None) is None)
            }
            # nanoGPT keeps its list of layers in a dict, beside its embeddings. A list is never called.
            is_outer = any(type(member) in (nn.ModuleList, nn.ModuleDict) for member in members.values())
            if members and not (is_outer and not is_transformers(model)):
                layers |= members
                found.append(path)
        if layers:
            return layers
    raise InputError(f"{type(model).__name__} has no list of layers; keep them in an nn.ModuleList")


def _has_matrix(module: nn.Module) -> bool:
    return any(parameter.ndim >= 2 for parameter in module.parameters())


def is_linear(module: nn.Module) -> bool:
    if isinstance(module, nn.Linear):
        return type(module).forward is nn.Linear.forward or _acts_as_linear(type(module).forward)
    return type(module).__name__ == "Conv1D"


@cache
def _acts_as_linear(forward: Callable[..., Any]) -> bool:
    """Test whether a subclass's forward computes what nn.Linear's does.

    One that needs other settings fails.
    """
    generator = torch.Generator().manual_seed(0)
    rows, weight, bias = (
        100 * torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
        for shape in ((2, 3, 8), (4, 8), (4,))
    )
    plain: Any = nn.Linear(8, 4, device="meta")
    plain.weight = nn.Parameter(weight)
    try:
        for plain.bias in (nn.Parameter(bias), None):
            torch.testing.assert_close(forward(plain, rows), plain(rows))
    except Exception:
        return False
    return True


def output_dim(linear: nn.Module) -> int:
    """Return the dim of the weight that holds the outputs. GPT-2's Conv1D stores its matrix transposed."""
    return 1 if type(linear).__name__ == "Conv1D" else 0


def is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__ and not _has_matrix(module)


def takes_positions(model: nn.Module) -> bool:
    return "position_ids" in inspect.signature(model.forward).parameters


def has_second_argument(model: nn.Module) -> bool:
    return len(inspect.signature(model.forward).parameters) > 1


class _HeadReached(BaseException):
    """Leaves a forward with its logits. No `except Exception` there can catch it."""


def _until_head(model: nn.Module, head: str, input_ids: Tensor, inputs: dict[str, Any]) -> Tensor:
    """Run a forward that gives every position's logits only on the way to its own loss, as nanoGPT's does."""

    def leave(module: nn.Module, args: Any, logits: Tensor) -> None:
        raise _HeadReached(logits)

    try:
        with model.get_submodule(head).register_forward_hook(leave):
            model(input_ids, input_ids, **inputs)
    except _HeadReached as reached:
        return reached.args[0]
    raise InputError(f"{type(model).__name__} did not call its head {head}")


def main_output(output: Any) -> Tensor:
    """Return the first tensor of a model's output, which may be nested in a tuple, a dict or a dataclass."""
    leaves = tree_leaves(vars(output) if is_dataclass(output) else output)
    return next(leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point())


def cast_inputs_to_weights(model: nn.Module) -> None:
    """Let linears, convolutions and norms take inputs of another type than their weights, as autocast does.

    Casting the batch instead would round such inputs as a diffusion model's timesteps.
    """

    def cast(module: Any, args: Any) -> Any:
        is_float = args and args[0].is_floating_point() and module.weight.is_floating_point()
        return (args[0].to(module.weight.dtype), *args[1:]) if is_float else None

    for module in model.modules():
        if isinstance(module, _WEIGHTED) and module.weight is not None:
            module.register_forward_pre_hook(cast)


def logits_of(
    model: Any, input_ids: Tensor, position_ids: Tensor, *, masks_itself: bool = False, head: str = ""
) -> Tensor:
    """Run the model. `masks_itself` is for a family whose own attention code needs no padding mask.

    `head` is for a forward that must be given targets, and names the linear after which to leave it.
    """
    inputs: dict[str, Any] = {"position_ids": position_ids} if takes_positions(model) else {}
    if head:
        return _until_head(model, head, input_ids, inputs)
    if not is_transformers(model):
        output = model(input_ids, **inputs)
    else:
        if not masks_itself:
            # With a mask, Transformers does not take a jump in the positions for a new document.
            inputs["attention_mask"] = torch.ones_like(input_ids)
        if getattr(model.config, "is_encoder_decoder", False):
            inputs["decoder_input_ids"] = input_ids
        output = model(input_ids=input_ids, use_cache=False, return_dict=True, **inputs)
    return first_tensor(getattr(output, "logits", output))


def first_tensor(output: Any) -> Tensor:
    """Return the hidden state from the output of a layer or block."""
    return output[0] if isinstance(output, tuple | list) else output


def with_first_tensor(output: Any, tensor: Tensor) -> Any:
    return type(output)((tensor, *output[1:])) if isinstance(output, tuple | list) else tensor


def hidden_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return args[0] if args else kwargs[_hidden_keyword(kwargs)]


def map_hidden_input(
    change: Callable[[Tensor], Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if args:
        return (change(args[0]), *args[1:]), kwargs
    keyword = _hidden_keyword(kwargs)
    return args, kwargs | {keyword: change(kwargs[keyword])}


def _hidden_keyword(kwargs: dict[str, Any]) -> str:
    return "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
