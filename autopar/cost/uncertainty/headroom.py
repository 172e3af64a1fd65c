"""The memory that a plan must leave free to fit with a given chance."""

from dataclasses import dataclass, replace

import numpy as np

from autopar.cost.part_costs import Costs
from autopar.cost.terms import Pricer
from autopar.cost.uncertainty.evidence import NEAREST_ENGINE, MemoryErrors, score_of, shipped_evidence
from autopar.hardware.collectives import Array

# No published run states its routing, so this standard deviation of a MoE layer's activations under ep is
# assumed: the busiest rank's load varies by 15%, and about two thirds of the layer's bytes follow it.
ROUTING_SPREAD = 0.1
# Of what the context, the collectives and the kernels hold outside the allocator, over the device's reserve.
RESERVE_SPREAD = 0.25
# A calibration states one spread, of the whole peak. The items share it as those of the published runs do.
_CALIBRATED_WEIGHTS = (0.6, 1.3, 2.0, 2.0)
# A few runs cannot rule out a plan that behaves unlike them, so one in ten gets a wider spread.
_CALIBRATED_MIXTURE = ((0.9, 0.0, 1.0), (0.1, 0.0, 2.0))
_LEAST_SCALE = 0.05
UNKNOWN_HOST_CHANCE = 0.5  # Of a plan that needs more host memory than an unknown machine is sure to have.


def host_limit_bytes(pricer: Pricer, chance: float) -> float:
    """The most that a plan with this chance of fitting may offload to a node."""
    hardware = pricer.hardware
    return hardware.sure_host_bytes if chance > UNKNOWN_HOST_CHANCE else hardware.host_memory_bytes


def memory_errors(pricer: Pricer) -> MemoryErrors:
    if spread := pricer.hardware.memory_spread:
        return MemoryErrors(tuple(spread * weight for weight in _CALIBRATED_WEIGHTS), _CALIBRATED_MIXTURE)
    known, engine = shipped_evidence().memory, pricer.workload.engine
    errors = known.get(engine.name) or known[NEAREST_ENGINE[engine.name]]
    # The mixture's second part is of trainers that differ from the engine as priced, which our own cannot.
    return errors if engine.is_external else replace(errors, mixture=((1.0, *errors.mixture[0][1:]),))


@dataclass(frozen=True)
class Headroom:
    """What each item of memory is multiplied by. A figure is a number, or has one for each candidate."""

    states: Array = 1.0
    activations: Array = 1.0
    logits: Array = 1.0
    buffers: Array = 1.0
    routed: Array = 1.0  # For the activations of a MoE layer under ep, in place of `activations`.
    reserve_bytes: Array = 0.0  # This is taken off the limit.

    @classmethod
    def at_score(cls, pricer: Pricer, score: Array) -> "Headroom":
        """Return the headroom for an error that lies `score` standard deviations above the median."""
        errors = memory_errors(pricer)
        deviation, usual = errors.deviation(score), errors.deviation(0.0)
        scales: list[Array] = [1 + weight * deviation for weight in errors.weights]
        # Routing does not depend on the other errors, so the two add as squares.
        weight = errors.weights[1]
        combined = np.sign(score) * np.hypot(weight * (deviation - usual), ROUTING_SPREAD * score)
        scales.append(1 + weight * usual + combined)
        reserve_bytes = RESERVE_SPREAD * score * pricer.hardware.reserved_bytes
        states, activations, logits, buffers, routed = np.maximum(scales, _LEAST_SCALE)
        return cls(states, activations, logits, buffers, routed, reserve_bytes)

    @classmethod
    def for_chance(cls, pricer: Pricer, chance: float) -> "Headroom":
        """Return the headroom for this chance of fitting. It never makes an item smaller than estimated."""
        found, plain = vars(cls.at_score(pricer, score_of(chance))), vars(cls())
        return cls(**{name: max(float(found[name]), plain[name]) for name in plain})

    def added_to(self, pricer: Pricer, costs: Costs, ep_size: Array) -> Costs:
        """Scale the costs' memory. `ep_size` is a number, or a column with a row for each candidate."""
        parts = pricer.parts
        states, activations, logits, buffers, routed = (
            np.reshape(scale, (-1, 1))
            for scale in (self.states, self.activations, self.logits, self.buffers, self.routed)
        )
        is_routed = parts.has_experts & (np.reshape(ep_size, (-1, 1)) > 1)
        kept = np.where(parts.is_head, logits, np.where(is_routed, routed, activations))
        # The head's scratch space is that of the loss, and a MoE layer's grows with its tokens.
        scratch = np.where(parts.is_head, logits, np.where(is_routed, np.maximum(routed, buffers), buffers))
        return replace(
            costs,
            held_items_bytes={name: states * size for name, size in costs.held_items_bytes.items()},
            first_gradient_bytes=states * costs.first_gradient_bytes,
            activation_bytes=kept[..., None] * costs.activation_bytes,
            boundary_bytes=activations[:, 0] * costs.boundary_bytes,
            gathered_bytes=buffers * costs.gathered_bytes,
            backward_bytes=scratch[..., None] * costs.backward_bytes,
            final_bytes=buffers * costs.final_bytes,
        )


NO_HEADROOM = Headroom()
