"""Tables for the terminal. Users' text is never read as markup."""

from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

_WIDTH_WHEN_PIPED = 140


def console(stderr: bool = False) -> Console:
    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = _WIDTH_WHEN_PIPED
    return made


def say(text: str = "", stderr: bool = False) -> None:
    console(stderr).print(text, soft_wrap=True)


def show_table(headers: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    """A header that starts with > is of a column of figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(
            header.lstrip(">"), justify="right" if header.startswith(">") else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(str, row))
    console().print(table)
