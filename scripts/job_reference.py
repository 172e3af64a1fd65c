"""The tables of docs/job.md, made from the job's classes, the options' registry and the engines' rules."""

import ast
import inspect
import json
import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise, product
from typing import Any, Literal, get_args, get_origin

from autopar.config import job as job_module
from autopar.config.job import Job
from autopar.config.loading import load_job
from autopar.options import Option, registered_options
from autopar.options.rule import column_of
from autopar.options.values import Section
from autopar.plan.engines import ENGINES
from autopar.plan.rules import rules_of
from autopar.plan.workload import Workload, workload_of

# A table stands between these two comments. The first names a section of the job, or one of `_OTHER_TABLES`.
_TABLE = re.compile(r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


@cache
def meanings() -> dict[tuple[str, str], str]:
    """The docstring under each key of the job, by its class and its name."""
    classes = (
        node for node in ast.parse(inspect.getsource(job_module)).body if isinstance(node, ast.ClassDef)
    )
    return {
        (section.name, ast.unparse(key.target)): " ".join(ast.literal_eval(text.value).split()).rstrip(".")
        for section in classes
        for key, text in pairwise(section.body)
        if isinstance(key, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def with_current_tables(page: str) -> str:
    def filled(match: re.Match[str]) -> str:
        table = _OTHER_TABLES[match[2]]() if match[2] in _OTHER_TABLES else _keys_table(match[2])
        return f"{match[1]}\n{table}\n{match[3]}"

    return _TABLE.sub(filled, page)


def _table(titles: list[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (titles, *rows)]
    return "\n".join([lines[0], "|---" * len(titles) + "|", *lines[1:]]) + "\n"


def _spelled(values: Iterable[Any]) -> str:
    return ", ".join(f"`{value if isinstance(value, str) else json.dumps(value)}`" for value in values)


def _keys_table(name: str) -> str:
    """The keys of one section, or under `top`, those of the job that are in no section."""
    section = Job if name == "top" else _section_in(Job.model_fields[name].annotation)
    assert section, f"the job has no section {name}"
    return _table(["Key", "Default", "Meaning"], _key_rows(section, "", goes_deeper=name != "top"))


def _section_in(annotation: Any) -> type[Section] | None:
    members = (each for each in (annotation, *get_args(annotation)) if isinstance(each, type))
    return next((each for each in members if any(owner == each.__name__ for owner, _ in meanings())), None)


def _key_rows(section: type[Section], prefix: str, goes_deeper: bool) -> Iterator[list[str]]:
    for name, field in section.model_fields.items():
        if meaning := meanings().get((section.__name__, name)):
            default = None if field.is_required() else field.get_default(call_default_factory=True)
            is_shown = default is not None and not isinstance(default, Section)
            cell = "required" if field.is_required() else _spelled([default] * is_shown)
            if get_origin(field.annotation) is Literal:
                cell += f"; or {_spelled(value for value in get_args(field.annotation) if value != default)}"
            if aliases := [each for each in getattr(field.validation_alias, "choices", ()) if each != name]:
                meaning += f". Also spelled {_spelled(aliases)}"
            yield [f"`{prefix}{name}`", cell, meaning]
        if goes_deeper and (inner := _section_in(field.annotation)):
            yield from _key_rows(inner, f"{prefix}{name}.", goes_deeper)


def _short_key(option: Option) -> str:
    return f"`{option.key.removeprefix('accelerator.')}`"


def _options_table(opt_in: bool) -> str:
    def values(option: Option) -> str:
        return "" if option.domain else _spelled(option.values)

    options = (option for option in registered_options() if option.opt_in == opt_in)
    return _table(["Key", "Values", "Meaning"], ([_short_key(o), values(o), o.meaning] for o in options))


@cache
def _sample_workloads(engine: str) -> list[Workload]:
    """Between them, these jobs meet what any value needs of the model, the device and the precision."""
    jobs = (
        {
            "engine": engine,
            "model": {"pretrained_model_name_or_path": "qwen3-30b-a3b"},
            "cluster": {"device": device, "nodes": 4},
            "training": {"seq_len": 4096, "global_batch_size": 256, "precision": precision, **loss},
        }
        for device, precision, loss in product(
            ("h100", "b200"), ("bf16", "fp8"), ({}, {"loss_kernel": "chunked"})
        )
    )
    return [workload_of(load_job(job)) for job in jobs]


def _runs(engine: str, option: Option, value: Any) -> bool:
    """An engine also lists values that only its older releases or its forks have, and rules those out."""
    values = {option.name: column_of([value])}
    return any(
        all(rule.holds(values).all() for rule in rules_of(workload) if rule.keys == (option.name,))
        for workload in _sample_workloads(engine)
    )


def _engine_cell(engine: str, option: Option) -> str:
    if option.name == "recompute":
        has_modules = any("+" in policy.name for policy in ENGINES[engine].policies)
        whole = (name for name in ("selective", "full") if _runs(engine, option, name))
        return _spelled(whole) + ", modules" * has_modules
    if option.domain:
        is_repeated = option.name != "pp_micro_batches" or ENGINES[engine].repeats_pipeline
        return "yes" if is_repeated and _runs(engine, option, 2) and _can_be_active(engine, option) else ""
    offered = [value for value in option.values if _runs(engine, option, value)]
    if (offered == [option.plain] and not option.is_essential) or not _can_be_active(engine, option):
        return ""
    if all(isinstance(value, bool) for value in option.values):
        return "yes" if len(offered) > 1 else _spelled(offered)
    return _spelled(value for value in offered if option.is_essential or value != option.plain)


def _can_be_active(engine: str, option: Option) -> bool:
    degrees = (each for each in registered_options("layout") if each.domain and option.condition)
    return all(_runs(engine, each, 2) for each in degrees if each.name in option.condition.keys)


def _engines_table() -> str:
    follow_from_others = ("dp_size", "dp_shard_size", "micro_batch_size", "pp_split", "pp_virtual_stages")
    rows = (
        [_short_key(option), *(_engine_cell(engine, option) for engine in ENGINES)]
        for option in registered_options()
        if option.name not in follow_from_others
    )
    return _table(["Key", *(f"`{engine}`" for engine in ENGINES)], rows)


_OTHER_TABLES = {
    "options": lambda: _options_table(opt_in=False),
    "opt-in options": lambda: _options_table(opt_in=True),
    "engines": _engines_table,
}
