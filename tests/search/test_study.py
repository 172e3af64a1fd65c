import json
import os
import signal
import subprocess
import sys
from collections import Counter

import optuna
import pytest
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState

import autopar
from autopar.search.ledger import MOST_DEATHS
from autopar.search.storage import shown
from tests.helpers import ROOT, job, tiny

MODEL = tiny("qwen3_moe")
TOP = 55
# Solves trials until the given one, then sends itself a signal in the middle of that trial.
WORKER = """
import itertools, json, os, sys
import autopar
from autopar.search.frontier import Candidate
tree, storage, top, fatal, number = json.loads(sys.argv[1])
solve, count = Candidate.solve, itertools.count(1)
def solve_or_stop(self):
    if next(count) == fatal:
        os.kill(os.getpid(), number)
    return solve(self)
Candidate.solve = solve_or_stop
autopar.search(autopar.load_job(tree), study="s", storage=storage, top=top)
"""


@pytest.fixture(scope="module")
def unbroken():
    found = autopar.search(job(MODEL), storage="memory", top=TOP)
    assert found.trials > 50
    return found


@pytest.fixture
def journal(tmp_path):
    return str(tmp_path / "s.journal")


@pytest.fixture(params=["journal", "sqlite"])
def storage(request, tmp_path, journal):
    return journal if request.param == "journal" else f"sqlite:///{tmp_path}/s.db"


def search(storage, stated=None, **options):
    return autopar.search(stated or job(MODEL), storage=storage, **{"study": "s", "top": TOP} | options)


def start_worker(storage, fatal=0, number=signal.SIGKILL):
    arguments = json.dumps([job(MODEL).to_dict(), storage, TOP, fatal, number])
    return subprocess.Popen([sys.executable, "-c", WORKER, arguments], cwd=ROOT)


def stored(storage, state=TrialState.COMPLETE):
    """As Optuna's own reader sees them."""
    backend = storage if "://" in storage else JournalStorage(JournalFileBackend(storage))
    return optuna.load_study(study_name="s", storage=backend).get_trials(states=(state,))


def most_repeats(storage):
    return max(Counter(tuple(trial.params.items()) for trial in stored(storage)).values())


def test_a_stopped_search_resumes_to_the_unbroken_answer(storage, unbroken):
    first = search(storage, trials=20)
    assert (first.trials, first.optimal) == (20, False)
    assert search(storage, trials=20).plans_priced == 0
    assert search(storage, trials=50).trials == 50
    last = search(storage)
    assert (last.plans, last.trials, last.optimal) == (unbroken.plans, unbroken.trials, True)
    assert most_repeats(storage) == 1


def test_a_killed_search_resumes_to_the_unbroken_answer(storage, unbroken):
    assert start_worker(storage, fatal=21).wait() == -signal.SIGKILL
    assert (len(stored(storage)), len(stored(storage, TrialState.RUNNING))) == (20, 1)
    last = search(storage)
    assert (last.plans, last.trials) == (unbroken.plans, unbroken.trials)
    assert most_repeats(storage) == 1 and not stored(storage, TrialState.RUNNING)


def test_a_layout_that_kills_its_workers_is_given_up_and_the_proof_with_it(journal, unbroken):
    for _ in range(MOST_DEATHS):
        start_worker(journal, fatal=1).wait()
    found = search(journal)
    (deadly,) = {tuple(trial.params.items()) for trial in stored(journal, TrialState.FAIL)}
    assert deadly not in {tuple(trial.params.items()) for trial in stored(journal)}
    assert found.plans and not found.optimal


def test_a_live_worker_s_trial_is_left_alone(journal, unbroken):
    worker = start_worker(journal, fatal=3, number=signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, worker.pid, os.WSTOPPED)
        search(journal, trials=10)
        assert [trial.number for trial in stored(journal, TrialState.RUNNING)] == [2]
        worker.send_signal(signal.SIGCONT)
        assert search(journal).plans == unbroken.plans
        assert worker.wait() == 0 and most_repeats(journal) == 1
    finally:
        worker.kill()


def test_stale_locks_and_a_torn_last_line_cost_no_finished_trial(tmp_path, journal, unbroken):
    search(journal, trials=20)
    with open(journal, "ab") as file:
        file.write(b'{"op_code":4,"worker_id":"cut sh')
    for suffix in ("flock", "lock"):
        (tmp_path / f"s.journal.{suffix}").touch()
    again = search(journal, trials=20)
    assert (again.trials, again.plans_priced) == (20, 0)
    assert search(journal).plans == unbroken.plans
    assert len(stored(journal)) == unbroken.trials


def test_a_damaged_journal_is_named_and_left_as_it_is(tmp_path, journal):
    search(journal, trials=2)
    lines = (tmp_path / "s.journal").read_text().splitlines(keepends=True)
    damaged = "".join([*lines[:4], "garbage\n", *lines[4:]])
    (tmp_path / "s.journal").write_text(damaged)
    with pytest.raises(autopar.InputError, match="damaged at line 5"):
        search(journal)
    assert (tmp_path / "s.journal").read_text() == damaged


def test_another_kind_of_file_is_not_taken_for_a_torn_journal(tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("one line with no end")
    with pytest.raises(autopar.InputError, match="is not a journal"):
        search(str(notes), trials=1)
    assert notes.read_text() == "one line with no end"


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_other_samplers_resume_without_repeats(journal, sampler):
    search(journal, sampler=sampler, trials=12)
    resumed = search(journal, sampler=sampler, trials=24)
    assert resumed.trials == 24 and most_repeats(journal) == 1
    assert resumed.plans == search("memory", sampler=sampler, trials=24).plans


def test_a_wider_space_keeps_the_old_trials(journal):
    narrow = search(journal, job(MODEL, accelerator={"tp_size": 1}))
    wide = search(journal, job(MODEL, accelerator={"tp_size": [1, 2]}))
    assert wide.trials > narrow.trials and most_repeats(journal) == 1
    assert wide.plans == search("memory", job(MODEL, accelerator={"tp_size": [1, 2]})).plans
    assert search(journal, job(MODEL, accelerator={"tp_size": 1})).plans == narrow.plans


def test_scores_from_other_inner_choices_are_kept_but_never_rank(journal):
    before = search(journal, job(MODEL, accelerator={"recompute": "none"}), top=2)
    slower = job(MODEL, accelerator={"recompute": "full"})
    after, fresh = search(journal, slower, top=2), search("memory", slower, top=2)
    assert after.plans == fresh.plans and after.trials == before.trials + fresh.trials


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"training": {"global_batch_size": 32}}, "training.global_batch_size was 16, and is 32"),
        ({"cluster": {"nodes": 2}}, "cluster.nodes was 1, and is 2"),
        ({"optimizer": {"name": "sgd"}}, "optimizer.name was adamw, and is sgd"),
        ({"source": "tiny-llama"}, "the model's shape"),
        ({"training": {"freeze": ["lm_head"]}}, "trainable set"),
    ],
)
def test_another_problem_gets_another_study_or_is_told_what_changed(journal, change, message):
    changed = job(**{"source": MODEL} | change)
    search(journal, trials=1)
    with pytest.raises(autopar.InputError, match=message):
        search(journal, changed)
    names = {search(journal, stated, study=None, trials=1).study for stated in (job(MODEL), changed)}
    assert len(names) == 2


def test_a_new_learning_rate_keeps_the_study(tmp_path):
    first = search(str(tmp_path), study=None, trials=3)
    second = search(str(tmp_path), job(MODEL, optimizer={"lr": 0.1}), study=None, trials=3)
    assert (second.study, second.plans_priced) == (first.study, 0)
    assert second.plans[0].job.optimizer.lr == 0.1


def test_a_study_s_name_is_not_a_path(tmp_path):
    search(str(tmp_path / "studies"), study="../elsewhere", trials=1)
    assert [path.parent.name for path in tmp_path.rglob("*.journal")] == ["studies"]


def test_a_bad_database_is_bad_input_and_passwords_stay_hidden(tmp_path):
    with pytest.raises(autopar.InputError, match="cannot use --storage"):
        search(f"sqlite:///{tmp_path}/no/such/folder.db")
    assert shown("postgresql://me:se@cret@host/db") == "postgresql://me:***@host/db"
