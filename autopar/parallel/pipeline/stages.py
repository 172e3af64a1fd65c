"""One pipeline stage. It runs the model's own forward, so a family's embedding and logit scaling is kept."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from autopar.compat.pytorch import tree_leaves
from autopar.errors import InputError
from autopar.models import anatomy
from autopar.models.attention import IMPLEMENTATION
from autopar.models.blocks import is_within
from autopar.parallel.direct import Redirection
from autopar.parallel.loss import summed_loss
from autopar.parallel.parameter_refs import ParameterRefs
from autopar.parallel.state import RuntimeState, wrap_forward


@dataclass(frozen=True)
class StageInfo:
    """What a ModelSpec's `pipelining_fn` is told about the stage that it is to make."""

    index: int
    count: int
    layers: range

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_last(self) -> bool:
        return self.index == self.count - 1


class _StageEnded(BaseException):
    """Leaves the model's forward after the stage's last layer. No `except Exception` there can catch it."""


class Stage(nn.Module):
    """Maps the hidden state before its layers to the one after them, or in the last stage to the loss."""

    def __init__(self, model: nn.Module, info: StageInfo, refs: ParameterRefs, runtime: RuntimeState) -> None:
        super().__init__()
        self.model, self.info, self.refs, self.runtime = model, info, refs, runtime
        self.modules_by_path = dict(model.named_modules())
        ends = runtime.blueprint.embedding, runtime.blueprint.head
        self.tied_names = set.intersection(*({refs[name].name for name in end} for end in ends))
        self._is_adopted = False
        self._passing: Tensor | None = None
        self._carried: list[Tensor] = []
        self._redirection: Redirection | None = None  # For the forward outside the layers, while it runs.
        self._redirecting = ExitStack()
        if not runtime.blueprint.takes_token_ids:
            anatomy.cast_inputs_to_weights(model)

    def forward(self, hidden: Tensor | None = None) -> Tensor:
        runtime, batch = self.runtime, self.runtime.batch
        runtime.layer = -1
        runtime.reseed(self.info.index, is_tp_shard=False)
        if self._is_adopted and not runtime.blueprint.takes_token_ids:
            output = self.model(**batch.inputs) if self.info.is_first else self.model(hidden)
        elif self._is_adopted:
            output = self.model(batch.input_ids if self.info.is_first else hidden)
        else:
            output = self._run_own_forward(hidden)
        if not self.info.is_last:
            return output.contiguous()
        return summed_loss(output, batch.targets, runtime)

    def _run_own_forward(self, hidden: Tensor | None) -> Tensor:
        batch, self._passing = self.runtime.batch, hidden
        blueprint = self.runtime.blueprint
        masks_itself = blueprint.attention != IMPLEMENTATION
        if self.runtime.mesh.cp.size > 1 and (reads := blueprint.position_reads.get("")):
            self._redirection = Redirection(reads, batch.position_ids[0], None)
        try:
            self._redirect()
            if not blueprint.predicts_next_token:
                output = self.model(**batch.inputs)
                return output if self.runtime.objective else output.logits
            return anatomy.logits_of(
                self.model,
                batch.input_ids,
                batch.position_ids,
                masks_itself=masks_itself,
                head=blueprint.stops_after,
            )
        except _StageEnded:
            assert self._passing is not None
            return self._passing
        finally:
            self._redirecting.close()
            self._passing, self._carried, self._redirection = None, [], None

    def _redirect(self) -> None:
        if self._redirection:
            self._redirecting.enter_context(self._redirection)

    def adopt(self, part: nn.Module) -> None:
        """Take a stage that a `pipelining_fn` has put together from the model's modules."""
        self.model, self._is_adopted = part, True
        kept, first_stage = (
            set(part.modules()),
            {self.refs[name] for name in self.runtime.blueprint.embedding},
        )
        for name, ref in list(self.refs.items()):
            ref.places = [
                (m, leaf) for m, leaf in ref.places if m in kept and getattr(m, leaf, None) is not None
            ]
            ref.is_primary_copy = self.info.is_first or ref not in first_stage
            if not ref.places:
                del self.refs[name]

    def drop_foreign_parts(self, dtype: torch.dtype) -> None:
        """Removes what belongs to other stages, while the model's own forward still runs from end to end.

        Their layers pass their input through, and their tensors become zeros that take no memory.
        """
        blueprint = self.runtime.blueprint
        for index, layer in enumerate(blueprint.layers):
            if index not in self.info.layers:
                passes = partial(_pass_on, blueprint.returns_tuple.get(layer.kind, 0))
                wrap_forward(self.model.get_submodule(layer.path), passes)
        zero = torch.zeros((), dtype=dtype, device=self.runtime.mesh.device)
        for name in self._assign_tensors():
            self._drop(name, zero)

    def _assign_tensors(self) -> list[str]:
        """Returns the names of other stages' tensors, and marks the primary copy of shared ones."""
        blueprint, info = self.runtime.blueprint, self.info
        own_layers = [blueprint.layers[index].path for index in info.layers]
        all_layers = {layer.path for layer in blueprint.layers}
        first_stage = {self.refs[name] for name in blueprint.embedding}
        foreign = []
        for name, ref in self.refs.items():
            parts = name.split(".")
            if any(".".join(parts[:end]) in all_layers for end in range(len(parts))):
                is_own = any(is_within(name, path) for path in own_layers)
            elif any(is_within(name, path) for path in blueprint.towers):
                is_own = info.is_first
            elif not isinstance(ref.tensor, nn.Parameter):
                is_own, ref.is_primary_copy = True, info.is_first
            else:
                in_head = name in blueprint.head or ref not in first_stage
                in_embedding = name in blueprint.embedding or not in_head
                is_own = (in_head and info.is_last) or (in_embedding and info.is_first)
                ref.is_primary_copy = info.is_first or ref not in first_stage
            if not is_own:
                foreign.append(name)
        return foreign

    def _drop(self, name: str, zero: Tensor) -> None:
        ref = self.refs.pop(name)
        module, leaf = self.refs.place_of[name]
        ref.places.remove((module, leaf))
        if (module, leaf) not in ref.places:
            delattr(module, leaf)
            module.__dict__[leaf] = zero.expand(ref.shape)
        if isinstance(module, nn.Embedding):
            wrap_forward(module, lambda _, ids, *args, **kwargs: zero.new_zeros(*ids.shape, ref.shape[1]))

    def watch_boundaries(self) -> None:
        """Hooks the stage's first and last layers. Call it after FSDP2, so as to run outside its hooks."""
        layers = self.runtime.blueprint.layers

        def before_first(module: nn.Module, args: Any, kwargs: Any) -> Any:
            if self.runtime.blueprint.carried and self.info.count > 1:
                self._take_carried(args, kwargs)
            return anatomy.map_hidden_input(partial(self._cross, 0), args, kwargs)

        def after(boundary: int, module: nn.Module, args: Any, output: Any) -> Any:
            return anatomy.with_first_tensor(output, self._cross(boundary, anatomy.first_tensor(output)))

        self.model.get_submodule(layers[0].path).register_forward_pre_hook(
            before_first, prepend=True, with_kwargs=True
        )
        for boundary in {self.info.layers.start, self.info.layers.stop} - {0}:
            self.model.get_submodule(layers[boundary - 1].path).register_forward_hook(
                partial(after, boundary)
            )
        if "" in self.runtime.blueprint.position_reads:  # Each layer has a redirection of its own.
            for layer in (self.model.get_submodule(layer.path) for layer in layers):
                layer.register_forward_pre_hook(lambda *_: self._redirecting.close(), prepend=True)
                layer.register_forward_hook(lambda *_: self._redirect())

    def _take_carried(self, args: Any, kwargs: Any) -> None:
        """Finds the first layer's arguments that travel with the hidden state, such as a conditioning.

        A later stage has computed them from zeros. It overwrites them in place with what it has received,
        so that all who read them later, the head included, see the right values and send gradients back.
        """
        blueprint, hidden = self.runtime.blueprint, anatomy.hidden_input(args, kwargs)
        others = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x is not hidden]
        self._carried = [others[place] for place in blueprint.carried]
        sizes = [tensor[0].numel() for tensor in self._carried]
        if -(-sum(sizes) // blueprint.hidden_size) != blueprint.carried_tokens:
            raise InputError("in a pipeline, the batch's conditioning must have example_inputs_fn's sizes")
        if self._passing is not None:
            received = self._passing[:, -blueprint.carried_tokens :].flatten(1)[:, : sum(sizes)]
            for tensor, part in zip(self._carried, received.split(sizes, 1), strict=True):
                tensor.copy_(part.view_as(tensor))
            self._passing = self._passing[:, : -blueprint.carried_tokens].contiguous()

    def _with_carried(self, hidden: Tensor) -> Tensor:
        """Appends the carried tensors to the hidden state, as further tokens."""
        if not self._carried:
            return hidden
        rows, _, width = hidden.shape
        flat = torch.cat([tensor.reshape(rows, -1) for tensor in self._carried], 1)
        return torch.cat([hidden, functional.pad(flat, (0, -flat.shape[1] % width)).view(rows, -1, width)], 1)

    def _cross(self, boundary: int, hidden: Tensor) -> Tensor:
        """Handles the hidden state before the layer of index `boundary`.

        Where the stage begins, the received tensor takes its place, and where it ends, the tensor leaves.
        Sequence parallelism splits it before the model's first layer, and all-gathers it after the last.
        """
        info, runtime = self.info, self.runtime
        splits_tokens = runtime.blueprint.plan.sequence_parallel
        planned = runtime.batch.position_ids.shape[1]
        if (
            boundary == 0
            and info.count > 1
            and not runtime.blueprint.takes_token_ids
            and hidden.shape[1] != planned
        ):
            raise InputError(
                f"this batch gives the layers {hidden.shape[1]} tokens, but a pipeline passes exactly "
                f"training.seq_len, which is {planned}"
            )
        if boundary == info.layers.start:
            if not info.is_first:
                assert self._passing is not None
                hidden = self._passing
            elif splits_tokens:
                hidden = runtime.mesh.tp.split(hidden, 1)
        if boundary == info.layers.stop:
            if not info.is_last:
                self._passing = self._with_carried(hidden)
                raise _StageEnded
            runtime.layer = len(runtime.blueprint.layers)
            runtime.reseed(0, is_tp_shard=False)
            if splits_tokens:
                hidden = runtime.mesh.tp.all_gather(hidden, 1, gradient="replicate")
        return hidden


def _pass_on(tuple_length: int, forward: Any, *args: Any, **kwargs: Any) -> Any:
    hidden = anatomy.hidden_input(args, kwargs)
    return (hidden, *[None] * (tuple_length - 1)) if tuple_length else hidden
