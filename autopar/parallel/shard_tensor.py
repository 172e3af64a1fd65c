"""The tensors that a user's loop sees under tp, ep and pp: each acts as the whole of which a rank has a part.

A plain shard looks like a replica to `torch.distributed.checkpoint` and to clipping, which then go wrong
silently. A DTensor cannot describe a fused projection's segments, does not know that other pipeline stages
exist, and fails in foreach optimizers beside one on another mesh, as experts are.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from autopar.compat.pytorch import tree_leaves, tree_map
from autopar.compat.subclasses import FOREACH_NORM, WrapperTensor, is_elementwise, written_arguments
from autopar.errors import InputError
from autopar.parallel.mesh import Mesh
from autopar.weights.distributed import chunks_of, write_item
from autopar.weights.fill import fill
from autopar.weights.shards import EncodedShard, Shard, local_of

_aten = torch.ops.aten


@dataclass(frozen=True)
class Spread:
    """How a tensor lies on the ranks of its pipeline stage."""

    mesh: Mesh
    is_split: bool = False  # Otherwise each of them holds all of it.
    counts_here: bool = True  # True on one of the stage's ranks that hold the same elements.

    def __deepcopy__(self, memo: dict[int, Any]) -> "Spread":
        return self  # Process groups cannot be copied.

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        total = tensor.to(self.mesh.device)
        for axis in (self.mesh.tp, self.mesh.cp, self.mesh.dp):
            total = axis.all_reduce_no_grad(total, op)
        return total.to(tensor.device)


class ShardTensor(WrapperTensor):
    """Has the whole tensor's shape, and holds this rank's `shard` of it.

    Elementwise ops, which are all that most optimizers need, run on the shard. Any other op on a split tensor
    is a collective of the stage's ranks.
    """

    shard: Shard
    spread: Spread
    write_back: Callable[[], None] | None  # For a view, which is of a gathered copy.

    def __new__(cls, shard: Shard, spread: Spread) -> "ShardTensor":
        is_dense = not spread.is_split and shard.tensor.shape == shard.shape
        tensor = cls.shell(
            shard.shape, shard.tensor.stride() if is_dense else None, shard.dtype, shard.tensor.device
        )
        tensor.shard, tensor.spread, tensor.write_back = shard, spread, None
        return tensor

    def to_local(self) -> Tensor:
        """This rank's elements. Writing to them changes the tensor."""
        return self.shard.local

    def full_tensor(self) -> Tensor:
        """The whole tensor. Every rank of the stage must call it."""
        if not (self.spread.is_split or isinstance(self.shard, EncodedShard)):
            return self.to_local().view(self.shape)
        whole = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        for box, local in self.shard.boxes() if self.spread.counts_here or not self.spread.is_split else ():
            whole[box] = self.shard.read(local)
        return self.spread.all_reduce(whole) if self.spread.is_split else whole

    def holding(self, local: Tensor) -> "ShardTensor":
        """Returns a tensor that lies as this one does, with other values."""
        return ShardTensor(replace(self.shard, tensor=local), self.spread)

    def lies_as(self, other: Tensor) -> bool:
        if not isinstance(other, ShardTensor):
            return False
        return (other.shard.name, other.shard.spans) == (self.shard.name, self.shard.spans)

    def part_of(self, other: Tensor) -> Tensor:
        """Returns the elements of an operand that meet this rank's. It may be broadcast to this shape."""
        if isinstance(other, ShardTensor):
            if self.lies_as(other):
                return other.shard.local
            other = other.full_tensor()
        for dim in range(-other.ndim, 0) if self.spread.is_split else ():
            if other.shape[dim] == self.shape[dim]:
                spans = self.shard.spans[dim] or ((0, 0),)
                other = torch.cat([other.narrow(dim, *span) for span in spans], dim)
        return other

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if (values.shape, values.dtype) != (self.shape, self.dtype):
            raise InputError(f"{self.shard.name} is part of a plan, so its shape and dtype cannot change")
        self.detach().copy_(values.detach())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardTensor({self.shard.name}, shape={list(self.shape)}, local={self.to_local()})"

    def __format__(self, spec: str) -> str:
        return super().__format__(spec) if self.ndim else format(self.item(), spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardTensor":
        return self.holding(self.to_local().clone())

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        refuse_pickling(self.shard.name)

    # These three methods are how `torch.distributed.checkpoint` finds the parts of a tensor.

    def __create_write_items__(self, key: str, _: Any) -> list[dcp.WriteItem]:
        if self.spread.mesh.pp.size > 1 and self.shard.name not in key:
            raise InputError(
                f"{key} does not name {self.shard.name}, so other pipeline stages could store other tensors "
                "under the same key; use save_checkpoint(folder, optimizer)"
            )
        return [write_item(key, self.shard, chunk) for chunk in self.__create_chunk_list__()]

    def __create_chunk_list__(self) -> list[dcp.ChunkStorageMetadata]:
        _refuse_encoded(self)
        return [chunk for chunk, _ in chunks_of(self.shard, self.numel())]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        by_corner = {chunk.offsets: local for chunk, local in chunks_of(self.shard, self.numel())}
        return self.shard.read(by_corner[index.offset])

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op is _aten.detach.default:
            alias = ShardTensor(args[0].shard, args[0].spread)
            alias.write_back = args[0].write_back
            return alias
        own = _shard_tensors((args, kwargs))
        for tensor in own:
            _refuse_encoded(tensor)
        if op is _aten.new_empty.default and tuple(args[1]) == args[0].shape:  # As `async_save` stages it.
            return args[0].holding(op(args[0].to_local(), args[0].to_local().shape, **kwargs))
        if op is FOREACH_NORM:
            return [_norm(tensor, *args[1:], **kwargs) for tensor in args[0]]
        if op is _aten.linalg_vector_norm.default and len(args) <= 2:
            return _norm(*args, **kwargs)
        if op is _aten.stack.default and own[0].spread.mesh.pp.size > 1 and not own[0].ndim:
            raise InputError(
                "under pp a rank has only its own stages' tensors, so a norm over them is not the model's; "
                "use the model's clip_grad_norm(max_norm), which with None only measures"
            )
        written = written_arguments(op, args, kwargs)
        if is_elementwise(op) and (layouts := _layouts(args, kwargs, written)):
            result = _on_shards(op, args, kwargs, layouts)
        else:
            result = _on_wholes(op, args, kwargs, own, written)
        for tensor in _shard_tensors(written):
            if tensor.write_back:
                tensor.write_back()
        return written[0] if len(written) == 1 and isinstance(result, Tensor) else result


class ShardParameter(ShardTensor):
    """Stands for one of the model's parameters, whose values, gradient and `requires_grad` it shares."""

    def __new__(cls, shard: Shard, spread: Spread) -> "ShardParameter":
        parameter: Any = super().__new__(cls, shard, spread)
        parameter.count_as_parameter()
        if shard.tensor.requires_grad:
            parameter.requires_grad = True
            parameter.register_post_accumulate_grad_hook(_pass_gradient_on)
        return parameter

    @property
    def grad(self) -> Tensor | None:
        gradient = self.shard.tensor.grad
        return None if gradient is None else self.holding(gradient)

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        self.shard.tensor.grad = None
        if gradient is not None:
            self.shard.tensor.grad = torch.empty_like(self.shard.tensor)
            local_of(self.shard.tensor.grad).copy_(self.part_of(gradient.detach()))

    @property
    def requires_grad(self) -> bool:
        return self.shard.tensor.requires_grad

    @requires_grad.setter
    def requires_grad(self, is_trained: bool) -> None:
        self.requires_grad_(is_trained)

    def requires_grad_(self, requires_grad: bool = True) -> "ShardParameter":
        self.shard.tensor.requires_grad_(requires_grad)
        Tensor.requires_grad_(self, requires_grad)
        return self


def refuse_pickling(name: str) -> NoReturn:
    raise InputError(
        f"a rank holds only a part of the model, so saving its {name} would lose the rest. On every rank, "
        "call save_checkpoint(folder, optimizer), or state_dict(full=True) and then save rank 0's. Save "
        "tensors of your own, such as an average of the weights, with torch.distributed.checkpoint"
    )


def _pass_gradient_on(parameter: Any) -> None:
    """Adds what autograd gave the stand-in, as for a penalty on the weights, to the real gradient."""
    stored: Any = Tensor.grad
    gradient = stored.__get__(parameter)
    stored.__set__(parameter, None)
    parameter.grad = gradient if parameter.grad is None else parameter.grad + gradient


def _refuse_encoded(tensor: ShardTensor) -> None:
    if isinstance(tensor.shard, EncodedShard):
        raise InputError(
            f"{tensor.shard.name} is frozen and packed in nf4. Leave out parameters that require no "
            "gradient, read it with full_tensor(), or save it with save_checkpoint or state_dict(full=True)"
        )


def _shard_tensors(tree: Any) -> list[ShardTensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, ShardTensor)]


def _is_tensor_list(argument: Any) -> bool:
    return isinstance(argument, list | tuple) and bool(argument) and isinstance(argument[0], Tensor)


def _layouts(args: Any, kwargs: dict[str, Any], written: list[Any]) -> list[ShardTensor] | None:
    """Returns the operand as which the result lies, or one for each entry of a foreach op's lists.

    Returns None if a result would be larger than those operands, or is written to one that lies otherwise.
    """
    lists = [argument for argument in args if _is_tensor_list(argument)]
    operands = [argument for argument in (*args, *kwargs.values()) if isinstance(argument, Tensor)]
    changed = {id(tensor) for tensor in tree_leaves(written)}
    layouts = []
    for tensors in zip(*lists, strict=True) if lists else [operands]:
        shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
        fitting = [each for each in tensors if isinstance(each, ShardTensor) and each.shape == shape]
        if not fitting:
            return None
        layouts.append(max(fitting, key=lambda each: (id(each) in changed, each.spread.is_split)))
        if not all(layouts[-1].lies_as(each) for each in tensors if id(each) in changed and each.ndim):
            return None
    return layouts


def _on_shards(op: Any, args: Any, kwargs: dict[str, Any], layouts: list[ShardTensor]) -> Any:
    def local(argument: Any) -> Any:
        if _is_tensor_list(argument):
            return [layout.part_of(tensor) for layout, tensor in zip(layouts, argument, strict=True)]
        return layouts[0].part_of(argument) if isinstance(argument, Tensor) else argument

    result = op(*map(local, args), **{key: local(value) for key, value in kwargs.items()})
    if isinstance(result, Tensor):
        return layouts[0].holding(result)
    return result and [layout.holding(tensor) for layout, tensor in zip(layouts, result, strict=True)]


def _on_wholes(op: Any, args: Any, kwargs: dict[str, Any], own: list[ShardTensor], written: list[Any]) -> Any:
    """Runs an op on gathered copies, and then stores this rank's part of those that it changed."""
    wholes = {id(tensor): tensor.full_tensor() for tensor in own}

    def store(tensor: ShardTensor) -> None:
        if tensor.spread.is_split:
            fill([tensor.shard], wholes[id(tensor)])

    def as_view(result: Tensor) -> Tensor:
        def write_back() -> None:
            store(own[0])
            if own[0].write_back:
                own[0].write_back()

        view = _whole(own[0], result)
        view.write_back = write_back
        return view

    given, keywords = tree_map(lambda leaf: wholes.get(id(leaf), leaf), (args, kwargs))
    result = op(*given, **keywords)
    for tensor in _shard_tensors(written):
        store(tensor)
    return tree_map(as_view, result) if op.is_view else result


def _whole(source: ShardTensor, values: Tensor) -> ShardTensor:
    return ShardTensor(Shard.whole(source.shard.name, values), Spread(source.spread.mesh))


def _norm(tensor: Tensor, order: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    """A norm over all elements, for which the ranks exchange one number. Under pp it stays recognisable."""
    if not isinstance(tensor, ShardTensor):
        return torch.linalg.vector_norm(tensor, order, dtype=dtype)
    spread, local = tensor.spread, tensor.to_local()
    if not spread.is_split or order <= 0:
        norm = torch.linalg.vector_norm(tensor.full_tensor(), order, dtype=dtype)
    else:
        counted = local if spread.counts_here and local.numel() else local.new_zeros(1)
        wide = torch.promote_types(dtype or tensor.dtype, torch.float32)
        own = torch.linalg.vector_norm(counted, order, dtype=wide).double()
        if order == math.inf:
            norm = spread.all_reduce(own, dist.ReduceOp.MAX)
        else:
            norm = spread.all_reduce(own**order) ** (1 / order)
        norm = norm.to(dtype or tensor.dtype)
    return _whole(tensor, norm) if spread.mesh.pp.size > 1 else norm
