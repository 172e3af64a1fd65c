"""The workloads that one search covers: the job's own, and one for each choice of overrides."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.graph.cache import digest
from autopar.modules.entries import NoMatchError, stated_conditions
from autopar.plan.workload import Workload, workload_of
from autopar.search.space import Space


@dataclass(frozen=True)
class Variation:
    number: int  # 0 for the job's own; else from its content, so a wider space renumbers nothing
    workload: Workload


def variations_of(own: Workload, space: Space) -> Iterator[Variation]:
    job = own.job
    stated = [entry.to_dict() for entry in job.plan_overrides]
    # Other engines have kernels of their own, so only a number format carries over to them.
    groups = [
        [entries for entries in group if job.engine == "torch" or _changes_only_precision(entries)]
        for name, group in space.alternatives.items()
        if _logit_share(own) >= space.least_logit_shares.get(name, 0)
    ]
    seen = set()
    for offload, *chosen in product(
        space.offloads, *([e for e in group if _applies(job, e)] or [[]] for group in groups)
    ):
        added = [entry for entries in chosen for entry in entries]
        changes: dict[str, Any] = {"plan_overrides": added + stated} if added else {}
        if offload or job.accelerator.offload is not None:
            changes["accelerator.offload"] = offload
        changed = with_values(job, changes) if changes else job
        names = list(stated_conditions(changed))
        for values in product((False, True), repeat=len(names)):
            workload = (
                workload_of(changed, dict(zip(names, values, strict=True))) if changes or names else own
            )
            content = digest([repr(workload.graph), values, offload])
            if content not in seen:
                seen.add(content)
                yield Variation(int(content[:9], 16) if added or names or offload else 0, workload)


def _applies(job: Job, entries: list[dict[str, Any]]) -> bool:
    """A space serves many models and devices, so what does not apply to these is left out."""
    if not entries:
        return True
    changed = with_values(job, {"plan_overrides": entries, "accelerator.offload": None})
    try:
        workload_of(changed, dict.fromkeys(stated_conditions(changed), True))
    except NoMatchError:
        return False
    return True


def _changes_only_precision(entries: list[dict[str, Any]]) -> bool:
    return all("low_precision_dtype_scheme" in entry.get("replace_module", {}) for entry in entries)


def _logit_share(workload: Workload) -> float:
    """Of a device's memory, for one sequence's logits and their gradient."""
    graph = workload.graph
    return 2 * workload.seq_len * graph.vocab_size * graph.element_bytes / workload.hardware.memory_bytes
