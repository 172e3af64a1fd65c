"""The search's targets, each beside its baseline from the same run. Times are CPU seconds.

speed       whole processes, as multiples of `python -c "import optuna"`; each job also with every option auto
seeded      the same for seeded jobs over all presets, engines and cluster sizes
safety      the safe winner's step against that of a search at the memory limit, on both sets of jobs
throughput  plans priced by --exhaustive and by llm-analysis (--llm-analysis: the Python that has it)
scaling     ten times the devices, and ten times the layers
proof       the default search against --exhaustive on seeded jobs, and trials to the optimum against TPE
rivals      the winner against published plans (--measured: a folder of tables, see docs/accuracy.md)
kills       scripts/checks/kill_search.py
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple

import autopar
from autopar.config.loading import with_values
from autopar.models.source import presets
from autopar.options import registered_options
from autopar.plan.engines import ENGINES
from autopar.plan.plan import PLAN_KEYS
from autopar.plan.resolving import plan_of
from autopar.plan.rules import job_key
from autopar.plan.schedules import even_split
from autopar.plan.workload import workload_of
from autopar.search.risk import safest_frontier
from autopar.search.space.space import space_of
from scripts.checks.kill_search import check_both
from scripts.checks.random_jobs import random_job
from scripts.measured_runs import job_of

UNIT_S = 0.3  # what `import optuna` is taken to cost in the targets
TARGET_MB = 500
TARGET_WITH_AUTO = 2  # With every option auto, a search may take this many times as long.
SEEDED_TARGETS_S = {"median": (median, 2), "worst": (max, 15)}
NO_PLAN_STATUSES = (2, 3)  # A seeded job may have no legal plan, or none that fits.


class Case(NamedTuple):
    model: str
    device: str
    nodes: int
    seq_len: int
    batch: int
    engine: str = "torch"

    def __str__(self) -> str:
        return f"{self.model} on {self.nodes} x 8 {self.device}, {self.seq_len} x {self.batch}, {self.engine}"

    def job_tree(self) -> dict[str, object]:
        return {
            "model": {"pretrained_model_name_or_path": self.model},
            "engine": self.engine,
            "cluster": {"device": self.device, "nodes": self.nodes, "devices_per_node": 8},
            "training": {"seq_len": self.seq_len, "global_batch_size": self.batch},
            "optimizer": {"name": "adamw"},
        }


TARGETS_S = {
    Case("gpt3-175b", "a100-sxm-80gb", 8, 2048, 64): 2,
    Case("llama-3.1-405b", "h100-sxm-80gb", 2048, 8192, 2048): 5,
    Case("deepseek-v3", "h100-sxm-80gb", 256, 4096, 8192): 10,
    Case("gemma-2-9b", "a100-sxm-40gb", 30, 8192, 720): 10,
    Case("deepseek-v3", "h100-sxm-80gb", 360, 32768, 5760): 15,
    Case("deepseek-v3", "h100-sxm-80gb", 2560, 4096, 61440): 15,
}
GPT = next(iter(TARGETS_S))
LLM_ANALYSIS = """
import contextlib, itertools, logging, time
from llm_analysis import analysis, config
logging.disable()
model = config.get_model_config_by_name("megatron-lm-175b")
gpu = config.get_gpu_config_by_name("a100-sxm-80gb")
modes, count, started = list(analysis.ActivationRecomputation), 0, time.process_time()
while time.process_time() - started < 1:
    for (tp, pp), mode in itertools.product([(8, 8), (4, 16), (2, 32)], modes):
        degrees = config.ParallelismConfig(tp_size=tp, pp_size=pp)
        began = time.process_time()
        try:
            analysis.LLMAnalysis(model, gpu, parallelism_config=degrees).training(
                batch_size_per_gpu=1, global_batch_size=64, seq_len=2048, activation_recomputation=mode
            )
            count += 1
        except AssertionError:  # it does not fit: neither the plan nor its time counts
            started += time.process_time() - began
print(count / (time.process_time() - started))
"""


@dataclass(frozen=True)
class Process:
    cpu_s: float
    peak_mb: float
    stdout: str
    stderr: str
    status: int

    @property
    def is_proven(self) -> bool:
        """A search that ends without a plan has proven that there is none."""
        return self.status in NO_PLAN_STATUSES or json.loads(self.stdout)["optimal"]


def run_python(
    folder: Path, *arguments: str, python: str = sys.executable, statuses: tuple[int, ...] = ()
) -> Process:
    """With bytecode kept, as an installed package has it. `statuses` are those allowed besides 0."""
    environment = os.environ | {"AUTOPAR_CACHE_DIR": str(folder / "cache"), "PYTHONDONTWRITEBYTECODE": ""}
    command, errors = [python, *arguments], folder / "stderr.txt"
    with (
        errors.open("w") as stderr,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, env=environment) as child,
    ):
        assert child.stdout
        stdout = child.stdout.read().decode()
        _, waited, usage = os.wait4(child.pid, 0)
    status = os.waitstatus_to_exitcode(waited)
    if status not in (0, *statuses):
        raise SystemExit(f"python {' '.join(arguments)} failed:\n{errors.read_text()}")
    peak_mb = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return Process(usage.ru_utime + usage.ru_stime, peak_mb, stdout, errors.read_text(), status)


def run_command(
    folder: Path, command: str, case: Case, *options: str, statuses: tuple[int, ...] = ()
) -> Process:
    path = folder / "job.yaml"
    path.write_text(json.dumps(case.job_tree()))
    storage = ("--storage", tempfile.mkdtemp(dir=folder)) * (command == "search")
    words = (command, str(path), "--json", *storage, *options)
    return run_python(folder, "-m", "autopar", *words, statuses=statuses)


def import_optuna_s(folder: Path) -> float:
    return min(run_python(folder, "-c", "import optuna").cpu_s for _ in range(2))


def every_option_auto() -> list[str]:
    """The other options are free already."""
    keys = (option.key for option in registered_options() if option.opt_in)
    return [word for key in keys for word in ("--set", f"{key}=auto")]


def timed_search(folder: Path, case: Case, *options: str) -> tuple[Process, Process | None]:
    """A search with its graphs cached; and the one before it, if that had to trace a graph."""
    graphs = set(folder.glob("cache/**/*"))
    first = run_command(folder, "search", case, *options, statuses=NO_PLAN_STATUSES)
    if graphs == set(folder.glob("cache/**/*")):
        return first, None
    return run_command(folder, "search", case, *options, statuses=NO_PLAN_STATUSES), first


def against(figure: float, target: float, unit: str, digits: int = 1) -> str:
    return f"{figure:.{digits}f}{unit} (target {target:.{digits}f}{', MISSED' * (figure > target)})"


def multiple(cpu_s: float, unit_s: float, target_s: float) -> str:
    return f"{cpu_s:.2f} s, {against(cpu_s / unit_s, target_s / UNIT_S, 'x')} the import's {unit_s:.2f} s"


def outcome(run: Process) -> str:
    memory = against(run.peak_mb, TARGET_MB, " MB", 0)
    if run.status:
        return f"{memory}, no plan: {run.stderr.strip().splitlines()[-1][:100]}"
    return (
        f"{memory}, {json.loads(run.stdout)['trials']} trials, {'proven' if run.is_proven else 'NOT PROVEN'}"
    )


def speed(folder: Path, options: argparse.Namespace) -> None:
    run_command(folder, "search", GPT)  # It compiles the bytecode.
    for own, target_s in TARGETS_S.items():
        case = own._replace(engine=options.engine or own.engine)
        if options.only not in str(case):
            continue
        (plain, cold), (auto, _) = (
            timed_search(folder, case),
            timed_search(folder, case, *every_option_auto()),
        )
        unit_s = import_optuna_s(folder)
        print(f"{case}\n  as stated: {multiple(plain.cpu_s, unit_s, target_s)}; {outcome(plain)}")
        slowdown = against(auto.cpu_s / plain.cpu_s, TARGET_WITH_AUTO, "x")
        print(f"  all auto:  {auto.cpu_s:.2f} s, {slowdown} that; {outcome(auto)}", flush=True)
        if cold:
            print(f"  tracing adds {multiple(cold.cpu_s - plain.cpu_s, unit_s, 5)}; {cold.peak_mb:.0f} MB")
    print(f"estimate: {multiple(run_command(folder, 'estimate', GPT).cpu_s, import_optuna_s(folder), 1)}")


def seeded_case(seed: int) -> Case:
    """The seeds go round the presets. Clusters have 1 to 2,560 nodes, and many of them no power of two."""
    source, model = random.Random(seed), list(presets())[seed % len(presets())]
    config, model_type = presets()[model], presets()[model]["model_type"]
    engines = [name for name, engine in ENGINES.items() if model_type in (engine.model_types or [model_type])]
    nodes = source.choice([1, 1, 1, 3, 5]) << source.randrange(10)
    return Case(
        model=model,
        device=source.choice(["a100-sxm-40gb", "a100-sxm-80gb", "h100-sxm-80gb", "h200-sxm-141gb", "b200"]),
        nodes=nodes,
        seq_len=min(source.choice([2048, 4096, 8192, 32768]), config.get("n_positions", 32768)),
        batch=nodes * source.choice([2, 8, 16, 24, 32]),
        engine=source.choice(engines),
    )


def seeded(folder: Path, options: argparse.Namespace) -> None:
    run_command(folder, "search", GPT)  # It compiles the bytecode.
    runs, units_s = {}, []
    for seed in options.seeds or range(options.jobs):
        case = seeded_case(seed)
        if options.only not in str(case) or options.engine not in (None, case.engine):
            continue
        if len(runs) % 20 == 0:
            units_s.append(import_optuna_s(folder))
        runs[seed] = plain, auto = [
            timed_search(folder, case, *each)[0] for each in ([], every_option_auto())
        ]
        print(
            f"{seed:3} {case}: {plain.cpu_s:.1f} s, {plain.peak_mb:.0f} MB, status {plain.status}; "
            f"all auto {auto.cpu_s:.1f} s, {auto.peak_mb:.0f} MB, status {auto.status}",
            flush=True,
        )
    if not runs:
        raise SystemExit("no seeded job is left; widen --only, --engine or --jobs")
    for column, (name, factor) in enumerate((("as stated", 1), ("all auto", TARGET_WITH_AUTO))):
        own = {seed: pair[column] for seed, pair in runs.items()}
        statuses = Counter(run.status for run in own.values())
        print(f"{name}: {statuses[0]} jobs with a plan, {statuses[3]} where none fits, {statuses[2]} refused")
        for title, (summary, target_s) in SEEDED_TARGETS_S.items():
            cpu_s = summary(run.cpu_s for run in own.values())
            slowdown = cpu_s / summary(plain.cpu_s for plain, _ in runs.values())
            ratio = f"; {against(slowdown, factor, 'x')} that as stated" * (factor > 1)
            print(f"  {title}: {multiple(cpu_s, median(units_s), factor * target_s)}{ratio}")
        print(f"  most memory: {against(max(run.peak_mb for run in own.values()), TARGET_MB, ' MB', 0)}")
        print(f"  slowest seeds: {sorted(own, key=lambda seed: -own[seed].cpu_s)[:5]}")
        print(f"  seeds not proven: {[seed for seed, run in own.items() if not run.is_proven]}")


def safety(folder: Path, options: argparse.Namespace) -> None:
    seeded_cases = map(seeded_case, options.seeds or range(options.jobs))
    for name, cases in (("the table's jobs", TARGETS_S), ("seeded jobs", seeded_cases)):
        losses = defaultdict(list)
        for case in cases:
            job = autopar.load_job(case.job_tree())
            with suppress(autopar.InputError):
                frontier = safest_frontier(job, space_of(job), 1)
                if safe := frontier.settle():
                    loss = safe[0].step_time_s / frontier.with_chance(0.0).settle()[0].step_time_s - 1
                    losses["all engines"].append(loss)
                    losses[case.engine].append(loss)
        for engine, own in losses.items():
            slower = against(100 * median(own), 3, "%")
            print(f"{name}, {engine}: {len(own)} jobs; a median of {slower} slower, at most {max(own):.0%}")


def throughput(folder: Path, options: argparse.Namespace) -> None:
    run_command(folder, "estimate", GPT)  # caches the graph
    run = run_command(folder, "search", GPT, "--exhaustive")
    count = json.loads(run.stdout)["plans_priced"]
    print(f"--exhaustive, start-up included: {count:,} plans, {count / run.cpu_s:,.0f} a second")
    if options.llm_analysis:
        rate = float(run_python(folder, "-c", LLM_ANALYSIS, python=options.llm_analysis).stdout)
        print(
            f"llm-analysis, in its loop alone: {rate:,.0f} a second; "
            f"{count / run.cpu_s / rate:.0f}x (target 100x)"
        )
    else:
        print("llm-analysis: not run, for want of --llm-analysis")


def scaling(folder: Path, options: argparse.Namespace) -> None:
    def run(nodes: int, layers: int) -> Process:
        job = Case("llama-3.1-8b", "h100-sxm-80gb", nodes, 8192, 32 * nodes)
        deeper = ("--set", f"model.config_overrides.num_hidden_layers={layers}")
        if nodes == 16:
            run_command(folder, "estimate", job, *deeper)  # caches the graph
        return run_command(folder, "search", job, *deeper)

    base = run(16, 32)
    for name, larger in (("1,280 devices for 128", run(160, 32)), ("320 layers for 32", run(16, 320))):
        time_ratio, memory_ratio = larger.cpu_s / base.cpu_s, larger.peak_mb / base.peak_mb
        print(
            f"{name}: {time_ratio:.1f}x {base.cpu_s:.1f} s, "
            f"{memory_ratio:.1f}x {base.peak_mb:.0f} MB (targets 10x)"
        )


def search_and_count(job: autopar.Job, **options: object) -> tuple[list | str, int]:
    """The plans or the error, and the trials that it took to reach the best."""
    bests_s: list[float] = []
    try:
        found = autopar.search(
            job, storage="memory", progress=lambda _, best_s, __: bests_s.append(best_s or 1e99), **options
        )
    except autopar.AutoparError as error:
        return str(error), 0
    return found.plans, 1 + sum(best_s > bests_s[-1] * (1 + 1e-9) for best_s in bests_s)


def proof(folder: Path, options: argparse.Namespace) -> None:
    unequal, with_plans, trials = [], 0, []
    for seed in range(options.jobs):
        job = random_job(seed, folder)
        plans, count = search_and_count(job, top=3)
        unequal += [seed] * (plans != search_and_count(job, top=3, exhaustive=True)[0])
        with_plans += count > 0
        if count and seed % 5 == 0:
            trials.append((count, search_and_count(job, top=1, sampler="tpe")[1]))
    print(
        f"default against --exhaustive: {options.jobs} jobs, {with_plans} with a plan; unequal seeds: "
        f"{unequal}"
    )
    ours, tpe = map(median, zip(*trials, strict=True))
    print(f"median trials to the optimum over {len(trials)} jobs: {ours:g}, and TPE {tpe:g}")


def best_s(job: autopar.Job) -> tuple[float, autopar.Job | None]:
    """The winner at the memory limit, since a published plan only has to fit."""
    job = with_values(job, {"search.min_fit_probability": 0})
    with suppress(autopar.NoPlanFitsError):
        best = autopar.search(job, storage="memory", top=1).plans[0]
        return best.estimate.step_time_s, best.job
    return float("inf"), None


def uniform_gains(winner: autopar.Job, time_s: float) -> tuple[float, float]:
    """Over its layout's best plan with even splits, and with one recomputation mode for all layers."""
    plan = plan_of(workload_of(winner))
    inner = ("micro_batch_size", "pp_schedule", "pp_virtual_stages", "pp_split", "recompute")
    free, layers = with_values(winner, dict.fromkeys(map(job_key, inner))), len(plan.recompute)
    counts = [count * plan.pp_size for count in space_of(free).choices["pp_virtual_stages"]]
    even = [{"layers": list(even_split(layers, count))} for count in counts if count <= layers]
    even_s = best_s(with_values(free, {"accelerator.pp_split": even}))[0] if plan.pp_size > 1 else time_s
    same_s = best_s(with_values(free, {"accelerator.recompute": ["none", "selective", "full"]}))[0]
    return even_s / time_s - 1, same_s / time_s - 1


def rivals(folder: Path, options: argparse.Namespace) -> None:
    if not options.measured:
        print("not run, for want of --measured")
        return
    groups, counts, gains = defaultdict(list), Counter(), []
    for table in sorted(options.measured.glob("*.csv")):
        for cells in csv.DictReader(table.read_text().splitlines()):
            groups[cells["setup"], cells["group"]].append(cells)
    contests = [rows for rows in groups.values() if len(rows) > 1]
    chosen = contests[:: -(-len(contests) // options.jobs)]
    # A search takes an opt-in option, such as compile, only from its job, so each rival's stay as they are.
    freed = set(map(job_key, PLAN_KEYS)) - {option.key for option in registered_options() if option.opt_in}
    for rows in chosen:
        by_problem = defaultdict(list)
        for cells in rows:
            job = job_of(cells, options.measured.resolve())
            if (estimate := autopar.estimate(job)).fits:
                free = with_values(job, dict.fromkeys(sorted(freed)))
                by_problem[json.dumps(free.to_dict())].append((estimate.step_time_s, cells["id"]))
        for problem, published in by_problem.items():
            time_s, winner = best_s(autopar.load_job(json.loads(problem)))
            counts.update(searches=1, plans=len(published))
            for published_s, name in published:
                if published_s < time_s * (1 - 1e-8):
                    counts["faster"] += 1
                    print(f"{name} is priced at {published_s:.5g} s, and the winner at {time_s:.5g} s")
            if winner:
                gains.append((min(published)[0] / time_s - 1, *uniform_gains(winner, time_s)))
    print(
        f"{len(chosen)} of {len(contests)} jobs with rival plans, {counts['searches']} searches: "
        f"{counts['faster']} "
        f"of the {counts['plans']} published plans that fit are priced faster than the winner (target 0)"
    )
    names = ("the best published plan", "even splits", "uniform recomputation")
    for name, column in zip(names, zip(*gains, strict=True), strict=True):
        finite = [gain for gain in column if gain != float("inf")]
        print(
            f"gain over {name}: median {median(finite):.1%}, most {max(finite):.1%}; "
            f"nothing else fits in {len(column) - len(finite)}"
        )


def kills(folder: Path, options: argparse.Namespace) -> None:
    check_both()


SECTIONS = {
    section.__name__: section
    for section in (speed, seeded, throughput, scaling, kills, safety, proof, rivals)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="By default, all.")
    parser.add_argument("--llm-analysis", metavar="PYTHON")
    parser.add_argument("--measured", type=Path, metavar="FOLDER")
    parser.add_argument("--jobs", type=int, default=200, help="At most, for seeded, proof and rivals.")
    parser.add_argument("--only", default="", metavar="TEXT", help="Of speed and seeded, the jobs so named.")
    parser.add_argument("--engine", choices=ENGINES, help="Runs speed's jobs on it, and picks seeded's.")
    parser.add_argument("--seeds", type=int, nargs="+", help="Of seeded, only these.")
    given = parser.parse_args()
    if unknown := set(given.sections) - set(SECTIONS):
        parser.error(f"{', '.join(unknown)}: choose from {', '.join(SECTIONS)}")
    warnings.simplefilter("ignore", autopar.AutoparWarning)
    with tempfile.TemporaryDirectory() as scratch:
        # A child's peak memory starts from its parent's, so the sections that load torch here come last.
        for name in (name for name in SECTIONS if name in (given.sections or SECTIONS)):
            started = time.monotonic()
            print(f"== {name}", flush=True)
            SECTIONS[name](Path(scratch), given)
            print(f"({time.monotonic() - started:.0f} s by the clock)", flush=True)
