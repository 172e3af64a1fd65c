"""Progress on stderr: one live line on a terminal, a line now and then elsewhere."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.text import Text

from autopar.report.terminal import console

_SECONDS_BETWEEN_LINES = 2.0


@contextmanager
def status_line(first: str) -> Iterator[Callable[[str], None]]:
    errors = console(stderr=True)
    if errors.is_terminal:
        with errors.status(Text(first)) as status:
            yield lambda text: status.update(Text(text))
        return
    printed_at = -_SECONDS_BETWEEN_LINES

    def update(text: str) -> None:
        nonlocal printed_at
        if time.monotonic() - printed_at >= _SECONDS_BETWEEN_LINES:
            errors.print(text)
            printed_at = time.monotonic()

    yield update


@contextmanager
def search_progress() -> Iterator[Callable[[int, float | None, float | None], None]]:
    with status_line("Reading the model") as update:
        yield lambda trials, best_s, bound_s: update(
            f"Trial {trials:,}: "
            + (f"best step {best_s:.4g} s" if best_s else "no fit yet")
            + (f", bound {bound_s:.4g} s" if bound_s else "")
        )
