"""A candidate's quick bounds come from another micro-batch size, yet stay below those from its own."""

import numpy as np
import pytest

from autopar.cost.terms import Pricer
from autopar.plan.workload import workload_of
from autopar.search import frontier
from autopar.search.frontier import Frontier
from autopar.search.grid import Grid
from autopar.search.solver.layout_bounds import LayoutBounds
from autopar.search.solver.quick_bounds import QuickBounds
from autopar.search.space.space import default_choices, space_of
from tests.helpers import job


def ratios(stated, layouts=25):
    """Of the quick bounds on time and on activations, to those from each candidate's own price."""
    workload = workload_of(stated)
    grid = Grid(workload, default_choices(stated))
    pricer = Pricer(workload, grid.by_layer.policies)
    own, quick, found = LayoutBounds(grid, pricer, 0.0), QuickBounds(grid, pricer), []
    own.limit_bytes = own.host_limit_bytes = 1e18  # Recomputation would only raise the own bounds.
    of_families_s = quick.of_families_s()
    for layout in np.random.default_rng(0).permutation(len(grid))[:layouts].tolist():
        priced = own.priced(layout)
        if len(priced.candidates):
            time_s, kept_bytes = quick.of_candidates(priced.candidates)
            time_s = np.maximum(time_s, of_families_s[grid.families[layout]])
            own_bytes = priced.costs.activation_bytes.min(2) @ pricer.parts.totals / priced.schedules.ranks
            found.append([time_s / priced.bounds_s.min((0, 2), initial=np.inf), kept_bytes / own_bytes])
    return np.concatenate(found, axis=1)


@pytest.mark.parametrize("seq_len", [512, 32768])
@pytest.mark.parametrize("model", ["llama-3.1-8b", "qwen3-30b-a3b"])
@pytest.mark.parametrize("engine", ["torch", "torchtitan", "megatron"])
def test_quick_bounds_are_never_above_a_candidates_own(engine, model, seq_len):
    training = {"seq_len": seq_len, "global_batch_size": 96}
    most = ratios(job(model, engine=engine, cluster={"nodes": 2}, training=training)).max(1)
    assert (most > 0.8).all() and (most <= 1 + 1e-9).all()


@pytest.mark.parametrize("reach", [1.01, np.inf])
def test_how_far_bounds_are_first_raised_does_not_change_the_list(reach, monkeypatch):
    stated = job("llama-3.1-8b", training={"seq_len": 8192, "global_batch_size": 48})

    def listed():
        return [found.plan for found in Frontier(stated, space_of(stated), 5).settle()]

    usual = listed()
    monkeypatch.setattr(frontier, "_REACH", reach)
    assert len(usual) == 5 and listed() == usual
