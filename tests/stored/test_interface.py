"""A release's public names, arguments and flags stay in every later one."""

import dataclasses
import inspect
from pathlib import Path

import pytest
import typer

import autopar
from autopar.cli.main import app
from autopar.codegen import primitives
from autopar.config.validation import _all_keys


def callable_lines(name, function):
    yield name
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        is_positional = argument.kind is not argument.KEYWORD_ONLY
        yield f"{name}({argument.name})" + f" at {place}" * is_positional


def value_lines(name, value):
    if inspect.isfunction(value) or dataclasses.is_dataclass(value):
        yield from callable_lines(name, value)
    else:
        yield name
    for member, found in (
        vars(value).items() if inspect.isclass(value) and name.startswith("autopar.") else ()
    ):
        if not member.startswith(("_", "model_")):
            lines = callable_lines if inspect.isfunction(found) else lambda text, _: [text]
            yield from lines(f"{name}.{member}", found)


def command_lines(name, command):
    yield name
    yield from (
        f"{name} {flag}" for p in command.params for flag in (*p.opts, *p.secondary_opts) if "-" in flag
    )
    for word, inner in getattr(command, "commands", {}).items():
        yield from command_lines(f"{name} {word}", inner)


def interface():
    """One line for each thing that a program can depend on."""
    for module in (autopar, primitives):
        for name in module.__all__:
            yield from value_lines(f"{module.__name__.rpartition('.')[2]}.{name}", getattr(module, name))
    yield from command_lines("$ autopar", typer.main.get_command(app))
    yield from (f"job: {key}" for key in _all_keys(autopar.Job))


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("v*/interface.txt")), ids=lambda p: p.parent.name
)
def test_nothing_that_was_released_is_gone(path):
    released = path.read_text().splitlines()
    assert released and set(released) - set(interface()) == set()
