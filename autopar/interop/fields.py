"""A foreign file's settings by dotted key. It remembers what was read, so that the rest can be listed."""

import math
import reprlib
from collections.abc import Iterator
from typing import Any

from autopar.config.values import whole_number
from autopar.errors import InputError

_MAX_COUNT = 1 << 40
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Fields:
    """Where a getter takes several keys, they are spellings of one setting, and the first stated wins."""

    def __init__(self, tree: dict[Any, Any]) -> None:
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
        key, value = self.find(*keys)
        if value is None:
            return default
        try:
            if not isinstance(value, bool) and math.isfinite(number := float(value)) and abs(number) < 1e30:
                return number
        except (TypeError, ValueError, OverflowError):
            pass
        raise refusal(key, value, "a number")

    def flag(self, *keys: str, default: Any = False) -> Any:
        key, value = self.find(*keys)
        if value is None:
            return default
        if (word := str(value).strip().lower()) not in _FLAGS:
            raise refusal(key, value, "true or false")
        return _FLAGS[word]

    def text(self, *keys: str, default: str = "") -> str:
        key, value = self.find(*keys)
        if isinstance(value, dict | list):
            raise refusal(key, value, "text")
        return default if value is None else str(value).strip()

    def choice(self, meanings: dict[str, Any], *keys: str, default: str) -> Any:
        key, value = self.find(*keys)
        word = default if value is None else str(value).strip().lower()
        if word not in meanings:
            raise refusal(key, value, f"one of {', '.join(meanings)}")
        return meanings[word]

    def unread(self) -> list[str]:
        """A section of which nothing was read is named once."""
        return list(self._unread(self._tree, ""))

    def _unread(self, node: dict[Any, Any], prefix: str) -> Iterator[str]:
        for name, value in node.items():
            key = f"{prefix}{name}"
            if key in self._read or value is None:
                continue
            if isinstance(value, dict) and any(read.startswith(f"{key}.") for read in self._read):
                yield from self._unread(value, f"{key}.")
            else:
                yield key


def count_of(key: str, value: Any, least: int = 1) -> int:
    try:
        if least <= (number := whole_number(value)) <= _MAX_COUNT:
            return number
    except ValueError:
        pass
    raise refusal(key, value, "a whole number" + f" from {least}" * (least >= -1))


def refusal(key: str, value: Any, expected: str) -> InputError:
    return InputError(f"{key} is {reprlib.repr(value)}; expected {expected}")


def under(sections: str, names: str) -> list[str]:
    """Every name in every section; both are separated by spaces."""
    return [f"{section}.{name}" for section in sections.split() for name in names.split()]


def stated(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
