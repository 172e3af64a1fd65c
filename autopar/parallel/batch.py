"""A step's batch, checked and cut into this rank's micro-batches."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from autopar.config.job import TrainingSection
from autopar.data.documents import IGNORED as IGNORED
from autopar.errors import InputError, suggest
from autopar.parallel.blueprint import Blueprint
from autopar.parallel.mesh import Mesh
from autopar.plan.padding import Padding
from autopar.plan.plan import Plan

_KEYS = ("input_ids", "labels", "attention_mask", "position_ids")


@dataclass(frozen=True)
class MicroBatch:
    """One micro-batch. Tensors are [sequence, token] and hold this cp rank's tokens, unless noted."""

    first_row: int  # The index of its first sequence in the global batch.
    input_ids: Tensor
    targets: Tensor  # The label of the next token, or IGNORED.
    position_ids: Tensor
    is_real: Tensor  # False for padding.
    real_tokens: Tensor  # The length of each whole sequence without its padding.
    packed_positions: Tensor | None  # The positions in the whole sequences; None if nothing is packed.


def cp_order(plan: Plan, seq_len: int, device: torch.device) -> Tensor:
    """Returns, as [cp rank, token], the position in the sequence of each token that a cp rank holds.

    Outside Ulysses, each rank holds one early and one late chunk, which balances the work of causal
    attention.
    """
    places = torch.arange(seq_len, device=device)
    if plan.cp_size == 1 or plan.cp_method == "ulysses":
        return places.view(plan.cp_size, -1)
    early, late = places.view(2, plan.cp_size, -1)
    return torch.cat([early, late.flip(0)], dim=1)


def micro_batches(
    batch: Mapping[str, Tensor],
    training: TrainingSection,
    blueprint: Blueprint,
    mesh: Mesh,
    padding: Padding | None = None,
) -> list[MicroBatch]:
    """Checks a step's batch, and cuts this dp rank's rows and this cp rank's tokens into micro-batches.

    Each is as long as `padding` makes its longest row, or without that, `training.seq_len`.
    """
    plan, rows = blueprint.plan, training.global_batch_size // blueprint.plan.dp_size
    own = _own_rows(batch, training, rows, mesh)
    lengths = _padded_lengths(own, plan, padding or Padding(training.seq_len, training.seq_len))
    own = {key: tensor.to(mesh.device, torch.long) for key, tensor in own.items()}
    width = max(*lengths, own["input_ids"].shape[1])
    input_ids, targets, positions, is_real = _padded(own, width, blueprint.vocab_size)
    is_packed = bool((positions[:, 1:] == 0).any())
    if is_packed and blueprint.packing_refusal:
        raise InputError(
            f"this model cannot keep packed documents apart, because {blueprint.packing_refusal}"
        )
    return [
        MicroBatch(
            first_row=mesh.dp.rank * rows + start,
            input_ids=input_ids[part][:, mine],
            targets=targets[part][:, mine],
            position_ids=positions[part][:, mine],
            is_real=is_real[part][:, mine],
            real_tokens=is_real[part].sum(1),
            packed_positions=positions[part, :length].contiguous() if is_packed else None,
        )
        for start, length in zip(range(0, rows, plan.micro_batch_size), lengths, strict=True)
        for part in [slice(start, start + plan.micro_batch_size)]
        for mine in [cp_order(plan, length, mesh.device)[mesh.cp.rank]]
    ]


def _padded_lengths(own: dict[str, Tensor], plan: Plan, padding: Padding) -> list[int]:
    """Returns each micro-batch's length. In a pipeline they all have the same, as its buffers do."""
    rows, given = own["input_ids"].shape
    real = own["attention_mask"].bool().sum(1).tolist() if "attention_mask" in own else [given] * rows
    longest = [
        max(real[start : start + plan.micro_batch_size]) for start in range(0, rows, plan.micro_batch_size)
    ]
    return [padding.length(max(longest) if plan.pp_size > 1 else row) for row in longest]


def _padded(own: dict[str, Tensor], seq_len: int, vocab_size: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the rows' ids, next-token targets, positions and mask of real tokens, padded to `seq_len`."""
    input_ids, (rows, given) = own["input_ids"], own["input_ids"].shape
    places = torch.arange(seq_len, device=input_ids.device).expand(rows, -1)
    is_real = own.get("attention_mask", torch.ones_like(input_ids)).bool()
    labels = own.get("labels", input_ids).masked_fill(~is_real, IGNORED)
    positions = own.get("position_ids", places[:, :given])
    _check(input_ids, labels, is_real, positions, vocab_size)
    missing = (0, seq_len - given)
    input_ids, is_real = functional.pad(input_ids, missing), functional.pad(is_real, missing)
    # Padding continues its row's last document. Attention is causal, so no real token sees it.
    starts = torch.where(is_real & (functional.pad(positions, missing) == 0), places, 0)
    positions = places - starts.cummax(1).values
    labels = functional.pad(labels, missing, value=IGNORED).masked_fill(positions == 0, IGNORED)
    return input_ids, labels.roll(-1, 1), positions, is_real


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
    return {key: tensor[start : start + rows] for key, tensor in batch.items()}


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
