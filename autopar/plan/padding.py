"""How far a micro-batch is padded. The runtime pads by these rules, and the cost model prices by them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from autopar.config.job import Job
from autopar.config.overrides import TARGET_KEY
from autopar.models.source import source_of
from autopar.modules.families import CHUNKED_LOSS, FLOAT8_ALIGNMENT

# Tensor cores are fastest on multiples of 8. Scaled matmuls need multiples of 16 on each rank, and the
# block-scaled formats that an override may bring need multiples of 32.
_ALIGNMENT, _OVERRIDE_ALIGNMENT = 8, 32
_COARSE_LENGTHS_PER_DOUBLING, _LEAST_COARSE_STEP = 4, 16
_ENGINES_WITH_FULL_ROWS = ("megatron", "torchtitan")
_ROPE_BY_LENGTH = ("dynamic", "longrope", "su")


@dataclass(frozen=True)
class Padding:
    """Maps the length of a micro-batch's longest row to the length that it is padded to."""

    seq_len: int
    multiple: int
    # A pipeline sets up its buffers for each length, and a compiler may compile for each. They get few.
    is_coarse: bool = False

    @classmethod
    def of(cls, job: Job, tp_size: int = 1, cp_size: int = 1, is_coarse: bool = False) -> "Padding":
        """Return the padding of a job that `pads_to_longest_row`.

        Each cp rank may hold two chunks of a row, which tp splits again.
        """
        replacements = {
            (entry.to_dict().get("replace_module") or {}).get(TARGET_KEY) for entry in job.plan_overrides
        }
        on_each_rank = FLOAT8_ALIGNMENT if job.training.precision == "fp8" else 2
        if replacements - {None, CHUNKED_LOSS}:
            on_each_rank = _OVERRIDE_ALIGNMENT
        return cls(job.training.seq_len, math.lcm(_ALIGNMENT, on_each_rank * tp_size * cp_size), is_coarse)

    def length(self, longest_row: int) -> int:
        length = max(longest_row, 1)
        if self.is_coarse:
            step = (1 << (length - 1).bit_length()) // 2 // _COARSE_LENGTHS_PER_DOUBLING
            length = _rounded_up(length, max(step, _LEAST_COARSE_STEP))
        return min(_rounded_up(length, self.multiple), self.seq_len)

    def count_lengths(self) -> int:
        """Returns how many different lengths a micro-batch can have."""
        count, length = 1, self.length(1)
        while length < self.seq_len:
            count, length = count + 1, self.length(length + 1)
        return count


def pads_to_longest_row(job: Job) -> bool:
    """Whether a micro-batch may be shorter than `training.seq_len`.

    Dynamic rope and LongRoPE choose their frequencies by the padded length, once that passes the model's
    own. A row's loss would then depend on its neighbours, and so on the plan.
    """
    if job.engine in _ENGINES_WITH_FULL_ROWS:
        return False
    config = ({} if job.model.name else source_of(job.model).config) | job.model.config_overrides
    settings = list(_leaves(config))
    if not any(key in ("rope_type", "type") and value in _ROPE_BY_LENGTH for key, value in settings):
        return True
    limits = [value for key, value in settings if key.endswith("max_position_embeddings") and value]
    return job.training.seq_len <= min(limits, default=0)


def _leaves(tree: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        yield from _leaves(value) if isinstance(value, dict) else [(str(key).rpartition(".")[2], value)]


def _rounded_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
