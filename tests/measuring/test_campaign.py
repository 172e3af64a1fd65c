"""The loop, with stand-ins for the runs; test_launching has real ones."""

import json
from contextlib import suppress
from dataclasses import replace

import pytest
import yaml

import autopar
from autopar.config.loading import with_values
from autopar.measuring.campaign import Budget, measure
from autopar.search.measurement import Measurement
from autopar.search.study.measurements import plan_key
from autopar.search.study.stored import StoredStudy, stored_plan
from tests.helpers import job_tree
from tests.helpers.commands import run_command
from tests.search.test_risk import tight

pytestmark = pytest.mark.filterwarnings("ignore::autopar.search.study.learning.LearnedWarning")


class Cluster:
    """Gives these results in turn: a time as a multiple of the first estimate, a status or an exception."""

    def __init__(self, *results):
        self.results, self.ran, self.unit_s = list(results), [], None

    def __call__(self, job):
        result = self.results.pop(0)
        if isinstance(result, BaseException):
            raise result
        self.ran.append(job)
        if isinstance(result, str):
            return Measurement(status=result, reason="planted")
        estimate = autopar.estimate(with_values(job, {"cluster.calibration": None}))
        self.unit_s = self.unit_s or estimate.step_time_s
        return Measurement(
            status="ok", step_time_s=result * self.unit_s, peak_memory_gib=estimate.peak_memory_gib
        )


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tree = job_tree(cluster={"devices_per_node": 2}, training={"global_batch_size": 4}, codegen=False)
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(tree))
    return autopar.load_job("job.yaml")


def test_it_goes_on_past_failures_and_a_kill_and_apply_takes_the_fastest(job, tmp_path, capfd):
    cluster, budget = Cluster("crash", 2.0, KeyboardInterrupt(), "hang", 1.5), Budget(top=2, runs=4)
    with pytest.raises(KeyboardInterrupt):
        measure(job, cluster, budget, tmp_path / "c.yaml")
    found = measure(job, cluster, budget, tmp_path / "c.yaml")
    assert found.new_runs == 2 and len({plan_key(each) for each in cluster.ran}) == 4
    assert [plan.measurement.status for plan in found.plans] == ["ok", "ok", "crash", "hang"]
    assert autopar.Calibration.load(tmp_path / "c.yaml").runs == 2
    assert measure(job, cluster, budget, tmp_path / "c.yaml").new_runs == 0

    printed = run_command(capfd, "apply", "job.yaml", "-o", "plan.yaml", "--no-verify", "--json")
    assert "Chosen by measurement" in printed.err and json.loads(printed.out)["measured"]["status"] == "ok"
    chosen = autopar.load_job("plan.yaml")
    assert plan_key(chosen) == plan_key(cluster.ran[3]) and chosen.cluster.calibration["runs"] == 2
    repriced = with_values(job, {"cluster.calibration": "c.yaml", "optimizer.lr": 0.1})
    assert plan_key(stored_plan(repriced, None, None, 1).job) == plan_key(chosen)


def test_a_failed_plan_is_not_chosen_until_it_has_run_again(job, tmp_path):
    cluster, budget = Cluster("crash", 1.0), Budget(top=1, runs=1)
    measure(job, cluster, budget, tmp_path / "c.yaml")
    assert plan_key(stored_plan(job, None, None, 1).job) != plan_key(cluster.ran[0])
    measure(job, cluster, replace(budget, retries=True), tmp_path / "c.yaml")
    assert plan_key(stored_plan(job, None, None, 1).job) == plan_key(cluster.ran[0])


def test_runs_are_not_counted_as_trials_nor_chosen_outside_the_space(job, tmp_path):
    before = autopar.search(job)
    best = before.plans[0].job
    stored = StoredStudy(job, None, None)
    stored.measurements.add(best, Measurement(status="ok", step_time_s=before.plans[0].estimate.step_time_s))
    assert autopar.search(job, trials=1).trials == before.trials + 1  # One is priced again.
    other = 3 - best.accelerator.tp_size
    narrowed = with_values(job, {"accelerator.tp_size": other})
    assert stored_plan(narrowed, None, None, 1).job.accelerator.tp_size == other


def test_no_run_starts_after_the_time_is_up(job, tmp_path):
    found = measure(job, Cluster(), Budget(top=1, runs=1, minutes=0), tmp_path / "c.yaml")
    assert (found.new_runs, found.is_complete) == (0, False)


@pytest.mark.slow
def test_a_campaign_that_was_killed_runs_what_an_unbroken_one_does_and_ends_on_its_winner(tmp_path):
    job = autopar.load_job(
        {
            "model": {"pretrained_model_name_or_path": "llama-3.1-8b"},
            "cluster": {"device": "h100-sxm-80gb"},
            "training": {"seq_len": 8192, "global_batch_size": 16},
            "accelerator": {"pp_size": 1, "tp_size": [1, 2], "cp_size": [1, 2], "offload": False}
            | {"zero_stage": 3, "recompute": "full"},
            "optimizer": {"name": "adamw"},
        }
    )
    truth = autopar.Calibration(device="h100-sxm-80gb", engine="torch", factors={"gather_share": 0.1})

    def campaign(folder, kills):
        ran, storage = [], str(tmp_path / folder)

        def run(plan):
            if len(ran) in kills:
                kills.remove(len(ran))
                raise KeyboardInterrupt
            ran.append(plan_key(plan))
            true = autopar.estimate(plan, truth)
            return Measurement(
                status="ok", step_time_s=true.step_time_s, peak_memory_gib=true.peak_memory_gib
            )

        while True:
            with suppress(KeyboardInterrupt):
                return ran, measure(job, run, Budget(top=3, runs=4), tmp_path / "c.yaml", storage=storage)

    ran, found = campaign("unbroken", [])
    assert found.is_complete and campaign("killed", [2])[0] == ran
    chosen = stored_plan(job, None, str(tmp_path / "unbroken"), 1)
    assert chosen.measurement.step_time_s == min(plan.measurement.step_time_s for plan in found.plans)


@pytest.mark.parametrize("status", ["ok", "oom"])
def test_the_riskier_plan_is_run_after_the_winner_and_chosen_only_if_it_ran(tmp_path, status):
    job, storage, ran = tight(14), str(tmp_path), []

    def run(plan):
        ran.append(plan)
        if len(ran) == 2 and status == "oom":
            return Measurement(status="oom", reason="planted")
        # No peak is given, so that the chance of the riskier plan stays below what the job asks for.
        return Measurement(status="ok", step_time_s=autopar.estimate(plan).step_time_s)

    first = autopar.search(job, storage=storage, top=1)
    measure(job, run, Budget(top=1, runs=2), tmp_path / "c.yaml", storage=storage)
    winner, riskier = (plan_key(plan.job) for plan in (first.plans[0], first.riskier))
    assert [plan_key(plan) for plan in ran] == [winner, riskier]
    assert plan_key(stored_plan(job, None, storage, 1).job) == (riskier if status == "ok" else winner)
