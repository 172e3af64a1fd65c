"""Every failure that autopar expects, and the exit status of each."""

import difflib
from collections.abc import Iterable


class AutoparError(Exception):
    """Base of every expected failure. Its message is complete without a traceback."""

    exit_status = 1


class InputError(AutoparError, ValueError):
    """A job, model, file or option that cannot be used as given."""

    exit_status = 2


class NoPlanFitsError(AutoparError):
    """Every legal plan needs more memory than the devices have."""

    exit_status = 3


class AutoparWarning(UserWarning):
    """Something that autopar assumed or left out, which the user may want to state."""


def suggest(name: str, known: Iterable[str], most_listed: int = 20) -> str:
    """The way out of a misspelt name: its near matches, else the names that exist."""
    names = sorted(set(known))
    near = difflib.get_close_matches(name[:200], names, n=3)
    if near:
        return f"did you mean {' or '.join(near)}?"
    if not names:
        return "there are none"
    return f"choose from {', '.join(names[:most_listed])}{', ...' if len(names) > most_listed else ''}"


def one_line(error: BaseException, limit: int = 240) -> str:
    """Another library's error, short enough to quote."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:limit]}{'...' if len(text) > limit else ''}"
