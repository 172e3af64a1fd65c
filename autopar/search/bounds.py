"""Lower bounds on the step time and memory of every plan at a point under a schedule."""

from dataclasses import dataclass

import numpy as np

from autopar.cost.parts import Parts
from autopar.cost.ranks import rank_times_s
from autopar.cost.units import UnitCosts
from autopar.hardware.collectives import Array
from autopar.plan.engines import Engine
from autopar.plan.schedules import Schedule


@dataclass(frozen=True)
class Bounds:
    """[points, schedules]"""

    time_s: np.ndarray  # infinite where nothing can fit
    tensor_bytes: np.ndarray


def bounds(
    units: UnitCosts,
    rows: np.ndarray,
    schedules: Schedule,
    parts: Parts,
    engine: Engine,
    modes: tuple[int, int],
    limit_bytes: float,
) -> Bounds:
    """`modes` are the lightest and the heaviest recomputation that a layer may have."""
    tensor_bytes, kept_bytes = _tensor_bytes(units, rows, schedules, parts, engine, modes)
    may_fit = tensor_bytes <= limit_bytes
    hopeful = may_fit.any(1)
    rows, time_s = rows[hopeful], np.full(may_fit.shape, np.inf)
    excess_bytes = np.maximum(kept_bytes[hopeful] - limit_bytes, 0)
    fewest = schedules.fewest_in_flight(units.micro_batches[rows, None])
    extra_s = _least_s_per_byte(units, rows, parts, modes) * excess_bytes / fewest
    time_s[hopeful] = _time_s(units, rows, schedules, parts, engine, modes[0], extra_s)
    return Bounds(np.where(may_fit, time_s, np.inf), tensor_bytes)


def _commonest(parts: Parts, ranks: int) -> tuple[np.ndarray, float]:
    """The commonest kind as counts of parts, and how many of it some rank must hold."""
    main = np.eye(parts.count)[parts.totals[: parts.layer_kinds].argmax()]
    return main, np.ceil(parts.totals @ main / ranks)


def _tensor_bytes(
    units: UnitCosts,
    rows: np.ndarray,
    schedules: Schedule,
    parts: Parts,
    engine: Engine,
    modes: tuple[int, int],
) -> tuple[np.ndarray, np.ndarray]:
    """The least that the fullest rank needs, and what the average one needs under the lightest mode."""
    ranks, share = schedules.ranks, parts.totals[:, None] / schedules.ranks
    m, held, sizes = units.micro_batches[rows, None], units.held_bytes[rows], units.activation_bytes[rows]
    each = m if engine.keeps_pipeline_buffers else 1
    buffers = 2 * (schedules.virtual_stages - 1 / ranks) * each * units.boundary_bytes[rows, None]
    lasting = held @ share + buffers
    if ranks == 1:
        lasting = lasting + units.gathered_bytes[rows].max(1, keepdims=True)
    scratch = units.backward_bytes[rows, :, modes[0]].max(1, keepdims=True) / ranks
    beside = scratch - units.first_gradient_bytes[rows] @ share
    final = units.final_bytes[rows].max(1, keepdims=True) / ranks
    fewest = schedules.fewest_in_flight(m)
    kept, least_kept = (fewest * (sizes[..., mode] @ share) for mode in modes)
    main, most = _commonest(parts, ranks)
    least = np.maximum(lasting + np.maximum(least_kept + beside, final), held @ main[:, None] * most)
    return least, lasting + kept + beside


def _least_s_per_byte(units: UnitCosts, rows: np.ndarray, parts: Parts, modes: tuple[int, int]) -> np.ndarray:
    chosen = rows, slice(parts.layer_kinds), slice(modes[0], modes[1] + 1)
    sizes, times_s = units.activation_bytes[chosen], units.micro_s[chosen]
    saves, costs_s = sizes[..., :1] - sizes, times_s - times_s[..., :1]
    return np.divide(costs_s, saves, out=np.full(saves.shape, 1e9), where=saves > 0).min((1, 2))[:, None]


def _time_s(
    units: UnitCosts,
    rows: np.ndarray,
    schedules: Schedule,
    parts: Parts,
    engine: Engine,
    mode: int,
    recompute_s: Array,
) -> np.ndarray:
    """`recompute_s` is the least that the average rank adds to each micro-batch in order to fit."""
    ranks, m = schedules.ranks, units.micro_batches[rows, None]
    figures = units.micro_s[rows, :, mode], units.weight_grad_s[rows], units.step_s[rows]
    shares, fixed_s, send_s = schedules.fill_shares(m), units.fixed_s[rows, None], units.send_s[rows, None]

    def times_s(counts: np.ndarray, extra_s: Array = 0.0) -> tuple[Array, Array]:
        micro_s, weight_s, once_s = (figure @ counts[:, None] for figure in figures)
        return rank_times_s(
            schedules, shares, engine, m, micro_s + extra_s, weight_s, once_s + fixed_s, send_s
        )

    own_s, wait_s = times_s(parts.totals / ranks, recompute_s)
    # Layers are whole: the head's rank takes what the others leave, unless one takes a layer more.
    main, most = _commonest(parts, ranks)
    with_head = np.eye(parts.count)[parts.head] + main * max(parts.totals @ main - most * (ranks - 1), 0)
    crowded_s = np.minimum(times_s(with_head)[0], times_s(main * (most + 1))[0])
    return np.maximum(own_s, np.maximum(times_s(main * most)[0], crowded_s)) + ranks * wait_s
