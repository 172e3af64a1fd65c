"""A tensor-parallel region: one attention, MLP, MoE or mixer block, with the collectives around it.

The hidden state enters the region Replicate and leaves it Partial. In between, the block's own forward runs
on plain tensors that hold this rank's heads or columns. A mixer, such as Mamba, is also split by cp here.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autopar.errors import AutoparError, InputError
from autopar.models import anatomy, handlers
from autopar.models.blocks import Block, Split, divided, is_within, join
from autopar.models.localize import divide_attrs, local_part
from autopar.models.lora import is_adapter, plain_name
from autopar.models.resizing import Resizing
from autopar.modules.linear import LowPrecisionLinear
from autopar.parallel.batch import cp_order
from autopar.parallel.parameter_refs import ParameterRef, ParameterRefs
from autopar.parallel.state import RuntimeState, wrap_forward
from autopar.parallel.tensor.async_tp import FusedExit, can_fuse
from autopar.parallel.tensor.dtensors import as_dtensor, run_on_dtensors
from autopar.parallel.tensor.entry import Entry
from autopar.parallel.tensor.placement import Views, place
from autopar.plan import sharding
from autopar.plan.residency import defers_weight_gradients


class Region:
    """Wraps one block. `site` is the block's index in its layer, which seeds its dropout."""

    def __init__(self, module: nn.Module, block: Block, runtime: RuntimeState, site: int) -> None:
        self.module, self.block, self.runtime, self.site = module, block, runtime, site
        self.plan, self.tp, self.cp = runtime.blueprint.plan, runtime.mesh.tp, runtime.mesh.cp
        self.routes_own_tokens = bool(sharding.routes_own_tokens(self.plan, block))
        self.on_dtensors = block.on_dtensors and self.tp.size > 1
        # DTensor makes a block's result whole by itself, so from outside it looks unsplit.
        self.is_split = bool(block.splits) and not self.routes_own_tokens and not self.on_dtensors
        self.is_mixer = block.kind == "mixer"
        self.cp_ways = int(sharding.mixer_cp_ways(self.plan, block)) if self.is_mixer else 1
        self.ways = self.tp.size * self.cp_ways if self.is_split else 1
        # A built-in mixer ends with its projection, which a fused kernel may run without calling it.
        self.exit = (
            block.output
            if self.ways > 1 and not (self.is_mixer and handlers.is_built_in(block.handler))
            else ""
        )
        self.views = Views()
        self.entry: Entry | None = None
        self.fused_exit: FusedExit | None = None
        self.resizes = block.resizes if self.ways > 1 else ()
        self.resizing: Resizing | None = None  # That of the running forward.
        self._has_left = False
        self._entered: tuple[Tensor, Tensor] | None = None  # An inline block's input, before and after `f`.

    def apply(self, refs: ParameterRefs, path: str, storage: dict[str, str]) -> None:
        """Shards the block's parameters and wraps its forward. `storage` is by name within the layer."""
        for name, ref in refs.within(path):
            if self.block.holds(in_layer := join(self.block.host, name)):
                self._place(name, ref, storage.get(in_layer, ""))
        if self.ways > 1 and self.plan.sequence_parallel and self.block.entries:
            self._add_entry(path)
        if self.ways > 1 and (self.block.members or self.resizes):
            for name in {name.rpartition(".")[0] for name in self.block.splits if name.endswith("weight")}:
                if name != self.block.output and not is_adapter(f"{name}.weight"):
                    wrap_forward(self.module.get_submodule(name), self._run_entry)
        if self.on_dtensors:
            wrap_forward(self.module, partial(run_on_dtensors, self.runtime.mesh.named["tp"]))
        if self.ways > 1:
            divide_attrs(self.module, self.block, self.ways)
        if self.exit:
            wrap_forward(self.module.get_submodule(self.exit), self._run_exit)
        if self.ways > 1 or self.is_mixer or (self.tp.size > 1 and not self.block.members):
            wrap_forward(self.module, self._run)

    def _add_entry(self, path: str) -> None:
        """Joins the all-gather to the linears that read it. Those in nf4 keep their own backward."""
        blueprint = self.runtime.blueprint
        kind = next(layer.kind for layer in blueprint.layers if is_within(path, layer.path))
        packed = blueprint.quantized.get(kind, ())
        weights = {name: plain_name(join(self.block.path, name, "weight")) for name in self.block.entries}
        names = [name for name, weight in weights.items() if weight not in packed]
        is_fused = self.plan.async_tp and can_fuse(self.tp, self.runtime.mesh.device)
        self.entry = Entry(
            [self.module.get_submodule(name) for name in names],
            self.runtime,
            has_other_readers=len(names) < len(self.block.entries),
            is_fused=is_fused,
        )
        if is_fused:
            last = self.module.get_submodule(self.exit)
            is_transposed, defers = anatomy.output_dim(last) == 1, defers_weight_gradients(self.plan)
            self.fused_exit = FusedExit(last, is_transposed, self.runtime, defers)

    def _place(self, name: str, ref: ParameterRef, storage: str) -> None:
        split, ref.is_partial = (
            self.block.splits.get(name) if self.is_split or self.on_dtensors else None,
            False,
        )
        self._call_handler(name, ref, split)
        if ref.on_ep:
            return
        if split and not storage and not sharding.is_stored_split(self.plan, split, self.block):
            storage = "replicate"
        gradient_is_partial = self.is_split or self.routes_own_tokens or split is not None
        place(ref, self.views, self.tp, split, storage, gradient_is_partial=gradient_is_partial)
        if self.on_dtensors:
            self.views.add(ref, partial(as_dtensor, self.runtime.mesh.named["tp"], split))
        elif split and self.cp_ways > 1:
            own = divided(split, self.tp.size)
            self.views.add(ref, partial(local_part, split=own, rank=self.cp.rank, ranks=self.cp_ways))
        elif self.ways > 1 and not split and self._is_row_bias(name):
            self.views.add(ref, lambda bias: bias / self.ways)
        owner = ref.places[0][0]
        if (
            isinstance(owner, LowPrecisionLinear)
            and split
            and split.dim == 1 - owner.is_transposed
            and len(ref.shape) > 1
        ):
            owner.across_ranks = self._largest

    def _largest(self, tensor: Tensor) -> Tensor:
        """Takes the maximum over the ranks that share a row-parallel matmul, for its quantisation scale."""
        tensor = self.tp.all_reduce_no_grad(tensor, dist.ReduceOp.MAX)
        return self.cp.all_reduce_no_grad(tensor, dist.ReduceOp.MAX) if self.cp_ways > 1 else tensor

    def _call_handler(self, name: str, ref: ParameterRef, split: Split | None) -> None:
        handler = self.block.handler and handlers.implementation_of(self.block.handler)
        if not handler or self.tp.size == 1:
            return
        whole = ref.tensor
        handler(self.module, name, self.runtime.mesh.named["tp"])
        placed = ref.tensor
        if self.is_split:
            # The declaration decides which rows a rank gets, so the cost model and the run agree.
            dims = [p.dim for p in placed.placements if p.is_shard()] if isinstance(placed, DTensor) else []  # type: ignore[attr-defined]
            if dims and (split is None or dims != [split.dim]):
                raise InputError(
                    f"handler {self.block.handler!r} shards dim {dims[0]} of {name}, but does not declare it"
                )
            ref.put(whole)
        elif isinstance(placed, DTensor):
            placed.requires_grad_(whole.requires_grad)
            self.views.add(ref, lambda stored: stored.full_tensor())  # type: ignore[attr-defined]

    def _is_row_bias(self, name: str) -> bool:
        """Whether this is the bias of a row-parallel linear, which every rank adds to its Partial output."""
        weights = (name.removesuffix("bias") + "weight", name.removesuffix("_bias"))
        return name.endswith("bias") and any(weight in self.block.splits for weight in weights)

    def _run(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (self.block.members or self.entry):
            args, kwargs = anatomy.map_hidden_input(self._enter, args, kwargs)
        self._has_left, self._entered = False, None
        with self.views.shown():
            if self.entry:
                args, kwargs = anatomy.map_hidden_input(self.entry.enter, args, kwargs)
                self._reseed(0, True)
            try:
                if self.resizes:
                    output = self._run_resized(forward, args, kwargs)
                else:
                    output = self._mix(forward, args, kwargs) if self.is_mixer else forward(*args, **kwargs)
            finally:  # A recomputation stops early, by an exception.
                if self.entry:
                    self.entry.leave()
        if not self.exit:
            return anatomy.with_first_tensor(output, self._leave(anatomy.first_tensor(output)))
        if not self._has_left:
            raise AutoparError(
                f"{self.block.path} never called {self.exit}, so its ranks' results were not summed"
            )
        return output

    def _run_resized(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        resizing = self.resizing = Resizing(self.resizes, self.ways)
        with resizing:
            output = forward(*args, **kwargs)
        self.resizing = None
        if any(resizing.unused):  # A size of -1 would then hide a wrong shape.
            raise InputError(
                f"{self.block.path} shapes its tensors otherwise than when it was traced, so tp cannot split "
                "it; give it inputs of the job's training.seq_len, or set accelerator.tp_size to 1"
            )
        return output

    def _run_entry(self, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        """Runs a column-parallel linear. An inline block begins here, and its linears share one `f`."""
        if self.block.members:
            if self._entered is None or self._entered[0] is not hidden:
                self._entered = hidden, self.tp.copy(hidden)
                self._reseed(0, True)
            hidden = self._entered[1]
        self._resize(False)
        result = forward(hidden)
        self._resize(True)
        return result

    def _run_exit(self, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        self._resize(False)
        self._entered = None
        if not self.fused_exit:
            return self._leave(forward(*args, **kwargs))
        rows, self._has_left = anatomy.hidden_input(args, kwargs), True
        self._reseed(1, True)
        if rows.ndim == 2:
            return self.fused_exit.run(self._by_sequence(rows)).flatten(0, 1)
        return self.fused_exit.run(rows)

    def _resize(self, is_on: bool) -> None:
        if self.resizing:
            self.resizing.is_on = is_on

    def _by_sequence(self, flat: Tensor) -> Tensor:
        """Restores [sequence, token, width] for a block that uses [token, width], as Llama 4's experts do."""
        return flat.unflatten(0, (len(self.runtime.batch.input_ids), -1))

    def _enter(self, hidden: Tensor) -> Tensor:
        """Gives the block its tokens, through Megatron's `f` or the sequence-parallel all-gather."""
        if hidden.ndim == 2:
            return self._enter(self._by_sequence(hidden)).flatten(0, 1)
        is_sharded = self.plan.sequence_parallel
        if self.routes_own_tokens:
            hidden = hidden if is_sharded else self.tp.split(hidden, 1)
        elif is_sharded:
            hidden = self.tp.all_gather(hidden, 1, gradient="partial" if self.is_split else "replicate")
        elif self.is_split:
            hidden = self.tp.copy(hidden)
        if self.is_mixer and self.cp.size > 1:
            hidden = self.cp.all_gather(hidden, 1, gradient="partial")
            hidden = hidden[:, self._order(hidden).flatten().argsort()]
        if getattr(self.module, "jitter_noise", 0):  # The block then scales its input in place.
            hidden = hidden.clone()
        # Split experts must all see one routing, so noise there is the same on every rank.
        self._reseed(0, self.routes_own_tokens or (self.is_split and self.block.kind != "moe"))
        return hidden

    def _leave(self, hidden: Tensor) -> Tensor:
        """Reduces the block's output: Megatron's `g`, or the sequence-parallel reduce-scatter."""
        if hidden.ndim == 2:
            return self._leave(self._by_sequence(hidden)).flatten(0, 1)
        self._has_left, is_sharded = True, self.plan.sequence_parallel
        self._reseed(1, is_sharded)
        if self.is_mixer and self.cp_ways > 1:
            hidden = self.cp.reduce_scatter(hidden[:, self._order(hidden).flatten()], 1)
        elif self.is_mixer and self.cp.size > 1:
            hidden = hidden[:, self._order(hidden)[self.cp.rank]]
        if self.routes_own_tokens:
            return hidden if is_sharded else self.tp.all_gather(hidden, 1, gradient="replicate")
        if self.is_split:
            return self.tp.reduce_scatter(hidden, 1) if is_sharded else self.tp.all_reduce(hidden)
        return self.tp.split(hidden, 1) if is_sharded else hidden

    def _order(self, whole: Tensor) -> Tensor:
        return cp_order(self.plan, whole.shape[1], whole.device)

    def _reseed(self, side: int, is_tp_shard: bool) -> None:
        if self.runtime.blueprint.has_dropout:
            self._seed_site(side, is_tp_shard)

    @torch.compiler.disable  # Compiled code would keep one step's seed as a constant.
    def _seed_site(self, side: int, is_tp_shard: bool) -> None:
        self.runtime.reseed(2 * self.site + side + 1, is_tp_shard=is_tp_shard)

    def _mix(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs a mixer on each packed document alone, so that its recurrence starts afresh.

        Padding comes last in a row, so the mixer needs no mask.
        """
        kwargs = {key: None if key == "attention_mask" else value for key, value in kwargs.items()}
        positions = self.runtime.batch.packed_positions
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
