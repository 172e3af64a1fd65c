"""What tp, cp and ep move for one micro-batch of each part, less what hides behind its work."""

from dataclasses import dataclass, replace

import numpy as np

from autopar.cost.candidates import Candidates
from autopar.cost.communication.expert_groups import expert_groups
from autopar.cost.communication.flows import Flow, Links
from autopar.cost.communication.overlap import exposed_s, hidden_share
from autopar.cost.compute.ops import SHAPE_OPTIONS, Ops, ops
from autopar.cost.terms import Pricer, term
from autopar.hardware.collectives import Array
from autopar.options.policy import Site
from autopar.plan.sharding import OVERLAPPED_EXPERT_GROUPS, ulysses_ranks

_OPTIONS = ("compile", "cp_method", "async_tp", "ep_dispatcher", "ep_overlap")


@dataclass(frozen=True)
class Traffic:
    """Of one mesh axis, as [candidates, parts]. The last two figures also have an axis of policies."""

    forward_s: np.ndarray
    backward_s: np.ndarray
    async_forward_s: np.ndarray  # The parts of the two that can pass while attention or experts work.
    async_backward_s: np.ndarray
    movable_s: np.ndarray  # The part of backward that belongs to blocks' `entries`.
    host_s: np.ndarray  # In each pass.
    resent_share: np.ndarray  # Of forward, by recomputation.
    kept_bytes: np.ndarray  # What the collectives leave for backward.

    def less(self, forward_s: Array, backward_s: Array) -> "Traffic":
        return replace(self, forward_s=self.forward_s - forward_s, backward_s=self.backward_s - backward_s)

    def beside(self, forward_s: Array, backward_s: Array, share: Array) -> "Traffic":
        """What stays exposed, where work of these lengths runs at the same time."""
        return replace(
            self,
            forward_s=exposed_s(self.forward_s, forward_s, share),
            backward_s=exposed_s(self.backward_s, backward_s, share),
        )


@term(*SHAPE_OPTIONS, *_OPTIONS, needs=(ops,))
def traffic(pricer: Pricer, plans: Candidates, work: Ops) -> dict[str, Traffic]:
    shape = len(plans), pricer.parts.count
    by_policy = *shape, len(pricer.policies)
    axes = {
        # In Fortran order, a part's column is contiguous, which makes adding to it several times faster.
        axis: Traffic(*(np.zeros(each, order="F") for each in [shape] * 6 + [by_policy] * 2))
        for axis in ("tp", "cp", "ep")
    }
    links, resent_s = Links(pricer, plans), {axis: np.zeros(by_policy, order="F") for axis in axes}
    for group in (group for group in pricer.parts.groups if group.seq_len):
        for flow in links.of(group):
            _add(pricer, axes[flow.axis], resent_s[flow.axis], flow, group.part, group.count)
    for axis, total in axes.items():
        total.resent_share[:] = resent_s[axis] / np.maximum(total.forward_s, np.finfo(float).tiny)[..., None]
    return _less_overlap(pricer, plans, axes, work)


def _add(pricer: Pricer, total: Traffic, resent_s: np.ndarray, flow: Flow, part: int, count: int) -> None:
    site = Site(name=flow.axis, op="collective", fusion="", block=flow.block, is_routed=False)
    is_resent = np.array([policy.recomputes(site) for policy in pricer.policies])
    wraps = np.array([policy.wraps_layer for policy in pricer.policies])
    for name in ("forward_s", "backward_s", "async_forward_s", "async_backward_s", "movable_s", "host_s"):
        if _is_any(time_s := getattr(flow, name)):
            getattr(total, name)[:, part, None] += count * time_s
    if _is_any(flow.forward_s):
        resent_s[:, part] += flow.forward_s * (count * is_resent)
    for size, is_kept in ((flow.result_bytes, wraps), (flow.kept_bytes, ~wraps)):
        if _is_any(size) and (is_kept & ~is_resent).any():
            total.kept_bytes[:, part] += size * (count * (is_kept & ~is_resent))


def _is_any(figure: Array) -> bool:
    """As `np.any`, which is slow on a plain number."""
    return bool(figure.any() if isinstance(figure, np.ndarray) else figure)


def _less_overlap(
    pricer: Pricer, plans: Candidates, axes: dict[str, Traffic], work: Ops
) -> dict[str, Traffic]:
    exposed_tp = _tp_at_entries if pricer.profile.regathers_at_entries else _tp_throughout
    return {
        "tp": exposed_tp(pricer, plans, axes["tp"], work),
        "cp": _exposed_cp(pricer, plans, axes["cp"], work),
        "ep": _exposed_ep(pricer, plans, axes["ep"], work),
    }


def _exposed_cp(pricer: Pricer, plans: Candidates, cp: Traffic, work: Ops) -> Traffic:
    hardware, attention = pricer.hardware, work.attention
    steps = plans.cp_size / ulysses_ranks(
        plans.cp_method, plans.cp_size, plans.tp_size, hardware.devices_per_node
    )
    # A ring's last step has nothing left to send, so its work hides nothing. Under gather_kv the late keys
    # travel beside the early queries. The first rank's see half a chunk of keys, of 2 cp for both its chunks.
    busy = np.where(plans.cp_method == "gather_kv", 1 / (4 * plans.cp_size), 1 - 1 / steps)
    share = hidden_share(hardware, pricer.profile.cp_overlap)
    return cp.less(
        share * np.minimum(cp.async_forward_s, busy * attention.forward_s),
        share * np.minimum(cp.async_backward_s, busy * attention.input_grad_s),
    )


def _exposed_ep(pricer: Pricer, plans: Candidates, ep: Traffic, work: Ops) -> Traffic:
    overlaps = plans.ep_overlap
    share = hidden_share(pricer.hardware, pricer.profile.ep_overlap) * overlaps
    if not pricer.profile.overlaps_expert_groups:
        # One micro-batch's forward runs beside another's backward, so each hides the other's traffic.
        return ep.beside(work.total.total_s / 2, work.total.total_s / 2, share)
    if not overlaps.any():
        return ep
    # No experts work while the first group's rows arrive, or while the last group's results return.
    groups, movable = expert_groups(pricer, plans), 1 - 1 / OVERLAPPED_EXPERT_GROUPS
    hidden_forward_s = share * np.minimum(movable * ep.async_forward_s, groups.beside_forward_s)
    hidden_backward_s = share * np.minimum(movable * ep.async_backward_s, groups.beside_backward_s)
    return replace(ep, host_s=ep.host_s + overlaps * groups.host_s).less(
        hidden_forward_s - overlaps * groups.added_forward_s,
        hidden_backward_s - overlaps * groups.added_backward_s,
    )


def _tp_throughout(pricer: Pricer, plans: Candidates, tp: Traffic, work: Ops) -> Traffic:
    hardware, profile, matmul = pricer.hardware, pricer.profile, work.matmul
    # A block's input gradient can travel while its weight gradients are computed. Its output's cannot.
    movable = np.where(plans.sequence_parallel, 2 / 3 if profile.regathers_inputs else 1 / 2, 1)
    hidden_s = np.minimum(movable * tp.backward_s, matmul.weight_grad_s / 2)
    tp = replace(
        tp, backward_s=tp.backward_s - hidden_share(hardware, profile.tp_backward_overlap) * hidden_s
    )
    async_share = hidden_share(hardware, profile.async_tp_overlap) * (
        plans.async_tp & plans.sequence_parallel
    )
    return tp.beside(matmul.forward_s, matmul.input_grad_s, async_share)


def _tp_at_entries(pricer: Pricer, plans: Candidates, tp: Traffic, work: Ops) -> Traffic:
    """An entry's backward hides its gather and its scatter, and async tp the layers' other collectives."""
    hardware, profile, matmul = pricer.hardware, pricer.profile, work.matmul
    if hardware.is_cpu:  # Its collectives run on the cores that multiply.
        return tp
    overlap = hidden_share(hardware, profile.tp_backward_overlap)
    moved_s = exposed_s(tp.movable_s, matmul.weight_grad_s / 2, overlap)
    share = hidden_share(hardware, profile.async_tp_overlap) * plans.async_tp * pricer.parts.is_layer
    rest_s = exposed_s(tp.backward_s - tp.movable_s, matmul.input_grad_s, share)
    return replace(
        tp,
        forward_s=exposed_s(tp.forward_s, matmul.forward_s, share),
        backward_s=rest_s + moved_s,
    )
