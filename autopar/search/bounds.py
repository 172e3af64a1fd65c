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
    lightest, heaviest = modes
    ranks, totals, kinds = schedules.ranks, parts.totals, parts.layer_kinds
    m, send_s = units.micro_batches[rows, None], units.send_s[rows, None]
    micro_s, weight_s, once_s = (
        units.micro_s[rows, :, lightest],
        units.weight_grad_s[rows],
        units.step_s[rows],
    )
    held, sizes = units.held_bytes[rows], units.activation_bytes[rows]
    shares = schedules.fill_shares(m)

    def times_s(counts: np.ndarray, extra_s: Array = 0.0) -> tuple[Array, Array]:
        sums = (figure @ counts[:, None] for figure in (micro_s, weight_s, once_s))
        micro, weight, once = sums
        return rank_times_s(
            schedules, shares, engine, m, micro + extra_s, weight, once + units.fixed_s[rows, None], send_s
        )

    # The average rank. Each of its stages holds at least `fewest` micro-batches at once.
    fewest = schedules.fewest_in_flight(m)
    each = m if engine.keeps_pipeline_buffers else 1
    buffers = 2 * (schedules.virtual_stages - 1 / ranks) * each * units.boundary_bytes[rows, None]
    lasting = held @ totals[:, None] / ranks + buffers
    absent = units.first_gradient_bytes[rows] @ totals[:, None] / ranks
    final = units.final_bytes[rows].max(1, keepdims=True) / ranks
    if ranks == 1:
        lasting = lasting + units.gathered_bytes[rows].max(1, keepdims=True)
    scratch = units.backward_bytes[rows, :, lightest].max(1, keepdims=True) / ranks
    kept, least_kept = (fewest * (sizes[..., mode] @ totals[:, None]) / ranks for mode in modes)
    tensor_bytes = lasting + np.maximum(least_kept + scratch - absent, final)
    excess = lasting + kept + scratch - absent - limit_bytes
    saves = sizes[:, :kinds, lightest, None] - sizes[:, :kinds, lightest : heaviest + 1]
    costs_s = units.micro_s[rows, :kinds, lightest : heaviest + 1] - micro_s[:, :kinds, None]
    s_per_byte = np.divide(costs_s, saves, out=np.full(saves.shape, 1e9), where=saves > 0).min((1, 2))[
        :, None
    ]
    own_s, wait_s = times_s(totals / ranks, s_per_byte * np.maximum(excess, 0) / fewest)

    # Layers are whole: the head's rank takes what the others leave, unless one takes a layer more.
    main = np.eye(parts.count)[totals[:kinds].argmax()]
    layers = totals @ main
    most = np.ceil(layers / ranks)
    with_head = np.eye(parts.count)[parts.head] + main * max(layers - most * (ranks - 1), 0)
    crowded_s = np.minimum(times_s(with_head)[0], times_s(main * (most + 1))[0])
    own_s = np.maximum(own_s, np.maximum(times_s(main * most)[0], crowded_s))
    tensor_bytes = np.maximum(tensor_bytes, held @ main[:, None] * most)
    return Bounds(np.where(tensor_bytes <= limit_bytes, own_s + ranks * wait_s, np.inf), tensor_bytes)
