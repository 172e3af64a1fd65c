"""Search spaces: the candidates for whatever a job leaves free."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from autopar.config.choices import CountChoice, PlanChoices, candidates
from autopar.config.files import read_yaml
from autopar.config.job import Job
from autopar.config.validation import validate
from autopar.config.values import Count, Fraction, Section
from autopar.errors import InputError, suggest
from autopar.plan.plan import stated_choices

SPACE_FORMAT_VERSION = 1
_ROUND_COUNT_BITS = 4  # fewer nodes are tried in counts with at most this many significant bits


class _Training(Section):
    micro_batch_size: CountChoice = None


class _SpaceFile(Section):
    version: Annotated[Count, Field(le=SPACE_FORMAT_VERSION)] = SPACE_FORMAT_VERSION
    accelerator: PlanChoices = Field(default_factory=PlanChoices)
    training: _Training = Field(default_factory=_Training)
    idle_share: Fraction = 0.5


@dataclass(frozen=True)
class Space:
    choices: dict[str, tuple[Any, ...]]  # by plan key; an absent one is free
    node_counts: tuple[int, ...]  # the whole cluster first
    fallback_node_counts: tuple[int, ...]  # for when no plan is legal on those


def space_of(job: Job) -> Space:
    path = _find(job.search.space)
    file = validate(_SpaceFile, read_yaml(path, "search space"), str(path))
    stated = stated_choices(job)
    offered = {key: candidates(value) for key, value in (*file.accelerator, *file.training)}
    if "pp_split" in stated:  # it implies its own number of stages
        offered["pp_virtual_stages"] = None
    choices = {key: values for key, values in offered.items() if values} | stated
    nodes = job.cluster.nodes
    # A stated dp is a statement about the whole cluster.
    fewer = _round_counts(nodes) if file.idle_share and "dp_size" not in choices else []
    enough = [count for count in fewer if count >= nodes * (1 - file.idle_share)]
    return Space(choices, (nodes, *enough), tuple(fewer[len(enough) :]))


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
