"""Writing Python source in which a user's text is always a literal."""

import math
import textwrap
from typing import Any

from autopar.interop.fields import stated


class Code(str):
    """Source that is written as it stands; every other value is written as a literal."""


def call(name: str, /, *positional: Any, **arguments: Any) -> Code:
    def show(value: Any) -> str:
        return value if isinstance(value, Code) else ascii(value)

    items = [*map(show, positional), *(f"{key}={show(value)}" for key, value in stated(**arguments).items())]
    line = f"{name}({', '.join(items)})"
    if len(line) <= 80 and "\n" not in line:
        return Code(line)
    return Code(f"{name}(\n" + textwrap.indent("".join(f"{item},\n" for item in items), "    ") + ")")


def literal(value: Any) -> Code:
    """A dict or list that does not fit on a line gets a line for each item."""
    if not isinstance(value, dict | list):
        if isinstance(value, float) and not math.isfinite(value):
            return Code(f"float('{value}')")
        return value if isinstance(value, Code) else Code(ascii(value))
    if isinstance(value, dict):
        (start, end), items = "{}", [f"{key!a}: {literal(inner)}" for key, inner in value.items()]
    else:
        (start, end), items = "[]", list(map(literal, value))
    line = f"{start}{', '.join(items)}{end}"
    if len(line) <= 80 and "\n" not in line:
        return Code(line)
    return Code(f"{start}\n" + textwrap.indent("".join(f"{item},\n" for item in items), "    ") + end)
