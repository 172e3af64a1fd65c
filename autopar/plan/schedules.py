"""Pipeline schedules: where their stages lie, what they hold in flight, and what their bubbles cost."""

from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

import numpy as np

from autopar.hardware.collectives import Array
from autopar.options.parallelism import LOOPED, V_SHAPED

# A backward takes longer than a forward. The first figure is that excess as a share of both passes
# together, and the second is in units of a weight gradient's time.
_BACKWARD_EXCESS, _HALVES_EXCESS = 1 / 3, 1.3
# The share of the other ranks' waits that a V's first rank is spared, without and with deferred weight
# gradients. Both come from simulating PyTorch's action lists.
_SPARED, _SPARED_DEFERRING = 0.3, 0.55


@dataclass(frozen=True)
class Schedule:
    """A pipeline schedule on `ranks` ranks.

    For `fill_shares` and `spared_waits`, the name and the virtual stages may be arrays of candidates.
    """

    name: Array
    ranks: int
    virtual_stages: Array

    @cached_property
    def _is(self) -> dict[str, Array]:
        """By name, whether this is that zero-bubble schedule. It is cached, as comparing text is slow."""
        return {name: self.name == name for name in ("interleaved_zero_bubble", *V_SHAPED)}

    @cached_property
    def defers_weight_gradients(self) -> Array:
        return np.any(list(self._is.values()), axis=0)

    def take(self, rows: np.ndarray) -> "Schedule":
        taken = Schedule(self.name[rows], self.ranks, self.virtual_stages[rows])
        taken.__dict__["_is"] = {name: has_it[rows] for name, has_it in self._is.items()}
        return taken

    def at(self, row: int) -> "Schedule":
        """Return one candidate's schedule. Equal ones are one object, and so share cached properties."""
        return _shared_schedule(str(self.name[row]), self.ranks, int(self.virtual_stages[row]))

    @property
    def stages(self) -> int:
        return self.ranks * self.virtual_stages

    @property
    def stages_by_rank(self) -> np.ndarray:
        """The stages that each rank holds, as [rank, virtual stage]."""
        stages = np.arange(self.stages).reshape(self.virtual_stages, self.ranks).T
        if self.name in V_SHAPED:
            stages[:, 1] = stages[::-1, 1].copy()
        return stages

    @property
    def rank_of_stage(self) -> np.ndarray:
        return self.stages_by_rank.ravel().argsort() // self.virtual_stages

    @property
    def head_rank(self) -> int:
        return 0 if self.name in V_SHAPED else self.ranks - 1

    def fill_shares(self, micro_batches: Array, may_defer: bool = True) -> tuple[Array, Array]:
        """How much of a rank's work on one micro-batch the other ranks spend waiting.

        The first share is of forward and the input gradients, the second of the weight gradients,
        which zero-bubble schedules move into the waits.
        """
        p, v, m = self.ranks, self.virtual_stages, micro_batches
        # With fewer micro-batches than ranks, each virtual stage of a looped pipeline drains before the next.
        share = (1 + np.maximum(p - m, 0) * (v - 1) / max(p - 1, 1)) / v
        each = 1 / (max(p - 1, 1) * v)  # one stage's work, spread over the ranks that wait
        filled, is_zbv = np.minimum(m, p) - 1, self._is["zbv"]
        # The V orders expect a forward and half a backward to be equally long, and stall on a whole one.
        stalls = is_zbv * filled + self._is["dualpipev"] * max(p - 2, 0)
        whole_share = share + stalls * each * _BACKWARD_EXCESS
        # zbv starts to hide weight gradients only once it has more micro-batches than ranks. With
        # twice as many its slowest rank seldom waits a whole turn, which the lower limit allows for.
        early = is_zbv * np.maximum(_HALVES_EXCESS * filled - 2 * np.maximum(m - p, 0), -filled / 2)
        between_stages = self._is["interleaved_zero_bubble"] * (v - 1) * np.clip(p - m, 0, m)
        defers = self.defers_weight_gradients & may_defer
        weight_share = (early - filled - between_stages) * each
        return np.where(defers, share, whole_share), np.where(defers, weight_share, whole_share)

    def spared_waits(self, micro_batches: Array, may_defer: bool = True) -> Array:
        """How many ranks' waits the first rank is spared: in a V it has work while the pipeline fills."""
        p, m = self.ranks, micro_batches
        share = np.where(may_defer & (m >= 2 * p), _SPARED_DEFERRING, _SPARED * (m >= p))
        return (self._is["zbv"] | self._is["dualpipev"]) * share * (p - 1)

    def in_flight(self, micro_batches: int, extra_forwards: int = 0) -> np.ndarray:
        """Count the micro-batches whose activations are alive, as [rank, moment, virtual stage].

        The moments are those at which a rank's memory may peak.

        A looped schedule may warm up with `extra_forwards`, so as to run a forward beside each backward.
        """
        return _in_flight(self, micro_batches, extra_forwards)


_shared_schedule = cache(Schedule)


def micro_batches_per_round(ranks: Array, micro_batches: Array) -> Array:
    return micro_batches // np.maximum(micro_batches // ranks, 1)


@lru_cache(maxsize=1024)
def _in_flight(schedule: Schedule, m: int, extra_forwards: int) -> np.ndarray:
    p, rank = schedule.ranks, np.arange(schedule.ranks)
    if schedule.name in LOOPED:
        return _looped_in_flight(schedule, m, extra_forwards)
    if schedule.name == "zbv":
        moments = [[2 * p - rank - 1, rank + 1], [2 * p - rank, rank]]
    elif schedule.name == "dualpipev":
        moments = [[2 * p - rank, rank + 1]]
    else:
        moments = [[np.full(p, m) if schedule.name == "gpipe" and p > 1 else p - rank]]
    return np.minimum(np.array(moments).transpose(2, 0, 1), m).astype(float)


def _looped_in_flight(schedule: Schedule, m: int, extra_forwards: int) -> np.ndarray:
    p, v = schedule.ranks, schedule.virtual_stages
    rank, stage = np.arange(p)[:, None], np.arange(v)
    size = int(micro_batches_per_round(p, m))
    is_zero_bubble = schedule.defers_weight_gradients
    # After the warm-up, each forward is followed by the backward that frees an older one.
    warm_up = (v - 1) * size + (p - 1 + 0 * rank if is_zero_bubble else 2 * (p - 1 - rank))
    ahead = np.minimum(warm_up + extra_forwards + 1, m * v)
    # The counts change course only where forwards or backwards move to another stage.
    turns = np.arange(v + 1) * size
    freed = np.minimum(np.concatenate([turns + 0 * rank, turns + -ahead % size], axis=1), m * v - ahead)

    def done(actions: np.ndarray, position: np.ndarray) -> np.ndarray:
        rounds, rest = np.divmod(actions[..., None], v * size)
        return rounds * size + np.clip(rest - position * size, 0, size)

    alive = done(freed + ahead, stage) - done(freed, v - 1 - stage)
    # As np.unique along the moments, which is many times slower.
    distinct = {moment.tobytes(): index for index, moment in enumerate(alive.swapaxes(0, 1).astype(">i8"))}
    return alive.take([distinct[key] for key in sorted(distinct)], 1).astype(float)


def even_split(layers: int, stages: int) -> tuple[int, ...]:
    """Split the layers evenly. The stages that get fewer are the last, the first, then the later ones."""
    size, shorter = -(-layers // stages), -layers % stages
    order = [stages - 1, 0, *range(stages - 2, 0, -1)][:shorter]
    sizes = np.full(stages, size)
    sizes[order] -= 1
    return tuple(sizes.tolist())
