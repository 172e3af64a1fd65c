"""One step of a plan as events, from PyTorch's own action lists. Its closed form is in cost/pipeline.py."""

from collections import Counter, deque
from dataclasses import dataclass

import numpy as np

from autopar.cost.placed import Placed
from autopar.cost.terms import Pricer
from autopar.errors import AutoparError
from autopar.plan.plan import Plan
from autopar.plan.residency import defers_weight_gradients
from autopar.plan.schedules import Schedule
from autopar.plan.workload import Workload

_Action = tuple[str, int, int]  # a kind, a stage and a micro-batch


@dataclass(frozen=True)
class Event:
    rank: int  # in the pipeline
    stage: int | None  # an update has no stage and no micro-batch
    micro_batch: int | None
    kind: str  # forward, backward (or input_gradient and weight_gradient), update
    start_s: float
    end_s: float


@dataclass(frozen=True)
class StageTimes:
    """Each stage's times for one micro-batch.

    Recomputation and exposed dp traffic count as part of the input gradient.
    """

    forward_s: np.ndarray
    input_gradient_s: np.ndarray
    weight_gradient_s: np.ndarray
    update_s: np.ndarray  # by rank: all that is done once a step
    send_s: float = 0.0
    send_overlap: float = 0.0


def stage_times(workload: Workload, plan: Plan) -> StageTimes:
    placed = Placed.of(Pricer(workload, plan.recompute), plan)
    costs, by_rank = placed.costs, placed.counts
    counts = by_rank.reshape(-1, *by_rank.shape[2:])[plan.schedule.stages_by_rank.ravel().argsort()]
    forward_s, weight_s = (counts.sum(2) @ times[0] for times in (costs.forward_s, costs.weight_grad_s))
    return StageTimes(
        forward_s=forward_s,
        input_gradient_s=(counts * costs.micro_s[0]).sum((1, 2)) - forward_s - weight_s,
        weight_gradient_s=weight_s,
        update_s=by_rank.sum((1, 3)) @ costs.step_s[0] + costs.fixed_s[0],
        send_s=float(costs.send_s[0]),
        send_overlap=1 - float(placed.pricer.profile.exposed_send_share(plan.pp_virtual_stages)),
    )


def simulate(workload: Workload, plan: Plan) -> list[Event]:
    """Return one step's events, ordered by rank and then by time. The step ends with the last of them.

    Where a step has several runs of the pipeline, they are drawn as one that takes as long as all of them.
    """
    micro_batches = plan.micro_batches_per_run(workload.global_batch_size)
    return events(plan.schedule, micro_batches, stage_times(workload, plan), defers_weight_gradients(plan))


def events(schedule: Schedule, micro_batches: int, times: StageTimes, defers: bool) -> list[Event]:
    """Each rank takes its next action once it is free and that action's input has arrived."""
    queues = [deque(actions) for actions in _actions(schedule, micro_batches, defers)]
    owner, last = schedule.rank_of_stage.tolist(), schedule.stages - 1
    lengths_s = {
        "forward": times.forward_s.tolist(),
        "backward": (times.input_gradient_s + times.weight_gradient_s).tolist(),
        "input_gradient": times.input_gradient_s.tolist(),
        "weight_gradient": times.weight_gradient_s.tolist(),
    }
    # By whether it is for a forward, the stage and the micro-batch.
    arrived_s = {(True, 0, micro_batch): 0.0 for micro_batch in range(micro_batches)}
    arrived_s |= {(False, last, micro_batch): 0.0 for micro_batch in range(micro_batches)}
    done: list[list[Event]] = [[] for _ in queues]
    awake = set(range(len(queues)))
    while awake:
        rank = awake.pop()
        while queues[rank]:
            kind, stage, micro_batch = queues[rank][0]
            is_forward = kind == "forward"
            if (is_forward, stage, micro_batch) not in arrived_s:
                break
            queues[rank].popleft()
            start_s = max(
                arrived_s[is_forward, stage, micro_batch], done[rank][-1].end_s if done[rank] else 0
            )
            end_s, target = start_s + lengths_s[kind][stage], stage + (1 if is_forward else -1)
            if kind != "weight_gradient" and 0 <= target <= last:
                send_s = times.send_s * (owner[target] != rank)
                arrived_s[is_forward, target, micro_batch] = end_s + send_s
                end_s += send_s * (1 - times.send_overlap)
                awake.add(owner[target])
            done[rank].append(Event(rank, stage, micro_batch, kind, start_s, end_s))
    if any(queues):
        raise AutoparError(f"PyTorch's {schedule.name} deadlocks on {micro_batches} micro-batches")
    for rank, own in enumerate(done):
        own.append(
            Event(rank, None, None, "update", own[-1].end_s, own[-1].end_s + float(times.update_s[rank]))
        )
    return [event for own in done for event in own]


def _actions(schedule: Schedule, micro_batches: int, defers: bool) -> list[list[_Action]]:
    if schedule.ranks == 1:
        return [[(kind, 0, index) for index in range(micro_batches) for kind in ("forward", "backward")]]
    from autopar.compat.pipelining import action_lists

    # Megatron's 1F1B may have fewer micro-batches than ranks: the same order, cut short.
    listed = max(micro_batches, schedule.ranks) if schedule.name == "1f1b" else micro_batches
    kinds = {"F": "forward", "B": "backward"}
    kinds |= {"I": "input_gradient", "W": "weight_gradient"} if defers else {"I": "backward"}
    ranks = []
    for letters in action_lists(schedule.name, schedule.ranks, schedule.virtual_stages, listed):
        # A stage takes its micro-batches in order, and PyTorch's 1F1B misnumbers those of its last rank.
        seen: Counter[tuple[str, int]] = Counter()
        actions = []
        for letter, stage in letters:
            if letter in kinds and seen[letter, stage] < micro_batches:
                actions.append((kinds[letter], stage, seen[letter, stage]))
            seen.update((counted, stage) for counted in {"B": "BIW", "I": "BI"}.get(letter, letter))
        ranks.append(actions)
    return ranks
