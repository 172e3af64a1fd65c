"""Finding the fastest plan that needs clearly less memory than one that lacked it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from autopar.config.job import Job
from autopar.config.loading import with_values
from autopar.cost.estimate import price
from autopar.cost.placed import Placed
from autopar.cost.terms import Pricer
from autopar.cost.uncertainty.headroom import NO_HEADROOM
from autopar.cost.uncertainty.memory import needed_bytes
from autopar.errors import InputError
from autopar.hardware.figures import GIB
from autopar.launch.shortage import ShortageError
from autopar.options import Option, registered_options
from autopar.plan.plan import Plan
from autopar.plan.resolving import plan_of
from autopar.plan.workload import workload_of
from autopar.recovery.chosen import as_asked, fixed_keys, with_choices
from autopar.search.frontier import Frontier
from autopar.search.result import resolved_job
from autopar.search.risk import safest_frontier
from autopar.search.space.space import space_of

# The most that the new plan may need, as a share of what the failed one was priced at: the first time, after
# an earlier step down has not been enough, and where no plan is that small.
_FIRST_SHARE, _LATER_SHARE, _LAST_RESORT_SHARE = 0.9, 0.8, 0.95
_LIKELIEST_REMEDIES = ("training.micro_batch_size", "accelerator.recompute")


def _may_change_numbers(option: Option) -> bool:
    """Whether the option is a dtype or a kernel. The accelerator's options only move the same work about."""
    return option.opt_in and option.section != "accelerator"


@dataclass(frozen=True)
class StepDown:
    """The search for a plan to take the place of the job's own, on the same devices."""

    job: Job
    shortage: ShortageError
    is_first: bool

    def safer_job(self) -> Job | None:
        asked = as_asked(self.job)
        plan = self._fastest(asked)
        return with_choices(resolved_job(asked, plan), asked) if plan else None

    def keys_to_free(self) -> list[str]:
        """List the keys that the user fixed and that stand in the way of a safer plan, if any do."""
        asked, old = as_asked(self.job), plan_of(workload_of(self.job))
        options = [o for o in registered_options() if o.key in fixed_keys(asked) and not o.opt_in]
        singles = [[option] for option in options if option.key in _LIKELIEST_REMEDIES]
        for freed in (*singles, options) if options else ():
            if plan := self._fastest(with_values(asked, {option.key: None for option in freed})):
                return [o.key for o in freed if getattr(plan, o.name) != getattr(old, o.name)]
        return []

    def _fastest(self, asked: Job) -> Plan | None:
        old = plan_of(workload := workload_of(self.job))
        same = {o.name: (getattr(old, o.name),) for o in registered_options() if _may_change_numbers(o)}
        space = space_of(asked)
        space = replace(
            space,
            choices=space.choices | same,
            node_counts=(asked.cluster.nodes,),
            fallback_node_counts=(),
            alternatives={},
        )
        for limits in self._limits(old):
            smaller = with_values(asked, limits)
            try:
                found = Frontier(smaller, space, 1, chance=0.0).settle()
            except InputError:  # No plan is legal with the keys that are fixed.
                return None
            if not found:
                continue
            # The lowered limit is itself an allowance for error, so more is added only where that is needed.
            is_safe = price(workload, found[0].plan).fit_probability >= asked.search.min_fit_probability
            if self.shortage.cause == "taken" or not is_safe:
                found = safest_frontier(smaller, space, 1).settle() or found
            return found[0].plan
        return None

    def _limits(self, old: Plan) -> Iterator[dict[str, Any]]:
        """The values that leave the job's cluster less memory, the preferred ones first."""
        workload, shortage = workload_of(self.job), self.shortage
        hardware, placed = workload.hardware, Placed.of(Pricer(workload, old.recompute), old)
        shares = [_FIRST_SHARE if self.is_first else _LATER_SHARE, _LAST_RESORT_SHARE]
        if shortage.cause == "host" and not hardware.is_cpu:
            # Only what is offloaded can be taken off the host.
            for share in shares:
                yield {"cluster.host_memory_gib": share * float(placed.host_bytes) / GIB}
            return
        if shortage.peak_gib:  # It is known by how much the plan was too large.
            measured = _LAST_RESORT_SHARE * hardware.memory_bytes / (shortage.peak_gib * GIB)
            shares = [measured, *shares] if measured < shares[0] else shares
        needed = float(needed_bytes(placed, NO_HEADROOM)[0])
        most = min(
            hardware.usable_bytes,
            hardware.memory_bytes if shortage.free_gib is None else shortage.free_gib * GIB,
        )
        if shortage.cause == "estimate":  # Nothing has shown the price to be too low.
            yield {}
            return
        for limit in dict.fromkeys(min(share * needed, most) for share in shares):
            margin = hardware.memory_margin + (hardware.usable_bytes - limit) / hardware.memory_bytes
            if limit > 0 and margin < 1:
                yield {"cluster.memory_margin": margin}
