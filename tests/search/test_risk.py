"""The search under a least chance of fitting, against the chance that `estimate` gives each plan."""

from dataclasses import replace

import numpy as np
import pytest

import autopar
from autopar.config.loading import with_values
from autopar.cost.placed import Placed
from autopar.cost.terms import Pricer
from autopar.cost.uncertainty.memory import PeakDistribution
from autopar.hardware.figures import GIB
from autopar.report.plans import show_search
from autopar.search.solver.solver import Solver
from autopar.search.study.stored import stored_plan
from tests.helpers import job
from tests.search.test_search import DENSE, search
from tests.search.test_solver import (
    STACKS,
    TWO_KINDS,
    solver_for,
    uniform_stacks,
    variants_of,
    workload_for,
)


@pytest.mark.parametrize("engine", ["torch", "megatron"])
def test_the_solver_finds_the_fastest_of_the_plans_that_are_safe_enough(engine):
    plan = {"pp_size": 2, "dp_size": 2, "ep_size": 2, "zero_stage": 0, "pp_schedule": "1f1b"}
    plan |= {"dp_shard_size": 1, "pp_virtual_stages": 1} | {"ep_overlap": False}
    workload = workload_for(TWO_KINDS, 4, 8, engine, **plan)
    roomy = solver_for(workload)
    stacks = sorted({*STACKS, *uniform_stacks(workload)})
    plans = variants_of(workload, [roomy.solve(0).plan], stacks)
    pricer = Pricer(workload, {name for stack in stacks for name in stack})
    placed = list(Placed.each_of(pricer, plans))
    peaks, times_s = [PeakDistribution.of(each) for each in placed], np.array([e.step_time_s for e in placed])
    winners = set()
    for limit_gib in np.quantile([each.peak_memory_gib for each in placed], np.linspace(0.02, 0.9, 12)):
        memory_bytes = limit_gib * GIB + workload.hardware.reserved_bytes
        hardware = replace(workload.hardware, memory_bytes=memory_bytes, memory_margin=0)
        is_safe = [replace(peak, usable_gib=limit_gib).fit_probability >= 0.95 for peak in peaks]
        solver, best_s = (
            Solver(roomy.grid, roomy.pricer.on(hardware), 0.95),
            times_s[is_safe].min(initial=np.inf),
        )
        assert solver.solve(0).step_time_s == pytest.approx(best_s, rel=1e-8)
        assert max(solver.bounds.tight(np.array([0])).time_s[0], solver.bounds.quick_s()[0]) <= best_s
        winners.add(best_s)
    assert len(winners) >= 3


def tight(memory_gib, **search_keys):
    return job(
        DENSE,
        cluster={"memory_gib": memory_gib, "devices_per_node": 2},
        training={"seq_len": 8192},
        accelerator={"offload": False},
        search=search_keys,
    )


def test_the_winner_is_safe_and_the_riskier_plan_is_the_limit_s_winner(capsys):
    safe, limit = search(tight(14)), search(tight(14, min_fit_probability=0))
    assert all(plan.estimate.fit_probability >= 0.95 for plan in (*safe.plans, safe.baseline) if plan)
    assert safe.optimal and safe.plans == search(tight(14), exhaustive=True).plans
    assert safe.riskier.estimate.step_time_s == limit.plans[0].estimate.step_time_s
    assert safe.riskier.estimate.fits and safe.riskier.estimate.fit_probability < 0.95
    assert limit.riskier is None
    show_search(tight(14), safe)
    assert "A riskier plan is" in capsys.readouterr().out


def test_where_no_plan_is_safe_the_likeliest_is_offered_and_stored(capsys, tmp_path):
    with pytest.raises(autopar.NoPlanFitsError) as raised:
        search(tight(4))
    least_gib = float(str(raised.value).split(" needs ")[1].split()[0])
    stated = tight((1.02 * least_gib + 1.5) / 0.98)
    found = autopar.search(stated, storage=str(tmp_path))
    best = found.plans[0].estimate
    assert best.fits and found.min_fit_probability <= best.fit_probability < 0.95
    safer = with_values(stated, {"search.min_fit_probability": best.fit_probability + 0.011})
    assert search(safer).min_fit_probability < best.fit_probability + 0.011
    assert stored_plan(stated, None, str(tmp_path), 1) == found.plans[0]
    show_search(stated, found)
    assert "No plan has the 95% chance" in capsys.readouterr().out
