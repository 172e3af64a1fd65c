"""Finds the blocks of a layer, such as attention and the MLP, and the role of each of its parameters."""

from dataclasses import replace
from typing import Any

from torch import nn

from autopar.errors import InputError
from autopar.graph.recorder import Event
from autopar.graph.records import CoreShape, Parameter
from autopar.models import handlers
from autopar.models.anatomy import is_linear, is_norm, output_dim
from autopar.models.blocks import Block, Segment, Split, join, relative
from autopar.models.experts import is_experts
from autopar.models.localize import read_attr
from autopar.models.rules import rules


def find_blocks(layer: nn.Module, layer_path: str, events: list[Event]) -> list[Block]:
    cores = {
        relative(e.scope, layer_path): e.core for e in events if e.core and e.op in ("attention", "sdpa")
    }
    blocks = []
    for name, child in layer.named_children():
        found = _blocks_in(child, name, cores)
        handler = handlers.handler_for([join(layer_path, name, own) for own, _ in child.named_parameters()])
        if handler:
            plain = next((block for block in found if block.path == name), Block(name, "mixer"))
            found = [_handed_over(child, plain, handler)]
        blocks += found
    return blocks


def _blocks_in(module: nn.Module, path: str, cores: dict[str, CoreShape]) -> list[Block]:
    if path in cores:
        return [_attention(module, path, cores[path])]
    if any(_holds_experts(name, child) for name, child in module.named_children()):
        return [_moe(module, path)]
    if mlp := _mlp(module, path):
        return [mlp]
    inner = [b for name, child in module.named_children() for b in _blocks_in(child, join(path, name), cores)]
    if not inner and "Attention" in type(module).__name__:
        counts = (read_attr(module, name) for name in rules()["attention"]["head_attrs"])
        return [
            Block(path, "attention", heads=next((count for count in counts if isinstance(count, int)), 0))
        ]
    return inner


def _handed_over(mixer: nn.Module, block: Block, handler: str) -> Block:
    declared = handlers.declaration_of(handler, mixer)
    if declared is None:
        return replace(block, handler=handler, splits={}, output="", divide_attrs=())
    shapes = {name: parameter.shape for name, parameter in mixer.named_parameters()}
    for name, split in declared.splits.items():
        size = sum(segment.size for segment in split.segments)
        if name not in shapes or split.dim >= len(shapes[name]) or shapes[name][split.dim] != size:
            raise InputError(
                f"handler {handler!r} declares {size} rows in dim {split.dim} of {name}, but {block.path} "
                f"has { ({key: tuple(shape) for key, shape in shapes.items()}) }"
            )
    return replace(
        block,
        handler=handler,
        splits=dict(declared.splits),
        output=declared.output,
        divide_attrs=tuple(declared.divide_attrs),
    )


def column_splits(name: str, linear: Any, *segments: Segment) -> dict[str, Split]:
    splits = {f"{name}.weight": Split(output_dim(linear), segments)}
    return splits if linear.bias is None else splits | {f"{name}.bias": Split(0, segments)}


def row_splits(name: str, linear: Any, units: int) -> dict[str, Split]:
    return {f"{name}.weight": Split.plain(1 - output_dim(linear), widths_of(linear)[0], units)}


def widths_of(linear: Any) -> tuple[int, int]:
    return linear.weight.shape[1 - output_dim(linear)], linear.weight.shape[output_dim(linear)]


def _attention(module: nn.Module, path: str, core: CoreShape) -> Block:
    names = rules()["attention"]
    heads, kv_heads = core.heads, core.kv_heads
    whole = Block(path, "attention", heads=heads, kv_heads=kv_heads)
    splits: dict[str, Split] = {}
    outputs = []
    for name, child in module.named_children():
        if is_norm(child) or next(child.parameters(), None) is None or name in names["replicated"]:
            continue
        if not is_linear(child):
            return whole
        size = widths_of(child)[1]
        fused = (heads * core.key_width, kv_heads * core.key_width, kv_heads * core.value_width)
        if name in names["output"] and widths_of(child)[0] == heads * core.value_width:
            splits |= row_splits(name, child, heads)
            outputs.append(name)
        elif name in names["query"] + names["by_head"] and size % heads == 0:
            splits |= column_splits(name, child, Segment(size, heads))
        elif name in names["key_value"] and size in fused[1:]:
            splits |= column_splits(name, child, Segment(size, kv_heads, shared=True))
        elif name in names["grouped_qkv"] and size == sum(fused) and kv_heads > 1:
            splits |= column_splits(name, child, Segment(size, kv_heads))
        elif name in names["fused_qkv"] + names["grouped_qkv"] and size == sum(fused):
            keys, values = (Segment(width, kv_heads, shared=True) for width in fused[1:])
            splits |= column_splits(name, child, Segment(fused[0], heads), keys, values)
        else:
            return whole
    for name, parameter in module.named_parameters(recurse=False):
        if name not in names["by_head"] or parameter.shape != (heads,):
            return whole
        splits[name] = Split.plain(0, heads, heads)
    if len(outputs) != 1:
        return whole
    figures = {"head_attrs": heads, "kv_head_attrs": kv_heads, "width_attrs": heads * core.value_width}
    attrs = [
        attr for key, figure in figures.items() for attr in names[key] if read_attr(module, attr) == figure
    ]
    attrs += _output_width_attrs(module, splits, outputs[0])
    return replace(whole, splits=splits, output=outputs[0], divide_attrs=tuple(attrs))


def _output_width_attrs(module: nn.Module, splits: dict[str, Split], output: str) -> tuple[str, ...]:
    """Name the attributes that hold the output width of GPT-2's Conv1D layers, which tp must divide."""
    return tuple(
        f"{name}.nf"
        for name, child in module.named_children()
        if f"{name}.weight" in splits and name != output and output_dim(child) == 1
    )


def _mlp(module: nn.Module, path: str) -> Block | None:
    names = rules()["mlp"]
    linears = {name: child for name, child in module.named_children() if is_linear(child)}
    outputs = [name for name in linears if name in names["output"]]
    has_other_matrices = sum(parameter.ndim > 1 for parameter in module.parameters()) > len(linears)
    if len(outputs) != 1 or len(linears) < 2 or has_other_matrices:
        return None
    width = widths_of(linears[outputs[0]])[0]
    splits = row_splits(outputs[0], linears.pop(outputs[0]), width)
    for name, linear in linears.items():
        parts = 2 if name in names["fused_gate_up"] else 1 if name in names["column"] else 0
        if not width or widths_of(linear)[1] != parts * width:
            return None
        splits |= column_splits(name, linear, *[Segment(width, width)] * parts)
    return Block(path, "mlp", splits, outputs[0], _output_width_attrs(module, splits, outputs[0]))


def _holds_experts(name: str, module: nn.Module) -> bool:
    return is_experts(module) or (name == "experts" and next(module.parameters(), None) is not None)


def _moe(module: nn.Module, path: str) -> Block:
    names = rules()["moe"]
    name, experts = next(
        (name, child) for name, child in module.named_children() if _holds_experts(name, child)
    )
    stacked: Any = experts
    count = len(experts) if isinstance(experts, nn.ModuleList) else next(experts.parameters()).shape[0]
    top_k = next((k for part in module.modules() if isinstance(k := getattr(part, "top_k", None), int)), 0)
    whole = Block(path, "moe", experts=count, top_k=top_k)
    if not is_experts(experts):
        return whole
    whole = replace(whole, experts_path=name)
    inner_dim, outer_dim = (1, 2) if stacked.is_transposed else (2, 1)
    width = stacked.down_proj.shape[inner_dim]
    segments: tuple[Segment, ...]
    if not stacked.has_gate:
        up, segments = "up_proj", (Segment(width, width),)
    elif stacked.is_concatenated:
        up, segments = "gate_up_proj", (Segment(width, width),) * 2
    else:
        up, segments = "gate_up_proj", (Segment(2 * width, width),)
    splits = {
        f"{name}.{up}": Split(outer_dim, segments),
        f"{name}.down_proj": Split.plain(inner_dim, width, width),
    }
    if stacked.has_bias:
        splits[f"{name}.{up}_bias"] = Split(1, segments)
    for other, child in module.named_children():
        if not any(parameter.numel() for parameter in child.parameters()):
            continue
        if other in names["shared_expert"] and (shared := _mlp(child, other)):
            splits |= {join(other, key): split for key, split in shared.splits.items()}
        elif other not in (name, *names["router"], *names["replicated"]):
            return whole
    return replace(whole, splits=splits)


def layer_parameters(layer: nn.Module, blocks: list[Block]) -> tuple[Parameter, ...]:
    """List a layer's parameters, leaving out empty ones such as the matrices of zero shared experts."""
    parameters = []
    for name, parameter in layer.named_parameters():
        if not parameter.numel():
            continue
        block = next((block for block in blocks if block.holds(name)), None)
        split = block.splits.get(relative(name, block.host)) if block else None
        role = role_of(layer, name, block, split)
        path = block.path if block else None
        parameters.append(Parameter(name, tuple(parameter.shape), role, parameter.requires_grad, path, split))
    return tuple(parameters)


def role_of(root: nn.Module, name: str, block: Block | None = None, split: Split | None = None) -> str:
    owner_path, _, leaf = name.rpartition(".")
    owner = root.get_submodule(owner_path)
    child = relative(name, block.path).partition(".")[0] if block else ""
    if block and block.handler:
        return "special"
    if block and block.kind == "moe":
        if child in ("experts", block.experts_path):
            return "expert"
        if child in rules()["moe"]["router"]:
            return "router"
        if child in rules()["moe"]["shared_expert"]:
            return "shared_expert"
    if is_norm(owner):
        return "norm"
    if leaf == "bias":
        return "bias"
    if isinstance(owner, nn.Embedding):
        return "embedding"
    if split is None or block is None:
        return "replicated" if is_linear(owner) else "special"
    if owner_path == join(block.host, block.output):
        return "row_wise"
    if len(split.segments) > 1 or child in rules()["attention"]["grouped_qkv"]:
        return "fused_qkv" if block.kind == "attention" else "fused_gate_up"
    return "column_wise"
