"""References to a stage's parameters and buffers, which stay valid while sharding replaces the tensors."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autopar.compat.fsdp import sharding_order
from autopar.compat.pytorch import replace_tensor, stored_tensor
from autopar.errors import InputError
from autopar.models.anatomy import tensors_of
from autopar.models.blocks import Split, spans_of
from autopar.models.lora import plain_name
from autopar.parallel.mesh import Mesh
from autopar.weights.nf4 import Nf4Shard
from autopar.weights.shards import Shard, Spans, local_of, narrowed


@dataclass(eq=False)
class ParameterRef:
    """One parameter or buffer, and the part of the whole tensor that this rank holds."""

    name: str  # For a tied parameter, the first of its names.
    places: list[tuple[nn.Module, str]]  # Each module that holds it, with the attribute's name.
    shape: tuple[int, ...]
    spans: list[Spans] = field(default_factory=list)
    is_cut: bool = False  # It is sharded by tp or ep.
    on_ep: bool = False
    is_nf4: bool = False  # Its tensor holds packed bytes.
    is_partial: bool = False  # Its gradient must be summed over the tp ranks.
    is_primary_copy: bool = True  # Of the stages that hold it, this one counts for norms and checkpoints.

    @property
    def tensor(self) -> Tensor:
        return stored_tensor(*self.places[0])

    def put(self, tensor: Tensor) -> None:
        """Replaces the tensor in every module that holds it."""
        for module, leaf in self.places:
            replace_tensor(module, leaf, tensor)

    def cut(self, split: Split, rank: int, ranks: int) -> None:
        """Keep this rank's part. The tensor is still on the meta device, so only its shape changes."""
        self.spans[split.dim] = tuple(spans_of(split, rank, ranks))
        shape = [sum(length for _, length in spans) for spans in self.spans]
        self.put(nn.Parameter(local_of(self.tensor).new_empty(shape), self.tensor.requires_grad))
        self.is_cut = True

    def shard(self, mesh: Mesh) -> Shard:
        """Describes where this rank's elements lie in the whole tensor, once all sharding is applied."""
        tensor, spans = self.tensor, list(self.spans)
        for dim, rank, ranks in sharding_order(tensor) if isinstance(tensor, DTensor) else ():
            if dim is not None:
                size = -(-sum(length for _, length in spans[dim]) // ranks)
                spans[dim] = narrowed(spans[dim], rank * size, size)
        is_primary = self.is_primary_copy and self.is_first_in_stage(mesh)
        held = tuple(sum(length for _, length in dim) for dim in spans)
        if self.is_nf4:
            return Nf4Shard(self.name, self.shape, tensor, tuple(spans), is_primary, mesh.device)
        if all(self.shape) and held != local_of(tensor).shape:  # FSDP2 flattens an empty tensor.
            raise InputError(
                f"{self.name} was given shape {tuple(tensor.shape)}; shard it as a DTensor instead"
            )
        return Shard(self.name, self.shape, tensor, tuple(spans), is_primary)

    @property
    def is_split(self) -> bool:
        """Whether the ranks of its stage hold different parts of it."""
        order = sharding_order(self.tensor) if isinstance(self.tensor, DTensor) else []
        return all(self.shape) and (self.is_cut or any(dim is not None and n > 1 for dim, _, n in order))

    def is_first_in_stage(self, mesh: Mesh) -> bool:
        """Whether this rank is the first of its stage's that hold the same elements, along every axis."""
        tensor, is_primary = self.tensor, True
        names: tuple[str, ...] = ()
        is_on_dp_mesh = False
        if isinstance(tensor, DTensor):
            names = tensor.device_mesh.mesh_dim_names or ()
            is_on_dp_mesh = tensor.device_mesh.size() > 1 and names != ("tp",)
            is_primary &= all(rank == 0 for dim, rank, _ in sharding_order(tensor) if dim is None)
        if not self.is_cut and "tp" not in names:
            is_primary &= mesh.tp.rank == 0
        if not is_on_dp_mesh:
            is_primary &= not any((mesh.expert_states if self.on_ep else mesh.states).get_coordinate() or ())
        return is_primary


class ParameterRefs(dict[str, ParameterRef]):
    """A model's references, under each name that a tensor has in the graph.

    For a tensor that users' code has moved, `moved` gives the name that checkpoints use.
    """

    def __init__(self, model: nn.Module, moved: dict[str, str]) -> None:
        super().__init__()
        self.place_of: dict[str, tuple[nn.Module, str]] = {}
        by_id: dict[int, ParameterRef] = {}
        for path, tensor in tensors_of(model).items():
            name, (owner, _, leaf) = plain_name(path), path.rpartition(".")
            spans: list[Spans] = [((0, size),) for size in tensor.shape]
            self[name] = by_id.setdefault(
                id(tensor), ParameterRef(moved.get(name, name), [], tuple(tensor.shape), spans)
            )
            self.place_of[name] = model.get_submodule(owner), leaf
            self[name].places.append(self.place_of[name])

    def distinct(self) -> list[ParameterRef]:
        return list(dict.fromkeys(self.values()))

    def within(self, path: str) -> Iterable[tuple[str, ParameterRef]]:
        """Lists the parameters under a module, with their names relative to it."""
        prefix = f"{path}."
        return [
            (name.removeprefix(prefix), ref)
            for name, ref in self.items()
            if name.startswith(prefix) and isinstance(ref.tensor, nn.Parameter)
        ]
