"""One whole plan, with its layers placed on the pipeline's ranks: its time and its memory, item by item."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from autopar.cost.candidates import CANDIDATE_KEYS, Candidates
from autopar.cost.layering import Layering, with_ends
from autopar.cost.memory.allocator import reserved_bytes, tensor_limit_bytes
from autopar.cost.model import costs_of
from autopar.cost.part_costs import Costs
from autopar.cost.pipeline import Pipeline, step_s
from autopar.cost.terms import Pricer
from autopar.hardware.figures import GIB
from autopar.plan.plan import Plan
from autopar.plan.residency import defers_weight_gradients

_PRICED_AT_ONCE = 512


@dataclass(frozen=True)
class Placed:
    pricer: Pricer
    plan: Plan
    costs: Costs
    candidate: int = 0  # The plan's row in `costs`.

    @classmethod
    def of(cls, pricer: Pricer, plan: Plan) -> "Placed":
        return cls(pricer, plan, costs_of(pricer, Candidates.of(vars(plan)), itemised=True))

    @classmethod
    def each_of(cls, pricer: Pricer, plans: Sequence[Plan]) -> Iterator["Placed"]:
        """Without their breakdowns, and so much faster than one by one."""
        for start in range(0, len(plans), _PRICED_AT_ONCE):
            batch = plans[start : start + _PRICED_AT_ONCE]
            columns = {key: [getattr(plan, key) for plan in batch] for key in CANDIDATE_KEYS}
            costs = costs_of(pricer, Candidates.of(columns))
            yield from (cls(pricer, plan, costs, row) for row, plan in enumerate(batch))

    @classmethod
    def assuming(cls, pricer: Pricer, plan: Plan, expert_imbalances: np.ndarray) -> list["Placed"]:
        """The plan under each load of its experts. The pricer's hardware may have a row for each too."""
        costs = costs_of(pricer, Candidates.assuming(plan, expert_imbalances), itemised=True)
        placed = [cls(pricer, plan, costs, row) for row in range(len(expert_imbalances))]
        for other in placed[1:]:
            other.__dict__["counts"] = placed[0].counts
        return placed

    @cached_property
    def pipeline(self) -> Pipeline:
        given = self.pricer.parts, self.pricer.profile, defers_weight_gradients(self.plan)
        return Pipeline(self.costs, self.candidate, self.plan.schedule, *given)

    @cached_property
    def counts(self) -> np.ndarray:
        """[rank, i, part, policy]: what each rank's i-th stage holds."""
        pricer, plan = self.pricer, self.plan
        types, policies = tuple(pricer.parts.of_layer.tolist()), pricer.policy_indexes(plan.recompute)
        layers = Layering(types, policies, len(pricer.policies)).by_rank(
            plan.schedule, np.array([plan.pp_split])
        )
        return with_ends(plan.schedule, np.arange(plan.pp_size), layers[0])

    @cached_property
    def rank_times_s(self) -> tuple[np.ndarray, np.ndarray]:
        return self.pipeline.times_s(self.counts)

    @property
    def step_time_s(self) -> float:
        return float(step_s(*self.rank_times_s))

    @cached_property
    def tensor_bytes(self) -> np.ndarray:
        """Each rank's peak."""
        return self.pipeline.tensor_bytes(np.arange(self.plan.pp_size), self.counts)

    @property
    def peak_memory_gib(self) -> float:
        return float(reserved_bytes(self.pricer, self.tensor_bytes.max())) / GIB

    @property
    def host_bytes(self) -> float:
        return float(self.costs.host_bytes[self.candidate])

    @property
    def fits(self) -> bool:
        has_host_room = self.host_bytes <= self.pricer.hardware.host_memory_bytes
        return bool(self.tensor_bytes.max() <= tensor_limit_bytes(self.pricer) and has_host_room)

    def time_items_s(self, rank: int) -> dict[str, float]:
        """These add up to the step. A rank's bubble is all the time that it waits, for a slower rank too."""
        costs, row, m, by_policy = (
            self.costs,
            self.candidate,
            self.pipeline.micro_batches,
            self.counts[rank].sum(0),
        )
        items = {name: m * (by_policy * cost[row]).sum() for name, cost in costs.micro_items_s.items()}
        sends = m * 2 * self.plan.pp_virtual_stages
        exposed = self.pricer.profile.exposed_send_share(self.plan.pp_virtual_stages)
        items |= {"pp": sends * costs.send_s[row] * exposed, "bubble": 0.0}
        for name, cost in costs.step_items_s.items():
            items[name] = items.get(name, 0.0) + by_policy.sum(1) @ cost[row]
        items["optimizer"] += costs.fixed_s[row]
        if self.plan.pp_size > 1:
            items["bubble"] = self.step_time_s - sum(items.values())
        return {name: float(value) for name, value in items.items()}

    def memory_items_bytes(self) -> dict[str, np.ndarray]:
        """By rank, at its peak, which comes as backward starts or as it ends."""
        pipeline, costs, row, held = self.pipeline, self.costs, self.candidate, self.counts.sum((1, 3))
        rank = np.arange(len(held))
        items = {name: held @ size[row] for name, size in costs.held_items_bytes.items()}
        items["gathered_weights"] += ((held > 0) * costs.gathered_bytes[row]).max(1)
        by_moment, starting = (
            pipeline.activation_bytes(rank, self.counts),
            pipeline.largest_starting_bytes(self.counts),
        )
        is_at_start = by_moment.max(1) + starting >= pipeline.final_bytes(held)
        absent = held @ costs.first_gradient_bytes[row]
        heads_in_flight = pipeline.in_flight[rank, by_moment.argmax(1), -1] * held[:, pipeline.parts.head]
        logits = heads_in_flight * costs.logit_bytes[row]
        items["gradients"] -= is_at_start * absent
        items["activations"] = is_at_start * (by_moment.max(1) - logits)
        items["logits"] = is_at_start * logits
        scratch = np.where(is_at_start, starting + absent, pipeline.final_bytes(held))
        items["buffers"] = pipeline.buffer_bytes(held) + scratch
        return items | {"allocator_slack": reserved_bytes(self.pricer, self.tensor_bytes) - self.tensor_bytes}
