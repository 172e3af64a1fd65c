"""Format 1 of the record of plans that ran out of memory. Its figures are made up, and it never changes."""

from pathlib import Path

from autopar.recovery.history import History
from tests.helpers import job


def failed_job():
    return job("llama-3.1-8b", training={"seq_len": 8192, "micro_batch_size": 2})


def test_the_plan_that_was_given_up_is_still_known_with_its_successor():
    history = History(Path(__file__).parent / "history-v1")
    assert history.of(failed_job()).successor == {"training.micro_batch_size": 1}
    assert history.of(job("llama-3.1-8b", training={"seq_len": 8192})) is None
