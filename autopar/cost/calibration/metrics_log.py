"""The run in a metrics.jsonl, which `autopar train` writes."""

import json
import math
from pathlib import Path
from statistics import mean, median

from autopar.config.job import Job
from autopar.config.loading import with_full_rows
from autopar.cost.calibration.fitting import Run
from autopar.cost.calibration.run_columns import (
    MEASUREMENTS,
    is_figure,
)
from autopar.errors import InputError
from autopar.plan.workload import workload_of

_NEARLY_LONGEST = 0.98
_WARM_UP_STEPS = 2  # of a log that does not mark them


def metrics_run(job: Job, text: str, path: Path) -> Run:
    rows, lines = [], text.split("\n")
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line) if line.strip() else {}
        except (ValueError, RecursionError):
            row = {} if number == len(lines) else None  # a kill may have cut the last one short
        if not isinstance(row, dict):
            raise InputError(f"{path}, line {number} is not a JSON object; correct or delete it")
        for key in (*MEASUREMENTS, "data_time_s", "tokens", "longest_row"):
            if row.get(key) is not None and not is_figure(row[key]):
                raise InputError(f"{path}, line {number}: {key} is {row[key]!r}; expected a number from 0")
        if row.get("step_time_s"):
            rows.append(row)
    steady = [row for index, row in enumerate(rows) if not row.get("slowed", index < _WARM_UP_STEPS)]
    if not steady:
        raise InputError(
            f"{path} has no step_time_s after the warm-up; train for {_WARM_UP_STEPS + 1} steps or more"
        )
    last, tokens = steady[-1], job.training.global_batch_size * job.training.seq_len
    if last.get("tokens_per_s") and last.get("data_time_s") is not None:
        logged = round(last["tokens_per_s"] * (last["step_time_s"] + last["data_time_s"]))
        if not math.isclose(logged, tokens, rel_tol=0.01):
            raise InputError(
                f"{path} is of steps of {logged:,} tokens, and the job's have {tokens:,}; "
                "give the job that was trained"
            )
    peak_gib = max(row.get("peak_memory_gib") or 0 for row in rows) or None
    longest = max(row.get("longest_row") or 0 for row in rows)
    if not longest:  # Such a log is from before micro-batches were padded to their longest row.
        job = with_full_rows(job)
    lengths = workload_of(job).lengths
    if lengths is None and any(row.get("tokens") not in (None, tokens) for row in steady):
        raise InputError(
            f"{path} is of rows that are shorter than training.seq_len, and the job's data cannot be read "
            "here; calibrate where it can, or use `autopar measure`"
        )
    # A price is of the mean step, which long rows skew, and of the memory that the longest row takes.
    has_met_longest = lengths is None or longest >= _NEARLY_LONGEST * lengths.longest
    return Run(
        job=job,
        step_time_s=(mean if lengths else median)(row["step_time_s"] for row in steady),
        peak_memory_gib=peak_gib if has_met_longest else None,
    )
