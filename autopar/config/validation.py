"""Pydantic's findings as short messages that name the key, the value and the way out."""

import re
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from autopar.config.foreign_keys import advice_for
from autopar.config.job import Job
from autopar.errors import InputError, suggest

_MOST_REPORTED = 8
_Schema = TypeVar("_Schema", bound=BaseModel)


def validate(schema: type[_Schema], tree: Any, where: str) -> _Schema:
    if not isinstance(tree, dict):
        found = "nothing" if tree is None else reprlib.repr(tree)
        raise InputError(f"{where} must be a mapping of keys ({', '.join(schema.model_fields)}), not {found}")
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        # A misspelt key explains a missing one, so it comes first.
        findings = sorted(error.errors(), key=lambda finding: finding["type"] != "extra_forbidden")
        findings = findings[:_MOST_REPORTED]
        causes = [finding for finding in findings if not _follows_from_another(finding, findings)]
        lines = dict.fromkeys(_describe(schema, tree, finding) for finding in causes)
        raise InputError(f"{where}: " + "\n  ".join(lines)) from None


def _follows_from_another(finding: ErrorDetails, findings: list[ErrorDetails]) -> bool:
    place = finding["loc"]
    return finding["type"] == "too_short" and any(other["loc"][:-1] == place for other in findings)


def _describe(schema: type[BaseModel], tree: Any, finding: ErrorDetails) -> str:
    key = _key(tree, finding["loc"])
    if finding["type"] == "extra_forbidden":
        return f"unknown key {key}; {_way_out(schema, finding['loc'])}"
    if finding["type"] == "missing":
        needed = [name for name, field in _fields_at(schema, finding["loc"]).items() if field.is_required()]
        return f"{key} is missing; add it" + (f", with {' and '.join(needed)}" if needed else "")
    reason = finding["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    if finding["type"] in ("model_type", "dict_type"):
        reason = "expected a mapping of keys"
    elif finding["type"] == "tuple_type":
        reason = "expected a list"
    elif finding["type"] == "literal_error":
        allowed = re.findall(r"'([^']*)'", reason)
        hint = suggest(str(finding["input"]), allowed)
        reason += f"; {hint}" if hint.startswith("did") else ""
    if isinstance(finding["input"], dict) and finding["type"] == "value_error":
        return f"{key}: {reason}" if key else reason
    return f"{key} is {reprlib.repr(finding['input'])}: {reason}"


def _key(tree: Any, place: Sequence[str | int]) -> str:
    """Return the dotted key as the user wrote it, without the index that wrapping a single value adds."""
    key = ""
    for part in place:
        if isinstance(part, str) or (isinstance(tree, dict) and part in tree):
            key += f".{part}"
            tree = tree.get(part) if isinstance(tree, dict) else None
        elif isinstance(tree, list | tuple):
            key += f"[{part}]"
            tree = tree[part] if part < len(tree) else None
    return key.lstrip(".")


def _section_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def _fields_at(schema: type[BaseModel], place: Sequence[str | int]) -> dict[str, Any]:
    fields = schema.model_fields
    for part in place:
        if isinstance(part, str):
            section = _section_in(fields[part].annotation) if part in fields else None
            fields = section.model_fields if section else {}
    return fields


def _all_keys(schema: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in schema.model_fields.items():
        yield prefix + name
        if section := _section_in(field.annotation):
            yield from _all_keys(section, f"{prefix}{name}.")


def _way_out(schema: type[BaseModel], place: Sequence[str | int]) -> str:
    name = str(place[-1]).lower()
    if elsewhere := [key for key in _all_keys(schema) if key.rpartition(".")[2] == name]:
        return f"did you mean {' or '.join(elsewhere)}?"
    if issubclass(schema, Job) and (advice := advice_for(name)):
        return advice
    siblings = _fields_at(schema, place[:-1])
    starting_alike = [key for key in siblings if key.startswith(f"{name}_")]
    return f"did you mean {' or '.join(starting_alike)}?" if starting_alike else suggest(name, siblings)
