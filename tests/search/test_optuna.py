"""A study as someone who knows only Optuna reads it, adds to it and guides it."""

import itertools
import os
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import optuna
import pytest
import yaml
from optuna import samplers
from optuna.distributions import CategoricalDistribution, IntDistribution
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend, JournalFileSymlinkLock
from optuna.trial import TrialState

import autopar
from autopar.plan.resolving import plan_of
from autopar.plan.workload import workload_of
from autopar.search.branch import Layout
from autopar.search.grid import LAYOUT_KEYS
from autopar.search.measurement import Measurement
from autopar.search.study.locks import JournalLock
from autopar.search.study.storage import open_storage
from autopar.search.study.stored import StoredStudy, stored_plan
from tests.helpers import ROOT, job

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
every_storage = pytest.mark.parametrize("storage", ["journal", "sqlite", "postgres"], indirect=True)


def small(cluster=None, **plan):
    plan = {"tp_size": [1, 2], "cp_size": 1, "pp_size": [1, 2], "zero_stage": [0, 3]} | plan
    return job(cluster={"devices_per_node": 4} | (cluster or {}), accelerator=plan)


def search(storage, stated=None, **options):
    return autopar.search(stated or small(), storage=storage, **{"study": "s", "top": 2} | options)


def backend(storage):
    return storage if "://" in storage else JournalStorage(JournalFileBackend(storage))


def load(storage, name="s"):
    return optuna.load_study(study_name=name, storage=backend(storage))


def enqueued(storage):
    return [trial for trial in load(storage).trials if "fixed_params" in trial.system_attrs]


def assert_best_is_winner(storage, result):
    best, winner = load(storage, result.study).best_trial, result.plans[0]
    plan = plan_of(workload_of(winner.job))
    assert {key: best.params[key] for key in LAYOUT_KEYS} == {key: getattr(plan, key) for key in LAYOUT_KEYS}
    assert best.user_attrs["micro_batch_size"] == plan.micro_batch_size
    assert best.user_attrs["recompute"] == plan.describe_recompute()
    assert best.value == pytest.approx(winner.estimate.step_time_s, rel=1e-8)
    for name in ("tokens_per_s", "mfu", "peak_memory_gib"):
        assert best.user_attrs[name] == pytest.approx(getattr(winner.estimate, name))


def limited(share):
    """The small job on devices that can hold this share of what its winner needs."""
    winner = search("memory").plans[0].estimate
    usable_gib = winner.peak_memory_gib * share
    total_gib = workload_of(small()).hardware.memory_bytes / 2**30
    return small({"memory_margin": 0.02 + (winner.usable_memory_gib - usable_gib) / total_gib})


@every_storage
def test_trials_have_the_job_s_names_real_ranges_and_flat_attributes(storage):
    result, study = search(storage), load(storage)
    assert_best_is_winner(storage, result)
    assert study.metric_names == ["step_time_s"] and len(study.trials) == result.trials
    for trial in study.trials:
        assert set(trial.params) == {"nodes", *LAYOUT_KEYS}
        assert trial.distributions["tp_size"] == IntDistribution(1, 2, log=True)
        assert trial.distributions["dp_size"] == IntDistribution(1, 4, log=True)
        assert trial.distributions["ep_size"].single()  # The model has no experts.
        assert trial.distributions["zero_stage"] == CategoricalDistribution([0, 3])
        assert all(isinstance(value, str | int | float) for value in trial.user_attrs.values())
        assert trial.constraints["memory_gib"] < 0


def test_overrides_are_parameters_that_can_be_enqueued(journal, tmp_path):
    chunked = {"match": "lm_head", "replace_module": {"_target_": "autopar.modules.ChunkedLoss", "chunks": 2}}
    (space := tmp_path / "space.yaml").write_text(yaml.safe_dump({"overrides": {"loss": ["none", chunked]}}))
    stated = job(cluster={"devices_per_node": 1}, search={"space": str(space)})
    optuna.create_study(study_name="s", storage=backend(journal)).enqueue_trial(
        {"overrides.loss": "ChunkedLoss 2"}
    )
    search(journal, stated, top=1)
    (trial,) = enqueued(journal)
    assert trial.params["overrides.loss"] == "ChunkedLoss 2"
    assert trial.distributions["overrides.loss"].choices == ("none", "ChunkedLoss 2")


@every_storage
def test_the_best_trial_is_the_winner_after_every_change(storage, tmp_path):
    path = tmp_path / "calibration.yaml"
    autopar.Calibration(device="h100-sxm-80gb", engine="torch", factors={"launch_s": 3.0}).save(path)
    calibrated, winners = small({"calibration": str(path)}), set()
    for stated in (small(), calibrated, limited(0.9), small(tp_size=1), small(cp_size=[1, 2]), small()):
        result = search(storage, stated)
        assert_best_is_winner(storage, result)
        assert result.plans == search("memory", stated).plans
        winners.add(result.plans[0].estimate.step_time_s)
    assert len(winners) >= 4 and result.plans_priced == 0
    timed = Measurement(status="ok", step_time_s=1e-9, peak_memory_gib=1.0)
    StoredStudy(small(), "s", storage).measurements.add(result.plans[1].job, timed)
    assert_best_is_winner(storage, result)
    assert stored_plan(calibrated, "s", storage, 1).measurement == timed
    assert_best_is_winner(storage, search("memory", calibrated, study="s"))
    run, plan = load(storage, "s@measured").best_trial, plan_of(workload_of(result.plans[1].job))
    assert run.value == 1e-9 and run.user_attrs["peak_memory_gib"] == 1
    assert all(run.params[key] == getattr(plan, key) for key in (*LAYOUT_KEYS, "micro_batch_size"))


@pytest.mark.parametrize("sampler", ["bound", "random"])
def test_optuna_breaks_an_exact_tie_as_autopar_does(journal, monkeypatch, sampler):
    solve = Layout.solve
    monkeypatch.setattr(Layout, "solve", lambda self, **kw: replace(solve(self, **kw), step_time_s=100.0))
    result = search(journal, sampler=sampler, trials=8)
    study, plan = load(journal), plan_of(workload_of(result.plans[0].job))
    assert study.best_trial.number > 0 and [t.value for t in study.trials] == pytest.approx([100] * 8)
    assert all(study.best_params[key] == getattr(plan, key) for key in LAYOUT_KEYS)


@every_storage
def test_enqueued_trials_are_filled_in_and_never_displace_the_winner(storage):
    optuna.create_study(study_name="s", storage=backend(storage)).enqueue_trial({"tp_size": 2})
    assert search(storage).optimal
    study = load(storage)
    study.enqueue_trial({"pp_size": 2, "micro_batch_size": 1, "recompute": "full"}, {"memo": "ours"})
    study.enqueue_trial({"accelerator.cp_size": 2})
    study.enqueue_trial({"tp_size": 3})
    study.enqueue_trial({"tp_sise": 2})
    study.enqueue_trial({"zero_stage": "auto", "tp_size": [2]})
    with pytest.warns(autopar.AutoparWarning, match="cannot run"):
        result = search(storage)
    assert result.optimal and result.plans == search("memory").plans
    assert_best_is_winner(storage, result)
    first, recipe, outside, illegal, misspelt, loose = enqueued(storage)
    assert first.value == pytest.approx(search("memory", small(tp_size=2)).plans[0].estimate.step_time_s)
    assert first.params == loose.params and first.params["tp_size"] == 2
    wanted = {"micro_batch_size": 1, "recompute": "full", "memo": "ours"}
    assert recipe.params["pp_size"] == 2 and wanted.items() <= recipe.user_attrs.items()
    assert outside.user_attrs["cp_size"] == 2 and outside.constraints["outside_search_space"] == 1
    assert illegal.state == misspelt.state == TrialState.FAIL
    assert "tp_size" in illegal.user_attrs["error"] and "did you mean tp_size" in misspelt.user_attrs["error"]


def test_enqueued_trials_are_priced_again_under_a_new_setting(storage):
    search(storage)
    load(storage).enqueue_trial({"pp_size": 2, "micro_batch_size": 1}, {"memo": "finished"})
    search(storage)
    load(storage).enqueue_trial({"tp_size": 2}, {"memo": "waiting"})
    result = search(storage, small({"memory_margin": 0.1}))
    assert_best_is_winner(storage, result)
    found = {trial.user_attrs["memo"]: trial.state for trial in enqueued(storage)}
    assert found == {"finished": TrialState.COMPLETE, "waiting": TrialState.COMPLETE}


def test_a_faster_plan_that_is_not_offered_or_does_not_fit_is_not_the_best_trial(journal):
    search(journal, stated := small(tp_size=1))
    load(journal).enqueue_trial({"tp_size": 2})
    assert_best_is_winner(journal, search(journal, stated))
    assert enqueued(journal)[0].value < load(journal).best_value
    plan = plan_of(workload_of(search("memory").plans[0].job))
    whole = {key: value for key, value in vars(plan).items() if key != "pp_split"}
    load(journal).enqueue_trial(whole | {"recompute": plan.describe_recompute()})
    assert_best_is_winner(journal, search(journal, limited(0.9)))
    too_large = enqueued(journal)[-1]
    assert too_large.constraints["memory_gib"] > 0 and too_large.value < load(journal).best_value


def test_a_recipe_is_not_the_best_trial_of_a_search_that_stops_early(journal):
    optuna.create_study(study_name="s", storage=backend(journal)).enqueue_trial({"recompute": "full"})
    assert_best_is_winner(journal, search(journal, trials=1))


@pytest.mark.parametrize("name", ["TPE", "Random", "QMC", "BruteForce", "NSGAII"])
def test_any_sampler_guides_the_search_and_resumes(journal, name):
    def sampler():
        return getattr(samplers, f"{name}Sampler")(
            seed=0, **{"population_size": 3} if name == "NSGAII" else {}
        )

    search(journal, sampler=sampler(), trials=4)
    result = search(journal, sampler=sampler())
    assert result.optimal and result.plans == search("memory").plans
    assert_best_is_winner(journal, result)
    tried = [tuple(trial.params.items()) for trial in load(journal).trials]
    search(journal, study="by bound", trials=4)
    assert len(set(tried)) == len(tried)
    assert tried[:4] != [tuple(trial.params.items()) for trial in load(journal, "by bound").trials]


def test_a_grid_is_followed_to_its_end_with_the_keys_that_it_omits_left_free(journal):
    search(journal, sampler=samplers.GridSampler({"tp_size": [1, 2], "pp_size": [1, 2]}), top=20)
    tried = sorted((trial.params["tp_size"], trial.params["pp_size"]) for trial in load(journal).trials)
    assert tried == [(1, 1), (1, 2), (2, 1), (2, 2)]
    with pytest.raises(autopar.InputError, match="no valid zero_stage"):
        search(journal, sampler=samplers.GridSampler({"zero_stage": [7]}), top=20)


@every_storage
def test_two_searches_with_different_settings_share_a_name(storage, monkeypatch):
    solve, count, other, results = Layout.solve, itertools.count(1), small(tp_size=2), []
    for stated in (small(), other):  # With both archives in place, SQLite reuses the study's id.
        search(storage, stated, trials=1)

    def solve_after_the_other(self, **options):
        if next(count) == 1:
            results.append(search(storage, other))
        return solve(self, **options)

    monkeypatch.setattr(Layout, "solve", solve_after_the_other)
    results.append(search(storage, top=4))
    assert results[0].study == "s" and results[1].study.startswith("s@")
    assert [result.plans for result in results] == [
        search("memory", other).plans,
        search("memory", top=4).plans,
    ]
    for result in results:
        assert_best_is_winner(storage, result)


def test_autopar_and_optuna_wait_for_each_other_s_lock(journal):
    study = optuna.create_study(study_name="s", storage=backend(journal))
    theirs = JournalFileSymlinkLock(journal)

    def assert_waits(write):
        size, thread = os.path.getsize(journal), threading.Thread(target=write)
        thread.start()
        thread.join(0.2)
        assert thread.is_alive() and os.path.getsize(journal) == size
        return thread

    with JournalLock(Path(journal)).held():
        thread, target = (
            assert_waits(lambda: study.enqueue_trial({"tp_size": 2})),
            os.readlink(f"{journal}.lock"),
        )
    thread.join()
    theirs.acquire()
    thread = assert_waits(lambda: optuna.create_study(study_name="t", storage=open_storage(journal, "s")))
    theirs.release()
    thread.join()
    os.symlink(target, f"{journal}.lock")  # As a killed worker leaves it.
    search(journal)
    assert enqueued(journal)[0].state == TrialState.COMPLETE and not os.path.lexists(f"{journal}.lock")


def test_a_version_1_study_migrates_whole_wherever_a_kill_stops_it(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/v1", tmp_path / "copy"))
    (path,), stated = Path().glob("*.journal"), autopar.load_job("job.yaml")
    journal, name = str(path.resolve()), path.stem

    def contents(suffix):
        return [(t.state, t.value, t.params, t.user_attrs) for t in load(journal, name + suffix).trials]

    old, written = contents(""), len(path.read_bytes().splitlines())
    timed = [value for _, value, _, attributes in old if "measured" in attributes]
    StoredStudy(stated, None, ".")
    runs, lines = contents("@measured"), path.read_bytes().splitlines(keepends=True)
    assert len(runs) == len(timed) == 2 and all(params["zero_stage"] == 3 for _, _, params, _ in runs)
    for kept in range(written, len(lines) + 1):
        path.write_bytes(b"".join(lines[:kept]) + b'{"op_code":4,"wor')
        assert len(StoredStudy(stated, None, ".").measured()) == 2
        assert (contents("@v1"), contents("@measured")) == (old, runs)
    assert_best_is_winner(journal, autopar.search(stated, storage="."))
