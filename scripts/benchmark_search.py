"""Time `autopar search` as whole processes, or search every model config in a folder.

scripts/python scripts/benchmark_search.py [JOB ...]
scripts/python scripts/benchmark_search.py --configs FOLDER
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import autopar
from autopar.graph.cache import graph_of
from autopar.plan.plan import plan_of
from autopar.plan.workload import workload_of

STUDIES = Path(__file__).parents[1] / "studies"
PARAMETERS_PER_NODE = 10e9  # their states take about a quarter of eight H100s
SEQ_LEN = 4096


@dataclass(frozen=True)
class Process:
    wall_s: float
    cpu_s: float
    peak_mb: float
    stdout: str


def run_python(*arguments: str, cache: str) -> Process:
    started = time.perf_counter()
    environment = os.environ | {"AUTOPAR_CACHE_DIR": cache}
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, env=environment) as child:
        assert child.stdout
        stdout = child.stdout.read().decode()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"python {' '.join(arguments)} failed")
    peak_mb = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return Process(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak_mb, stdout)


def time_searches(jobs: list[Path]) -> None:
    """Cold traces the model; warm finds its graph cached. Each starts a new study."""
    for job in jobs:
        with tempfile.TemporaryDirectory() as cache:
            unit_s = min(run_python("-c", "import optuna", cache=cache).wall_s for _ in range(3))
            for state in ("cold", "warm"):
                command = ("-m", "autopar", "search", str(job), "--json", "--storage", f"{cache}/{state}")
                run = run_python(*command, cache=cache)
                result = json.loads(run.stdout)
                print(
                    f"{job.stem} {state}: {run.wall_s:.1f} s ({run.wall_s / unit_s:.0f}x import optuna), "
                    f"{run.cpu_s:.1f} CPU s, {run.peak_mb:.0f} MB, {result['trials']} trials, "
                    f"optimal {result['optimal']}",
                    flush=True,
                )


def search_on_enough_h100s(config: Path) -> str:
    def job(nodes: int, seq_len: int) -> autopar.Job:
        return autopar.load_job(
            {
                "model": {"pretrained_model_name_or_path": str(config)},
                "cluster": {"device": "h100-sxm-80gb", "nodes": nodes},
                "training": {"seq_len": seq_len, "global_batch_size": 32 * nodes},
                "optimizer": {"name": "adamw"},
            }
        )

    graph = graph_of(job(1, SEQ_LEN))
    nodes = 1 << int(graph.parameter_count / PARAMETERS_PER_NODE).bit_length()
    result = autopar.search(job(nodes, min(SEQ_LEN, graph.max_positions or SEQ_LEN)), storage="memory", top=1)
    best = result.plans[0]
    return f"{8 * nodes} H100s, {plan_of(workload_of(best.job)).describe()}, MFU {best.estimate.mfu:.0%}"


def search_configs(folder: Path) -> None:
    configs, planned = sorted([*folder.glob("*.json"), *folder.glob("*/config.json")]), 0
    for config in configs:
        started = time.perf_counter()
        try:
            outcome = search_on_enough_h100s(config.resolve())
            planned += 1
        except autopar.AutoparError as error:
            outcome = f"refused: {error}"
        print(f"{config.relative_to(folder)}: {outcome} ({time.perf_counter() - started:.1f} s)", flush=True)
    print(f"{planned} of {len(configs)} configs have a plan")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", type=Path, default=sorted(STUDIES.glob("*.yaml")))
    parser.add_argument("--configs", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    if options.configs:
        search_configs(options.configs)
    else:
        time_searches(options.jobs)
