"""Search spaces: the candidates for whatever a job leaves free."""

from dataclasses import dataclass, field
from itertools import islice, product
from math import prod
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from autopar.config.choices import CountChoice, PlanChoices, candidates
from autopar.config.files import read_yaml
from autopar.config.job import Job
from autopar.config.overrides import TARGET_KEY, PlanOverride
from autopar.config.validation import validate
from autopar.config.values import Count, Fraction, Section
from autopar.errors import InputError, suggest
from autopar.models.spec import import_job_module
from autopar.modules.families import family_of
from autopar.modules.targets import SCHEME_KEY
from autopar.plan.plan import stated_choices

SPACE_FORMAT_VERSION = 1
MAX_VARIATIONS = 64
_ROUND_COUNT_BITS = 4  # fewer nodes are tried in counts with at most this many significant bits


class _Training(Section):
    micro_batch_size: CountChoice = None


def _entries(alternative: Any) -> Any:
    if alternative in (None, False, "none"):
        return ()
    return alternative if isinstance(alternative, list) else (alternative,)


_Alternative = Annotated[tuple[PlanOverride, ...], BeforeValidator(_entries)]


class _SpaceFile(Section):
    version: Annotated[Count, Field(le=SPACE_FORMAT_VERSION)] = SPACE_FORMAT_VERSION
    accelerator: PlanChoices = Field(default_factory=PlanChoices)
    training: _Training = Field(default_factory=_Training)
    idle_share: Fraction = 0.5
    overrides: dict[str, Annotated[tuple[_Alternative, ...], Field(min_length=1)]] = Field(
        default_factory=dict
    )
    offer_if_logits_exceed: dict[str, Fraction] = Field(default_factory=dict)


@dataclass(frozen=True)
class Space:
    choices: dict[str, tuple[Any, ...]]  # by plan key; an absent one is free
    node_counts: tuple[int, ...]  # the whole cluster first
    fallback_node_counts: tuple[int, ...]  # for when no plan is legal on those
    # By group, the rival lists of overrides; a trial takes one from each.
    alternatives: dict[str, list[list[dict[str, Any]]]] = field(default_factory=dict)
    least_logit_shares: dict[str, float] = field(default_factory=dict)
    offloads: tuple[bool, ...] = (False,)


def space_of(job: Job) -> Space:
    path = _find(job.search.space)
    file = validate(_SpaceFile, read_yaml(path, "search space"), str(path))
    import_job_module(job)  # it may register families
    stated = stated_choices(job)
    offered = {key: candidates(value) for key, value in (*file.accelerator, *file.training)}
    if "pp_split" in stated:  # it implies its own number of stages
        offered["pp_virtual_stages"] = None
    choices = {key: values for key, values in offered.items() if values} | stated
    nodes = job.cluster.nodes
    # A stated dp is a statement about the whole cluster.
    fewer = _round_counts(nodes) if file.idle_share and "dp_size" not in choices else []
    enough = [count for count in fewer if count >= nodes * (1 - file.idle_share)]
    alternatives = {
        name: [list(entries) for rival in group for entries in product(*map(_each_value, rival))]
        for name, group in file.overrides.items()
    }
    if (count := prod(map(len, alternatives.values()))) > MAX_VARIATIONS:
        raise InputError(
            f"{path}: its overrides make {count:,} combinations, over the limit of {MAX_VARIATIONS}"
        )
    offloads = candidates(job.accelerator.offload) or (False,)
    return Space(
        choices,
        (nodes, *enough),
        tuple(fewer[len(enough) :]),
        alternatives,
        file.offer_if_logits_exceed,
        offloads,
    )


def _each_value(entry: PlanOverride) -> list[dict[str, Any]]:
    """A list in a replacement's selector, or in its scheme's name, gives rival values."""
    tree = entry.to_dict()
    if not entry.replace_module:
        return [tree]
    target = tree["replace_module"]
    selectors = family_of(target[TARGET_KEY]).selectors
    names = {
        SCHEME_KEY,
        *selectors,
        *(alias for selector in selectors.values() for alias in selector.aliases),
    }
    listed = {key: value for key, value in target.items() if key in names and isinstance(value, list)}
    rivals = islice(product(*listed.values()), MAX_VARIATIONS + 1)
    return [tree | {"replace_module": target | dict(zip(listed, values, strict=True))} for values in rivals]


def _round_counts(nodes: int) -> list[int]:
    counts = {
        head << shift for head in range(1, 1 << _ROUND_COUNT_BITS) for shift in range(nodes.bit_length())
    }
    return sorted((count for count in counts if count < nodes), reverse=True)


def _find(name: str) -> Path:
    if Path(name).is_absolute():
        return Path(name)
    installed, checked_out = Path(__file__).with_name("spaces"), Path(__file__).parents[2] / "search_spaces"
    shipped = {path.stem: path for path in (installed if installed.is_dir() else checked_out).glob("*.yaml")}
    if name.lower() not in shipped:
        raise InputError(
            f"search.space {name!r} is no file and no shipped space; {suggest(name.lower(), shipped)}"
        )
    return shipped[name.lower()]
