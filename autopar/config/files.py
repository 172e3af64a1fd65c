"""Reading users' text files and writing ours atomically."""

import codecs
import os
import re
import uuid
from pathlib import Path
from typing import Any

import yaml

from autopar.errors import InputError

MAX_FILE_BYTES = 1 << 20
MAX_DEPTH = 40
MAX_VALUES = 200_000

_BaseLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read_text(path: Path, what: str) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the {what} {path}: {error.strerror}") from None
    if len(raw) > MAX_FILE_BYTES:
        raise InputError(f"the {what} {path} is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    try:
        return raw.decode(encoding_of(raw))
    except UnicodeDecodeError as error:
        raise InputError(f"the {what} {path} is not text at byte {error.start}; save it as UTF-8") from None


def encoding_of(start: bytes) -> str:
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def write_atomically(path: Path, text: str) -> None:
    """Readers see the old file or the new one, never a part."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


class _Loader(_BaseLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value} is repeated; keep one", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> Any:
        """YAML 1.1 reads 010 as 8 and 1:30 as 90; nobody who writes a job means that."""
        if ":" in node.value:
            return node.value
        digits = node.value.replace("_", "")
        return int(digits) if digits.lstrip("+-").isdigit() else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_yaml_str)
# YAML 1.1 takes 3e-4 for text, which would reach a model's config as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def parse_yaml(text: str, where: str) -> Any:
    text = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(8), text)
    try:
        _check_size(text, where)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{where}{line}: {error.problem}") from None
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{where} is not valid YAML: {' '.join(str(error).split())}") from None


def _check_size(text: str, where: str) -> None:
    """Count values as aliases would expand them, before anything is built."""
    total = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _BaseLoader):
        if isinstance(event, yaml.AliasEvent):
            is_cycle = any(anchor == event.anchor for anchor, _ in opened)
            total += MAX_VALUES if is_cycle else sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = total - start
        else:
            total += 1
        if len(opened) > MAX_DEPTH:
            raise InputError(f"{where} is nested deeper than the limit of {MAX_DEPTH} levels")
        if total > MAX_VALUES:
            raise InputError(f"{where} expands to more than the limit of {MAX_VALUES:,} values")


def read_yaml(path: Path, what: str) -> Any:
    return parse_yaml(read_text(path, what), str(path))


def read_packaged_yaml(path: Path) -> Any:
    return yaml.load(path.read_text(encoding="utf-8"), _BaseLoader)


def dump_yaml(tree: Any) -> str:
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)
