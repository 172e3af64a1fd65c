"""`training.compile`, with Inductor."""

import shutil
from functools import partial
from unittest.mock import patch

import pytest
import torch._inductor.config
from torch._dynamo.utils import counters

from autopar.launch.starting import run_ranks
from autopar.parallel.blueprint import blueprint_of
from autopar.plan.workload import workload_of
from autopar.verify import comparison
from tests.helpers.ranks import mismatches
from tests.modules.jobs import overridden


def outcomes_and_graphs(job, batches):
    torch._inductor.config.compile_threads = 1
    return comparison._on_rank(job, batches), counters["stats"]["unique_graphs"]


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_layers_and_steps_share_one_compiled_graph_that_matches_one_process():
    job = overridden("llama", dp=2, tp=2, training={"compile": True})
    batches = comparison.probe_batches(job, blueprint_of(workload_of(job)))[:1] * 2
    outcomes, graphs = run_ranks(outcomes_and_graphs, 4, job, batches, timeout_s=600)[0]
    assert mismatches(comparison._worst_errors(job, batches, outcomes)) == {}
    assert graphs == 1


def traced_only(job, batches):
    with patch.object(torch, "compile", partial(torch.compile, backend="eager")):
        return outcomes_and_graphs(job, batches)


def test_rows_of_many_lengths_are_compiled_only_twice():
    job = overridden("llama", config={"num_hidden_layers": 1}, training={"compile": True, "seq_len": 128})
    whole = comparison.probe_batches(job, blueprint_of(workload_of(job)))[0]
    batches = [{key: value[:, :length] for key, value in whole.items()} for length in (20, 70, 40, 100, 9)]
    outcomes, graphs = run_ranks(traced_only, 1, job, batches, timeout_s=600)[0]
    assert mismatches(comparison._worst_errors(job, batches, outcomes)) == {}
    assert graphs == 2
