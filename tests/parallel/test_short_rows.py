"""Micro-batches are padded only to their longest row, and still give one process's gradients."""

from unittest.mock import patch

import pytest
import torch

from autopar.launch.starting import run_ranks
from autopar.parallel.blueprint import blueprint_of
from autopar.parallel.pipeline.stages import Stage
from autopar.plan.padding import Padding, pads_to_longest_row
from autopar.plan.workload import workload_of
from autopar.verify import comparison
from tests.helpers import job, tiny
from tests.helpers.ranks import BALANCED, cpu_job, mismatches

LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 32}
GATHER = {"cp": 2, "cp_method": "gather_kv"}
CASES = {
    "fsdp and tp": ("llama", {"dp": 2, "tp": 2, "zero_stage": 3, "sequence_parallel": True}),
    "windows under cp": ("gemma3_text", {"tp": 2, "recompute": "full"} | GATHER),
    "balanced experts": ("qwen3_moe", {"dp": 2, "tp": 2, "ep": 4, "config": BALANCED}),
    "pipeline": ("llama", {"dp": 2, "pp": 2, "pp_schedule": "1f1b"}),
    "experts across pipelines": ("mixtral", {"dp": 2, "ep": 2, "pp": 2, "pp_schedule": "zbv"}),
    "mamba": ("nemotron_h", {"dp": 2, "cp": 2, "cp_method": "ulysses"}),
}
# Of each pair of rows, the first has this length and the second one token less. Pairs then repeat.
ROW_LENGTHS = ((3, 21, 2, 40, 9, 5, 12, 7), (30, 4, 61, 10, 50, 2, 20, 33))


def short_batches(made):
    batches = comparison.probe_batches(made, blueprint_of(workload_of(made)))
    for batch, lengths in zip(batches, ROW_LENGTHS, strict=False):
        rows = len(batch["input_ids"])
        real = torch.tensor([lengths[row // 2] - row % 2 for row in range(rows)])
        batch["attention_mask"] = (torch.arange(64) < real[:, None]).long()
    return [*batches, batches[0]]  # A length that comes again uses what was set up for it.


def outcomes_and_lengths(cases):
    found = []
    for made, batches in cases:
        seen, forward = set(), Stage.forward

        def watched(stage, *args, seen=seen, forward=forward):
            seen.add(stage.runtime.batch.input_ids.shape[1] * stage.runtime.mesh.cp.size)
            return forward(stage, *args)

        with patch.object(Stage, "forward", watched):
            found.append((comparison._on_rank(made, batches), seen))
    return found


@pytest.fixture(scope="module")
def results():
    jobs = [cpu_job(family, training={"seq_len": 64}, **plan) for family, plan in CASES.values()]
    cases = [(made, short_batches(made)) for made in jobs]
    found = run_ranks(outcomes_and_lengths, 4, cases, timeout_s=300)[0]
    return dict(zip(CASES, zip(cases, found, strict=True), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_short_rows_match_one_process(results, case):
    (made, batches), (outcomes, lengths) = results[case]
    assert mismatches(comparison._worst_errors(made, batches, outcomes)) == {}
    assert lengths == ({48, 64} if "pp" in CASES[case][1] else {8, 24, 32})


@pytest.mark.parametrize("is_coarse", [False, True])
def test_a_padded_length_holds_the_row_and_suits_the_plan(is_coarse):
    made = job(training={"seq_len": 6144, "precision": "fp8"})
    padding = Padding.of(made, tp_size=3, cp_size=2, is_coarse=is_coarse)
    lengths = [padding.length(row) for row in range(6145)]
    assert all(row <= length <= 1.25 * row + 112 and length % 96 == 0 for row, length in enumerate(lengths))
    assert len(set(lengths)) <= (24 if is_coarse else 64)


def test_rope_that_follows_the_length_keeps_full_rows():
    def pads(seq_len):
        return pads_to_longest_row(job(tiny("phi3", rope_parameters=LONGROPE), training={"seq_len": seq_len}))

    assert pads(32) and not pads(64)
