"""The runtime state that all the wrapped modules of one model share."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from autopar.parallel.batch import MicroBatch
from autopar.parallel.blueprint import Blueprint
from autopar.parallel.mesh import Mesh


@dataclass
class RuntimeState:
    """The plan and the mesh, and the step, micro-batch and layer that are running now."""

    blueprint: Blueprint
    mesh: Mesh
    seed: int
    step: int = 0
    loss_scale: float = 1.0
    layer: int = -1
    batch: MicroBatch = field(init=False)
    # Turns the last stage's output into the number to differentiate, in place of the built-in loss.
    objective: Callable[[Any], torch.Tensor] | None = None
    weight_gradients: list[Callable[[], None]] = field(default_factory=list)  # Deferred by the last backward.
    masks_drawn: Counter[int] = field(default_factory=Counter)  # By each adapter of the running layer.

    def reseed(self, site: int, *, is_tp_shard: bool) -> None:
        """Seeds dropout from the step, row, layer and site, so that recomputation needs no saved RNG state.

        tp ranks draw the same mask on a tensor that they replicate, and their own on a shard.
        """
        self._seed_with(self.seed_of(site, is_tp_shard=is_tp_shard))

    def seed_alike(self, row: int) -> None:
        """Seeds the host's and the device's generators from the step and a row, the same under any plan."""
        self._seed_with(hash((self.seed, self.step, row)) % 2**63)

    def _seed_with(self, seed: int) -> None:
        # A forward on a GPU may draw on the host too, as in `torch.rand(rows).to(device)`.
        torch.default_generator.manual_seed(seed)
        if (device := self.mesh.device).type != "cpu":
            torch.cuda.default_generators[device.index].manual_seed(seed)

    def seed_of(self, site: int | tuple[int, ...], *, is_tp_shard: bool, is_cp_shard: bool = True) -> int:
        cp, tp = self.mesh.cp.rank if is_cp_shard else 0, self.mesh.tp.rank + 1 if is_tp_shard else 0
        return hash((self.seed, self.step, self.batch.rows.start, self.layer + 1, site, cp, tp)) % 2**63


def wrap_forward(module: nn.Module, around: Callable[..., Any]) -> None:
    """Makes the module call `around(forward, *args, **kwargs)`, inside its hooks and so inside FSDP2's."""
    module.__dict__["forward"] = partial(around, module.forward)
