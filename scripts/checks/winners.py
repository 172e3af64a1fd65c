"""Compare the search's winner with each published recipe: winners.py FOLDER [SOURCE ...]

A search finds whatever is underpriced, so a large gain over a vendor's tuned recipe is suspect until a term
of the cost model explains it. Each search keeps the recipe's number formats, kernels and dispatcher, and is
free in the layout, the micro-batch, the schedule, recomputation and any overlap that the recipe leaves
unstated. It ranks at the memory limit, as a recipe's authors do, and then again with the default headroom.
docs/accuracy.md describes the tables.
"""

import sys
import warnings
from pathlib import Path
from statistics import median

import autopar
from autopar.config.loading import with_values
from autopar.plan.plan import Plan
from autopar.plan.resolving import plan_of
from autopar.plan.rules import job_key
from autopar.plan.workload import workload_of
from scripts.measured_runs import job_of, tables

TUNED_SOURCES = ("automodel", "bridge_blackwell", "megatron_bridge", "megatron_moe", "nemo")
LARGE_GAIN = 0.15
_LAYOUT = ("dp_size", "tp_size", "cp_size", "pp_size", "ep_size", "pp_virtual_stages", "micro_batch_size")
_FREED = (
    *_LAYOUT,
    *("dp_shard_size", "zero_stage", "sequence_parallel", "loss_parallel", "cp_method", "etp_size"),
    *("pp_schedule", "pp_split", "pp_micro_batches", "recompute"),
)


def described(plan: Plan) -> str:
    labels = ("dp", "tp", "cp", "pp", "ep", "vp", "mbs")
    sizes = {label: getattr(plan, name) for label, name in zip(labels, _LAYOUT, strict=True)}
    words = [f"{label} {size}" for label, size in sizes.items() if size > 1]
    words += [plan.cp_method] * (plan.cp_size > 1) + [plan.pp_schedule] * (plan.pp_size > 1)
    words += ["ep_overlap"] * plan.ep_overlap
    return ", ".join([*words, f"zero {plan.zero_stage}", "/".join(dict.fromkeys(plan.recompute))])


def causes(recipe: autopar.Estimate, winner: autopar.Estimate) -> str:
    """The items that differ by over 2% of the recipe's step, with the largest saving first."""
    before, after = recipe.time_breakdown_s, winner.time_breakdown_s
    changes = {
        name: (after.get(name, 0) - before.get(name, 0)) / recipe.step_time_s for name in before | after
    }
    ordered = sorted(changes.items(), key=lambda pair: pair[1])
    return ", ".join(f"{name} {change:+.0%}" for name, change in ordered if abs(change) > 0.02)


def compare(name: str, job: autopar.Job) -> tuple[float, float] | None:
    """Print one job's comparison. Return the share of its time saved at the memory limit, and by default."""
    recipe = autopar.estimate(job)
    try:
        free = with_values(job, dict.fromkeys(map(job_key, _FREED)))
        at_limit = with_values(free, {"search.min_fit_probability": 0})
        winner, safe = (autopar.search(each, storage="memory", top=1).plans[0] for each in (at_limit, free))
    except autopar.AutoparError as error:
        print(f"{name}: {str(error).splitlines()[0]}")
        return None
    gain, safe_gain = (1 - each.estimate.step_time_s / recipe.step_time_s for each in (winner, safe))
    print(f"{name}: {gain:.0%} less time" + ", which is large" * (gain > LARGE_GAIN))
    print(f"  recipe  {described(plan_of(workload_of(job)))}")
    print(f"  winner  {described(plan_of(workload_of(winner.job)))}")
    print(f"  causes  {causes(recipe, winner.estimate)}")
    chance = f"the recipe's chance of fitting is {recipe.fit_probability:.0%}"
    print(f"  default {safe_gain:.0%} less time; {chance}", flush=True)
    return gain, safe_gain


def main(folder: Path, sources: list[str]) -> None:
    gains = [
        compare(
            f"{cells['id']} {Path(cells['model.pretrained_model_name_or_path']).stem}", job_of(cells, folder)
        )
        for source, rows in tables(folder)
        if source in (sources or TUNED_SOURCES)
        for cells in rows
    ]
    found = list(filter(None, gains))
    print(f"{len(found)} of {len(gains)} jobs searched")
    for name, own in zip(("at the memory limit", "by default"), zip(*found, strict=True), strict=True):
        large, losses = sum(gain > LARGE_GAIN for gain in own), sum(gain < -LARGE_GAIN for gain in own)
        print(f"{name}: median gain {median(own):.0%}, {large} large gains, {losses} large losses")


if __name__ == "__main__":
    warnings.simplefilter("ignore", autopar.AutoparWarning)
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
