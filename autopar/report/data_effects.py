"""The data behind a price, as the terminal shows it."""

from autopar.analysis.data_effects import DataChange, data_effects
from autopar.config.job import Job
from autopar.cost.estimate import Estimate
from autopar.plan.padding import pads_to_longest_row
from autopar.report.terminal import say


def show_data_effects(job: Job, estimate: Estimate) -> None:
    found = data_effects(job, estimate)
    if found is None:
        return
    if found.why_unknown:
        say(f"\nData: priced at the full {job.training.seq_len:,} tokens a row, because {found.why_unknown}")
        # A corpus for pre-training is too large to download for this, and its trainers fill every row anyway.
        if job.data.dataset and pads_to_longest_row(job):
            say("`autopar data` reads the data set, and later prices then follow its lengths.")
        return
    hours = f"; an epoch takes {estimate.epoch_hours:.3g} hours" if estimate.epoch_hours else ""
    say(
        f"\nData: sequences have {found.mean_tokens:,.0f} tokens on average, and memory is priced for "
        f"{found.longest_tokens:,}.\n{estimate.useful_tokens_per_s:,.0f} useful tokens/s{hours}."
    )
    if found.is_sampled:
        say("The lengths are from a sample. After `autopar data`, memory is priced for the longest row.")
    for change in found.changes:
        say(_sentence(change))


def _sentence(change: DataChange) -> str:
    flags = " ".join(f"--set {key}={str(value).lower()}" for key, value in change.values.items())
    cut = f", and cuts {change.tokens_cut_share:.1%} of the tokens" if change.tokens_cut_share > 1e-9 else ""
    packs = " A step then holds more rows, so lower training.global_batch_size to match."
    return (
        f"{flags} gives {change.speedup:.2f}x the useful tokens/s in {change.peak_memory_gib:.3g} GiB{cut}."
        + packs * ("data.packing" in change.values)
    )
