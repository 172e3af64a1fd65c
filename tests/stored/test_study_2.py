"""Format 2 of a study and of its measured runs. The folder never changes, and later versions must open it.

Its journal has an archive, the present study with a waiting trial, and two runs whose figures are made up.
"""

import json
import shutil
from pathlib import Path

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

import autopar
from autopar.search.measurement import Measurement
from autopar.search.study.measurements import plan_key
from autopar.search.study.stored import StoredStudy, stored_plan
from tests.helpers.commands import run_command


@pytest.fixture
def journal(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "v2/study", tmp_path / "copy"))
    return next(Path.cwd().glob("*.journal"))


def test_the_study_keeps_its_trials_and_runs_the_one_that_waits(journal, capfd):
    storage = JournalStorage(JournalFileBackend(str(journal)))

    def finished():
        names = optuna.get_all_study_names(storage)
        studies = (optuna.load_study(study_name=name, storage=storage) for name in names)
        return [(t.params, t.value, t.user_attrs) for study in studies for t in study.trials if t.value]

    before = finished()
    (listed,) = json.loads(run_command(capfd, "studies", "--storage", ".", "--json").out)["studies"]
    assert (listed["study"], listed["trials"], listed["measured"]) == (journal.stem, 5, 2)
    found = autopar.search(autopar.load_job("job.yaml"), storage=".")
    after = finished()
    assert found.study == journal.stem and found.optimal and all(trial in after for trial in before)
    assert [own["micro_batch_size"] for _, _, own in after if own.get("memo") == "ours"] == [1]


def test_the_measured_runs_keep_their_plans_and_figures(journal):
    job = autopar.load_job("job.yaml")
    ran, failed = StoredStudy(job, None, ".").measured()
    assert ran.measurement == Measurement(status="ok", step_time_s=0.25, peak_memory_gib=1.5, steps=3)
    assert failed.measurement == Measurement(status="oom", reason="out of memory")
    assert (ran.job.accelerator.tp_size, ran.job.accelerator.offload) == (2, True)
    chosen = stored_plan(job, None, ".", 1)
    assert (plan_key(chosen.job), chosen.measurement) == (plan_key(ran.job), ran.measurement)
