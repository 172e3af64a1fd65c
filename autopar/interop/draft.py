"""What a parser makes of a file, before the cluster and the model's config are settled."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from autopar.errors import InputError
from autopar.interop.fields import Fields, count_of, refusal, stated
from autopar.options.recompute import MAX_LAYERS

PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
PRECISIONS |= {short: short for short in PRECISIONS.values()}


@dataclass
class Draft:
    fields: Fields
    engine: str
    given: dict[str, Any]  # What the user states with `--set`, by dotted key.
    # A preset, path or hub id; then what may name the architecture, the most binding first.
    source: str = ""
    names: list[str] = field(default_factory=list)
    loads_source: bool = False  # The trainer starts from the weights of `source`, which a preset lacks.
    shape: dict[str, Any] = field(default_factory=dict)  # under the names that shapes.py lists
    unknown_model: str = ""  # Why the file's model cannot be rebuilt, so that the user must name it.
    # Where the shape has no vocabulary: the tokenizer's name or path, or the usual size for its kind.
    tokenizer: str = ""
    assumed_vocabulary: int | None = None
    attention: str | None = None
    model: dict[str, Any] = field(default_factory=dict)  # The revision and the weights, where stated.
    cluster: dict[str, Any] = field(default_factory=dict)
    memory_cap_gib: float | None = None  # What the trainer lets itself use of each device.
    devices: int | None = None  # where the layout fixes them
    least_dp: int = 1
    copies: int | None = None  # of the states, where the shard size follows from dp
    replica_batch: int | None = None  # sequences for each dp rank, where no global batch is stated
    run_length: int | None = None  # micro-batches in one run of the pipeline
    training: dict[str, Any] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    round_warmup: Callable[[float], int] = math.ceil  # How the trainer makes steps of `warmup_ratio`.
    # Values may be functions of the number of layers.
    plan: dict[str, Any] = field(default_factory=dict)
    plan_overrides: list[Any] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Job keys for which the file has no equal, each with the refusal that stands until `--set` states it.
    undecided: dict[str, str] = field(default_factory=dict)

    def read(self, key: str, reader: Callable[[], Any], stand_in: Any = None) -> Any:
        """The file's value for a key of the job. If the file has no usable one, `--set` must state the key.

        The user's value is then applied last, like every other `--set`, and `stand_in` serves until then.
        """
        try:
            return reader()
        except InputError as error:
            if key not in self.given:
                raise InputError(f"{error}. Or state it with --set {key}=VALUE") from None
            return stand_in

    def count(self, key: str, *names: str, default: Any = None, least: int = 1) -> Any:
        """Read a whole number from which others follow. If the file's is unusable, take that of `--set`."""
        is_given = self.given.get(key) not in (None, "auto")
        stand_in = count_of(key, self.given[key], min(least, 1)) if is_given else default
        return self.read(key, lambda: self.fields.count(*names, default=default, least=least), stand_in)

    def stage_sizes(self, layers: int) -> list[int]:
        """The layers in each stage, once the split is settled. One that is left open counts as even."""
        split = self.plan.get("pp_split")
        split = split.get("layers") if isinstance(split, dict) else split
        if isinstance(split, list):
            sizes = [count_of("accelerator.pp_split", size, least=0) for size in split]
            if sum(sizes) == layers:
                return sizes
        stages = min(self.plan["pp_size"], layers)
        return [layers // stages + (stage < layers % stages) for stage in range(stages)]

    def set_optimizer(self, name: str, **settings: Any) -> None:
        if not name:
            self.notes.append("the file names no optimizer; AdamW is assumed")
        known = next((kind for kind in ("muon", "sgd") if kind in name.lower()), "adamw")
        if name and known == "adamw" and "adam" not in name.lower():
            self.notes.append(f"the optimizer {name!r} became AdamW")
        if known == "muon":
            self.undecided["optimizer.name"] = (
                "its Muon scales and orthogonalises the update in another way than autopar's, so the same "
                "rate would give steps of another size. To take autopar's Muon, add "
                "--set optimizer.name=muon and choose optimizer.lr anew"
            )
        self.optimizer = stated(name=known, **settings)
        if not self.optimizer.get("weight_decay") or not self.optimizer.get("no_decay"):
            self.optimizer.pop("no_decay", None)

    def set_warmup_ratio(self, ratio: float, rounding: Callable[[float], int], of: int | None = None) -> None:
        """The ratio replaces a count of steps. It is a share of the run, or else `of` so many steps."""
        if not 0 <= ratio <= 1:
            raise refusal("the warm-up's share of the steps", ratio, "a number from 0 to 1")
        for key in ("warmup_steps", "warmup_ratio"):
            self.optimizer.pop(key, None)
        self.round_warmup = rounding
        if ratio:
            self.optimizer |= {"warmup_steps": rounding(ratio * of)} if of else {"warmup_ratio": ratio}

    def set_schedule(self, name: str) -> None:
        known = (kind for kind in ("wsd", "cosine", "linear", "constant") if kind in name.lower())
        if schedule := next(known, None):
            self.optimizer["schedule"] = schedule
        elif name:
            self.notes.append(f"the learning-rate schedule {name!r} became a constant rate")


class Parser(Protocol):
    """A module that reads one format."""

    NAME: str

    def recognises(self, text: str) -> bool: ...

    def parse(self, text: str, function: str | None, given: dict[str, Any]) -> Draft:
        """`function` chooses among the configs of a file that holds several. `given` is for the draft."""


def by_stage(key: str, value: Any, stages: int, least: int) -> list[int]:
    """Read one of MindSpore's lists, which has an entry for each rank, or a row for each virtual stage."""
    rows = value if all(isinstance(row, list) for row in value) else [value]
    counts = [count_of(key, entry, least) for row in rows for entry in row]
    if len(counts) != stages:
        raise refusal(key, value, f"one entry for each of the {stages} pipeline stages")
    return counts


def split_by_offset(key: str, offset: Any, layers: int, mtp_layers: int, stages: int) -> list[int]:
    """An offset is added to an even share of the stack, MTP layers included, which come last."""
    if stages > MAX_LAYERS:
        raise refusal("the number of pipeline stages", stages, "no more than the layers")
    offsets = by_stage(key, offset, stages, -MAX_LAYERS) if isinstance(offset, list) else None
    offsets = offsets or [count_of(key, offset or 0, -MAX_LAYERS)] * stages
    sizes = [(layers + mtp_layers) // stages + extra for extra in offsets]
    sizes[-1] -= mtp_layers
    if sum(sizes) != layers or min(sizes) < 0:
        raise refusal(key, offset, f"offsets that place all {layers} layers, not {sum(sizes)}")
    return sizes


def leading(sizes: list[int], full: list[int], selective: list[int]) -> list[str]:
    """Return each layer's recompute policy.

    A stage's first `full` layers are recomputed in full, and the rest of its first `selective` ones
    selectively.
    """
    return [
        "full" if index < whole else "selective" if index < partly else "none"
        for size, whole, partly in zip(sizes, full, selective, strict=True)
        for index in range(size)
    ]
