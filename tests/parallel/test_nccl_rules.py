"""Pipelines keep NCCL's rules, and the checker that all tests run under finds each way to break them."""

import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import autopar
from autopar.compat import pipelining
from autopar.launch.local_rank import loopback_interface
from autopar.launch.starting import run_ranks
from autopar.parallel.collectives import Axis
from autopar.parallel.model import internals_of
from tests.helpers import ROOT, nccl_rules
from tests.helpers.ranks import cpu_job

SCHEDULES = ("gpipe", "1f1b", "interleaved_1f1b", "interleaved_zero_bubble", "zbv", "dualpipev")
# How the installed PyTorch posts a lone receive, and the other way.
POSTED, MISMATCHED = ("batched", "unbatched") if pipelining.IS_OLD_PIPELINING else ("unbatched", "batched")


def pipeline(schedule, tied=True):
    config = {"num_hidden_layers": 8, "tie_word_embeddings": tied}
    return cpu_job("llama", config=config, pp=4, pp_schedule=schedule, training={"seq_len": 8})


def as_in_train(job):
    """The comparison of an own loop's batches would open the pipeline's communicator, and so hide faults."""
    model = autopar.parallelize(job)
    internals_of(model).splitter.compares_ranks = False
    return model


def train_and_evaluate(*jobs):
    for job in jobs:
        model, batch = as_in_train(job), {"input_ids": torch.ones(16, 8, dtype=torch.long)}
        model.forward_backward(batch)
        model.evaluate(batch)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_each_schedule_keeps_the_rules_at_pp_4(schedule):
    """Each has ranks of its own, so that none finds its communicators opened by another."""
    run_ranks(train_and_evaluate, 4, pipeline(schedule), pipeline(schedule, tied=False))
    (logs,) = nccl_rules.take_logs()
    assert all(sum(call["call"] == POSTED for call in logs[rank]) > 16 for rank in range(4))
    assert nccl_rules.faults_of(logs) == []


def send_the_other_way(job):
    def one_by_one(ops):
        return [dist.isend(op.tensor, op.peer, op.group) for op in ops]

    send = dist.batch_isend_irecv if MISMATCHED == "batched" else one_by_one
    with patch.object(pipelining, "_batch_p2p", send):
        train_and_evaluate(job)


def test_a_stage_that_sends_otherwise_than_the_schedule_receives_is_caught():
    run_ranks(send_the_other_way, 4, pipeline("interleaved_1f1b"))
    expected = f"NCCL would hang: a message from rank 0 to rank 1 is sent {MISMATCHED} and received {POSTED}"
    assert expected in nccl_rules.take_faults()


def skip_the_opening(job):
    with patch.object(Axis, "all_reduce_no_grad", lambda axis, tensor: tensor):
        model = as_in_train(job)
    model.forward_backward({"input_ids": torch.ones(16, 8, dtype=torch.long)})


def test_tied_ends_that_make_the_first_call_alone_are_caught():
    run_ranks(skip_the_opening, 4, pipeline("gpipe"))
    fault = "NCCL would hang: the first call of the group [0, 1, 2, 3] is a batch that only [0, 3] make"
    # PyTorch 2.11 opens the communicator itself, with a batch that every stage makes.
    assert nccl_rules.take_faults() == ([] if pipelining.IS_OLD_PIPELINING else [fault])


def swapped_tags(rank, group):
    if rank == 0:
        works = [dist.isend(torch.ones(1), 1, group, tag) for tag in (1, 2)]
    else:
        works = [dist.irecv(torch.ones(1), 0, group, tag) for tag in (2, 1) if rank == 1]
    for work in works:
        work.wait()


def both_send_first(rank, group):
    if rank < 2:
        for work in [move(torch.ones(1), 1 - rank, group) for move in (dist.isend, dist.irecv)]:
            work.wait()


def ring_opened_in_a_circle(rank, group):
    works = [
        dist.isend(torch.ones(1), (rank + 1) % 4, group),
        dist.irecv(torch.ones(1), (rank - 1) % 4, group),
    ]
    for work in works:
        work.wait()


def groups_in_two_orders(rank, group):
    order = (group, None) if rank else (None, group)
    for work in [dist.all_reduce(torch.ones(1), group=each, async_op=True) for each in order]:
        work.wait()


def everyone_sends_to_one(rank, group):
    for source in range(1, 4):
        if rank == 0:
            dist.recv(torch.ones(1), source, group)
        elif rank == source:
            dist.send(torch.ones(1), 0, group)


def strided(rank, group):
    dist.all_reduce(torch.ones(4, 4)[:, :2], group=group)


def bitwise(rank, group):
    dist.all_reduce(torch.ones(1, dtype=torch.int32), dist.ReduceOp.BOR, group)


def batch_after_objects(rank, group):
    dist.all_gather_object([None] * 4, rank, group)
    if rank < 2:
        moves = [dist.P2POp(move, torch.ones(1), 1 - rank, group) for move in (dist.isend, dist.irecv)]
        for work in dist.batch_isend_irecv(moves):
            work.wait()


def in_the_default_group(function):
    function(dist.get_rank(), None)


def in_a_group(function, backend=None):
    function(dist.get_rank(), dist.new_group(backend=backend))


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (swapped_tags, "swap messages from rank 0 to rank 1"),
        (both_send_first, "deadlock: rank 0 waits in a send or receive for [1]; rank 1"),
        (ring_opened_in_a_circle, "deadlock: rank 0 waits in opening the communicator of [0, 1] for [1]"),
        (groups_in_two_orders, "deadlock: rank 0"),
        (everyone_sends_to_one, "open 3 communicators for pairs on rank 0"),
        (strided, "refuse allreduce of a tensor that is not contiguous"),
        (bitwise, "refuse allreduce with a bitwise operation"),
        (batch_after_objects, "hang: the first call of the group [0, 1, 2, 3] is a batch"),
    ],
)
def test_what_gloo_forgives_is_caught(function, fault):
    run_ranks(in_a_group, 4, function)
    assert nccl_rules.take_faults()[0].startswith(f"NCCL would {fault}")


def test_the_default_group_has_the_same_bound_on_pairs():
    run_ranks(in_the_default_group, 4, everyone_sends_to_one)
    assert nccl_rules.take_faults()[0].startswith("NCCL would open 3 communicators")


def test_a_group_that_is_gloo_on_gpus_too_is_exempt():
    run_ranks(in_a_group, 4, everyone_sends_to_one, "gloo")
    assert nccl_rules.take_faults() == []


def test_a_rank_that_is_killed_at_any_call_is_no_fault():
    run_ranks(train_and_evaluate, 4, pipeline("1f1b"))
    (logs,) = nccl_rules.take_logs()
    for rank in (0, 2):
        for length in range(len(logs[rank])):
            assert nccl_rules.faults_of(logs | {rank: logs[rank][:length]}) == []


def test_a_process_with_a_pythonpath_of_its_own_is_checked():
    script = (
        "import torch, torch.distributed as dist;"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1);"
        "dist.all_reduce(torch.ones(4, 4)[:, :2])"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": loopback_interface()}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    assert "not contiguous" in nccl_rules.take_faults()[0]
