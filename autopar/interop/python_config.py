"""What a Python function that builds a config would return, read from its syntax. Nothing is run."""

import ast
import operator
import warnings
from collections import ChainMap
from collections.abc import Callable, MutableMapping
from typing import Any

from autopar.errors import InputError, suggest

CALLED = "()"  # under this key, a call's mapping of arguments holds the callee's name
POSITIONAL = "*"
_MAX_STEPS = 50_000
_Names = MutableMapping[str, Any]
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


class Computed:
    """A value that only a run could tell."""

    def __repr__(self) -> str:
        return "computed by code"


def returned_config(text: str, function: str | None) -> tuple[Any, list[str]]:
    """The config, and the statements that were skipped. A config is a function that needs no arguments."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            module = ast.parse(text)
    except (SyntaxError, ValueError, MemoryError) as error:
        raise InputError(f"it is not valid Python: {error}") from None
    reader = _Reader(module)
    names = [name for name in reader.functions if not name.startswith("_")]
    if function is None and len(names) == 1:
        function = names[0]
    if function is None or function not in names:
        raise InputError(f"name its config with --function; {suggest(function or '', names)}")
    return reader.call(function), [f"line {line}" for line in sorted(reader.skipped)]


class _Reader:
    def __init__(self, module: ast.Module) -> None:
        definitions = (node for node in module.body if isinstance(node, ast.FunctionDef))
        self.functions = {
            node.name: node for node in definitions if len(node.args.args) == len(node.args.defaults)
        }
        self.skipped: set[int] = set()
        self.constants: dict[str, Any] = {}
        self._steps = 0
        self._run(
            [node for node in module.body if isinstance(node, ast.Assign | ast.AnnAssign)], self.constants
        )

    def call(self, name: str) -> Any:
        function = self.functions[name]
        defaults = zip(function.args.args, function.args.defaults, strict=True)
        own = {parameter.arg: self._value(value, self.constants) for parameter, value in defaults}
        return self._run(function.body, ChainMap(own, self.constants))

    def _step(self) -> None:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise InputError(f"its config takes over the limit of {_MAX_STEPS:,} steps to read")

    def _run(self, body: list[Any], names: _Names) -> Any:
        for node in body:
            self._step()
            match node:
                case ast.Return(value=value):
                    return self._value(value, names)
                case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                    names[name] = self._value(node.value, names)
                case ast.Assign(targets=[ast.Attribute() as target]) if (
                    owner := self._owner(target.value, names)
                ) is not None:
                    owner[target.attr] = self._value(node.value, names)
                case ast.Expr(value=ast.Constant()) | ast.FunctionDef() | ast.Assert() | ast.ImportFrom():
                    pass
                case _:
                    self.skipped.add(node.lineno)
        return None

    def _owner(self, node: ast.expr, names: _Names) -> dict[str, Any] | None:
        """A section that was left at its default appears when one of its fields is set."""
        self._step()
        found = names.get(node.id) if isinstance(node, ast.Name) else None
        if isinstance(node, ast.Attribute) and (parent := self._owner(node.value, names)) is not None:
            found = parent.setdefault(node.attr, {})
        return found if isinstance(found, dict) else None

    def _value(self, node: ast.expr | None, names: _Names) -> Any:
        self._step()
        match node:
            case ast.Constant(value=value):
                return value
            case ast.Name(id=name) if name in names:
                return names[name]
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [self._value(item, names) for item in items]
            case ast.Dict(keys=keys, values=values) if None not in keys:
                names_of_items = [str(self._value(key, names)) for key in keys]
                return {
                    key: self._value(item, names) for key, item in zip(names_of_items, values, strict=True)
                }
            case ast.Attribute() if isinstance(owner := self._value(node.value, names), dict):
                return owner.get(node.attr, Computed())
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
                return -number
            case ast.BinOp() if type(node.op) in _ARITHMETIC:
                left, right = self._value(node.left, names), self._value(node.right, names)
                if all(isinstance(side, int | float) and 0 < abs(side) < 2**40 for side in (left, right)):
                    return _ARITHMETIC[type(node.op)](left, right)
            case ast.Call(func=ast.Name(id=name), args=[], keywords=[]) if name in self.functions:
                return self.call(name)
            case ast.Call():
                positional = [self._value(argument, names) for argument in node.args]
                own = {CALLED: self._dotted(node.func), POSITIONAL: positional or None}
                return self._keywords(node, names) | own
        return Computed()

    def _keywords(self, call: ast.Call, names: _Names) -> dict[str, Any]:
        keywords: dict[str, Any] = {}
        for word in call.keywords:
            if word.arg in keywords:
                raise InputError(f"line {word.lineno}: the argument {word.arg} is repeated; keep one")
            if word.arg is None:  # **mapping
                self._step()
                self.skipped.add(word.lineno)
            else:
                keywords[word.arg] = self._value(word.value, names)
        return keywords

    def _dotted(self, node: ast.expr) -> str:
        self._step()
        if isinstance(node, ast.Attribute):
            return f"{self._dotted(node.value)}.{node.attr}"
        return node.id if isinstance(node, ast.Name) else "..."


def without_calls(tree: dict[str, Any]) -> dict[str, Any]:
    """The settings of a config, without the names and positional arguments of its calls."""
    own = {key: value for key, value in tree.items() if key not in (CALLED, POSITIONAL)}
    return {key: without_calls(value) if isinstance(value, dict) else value for key, value in own.items()}
