"""The workloads that one search covers: the job's own, and one for each choice of overrides."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.config.overrides import TARGET_KEY
from autopar.cost.engines import profile_of
from autopar.graph.cache import digest
from autopar.modules.entries import NoMatchError, stated_conditions
from autopar.plan.workload import Workload, workload_of
from autopar.search.space.space import Space

Entries = list[dict[str, Any]]


@dataclass(frozen=True)
class Variation:
    number: int  # 0 for the job's own. Any other comes from its content, so a wider space renumbers nothing.
    workload: Workload
    labels: dict[str, str]  # By group of the space's overrides, the alternative that it takes.


def variations_of(own: Workload, space: Space) -> Iterator[Variation]:
    job, seen = own.job, set()
    stated = [entry.to_dict() for entry in job.plan_overrides]
    groups = {
        name: [entries for entries in group if _engine_runs(own, entries) and _applies(job, entries)] or [[]]
        for name, group in space.alternatives.items()
        # Where the trainer's own chunked loss is also the faster one, it pays however small the logits are.
        if profile_of(own.engine).sizes_loss_chunks
        or _logit_share(own) >= space.least_logit_shares.get(name, 0)
    }
    for chosen in product(*groups.values()):
        added = [entry for entries in chosen for entry in entries]
        changed = with_values(job, {"plan_overrides": added + stated}) if added else job
        labels = {name: label_of(entries) for name, entries in zip(groups, chosen, strict=True)}
        names = list(stated_conditions(changed))
        for values in product((False, True), repeat=len(names)):
            workload = workload_of(changed, dict(zip(names, values, strict=True))) if added or names else own
            content = digest([repr(workload.graph), values])
            if content not in seen:
                seen.add(content)
                yield Variation(int(content[:9], 16) if added or names else 0, workload, labels)


def label_of(entries: Entries) -> str:
    """Such as "ChunkedLoss 8": each replacement's name and arguments, or else what the override matches."""
    words = []
    for entry in entries:
        target = dict(entry.get("replace_module") or {TARGET_KEY: str(entry["match"])})
        words.append(" ".join([target.pop(TARGET_KEY).rpartition(".")[2], *map(str, target.values())]))
    return ", ".join(words) or "none"


def _engine_runs(own: Workload, entries: Entries) -> bool:
    known = own.engine.replacements
    return known is None or all(entry.get("replace_module", {}).get(TARGET_KEY) in known for entry in entries)


def _applies(job: Job, entries: Entries) -> bool:
    """A space serves many models and devices, so what does not apply to these is left out."""
    if not entries:
        return True
    changed = with_values(job, {"plan_overrides": entries})
    try:
        workload_of(changed, dict.fromkeys(stated_conditions(changed), True))
    except NoMatchError:
        return False
    return True


def _logit_share(workload: Workload) -> float:
    """The share of memory that one sequence's logits and their gradient take, with the loss's copies."""
    graph, profile = workload.graph, profile_of(workload.engine)
    per_logit = 2 * graph.element_bytes + profile.loss_kept_bytes + profile.loss_scratch_bytes
    return workload.seq_len * graph.vocab_size * per_logit / workload.hardware.memory_bytes
