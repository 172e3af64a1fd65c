import json
import os
import subprocess
import sys

import pytest
import yaml

import autopar
from autopar.graph.cache import graph_of
from tests.helpers import ROOT, job, job_tree


@pytest.fixture
def run(tmp_path):
    graph_of(job())
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job_tree()))

    def command(line, status=0, python=()):
        done = subprocess.run(
            [sys.executable, *python, "-m", "autopar", *line.split()],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done

    return command


def test_inspect(run):
    found = json.loads(run("inspect tiny-llama --json").stdout)
    assert found["parameters"] == sum(found["roles"].values()) == 229_952
    assert [layer["count"] for layer in found["layers"] if layer["kind"]] == [4]
    assert "229,952 parameters" in run("inspect job.yaml").stdout


def test_estimate(run):
    found = json.loads(run("estimate job.yaml --json --set accelerator.pp_size=2").stdout)
    priced = autopar.estimate(job(accelerator={"pp_size": 2})).to_dict()
    assert all(found[name] == value for name, value in priced.items() if name != "stages")
    assert {"step_time_s", "tokens_per_s", "mfu", "peak_memory_gib", "fits"} < set(found)


def test_estimate_only_reports_a_plan_that_does_not_fit(run):
    assert "DOES NOT FIT" in run("estimate job.yaml --set training.seq_len=100000000").stdout


def test_warnings_go_to_stderr(run, tmp_path):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job_tree() | {"optimizer": {}}))
    done = run("estimate job.yaml --json")
    assert json.loads(done.stdout)["fits"] and done.stderr.startswith("warning: the job states no optimizer")


def test_search_stores_its_study_and_the_same_command_resumes_it(run, tmp_path):
    first = run("search job.yaml --json --top 2")
    found = json.loads(first.stdout)
    assert "Trial 1" in first.stderr
    assert found["optimal"] and found["trials"] > 0 and found["plans_priced"] > 0 and len(found["plans"]) == 2
    assert (tmp_path / "studies" / f"{found['study']}.journal").is_file()
    best = found["plans"][0]
    assert autopar.estimate(autopar.load_job(best["job"])).to_dict() == best["estimate"]
    assert json.loads(run("search job.yaml --json --top 2").stdout) == found | {"plans_priced": 0}


def test_search_shows_its_plans_their_gain_and_idle_nodes(run):
    table = run("search job.yaml --set cluster.nodes=2").stdout
    assert all(word in table for word in ("tokens/s", "MFU", "GiB", "vs FSDP", "No untried plan"))
    assert "Plan 1 leaves 1 of the 2 nodes idle" in table


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("search job.yaml --set accelerator.tp_size=3", "Legal values: 1, 2, 4"),
        ("estimate job.yaml --set training.seq_lem=8", "did you mean"),
        ("search absent.yaml", "absent.yaml"),
        ("search job.yaml --trials many", "--trials"),
    ],
)
def test_bad_input_is_status_2(run, line, message):
    done = run(line, status=2)
    assert message in done.stderr and not done.stdout


def test_no_fit_is_status_3(run):
    done = run("search job.yaml --json --set training.seq_len=1000000007", status=3)
    assert "GiB short" in done.stderr and not done.stdout


@pytest.mark.parametrize("command", ["estimate", "search"])
def test_a_cached_graph_needs_neither_torch_nor_transformers(run, command):
    lines = run(f"{command} job.yaml", python=("-X", "importtime")).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "numpy" in imported and not imported & {"torch", "transformers"}
