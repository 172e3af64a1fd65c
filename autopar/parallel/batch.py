"""A step's batch, checked and cut into this rank's micro-batches."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from autopar.config.job import TrainingSection
from autopar.errors import InputError, suggest
from autopar.parallel.blueprint import Blueprint
from autopar.parallel.mesh import Mesh
from autopar.plan.plan import Plan

IGNORED = -100
_KEYS = ("input_ids", "labels", "attention_mask", "position_ids")


@dataclass(frozen=True)
class MicroBatch:
    """Tensors are [sequence, token], of this cp rank's tokens unless said otherwise."""

    first_row: int  # in the whole batch
    input_ids: Tensor
    targets: Tensor  # each token's next one
    position_ids: Tensor
    is_real: Tensor  # not padding
    real_tokens: Tensor  # [sequence], over all cp ranks
    packed_positions: Tensor | None  # of whole sequences; None where each holds one document


def cp_order(plan: Plan, seq_len: int, device: torch.device) -> Tensor:
    """[cp rank, token]: its place in the sequence. Pairing early and late chunks evens out causal work."""
    places = torch.arange(seq_len, device=device)
    if plan.cp_size == 1 or plan.cp_method == "ulysses":
        return places.view(plan.cp_size, -1)
    early, late = places.view(2, plan.cp_size, -1)
    return torch.cat([early, late.flip(0)], dim=1)


def micro_batches(
    batch: Mapping[str, Tensor], training: TrainingSection, blueprint: Blueprint, mesh: Mesh
) -> list[MicroBatch]:
    plan, rows = blueprint.plan, training.global_batch_size // blueprint.plan.dp_size
    own = _own_rows(batch, training, rows, mesh)
    input_ids, given = own["input_ids"], own["input_ids"].shape[1]
    places = torch.arange(training.seq_len, device=mesh.device).expand(rows, -1)
    is_real = own.get("attention_mask", torch.ones_like(input_ids)).bool()
    labels = own.get("labels", input_ids).masked_fill(~is_real, IGNORED)
    positions = own.get("position_ids", places[:, :given])
    _check(input_ids, labels, is_real, positions, blueprint.vocab_size)
    missing = (0, training.seq_len - given)
    input_ids, is_real = functional.pad(input_ids, missing), functional.pad(is_real, missing)
    # Padding continues its row's last document, where nothing real can see it.
    starts = torch.where(is_real & (functional.pad(positions, missing) == 0), places, 0)
    positions = places - starts.cummax(1).values
    labels = functional.pad(labels, missing, value=IGNORED).masked_fill(positions == 0, IGNORED)
    targets = labels.roll(-1, 1)
    is_packed = bool(starts.any())
    if is_packed and blueprint.packing_refusal:
        raise InputError(
            f"this model cannot keep packed documents apart, because {blueprint.packing_refusal}"
        )
    mine = cp_order(plan, training.seq_len, mesh.device)[mesh.cp.rank]
    return [
        MicroBatch(
            first_row=mesh.dp.rank * rows + start,
            input_ids=input_ids[part][:, mine],
            targets=targets[part][:, mine],
            position_ids=positions[part][:, mine],
            is_real=is_real[part][:, mine],
            real_tokens=is_real[part].sum(1),
            packed_positions=positions[part] if is_packed else None,
        )
        for start in range(0, rows, plan.micro_batch_size)
        for part in [slice(start, start + plan.micro_batch_size)]
    ]


def _own_rows(
    batch: Mapping[str, Tensor], training: TrainingSection, rows: int, mesh: Mesh
) -> dict[str, Tensor]:
    for key in batch:
        if key not in _KEYS:
            raise InputError(f"the batch has {key!r}, which a plan cannot carry; {suggest(key, _KEYS)}")
    if "input_ids" not in batch:
        raise InputError("the batch needs input_ids")
    shape = tuple(batch["input_ids"].shape)
    if (
        len(shape) != 2
        or shape[0] not in (rows, training.global_batch_size)
        or not 0 < shape[1] <= training.seq_len
    ):
        raise InputError(
            f"input_ids has shape {shape}; expected the {training.global_batch_size} rows of the whole "
            f"batch, or this dp rank's {rows}, of at most {training.seq_len} tokens"
        )
    for key, tensor in batch.items():
        if tuple(tensor.shape) != shape:
            raise InputError(f"the batch's {key} has shape {tuple(tensor.shape)}, and input_ids {shape}")
    start = 0 if shape[0] == rows else mesh.dp.rank * rows
    return {key: tensor[start : start + rows].to(mesh.device, torch.long) for key, tensor in batch.items()}


def _check(input_ids: Tensor, labels: Tensor, is_real: Tensor, positions: Tensor, vocab_size: int) -> None:
    counts_on = (positions[:, 1:] == positions[:, :-1] + 1) | (positions[:, 1:] == 0) | ~is_real[:, 1:]
    faults = {
        f"input_ids must be from 0 to {vocab_size - 1}": (input_ids < 0) | (input_ids >= vocab_size),
        f"labels must be {IGNORED} or from 0 to {vocab_size - 1}": ((labels < 0) & (labels != IGNORED))
        | (labels >= vocab_size),
        "attention_mask may mask only the end of a row; pad on the right": is_real[:, 1:] & ~is_real[:, :-1],
        "position_ids must count up from 0 in each document": torch.cat(
            [positions[:, :1] != 0, ~counts_on], 1
        ),
    }
    for fault, is_broken in faults.items():
        if is_broken.any():
            raise InputError(f"in the batch, {fault}")
