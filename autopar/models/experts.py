"""The MoE forward that autopar registers with Transformers, with a hook for ep's all-to-all."""

from collections.abc import Callable
from typing import Any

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


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    tokens, top_k = top_k_index.shape
    chosen = getattr(module, "_autopar_sort_key", torch.flatten)(top_k_index).flatten()
    order = chosen.argsort(stable=True)
    counts = chosen.new_zeros(module.num_experts).scatter_add_(0, chosen, torch.ones_like(chosen))
    rows = hidden_states.index_select(0, order // top_k)
    rows = getattr(module, "_autopar_run_experts", run_experts)(module, rows, counts)
    rows = rows.index_select(0, order.argsort()).view(tokens, top_k, -1)
    return (rows * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)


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
    def project(inputs: Tensor, name: str) -> Tensor:
        weight = getattr(module, name)
        multiply = multiplier_of(module)
        outputs = multiply(inputs, weight if module.is_transposed else weight.transpose(1, 2), counts)
        if not module.has_bias:
            return outputs
        expert_of_row = torch.repeat_interleave(counts, output_size=len(inputs))
        return outputs + getattr(module, f"{name}_bias").index_select(0, expert_of_row)

    if module.has_gate:
        return project(apply_gate(module, project(rows, "gate_up_proj")), "down_proj")
    return project(module.act_fn(project(rows, "up_proj")), "down_proj")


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
