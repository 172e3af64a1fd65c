"""From unit costs to each pipeline rank's time and memory, and from those to the step."""

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np

from autopar.cost.parts import MODES, Parts
from autopar.cost.units import UnitCosts
from autopar.hardware.collectives import Array
from autopar.plan.engines import Engine
from autopar.plan.schedules import LOOPED, V_SHAPED, Schedule

LAP_STALL = 0.7  # of that excess; micro-batches that wait between the ranks absorb the rest
UNEVEN_LAP_STALL = 0.25  # of a rank's longest stage over its mean, as PyTorch's action lists simulate


@dataclass(frozen=True)
class Pipeline:
    """One point under one schedule. Its methods price rows of ranks, from any number of rival plans.

    A row is a `rank` and its `counts[i, part, mode]`: how many of each unit its i-th stage holds.
    """

    units: UnitCosts
    point: Any  # an index into `units`
    schedule: Schedule
    parts: Parts
    engine: Engine
    may_defer: bool = True  # weight gradients, which only a plan without recomputation does

    @cached_property
    def micro_batches(self) -> Any:
        return int(self.units.micro_batches[self.point])

    @cached_property
    def in_flight(self) -> np.ndarray:
        return self.schedule.in_flight(self.micro_batches)

    @cached_property
    def fill_shares(self) -> tuple[Array, Array]:
        return self.schedule.fill_shares(self.micro_batches, self.may_defer)

    def times_s(self, counts: np.ndarray, extra_s: Array = 0.0) -> tuple[np.ndarray, np.ndarray]:
        """Each rank's own time, and the time that it makes every rank wait; see `step_s`."""
        units, point = self.units, self.point
        held = counts.sum(1)
        parts = held.sum(2)
        own_s, wait_s = rank_times_s(
            self.schedule,
            self.fill_shares,
            self.engine,
            self.micro_batches,
            held.reshape(len(held), self.parts.count * MODES) @ _by_unit(units.micro_s[point]) + extra_s,
            parts @ units.weight_grad_s[point].T,
            parts @ units.step_s[point].T + units.fixed_s[point],
            units.send_s[point],
        )
        stall_s = self._stall_s(counts) if self.schedule.name in LOOPED else 0.0
        if self.schedule.name in V_SHAPED:
            own_s = own_s - np.multiply.outer(parts[:, self.parts.head], self._spared_s)
        if self.schedule.name == "interleaved_zero_bubble":
            wait_s = wait_s + self._uneven_laps_s(counts)
        return own_s - stall_s, wait_s + stall_s

    def _uneven_laps_s(self, counts: np.ndarray) -> np.ndarray:
        """No micro-batch waits between its ranks, so each round stalls where a long lap meets a short one."""
        stages_s = counts.sum(3) @ self.units.micro_s[self.point, :, 0].T
        rounds = np.maximum(self.micro_batches // self.schedule.ranks, 1)
        return UNEVEN_LAP_STALL * rounds * (stages_s.max(1) - stages_s.mean(1))

    @cached_property
    def _spared_s(self) -> Array:
        """By the rank with the head. It goes by a usual rank's wait, so no split can raise it."""
        units, point, usual = self.units, self.point, self.parts.totals / self.schedule.ranks
        work_s = units.micro_s[point, :, 0] @ usual, units.weight_grad_s[point] @ usual
        m, send_s = self.micro_batches, units.send_s[point]
        wait_s = rank_times_s(self.schedule, self.fill_shares, self.engine, m, *work_s, 0.0, send_s)[1]
        return self.schedule.spared_waits(m, self.may_defer) * np.maximum(wait_s, 0)

    def _stall_s(self, counts: np.ndarray) -> np.ndarray:
        """Looped ranks keep step lap by lap, so all wait where the head's stage is longer than the rest."""
        parts, plain_s = self.parts, self.units.micro_s[self.point, :, 0]
        layers = len(parts.of_layer)
        usual_s = (
            -(-layers // self.schedule.stages)
            * (parts.totals * plain_s)[..., : parts.layer_kinds].sum(-1)
            / layers
        )
        last = counts[:, -1].sum(2)
        stalls = np.multiply.outer(last[:, parts.head], LAP_STALL * self.micro_batches)
        return stalls * np.maximum(last @ plain_s.T - usual_s, 0)

    def _stage_bytes(self, counts: np.ndarray) -> np.ndarray:
        """[row, i], for each micro-batch in flight"""
        sizes = _by_unit(self.units.activation_bytes[self.point])
        by_stage = counts.reshape(*counts.shape[:2], len(sizes)) @ sizes
        if self.schedule.ranks > 1:
            by_stage = by_stage + self.engine.boundaries_in_flight * self.units.boundary_bytes[self.point]
        return by_stage

    def activation_bytes(self, rank: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """[row, moment]"""
        return (self.in_flight[rank] @ self._stage_bytes(counts)[..., None])[..., 0]

    def lasting_bytes(self, parts: np.ndarray) -> np.ndarray:
        """What a rank that has `parts[row, part]` holds all through the step."""
        gathered = _largest(parts, self.units.gathered_bytes[self.point, None])
        return parts @ self.units.held_bytes[self.point].T + gathered + self.buffer_bytes(parts)

    def buffer_bytes(self, parts: np.ndarray) -> np.ndarray:
        boundaries = 2 * self.schedule.virtual_stages - parts[:, self.parts.embedding :].sum(1)
        each = self.micro_batches if self.engine.keeps_pipeline_buffers else 1
        return np.multiply.outer(boundaries, each * self.units.boundary_bytes[self.point])

    def beside_activations_bytes(self, parts: np.ndarray, heaviest_mode: Array) -> np.ndarray:
        """What is added to the lasting bytes and the activations when backward starts."""
        by_mode = self.units.backward_bytes[self.point].swapaxes(-1, -2)
        scratch = _largest(parts, by_mode[..., heaviest_mode, :])
        return scratch - parts @ self.units.first_gradient_bytes[self.point].T

    def final_bytes(self, parts: np.ndarray) -> np.ndarray:
        """What is added to the lasting bytes when backward ends."""
        return _largest(parts, self.units.final_bytes[self.point, None])

    def tensor_bytes(self, rank: np.ndarray, counts: np.ndarray) -> np.ndarray:
        parts = counts.sum((1, 3))
        activations = self.activation_bytes(rank, counts).max(1)
        at_start = activations + self.beside_activations_bytes(parts, heaviest_mode(counts))
        return self.lasting_bytes(parts) + np.maximum(at_start, self.final_bytes(parts))


class Pipelines(Pipeline):
    """With an array for `point`. Each figure gains a last axis, of points."""

    @cached_property
    def micro_batches(self) -> Any:
        return self.units.micro_batches[self.point]

    def activation_bytes(self, rank: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Only each point's fullest moment, since points differ in their moments."""
        by_stage, most = self._stage_bytes(counts), np.empty((len(rank), 1, len(self.point)))
        for count in set(self.micro_batches.tolist()):
            same = self.micro_batches == count
            most[:, 0, same] = (self.schedule.in_flight(int(count))[rank] @ by_stage[..., same]).max(1)
        return most


def _by_unit(figures: np.ndarray) -> np.ndarray:
    return figures.reshape(*figures.shape[:-2], -1).T


def _largest(parts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Among the parts that each row has."""
    # NumPy's own max is many times slower along so short an axis.
    return reduce(np.maximum, ((parts[:, p] > 0) * sizes[..., p] for p in range(parts.shape[1]))).T


def heaviest_mode(counts: np.ndarray) -> np.ndarray:
    return ((counts.sum((1, 2)) > 0) * np.arange(MODES)).max(1)


def rank_times_s(
    schedule: Schedule,
    fill_shares: tuple[Array, Array],
    engine: Engine,
    micro_batches: Array,
    micro_s: Array,
    weight_grad_s: Array,
    once_s: Array,
    send_s: Array,
) -> tuple[Array, Array]:
    """For a rank whose stages take `micro_s` on one micro-batch, `weight_grad_s` of it for weights."""
    share, weight_share = fill_shares
    sends_s = 2 * schedule.virtual_stages * send_s
    busy_s = micro_s + sends_s * (1 - engine.pp_overlap)
    wait_s = share * (micro_s - weight_grad_s + sends_s) + weight_share * weight_grad_s
    return micro_batches * busy_s + once_s - wait_s, wait_s


def step_s(own_s: np.ndarray, wait_s: np.ndarray) -> np.ndarray:
    """The slowest rank's work, and its wait for all the others to fill and drain the pipeline."""
    return own_s.max(-1) + wait_s.sum(-1)


def layers_by_rank(
    schedule: Schedule, splits: np.ndarray, layer_units: np.ndarray, unit_count: int
) -> np.ndarray:
    """[split, rank, i, unit], from `splits[split, stage]`."""
    before = np.zeros((len(layer_units) + 1, unit_count))
    before[np.arange(1, len(before)), layer_units] = 1
    before = before.cumsum(0)
    ends = splits.cumsum(1)
    return (before[ends] - before[ends - splits])[:, schedule.stages_by_rank]


def with_ends(schedule: Schedule, rank: np.ndarray, layers: np.ndarray) -> np.ndarray:
    """The counts of ranks that hold `layers[row, i, unit]`, and the embedding and the head where they lie."""
    counts = np.zeros((*layers.shape[:2], layers.shape[2] // MODES + 2, MODES))
    counts[:, :, :-2] = layers.reshape(*layers.shape[:2], -1, MODES)
    counts[:, 0, -2, 0] = rank == 0
    counts[:, -1, -1, 0] = rank == schedule.head_rank
    return counts
