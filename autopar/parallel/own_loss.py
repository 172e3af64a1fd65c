"""A loss of the user's own, whose value and gradients do not depend on the plan.

The loss is taken on detached copies of the model's results, which are the labels' log-probabilities or, for
a model without token ids, its output. Its gradient then weights each result in the model's own backward.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autopar.compat.pytorch import tree_leaves, tree_map
from autopar.errors import InputError
from autopar.parallel.batch import on_device, without_images
from autopar.parallel.loss import token_losses
from autopar.parallel.rows import Deal, is_column, select_rows
from autopar.parallel.state import RuntimeState
from autopar.weights.ranks import on_every_rank

LossFn = Callable[[Any, dict[str, Any]], Tensor]
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class LogProbs:
    """The results of a model of tokens, as [row, column of the caller's `labels`]."""

    runtime: RuntimeState
    width: int

    def of(self, logits: Tensor) -> Tensor:
        """Returns the running micro-batch's results. A cp rank has zeros for the others' tokens."""
        batch = self.runtime.batch
        own = -token_losses(logits, batch.targets, self.runtime)
        placed = own.new_zeros(len(own), self.width).scatter_add(1, batch.target_columns, own)
        return placed[: len(batch.rows)]

    def completed(self, results: Tensor) -> Tensor:
        return self.runtime.mesh.cp.all_reduce_no_grad(results.detach())

    def gathered(self, by_rows: dict[range, Tensor], deal: Deal) -> Tensor:
        """Returns the whole batch's results on every rank. Collective."""
        mesh = self.runtime.mesh
        width = mesh.dp.all_reduce_no_grad(torch.tensor(self.width, device=mesh.device), dist.ReduceOp.MAX)
        whole = torch.zeros(deal.total, int(width), device=mesh.device)
        for rows, results in by_rows.items() if mesh.tp.rank == 0 else ():
            whole[rows.start : rows.stop, : self.width] = results
        return mesh.world.all_reduce_no_grad(whole)


@dataclass(frozen=True)
class Outputs:
    """The results of a model without token ids: its output, with floating-point tensors in fp32."""

    runtime: RuntimeState

    def of(self, output: Any) -> Any:
        size, rows = len(self.runtime.batch.is_real), len(self.runtime.batch.rows)

        def without_fillers(leaf: Any) -> Tensor | None:
            # Anything else, such as a mean over the micro-batch, would depend on the plan.
            if not (isinstance(leaf, Tensor) and is_column(leaf, size)):
                return None
            return leaf[:rows].float() if leaf.is_floating_point() else leaf[:rows]

        results = tree_map(without_fillers, output)
        if not _floats(results):
            raise InputError(
                f"the model returned a {type(output).__name__} with no tensor that is indexed by row; "
                "return such a tensor, or a tuple or dict of them, and take the loss in loss_fn"
            )
        return results

    def completed(self, results: Any) -> Any:
        return _each(Tensor.detach, results)

    def gathered(self, by_rows: dict[range, Any], deal: Deal) -> Any:
        """Returns the whole batch's results on every rank. Collective."""
        mesh = self.runtime.mesh
        own = {} if mesh.tp.rank or mesh.cp.rank else by_rows
        sent = [on_device(results, _CPU) for rows, results in own.items() if rows]
        parts = [part for theirs in on_every_rank(lambda: sent) for part in theirs]
        whole = tree_map(lambda *leaves: None if leaves[0] is None else _joined("output", leaves), *parts)
        return on_device(whole, mesh.device)


Results = LogProbs | Outputs


class Recorder:
    """An objective that only keeps each micro-batch's results."""

    def __init__(self, results: Results) -> None:
        self.results, self.by_rows = results, dict[range, Any]()

    def __call__(self, output: Any) -> Tensor:
        runtime = self.results.runtime
        self.by_rows[runtime.batch.rows] = self.results.of(output)
        return torch.zeros((), device=runtime.mesh.device)


class WholeBatchLoss:
    """The objective of a second pass, after a first one without gradients has given all the results."""

    def __init__(self, results: Results, loss: Tensor, leaves: Any) -> None:
        self.results = results
        loss.backward(torch.full_like(loss, results.runtime.loss_scale))
        self.weights = [leaf.grad for leaf in _floats(leaves)]

    def __call__(self, output: Any) -> Tensor:
        rows = self.results.runtime.batch.rows
        return _weighted_sum(self.results.of(output), _rows_of(self.weights, rows))


class GroupedLoss:
    """The objective of a single pass, for a loss whose groups of rows each lie within a micro-batch."""

    def __init__(self, results: Results, loss_fn: LossFn, group_size: int) -> None:
        self.results, self.loss_fn, self.group_size = results, loss_fn, group_size
        self.share = torch.zeros((), dtype=torch.float64, device=results.runtime.mesh.device)  # Of the loss.

    def __call__(self, output: Any) -> Tensor:
        runtime = self.results.runtime
        batch = runtime.batch
        own = self.results.of(output)
        leaves = as_leaves(self.results.completed(own))
        if batch.rows:
            total = summed_groups(self.loss_fn, leaves, batch.columns, batch.rows, self.group_size, runtime)
            loss = total * (self.group_size / batch.total_rows)
            if {id(leaf) for leaf in _leaves_behind(loss)} - {id(leaf) for leaf in _floats(leaves)}:
                raise InputError(
                    "loss_fn uses a tensor that requires a gradient, of which a rank would get only a "
                    "part; detach it, or leave out group_size"
                )
            loss.backward(torch.full_like(loss, runtime.loss_scale))
            self.share += loss.detach() / (runtime.mesh.tp.size * runtime.mesh.cp.size)
        return _weighted_sum(own, [leaf.grad for leaf in _floats(leaves)])


def summed_groups(
    loss_fn: LossFn, results: Any, columns: Mapping[str, Any], rows: range, size: int, runtime: RuntimeState
) -> Tensor:
    """Adds up the loss of each `size` consecutive rows. `results` and `columns` hold just `rows`."""
    columns, losses = on_device(dict(columns), runtime.mesh.device), []
    for start in range(0, len(rows), size):
        group = range(start, start + size)
        runtime.seed_alike(rows.start + start)  # A loss that draws numbers must draw the same on every rank.
        loss = loss_fn(_rows_of(results, group), select_rows(columns, len(rows), group))
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise InputError(f"loss_fn must return a tensor with one element, but returned {found}")
        if torch.is_grad_enabled() and not loss.requires_grad:
            raise InputError("the result of loss_fn has no gradient; compute it from the first argument")
        losses.append(loss.reshape(()))
    return torch.stack(losses).sum()


def whole_columns(batch: Mapping[str, Any], deal: Deal, runtime: RuntimeState) -> dict[str, Any]:
    """Returns the whole batch, where each dp rank was given only its part. Collective."""
    columns, dp = without_images(batch), runtime.mesh.dp
    if deal.is_whole:
        return columns
    own = {key: value for key, value in columns.items() if is_column(value, len(deal.given))}
    parts: list[Any] = [None] * dp.size
    dist.all_gather_object(parts, on_device(own, _CPU) if deal.given else None, group=dp.group)
    parts = [part for part in parts if part is not None]
    keys = [key for key in parts[0] if all(key in part for part in parts)]
    return columns | {key: _joined(key, [part[key] for part in parts]) for key in keys}


def as_leaves(results: Any) -> Any:
    return _each(lambda tensor: tensor.detach().requires_grad_(tensor.is_floating_point()), results)


def _joined(name: str, parts: Any) -> Any:
    if not isinstance(parts[0], Tensor):
        return [entry for part in parts for entry in part]
    if len(shapes := {tuple(part.shape[1:]) for part in parts}) > 1:
        raise InputError(
            f"the rows of {name} have the shapes {sorted(shapes)} on different dp ranks, so loss_fn cannot "
            "get them together; pad them alike, or give every rank the whole batch"
        )
    return torch.cat(list(parts))


def _each(change: Callable[[Tensor], Any], tree: Any) -> Any:
    return tree_map(lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def _rows_of(tree: Any, rows: range) -> Any:
    return _each(lambda tensor: tensor[rows.start : rows.stop], tree)


def _floats(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def _weighted_sum(results: Any, weights: list[Tensor | None]) -> Tensor:
    """Every result takes part, if only with a weight of 0, so that all ranks run the same backward."""
    pairs = zip(_floats(results), weights, strict=True)
    return torch.stack([(result * (0 if weight is None else weight)).sum() for result, weight in pairs]).sum()


def _leaves_behind(loss: Tensor) -> Iterator[Tensor]:
    """Yields the tensors to which the loss's backward would add a gradient."""
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
