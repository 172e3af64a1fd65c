"""What the data's lengths mean for a plan, and what packing or another `seq_len` would gain."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.cost.estimate import Estimate, price
from autopar.data.lengths import Lengths, lengths_of
from autopar.errors import InputError
from autopar.plan.padding import Padding
from autopar.plan.resolving import plan_of
from autopar.plan.workload import Workload, workload_of

_LEAST_GAIN = 1.05
_SHARE_KEPT_WHOLE = 0.99  # Of the sequences, by the shorter seq_len that is tried.


@dataclass(frozen=True, kw_only=True)
class DataChange:
    """A change to the job, priced under the same plan. It alters what is learned, so no search makes it."""

    values: dict[str, Any]
    speedup: float  # In useful tokens a second.
    peak_memory_gib: float
    tokens_cut_share: float


@dataclass(frozen=True, kw_only=True)
class DataEffects:
    why_unknown: str | None = None  # If this is set, every row was priced as full, and the rest is empty.
    mean_tokens: float | None = None
    longest_tokens: int | None = None  # What memory was priced for.
    is_sampled: bool = False
    changes: tuple[DataChange, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"changes": [asdict(change) for change in self.changes]}


def data_effects(job: Job, estimate: Estimate) -> DataEffects | None:
    """Describes the data behind the estimate of the job's plan. Returns None for a job without data."""
    workload = workload_of(job)
    lengths = lengths_of(job, workload.graph.vocab_size)
    if not isinstance(lengths, Lengths):
        return None if lengths is None else DataEffects(why_unknown=lengths)
    packing = [
        change for values in _packings(workload, lengths) if (change := _tried(workload, estimate, values))
    ]
    shorter = [
        change for values in _shorter(workload, lengths) if (change := _tried(workload, estimate, values))
    ]
    fastest = sorted(packing, key=lambda change: change.speedup)[-1:]
    changes = [change for change in fastest if change.speedup >= _LEAST_GAIN]
    changes += [
        change
        for change in shorter
        if max(change.speedup, estimate.peak_memory_gib / change.peak_memory_gib) >= _LEAST_GAIN
    ]
    return DataEffects(
        mean_tokens=lengths.mean,
        longest_tokens=lengths.longest,
        is_sampled=lengths.is_sampled,
        changes=tuple(changes),
    )


def _packings(workload: Workload, lengths: Lengths) -> Iterator[dict[str, Any]]:
    """Yield ways to turn packing on. Full rows may need a shorter length or a smaller micro-batch."""
    graph = workload.graph
    counts_positions = any(kind.position_reads for kind in (graph.embedding, *graph.layer_types))
    if workload.job.data.packing or "cp" in graph.unsupported or counts_positions:  # These cannot be packed.
        return
    seq_len, can_shrink = workload.seq_len, plan_of(workload).micro_batch_size > 1
    while seq_len >= lengths.values[-1]:
        values = {"data.packing": True} | (
            {"training.seq_len": seq_len} if seq_len < workload.seq_len else {}
        )
        yield values
        if can_shrink:
            yield values | {"training.micro_batch_size": 1}
        seq_len //= 2


def _shorter(workload: Workload, lengths: Lengths) -> Iterator[dict[str, Any]]:
    """The least `seq_len` that holds every sequence, and the least that holds nearly all."""
    plan = plan_of(workload)
    padding = Padding.of(workload.job, plan.tp_size, plan.cp_size, is_coarse=True)
    nearly_all = lengths.values[lengths.shares.cumsum().searchsorted(_SHARE_KEPT_WHOLE)]
    for seq_len in dict.fromkeys(padding.length(int(row)) for row in (lengths.longest, nearly_all)):
        if seq_len < workload.seq_len and not workload.job.data.packing:
            yield {"training.seq_len": seq_len}


def _tried(workload: Workload, estimate: Estimate, values: dict[str, Any]) -> DataChange | None:
    """Price the same plan after a change. Return None if it is then illegal or does not fit."""
    try:
        changed = workload_of(with_values(workload.job, values))
        found = price(changed, plan_of(changed))
    except InputError:
        return None
    before, after = workload.lengths, changed.lengths
    if not (found.fits and before and after):
        return None
    return DataChange(
        values=values,
        speedup=found.useful_tokens_per_s / estimate.useful_tokens_per_s,
        peak_memory_gib=found.peak_memory_gib,
        tokens_cut_share=max(1 - after.tokens_read / before.tokens_read, 0.0),
    )
