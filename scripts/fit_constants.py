"""Fit the shipped time constants to tables of measured runs: fit_constants.py FOLDER

Prints the constants that fit best, and each source's median time error: as shipped, with all sources in the
fit, and with that source left out. The fit starts from the priors below and not from the shipped values, so
running it again gives the same result. docs/accuracy.md describes the tables.
"""

import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from autopar.cost.calibration.fitting import prices_under
from autopar.cost.calibration.least_squares import Factors, Fit
from autopar.cost.engines import profile_of
from autopar.cost.terms import Pricer
from autopar.hardware.catalog import kernels_of
from autopar.plan.plan import Plan
from autopar.plan.resolving import plan_of
from autopar.plan.workload import Workload, workload_of
from scripts.measured_runs import UNTYPICAL, job_of, tables

MOST_ROWS = 20  # of one source, so that none outweighs the rest
_FAMILIES = ("ampere", "hopper", "blackwell", "ascend")


def _everywhere(name: str) -> tuple[str, ...]:
    return tuple(f"{family}.{name}" for family in _FAMILIES)


def _through_host(name: str) -> tuple[str, ...]:
    return f"geforce.{name}", f"workstation.{name}"


@dataclass(frozen=True)
class Prior:
    """What a constant is expected to be before any run is seen."""

    value: float
    spread: float  # of its logarithm, or of the logarithm of its odds if it is a share
    is_share: bool = True

    def moved(self, factor: np.ndarray) -> np.ndarray:
        """A share moves by its odds, so that no fit takes it past 1."""
        return self.value * factor / (1 + self.is_share * self.value * (factor - 1))


# A name is an entry of efficiency.yaml, an engine or a device, and then its field. A key's names are tied.
PRIORS: dict[tuple[str, ...], Prior] = {
    ("ampere.matmul",): Prior(0.78, 0.4),
    ("hopper.matmul",): Prior(0.65, 0.4),
    ("blackwell.matmul",): Prior(0.60, 0.4),
    ("ascend.matmul",): Prior(0.60, 0.4),
    ("hopper.fp8_matmul",): Prior(0.60, 0.4),
    ("blackwell.fp8_matmul",): Prior(0.55, 0.4),
    ("ampere.attention",): Prior(0.55, 0.4),
    ("hopper.attention",): Prior(0.35, 0.4),
    ("hopper.tuned_attention",): Prior(0.70, 0.4),
    ("blackwell.tuned_attention",): Prior(0.65, 0.4),
    ("ascend.tuned_attention", "ascend.attention"): Prior(0.40, 0.4),
    _everywhere("memory"): Prior(0.80, 0.4),
    _everywhere("intra_node"): Prior(0.80, 0.4),
    _everywhere("inter_node"): Prior(0.90, 0.4),
    ("blackwell.matmul_ramp",): Prior(300, 0.5, is_share=False),
    ("ampere.matmul_ramp", "hopper.matmul_ramp", "ascend.matmul_ramp"): Prior(190, 0.5, is_share=False),
    _everywhere("launch_s"): Prior(9e-6, 0.4, is_share=False),
    _everywhere("dispatch_s"): Prior(1e-3, 0.7, is_share=False),
    _everywhere("count_stall"): Prior(0.3, 0.7),
    ("megatron.accumulation_overlap",): Prior(0.7, 0.7),
    ("torchtitan.dp_overlap", "megatron.dp_overlap"): Prior(0.85, 0.7),
    ("megatron.graphed_dispatch_share",): Prior(0.5, 0.7),
    ("megatron.ep_overlap",): Prior(0.6, 0.7),
    ("megatron.pp_overlap",): Prior(0.6, 0.7),
    ("h100-96gb-500w.tflops",): Prior(830, 0.15, is_share=False),
    ("megatron.async_tp_overlap",): Prior(0.7, 0.7),
    ("torchtitan.async_tp_overlap",): Prior(0.6, 0.7),
    ("deepspeed.dp_overlap",): Prior(0.6, 0.7),
    ("geforce.matmul",): Prior(0.93, 0.4),
    ("workstation.matmul",): Prior(0.68, 0.4),
    _through_host("memory"): Prior(0.80, 0.4),
    _through_host("intra_node"): Prior(0.30, 0.5),
    _through_host("dp_exposure"): Prior(4, 0.7, is_share=False),
}
_PRIOR_OF = {name: prior for names, prior in PRIORS.items() for name in names}


@dataclass(frozen=True)
class Row:
    source: str
    name: str
    workload: Workload
    plan: Plan
    step_time_s: float


def read_rows(folder: Path) -> list[Row]:
    rows = []
    for source, runs in tables(folder):
        for cells in [] if source in UNTYPICAL else runs[:: -(-len(runs) // MOST_ROWS)]:
            workload = workload_of(job_of(cells, folder))
            rows.append(Row(source, cells["id"], workload, plan_of(workload), float(cells["step_time_s"])))
    return rows


def values_of(factors: Factors) -> Factors:
    return {name: _PRIOR_OF[name].moved(column) for name, column in factors.items()}


def _owned(values: Factors, owner: str, trials: list[int]) -> Factors:
    return {
        name.removeprefix(f"{owner}."): column[trials]
        for name, column in values.items()
        if name.startswith(f"{owner}.")
    }


def residuals(row: Row, values: Factors, trials: int) -> np.ndarray:
    """The logarithm of estimate over measurement. Trials with the same engine are priced together."""
    engine, nominal = profile_of(row.workload.engine), row.workload.hardware
    found, by_engine = np.zeros(trials), defaultdict(list)
    for trial in range(trials):
        own = _owned(values, row.workload.engine.name, [trial])
        by_engine[tuple((name, value.item()) for name, value in own.items())].append(trial)
    for constants, alike in by_engine.items():
        tflops = _owned(values, nominal.device, alike).get("tflops")
        peak = 1.0 if tflops is None else tflops * 1e12 / nominal.flops_per_s
        hardware = replace(
            nominal,
            efficiency=replace(nominal.efficiency, **_owned(values, kernels_of(nominal.device), alike)),
            flops_per_s=nominal.flops_per_s * peak,
            fp8_flops_per_s=nominal.fp8_flops_per_s and nominal.fp8_flops_per_s * peak,
        )
        pricer = Pricer(row.workload, row.plan.recompute, hardware, replace(engine, **dict(constants)))
        found[alike] = prices_under(pricer, row.plan, len(alike), of_memory=False)
    return np.log(found / row.step_time_s)


def _under(row: Row, factors: Factors) -> np.ndarray:
    return residuals(row, values_of(factors), len(next(iter(factors.values()))))


def fitted(rows: list[Row]) -> Fit:
    spreads = {names: prior.spread for names, prior in PRIORS.items()}
    return Fit(spreads, lambda index, factors: _under(rows[index], factors), list(range(len(rows))))


def fit(rows: list[Row]) -> Factors:
    found = fitted(rows)
    best = values_of(found.columns(found.best[None]))
    for names, prior in PRIORS.items():
        print(f"{best[names[0]].item():9.3g}  (prior {prior.value:7.3g})  {', '.join(names)}")
    sources = np.array([row.source for row in rows])
    print(f"{'source':16}  shipped refitted left out")
    for source in dict.fromkeys(sources):
        trials = found.columns(np.array([found.best, found.solution(sources != source)]))
        misses = [[*residuals(row, {}, 1), *_under(row, trials)] for row in rows if row.source == source]
        print(f"{source:16}", *(f"{error:8.1%}" for error in np.median(np.abs(np.expm1(misses)), 0)))
    return best


if __name__ == "__main__":
    fit(read_rows(Path(sys.argv[1]).resolve()))
