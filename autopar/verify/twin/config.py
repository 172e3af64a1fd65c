"""Shrinking a Transformers config by the names of its fields, whatever its family."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from math import sqrt
from pathlib import Path
from typing import Any

from autopar.config.files import read_packaged_yaml

Tree = dict[str, Any]

_SHORT_REACH, _LONG_REACH, _POSITIONS = 8, 128, 512  # a twin's sequence lies between the first two
_HEAD_WIDTHS = (16, 32, 24, 48, 64)
_CAP = 2.0  # low enough to bend the scores and logits of new weights


@dataclass(frozen=True)
class Sizes:
    """What the twin's plan asks of its model."""

    heads: int
    kv_heads: int
    mixer_groups: int
    experts: int
    vocab_size: int
    layers: tuple[int, ...]  # those of the real model that stay
    real_layers: int
    real_vocab_size: int
    real_seq_len: int
    block: int = 1  # Each tp rank's part of a linear's inputs is a multiple of this, for quantization.
    tp_size: int = 1
    keeps_head_width: bool = False
    most_tokens: int = _LONG_REACH  # The twin's sequences are no longer.


@cache
def _role_of(field: str) -> str | None:
    matching = (role for role, names in _roles().items() if any(fnmatchcase(field, name) for name in names))
    return next(matching, None)


@cache
def _roles() -> dict[str, list[str]]:
    return read_packaged_yaml(Path(__file__).with_name("fields.yaml"))


def without_noise(tree: Tree) -> Tree:
    """Returns the config with every dropout and jitter set to 0."""

    def quiet(field: str, value: Any) -> Any:
        if isinstance(value, dict):
            return without_noise(value)
        return type(value)(0) if type(value) in (int, float) and _role_of(str(field)) == "noise" else value

    return {field: quiet(field, value) for field, value in tree.items()}


def with_small_images(tree: Tree) -> Tree:
    """Returns the config with images of four tokens where they have one size, and with short windows."""
    vision = dict(tree["vision_config"])
    if "window_size" in vision:
        vision["window_size"] = 2 * vision["spatial_merge_size"] * vision["patch_size"]
    if "mm_tokens_per_image" in tree:
        vision["image_size"], tree = 4 * vision["patch_size"], tree | {"mm_tokens_per_image": 4}
    return tree | {"vision_config": vision}


def with_every_expert_chosen(tree: Tree) -> Tree:
    """Returns the config with routers that send each token to all experts."""
    every = {"top_k": _first(tree, "experts"), "chosen_groups": _first(tree, "expert_groups")}

    def changed(field: str, value: Any) -> Any:
        if isinstance(value, dict):
            return with_every_expert_chosen(value)
        return (type(value) is int and every.get(_role_of(str(field)) or "")) or value

    return {field: changed(field, value) for field, value in tree.items()}


def shrink_config(tree: Tree, sizes: Sizes) -> Tree:
    text = next((tree[key] for key in ("text_config", "decoder") if isinstance(tree.get(key), dict)), tree)
    return _Scope.of(text, sizes).shrink(tree, text)


def _first(tree: Tree, role: str) -> int:
    """The value of the role's foremost field, or 0."""
    fields = [*_roles()[role], *(field for field in tree if _role_of(str(field)) == role)]
    return next((tree[field] for field in fields if type(tree.get(field)) is int and tree[field] > 0), 0)


def _all(tree: Tree, role: str) -> Iterator[Any]:
    for field, value in tree.items():
        if isinstance(value, dict):
            yield from _all(value, role)
        elif value and _role_of(str(field)) == role:
            yield value


def _rounded_up(value: int, step: int) -> int:
    return -(-value // step) * step


def _head_width(tree: Tree, block: int) -> int:
    """Returns the least head width that leaves whole rotary pairs, and a pair for each section.

    A rank has two heads or more, which must fill whole blocks.
    """
    pairs = max(map(len, _all(tree, "frequency_sections")), default=1)
    for width in _HEAD_WIDTHS:
        rotated = [int(width * share) for share in (1, *_all(tree, "rotary_share"))]
        if 2 * width % block == 0 and all(part % 2 == 0 and part >= 2 * pairs for part in rotated):
            return width
    return _HEAD_WIDTHS[-1]


@dataclass(frozen=True)
class _Scope:
    """The config of the text model or of a tower: its real figures, and what they become in the twin."""

    real: Tree
    sizes: Sizes
    hidden: dict[int, int]  # real width to twin width: its own first, then the text model's
    head_scale: float

    @classmethod
    def of(cls, real: Tree, sizes: Sizes) -> "_Scope":
        real_hidden, real_heads = _first(real, "hidden"), _first(real, "heads")
        width = _head_width(real, sizes.block)
        real_width = _first(real, "head_width") or real_hidden // max(real_heads, 1) or width
        width = real_width if sizes.keeps_head_width else width
        hidden = sizes.heads * width
        if (expansion := _first(real, "expansion")) and real_heads * real_width == expansion * real_hidden:
            hidden //= expansion
        elif real_heads and real_heads * real_width != real_hidden:
            hidden = _rounded_up(hidden * 3 // 4, sizes.block)
        return cls(real, sizes, {real_hidden: hidden}, width / real_width)

    def shrink(self, tree: Tree, text: Tree) -> Tree:
        return {
            field: self._nested(field, value, text)
            if isinstance(value, dict)
            else self._field(str(field), value)
            for field, value in tree.items()
        }

    def _nested(self, field: str, tree: Tree, text: Tree) -> Tree:
        if _role_of(str(field)) == "layer_overrides":
            places = {layer: str(place) for place, layer in enumerate(self.sizes.layers)}
            return {
                places[int(layer)]: replace(self, real=self.real | own).shrink(own, text)
                for layer, own in tree.items()
                if int(layer) in places
            }
        layers = _first(tree, "layers")
        if tree is text or not (layers and _first(tree, "hidden")):
            return self.shrink(tree, text)
        tower = _Scope.of(tree, replace(self.sizes, layers=(0,), real_layers=layers))
        return replace(tower, hidden=tower.hidden | self.hidden).shrink(tree, text)

    def _field(self, field: str, value: Any) -> Any:
        role, kept = _role_of(field), self.sizes.layers
        if isinstance(value, list | tuple):
            if role == "layer_numbers":
                places = [place for place, layer in enumerate(kept) if layer in value]
                return value if len(kept) == self.sizes.real_layers else places
            if role == "by_frequency":
                count = round(len(value) * self.head_scale)
                return [value[place * len(value) // count] for place in range(count)]
            if role == "frequency_sections":
                pairs = round(sum(value) * self.head_scale)
                return [len(range(place, pairs, len(value))) for place in range(len(value))]
            if len(value) == self.sizes.real_layers and role != "token":
                value = [value[layer] for layer in kept]
            return [self._number(role, item) for item in value]
        if field.endswith("pattern") and isinstance(value, str) and len(value) == self.sizes.real_layers:
            return "".join(value[layer] for layer in kept)
        return self._number(role, value)

    def _number(self, role: str | None, value: Any) -> Any:
        if type(value) not in (int, float) or value <= 0:
            return value
        if role == "cap":
            return type(value)(min(value, _CAP))
        if role == "init_scale":  # Matmuls then give values of the real model's magnitude.
            real, twin = next(iter(self.hidden.items()))
            return value * sqrt(max(real / twin, 1))
        for change in (self._of_layers, self._of_counts, self._of_widths, self._of_tokens):
            if type(value) is int and (changed := change(role, value)) is not None:
                return changed
        return value

    def _of_layers(self, role: str | None, value: int) -> int | None:
        kept, real = self.sizes.layers, self.sizes.real_layers
        match role:
            case "layers":
                return value // real * len(kept) if value % real == 0 else None
            case "first_layers":
                return sum(layer < value for layer in kept)
            case "last_layers":
                return sum(layer >= real - value for layer in kept)
            case "last_layer":
                return sum(layer <= value for layer in kept) - 1
        return None

    def _of_counts(self, role: str | None, value: int) -> int | None:
        sizes = self.sizes
        if value == 1:
            return None
        match role:
            case "heads":
                return sizes.heads
            case "kv_heads":
                return sizes.heads if value == _first(self.real, "heads") else sizes.kv_heads
            case "mixer_groups":
                return sizes.mixer_groups
            case "mixer_heads":
                return sizes.mixer_groups * (1 if value == _first(self.real, "mixer_groups") else 2)
            case "experts":
                return sizes.experts
            case "expert_groups":
                return 4
            case "chosen_groups":
                return 4 if value == _first(self.real, "expert_groups") else 2
            case "top_k" | "side_heads":
                return 2
        return None

    def _of_widths(self, role: str | None, value: int) -> int | None:
        real_hidden, hidden = next(iter(self.hidden.items()))
        match role:
            case "head_width" | "head_part":
                return max(2 * round(value * self.head_scale / 2), 2)
            case "mixer_head_width":
                return self._mixer_head_width(value)
            case "rank":
                return _rounded_up(min(value, 24 if value >= 1024 else 16), self.sizes.block)
            case "hidden" | "width":
                if value in self.hidden:
                    return self.hidden[value]
                if value == _first(self.real, "mixer_heads") * _first(self.real, "mixer_head_width"):
                    heads = self._number("mixer_heads", _first(self.real, "mixer_heads"))
                    return heads * self._mixer_head_width(_first(self.real, "mixer_head_width"))
                if value == 2 * real_hidden:
                    return 2 * hidden
                width = min(hidden + 32 if value > real_hidden else 40, _rounded_up(value, 8))
                return _rounded_up(
                    width, self.sizes.block * self.sizes.tp_size if self.sizes.block > 1 else 1
                )
        return None

    def _mixer_head_width(self, value: int) -> int:
        """Picks a mixer's head width. Some families need the heads to fill the expanded hidden width."""
        real_hidden, hidden = next(iter(self.hidden.items()))
        real_heads, expansion = _first(self.real, "mixer_heads"), _first(self.real, "expansion")
        if real_heads and value * real_heads == expansion * real_hidden:
            return expansion * hidden // self._number("mixer_heads", real_heads)
        return 8

    def _of_tokens(self, role: str | None, value: int) -> int | None:
        sizes = self.sizes
        is_passed = value < sizes.real_seq_len
        match role:
            case "vocabulary":
                return sizes.vocab_size if value >= min(sizes.real_vocab_size, sizes.vocab_size) else None
            case "token":
                is_outside = value >= sizes.real_vocab_size
                return sizes.vocab_size + value % 64 if is_outside else value % sizes.vocab_size
            case "scan_chunk":
                return min(value, _SHORT_REACH)
            case "reach" | "trained_positions":
                return min(value, _SHORT_REACH) if is_passed else max(_LONG_REACH, sizes.most_tokens)
            case "positions":
                return 2 * _SHORT_REACH if is_passed else _POSITIONS
        return None
