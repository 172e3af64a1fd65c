"""A block under tp and cp: the hidden state enters it whole, and leaves as a sum over the ranks.

Inside, the block's own forward runs on plain tensors that hold this rank's heads or columns.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autopar.errors import AutoparError, InputError
from autopar.models import anatomy, handlers
from autopar.models.blocks import Block, Split, is_within
from autopar.models.localize import divide_attrs, local_part
from autopar.parallel.batch import cp_order
from autopar.parallel.running import Running, wrap_forward
from autopar.parallel.slots import Slot, Slots
from autopar.plan import sharding

View = Callable[[Tensor], Tensor]


class Region:
    def __init__(self, module: nn.Module, block: Block, running: Running, site: int) -> None:
        self.module, self.block, self.running, self.site = module, block, running, site
        self.plan, self.tp, self.cp = running.blueprint.plan, running.mesh.tp, running.mesh.cp
        self.routes_own_tokens = bool(sharding.routes_own_tokens(self.plan, block))
        self.is_split = bool(block.splits) and not self.routes_own_tokens
        self.is_mixer = block.kind == "mixer"
        self.cp_ways = int(sharding.mixer_cp_ways(self.plan, block)) if self.is_mixer else 1
        self.ways = self.tp.size * self.cp_ways if self.is_split else 1
        # A built-in mixer ends with its projection, which a fused kernel may run without calling it.
        self.exit = (
            block.output
            if self.ways > 1 and not (self.is_mixer and handlers.is_built_in(block.handler))
            else ""
        )
        self.views: list[tuple[Slot, View]] = []
        self._has_left = False

    def apply(self, slots: Slots, path: str) -> None:
        for name, slot in slots.within(path):
            self._place(name, slot)
        if self.ways > 1:
            divide_attrs(self.module, self.block, self.ways)
        if self.exit:
            wrap_forward(
                self.module.get_submodule(self.exit), lambda forward, *a, **k: self._leave(forward(*a, **k))
            )
        if self.tp.size > 1 or self.is_mixer:
            wrap_forward(self.module, self._run)

    def _place(self, name: str, slot: Slot) -> None:
        split, slot.is_partial = self.block.splits.get(name) if self.is_split else None, False
        self._call_handler(name, slot, split)
        if self.tp.size > 1 and split and sharding.is_stored_split(self.plan, split, self.block):
            slot.cut(split, self.tp.rank, self.tp.size)
        elif self.tp.size > 1:
            is_expert = self.routes_own_tokens and is_within(name, self.block.experts_path)
            slot.is_partial = (self.is_split or self.routes_own_tokens) and not is_expert
        if split and not slot.is_cut and self.tp.size > 1:
            rank = self.tp.rank * self.cp_ways + self.cp.rank % self.cp_ways
            self.views.append((slot, partial(local_part, split=split, rank=rank, ranks=self.ways)))
        elif split and self.cp_ways > 1:
            part = partial(
                local_part, split=split.divided(self.tp.size), rank=self.cp.rank, ranks=self.cp_ways
            )
            self.views.append((slot, part))
        elif self.ways > 1 and not split and self._is_row_bias(name):
            self.views.append((slot, lambda bias: bias / self.ways))

    def _call_handler(self, name: str, slot: Slot, split: Split | None) -> None:
        handler = self.block.handler and handlers.implementation_of(self.block.handler)
        if not handler or self.tp.size == 1:
            return
        whole = slot.tensor
        handler(self.module, name, self.running.mesh.named["tp"])
        placed = slot.tensor
        if self.is_split:
            # The declaration decides which rows a rank gets, so the cost model and the run agree.
            dims = [p.dim for p in placed.placements if p.is_shard()] if isinstance(placed, DTensor) else []  # type: ignore[attr-defined]
            if dims and (split is None or dims != [split.dim]):
                raise InputError(
                    f"handler {self.block.handler!r} shards dim {dims[0]} of {name}, but does not declare it"
                )
            slot.put(whole)
        elif isinstance(placed, DTensor):
            placed.requires_grad_(whole.requires_grad)
            self.views.append((slot, lambda stored: stored.full_tensor()))  # type: ignore[attr-defined]

    def _is_row_bias(self, name: str) -> bool:
        """It is added to a partial sum, once on every rank."""
        weights = (name.removesuffix("bias") + "weight", name.removesuffix("_bias"))
        return name.endswith("bias") and any(weight in self.block.splits for weight in weights)

    def _run(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        args, kwargs = anatomy.map_hidden_input(self._enter, args, kwargs)
        self._has_left = False
        with self._viewed():
            output = self._mix(forward, args, kwargs) if self.is_mixer else forward(*args, **kwargs)
        if not self.exit:
            return anatomy.with_first_tensor(output, self._leave(anatomy.first_tensor(output)))
        if not self._has_left:
            raise AutoparError(
                f"{self.block.path} never called {self.exit}, so its ranks' results were not summed"
            )
        return output

    @contextmanager
    def _viewed(self) -> Iterator[None]:
        """An instance attribute hides the stored parameter from the block's code, but not from FSDP2."""
        for slot, view in self.views:
            module, leaf = slot.places[0]
            module.__dict__[leaf] = view(slot.tensor)
        try:
            yield
        finally:
            for slot, _ in self.views:
                module, leaf = slot.places[0]
                del module.__dict__[leaf]

    def _enter(self, hidden: Tensor) -> Tensor:
        is_sharded = self.plan.sequence_parallel
        if self.routes_own_tokens:
            hidden = hidden if is_sharded else self.tp.split(hidden, 1)
        elif is_sharded:
            hidden = self.tp.gather(hidden, 1, then="apart" if self.is_split else "alike")
        elif self.is_split:
            hidden = self.tp.copy(hidden)
        if self.is_mixer and self.cp.size > 1:
            hidden = self.cp.gather(hidden, 1, then="apart")
            hidden = hidden[:, self._order(hidden).flatten().argsort()]
        if getattr(self.module, "jitter_noise", 0):  # it scales its input in place
            hidden = hidden.clone()
        # Split experts must all see one routing, so noise there is the same on every rank.
        self._reseed(0, self.routes_own_tokens or (self.is_split and self.block.kind != "moe"))
        return hidden

    def _leave(self, hidden: Tensor) -> Tensor:
        self._has_left, is_sharded = True, self.plan.sequence_parallel
        self._reseed(1, is_sharded)
        if self.is_mixer and self.cp_ways > 1:
            hidden = self.cp.sum_and_split(hidden[:, self._order(hidden).flatten()], 1)
        elif self.is_mixer and self.cp.size > 1:
            hidden = hidden[:, self._order(hidden)[self.cp.rank]]
        if self.routes_own_tokens:
            return hidden if is_sharded else self.tp.gather(hidden, 1, then="alike")
        if self.is_split:
            return self.tp.sum_and_split(hidden, 1) if is_sharded else self.tp.sum(hidden)
        return self.tp.split(hidden, 1) if is_sharded else hidden

    def _order(self, whole: Tensor) -> Tensor:
        return cp_order(self.plan, whole.shape[1], whole.device)

    def _reseed(self, side: int, is_tp_shard: bool) -> None:
        if self.running.blueprint.has_dropout:
            self.running.reseed(2 * self.site + side + 1, is_tp_shard=is_tp_shard)

    def _mix(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A recurrence starts afresh with each packed document. Padding lies last, so it needs no mask."""
        kwargs = {key: None if key == "attention_mask" else value for key, value in kwargs.items()}
        positions = self.running.batch.packed_positions
        if positions is None:
            return forward(*args, **kwargs)
        rows = []
        for row, places in zip(anatomy.hidden_input(args, kwargs).split(1), positions, strict=True):
            outputs = []
            for document in row.tensor_split((places == 0).nonzero()[1:, 0].tolist(), dim=1):
                own_args, own_kwargs = anatomy.map_hidden_input(lambda _, part=document: part, args, kwargs)  # type: ignore[misc]
                outputs.append(forward(*own_args, **own_kwargs))
            rows.append(torch.cat([anatomy.first_tensor(output) for output in outputs], 1))
        return anatomy.with_first_tensor(outputs[-1], torch.cat(rows))
