"""The model's tensors as a user's loop sees them: as parameters, and in a state dict."""

import copyreg
import pickle
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autopar.errors import InputError, suggest
from autopar.parallel.internals import ModelInternals
from autopar.parallel.parameter_refs import ParameterRef
from autopar.parallel.shard_tensor import ShardParameter, ShardTensor, Spread, refuse_pickling
from autopar.weights.fill import fill, first_names
from autopar.weights.gather import gather_whole
from autopar.weights.ranks import from_first_rank, on_every_rank
from autopar.weights.shards import Shard, local_of

_guarded_meshes: set[int] = set()  # Their hashes, as a mesh would keep its process groups alive.


class NamedTensors:
    """Under data parallelism alone they are FSDP2's DTensors, and otherwise `ShardTensor`s."""

    def __init__(self, internals: ModelInternals) -> None:
        self._internals = internals
        self._is_wrapped = internals.mesh.pp.size > 1 or any(ref.is_cut for ref in internals.refs)

    @cached_property
    def parameters(self) -> list[tuple[Shard, Any]]:
        """Each parameter's shard, with the tensor that the user gets for it."""
        return [
            (shard, self._shown(ref, shard, shard.tensor, ShardParameter))
            for shard, ref in self._first_copies.items()
            if isinstance(shard.tensor, nn.Parameter)
        ]

    def state_dict(self) -> dict[str, Tensor]:
        refs = self._first_copies
        return {
            name: self._shown(refs[shard], replace(shard, name=name), shard.tensor.detach(), ShardTensor)
            for shard in self._internals.persistent_shards()
            if shard in refs
            for name in self._names_of(shard.name)
        }

    def whole_state_dict(self) -> dict[str, Tensor]:
        wholes = gather_whole(self._internals.persistent_shards())
        return {name: tensor for first, tensor in wholes.items() for name in self._names_of(first)}

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Fills the shards from this plan's own state dict, or from whole tensors. Collective."""
        shards = self._internals.persistent_shards()
        held = on_every_rank(lambda: ({shard.name for shard in shards}, bool(state)))
        names = {name for firsts, _ in held for first in firsts for name in self._names_of(first)}
        is_on_first_rank_only = len(held) > 1 and not any(has_state for _, has_state in held[1:])
        if is_on_first_rank_only:
            on_every_rank(partial(_check_wholes, state))
            shapes = from_first_rank({name: tuple(tensor.shape) for name, tensor in state.items()})
        else:
            shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
        sources = on_every_rank(partial(self._sources, shapes, names))[self._internals.mesh.world.rank]
        for name in shapes:
            values = (
                from_first_rank(name in state and state[name].cpu()) if is_on_first_rank_only else state[name]
            )
            for shard, source in zip(shards, sources, strict=True):
                if source == name:
                    _copy(values, shard)

    def _sources(self, shapes: dict[str, tuple[int, ...]], known: set[str]) -> list[str]:
        """Returns the key that fills each of this rank's shards. A tied weight may have any of its names."""
        if unknown := next((name for name in shapes if name not in known), None):
            raise InputError(
                f"the state dict has {unknown}, which the model lacks; {suggest(unknown, known)}"
            )
        sources = []
        for shard in self._internals.persistent_shards():
            name = next((name for name in self._names_of(shard.name) if name in shapes), None)
            if name is None or shapes[name] != shard.shape:
                raise InputError(f"the state dict has no {shard.name} of shape {list(shard.shape)}")
            sources.append(name)
        return sources

    @cached_property
    def _first_copies(self) -> dict[Shard, ParameterRef]:
        """Two stages of a rank may hold a tied weight. It is shown once, as a dict by name keeps one."""
        by_name: dict[str, tuple[Shard, ParameterRef]] = {}
        for shard, ref in zip(self._internals.shards, self._internals.refs, strict=True):
            by_name.setdefault(shard.name, (shard, ref))
        return dict(by_name.values())

    @cached_property
    def _tied(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name, first in first_names(self._internals.skeleton).items():
            names.setdefault(first, []).append(name)
        return names

    def _names_of(self, first: str) -> list[str]:
        return self._tied.get(first, [first])

    def _shown(self, ref: ParameterRef, shard: Shard, tensor: Tensor, wrapper: type[ShardTensor]) -> Tensor:
        mesh = self._internals.mesh
        if self._is_wrapped or ref.is_nf4:
            return wrapper(shard, Spread(mesh, ref.is_split, ref.is_first_in_stage(mesh)))
        if isinstance(tensor, DTensor) and ref.is_split:
            _guarded_meshes.add(hash(tensor.device_mesh))
            copyreg.pickle(DTensor, _reduce_unless_split)
        return tensor


def _reduce_unless_split(tensor: DTensor) -> Any:
    """Keeps `torch.save` from writing one rank's part of a DTensor as if it were all of it.

    Its mesh tells whether it comes from a plan's parameters, as optimizer states and averages do.
    """
    if hash(tensor.device_mesh) in _guarded_meshes and not all(p.is_replicate() for p in tensor.placements):
        refuse_pickling(f"tensor of shape {list(tensor.shape)}")
    return tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


def _check_wholes(state: Mapping[str, Tensor]) -> None:
    if any(isinstance(tensor, ShardTensor | DTensor) for tensor in state.values()):
        raise InputError("the state dict holds shards, so every rank must pass its own")


def _copy(values: Tensor, shard: Shard) -> None:
    own = shard.tensor
    if isinstance(values, ShardTensor):
        lies_alike = (type(values.shard), values.shard.spans) == (type(shard), shard.spans)
    elif isinstance(values, DTensor) and isinstance(own, DTensor) and tuple(own.shape) == shard.shape:
        lies_alike = (values.device_mesh, values.placements) == (own.device_mesh, own.placements)
    else:
        lies_alike = False
    if lies_alike:
        shard.local.copy_(local_of(values))
    elif isinstance(values, ShardTensor | DTensor):
        raise InputError(
            f"the state dict's {shard.name} is a shard of another plan; "
            "pass that model's state_dict(full=True), or use save_checkpoint and load_checkpoint"
        )
    else:
        fill([shard], values.detach())
