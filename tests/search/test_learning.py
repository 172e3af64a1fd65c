"""A study's measured runs move its next search, with no further step."""

import pytest

import autopar
from autopar.config.loading import job_text, with_values
from autopar.errors import NoPlanFitsError
from autopar.search.measurement import Measurement
from autopar.search.study import learning
from autopar.search.study.measurements import MeasuredPlan, plan_key
from autopar.search.study.storage import open_storage
from autopar.search.study.stored import StoredStudy, stored_plan

pytestmark = pytest.mark.filterwarnings("ignore::autopar.search.study.learning.LearnedWarning")
OOM = Measurement(status="oom", reason="planted")


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return autopar.load_job(
        {
            "model": {"pretrained_model_name_or_path": "llama-3.1-8b"},
            "cluster": {"device": "h100-sxm-80gb"},
            "training": {"seq_len": 8192, "global_batch_size": 16},
            "accelerator": {"pp_size": 1, "cp_size": 1, "tp_size": [1, 2], "zero_stage": 3, "offload": False},
        }
    )


def record(job, plan, measurement):
    StoredStudy(job, None, None).measurements.add(plan, measurement)


def nominal(job):
    return autopar.estimate(with_values(job, {"cluster.calibration": None, "cluster.memory_margin": None}))


@pytest.mark.parametrize("names_its_own", [False, True])
def test_one_failed_launch_rules_out_its_neighbours(job, names_its_own):
    if names_its_own:
        autopar.Calibration(device="h100-sxm-80gb", engine="torch", factors={"matmul": 0.9}).save("own.yaml")
        job = with_values(job, {"cluster.calibration": "own.yaml"})
    failed = autopar.search(job).plans[0].job
    record(job, failed, OOM)
    with pytest.warns(learning.LearnedWarning, match="1 plan that failed"):
        after = autopar.search(job)
    for plan in after.plans:
        assert nominal(plan.job).peak_memory_gib < 0.97 * nominal(failed).peak_memory_gib
    assert plan_key(stored_plan(job, None, None, 1).job) == plan_key(after.plans[0].job)
    assert isinstance(after.plans[0].job.cluster.calibration, str) == names_its_own


def test_a_run_with_room_to_spare_frees_memory_and_the_plan_file_still_fits(job, tmp_path):
    job = with_values(job, {"accelerator.tp_size": 1, "training.seq_len": 16384})
    first = autopar.search(job).plans[0]
    slow_s, small_gib = 1.2 * first.estimate.step_time_s, 0.5 * first.estimate.peak_memory_gib
    record(job, first.job, Measurement(status="ok", step_time_s=slow_s, peak_memory_gib=small_gib))
    with pytest.warns(learning.LearnedWarning, match="calibrated to 1 measured run"):
        best = autopar.search(job).plans[0]
    assert best.estimate.basis == "calibrated" and not nominal(best.job).fits
    assert first.estimate.step_time_s < best.estimate.step_time_s < slow_s
    (path := tmp_path / "plan.yaml").write_text(job_text(best.job, path))
    assert autopar.estimate(autopar.load_job(path)) == best.estimate


def test_a_plan_that_ran_fits_in_its_plan_file_even_against_other_runs(job):
    *_, small, large = sorted(autopar.search(job).plans, key=lambda plan: plan.estimate.peak_memory_gib)
    record(job, small.job, OOM)
    peak_gib = large.estimate.usable_memory_gib
    record(job, large.job, Measurement(status="ok", step_time_s=1.0, peak_memory_gib=peak_gib))
    chosen = stored_plan(job, None, None, 1)
    assert plan_key(chosen.job) == plan_key(large.job) and autopar.estimate(chosen.job).fits


def test_a_slow_plan_that_was_trained_does_not_displace_a_clearly_faster_one(job):
    slow = autopar.search(with_values(job, {"accelerator.recompute": "full"})).plans[0]
    figures = {"step_time_s": slow.estimate.step_time_s, "peak_memory_gib": slow.estimate.peak_memory_gib}
    record(job, slow.job, Measurement(status="ok", **figures))
    chosen = stored_plan(job, None, None, 1)
    assert not isinstance(chosen, MeasuredPlan) and chosen.estimate.step_time_s < 0.9 * figures["step_time_s"]


def test_the_fit_is_made_once_for_each_set_of_runs(job, monkeypatch):
    fits, calibrate = [], learning.calibrate
    monkeypatch.setattr(learning, "calibrate", lambda runs: fits.append(len(runs)) or calibrate(runs))
    first, second = autopar.search(job).plans[:2]
    record(job, first.job, Measurement(status="ok", peak_memory_gib=60.0))
    assert fits == []
    autopar.search(job)
    assert autopar.search(job).plans_priced == 0
    autopar.search(with_values(job, {"accelerator.tp_size": 2, "optimizer.lr": 0.1}))
    record(job, second.job, OOM)
    stored_plan(job, None, None, 1)
    assert fits == [1, 2]


def test_a_run_with_other_settings_says_nothing_of_this_job(job):
    lean = with_values(job, {"optimizer.name": "sgd"})
    heavy, best = with_values(lean, {"optimizer.momentum": 0.9}), autopar.search(lean, top=1).plans[0]
    record(heavy, with_values(best.job, {"optimizer.momentum": 0.9}), OOM)
    assert autopar.search(lean, top=1).plans == [best]
    assert StoredStudy(heavy, None, None).learned.failed == {plan_key(best.job)}


def test_a_plan_that_crashed_is_never_listed(job):
    crashed = autopar.search(job, top=1).plans[0].job
    record(job, crashed, Measurement(status="crash", reason="planted"))
    (other,) = autopar.search(job, top=1).plans
    assert plan_key(other.job) != plan_key(crashed) and other.estimate.basis == "nominal"
    with pytest.raises(NoPlanFitsError, match="failed when it was measured"):
        autopar.search(crashed)


def test_a_trial_shows_its_chance_and_an_unsafe_layout_is_infeasible(job):
    result = autopar.search(job, exhaustive=True)
    storage, best = open_storage(None, result.study), result.plans[0].estimate
    trials = storage.get_all_trials(storage.get_study_id_from_name(result.study))
    feasible = [trial for trial in trials if trial.constraints["memory_gib"] <= 0]
    shown = min(feasible, key=lambda trial: trial.value).user_attrs
    assert shown["fit_probability"] == pytest.approx(best.fit_probability)
    assert shown["useful_tokens_per_s"] == pytest.approx(best.useful_tokens_per_s)
    assert all((trial in feasible) == (trial.user_attrs["fit_probability"] >= 0.9499) for trial in trials)
