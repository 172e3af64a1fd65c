"""A resolved job's plan in words."""

from collections.abc import Collection, Sequence

from autopar.config.job import Job
from autopar.options import option_named, registered_options
from autopar.plan.plan import Plan
from autopar.plan.resolving import plan_of
from autopar.plan.workload import workload_of
from autopar.search.space.variations import label_of

_AXIS_NAMES = {"tp": "tensor", "cp": "context", "ep": "expert", "pp": "pipeline"}
_OFFLOADS = {False: "offloads nothing", "optimizer": "offloads the optimizer", True: "offloads all states"}


def describe_plan(job: Job) -> str:
    plan = plan_of(workload_of(job))
    return "; ".join(filter(None, (plan.describe(), plan_details(plan, job))))


def describe_kind(plan: Plan) -> str:
    """Such as "HSDP over 8 with tensor and pipeline parallelism"."""
    axes = _axis_words([axis for axis in plan.axes if axis in _AXIS_NAMES])
    return " with ".join(filter(None, (_sharding(plan), axes))) or "one device"


def describe_difference(plan: Plan, other: Plan) -> str:
    """What sets the plan apart from the other, as the end of a sentence about it."""
    added, dropped = (
        _axis_words([axis for axis in _AXIS_NAMES if axis in one.axes and axis not in two.axes])
        for one, two in ((plan, other), (other, plan))
    )
    words = [f"{verb} {axes}" for verb, axes in (("adds", added), ("drops", dropped)) if axes]
    for axis in (axis for axis in _AXIS_NAMES if axis in plan.axes and axis in other.axes):
        if (size := getattr(plan, f"{axis}_size")) != (others := getattr(other, f"{axis}_size")):
            words.append(f"has {axis} {size} instead of {others}")
    if (own := _sharding(plan)) != (theirs := _sharding(other)):
        words.append(f"uses {own or 'no data parallelism'}" + f" instead of {theirs}" * bool(own and theirs))
    if plan.offload != other.offload:
        words.append(_OFFLOADS[plan.offload])
    if plan.devices != other.devices:
        words.append(f"runs on {plan.devices:,} devices")
    return ", ".join(words) or "differs only in its options"


def _axis_words(axes: list[str]) -> str:
    *first, last = [_AXIS_NAMES[axis] for axis in axes] or [""]
    return last and " and ".join(filter(None, (", ".join(first), last))) + " parallelism"


def _sharding(plan: Plan) -> str:
    return option_named("zero_stage").describe(plan)


def shared_options(plans: Sequence[Plan]) -> dict[str, str]:
    """By name, the words for each option beyond the layout that all of several plans have alike."""
    options = (option for option in registered_options() if not option.is_essential and len(plans) > 1)
    words = {option.name: {option.describe(plan) for plan in plans} for option in options}
    return {name: min(found) for name, found in words.items() if len(found) == 1 and all(found)}


def plan_details(plan: Plan, job: Job, without: Collection[str] = ()) -> str:
    """What `Plan.describe` leaves out, with the modules that the job replaces."""
    replaced = [label_of([entry.to_dict()]) for entry in job.plan_overrides if entry.replace_module]
    return ", ".join(filter(None, [plan.describe_options(without), *replaced]))
