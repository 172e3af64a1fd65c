"""From the costs of the parts to each pipeline rank's time and memory, and from those to the step."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from autopar.cost.engines import CostProfile
from autopar.cost.part_costs import Costs
from autopar.cost.parts import Parts
from autopar.hardware.collectives import Array
from autopar.options.parallelism import LOOPED, V_SHAPED
from autopar.plan.schedules import Schedule

# Both are shares that PyTorch's own action lists show when they are simulated.
HEAD_STALL = (
    0.7  # Of the time by which the head's stage exceeds a usual one. Waiting micro-batches absorb the rest.
)
UNEVEN_STAGE_STALL = 0.25  # Of the time by which a rank's longest stage exceeds its mean.

_fill_shares = lru_cache(maxsize=4096)(Schedule.fill_shares)


@dataclass(frozen=True)
class Pipeline:
    """One candidate under one schedule. Its methods price rows of ranks, which may come from different plans.

    A row is a `rank` and its `counts[i, part, policy]`: how many layers of each part its i-th stage holds
    under each recompute policy. `held[row, part]` is the same, summed over the stages and the policies.
    """

    costs: Costs
    candidate: Any  # An index into `costs`.
    schedule: Schedule
    parts: Parts
    profile: CostProfile
    may_defer: bool = True  # Whether weight gradients may wait, as they do only without recomputation.

    @cached_property
    def micro_batches(self) -> Any:
        return int(self.costs.micro_batches[self.candidate])

    @cached_property
    def in_flight(self) -> np.ndarray:
        return self.schedule.in_flight(self.micro_batches, int(self.costs.extra_forwards[self.candidate]))

    @cached_property
    def fill_shares(self) -> tuple[Array, Array]:
        return _fill_shares(self.schedule, self.micro_batches, self.may_defer)

    def times_s(self, counts: np.ndarray, extra_s: Array = 0.0) -> tuple[np.ndarray, np.ndarray]:
        """Each rank's own time, and the time for which it makes every rank wait. See `step_s`."""
        costs, candidate = self.costs, self.candidate
        by_policy, micro_s = counts.sum(1), _flattened(costs.micro_s[candidate])
        held = by_policy.sum(2)
        own_s, wait_s = rank_times_s(
            self.schedule,
            self.fill_shares,
            self.profile,
            self.micro_batches,
            by_policy.reshape(len(held), len(micro_s)) @ micro_s + extra_s,
            held @ costs.weight_grad_s[candidate].T,
            held @ costs.step_s[candidate].T + costs.fixed_s[candidate],
            costs.send_s[candidate],
        )
        stall_s = self._head_stall_s(counts) if self.schedule.name in LOOPED else 0.0
        if self.schedule.name in V_SHAPED:
            own_s = own_s - np.multiply.outer(held[:, self.parts.head], self._spared_s)
        if self.schedule.name == "interleaved_zero_bubble":
            wait_s = wait_s + self._uneven_stages_s(counts)
        return own_s - stall_s, wait_s + stall_s

    def _uneven_stages_s(self, counts: np.ndarray) -> np.ndarray:
        """No micro-batches queue between ranks here, so each round stalls on a rank's longest stage."""
        stages_s = counts.sum(3) @ self.costs.micro_s[self.candidate, :, 0].T
        rounds = np.maximum(self.micro_batches // self.schedule.ranks, 1)
        return UNEVEN_STAGE_STALL * rounds * (stages_s.max(1) - stages_s.mean(1))

    @cached_property
    def _spared_s(self) -> Array:
        """What the first rank of a V gains: it also holds the head, so has work while the pipeline fills.

        It is computed from an average rank's wait, so that the search cannot raise it by choosing a split.
        """
        costs, candidate, average = self.costs, self.candidate, self.parts.totals / self.schedule.ranks
        work_s = costs.micro_s[candidate, :, 0] @ average, costs.weight_grad_s[candidate] @ average
        m, send_s = self.micro_batches, costs.send_s[candidate]
        wait_s = rank_times_s(self.schedule, self.fill_shares, self.profile, m, *work_s, 0.0, send_s)[1]
        return self.schedule.spared_waits(m, self.may_defer) * np.maximum(wait_s, 0)

    def _head_stall_s(self, counts: np.ndarray) -> np.ndarray:
        """Interleaved ranks change virtual stages together, so all wait for a long last stage."""
        parts, plain_s = self.parts, self.costs.micro_s[self.candidate, :, 0]
        layers = len(parts.of_layer)
        mean_layer_s = (parts.totals * plain_s)[..., : parts.layer_types].sum(-1) / layers
        last = counts[:, -1].sum(2)
        stalls = np.multiply.outer(last[:, parts.head], HEAD_STALL * self.micro_batches)
        return stalls * np.maximum(last @ plain_s.T - -(-layers // self.schedule.stages) * mean_layer_s, 0)

    def _stage_bytes(self, counts: np.ndarray) -> np.ndarray:
        """[row, i]: what one micro-batch in flight holds in each of a rank's stages."""
        sizes = _flattened(self.costs.activation_bytes[self.candidate])
        by_stage = counts.reshape(*counts.shape[:2], len(sizes)) @ sizes
        if self.schedule.ranks > 1:
            by_stage = (
                by_stage + self.profile.boundaries_in_flight * self.costs.boundary_bytes[self.candidate]
            )
        return by_stage

    def activation_bytes(self, rank: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """[row, moment], for each moment of the schedule at which the rank may peak."""
        return (self.in_flight[rank] @ self._stage_bytes(counts)[..., None])[..., 0]

    def lasting_bytes(self, held: np.ndarray) -> np.ndarray:
        """What a rank holds all through the step."""
        gathered = _largest(held, self.costs.gathered_bytes[self.candidate])
        return held @ self.costs.held_bytes[self.candidate].T + gathered + self.buffer_bytes(held)

    def buffer_bytes(self, held: np.ndarray) -> np.ndarray:
        """For receiving each stage's input and its output's gradient. The two ends of the model need none."""
        boundaries = 2 * self.schedule.virtual_stages - held[:, self.parts.embedding :].sum(1)
        each = self.micro_batches if self.profile.keeps_pipeline_buffers else 1
        return np.multiply.outer(boundaries, each * self.costs.boundary_bytes[self.candidate])

    def starting_bytes(self, held: np.ndarray, policy: int) -> np.ndarray:
        """What a rank with this policy needs as backward starts, beyond lasting bytes and activations."""
        scratch = _largest(held, self.costs.backward_bytes[self.candidate, :, policy])
        return scratch - held @ self.costs.first_gradient_bytes[self.candidate].T

    def starting_bytes_by_policy(self, held: np.ndarray, policies: list[int]) -> np.ndarray:
        """`starting_bytes` as [row, policy], for a single candidate."""
        scratch = _largest(held, self.costs.backward_bytes[self.candidate].T[policies])
        return scratch - (held @ self.costs.first_gradient_bytes[self.candidate])[:, None]

    def largest_starting_bytes(self, counts: np.ndarray) -> np.ndarray:
        """Among the policies that each rank uses."""
        held, is_used = counts.sum((1, 3)), counts.sum((1, 2)) > 0
        most = self.starting_bytes(held, 0)
        for policy in (np.flatnonzero(is_used[:, 1:].any(0)) + 1).tolist():
            rows = is_used[:, policy]
            most[rows] = np.maximum(most, self.starting_bytes(held, policy))[rows]
        return most

    def final_bytes(self, held: np.ndarray) -> np.ndarray:
        """What is added to the lasting bytes as backward ends."""
        return _largest(held, self.costs.final_bytes[self.candidate])

    def tensor_bytes(self, rank: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The rank's peak."""
        held = counts.sum((1, 3))
        at_start = self.activation_bytes(rank, counts).max(1) + self.largest_starting_bytes(counts)
        return self.lasting_bytes(held) + np.maximum(at_start, self.final_bytes(held))


class Pipelines(Pipeline):
    """With an array of indexes for `candidate`. Each figure gains a last axis, of candidates."""

    @cached_property
    def micro_batches(self) -> Any:
        return self.costs.micro_batches[self.candidate]

    @cached_property
    def fill_shares(self) -> tuple[Array, Array]:
        return self.schedule.fill_shares(self.micro_batches, self.may_defer)

    def activation_bytes(self, rank: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Only each candidate's fullest moment, since the candidates differ in their moments."""
        by_stage, most = self._stage_bytes(counts), np.empty((len(rank), 1, len(self.candidate)))
        extras = self.costs.extra_forwards[self.candidate]
        for count, extra in set(zip(self.micro_batches.tolist(), extras.tolist(), strict=True)):
            same = (self.micro_batches == count) & (extras == extra)
            in_flight = self.schedule.in_flight(int(count), int(extra))
            most[:, 0, same] = (in_flight[rank] @ by_stage[..., same]).max(1)
        return most


def _flattened(figures: np.ndarray) -> np.ndarray:
    """[part x policy], or [part x policy, candidate]."""
    return figures.reshape(*figures.shape[:-2], -1).T


def _largest(held: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The largest size among the parts that each row holds."""
    # The parts go second to last, as NumPy's max is many times slower along a short last axis.
    return (np.ascontiguousarray(held.T > 0) * sizes[..., None]).max(-2).T


def rank_times_s(
    schedule: Schedule,
    fill_shares: tuple[Array, Array],
    profile: CostProfile,
    micro_batches: Array,
    micro_s: Array,
    weight_grad_s: Array,
    once_s: Array,
    send_s: Array,
) -> tuple[Array, Array]:
    """The two times of a rank whose micro-batch takes `micro_s`, `weight_grad_s` of it for weights."""
    share, weight_share = fill_shares
    sends_s = 2 * schedule.virtual_stages * send_s
    busy_s = micro_s + sends_s * profile.exposed_send_share(schedule.virtual_stages)
    wait_s = share * (micro_s - weight_grad_s + sends_s) + weight_share * weight_grad_s
    return micro_batches * busy_s + once_s - wait_s, wait_s


def step_s(own_s: np.ndarray, wait_s: np.ndarray) -> np.ndarray:
    """The slowest rank's work, and its wait for all the others to fill and drain the pipeline."""
    return own_s.max(-1) + wait_s.sum(-1)
