"""What a Python function that builds a config would return, read from its syntax. Nothing is run."""

import ast
import operator
import warnings
from collections.abc import Callable
from typing import Any

from autopar.errors import InputError, suggest

CALLED = "()"  # under this key, a call's mapping of arguments holds the callee's name
POSITIONAL = "*"
_MAX_STEPS = 100_000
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
    """The config, and the statements that were skipped. Functions without parameters are configs."""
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
    return reader.run(reader.functions[function].body, dict(reader.constants)), reader.skipped


class _Reader:
    def __init__(self, module: ast.Module) -> None:
        definitions = (node for node in module.body if isinstance(node, ast.FunctionDef))
        self.functions = {
            node.name: node for node in definitions if len(node.args.args) == len(node.args.defaults)
        }
        self.skipped: list[str] = []
        self.constants: dict[str, Any] = {}
        self._steps = 0
        self.run([node for node in module.body if isinstance(node, ast.Assign)], self.constants)

    def run(self, body: list[Any], names: dict[str, Any]) -> Any:
        for node in body:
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
                    self.skipped.append(f"line {node.lineno}")
        return None

    def _owner(self, node: ast.expr, names: dict[str, Any]) -> dict[str, Any] | None:
        """A section that was left at its default appears when one of its fields is set."""
        found = names.get(node.id) if isinstance(node, ast.Name) else None
        if isinstance(node, ast.Attribute) and (parent := self._owner(node.value, names)) is not None:
            found = parent.setdefault(node.attr, {})
        return found if isinstance(found, dict) else None

    def _value(self, node: ast.expr | None, names: dict[str, Any]) -> Any:
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise InputError(f"its config takes over {_MAX_STEPS:,} steps to read")
        match node:
            case ast.Constant(value=value):
                return value
            case ast.Name(id=name) if name in names:
                return names[name]
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [self._value(item, names) for item in items]
            case ast.Attribute() if isinstance(owner := self._value(node.value, names), dict):
                return owner.get(node.attr, Computed())
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
                return -number
            case ast.BinOp() if type(node.op) in _ARITHMETIC:
                left, right = self._value(node.left, names), self._value(node.right, names)
                if all(isinstance(side, int | float) and 0 < abs(side) < 2**40 for side in (left, right)):
                    return _ARITHMETIC[type(node.op)](left, right)
            case ast.Call(func=ast.Name(id=name), args=[], keywords=[]) if name in self.functions:
                return self.run(self.functions[name].body, dict(self.constants))
            case ast.Call():
                call = {str(word.arg): self._value(word.value, names) for word in node.keywords}
                positional = [self._value(argument, names) for argument in node.args]
                return call | {CALLED: ast.unparse(node.func), POSITIONAL: positional or None}
        return Computed()
