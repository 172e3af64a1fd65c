"""What makes `optimal` true, on seeded random jobs."""

import random
from contextlib import suppress
from functools import partial
from itertools import product

import numpy as np
import pytest

import autopar
from autopar.config.loading import with_values
from autopar.search.frontier import Frontier
from autopar.search.grid import NoLegalPlanError
from autopar.search.space.space import space_of
from scripts.checks.planner import export_faults, run, search_faults
from scripts.checks.random_jobs import exportable_job, random_job

FACTORS = ("matmul", "attention", "memory", "inter_node", "launch_s", "activations", "states")


def search(stated, **options):
    return autopar.search(stated, storage="memory", top=3, **options)


def job_with_a_plan(seed, folder):
    """Some random jobs have no plan, and which ones changes with each new option or engine."""
    for each in range(seed, seed + 1000, 100):
        stated = random_job(each, folder)
        with suppress(NoLegalPlanError):
            if Frontier(stated, space_of(stated), 1).settle():
                return stated
    raise AssertionError("ten jobs in a row have no plan")


@pytest.mark.parametrize("seed", [1, 3, 4, 5, 7])
def test_the_default_search_equals_the_exhaustive_one_and_estimate(seed, tmp_path):
    stated = job_with_a_plan(seed, tmp_path)
    found, everything = search(stated), search(stated, exhaustive=True)
    assert found.optimal and found.gap == 0 and found.trials <= everything.trials
    assert found.plans == everything.plans
    assert search(stated) == found
    times_s = [plan.estimate.step_time_s for plan in found.plans]
    assert times_s == pytest.approx(sorted(times_s), rel=1e-8)
    for plan in found.plans:
        assert plan.estimate.fits
        assert autopar.estimate(autopar.load_job(plan.job.to_dict())) == plan.estimate


def calibrated(stated, source, path):
    factors = {name: source.uniform(0.6, 1.5) for name in FACTORS}
    autopar.Calibration(device=stated.cluster.device, engine=stated.engine, factors=factors).save(path)
    return with_values(stated, {"cluster.calibration": str(path)})


def check_bounds(branch, layout, source, most=12):
    """No plan beats the bound of its policies, candidate and schedule. If it is infinite, none fits."""
    solver = branch.solver
    priced = solver.bounds.priced(layout)
    legal = np.argwhere(solver.grid.is_schedulable(priced.candidates, priced.schedules)).tolist()
    has_host_room = priced.costs.host_bytes <= solver.pricer.hardware.host_memory_bytes
    choices = list(product(enumerate(priced.recomputations), legal))
    for (index, way), (candidate, option) in source.sample(choices, min(most, len(choices))):
        schedule = priced.schedules.at(option)
        if (way.only_deferring and not schedule.defers_weight_gradients) or not has_host_room[candidate]:
            continue
        bound_s = max(priced.bounds_s[index, candidate, option], branch.bounds_s[layout], branch.least_s)
        for stages in solver.stage_solvers(priced, way, candidate, schedule):
            faster = stages.among_listed(bound_s * (1 - 1e-9))
            faster = faster or (stages.has_unlisted_splits and stages.among_all(bound_s * (1 - 1e-9)))
            assert not faster, (priced.candidates.row(candidate), schedule, way, bound_s)


@pytest.mark.parametrize("seed", range(8, 24))
def test_no_bound_is_above_a_true_cost(seed, tmp_path):
    source, stated = random.Random(seed), job_with_a_plan(seed, tmp_path)
    stated = calibrated(stated, source, tmp_path / "calibration.yaml") if seed % 3 == 0 else stated
    branches = [branch for branch in Frontier(stated, space_of(stated), 1).branches if len(branch.bounds_s)]
    layouts = [(branch, row) for branch in branches if branch.is_legal for row in range(len(branch))]
    assert layouts
    for branch, layout in source.sample(layouts, min(25, len(layouts))):
        branch.tighten_all()
        check_bounds(branch, layout, source)


def test_a_sample_of_the_planner_s_check_finds_no_fault(tmp_path):
    assert run("search", 5, lambda seed: random_job(seed, tmp_path, is_small=True), search_faults) == 0


@pytest.mark.parametrize("engine", ["megatron", "torchtitan"])
def test_every_plan_that_is_offered_for_an_engine_exports(engine, tmp_path):
    job_of = partial(exportable_job, folder=tmp_path, engine=engine)
    assert run(engine, 6, job_of, partial(export_faults, folder=tmp_path)) == 0
