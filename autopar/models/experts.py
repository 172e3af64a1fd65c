"""The MoE forward that autopar registers with Transformers, with a hook for ep's all-to-all."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from autopar.compat.hugging_face import apply_gate

IMPLEMENTATION = "autopar"
_KERNEL_ALIGNMENT_BYTES = 16

# (experts module, rows sorted by expert, rows of each expert) -> each row's result
RunExperts = Callable[[Any, Tensor, Tensor], Tensor]


def is_experts(module: Any) -> bool:
    """Say whether a module holds stacked experts in the layout of Transformers' experts registry."""
    stacked = {"gate_up_proj", "up_proj", "down_proj", "gate_up_proj_bias", "up_proj_bias", "down_proj_bias"}
    names = {name for name, _ in module.named_parameters()} if hasattr(module, "is_transposed") else None
    return bool(names and names <= stacked and module.down_proj.shape[0] == module.num_experts)


def _permute(hidden: Tensor, top_k_index: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return a row for each choice of a token, sorted by expert, each expert's count, and the order."""
    chosen = top_k_index.flatten()
    order = chosen.argsort(stable=True)
    counts = chosen.new_zeros(experts).scatter_add_(0, chosen, torch.ones_like(chosen))
    return hidden.index_select(0, order // top_k_index.shape[1]), counts, order


def _add_bias(rows: Tensor, expert_of_row: Tensor, bias: Tensor) -> Tensor:
    return rows + bias.index_select(0, expert_of_row)


def _activate(rows: Tensor, expert_of_row: Tensor | None, bias: Tensor | None, module: Any) -> Tensor:
    if expert_of_row is not None and bias is not None:
        rows = _add_bias(rows, expert_of_row, bias)
    return apply_gate(module, rows) if module.has_gate else module.act_fn(rows)


def _combine(rows: Tensor, order: Tensor, top_k_weights: Tensor, dtype: torch.dtype) -> Tensor:
    rows = rows.index_select(0, order.argsort()).view(*top_k_weights.shape, -1)
    return (rows * top_k_weights.unsqueeze(-1)).sum(1).to(dtype)


class Steps(NamedTuple):
    """The work around the experts' matmuls, in the pieces that can be compiled."""

    permute: Callable[..., tuple[Tensor, Tensor, Tensor]] = _permute
    activate: Callable[..., Tensor] = _activate
    add_bias: Callable[..., Tensor] = _add_bias
    combine: Callable[..., Tensor] = _combine


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    steps = _steps_of(module)
    if renumber := getattr(module, "_autopar_sort_key", None):
        top_k_index = renumber(top_k_index)
    rows, counts, order = steps.permute(hidden_states, top_k_index, module.num_experts)
    rows = getattr(module, "_autopar_run_experts", run_experts)(module, rows, counts)
    return steps.combine(rows, order, top_k_weights, hidden_states.dtype)


def run_steps_through(module: Any, steps: Steps) -> None:
    module.__dict__["_autopar_steps"] = steps


def _steps_of(module: Any) -> Steps:
    return getattr(module, "_autopar_steps", Steps())


def activate_through(module: Any, function: Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]) -> None:
    """Make the experts run their activation and last matmul, `finish`, as `function(finish, rows)`."""
    module.__dict__["_autopar_activate"] = function


def run_experts_through(module: Any, function: RunExperts) -> None:
    module.__dict__["_autopar_run_experts"] = function


def sort_rows_by(module: Any, renumber: Callable[[Tensor], Tensor]) -> None:
    """Gives `run_experts_through`'s function its rows and counts in the order of the renumbered experts."""
    module.__dict__["_autopar_sort_key"] = renumber


def multiply_through(module: Any, function: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
    """Make this module's experts call `function` instead of `grouped_linear`."""
    module.__dict__["_autopar_multiply"] = function


def multiplier_of(module: Any) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    return getattr(module, "_autopar_multiply", grouped_linear)


def run_experts(module: Any, rows: Tensor, counts: Tensor) -> Tensor:
    steps, up = _steps_of(module), "gate_up_proj" if module.has_gate else "up_proj"
    # These are read now, as tp's views of them are gone by the time that `finish` is recomputed.
    down, bias = module.down_proj, getattr(module, f"{up}_bias") if module.has_bias else None

    def project(inputs: Tensor, weight: Tensor) -> Tensor:
        return multiplier_of(module)(
            inputs, weight if module.is_transposed else weight.transpose(1, 2), counts
        )

    def expert_of(inputs: Tensor) -> Tensor | None:
        return torch.repeat_interleave(counts, output_size=len(inputs)) if module.has_bias else None

    def finish(inputs: Tensor) -> Tensor:
        return project(steps.activate(inputs, expert_of(inputs), bias, module), down)

    rows = getattr(module, "_autopar_activate", operator.call)(finish, project(rows, getattr(module, up)))
    return steps.add_bias(rows, expert_of(rows), module.down_proj_bias) if module.has_bias else rows


def grouped_linear(rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """Multiply each expert's rows by its matrix, as a grouped GEMM. `weight` is [experts, in, out]."""
    is_aligned = all(size * weight.element_size() % _KERNEL_ALIGNMENT_BYTES == 0 for size in weight.shape[1:])
    if is_aligned and len(rows):
        return functional.grouped_mm(rows, weight, offs=counts.cumsum(0, dtype=torch.int32))
    return looped_linear(rows, weight, counts)


def looped_linear(rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    # Experts without rows multiply too: every rank must reach every weight in backward.
    parts = rows.split(counts.tolist())
    return torch.cat([part @ matrix for part, matrix in zip(parts, weight.unbind(), strict=True)])
