"""Which plans a search lists, and what it says about them."""

import json
from collections import Counter
from functools import cache

import pytest
import yaml

import autopar
from autopar.plan.resolving import plan_of
from autopar.plan.workload import workload_of
from autopar.search.branch import Layout
from autopar.search.describing import describe_difference, describe_kind
from autopar.search.frontier import Frontier
from autopar.search.space.space import space_of
from tests.helpers import job, job_tree, tiny
from tests.helpers.commands import run_command

SECTIONS = {"cluster": {"devices_per_node": 4}, "accelerator": {"zero_stage": [0, 3], "cp_size": [1, 2]}}


def axes(plan):
    return frozenset(plan.axes) - {"dp"}


def degrees(plan):
    return plan.dp_size, plan.tp_size, plan.cp_size, plan.ep_size, plan.pp_size


@cache
def every_layout():
    """Each one's best plan, fastest first, whatever its bound."""
    stated = job(**SECTIONS)
    solutions = [layout.solve() for layout in Frontier(stated, space_of(stated), 1).untried()]
    return sorted((each for each in solutions if each.plan), key=lambda each: each.step_time_s)


def leaders_s(group_of):
    return sorted({group_of(each.plan): each.step_time_s for each in reversed(every_layout())}.values())


@pytest.mark.parametrize("top", [1, 3, 7, 8, 12])
def test_the_proven_list_is_the_best_of_each_set_of_axes_and_then_variants(top):
    by_axes, by_degrees = leaders_s(axes), leaders_s(degrees)
    assert 3 < len(by_axes) < len(by_degrees) < 12
    expected = by_axes[:top]
    for times_s in (by_degrees, [each.step_time_s for each in every_layout()]):
        expected += list((Counter(times_s) - Counter(expected)).elements())[: top - len(expected)]
    result = autopar.search(job(**SECTIONS), storage="memory", top=top)
    assert result.optimal and (top > 3 or result.trials < len(every_layout()))
    assert [each.estimate.step_time_s for each in result.plans] == pytest.approx(sorted(expected), rel=1e-8)
    assert len({axes(plan_of(workload_of(each.job))) for each in result.plans}) == min(top, len(by_axes))


def test_differences_are_told_in_the_field_s_words():
    fsdp = every_layout()[0].plan.changed(
        dp_size=8, dp_shard_size=8, zero_stage=3, tp_size=1, cp_size=1, pp_size=1
    )
    hybrid = fsdp.changed(dp_size=4, dp_shard_size=2, tp_size=2)
    piped = fsdp.changed(dp_size=2, dp_shard_size=2, zero_stage=1, cp_size=2, pp_size=2)
    assert (describe_kind(fsdp), describe_kind(hybrid)) == ("FSDP", "HSDP over 2 with tensor parallelism")
    assert describe_difference(piped, hybrid) == (
        "adds context and pipeline parallelism, drops tensor parallelism, uses ZeRO-1 instead of HSDP over 2"
    )
    assert (
        describe_difference(hybrid.changed(tp_size=4), hybrid) == "has tp 4 instead of 2, runs on 16 devices"
    )
    assert (
        describe_difference(fsdp.changed(offload=True), fsdp.changed(offload=False)) == "offloads all states"
    )


@pytest.fixture
def search_command(capfd, tmp_path):
    def run(*words, status=0, source="tiny-llama"):
        (path := tmp_path / "job.yaml").write_text(
            yaml.safe_dump(job_tree(source, **SECTIONS | {"accelerator": {}}))
        )
        return run_command(capfd, "search", str(path), "--storage", str(tmp_path), *words, status=status).out

    return run


def test_each_axis_that_the_model_rules_out_is_named_with_its_reason(search_command):
    reasons = json.loads(search_command("--json", "--top", "2", source=tiny("t5")))["unsupported"]
    printed = search_command("--top", "2", source=tiny("t5"))
    assert reasons and "ep" not in reasons and "Plan 1 is " in printed and "\nPlan 2 " in printed
    assert all(f"This model cannot use {axis}: {why}" in printed for axis, why in reasons.items())


def test_ctrl_c_prints_the_best_plans_so_far_with_the_gap(search_command, monkeypatch):
    solve, left = Layout.solve, [1]

    def solve_or_interrupt(self, **options):
        left[0] -= 1
        if left[0] == -1:
            raise KeyboardInterrupt
        return solve(self, **options)

    monkeypatch.setattr(Layout, "solve", solve_or_interrupt)
    stopped = json.loads(search_command("--json", "--sampler", "random", status=130))
    assert (stopped["trials"], len(stopped["plans"]), stopped["optimal"]) == (1, 1, False)
    left[0] = 0
    printed = search_command("--sampler", "random", status=130)
    assert "Plan 1 is " in printed and f"up to {stopped['gap']:.1%} less time" in printed
    best_s, stopped_s = (
        each["plans"][0]["estimate"]["step_time_s"]
        for each in (json.loads(search_command("--json")), stopped)
    )
    assert stopped_s * (1 - stopped["gap"]) <= best_s * (1 + 1e-9) and best_s < stopped_s
