import errno
import fcntl
import json
import os
import shutil
import threading

import pytest
import torch
from transformers import AutoModelForCausalLM

import autopar
from autopar.errors import AutoparError, InputError, NoPlanFitsError
from autopar.launch.watchdog import blame
from autopar.training import locking, output
from autopar.training.loop import train
from tests.helpers.runs import column, final_weights, metrics, run, run_job, saved_steps, write_rows


def test_feedback_and_a_validation_that_changes_nothing(tmp_path, capfd):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    out, held_out, plan = tmp_path / "out", write_rows(tmp_path / "held-out.jsonl", 7), {"dp_size": 2}
    plain = run(tmp_path / "plain", plan=plan)
    rows = run(out, plan=plan, data__validation_path=str(held_out), validate_every=3, tensorboard=True)
    assert column(rows) == column(plain)
    assert column(rows, "slowed") == [True, True, True, False]  # The third step has a longer row.
    assert [row["step"] for row in rows if "validation_loss" in row] == [3, 4]

    model = AutoModelForCausalLM.from_pretrained(out / "final")
    texts = [torch.tensor([json.loads(line)["input_ids"]]) for line in held_out.read_text().splitlines()]
    total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in texts)
    assert rows[-1]["validation_loss"] == pytest.approx(
        total / sum(ids.numel() - 1 for ids in texts), abs=1e-5
    )

    last, predicted = rows[-1], autopar.estimate(run_job(out, plan=plan))
    assert last["tokens_per_s"] == pytest.approx(4 * 16 / (last["step_time_s"] + last["data_time_s"]))
    rate = predicted.useful_tokens_per_s
    assert last["mfu"] / last["useful_tokens_per_s"] == pytest.approx(predicted.mfu / rate)
    line = [line for line in capfd.readouterr().err.splitlines() if line.startswith("step 4/4")][-1]
    assert f"(predicted {rate:,.0f})" in line and f"({predicted.peak_memory_gib:.3g})" in line
    board = events.EventAccumulator(str(out / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(column(rows))


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path):
    out, settings = tmp_path / "out", {"checkpoint_every": 1, "checkpoints_kept": 1}
    run(out, steps=2, **settings)
    weights = final_weights(out)
    with pytest.raises(AutoparError, match=r"at step 4 .* not finite.*go back to step 2") as caught:
        run(out, steps=9, optimizer__lr=1e30, **settings)
    assert caught.value.exit_status == 1 and saved_steps(out) == ["2", "3"]
    assert column(metrics(out), "step") == [1, 2, 3, 4] and metrics(out)[-1]["grad_norm"] is None
    torch.testing.assert_close(final_weights(out), weights)


def test_weights_that_are_not_finite_are_never_saved(tmp_path):
    with pytest.raises(AutoparError, match="weights that are not finite"):
        run(tmp_path / "out", steps=1, optimizer__lr=1e30, optimizer__weight_decay=1e30)
    assert saved_steps(tmp_path / "out") == [] and not (tmp_path / "out" / "final").exists()


def test_fp16_skips_overflows_and_resumes_its_scale(tmp_path):
    # Nearly every token is masked, so the few that count have large gradients.
    row = {"input_ids": [1, 2], "labels": [-100, 2]}
    (tmp_path / "short.jsonl").write_text(json.dumps(row) + "\n")
    settings = {"global_batch_size": 1, "data__path": str(tmp_path / "short.jsonl"), "optimizer__lr": 1e-4}
    (exact,) = run(tmp_path / "fp32", steps=1, **settings)
    run(tmp_path / "out", precision="fp16", steps=1, **settings)
    rows = run(tmp_path / "out", precision="fp16", steps=10, **settings)
    skipped = column(rows, "grad_norm").count(None)
    assert 0 < skipped < 9
    assert column(rows, "loss_scale")[: skipped + 1] == [2.0 ** (16 - count) for count in range(skipped + 1)]
    assert set(column(rows)[: skipped + 1]) == {rows[0]["loss"]} and rows[-1]["loss"] < rows[0]["loss"]
    assert rows[skipped]["grad_norm"] == pytest.approx(exact["grad_norm"], rel=0.02)


def test_two_runs_cannot_share_an_output_folder(tmp_path):
    (tmp_path / "out").mkdir()
    with (tmp_path / "out" / ".lock").open("a") as held:
        fcntl.lockf(held, fcntl.LOCK_EX)
        with pytest.raises(InputError, match="another run is writing"):
            run(tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == [".lock"]


@pytest.mark.parametrize("cause", [errno.ENOLCK, errno.ENOSYS])
def test_without_file_locks_a_live_run_is_still_kept_out_and_a_dead_one_is_not(tmp_path, monkeypatch, cause):
    def refuse(*args):
        raise OSError(cause, os.strerror(cause))

    monkeypatch.setattr(fcntl, "lockf", refuse)
    monkeypatch.setattr(locking, "_RENEWAL_S", 0.02)
    with output.claimed(tmp_path), pytest.raises(InputError, match="another run is writing"):
        output.claimed(tmp_path).__enter__()
    assert [path.name for path in tmp_path.iterdir()] == [".lock"]

    (tmp_path / ".lease").write_text("a run that was killed")
    monkeypatch.setattr(locking, "_LEASE_S", 0.1)
    errors, has_aborted = [], threading.Event()
    monkeypatch.setattr(locking, "abort", lambda error: (errors.append(error), has_aborted.set()))
    with output.claimed(tmp_path):
        assert not errors
        (tmp_path / ".lease").write_text("a run that took over while this one was suspended")
        assert has_aborted.wait(30) and "another run has taken over" in str(errors[0])
    assert (tmp_path / ".lease").exists()


def test_metrics_and_curves_that_no_checkpoint_leads_to_are_kept(tmp_path, capfd):
    pytest.importorskip("tensorboard")
    out = tmp_path / "out"
    (out / "tensorboard").mkdir(parents=True)
    mine = {"metrics.jsonl": '{"step": 1, "loss": 9}\nmine', "metrics-earlier-1.jsonl": "older", "notes": "n"}
    for name, text in (mine | {"tensorboard/events.old": "curves"}).items():
        (out / name).write_text(text)
    first = run(out, checkpoint_every=2, tensorboard=True)
    said = capfd.readouterr().err
    assert said.startswith("The weights start at random") and str(out / "metrics-earlier-2.jsonl") in said
    assert column(first, "step") == [1, 2, 3, 4]
    kept = ["metrics-earlier-2.jsonl", "metrics-earlier-1.jsonl", "notes", "tensorboard-earlier-1/events.old"]
    assert [(out / name).read_text() for name in kept] == [*mine.values(), "curves"]

    shutil.rmtree(out / "final")
    shutil.rmtree(out / "checkpoints" / "step-00000004")
    assert column(run(out, optimizer__lr=0.5), "step") == [1, 2, 3, 4]
    assert list(map(json.loads, (out / "metrics-earlier-3.jsonl").read_text().splitlines())) == first[2:]


def test_a_plan_that_is_not_expected_to_fit_begins_only_when_asked(tmp_path):
    out, small = tmp_path / "out", {"cluster__memory_gib": 1, "cluster__memory_margin": 1 - 1e-5}
    with pytest.raises(NoPlanFitsError, match="not expected to fit"):
        run(out, **small)
    assert not out.exists()
    train(run_job(out, steps=1, **small), checks_memory=False)
    with pytest.warns(UserWarning, match="not expected to fit"):
        assert len(run(out, steps=2, **small)) == 2


@pytest.mark.parametrize("name", ["out", "out/final", "out/checkpoints"])
def test_a_file_in_a_folder_s_place_is_named_before_the_first_step(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(AutoparError, match=f"{name} is a file"):
        run(tmp_path / "out")
    assert (tmp_path / name).read_text() == "mine" and not (tmp_path / "out" / "metrics.jsonl").exists()


def test_a_wrong_world_size_is_refused_before_anything_is_read_or_joined(tmp_path, monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match="3 ranks were launched, but the plan needs dp 2"):
        run(tmp_path / "out", plan={"dp_size": 2}, model__weights=str(tmp_path / "missing"))
    assert not (tmp_path / "out").exists()


def test_a_hung_rank_is_named_with_its_place(tmp_path, monkeypatch):
    monkeypatch.setenv("MISHAP", "hang 1 1")
    with pytest.raises(AutoparError, match=r"^rank 1 hung in sleep_for_ever .*step 1 did not end in 8 s"):
        run(tmp_path / "out", plan={"dp_size": 2}, timeout_s=8, model__module="tests.helpers.mishaps")


def test_blame_falls_on_the_silent_then_on_the_odd_one_out():
    def answer(rank, place, is_waiting=False):
        return {"rank": rank, "host": f"node{rank}", "place": place, "is_waiting": is_waiting}

    answers = [answer(0, "attention"), answer(1, "attention"), answer(2, "read"), answer(3, "wait", True)]
    assert blame(answers, 4) == "rank 2 hung in read on node2"
    assert blame(answers, 5) == "rank 4 died or froze"
    assert "every rank waits" in blame([answer(0, "wait", True)], 1)
