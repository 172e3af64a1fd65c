"""A step's batch, checked and cut into this rank's micro-batches."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from autopar.compat.pytorch import tree_map
from autopar.config.job import Job
from autopar.data.documents import IGNORED as IGNORED
from autopar.errors import InputError, suggest
from autopar.models.images import takes_images
from autopar.models.spec import spec_of
from autopar.parallel.blueprint import Blueprint
from autopar.parallel.images import IMAGE_KEYS, IMAGE_TOKEN_KEYS, IS_IMAGE, BatchImages, Images, refuse_images
from autopar.parallel.labelled import check_labelled, without_labels
from autopar.parallel.mesh import Mesh
from autopar.parallel.rows import (
    Deal,
    check_ranks_agree,
    count_micro_batches,
    deal_rows,
    is_column,
    select_rows,
)
from autopar.plan.padding import Padding, pads_to_longest_row
from autopar.plan.plan import Plan

TOKEN_KEYS = ("input_ids", "labels", "attention_mask", "position_ids")
_TYPO_SIMILARITY = 0.8


@dataclass(frozen=True)
class MicroBatch:
    """One micro-batch. Tensors are [sequence, token] and hold this cp rank's tokens, unless noted.

    It always has `micro_batch_size` sequences. Those beyond `rows` are fillers, from which nothing is
    learned. Padding is on the right, wherever the caller put it.
    """

    rows: range  # Its rows' indices in the whole batch.
    total_rows: int  # Of the whole batch.
    input_ids: Tensor  # Zeros, for a model that takes no token ids.
    targets: Tensor  # The label of the next token, or IGNORED.
    target_columns: Tensor  # The column of the caller's `labels` that each target came from.
    position_ids: Tensor
    is_real: Tensor  # False for padding and fillers.
    real_tokens: Tensor  # The length of each whole sequence without its padding.
    packed_positions: Tensor | None  # The positions in the whole sequences; None if nothing is packed.
    inputs: dict[str, Any]  # The model's other keyword arguments, which are not split over cp.
    columns: dict[str, Any]  # The caller's batch at `rows`, as it was given and without fillers.
    images: Images | None = None  # None unless some rank has an image in this step.


@dataclass(frozen=True)
class SplitBatch:
    micro_batches: list[MicroBatch]
    deal: Deal
    targets: Tensor  # The number of labels that count, in the whole batch.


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


class BatchSplitter:
    """Checks batches, and cuts this dp rank's rows and this cp rank's tokens into micro-batches."""

    def __init__(self, job: Job, skeleton: nn.Module, blueprint: Blueprint, mesh: Mesh) -> None:
        self.training, self.skeleton, self.blueprint, self.mesh = job.training, skeleton, blueprint, mesh
        plan, seq_len = blueprint.plan, job.training.seq_len
        self.padding = Padding(seq_len, seq_len)
        if pads_to_longest_row(job):
            self.padding = Padding.of(job, plan.tp_size, plan.cp_size, plan.pp_size > 1 or plan.compile)
        self.arguments = {
            name
            for name, parameter in inspect.signature(skeleton.forward).parameters.items()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }
        self.compares_ranks = True  # `train` makes its own batches, and saves the wait for the device.
        self.takes_images = takes_images(job)
        self.token_keys = TOKEN_KEYS + IMAGE_TOKEN_KEYS * self.takes_images
        if (spec := spec_of(job)) and (example_inputs_fn := spec.example_inputs_fn):
            with torch.random.fork_rng(devices=[]):
                self.arguments |= set(example_inputs_fn(1, seq_len))

    def split(self, batch: Mapping[str, Any], *, has_own_loss: bool = False, unit: int = 1) -> SplitBatch:
        """Collective. Extra columns need a loss of the user's own. Runs of `unit` rows stay together."""
        plan, mesh, whole = self.blueprint.plan, self.mesh, self.training.global_batch_size
        rows = (
            self._count_token_rows(batch, has_own_loss)
            if self.blueprint.predicts_next_token
            else self._count_rows(batch)
        )
        if self.blueprint.sees_later_tokens:
            check_labelled(
                batch, self.arguments, self.blueprint.vocab_size, self.training.seq_len, has_own_loss
            )
        if self.compares_ranks:
            check_ranks_agree(batch, mesh)
        deal = deal_rows(batch, rows, mesh, unit=unit, usual=-1 if has_own_loss else whole // plan.dp_size)
        size, count = plan.micro_batch_size, count_micro_batches(deal.most, plan, whole)
        parts = [deal.own[index * size : (index + 1) * size] for index in range(count)]
        cut = self._of_tokens if self.blueprint.predicts_next_token else self._of_arguments
        batches = cut(batch, deal, parts)
        targets = torch.stack([(part.targets != IGNORED).sum() for part in batches]).sum()
        return SplitBatch(batches, deal, mesh.dp.all_reduce_no_grad(mesh.cp.all_reduce_no_grad(targets)))

    def _count_token_rows(self, batch: Mapping[str, Any], has_own_loss: bool) -> int:
        if not self.takes_images:
            refuse_images(batch)
        known = self.token_keys + IMAGE_KEYS * self.takes_images
        for key in (key for key in batch if key not in known):
            absent = [name for name in TOKEN_KEYS if name not in batch]
            is_typo = get_close_matches(key, absent, cutoff=_TYPO_SIMILARITY) and not key.endswith(known)
            if is_typo or key in self.arguments:
                raise InputError(f"the batch has {key!r}, which a plan cannot carry; {suggest(key, known)}")
            if not has_own_loss:
                raise InputError(
                    f"the batch has {key!r}, which the built-in loss would not read; "
                    f"remove it or pass a loss_fn, or {suggest(key, known)}"
                )
        if "input_ids" not in batch:
            raise InputError("the batch needs input_ids")
        tokens = {key: batch[key] for key in self.token_keys if key in batch}
        for key, value in tokens.items():
            if not isinstance(value, Tensor):
                raise InputError(f"the batch's {key} is a {type(value).__name__}; pass a tensor")
        shape = tuple(batch["input_ids"].shape)
        if len(shape) != 2 or not shape[1]:
            raise InputError(f"input_ids has shape {shape}; expected [rows, tokens]")
        for key, tensor in tokens.items():
            if tuple(tensor.shape) != shape:
                raise InputError(f"the batch's {key} has shape {tuple(tensor.shape)}, and input_ids {shape}")
        return shape[0]

    def _count_rows(self, batch: Mapping[str, Any]) -> int:
        lengths = {
            key: len(value)
            for key, value in batch.items()
            if key in self.arguments and isinstance(value, Tensor) and value.ndim
        }
        if len(set(lengths.values())) != 1:
            raise InputError(
                f"the batch needs the model's arguments ({', '.join(sorted(self.arguments))}) as tensors "
                f"with the same number of rows, but it has {lengths or list(batch)}"
            )
        return next(iter(lengths.values()))

    def _of_tokens(self, batch: Mapping[str, Any], deal: Deal, parts: list[range]) -> list[MicroBatch]:
        plan, mesh = self.blueprint.plan, self.mesh
        aligned, images = _aligned_left(batch, self.token_keys), None
        if self.takes_images:
            priced = plan.micro_batch_size * self.training.vision_tokens
            images = BatchImages(self.skeleton, batch, aligned, mesh, priced)
            # The tower gives an image token's embedding, and the model never learns to write one.
            aligned[IS_IMAGE] = images.is_image
            aligned["input_ids"].masked_fill_(images.is_image, 0)
            aligned["labels"].masked_fill_(images.is_image, IGNORED)
        _check(aligned, self.blueprint.vocab_size, self.training.seq_len)
        is_packed = bool(((aligned["position_ids"] == 0) & aligned["attention_mask"])[:, 1:].any())
        if is_packed and self.blueprint.packing_refusal:
            raise InputError(
                f"this model cannot keep packed documents apart, because {self.blueprint.packing_refusal}"
            )
        real, given = aligned["attention_mask"].sum(1).tolist(), [_as_given(part, deal) for part in parts]
        longest = [max(real[rows.start : rows.stop], default=0) for rows in given]
        batches = []
        for part, rows, own_longest in zip(parts, given, longest, strict=True):
            # In a pipeline all micro-batches have one length, as its buffers do.
            length = self.padding.length(max(longest) if plan.pp_size > 1 else own_longest)
            tokens = _padded(aligned, rows, plan.micro_batch_size, length, mesh.device)
            labels, columns = tokens.pop("labels"), tokens.pop("columns")
            is_real, positions = tokens["attention_mask"], tokens["position_ids"]
            mine = cp_order(plan, length, mesh.device)[mesh.cp.rank]
            batches.append(
                MicroBatch(
                    rows=part,
                    total_rows=deal.total,
                    input_ids=tokens["input_ids"][:, mine],
                    targets=labels.roll(-1, 1)[:, mine],
                    target_columns=columns.roll(-1, 1)[:, mine],
                    position_ids=positions[:, mine],
                    is_real=is_real[:, mine],
                    real_tokens=is_real.sum(1),
                    packed_positions=positions if is_packed else None,
                    inputs={},
                    columns=select_rows(without_images(batch), len(deal.given), rows),
                    images=images.of(rows, tokens) if images else None,
                )
            )
        return batches

    def _of_arguments(self, batch: Mapping[str, Any], deal: Deal, parts: list[range]) -> list[MicroBatch]:
        """For a model that does not predict the next token. Micro-batches count as `seq_len` tokens long."""
        plan, device, seq_len = self.blueprint.plan, self.mesh.device, self.training.seq_len
        size, count = plan.micro_batch_size, len(deal.given)
        positions = cp_order(plan, seq_len, device)[self.mesh.cp.rank].expand(size, -1)
        zeros, batches = torch.zeros_like(positions), []
        for part in parts:
            rows = _as_given(part, deal)
            # Fillers repeat a real row, as the model may give NaN for made-up values.
            picked = [*rows, *[0] * (size - len(rows))]
            inputs = {
                key: _picked(value, picked)
                if isinstance(value, Tensor) and is_column(value, count)
                else value
                for key, value in batch.items()
                if key in self.arguments
            }
            is_row, targets = torch.arange(size, device=device) < len(rows), zeros + IGNORED
            if self.blueprint.sees_later_tokens and "labels" in inputs:
                targets = inputs["labels"].to(device, torch.long).masked_fill(~is_row[:, None], IGNORED)
                inputs = without_labels(self.skeleton, inputs)
            batches.append(
                MicroBatch(
                    rows=part,
                    total_rows=deal.total,
                    input_ids=zeros,
                    targets=targets,
                    target_columns=zeros,
                    position_ids=positions,
                    is_real=is_row[:, None].expand_as(positions),
                    real_tokens=is_row * seq_len,
                    packed_positions=None,
                    inputs=on_device(inputs, device),
                    columns=select_rows(batch, count, rows),
                )
            )
        return batches


def without_images(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in batch.items() if key not in IMAGE_KEYS}


def on_device(values: Any, device: torch.device) -> Any:
    return tree_map(lambda leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf, values)


def _as_given(rows: range, deal: Deal) -> range:
    """Turns indices in the whole batch into indices in the batch that this rank was given."""
    return range(rows.start - deal.given.start, rows.stop - deal.given.start)


def _picked(column: Tensor, rows: list[int]) -> Tensor:
    return column.detach()[rows] if len(column) else column.new_zeros(len(rows), *column.shape[1:])


def _aligned_left(batch: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Tensor]:
    """Returns every token key with each row's padding moved to its end, and each token's former `columns`."""
    input_ids = batch["input_ids"]
    given = {key: batch[key] for key in keys if key in batch}
    given = {"labels": input_ids, "attention_mask": torch.ones_like(input_ids)} | given
    given = {key: tensor.to(input_ids.device, torch.long) for key, tensor in given.items()}
    places = torch.arange(input_ids.shape[1], device=input_ids.device).expand_as(input_ids)
    is_real = given["attention_mask"] = given["attention_mask"].bool()
    columns = (places + is_real.byte().argmax(1, keepdim=True)) % input_ids.shape[1]
    aligned = {key: tensor.gather(1, columns) for key, tensor in given.items()}
    aligned["labels"].masked_fill_(~aligned["attention_mask"], IGNORED)
    return {"position_ids": places, "columns": columns} | aligned


def _padded(
    aligned: dict[str, Tensor], rows: range, size: int, length: int, device: torch.device
) -> dict[str, Tensor]:
    """Returns some rows as [size, length] on the device. A document's first token has no label."""
    padded = {}
    for key, tensor in aligned.items():
        part = tensor[rows.start : rows.stop, :length].to(device)
        missing = (0, length - part.shape[1], 0, size - len(part))
        padded[key] = functional.pad(part, missing, value=IGNORED if key == "labels" else 0)
    # Padding continues its row's last document. Attention is causal, so no real token sees it.
    places = torch.arange(length, device=device).expand(size, -1)
    starts = torch.where(padded["attention_mask"] & (padded["position_ids"] == 0), places, 0)
    positions = places - starts.cummax(1).values
    return padded | {
        "position_ids": positions,
        "labels": padded["labels"].masked_fill(positions == 0, IGNORED),
    }


def _check(aligned: dict[str, Tensor], vocab_size: int, seq_len: int) -> None:
    input_ids, labels, is_real, positions = (aligned[key] for key in TOKEN_KEYS)
    counts_on = (positions[:, 1:] == positions[:, :-1] + 1) | (positions[:, 1:] == 0)
    faults = {
        f"input_ids must be from 0 to {vocab_size - 1}": (input_ids < 0) | (input_ids >= vocab_size),
        f"labels must be {IGNORED} or from 0 to {vocab_size - 1}": ((labels < 0) & (labels != IGNORED))
        | (labels >= vocab_size),
        "attention_mask may mask only the start and the end of a row": is_real[:, 1:] & ~is_real[:, :-1],
        f"a row may have at most {seq_len} tokens, which is training.seq_len": is_real[:, seq_len:],
        "position_ids must count up from 0 in each document": is_real
        & torch.cat([positions[:, :1] != 0, ~counts_on], 1),
    }
    for fault, is_broken in faults.items():
        if is_broken.any():
            raise InputError(f"in the batch, {fault}")
