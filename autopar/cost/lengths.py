"""Pricing micro-batches that are shorter than `training.seq_len`.

The cost terms know only full rows. So the workload is priced at a few lengths, and the results are mixed,
with weights that interpolate linearly between those lengths. Time takes the distribution of a micro-batch's
longest row, and memory the longest row of all. Where rows have images, each length is priced twice: with
the mean number of patches in a row, and with the most.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from autopar.cost.candidates import Candidates
from autopar.cost.compute.attention_kernels import Kernel, kernel_for
from autopar.cost.engines import profile_of
from autopar.data.lengths import Lengths
from autopar.data.patches import Patches
from autopar.graph.records import ModelGraph, Op
from autopar.plan.padding import Padding, pads_to_longest_row
from autopar.plan.workload import Workload

# Between lengths that differ by this factor, a straight line overprices quadratic attention by at most 4%.
_SPACING = 1.5
_MOST_LENGTHS = 10
_OPTIONS = ("micro_batch_size", "dp_size", "dp_shard_size", "zero_stage", "ep_size", "tp_size", "cp_size")


@dataclass(frozen=True)
class Weights:
    """The weight of each priced length, as [lengths] or as [candidates, lengths]."""

    time: np.ndarray
    memory: np.ndarray


class LengthGrid:
    """The lengths at which a workload is priced, and the weights with which the prices are mixed."""

    def __init__(self, workload: Workload, lengths: Lengths) -> None:
        self._workload, self._rows = workload, lengths
        self._pads_to_longest = pads_to_longest_row(workload.job)
        finest, coarse = self._padding(1, 1, False), self._padding(1, 1, True)
        shortest, usual = (finest.length(int(length)) for length in lengths.values[[0, -1]])
        count = min(math.ceil(math.log(usual / shortest, _SPACING)) + 1, _MOST_LENGTHS)
        spaced = [finest.length(round(length)) for length in np.geomspace(shortest, usual, count)]
        longest = [padding.length(row) for padding in (finest, coarse) for row in (usual, lengths.longest)]
        # tp and cp may round a row up further than that.
        self.lengths = np.unique(
            [*spaced, *longest, min(2 * max(longest), workload.seq_len), workload.seq_len]
        )
        self._patches = workload.patches
        self._longest = int(self.lengths.searchsorted(finest.length(lengths.longest)))
        self.longest = self._longest + len(self.lengths) * bool(self._patches)  # Its place in `workloads`.
        self._known: dict[tuple[int | None, Padding], np.ndarray] = {}

    @cached_property
    def workloads(self) -> list[Workload]:
        """For each length, the workload whose rows all have it. With images, those of the mean come first."""
        graph, job, tokens = self._workload.graph, self._workload.job, self._rows.document_tokens
        if tokens:
            graph = _within_documents(self._workload, tokens)
        patches = [_whole_mean(self._patches), self._patches.most] if self._patches else []
        sections = (
            job.training.model_copy(update={"seq_len": length, "vision_tokens": count})
            for count in patches or [job.training.vision_tokens]
            for length in self.lengths.tolist()
        )
        return [
            replace(self._workload, graph=graph, job=job.model_copy(update={"training": training}))
            for training in sections
        ]

    @cached_property
    def least(self) -> Weights:
        """The weights where each row is padded by itself. No plan pads less, so they give lower bounds."""
        time, memory = (
            self._longest_of(1, self._padding(1, 1, False)),
            np.eye(len(self.lengths))[self._longest],
        )
        return Weights(*self._with_patches(time, memory, lambda patches: patches.mean))

    def weights(self, plans: Candidates) -> Weights:
        first, place = plans.distinct((*_OPTIONS, "pp_size", "compile"))
        time, memory = zip(*(self._weights_of(plans.row(row)) for row in first.tolist()), strict=True)
        return Weights(np.array(time)[place], np.array(memory)[place])

    def _weights_of(self, plan: dict[str, int]) -> tuple[np.ndarray, np.ndarray]:
        rows, dp, shard, zero_stage, ep, tp, cp = (plan[name] for name in _OPTIONS)
        batch, is_piped = self._workload.global_batch_size, plan["pp_size"] > 1
        padding = self._padding(tp, cp, bool(is_piped or plan["compile"]))
        memory = self._longest_of(None, padding)
        # Ranks that exchange weights, gradients or experts' tokens in each micro-batch wait for its longest
        # row. The others meet once a step, by when their differences have averaged out by the square root.
        in_step = min(max(-(-shard // cp) if zero_stage >= 2 else 1, -(-ep // (tp * cp)), 1), dp)
        averaging = math.sqrt(max(batch / (rows * dp), 1))

        def waited_for(patches: Patches) -> float:
            """A micro-batch adds up its rows' patches, so their differences average out within it too."""
            own, slowest = patches.most_of(1 if is_piped else in_step), patches.most_of(dp)
            return patches.mean + (own + (slowest - own) / averaging - patches.mean) / math.sqrt(rows)

        if is_piped:  # A dp rank pads its whole step alike, and the step ends with the slowest rank.
            return self._with_patches(self._longest_of(batch, padding), memory, waited_for)
        own, slowest = self._longest_of(rows * in_step, padding), self._longest_of(rows * dp, padding)
        return self._with_patches(own + (slowest - own) / averaging, memory, waited_for)

    def _with_patches(
        self, time: np.ndarray, memory: np.ndarray, timed: Callable[[Patches], float]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Spreads the lengths' weights over the mean and the most patches. Time is priced at `timed` ones."""
        if (patches := self._patches) is None:
            return time, memory
        mean = _whole_mean(patches)
        share = min(max(timed(patches) - mean, 0) / max(patches.most - mean, 1), 1)
        return np.append(time * (1 - share), time * share), np.append(0 * memory, memory)

    def _padding(self, tp: int, cp: int, is_coarse: bool) -> Padding:
        job, seq_len = self._workload.job, self._workload.seq_len
        return Padding.of(job, tp, cp, is_coarse) if self._pads_to_longest else Padding(seq_len, seq_len)

    def _longest_of(self, rows: int | None, padding: Padding) -> np.ndarray:
        """Returns the weights for the longest of this many random rows, or with None, of all the rows."""
        if (rows, padding) not in self._known:
            if rows is None:
                lengths, chances = np.array([padding.length(self._rows.longest)]), np.ones(1)
            else:
                lengths = _padded(self._rows, padding)
                chances = np.diff(np.minimum(self._rows.shares.cumsum(), 1) ** rows, prepend=0)
            self._known[rows, padding] = self._interpolating(lengths, chances)
        return self._known[rows, padding]

    def _interpolating(self, lengths: np.ndarray, chances: np.ndarray) -> np.ndarray:
        weights = np.array(
            [np.interp(lengths, self.lengths, one) @ chances for one in np.eye(len(self.lengths))]
        )
        return weights / weights.sum()


@lru_cache(maxsize=64)
def length_grid(workload: Workload) -> LengthGrid | None:
    """Returns None where the data's lengths are unknown, so that every row is taken to be full."""
    lengths = workload.lengths
    return LengthGrid(workload, lengths) if lengths else None


def _whole_mean(patches: Patches) -> int:
    return max(math.ceil(patches.mean), 1)


@lru_cache(maxsize=64)
def _padded(rows: Lengths, padding: Padding) -> np.ndarray:
    return np.array([padding.length(length) for length in rows.values.tolist()])


def _within_documents(workload: Workload, tokens: int) -> ModelGraph:
    """A kernel that skips other documents costs what attention within chunks of their length does."""
    graph, always_skips = workload.graph, profile_of(workload.engine).has_kernel_for_every_mixer

    def limited(op: Op) -> Op:
        core = op.core
        if (
            op.kind != "attention"
            or not (core and core.causal)
            or (core.window or core.chunk or math.inf) < tokens
            or not (always_skips or kernel_for(workload, core, workload.seq_len) == Kernel.SEGMENTS)
        ):
            return op
        return replace(op, core=replace(core, window=None, chunk=tokens))

    stack = {layer.kind for layer in graph.layers}
    layer_types = (
        replace(each, ops=tuple(map(limited, each.ops))) if each.name in stack else each
        for each in graph.layer_types
    )
    return replace(graph, layer_types=tuple(layer_types))
