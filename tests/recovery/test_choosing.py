"""Which plan follows one that lacked memory, and what a plan file records. No ranks are started."""

import os
import resource
import signal
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from autopar.codegen.bundle import bundle_of
from autopar.config.loading import load_job, with_values
from autopar.cost.estimate import estimate
from autopar.errors import AutoparError, InputError, NoPlanFitsError
from autopar.launch import shortage
from autopar.launch.shortage import ShortageError, TooLargeError, shortage_in
from autopar.launch.supervisor import fork_rank
from autopar.recovery.chosen import as_asked, stated_options, with_choices, with_fixed
from autopar.recovery.history import HISTORY_FILE
from autopar.recovery.recording import StudyRecorder, with_study
from autopar.recovery.stepping import MOST_STEPS_DOWN, first_plan, next_plan
from autopar.search.measurement import Measurement
from autopar.search.study.running import search
from autopar.training.feedback import StepRecord
from autopar.training.room import check_free_memory, why_not_as_priced
from autopar.training.timing import Timing
from tests.helpers import save_job
from tests.helpers.commands import run_command
from tests.helpers.runs import run_job

FULL = ShortageError("rank 3 ran out of memory")


@pytest.fixture(scope="module")
def searched():
    """A large model's best plan, where the user has fixed some keys and listed others."""
    job = load_job(
        {
            "model": {"pretrained_model_name_or_path": "llama-3.1-8b"},
            "cluster": {"device": "h100", "nodes": 2},
            "training": {"seq_len": 4096, "global_batch_size": 64, "dtypes": {"optimizer_states": "auto"}},
            "optimizer": {"name": "adamw"},
            "accelerator": {"pp_size": 1, "cp_size": 1, "tp_size": [1, 2]},
            "codegen": False,
        }
    )
    return with_choices(search(job, storage="memory", top=1).plans[0].job, job)


@pytest.fixture
def plan(searched, tmp_path):
    return with_values(searched, {"training.output_dir": str(tmp_path / "out")})


def test_each_step_down_is_clearly_smaller_keeps_the_mathematics_and_is_remembered(plan, tmp_path):
    jobs = [plan]
    for steps_down in range(2):
        jobs.append(next_plan(jobs[-1], FULL, steps_down))
        old, new = jobs[-2:]
        assert estimate(new).peak_memory_gib < 0.95 * estimate(old).peak_memory_gib
        assert (new.cluster, new.training.dtypes, new.plan_overrides) == (
            old.cluster,
            old.training.dtypes,
            old.plan_overrides,
        )
        assert new.accelerator.pp_size == new.accelerator.cp_size == 1 and new.accelerator.tp_size in (1, 2)
    saved = load_job(tmp_path / "out" / "safer-plan.yaml")
    assert saved.to_dict() == {"version": 1} | jobs[-1].to_dict()
    longer = with_values(plan, {"training.steps": 5000})
    assert stated_options(first_plan(longer, True)) == stated_options(jobs[-1])
    other = with_values(plan, {"training.seq_len": 2048})
    assert first_plan(other, True) == other


def test_a_key_that_was_edited_or_set_is_the_user_s(plan):
    key, rows = "training.micro_batch_size", plan.training.micro_batch_size
    assert key not in stated_options(as_asked(plan))
    assert as_asked(plan).accelerator.tp_size == (1, 2)
    assert stated_options(as_asked(with_values(plan, {key: rows + 1})))[key] == rows + 1
    assert stated_options(as_asked(with_fixed(plan, [f"{key}={rows}"])))[key] == rows
    section = stated_options(as_asked(with_fixed(plan, ["accelerator={...}"])))
    assert section["accelerator.dp_size"] == plan.accelerator.dp_size and key not in section


def test_a_plan_without_a_record_is_fixed_and_the_error_names_keys_that_are_enough(plan):
    old = with_values(plan, {"search": None, "accelerator.offload": False})
    with pytest.raises(AutoparError, match="which the job fixes") as caught:
        next_plan(old, FULL, 0)
    with pytest.raises(NoPlanFitsError, match=r"at an earlier start.*--no-memory-check"):
        first_plan(old, True)
    assert first_plan(old, False) == old
    freed = with_values(old, {key: "auto" for key in stated_options(old) if key in str(caught.value)})
    assert estimate(first_plan(freed, True)).peak_memory_gib < estimate(old).peak_memory_gib


def test_a_recorded_successor_gives_way_to_a_key_that_is_fixed_later(plan):
    before, after = stated_options(plan), stated_options(next_plan(plan, FULL, 0))
    key = next(key for key in before if before[key] != after.get(key))
    assert stated_options(first_plan(with_fixed(plan, [f"{key}=x"]), True))[key] == before[key]


def test_a_plan_that_was_only_priced_too_large_is_taken_once_it_is_priced_to_fit(plan):
    tight = with_values(plan, {"cluster.memory_margin": 0.4})
    safer = next_plan(tight, TooLargeError("not expected to fit", "estimate"), 0)
    assert stated_options(first_plan(tight, True)) == stated_options(safer) != stated_options(plan)
    assert first_plan(plan, True) == plan


def test_what_ends_the_run_instead(plan, tmp_path):
    stopping = ShortageError("full")
    stopping.was_stopping = True
    for job, error, steps_down, reason in (
        (with_values(plan, {"training.on_oom": "stop"}), FULL, 0, "training.on_oom=step_down"),
        (plan, FULL, MOST_STEPS_DOWN, "has stepped down 4 times"),
        (plan, stopping, 0, "asked to stop"),
        (plan, ShortageError("killed", "host"), 0, "memory of the node"),
    ):
        with pytest.raises(AutoparError, match=reason):
            next_plan(job, error, steps_down)
    assert [path.name for path in (tmp_path / "out").iterdir()] == [HISTORY_FILE]
    (tmp_path / "out" / HISTORY_FILE).write_text("{")
    with pytest.raises(InputError, match="is damaged; remove it"):
        first_plan(plan, True)


def test_an_edited_bundle_is_not_left_behind(tmp_path):
    save_job(with_values(run_job(tmp_path / "out"), {"codegen": True}), tmp_path / "job.yaml")
    bundle = bundle_of(job := load_job(tmp_path / "job.yaml"))
    bundle.write()
    bundle.path.write_text(bundle.text + "# mine\n")
    with pytest.raises(AutoparError, match="was edited by hand, and another plan"):
        next_plan(job, FULL, 0)


def test_memory_that_another_process_holds_is_allowed_for_but_not_remembered(plan):
    safer = next_plan(plan, TooLargeError("taken", "taken", free_gib=40), 0)
    assert estimate(with_values(safer, {"cluster.memory_gib": 44})).fits
    assert first_plan(plan, True) == plan


def test_the_check_before_the_first_step_sees_what_is_free(plan):
    if not os.path.exists("/proc/meminfo"):
        pytest.skip("only Linux says what is free")
    predicted = replace(estimate(plan), device="cpu", usable_memory_gib=1e6)
    check_free_memory(replace(predicted, peak_memory_gib=1e-3))
    with pytest.raises(TooLargeError, match="GiB are free for rank 0") as caught:
        check_free_memory(replace(predicted, peak_memory_gib=1e5))
    assert 0 < caught.value.free_gib * 2**30 < os.sysconf("SC_PHYS_PAGES") * resource.getpagesize()


@pytest.mark.parametrize(
    ("card", "free_gib", "reason"),
    [
        ("NVIDIA H100 80GB HBM3", 78, None),
        ("NVIDIA A100-SXM4-80GB", 78, "runs on a100-sxm-80gb"),
        ("NVIDIA H100 80GB HBM3", 50, "only 50 GiB of its device"),
    ],
)
def test_a_run_on_another_card_or_a_shared_one_is_not_recorded(plan, monkeypatch, card, free_gib, reason):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: card)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free_gib << 30, 80 << 30))
    found, timing = why_not_as_priced(estimate(plan)), Timing(plan, recorder := Mock())
    assert reason in found if reason else found is None
    if found:
        timing.withhold(found)
    timing.add(Mock(StepRecord, peak_memory_gib=1.0, step_time_s=1.0, slowed=False))
    timing.finish()
    assert recorder.record_steps.called == (reason is None)


def test_failed_allocations_are_told_from_other_errors():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert shortage_in(caught.value) == shortage_in(MemoryError()) == "host"
    assert shortage_in(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")) == "device"
    assert shortage_in(RuntimeError("Connection closed by peer")) is None
    assert shortage_in(InputError("row 3 is 'out of memory'")) is None


@pytest.mark.parametrize("linux_kills", [0, 1])
def test_a_killed_rank_counts_only_if_linux_has_just_killed_for_memory(monkeypatch, linux_kills):
    # No test may exhaust the machine, so the kill is real and the count is not.
    before = shortage.kills_for_memory()
    rank = fork_rank(0, lambda pipe: os.kill(os.getpid(), signal.SIGKILL))
    rank.process.join()
    monkeypatch.setattr(shortage, "kills_for_memory", lambda: before + linux_kills)
    rank.update()
    assert isinstance(rank.outcome.as_error(), ShortageError) == bool(linux_kills)


@pytest.mark.parametrize(
    ("storage", "written"),
    [
        ("postgresql://me:s3cret@localhost/db", "postgresql://me@localhost/db"),
        (
            "postgresql://localhost/db?password=s3cret&sslmode=require",
            "postgresql://localhost/db?sslmode=require",
        ),
        ("mssql+pyodbc:///?odbc_connect=UID%3Dme%3BPWD%3Ds3cret", "mssql+pyodbc:///"),
        ("sqlite:///a.db", "sqlite:///{here}/a.db"),
        (None, "{here}/studies"),
        ("memory", None),
    ],
)
def test_a_plan_names_its_storage_from_anywhere_and_without_a_password(
    plan, tmp_path, monkeypatch, storage, written
):
    monkeypatch.chdir(tmp_path)
    save_job(with_study(plan, plan, "mine", storage), path := tmp_path / "plans" / "plan.yaml")
    assert load_job(path).search.storage == (written and written.format(here=tmp_path))
    (moved := tmp_path / "moved").mkdir()
    path.parent.rename(moved / "plans")
    assert load_job(moved / "plans" / "plan.yaml").search.storage == (written and written.format(here=moved))


def test_a_missing_study_is_a_warning_and_is_not_made(plan, tmp_path, capfd):
    recorder = StudyRecorder()
    recorder.record(with_study(plan, plan, "gone", str(tmp_path / "studies")), Measurement(status="oom"))
    recorder.wait()
    assert "warning: this run is not recorded in the study gone: there is no" in capfd.readouterr().err
    assert not (tmp_path / "studies").exists()


def test_train_exits_with_3_where_no_plan_is_expected_to_fit(tmp_path, capfd):
    save_job(run_job(tmp_path / "out", cluster__memory_gib=1e-5), tmp_path / "job.yaml")
    said = run_command(capfd, "train", tmp_path / "job.yaml", status=3).err
    assert "not expected to fit" in said and "--no-memory-check" in said and not (tmp_path / "out").exists()
