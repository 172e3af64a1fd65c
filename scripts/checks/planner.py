"""Check on seeded random jobs what a search's answer rests on.

scripts/python -m scripts.checks.planner [--jobs 200] [--exports 100]

No bound exceeds a true cost, the search equals the exhaustive one, and more memory or a faster link never
gives a slower winner. Every plan that is offered for another engine exports, and is read back unchanged.
Only jobs that have a plan are counted. Exits with 1 after any fault.
"""

import argparse
import random
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

import autopar
from autopar.config.loading import with_values
from autopar.interop.exporting import export_job
from autopar.interop.importing import read_job
from autopar.plan.plan import Plan
from autopar.plan.resolving import plan_of
from autopar.plan.workload import workload_of
from autopar.search.frontier import Frontier
from autopar.search.grid import NoLegalPlanError
from autopar.search.space.space import space_of
from scripts.checks.random_jobs import exportable_job, random_job

TOP, LAYOUTS_CHECKED, TOLERANCE = 3, 6, 1e-8


def offered(job: autopar.Job, *, exhaustive: bool = False) -> list[autopar.RankedPlan]:
    """Where nothing fits, `search` would spend seconds on advice, so that is found out first."""
    if not Frontier(job, space_of(job), 1).settle():
        return []
    return autopar.search(job, storage="memory", top=TOP, exhaustive=exhaustive).plans


def search_faults(job: autopar.Job) -> list[str] | None:
    """None where the job has no plan, and no bound is at fault for that."""
    try:
        plans = offered(job)
    except NoLegalPlanError:
        return None
    faults = list(bound_faults(job))
    if plans and plans != offered(job, exhaustive=True):
        faults.append("the exhaustive search offers other plans")
    best_s, cluster = plans[0].estimate.step_time_s if plans else np.inf, job.cluster
    improvements = {
        "cluster.memory_gib": 1.5 * (cluster.memory_gib or 0),
        "cluster.inter_node_gb_per_s": 4 * (cluster.inter_node_gb_per_s or 0),
        "cluster.intra_node_gb_per_s": 2000,
    }
    for key, value in improvements.items():
        better = with_values(job, {key: value})
        found = Frontier(better, space_of(better), 1).settle()
        if (better_s := found[0].step_time_s if found else np.inf) > best_s * (1 + TOLERANCE):
            faults.append(f"with {key} {value:g}, the winner takes {better_s:.6g} s, not {best_s:.6g}")
    return faults if faults or plans else None


def bound_faults(job: autopar.Job) -> Iterator[str]:
    """Of a sample of layouts, whose plans are all priced. That includes layouts that a bound rules out."""
    branches = [branch for branch in Frontier(job, space_of(job), 1).branches if branch.is_legal]
    layouts = [(branch, row) for branch in branches for row in range(len(branch))]
    for branch, row in random.Random(0).sample(layouts, min(LAYOUTS_CHECKED, len(layouts))):
        solver = branch.solver
        assert solver
        if not len(solver.grid.candidates(np.array([row]))[0]):
            continue
        true_s = solver.solve(row, prices_all=True).step_time_s
        bounds_s = {
            "arithmetic": branch.least_s,
            "quick": solver.bounds.quick_s()[row],
            "family": solver.bounds.by_family(np.array([row])).time_s[0],
            "tight": solver.bounds.tight(np.array([row])).time_s[0],
        }
        for name, bound_s in bounds_s.items():
            if bound_s > true_s * (1 + TOLERANCE):
                yield f"the {name} bound of layout {row} is {bound_s:.6g} s, but a plan takes {true_s:.6g}"


def _in_one_spelling(job: autopar.Job) -> Plan:
    """The job's plan. A chunked loss may also be an override, and Megatron's default recipe has a name."""
    workload = workload_of(job)
    plan = plan_of(workload)
    if workload.graph.loss_chunks:
        plan = plan.changed(loss_kernel="chunked")
    is_default = (job.engine, plan.fp8_recipe) == ("megatron", "delayed")
    return plan.changed(fp8_recipe="default") if is_default else plan


def export_faults(job: autopar.Job, folder: Path) -> list[str] | None:
    """None where the job has no plan."""
    try:
        plans = offered(job)
    except NoLegalPlanError:
        return None
    faults = []
    for ranked in plans:
        plan = _in_one_spelling(ranked.job)
        try:
            (folder / "export").write_text(export_job(ranked.job, job.engine).text)
            if job.engine in ("transformers", "deepspeed"):  # No import reads their scripts.
                continue
            read = _in_one_spelling(read_job(folder / "export").job)
        except autopar.InputError as error:
            faults.append(f"{plan}: {error}")
        else:
            faults += [f"{plan} is read back as {read}"] * (read != plan)
    return faults if plans else None


def run(
    name: str,
    wanted: int,
    job_of: Callable[[int], autopar.Job],
    faults_of: Callable[[autopar.Job], list[str] | None],
) -> int:
    """Prints each fault and a summary, and returns the number of faults."""
    totals, features, start_s = Counter[str](), Counter[str](), time.process_time()
    for seed in count():
        if totals["jobs"] == wanted:
            break
        faults = faults_of(job := job_of(seed))
        if faults is not None:
            totals.update(jobs=1, faults=len(faults))
            features.update(_features(job))
            for fault in faults:
                print(f"{name}, seed {seed}: {fault}", flush=True)
    print(
        f"{name}: {totals['faults']} faults on {wanted} jobs with a plan, of {seed} drawn, in "
        f"{time.process_time() - start_s:.0f} CPU seconds. They allow: {dict(sorted(features.items()))}",
        flush=True,
    )
    return totals["faults"]


def _features(job: autopar.Job) -> list[str]:
    """What the job allows, although its engine may lack it."""
    allows = {
        "offload": job.accelerator.offload is not False,
        "async_tp": job.accelerator.async_tp is not False,
        "compile": job.training.compile is not False,
        "fp8": job.training.precision == "fp8",
        "muon": job.optimizer.name == "muon",
    }
    return [name for name, is_allowed in allows.items() if is_allowed]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--exports", type=int, default=100, help="Jobs for each engine.")
    parser.add_argument("--engines", nargs="+", default=(), help="Those that the searched jobs draw from.")
    options = parser.parse_args()
    warnings.simplefilter("ignore", autopar.AutoparWarning)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        searched = partial(random_job, folder=folder, is_small=True, engines=options.engines)
        faults = run("search", options.jobs, searched, search_faults)
        for engine in ("megatron", "torchtitan", "transformers", "deepspeed"):
            job_of = partial(exportable_job, folder=folder, engine=engine)
            faults += run(engine, options.exports, job_of, partial(export_faults, folder=folder))
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
