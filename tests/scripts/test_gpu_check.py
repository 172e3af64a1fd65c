import json
import os
import signal
import subprocess
import sys

import pytest
import torch

from scripts.checks.gpu_worker import outcome_of
from tests.helpers import ROOT

# A worker whose tasks end in each possible way.
STAND_IN = """
import json, os, sys, time
for task in sys.argv[4:]:
    if task == "moe, plain":
        os._exit(9)
    if task == "hybrid, plain":
        print(json.dumps({"status": "out of memory", "text": "full", "is_last": True}))
        break
    if task == "dense, muon":
        time.sleep(600)
    result = {"status": "ok", "text": f"by {os.getpid()}"}
    print(json.dumps(result | ({} if task == "machine" else {"errors": {"memory": 0.25}})))
"""


def with_stand_in(*words):
    start = "import sys; from scripts.checks import gpu; gpu.WORKER[1:] = '-c', sys.argv.pop(1)"
    # A suite that runs in a shell's background inherits an ignored SIGINT, which the check would respect.
    start += "; import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    start += "; sys.exit(gpu.main())"
    command = [sys.executable, "-c", start, STAND_IN, *map(str, words)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_the_whole_check_runs_on_a_cpu_without_the_packages_that_only_planning_needs(tmp_path):
    for name in ("optuna", "plotly", "datasets"):
        (tmp_path / "absent" / name).mkdir(parents=True)
        (tmp_path / "absent" / name / "__init__.py").write_text("raise ModuleNotFoundError(name=__name__)")
    command = [sys.executable, ROOT / "scripts/checks/gpu.py", "--device", "cpu", "--minutes", "60"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "absent")}
    done = subprocess.run(
        [*command, "--output", "found.json"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((tmp_path / "found.json").read_text())
    plans = {name: result["errors"] for name, result in results.items() if "errors" in result}
    assert len(plans) >= 20 and {name.split(",")[0] for name in plans} == {"dense", "moe", "hybrid", "lora"}
    assert all(errors.keys() == {"nominal time", "profiled time", "memory"} for errors in plans.values())
    assert results["attention, flash"]["flops_per_s"] and results["profile"]["rates"]
    assert any(name.startswith("tests/training/test_one_device.py::") for name in results)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_it_outlives_failed_plans_and_sums_up_when_it_is_stopped(tmp_path, stop):
    with with_stand_in("plain", "muon", "--output", tmp_path / "found.json") as process:
        worker = next(int(line.split()[-1]) for line in process.stdout if "lora, plain" in line)
        process.send_signal(stop)
        summary = process.stdout.read()
    assert process.returncode == 1 and "memory, 2 plans: median error 25.0%" in summary
    assert "Failed: moe, plain; hybrid, plain\nNot finished: dense, muon" in summary
    assert len(json.loads((tmp_path / "found.json").read_text())) == 5
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)


def test_a_plan_that_hangs_is_given_up():
    with with_stand_in("muon", "fullest", "--minutes", 0.2) as process:
        said = process.stdout.read()
    assert process.returncode == 1 and "it took too long" in said and "memory, 1 plans" in said


def test_a_lack_of_memory_is_told_from_other_failures():
    assert outcome_of(lambda: torch.empty(1 << 60, dtype=torch.uint8))["status"] == "out of memory"
    assert outcome_of(lambda: torch.empty(-1))["status"] == "failed"
