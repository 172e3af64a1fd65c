import itertools
import multiprocessing
import os
import signal
import time
from collections import Counter

import optuna
import pytest
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState

import autopar
from autopar.search.branch import Layout
from autopar.search.measurement import Measurement
from autopar.search.study import locks, workers
from autopar.search.study.ledger import MOST_DEATHS
from autopar.search.study.records import CLAIM
from autopar.search.study.storage import shown
from autopar.search.study.stored import StoredStudy
from tests.helpers import job, tiny

MODEL = tiny("qwen3_moe")
TOP = 55
FORK = multiprocessing.get_context("fork")  # so that a worker needs no imports
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(scope="module")
def unbroken():
    found = autopar.search(job(MODEL), storage="memory", top=TOP)
    assert found.trials > 50
    return found


def search(storage, stated=None, **options):
    return autopar.search(stated or job(MODEL), storage=storage, **{"study": "s", "top": TOP} | options)


def start_worker(storage, fatal=0, number=signal.SIGKILL, gate=None, stated=None, **options):
    """It sends itself the signal in the middle of its `fatal`-th trial."""
    stated, solve, count = stated or job(MODEL), Layout.solve, itertools.count(1)

    def solve_or_stop(self, **options):
        if next(count) == fatal:
            os.kill(os.getpid(), number)
        return solve(self, **options)

    def work():
        Layout.solve = solve_or_stop
        if gate:
            gate.wait()
        search(storage, stated, **options)

    worker = FORK.Process(target=work, daemon=True)
    worker.start()
    return worker


def status_of(worker):
    worker.join(300)
    return worker.exitcode


def stored(storage, state=TrialState.COMPLETE):
    """As Optuna's own reader sees them."""
    backend = storage if "://" in storage else JournalStorage(JournalFileBackend(storage))
    return optuna.load_study(study_name="s", storage=backend).get_trials(states=(state,))


def layout_of(trial):
    return tuple(trial.system_attrs[CLAIM]["layout"])


def most_repeats(storage):
    return max(Counter(tuple(trial.params.items()) for trial in stored(storage)).values())


def test_a_stopped_search_resumes_to_the_unbroken_answer(journal, unbroken):
    storage = journal
    first = search(storage, trials=20)
    assert (first.trials, first.optimal) == (20, False)
    assert search(storage, trials=20).plans_priced == 0
    assert search(storage, trials=50).trials == 50
    last = search(storage)
    assert (last.plans, last.trials, last.optimal) == (unbroken.plans, unbroken.trials, True)
    assert most_repeats(storage) == 1


def test_a_killed_search_resumes_to_the_unbroken_answer(storage):
    assert status_of(start_worker(storage, fatal=3, top=5)) == -signal.SIGKILL
    assert (len(stored(storage)), len(stored(storage, TrialState.RUNNING))) == (2, 1)
    last, unbroken = search(storage, top=5), search("memory", top=5)
    assert (last.plans, last.trials) == (unbroken.plans, unbroken.trials)
    assert most_repeats(storage) == 1 and not stored(storage, TrialState.RUNNING)


def test_a_layout_that_kills_its_workers_is_given_up_and_the_proof_with_it(journal, unbroken):
    for _ in range(MOST_DEATHS):
        status_of(start_worker(journal, fatal=1))
    found = search(journal, top=3)
    (deadly,) = set(map(layout_of, stored(journal, TrialState.FAIL)))
    assert len(stored(journal, TrialState.FAIL)) == MOST_DEATHS
    assert deadly not in set(map(layout_of, stored(journal)))
    assert found.plans and not found.optimal


def test_a_live_worker_s_trial_is_left_alone(storage, unbroken):
    worker = start_worker(storage, fatal=3, number=signal.SIGSTOP, trials=10)
    try:
        os.waitid(os.P_PID, worker.pid, os.WSTOPPED)
        search(storage, trials=2)
        assert [trial.number for trial in stored(storage, TrialState.RUNNING)] == [2]
        os.kill(worker.pid, signal.SIGCONT)
        assert search(storage, trials=10).trials == 10
        assert status_of(worker) == 0 and most_repeats(storage) == 1
        assert len(stored(storage)) == 10 and stored(storage)[2].number == 2
    finally:
        worker.kill()


@pytest.mark.parametrize(
    ("storage", "exhaustive"),
    [("journal", True), ("sqlite", False), ("postgres", False)],
    indirect=["storage"],
)
def test_workers_that_start_at_once_share_the_trials(storage, exhaustive):
    stated = job(MODEL, accelerator={"pp_size": 1, "cp_size": 1, "tp_size": 1, "zero_stage": 0})
    alone, gate = search("memory", stated, exhaustive=exhaustive), FORK.Barrier(3)
    started = [start_worker(storage, gate=gate, stated=stated, exhaustive=exhaustive) for _ in range(3)]
    assert [status_of(worker) for worker in started] == [0, 0, 0]
    again = search(storage, stated, exhaustive=exhaustive)
    assert (again.plans, again.trials, again.plans_priced) == (alone.plans, alone.trials, 0)
    assert most_repeats(storage) == 1


def test_a_worker_is_dead_once_its_pid_is_another_s_or_its_host_is_silent():
    def is_dead(age_s=0, **changes):
        return workers.is_dead({"worker": workers.this_worker() | changes, "time": time.time() - age_s})

    assert not is_dead(age_s=1e6) and not is_dead(host="elsewhere", pid=2**22 + 1)
    assert is_dead(host="elsewhere", age_s=workers.SILENCE_S + 1)
    assert is_dead(started="0") == os.path.exists("/proc/self/stat")


def test_a_new_calibration_prices_again_and_keeps_measurements(storage, tmp_path):
    before, timed = search(storage, top=2), Measurement(status="ok", step_time_s=3.0, peak_memory_gib=1.0)
    StoredStudy(job(MODEL), "s", storage).measurements.add(before.plans[0].job, timed)
    path = tmp_path / "calibration.yaml"
    autopar.Calibration(device="h100-sxm-80gb", engine="torch", factors={"launch_s": 3.0}).save(path)
    slower = job(MODEL, cluster={"calibration": str(path)})
    after, fresh = search(storage, slower, top=2), search("memory", slower, top=2)
    assert after.plans == fresh.plans and after.trials == before.trials + fresh.trials
    (kept,) = StoredStudy(slower, "s", storage).measured()
    assert kept.measurement == timed
    assert (
        kept.estimate.step_time_s
        >= after.plans[0].estimate.step_time_s
        > before.plans[0].estimate.step_time_s
    )


def test_another_program_s_study_is_left_alone(journal):
    foreign = optuna.create_study(study_name="s", storage=JournalStorage(JournalFileBackend(journal)))
    foreign.optimize(lambda trial: 1.0, n_trials=1)
    with pytest.raises(autopar.InputError, match="another program's"):
        search(journal)
    assert len(foreign.trials) == 1 and not foreign.user_attrs


def test_stale_locks_and_a_torn_last_line_cost_no_finished_trial(tmp_path, journal, unbroken, monkeypatch):
    monkeypatch.setattr(locks, "GRACE_S", 0.1)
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


@pytest.mark.parametrize("change", [lambda line: "", lambda line: line.replace('_id":0', '_id":1')])
def test_a_line_that_is_changed_or_lost_shows_and_cutting_there_mends_the_study(tmp_path, journal, change):
    whole = search(journal, top=2)
    lines = (path := tmp_path / "s.journal").read_text().splitlines(keepends=True)
    path.write_text("".join([*lines[:5], change(lines[5]), *lines[6:]]))
    with pytest.raises(autopar.InputError, match="damaged at line 6"):
        search(journal, top=2)
    path.write_text("".join(lines[:5]))
    assert search(journal, top=2).plans == whole.plans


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


def test_a_wider_space_keeps_the_old_trials(storage):
    narrow, wide = (job(MODEL, accelerator={"tp_size": sizes, "cp_size": 1}) for sizes in (1, [1, 2]))
    first, second = search(storage, narrow, top=8), search(storage, wide, top=8)
    assert second.trials > first.trials and most_repeats(storage) == 1
    assert second.plans == search("memory", wide, top=8).plans
    assert search(storage, narrow, top=8).plans == first.plans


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
    assert shown("postgresql:///db?password=secret&user=me") == "postgresql:///db?password=***&user=me"
