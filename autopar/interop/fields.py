"""A foreign file's settings by dotted key. It remembers what was read, so that the rest can be listed."""

import reprlib
from collections.abc import Callable, Iterator
from typing import Any

from autopar.config.files import parse_yaml
from autopar.errors import InputError
from autopar.options.recompute import MAX_LAYERS
from autopar.options.values import flag, real_number, whole_number

_MAX_COUNT = 1 << 40
_MAX_VALUES, _MAX_CHARACTERS, _MAX_BITS = 50_000, 1 << 21, 1024


class Fields:
    """Where a getter takes several keys, they are spellings of one setting, and the first stated wins."""

    def __init__(self, tree: dict[Any, Any]) -> None:
        _check_size(tree)
        self._tree = tree
        self._read: set[str] = set()

    def has_section(self, name: str) -> bool:
        return name in self._tree

    def peek(self, key: str) -> Any:
        node: Any = self._tree
        for part in key.split("."):
            node = node.get(part) if isinstance(node, dict) else None
        return node

    def find(self, *keys: str) -> tuple[str, Any]:
        for key in keys:
            if (value := self.peek(key)) is not None:
                self._read.add(key)
                return key, value
        return keys[0], None

    def ignore(self, *keys: str) -> None:
        """Counts the keys as read, whatever their values."""
        self._read.update(keys)

    def get(self, *keys: str) -> Any:
        return self.find(*keys)[1]

    def count(self, *keys: str, default: Any = None, least: int = 1) -> Any:
        key, value = self.find(*keys)
        return default if value is None else count_of(key, value, least)

    def needed(self, *keys: str) -> int:
        if (value := self.count(*keys)) is None:
            raise InputError(f"{keys[0]} is not stated; add it to the file")
        return value

    def number(self, *keys: str, default: Any = None) -> Any:
        return self._converted(lambda value: float(real_number(value)), "a number", keys, default)

    def flag(self, *keys: str, default: Any = False) -> Any:
        return self._converted(flag, "true or false", keys, default)

    def _converted(
        self, convert: Callable[[Any], Any], expected: str, keys: tuple[str, ...], default: Any
    ) -> Any:
        key, value = self.find(*keys)
        try:
            return default if value is None else convert(value)
        except ValueError:
            raise refusal(key, value, expected) from None

    def text(self, *keys: str, default: str = "") -> str:
        key, value = self.find(*keys)
        if isinstance(value, dict | list):
            raise refusal(key, value, "text")
        return default if value is None else str(value).strip()

    def word(self, *keys: str, default: str = "") -> str:
        """Read a keyword, whatever its letter case."""
        return self.text(*keys, default=default).lower()

    def first(self, *keys: str) -> str:
        """Text, or the first entry of a list of them."""
        value = self.get(*keys)
        return str(value[0] if isinstance(value, list) and value else value or "")

    def choice(self, meanings: dict[str, Any], *keys: str, default: str) -> Any:
        key, value = self.find(*keys)
        word = default if value is None else str(value).strip().lower()
        if word not in meanings:
            raise refusal(key, value, f"one of {', '.join(meanings)}")
        return meanings[word]

    def unread(self) -> dict[str, Any]:
        """What was not read, by key. A section of which nothing was read is one entry."""
        opened = {key[:at] for key in self._read for at, letter in enumerate(key) if letter == "."}
        return dict(self._unread(self._tree, "", opened))

    def _unread(self, node: dict[Any, Any], prefix: str, opened: set[str]) -> Iterator[tuple[str, Any]]:
        for name, value in node.items():
            key = f"{prefix}{name}"
            if key in self._read or value is None:
                continue
            if isinstance(value, dict) and key in opened:
                yield from self._unread(value, f"{key}.", opened)
            else:
                yield key, value


def yaml_fields(text: str) -> Fields:
    tree = parse_yaml(text, "YAML")
    if not isinstance(tree, dict):
        raise InputError("the file is not a mapping of sections")
    return Fields(tree)


def _check_size(tree: Any) -> None:
    """Aliases and variables let a short file state a vast or endless tree."""
    waiting, values, characters = [tree], 0, 0
    while waiting:
        node = waiting.pop()
        if isinstance(node, dict | list | tuple | set):
            values += len(node)
            waiting += [*node, *node.values()] if isinstance(node, dict) else node
        elif isinstance(node, str | bytes):
            characters += len(node)
        elif isinstance(node, int) and node.bit_length() > _MAX_BITS:
            raise InputError(f"it holds a number over the limit of {_MAX_BITS} bits")
        if values > _MAX_VALUES or characters > _MAX_CHARACTERS:
            raise InputError(
                f"it expands to over the limit of {_MAX_VALUES:,} values or {_MAX_CHARACTERS >> 20} MiB"
            )


def count_of(key: str, value: Any, least: int = 1) -> int:
    try:
        if least <= (number := whole_number(value)) <= _MAX_COUNT:
            return number
    except ValueError:
        pass
    raise refusal(key, value, "a whole number" + f" from {least}" * (least >= -1))


def refusal(key: str, value: Any, expected: str) -> InputError:
    return InputError(f"{key} is {reprlib.repr(value)}; expected {expected}")


def layer_count(key: str, value: Any, least: int = 1) -> int:
    if (count := count_of(key, value, least)) > MAX_LAYERS:
        raise refusal(key, value, f"at most {MAX_LAYERS:,} layers")
    return count


def under(sections: str, names: str) -> list[str]:
    """Return the dotted key of every name in every section. Both lists are separated by spaces."""
    return [f"{section}.{name}" for section in sections.split() for name in names.split()]


def stated(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
