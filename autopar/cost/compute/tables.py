"""The ops of all parts as rows of figures, so that one array expression prices them at every candidate."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from autopar.cost.candidates import Candidates
from autopar.cost.engines import CostProfile
from autopar.cost.parts import LayerGroup, parts_of
from autopar.graph.records import INPUT, SPLIT, Op, Saved
from autopar.hardware.collectives import Array
from autopar.hardware.figures import Hardware
from autopar.models.blocks import Block
from autopar.options.policy import Policy, Site
from autopar.plan.recomputing import is_compiled
from autopar.plan.sharding import is_latent_attention, work_ways
from autopar.plan.workload import Workload

_FUSED_BY_LIGER = ("norm", "rotary", "activation")
_OF_BACKWARD = ("input_grad_s", "weight_grad_s", "backward_kernels", "rerun_s", "saved_bytes", "output_bytes")


@dataclass(frozen=True)
class Work:
    """Of one micro-batch. Each field is [candidates, ops], or [candidates, parts] once it has been summed."""

    forward_s: Array = 0.0
    input_grad_s: Array = 0.0
    weight_grad_s: Array = 0.0
    forward_kernels: Array = 0.0
    backward_kernels: Array = 0.0
    routed_kernels: Array = 0.0  # Those of forward whose shapes follow the routing. Summing fills it in.
    scratch_bytes: Array = 0.0  # Held only during the op's backward.
    # Summing gives these three a last axis, of recompute policies.
    rerun_s: Array = 0.0  # Spent again, if the op is recomputed.
    saved_bytes: Array = 0.0  # Kept for backward, unless it is recomputed.
    output_bytes: Array = 0.0  # Kept by a checkpoint around the whole layer, unless the op is recomputed.
    brief_bytes: Array = 0.0  # By policy, the recomputed tensors that are gone when backward peaks.
    late_bytes: Array = 0.0  # By policy, those that take the room of tensors which backward has freed.

    @property
    def total_s(self) -> Array:
        return self.forward_s + self.input_grad_s + self.weight_grad_s

    def __add__(self, other: "Work") -> "Work":
        return Work(
            *(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )


class Table:
    """Ops or saved tensors from all parts. `select` picks them from each group of layers."""

    def __init__(
        self, workload: Workload, profile: CostProfile, select: Callable[[LayerGroup], Sequence[Any]]
    ) -> None:
        parts = parts_of(workload)
        self.workload, self.profile = workload, profile
        self.entries = [(group, item) for group in parts.groups if group.seq_len for item in select(group)]
        self.blocks = [block_of(group, item) for group, item in self.entries]
        self.seq_len = self.row(lambda group, item: group.seq_len)
        self.is_routed = self.row(lambda group, item: item.routed, bool)
        self._has_backward = self.row(lambda group, item: group.has_backward, bool)
        self._is_within_expert = self.is_routed & self.row(lambda group, item: item.sharding == SPLIT, bool)
        self._is_routing = self.row(lambda group, item: item.fusion == "routing", bool)
        self._counts = np.zeros((len(self.entries), parts.count))
        self._alike: dict[tuple[int, str], list[int]] = defaultdict(list)
        for index, (group, item) in enumerate(self.entries):
            self._counts[index, group.part] = group.count
            self._alike[id(self.blocks[index]), item.sharding].append(index)
        self._curves: dict[str, np.ndarray] = {}
        self._recomputed: dict[Policy, np.ndarray] = {}

    def row(self, figure: Callable[[LayerGroup, Any], Any], dtype: type = float) -> np.ndarray:
        return np.array([figure(group, item) for group, item in self.entries], dtype)

    def ways(self, plans: Candidates) -> tuple[np.ndarray, np.ndarray]:
        """What divides the tokens, and what the width. The busiest ep rank gets more than its share."""
        tokens, width = np.ones((2, len(plans), len(self.entries)))
        for (_, sharding), columns in self._alike.items():
            block = self.blocks[columns[0]]
            regathers = self.profile.regathers_input(block)
            tokens[:, columns], width[:, columns] = work_ways(plans, block, sharding, regathers)
        # Under etp, the ranks that split an expert each see all of its tokens.
        tokens = tokens / np.where(self.is_routed, imbalance(self.workload, plans) * plans.etp_size, 1)
        return tokens, width * np.where(self._is_within_expert, plans.etp_size, 1)

    def at(self, curve: str, plans: Candidates, token_ways: Array) -> np.ndarray:
        """A traced figure, for one rank's tokens."""
        if curve not in self._curves:
            self._curves[curve] = self.row(lambda group, item: getattr(item, curve)).reshape(-1, 4).T
        fixed, per_position, per_token, per_pair = self._curves[curve]
        per_sequence = per_token + per_pair * self.seq_len
        return fixed + self.seq_len * (per_position + plans.micro_batch_size * per_sequence) / token_ways

    def is_fused(self, plans: Candidates) -> np.ndarray:
        """Whether each entry is one kernel, by the engine's own code, by Liger's or by compilation."""
        if "fusion" not in self._curves:
            always = self.row(lambda _, item: item.fusion in self.profile.fused)
            by_liger = self.row(lambda _, item: item.fusion in _FUSED_BY_LIGER)
            self._curves["fusion"] = np.array([always, self.row(self._compiles), by_liger], bool)
        always, compiled, by_liger = self._curves["fusion"]
        on_request = (compiled & plans.compile) | (by_liger & (plans.kernels == "liger"))
        return (always & (plans.permute_fusion | ~self._is_routing)) | on_request

    def _compiles(self, group: LayerGroup, item: Op | Saved) -> bool:
        block = block_of(group, item)
        if block is not None and block.kind == "moe":
            is_covered = self.workload.engine.is_external or is_compiled(block)
            return bool(item.fusion) and group.is_layer and self.profile.compiles_moe and is_covered
        return bool(item.fusion) and group.is_layer

    def price(self, plans: Candidates, hardware: Hardware) -> Work:
        """Each op's work, for `summed` to add up."""
        raise NotImplementedError

    def site(self, index: int, **known: Any) -> Site:
        """An entry as a recompute policy sees it. Each table adds what only it knows."""
        (group, item), block = self.entries[index], self.blocks[index]
        is_saved = isinstance(item, Saved)
        facts: dict[str, Any] = {"op": "" if is_saved else item.kind, "is_saved_tensor": is_saved} | known
        kind = block.kind if block else ""
        facts["is_latent"] = is_latent_attention(group.layer_type, block)
        facts["is_block_input"] = is_saved and item.sharding == INPUT
        return Site(name=item.name, fusion=item.fusion, block=kind, is_routed=item.routed, **facts)

    def summed(self, plans: Candidates, policies: Sequence[Policy], work: Work) -> Work:
        # A figure that is the same for all candidates is summed as one row.
        zeros = np.zeros((1, len(self.entries)))
        figures = {name: figure + zeros for name, figure in vars(work).items()}
        del figures["brief_bytes"], figures["late_bytes"]  # Only the table of saved tensors has any.
        figures["routed_kernels"] = figures["forward_kernels"] * self.is_routed
        if not self._has_backward.all():
            figures |= {name: figures[name] * self._has_backward for name in _OF_BACKWARD}
        recomputed = np.array([self._recomputed_by(policy) for policy in policies]).T
        wraps = np.array([policy.wraps_layer for policy in policies])
        counted = {
            "rerun_s": recomputed,
            "saved_bytes": ~recomputed & ~wraps,
            "output_bytes": ~recomputed & wraps,
        }
        totals = {name: figure @ self._counts for name, figure in figures.items() if name not in counted}
        for name, is_counted in counted.items():
            totals[name] = np.tensordot(figures[name], self._counts[..., None] * is_counted[:, None], 1)
        # Ops run one at a time, so only the largest scratch space counts.
        totals["scratch_bytes"] = self.largest(figures["scratch_bytes"])
        return Work(
            **{name: np.broadcast_to(total, (len(plans), *total.shape[1:])) for name, total in totals.items()}
        )

    def largest(self, figure: np.ndarray) -> np.ndarray:
        """Among the entries of each part."""
        by_entry = np.ascontiguousarray(figure.T)  # NumPy's max is many times slower along a short axis.
        return np.column_stack([by_entry[is_own].max(0, initial=0) for is_own in self._counts.T > 0])

    def _recomputed_by(self, policy: Policy) -> np.ndarray:
        if policy not in self._recomputed:
            sites = map(self.site, range(len(self.entries)))
            self._recomputed[policy] = np.array([policy.recomputes(site) for site in sites], bool)
        return self._recomputed[policy]


def block_of(group: LayerGroup, item: Op | Saved) -> Block | None:
    return next((block for block in group.layer_type.blocks if block.path == item.block), None)


def imbalance(workload: Workload, plans: Candidates) -> Array:
    """The busiest ep rank's tokens over the mean."""
    assumed = (
        workload.job.training.expert_imbalance if plans.expert_imbalance is None else plans.expert_imbalance
    )
    return np.minimum(assumed, plans.ep_size)
