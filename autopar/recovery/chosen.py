"""Which keys of a plan the search chose, and which the user fixed by hand."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

from autopar.config.choices import stated_choices
from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.options import registered_options


def stated_options(job: Job) -> dict[str, Any]:
    """By dotted key, the options that the job states, as its file would hold them."""
    tree: Any = job.to_dict()
    values = {
        option.key: reduce(lambda node, name: (node or {}).get(name), option.key.split("."), tree)
        for option in registered_options()
    }
    return {key: value for key, value in values.items() if value is not None}


def fixed_keys(job: Job) -> set[str]:
    """The options for which the job states a single value."""
    choices = stated_choices(job)
    return {option.key for option in registered_options() if len(choices.get(option.name, ())) == 1}


def as_asked(job: Job) -> Job:
    """The job with the search's choices free again. A key that has been edited since stays as it is."""
    stated, among = stated_options(job), job.search.among or {}
    kept = [key for key, value in (job.search.chosen or {}).items() if key in stated and stated[key] == value]
    return with_values(job, {key: among.get(key) for key in kept})


def with_choices(resolved: Job, asked: Job) -> Job:
    """The resolved job, with a record of the keys that `asked` left to the search."""
    fixed, open_keys = fixed_keys(asked), stated_options(asked)
    chosen = {key: value for key, value in stated_options(resolved).items() if key not in fixed}
    among = {key: open_keys[key] for key in chosen if key in open_keys}
    return with_values(resolved, {"search.chosen": chosen or None, "search.among": among or None})


def with_fixed(job: Job, overrides: Iterable[str]) -> Job:
    """Marks the keys of `--set` as the user's, even where one repeats the search's value."""
    named = [f"{text.partition('=')[0].strip()}." for text in overrides]
    chosen = job.search.chosen or {}

    def is_named(key: str) -> bool:
        """By itself, by a part of its value, or by the section that holds it."""
        return any(name.startswith(f"{key}.") or key.startswith(name) for name in named)

    kept = {key: value for key, value in chosen.items() if not is_named(key)}
    return job if kept == chosen else with_values(job, {"search.chosen": kept})
