"""`training.epochs`, `data.validation_fraction`, and runs on rows of unequal lengths."""

import json

import pytest

import autopar
from autopar.config.loading import with_values
from autopar.cost.calibration.runs import read_runs
from autopar.data.epochs import steps_of
from autopar.errors import InputError
from autopar.launch.starting import run_ranks
from autopar.measuring.timed_run import timed_steps
from autopar.training.loop import train
from autopar.training.output import check_steps
from tests.helpers import job
from tests.helpers.ranks import cpu_job
from tests.helpers.rows import batches_of, written

ROWS = [{"input_ids": [row] * (2 + row % 12)} for row in range(40)]


def rows_in(batches):
    ids = [batches.at(step, 0, 1) for step in range(len(batches))]
    return {token for batch in ids for token in batch["input_ids"][batch["labels"] >= 0].tolist()}


@pytest.mark.parametrize("data", [{}, {"packing": True, "shuffle": True}])
def test_held_out_rows_are_never_trained_on_even_in_part(tmp_path, data):
    def part(validation, seed=0):
        path = written(tmp_path / "rows", ROWS)
        return rows_in(
            batches_of(path=path, validation_fraction=0.2, validation=validation, seed=seed, **data)
        )

    assert len(part(True)) == 8 and part(False) == set(range(40)) - part(True)
    assert part(True, seed=1) != part(True)


def test_epochs_give_steps(tmp_path):
    def made(epochs, **data):
        return job(training={"global_batch_size": 4, "epochs": epochs}, data=data)

    path = written(tmp_path / "rows", ROWS)
    assert [steps_of(made(epochs, path=path)) for epochs in (1.1, 0.01, 3)] == [11, 1, 30]
    assert steps_of(made(1, path=path, validation_fraction=0.2)) == 8
    with pytest.raises(InputError, match=r"training.epochs is 1, but .* synthetic"):
        steps_of(made(1, synthetic=True))
    with pytest.raises(InputError, match="both steps and epochs"):
        autopar.load_job(job(training={"steps": 5}), ["training.epochs=1"])
    assert autopar.load_job(
        job(training={"steps": 5}), ["training.epochs=1", "training.steps=null"]
    ).training.epochs


def test_a_run_by_epochs_warms_up_validates_and_continues(tmp_path, capfd):
    made = with_values(
        cpu_job("llama", training={"epochs": 1, "output_dir": str(tmp_path / "out"), "global_batch_size": 8}),
        {
            "model.weights": "random",
            "optimizer.warmup_ratio": 0.5,
            "data": {"path": written(tmp_path / "rows", ROWS), "validation_fraction": 0.2},
        },
    )
    train(made)
    train(made)
    assert "raise training.epochs" in capfd.readouterr().err
    train(with_values(made, {"training.epochs": 2}))
    rows = [json.loads(line) for line in (tmp_path / "out" / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows if "validation_loss" in row] == [4, 8] == [4, len(rows)]
    assert rows[0]["lr"] < rows[2]["lr"] == made.optimizer.lr
    epoch_tokens = autopar.estimate(made).useful_tokens_per_s * autopar.estimate(made).epoch_hours * 3600
    assert [sum(row["tokens"] for row in part) for part in (rows[:4], rows[4:])] == [round(epoch_tokens)] * 2
    (logged,) = read_runs(made, tmp_path / "out")
    assert logged.job == made and logged.peak_memory_gib
    with pytest.raises(InputError, match="data cannot be read here"):
        read_runs(with_values(made, {"data.path": str(tmp_path / "absent")}), tmp_path / "out")
    with pytest.raises(InputError, match="belongs to another run"):
        train(with_values(made, {"training.epochs": 3, "data.validation_fraction": 0.1}))


def peaks_gib(jobs):
    return [timed_steps(each, 2).peak_memory_gib for each in jobs]


def test_a_timed_run_has_the_lengths_that_were_priced(tmp_path):
    short = with_values(
        cpu_job("llama", training={"seq_len": 512}), {"data.path": written(tmp_path / "rows", ROWS)}
    )
    with_data, at_16 = run_ranks(peaks_gib, 1, [short, cpu_job("llama", training={"seq_len": 16})])[0]
    assert with_data == pytest.approx(at_16, rel=0.1)


def test_too_few_epochs_are_named_as_epochs(tmp_path):
    with pytest.raises(InputError, match=r"^training\.epochs comes to 3 steps, but .* is at step 5"):
        check_steps(3, "training.epochs", 5, tmp_path)
